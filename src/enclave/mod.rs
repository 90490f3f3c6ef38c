//! A member with no init: one process in one Gramine enclave, as `phoenix image gramine` lays it out.
//!
//! Gramine passes no descriptors between processes and has no sandbox to enter. So an enclave reads
//! the host's file, binds its own sockets and holds the platform itself, and `link` joins the edge
//! to the keyserver. Its arguments are in Gramine's manifest, and so measured. All else is the host's.

mod file;
mod link;
mod roles;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use channel::{Attester, PlatformAttester};
use clock::Clock;
use manifest::{Manifest, Role, TimeTrust};
use notation::file::Readers;
use notation::{ConfigError, ConfigFile};
use owner::Home;
use platform::Choice;
use roughtime::Follower;
use secret::{Digest, Key};
use tee::{Claims, Platform, PlatformKind, Policy, Rule};

pub(crate) use self::file::read;
pub(crate) use self::link::ADDRESS_VARIABLE;
use crate::failure::Failure;
use crate::output::log;

#[derive(Clone, Debug, clap::Args)]
pub(crate) struct Arguments {
    role: Role,
    /// The hash of the time servers' keys and limits
    #[arg(long)]
    time: Digest,
    /// For a keyserver: the MRENCLAVE of the edge that it serves
    #[arg(long, required_if_eq("role", "keyserver"))]
    edge: Option<Digest>,
}

/// These two are relative to the image's folder, which is Gramine's root.
pub(crate) const CONFIG: &str = "host/phoenix.toml";
pub(crate) const STATE: &str = "state";

/// What init would give a member.
struct Enclave {
    role: Role,
    /// Of the executable and the conclave's manifest.
    conclave: Digest,
    platform: Arc<dyn Platform>,
    clock: Clock,
    folder: PathBuf,
}

/// An enclave that does not have its platform yet.
struct Unopened {
    role: Role,
    conclave: Digest,
    kind: PlatformKind,
    wanted: platform::Settings,
    clock: Clock,
}

pub(crate) async fn run(
    Arguments { role, time: measured, edge }: Arguments,
) -> Result<(), Failure> {
    // A panic's message may quote a key or a request.
    std::panic::set_hook(Box::new(move |panic| match panic.location() {
        Some(place) => log(format!("{role} panicked at {place}")),
        None => log(format!("{role} panicked")),
    }));
    let (file, tables, time) = read(CONFIG.as_ref())?;
    // The identity covers them too, but a policy may go by the enclave's signer instead.
    if time_digest(&time.trust) != measured {
        let cause = "[time] has other keys or limits than the image; make the image again";
        return Err(ConfigError::in_file(file.path(), cause).into());
    }
    match (role, edge, tables.provisioner) {
        (Role::Keyserver, Some(edge), _) => {
            let enclave = Unopened::new(role, &file, &tables.edge.platform, time)?.open(None)?;
            roles::keyserver(enclave, &file, tables.edge, edge).await
        }
        (Role::Edge, ..) => {
            let enclave = Unopened::new(role, &file, &tables.edge.platform, time)?;
            roles::edge(enclave, &file, tables.edge).await
        }
        (Role::Provisioner, _, Some(mut table)) => {
            table.platform.resolve(&file);
            let enclave = Unopened::new(role, &file, &table.platform, time)?.open(None)?;
            roles::provisioner(enclave, &file, &table).await
        }
        (Role::Provisioner, _, None) => {
            Err(ConfigError::in_file(file.path(), "it has no [provisioner]").into())
        }
        _ => Err(Failure::usage(format!("the {role} does not run in an enclave"))),
    }
}

pub(crate) fn time_digest(trust: &TimeTrust) -> Digest {
    Digest::of(&Manifest::edge().with_time(trust.clone()).canonical_bytes())
}

/// What an enclave has the platform sign as its build. An edge's names its keyserver.
fn build(conclave: &Digest, role: Role, keyserver: Option<Digest>) -> Digest {
    let keyserver = keyserver.as_ref().map_or(&[][..], |identity| &identity.0);
    Digest::of_parts("phoenix enclave 1", &[&conclave.0, role.as_str().as_bytes(), keyserver])
}

impl Unopened {
    /// Blocks until the time servers have answered.
    fn new(
        role: Role,
        file: &ConfigFile,
        wanted: &platform::Settings,
        roughtime::Table { trust, addresses }: roughtime::Table,
    ) -> Result<Self, Failure> {
        let kind = wanted.for_fleet().map_err(Failure::usage)?;
        match kind {
            PlatformKind::Sgx => conclave::check_randomness().map_err(Failure::new)?,
            PlatformKind::Sim => kind.warning().into_iter().for_each(log),
            _ => {
                let cause = format!("an enclave runs on sgx or sim, and not on {kind}");
                return Err(ConfigError::in_file(file.path(), cause).into());
            }
        }
        let manifest =
            if role == Role::Provisioner { Manifest::provisioner() } else { Manifest::edge() };
        let conclave = conclave::identity(&manifest.with_time(trust.clone()))?;
        let follower = Follower {
            work: if role == Role::Edge { trust.requests() } else { trust.signatures() },
            trust,
            addresses: Box::new(move || addresses.clone()),
            log: Box::new(move |line| log(format!("{role}: {line}"))),
        };
        let clock = roughtime::follow(follower, u32::MAX)?;
        Ok(Self { role, conclave, kind, wanted: wanted.clone(), clock })
    }

    fn open(self, keyserver: Option<Digest>) -> Result<Enclave, Failure> {
        let Self { role, conclave, kind, wanted, clock } = self;
        let folder = Path::new(STATE).join(role.as_str());
        notation::file::create_private_folder(&folder)
            .map_err(|error| Failure::new(format!("cannot make {}: {error}", folder.display())))?;
        let sim_root = match kind {
            PlatformKind::Sim => Home::in_state(STATE.as_ref()).sim_root()?,
            _ => Key::generate(),
        };
        let choice = Choice::new(kind, &wanted, sim_root, Some(&folder.join("collateral")));
        let platform = choice.open(build(&conclave, role, keyserver))?;
        Ok(Enclave { role, conclave, platform, clock, folder })
    }
}

impl Enclave {
    fn attester(&self) -> PlatformAttester {
        PlatformAttester::new(self.platform.clone(), self.role)
    }

    /// What its evidence says now. The vendor's rating can change while it runs.
    async fn claims(&self) -> Result<Claims, Failure> {
        // No channel has this binding.
        let evidence = self.attester().attest(Digest([0; 32])).await.map_err(Failure::new)?;
        Ok(evidence.verify(self.clock.now())?)
    }

    /// Leaves the entry that accepts this enclave in its folder.
    async fn publish_policy(&self) -> Result<(), Failure> {
        let (claims, mut policy) = (self.claims().await?, Policy::default());
        claims.warnings().into_iter().for_each(log);
        match self.role {
            Role::Provisioner => policy.provisioner.push(Rule::pinning(&claims)),
            _ => policy.conclave.push(Rule::pinning(&claims)),
        }
        let path = self.folder.join("policy.toml");
        notation::file::replace(&path, toml::to_string(&policy)?.as_bytes(), Readers::Anyone)
            .map_err(|error| Failure::new(format!("cannot write {}: {error}", path.display())))?;
        Ok(())
    }
}
