//! What this machine gives the conclaves that a command starts: a platform and signed time.

use std::time::Duration;

use conclave::{Conclave, Setup};
use manifest::{Manifest, Role};
use platform::Choice;
use tee::{PlatformKind, Policy, Rule};

use crate::failure::Failure;
use crate::output::log;
use crate::state::State;
use crate::time::Timing;

pub(crate) struct Host {
    pub(crate) timing: Timing,
    platform: Choice,
    wanted: platform::Settings,
    state: State,
    /// In place of the manifest that goes with a role.
    only: Option<Manifest>,
}

/// How long a member that has no work to finish may take to stop.
pub(crate) const GRACE: Duration = Duration::from_secs(2);

impl Host {
    /// A command that goes on to serve locks `state` first.
    pub(crate) fn new(
        state: &State,
        kind: PlatformKind,
        wanted: &platform::Settings,
        time: Option<roughtime::Table>,
    ) -> Result<Self, Failure> {
        let home = state.home();
        let platform =
            Choice::new(kind, wanted, home.sim_root()?, Some(&state.path().join("collateral")));
        let (timing, wanted) = (Timing::start(time, &home)?, wanted.clone());
        Ok(Self { timing, platform, wanted, state: state.clone(), only: None })
    }

    /// For a command whose one conclave is of its own kind.
    pub(crate) fn only(self, manifest: Manifest) -> Self {
        Self { only: Some(manifest), ..self }
    }

    /// For `edge` and `provisioner`, which use `sim` only if asked to. On anything else their time
    /// must come from servers that owners know, since one of the operator's own proves nothing.
    pub(crate) fn in_fleet(
        state: &State,
        wanted: &platform::Settings,
        time: Option<roughtime::Table>,
    ) -> Result<Self, Failure> {
        match wanted.for_fleet().map_err(Failure::usage)? {
            kind if kind != PlatformKind::Sim && time.is_none() => Err(Failure::usage(format!(
                "on {kind} the file needs a [time] table with time servers"
            ))),
            kind => Self::new(state, kind, wanted, time),
        }
    }

    /// The policy that accepts exactly what this machine's conclaves of these roles say of
    /// themselves. It is left in the state folder, with their evidence.
    pub(crate) async fn policy(&self, roles: &[Role]) -> Result<Policy, Failure> {
        let (mut policy, folder) = (Policy::default(), self.state.folder("evidence")?);
        for &role in roles {
            let (name, rules) = match role {
                Role::Provisioner => ("provisioner", &mut policy.provisioner),
                _ => ("conclave", &mut policy.conclave),
            };
            let evidence = conclave::evidence(&self.manifest(role), &self.platform).await?;
            std::fs::write(folder.join(name), evidence.to_file())
                .map_err(|e| self.state.unusable(e))?;
            let claims = evidence.verify(self.timing.clock.now())?;
            if roles.last() == Some(&role) {
                claims.warnings().into_iter().for_each(log);
            }
            rules.push(Rule::pinning(&claims));
        }
        self.state.publish_policy(&policy)?;
        Ok(policy)
    }

    /// Starts the conclave that has these members.
    pub(crate) async fn start<const N: usize>(
        &self,
        setups: [(Role, Setup); N],
    ) -> Result<Conclave, Failure> {
        let manifest = self.manifest(setups[0].0);
        let setups = setups.map(|(role, setup)| (role, self.timing.add_to(setup)));
        Ok(Conclave::start(&manifest, &self.platform, setups).await?)
    }

    pub(crate) fn is_simulated(&self) -> bool {
        self.platform.kind() == PlatformKind::Sim
    }

    /// Refuses, or warns of, what a reload cannot change.
    pub(crate) fn check_reload(
        &self,
        wanted: &platform::Settings,
        time: Option<&roughtime::Table>,
    ) -> Result<(), Failure> {
        if *wanted != self.wanted {
            return Err(Failure::new("the platform changes only with a restart"));
        }
        self.timing.reload(time);
        Ok(())
    }

    fn manifest(&self, member: Role) -> Manifest {
        if let Some(manifest) = self.only.clone() {
            return self.timing.measure(manifest);
        }
        self.timing.measure(if member == Role::Provisioner {
            Manifest::provisioner()
        } else {
            Manifest::edge()
        })
    }
}

/// What a fleet calls this machine, unless it is given a name.
pub(crate) fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Init restarts members. If an init itself ends, the command ends too, for its supervisor to see.
pub(crate) async fn failure_of(conclave: &Conclave) -> Failure {
    conclave.exited().await.err().map_or(Failure::new("a conclave was stopped"), Failure::from)
}
