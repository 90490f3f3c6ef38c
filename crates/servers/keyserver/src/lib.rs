//! The keyserver: the only member of a conclave that holds private keys.
//!
//! [`Keyserver::follow`] leases sites from a provisioner, and [`Keyserver::serve`] answers one
//! member's link with sites and signatures. Keys reach no disk, and no call returns one.

mod agent;
mod handshake;
mod keyring;

use std::sync::Arc;

pub use agent::Settings;
use channel::{Call, Client, Credential, LinkError, Request, Stream};
use clock::Clock;
use keyring::Keyring;
use protocol::FRAME_LIMIT;
use protocol::feed::{Applied, Board, Reader, Watch};
use protocol::keyserver::{EdgeSecrets, Sign};
use protocol::logs::Append;
use tokio::sync::watch;

/// Clones share the keys, and may be used on any thread.
#[derive(Clone, Debug)]
pub struct Keyserver {
    board: Arc<Board<Keyring>>,
    clock: Clock,
    /// The agent's link to a provisioner, while it has one.
    upstream: watch::Sender<Option<Client>>,
}

impl Keyserver {
    pub fn new(clock: Clock) -> Self {
        Self { board: Board::new(), clock, upstream: watch::Sender::default() }
    }

    /// Keeps the sites and their leases current, through any outage of the provisioners.
    pub async fn follow(&self, settings: watch::Receiver<Settings>, credential: Credential) -> ! {
        agent::Agent::new(self, credential).run(settings).await
    }

    /// Answers a member that init connected, until it hangs up.
    ///
    /// Signing takes place on the calling thread. A thread for each link therefore gives each edge
    /// worker a signer of its own, with no hand-over between threads.
    pub async fn serve(&self, link: impl Stream) -> Result<(), LinkError> {
        let reader = self.board.reader();
        channel::serve(link, FRAME_LIMIT, |request| self.answer(request, &reader)).await
    }

    async fn answer(&self, request: Request, reader: &Reader<Keyring>) -> channel::Response {
        match request.method() {
            Sign::METHOD => request.answer(|call| self.sign(call)).await,
            Watch::<EdgeSecrets>::METHOD => {
                let next =
                    async |watch| Ok(reader.next(watch, |held| Ok(held.secrets.edge())).await);
                request.answer::<Watch<EdgeSecrets>, _>(next).await
            }
            Applied::METHOD => request.answer_now(|applied| {
                reader.applied(applied);
                Ok(())
            }),
            Append::METHOD => request.answer(|blocks| self.forward(blocks)).await,
            _ => request.unknown(),
        }
    }

    async fn forward(&self, blocks: Append) -> Result<(), String> {
        let upstream = self.upstream.borrow().clone().ok_or("there is no provisioner")?;
        upstream.call(&blocks, Append::DEADLINE).await.map_err(|error| error.to_string())
    }

    async fn sign(&self, call: Sign) -> Result<serde_bytes::ByteBuf, String> {
        let lease = match self.board.get(&call.site) {
            Some(lease) => lease,
            None => {
                // Just after a restart the keys are still on their way.
                let _ = tokio::time::timeout(agent::FIRST_SITES, self.board.opened()).await;
                self.board.get(&call.site).ok_or("the keyserver holds no such site")?
            }
        };
        let now = self.clock.spend().map_err(|stale| stale.to_string())?;
        let signature = keyring::sign(&lease, &call, now).map_err(|refusal| refusal.to_string())?;
        Ok(signature.into())
    }
}
