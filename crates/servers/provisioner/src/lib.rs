//! The provisioner: keeps owners' sites, and leases each to the conclaves that its policy accepts.
//!
//! Start at [`Provisioner::serve`]. `session` says who may make which call, `registry` holds the
//! sites, and `record` is their encrypted form in the `store`.

mod logs;
mod record;
mod registry;
mod renewal;
mod session;
mod store;

use std::convert::Infallible;
use std::io::Write;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use channel::{Attester, Credential, HandshakeError};
use clock::Clock;
use logs::Logs;
use protocol::feed::Board;
pub use registry::RegistryError;
use registry::{Held, Registry};
use secret::{Key, PublicKey};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;

/// From the operator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// The owners who may push.
    pub owners: Vec<PublicKey>,
    /// The conclaves that may connect. Each site's own policy then decides which of them get it.
    pub conclaves: tee::Policy,
}

#[derive(Debug)]
pub struct Provisioner {
    settings: Settings,
    credential: Credential,
    clock: Clock,
    registry: Mutex<Registry>,
    board: Arc<Board<Held>>,
    logs: Logs,
}

const MAX_LINKS: usize = 4096;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

impl Provisioner {
    /// Opens or makes the store in `folder`. With no `sealing_key`, or another one than before,
    /// the sites in it stay locked until their owners push again.
    pub fn open(
        settings: Settings,
        folder: &Path,
        attester: impl Attester + 'static,
        sealing_key: Option<Key>,
        clock: Clock,
    ) -> Result<Arc<Self>, RegistryError> {
        let registry = Registry::open(folder, sealing_key, clock.now())?;
        let credential = Credential::attested(attester, Some(registry.identity()?));
        let (board, registry) = (registry.board().clone(), Mutex::new(registry));
        Ok(Arc::new(Self {
            settings,
            credential,
            clock,
            registry,
            board,
            logs: Logs::open(folder)?,
        }))
    }

    /// Serves owners and keyservers. Dropping the future ends every link.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) -> Infallible {
        let mut tasks = JoinSet::new();
        tasks.spawn(renewal::run(self.board.clone(), self.clock.clone()));
        let places = Arc::new(Semaphore::new(MAX_LINKS));
        loop {
            while tasks.try_join_next().is_some() {}
            let accepted = listener.accept().await.map(|(stream, _)| stream);
            match (accepted, places.clone().try_acquire_owned()) {
                (Ok(stream), Ok(place)) => drop(tasks.spawn(self.clone().link(stream, place))),
                (Ok(_), Err(_)) => pause(format!("at its limit of {MAX_LINKS} links")).await,
                (Err(error), _) => pause(format!("cannot accept: {error}")).await,
            }
        }
    }

    async fn link(self: Arc<Self>, stream: TcpStream, _place: OwnedSemaphorePermit) {
        let _ = stream.set_nodelay(true);
        match channel::accept(stream, &self.credential, &self.clock).await {
            Ok((stream, peer)) => session::serve(&self, stream, peer).await,
            Err(HandshakeError::Refused(refusal)) => log(format!("refused a peer: {refusal}")),
            Err(_) => {}
        }
    }

    async fn with_registry<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Registry) -> Result<T, RegistryError> + Send + 'static,
    ) -> Result<T, String> {
        self.on_disk(|this| work(&mut this.registry.lock().unwrap_or_else(PoisonError::into_inner)))
            .await
    }

    /// Runs `work` where it may wait for the disk. It finishes even if the caller hangs up.
    async fn on_disk<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, RegistryError> + Send + 'static,
    ) -> Result<T, String> {
        let this = self.clone();
        let done = tokio::task::spawn_blocking(move || work(&this)).await;
        done.map_err(|_| "the provisioner failed")?.map_err(|error| error.to_string())
    }
}

async fn pause(cause: String) {
    log(cause);
    tokio::time::sleep(ACCEPT_PAUSE).await;
}

fn log(line: String) {
    let _ = writeln!(std::io::stderr(), "phoenix: provisioner: {line}");
}

#[cfg(test)]
mod tests;
