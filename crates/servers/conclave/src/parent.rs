//! A conclave, as the process that started it sees it.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Once};
use std::time::Duration;

use channel::Post;
use manifest::{Manifest, Role};
use notation::log;
use platform::Choice;
use secret::Digest;
use tee::{Evidence, PlatformKind, Sim};
use tokio::process::Child;
use tokio::sync::watch;

use crate::Setup;
use crate::message::{FromParent, NO_ROLE, ToParent};
use crate::process::spawn;
use crate::setup::Packed;

/// If this is dropped, or this process dies, init kills the members and ends.
#[derive(Debug)]
pub struct Conclave {
    post: Arc<Post>,
    roles: Vec<Role>,
    state: watch::Receiver<State>,
    ready_extras: watch::Sender<BTreeSet<(Role, String)>>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConclaveError(String);

#[derive(Debug)]
enum State {
    Starting,
    Ready,
    Ended(Result<(), ConclaveError>),
}

/// How long init may take to stop, beyond its members' own time.
const SLACK: Duration = Duration::from_secs(5);

/// The identity that a conclave started by this process will have under `sim`.
pub fn identity(manifest: &Manifest) -> Result<Digest, ConclaveError> {
    Sim::measure(&manifest.canonical_bytes())
        .map_err(|error| ConclaveError(format!("cannot measure the executable: {error}")))
}

/// The evidence that a conclave with this manifest would give here, for no role and no channel.
/// Only hardware knows its own measurements, so this starts an init with no members to ask it.
pub async fn evidence(manifest: &Manifest, platform: &Choice) -> Result<Evidence, ConclaveError> {
    if platform.kind() == PlatformKind::Sim {
        let evidence = platform.open(identity(manifest)?).and_then(|sim| sim.evidence(&NO_ROLE));
        return evidence.map_err(|error| ConclaveError(error.to_string()));
    }
    let (mut init, post) = spawn(&["init"]).map_err(unreachable)?;
    let probe = FromParent::Probe(manifest.clone(), platform.clone().into());
    post.send(&probe, &[]).await.map_err(unreachable)?;
    let answer = post.receive().await;
    _ = init.wait().await;
    match answer.map_err(unreachable)?.0 {
        ToParent::Evidence(evidence) => Ok(*evidence),
        ToParent::Failed(cause) => Err(ConclaveError(cause)),
        ToParent::Ready | ToParent::ExtraReady(..) => {
            Err(ConclaveError("init sent a letter out of turn".into()))
        }
    }
}

impl Conclave {
    /// Starts init, and says once what its platform does not protect. A member that `setups` leaves out
    /// gets an empty one.
    pub async fn start(
        manifest: &Manifest,
        platform: &Choice,
        setups: impl IntoIterator<Item = (Role, Setup)>,
    ) -> Result<Self, ConclaveError> {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| platform.kind().warning().into_iter().for_each(log));
        let (init, post) = spawn(&["init"])
            .map_err(|error| ConclaveError(format!("cannot start init: {error}")))?;
        let (post, (states, state)) = (Arc::new(post), watch::channel(State::Starting));
        let ready_extras = watch::Sender::default();
        tokio::spawn(follow(init, post.clone(), states, ready_extras.clone()));
        let roles = manifest.members().iter().map(|member| member.role).collect();
        let conclave = Self { post, roles, state, ready_extras };
        for (role, setup) in setups {
            conclave.reload(role, setup).await?;
        }
        let start = FromParent::Start(manifest.clone(), platform.clone().into());
        conclave.post.send(&start, &[]).await.map_err(unreachable)?;
        Ok(conclave)
    }

    /// Waits until every member has said that it is ready. One that ends before that fails the
    /// start, with its reason.
    pub async fn ready(&self) -> Result<(), ConclaveError> {
        let mut state = self.state.clone();
        match state.wait_for(|state| !matches!(state, State::Starting)).await.as_deref() {
            Ok(State::Ready) => Ok(()),
            Ok(State::Ended(Err(error))) => Err(error.clone()),
            _ => Err(ConclaveError("the conclave was stopped".into())),
        }
    }

    /// Replaces a member's setup, for now and for its restarts. It does not wait for the member.
    pub async fn reload(&self, role: Role, setup: Setup) -> Result<(), ConclaveError> {
        self.send(role, setup, move |packed| FromParent::Setup(role, packed)).await
    }

    /// Runs one more process of a role, or replaces its setup. Its callers ask for it by `name`.
    /// It has the role's sandbox and evidence, so the measurement does not count extras.
    pub async fn set_extra(
        &self,
        role: Role,
        name: String,
        setup: Setup,
    ) -> Result<(), ConclaveError> {
        self.send(role, setup, move |packed| FromParent::Extra(role, name, packed)).await
    }

    /// Waits until an extra has been ready. One that cannot start is tried without end.
    pub async fn extra_ready(&self, role: Role, name: String) {
        let extra = (role, name);
        _ = self.ready_extras.subscribe().wait_for(|ready| ready.contains(&extra)).await;
    }

    /// Stops an extra, and does not wait for that.
    pub async fn dismiss(
        &self,
        role: Role,
        name: String,
        grace: Duration,
    ) -> Result<(), ConclaveError> {
        self.ready_extras.send_modify(|ready| _ = ready.remove(&(role, name.clone())));
        self.send(role, Setup::default(), move |_| FromParent::Dismiss(role, name, grace)).await
    }

    async fn send(
        &self,
        role: Role,
        setup: Setup,
        letter: impl FnOnce(Packed) -> FromParent + Send + 'static,
    ) -> Result<(), ConclaveError> {
        if !self.roles.contains(&role) {
            return Err(ConclaveError(format!("the manifest has no {role}")));
        }
        let post = self.post.clone();
        // In a task, so that a caller that gives up leaves no half letter.
        let sent = tokio::spawn(async move {
            let (packed, sockets) = setup.pack();
            post.send(&letter(packed), &sockets.all()).await
        });
        sent.await.map_err(io::Error::other).flatten().map_err(unreachable)
    }

    /// Stops callers before those that they call, and waits for that. Each member has `grace` to
    /// finish its work, and is then killed.
    pub async fn stop(&self, grace: Duration) -> Result<(), ConclaveError> {
        let limit = self.roles.iter().fold(SLACK, |sum, _| sum.saturating_add(grace));
        let stopped = tokio::time::timeout(limit, async {
            _ = self.post.send(&FromParent::Stop(grace), &[]).await;
            self.exited().await
        });
        stopped.await.unwrap_or_else(|_| {
            self.post.hang_up();
            Err(ConclaveError(format!("init did not stop within {limit:?}")))
        })
    }

    /// Waits until init has ended, which is `Ok` only after [`stop`](Self::stop).
    pub async fn exited(&self) -> Result<(), ConclaveError> {
        let mut state = self.state.clone();
        match state.wait_for(|state| matches!(state, State::Ended(_))).await.as_deref() {
            Ok(State::Ended(result)) => result.clone(),
            _ => Err(ConclaveError("the runtime that followed init has ended".into())),
        }
    }
}

impl Drop for Conclave {
    fn drop(&mut self) {
        self.post.hang_up();
    }
}

async fn follow(
    mut init: Child,
    post: Arc<Post>,
    state: watch::Sender<State>,
    ready_extras: watch::Sender<BTreeSet<(Role, String)>>,
) {
    let mut failure = None;
    while let Ok((letter, _)) = post.receive().await {
        match letter {
            ToParent::Ready => _ = state.send_replace(State::Ready),
            ToParent::ExtraReady(role, name) => {
                ready_extras.send_modify(|ready| _ = ready.insert((role, name)));
            }
            ToParent::Evidence(_) => {}
            ToParent::Failed(cause) => failure = Some(cause),
        }
    }
    post.hang_up();
    let result = match (init.wait().await, failure) {
        (_, Some(cause)) => Err(cause),
        (Ok(status), None) if status.success() => Ok(()),
        (Ok(status), None) => Err(format!("init ended ({status})")),
        (Err(error), None) => Err(format!("init was lost: {error}")),
    };
    state.send_replace(State::Ended(result.map_err(ConclaveError)));
}

fn unreachable(error: io::Error) -> ConclaveError {
    ConclaveError(format!("cannot reach init: {error}"))
}
