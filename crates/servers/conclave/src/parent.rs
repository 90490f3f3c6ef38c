//! A conclave, as the process that started it sees it.

use std::io;
use std::sync::{Arc, Once};
use std::time::Duration;

use manifest::{Manifest, Role};
use platform::Choice;
use secret::Digest;
use tee::{Evidence, PlatformKind, Sim};
use tokio::process::Child;
use tokio::sync::watch;

use crate::Setup;
use crate::message::{FromParent, NO_ROLE, ToParent};
use crate::post::Post;
use crate::process::{log, spawn};

/// If this is dropped, or this process dies, init kills the members and ends.
#[derive(Debug)]
pub struct Conclave {
    post: Arc<Post>,
    roles: Vec<Role>,
    state: watch::Receiver<State>,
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
        ToParent::Ready => Err(ConclaveError("init sent a letter out of turn".into())),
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
        tokio::spawn(follow(init, post.clone(), states));
        let roles = manifest.members().iter().map(|member| member.role).collect();
        let conclave = Self { post, roles, state };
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
        if !self.roles.contains(&role) {
            return Err(ConclaveError(format!("the manifest has no {role}")));
        }
        let post = self.post.clone();
        // In a task, so that a caller that gives up leaves no half letter.
        let sent = tokio::spawn(async move {
            let (packed, sockets) = setup.pack();
            post.send(&FromParent::Setup(role, packed), &sockets.all()).await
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

async fn follow(mut init: Child, post: Arc<Post>, state: watch::Sender<State>) {
    let mut failure = None;
    while let Ok((letter, _)) = post.receive().await {
        match letter {
            ToParent::Ready => _ = state.send_replace(State::Ready),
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
