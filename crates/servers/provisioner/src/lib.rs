//! The provisioner: keeps owners' sites, and leases each to the conclaves that its policy accepts.
//!
//! Start at [`Provisioner::serve`]. `session` says who may make which call, and `registry` holds
//! the sites, whose encrypted form in the `store` is a `record`. `commit` makes a change durable,
//! through `etcd` where there are `replicas`.

mod commit;
mod etcd;
mod fleet;
mod logs;
mod managed;
mod page;
mod record;
mod registry;
mod replicas;
mod session;
mod store;
mod traffic;

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use channel::{Attester, Credential, HandshakeError};
use clock::Clock;
use commit::Follower;
use etcd::Etcd;
pub use etcd::EtcdSettings;
use fleet::Fleet;
use logs::Logs;
use notation::{Domain, log};
use parking_lot::Mutex;
use protocol::feed::Board;
pub use registry::RegistryError;
use registry::{Change, Held, Registry};
use replicas::Replica;
use rustix::process::{Resource, getrlimit};
use secret::{Key, PublicKey};
use serde::{Deserialize, Serialize};
use session::Conclaves;
use site::{Site, SiteId};
use store::Position;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::JoinSet;

/// From the operator.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Settings {
    /// The owners who need no admission and have every domain: those whose machine this is.
    pub owners: Vec<PublicKey>,
    /// The conclaves that need no join token. Each site's policy still decides which get it.
    pub conclaves: tee::Policy,
    pub operator: Option<PublicKey>,
    /// The replicas. This one may be among them.
    pub peers: Vec<SocketAddr>,
    pub etcd: Option<EtcdSettings>,
    /// Where owners' CAs, webhooks and DNS servers may be.
    pub acme_networks: Option<notation::List<site::rules::Network>>,
}

#[derive(Debug)]
pub struct Provisioner {
    settings: Settings,
    credential: Credential,
    identity: PublicKey,
    clock: Clock,
    registry: Mutex<Registry>,
    /// Held for the whole of a change, also when there is no etcd.
    follower: Arc<tokio::sync::Mutex<Option<Follower>>>,
    /// Whether this replica has lately seen all that the others have committed.
    current: watch::Sender<bool>,
    position: watch::Receiver<Position>,
    fleet: watch::Receiver<Arc<Fleet>>,
    locked: watch::Receiver<HashMap<SiteId, PublicKey>>,
    retracted: watch::Receiver<HashMap<SiteId, u64>>,
    board: Arc<Board<Held>>,
    deposits: registry::Deposits,
    logs: Logs,
    replicas: Vec<Replica>,
    conclaves: Conclaves,
    traffic: traffic::Meter,
}

const MAX_LINKS: usize = 4096;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// For the store, etcd, other replicas, CAs and the status page.
const RESERVED_FILES: u64 = 128;
const COMPLAIN_EVERY: Duration = Duration::from_secs(10);

impl Provisioner {
    /// Opens or makes the store in `folder`. With no `sealing_key`, or another one than before,
    /// the sites in it stay locked until a replica shares their keys or their owners push again.
    pub fn open(
        settings: Settings,
        folder: &Path,
        attester: impl Attester + 'static,
        sealing_key: Option<Key>,
        clock: Clock,
    ) -> Result<Arc<Self>, RegistryError> {
        let registry = Registry::open(folder, sealing_key, settings.owners.clone(), clock.clone())?;
        let identity = registry.identity()?;
        let etcd = settings.etcd.as_ref().map(|etcd| Etcd::new(etcd, &clock)).transpose()?;
        Ok(Arc::new(Self {
            identity: identity.public_key(),
            credential: Credential::attested(attester, Some(identity)),
            clock,
            current: watch::Sender::new(etcd.is_none()),
            follower: Arc::new(etcd.map(Follower::new).into()),
            position: registry.position.subscribe(),
            fleet: registry.fleet.subscribe(),
            locked: registry.locked.subscribe(),
            retracted: registry.retracted.subscribe(),
            board: registry.board().clone(),
            deposits: registry.deposits.clone(),
            registry: Mutex::new(registry),
            logs: Logs::open(folder)?,
            replicas: settings.peers.iter().copied().map(Replica::new).collect(),
            conclaves: Conclaves::default(),
            traffic: traffic::Meter::default(),
            settings,
        }))
    }

    /// The key that a policy can pin.
    pub fn identity(&self) -> PublicKey {
        self.identity
    }

    /// Serves owners, the operator, keyservers and replicas. Dropping the future ends every link.
    pub async fn serve(self: Arc<Self>, listeners: Vec<TcpListener>) -> Infallible {
        let mut tasks = JoinSet::new();
        tasks.spawn(self.clone().follow_store());
        tasks.spawn(self.clone().keep_deposits_unlocked());
        tasks.spawn(self.clone().keep_unlocked());
        tasks.spawn(self.clone().keep_certified());
        tasks.spawn(self.clone().keep_replacing());
        let places = Arc::new(Semaphore::new(most_links().0));
        for listener in listeners {
            tasks.spawn(self.clone().accept(listener, places.clone()));
        }
        match tasks.join_next().await {
            Some(Err(failed)) if failed.is_panic() => {
                std::panic::resume_unwind(failed.into_panic())
            }
            _ => std::future::pending().await,
        }
    }

    async fn accept(self: Arc<Self>, listener: TcpListener, places: Arc<Semaphore>) -> Infallible {
        let (mut links, mut complained) = (JoinSet::new(), None::<Instant>);
        loop {
            while links.try_join_next().is_some() {}
            let accepted = listener.accept().await.map(|(stream, _)| stream);
            let complaint = match (accepted, places.clone().try_acquire_owned()) {
                (Ok(stream), Ok(place)) => {
                    links.spawn(self.clone().link(stream, place));
                    continue;
                }
                (Ok(_), Err(_)) => format!("shedding load: {}", most_links().1),
                (Err(error), _) => {
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    format!("cannot accept: {error}")
                }
            };
            if complained.is_none_or(|last| last.elapsed() > COMPLAIN_EVERY) {
                complained = Some(Instant::now());
                log(format!("provisioner: {complaint}"));
            }
        }
    }

    async fn link(self: Arc<Self>, stream: TcpStream, _place: OwnedSemaphorePermit) {
        let _ = protocol::provisioner::keep_watch(&stream);
        match channel::accept(stream, &self.credential, &self.clock).await {
            Ok((stream, peer)) => session::serve(&self, stream, peer).await,
            Err(HandshakeError::Refused(refusal)) => {
                log(format!("provisioner: refused a peer: {refusal}"))
            }
            Err(_) => {}
        }
    }

    /// The first domain of the site that its owner may not serve.
    fn ungranted<'a>(&self, fleet: &Fleet, site: &'a Site) -> Option<&'a Domain> {
        fleet.ungranted(site).filter(|_| !self.settings.owners.contains(&site.owner))
    }

    /// Catches up with the other replicas, their keys included, so that a push builds on one state.
    async fn settle(self: &Arc<Self>) -> Result<(), String> {
        self.change(|_| Ok((Change::default(), ()))).await?;
        self.unlock_briefly().await;
        Ok(())
    }

    async fn with_registry<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Registry) -> Result<T, RegistryError> + Send + 'static,
    ) -> Result<T, String> {
        self.on_disk(|this| work(&mut this.registry.lock())).await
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

/// With the limit that decides it, in words.
fn most_links() -> (usize, String) {
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    match usize::try_from(files.saturating_sub(RESERVED_FILES).max(files / 2)) {
        Ok(room) if room < MAX_LINKS => {
            let limit = format!("the limit of {files} open files (RLIMIT_NOFILE, `ulimit -n`)");
            (room, format!("{limit} leaves room for {room} links"))
        }
        _ => (MAX_LINKS, format!("it takes at most {MAX_LINKS} links")),
    }
}

#[cfg(test)]
mod tests;
