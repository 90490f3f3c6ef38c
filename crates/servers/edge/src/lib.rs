//! The edge ends visitors' TLS without the sites' keys, caches, and proxies to origins.
//!
//! [`serve`] follows the keyserver's sites and runs the workers. `pipeline/mod.rs` shows the way of a
//! request, in order. Before it come `accept.rs`, `tls/` and `connection/`. The [`router`] stands
//! in front of several edges.

mod accept;
mod access;
mod admin;
mod compartments;
mod compress;
mod connection;
mod demo;
mod evidence;
mod firewall;
mod floods;
mod forwarding;
mod head;
mod incoming;
mod log;
mod metrics;
mod origins;
mod pipeline;
mod proxy_header;
mod redirect;
mod refusal;
pub mod router;
mod settings;
mod sites;
mod tenant;
mod tls;
mod traffic;
mod upload;
mod worker;

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::net::TcpListener;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::{fmt, io};

use accept::{Desk, Door};
use clock::Clock;
use compartments::{Compartment, Plan};
pub use compartments::{folder_owner, owner_folder};
use floods::Floods;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use protocol::keyserver::Keyserver;
use protocol::tenancy::Scope;
#[doc(hidden)]
pub use proxy_header::ProxyHeader;
use secret::PublicKey;
pub use settings::{
    Address, AddressError, CacheSizes, Limits, OtherFleet, Settings, Tenancy, Timeouts,
    worker_count,
};
use sites::Sites;
use tokio::sync::{oneshot, watch};
use worker::Reception;

/// What the edge is given to run with.
pub struct Setup {
    /// The settings now, and after each reload.
    pub settings: watch::Receiver<Settings>,
    pub listeners: Listeners,
    /// Where the cache's disk tier is, if the settings give it a size.
    pub cache_folder: Option<PathBuf>,
    pub clock: Clock,
    /// Whether the platform is `sim`, which the demo page then says.
    pub simulated: bool,
    /// For the evidence that visitors may ask for.
    pub attester: Arc<dyn channel::Attester>,
    /// Those who have a keyserver of their own, now and after each change.
    pub owners: watch::Receiver<Vec<PublicKey>>,
    /// Makes a client with a link of its own. For each keyserver, each worker calls it once, on its
    /// own runtime, and [`serve`] calls it once more to follow the sites.
    pub keyserver: Box<dyn Fn(Scope) -> Keyserver + Send + Sync>,
}

/// Sockets that are bound to the addresses in [`Settings`].
#[derive(Debug, Default)]
pub struct Listeners {
    pub listen: Vec<TcpListener>,
    pub http: Vec<TcpListener>,
    pub admin: Vec<TcpListener>,
}

/// What all workers share.
struct Edge {
    clock: Clock,
    simulated: bool,
    witness: evidence::Witness,
    link: Box<dyn Fn(Scope) -> Keyserver + Send + Sync>,
    compartments: Mutex<HashMap<Scope, Arc<Compartment>>>,
    settings: watch::Sender<Arc<Settings>>,
    sites: watch::Sender<Arc<Sites>>,
    /// The workers that take new connections.
    desks: Mutex<Vec<Desk>>,
    /// Visitors' connections.
    open: AtomicUsize,
    /// The limit on open files.
    files: u64,
    floods: Arc<Floods>,
    firewalls: firewall::Firewalls,
    signing: tls::Signing,
    /// The port of the first listener for HTTPS.
    https_port: u16,
    stopping: AtomicBool,
    /// The operator has run `fleet drain`.
    draining: AtomicBool,
    /// Complaints about load balancers.
    balancers: log::Seldom,
}

type Workers = FuturesUnordered<oneshot::Receiver<io::Result<()>>>;

/// Calls `ready` once the first sites are being served. After `stop` it takes no more connections,
/// and returns when the requests in progress are answered or `timeouts.drain` has passed.
pub async fn serve(setup: Setup, ready: impl FnOnce(), stop: impl Future) -> io::Result<()> {
    let Setup {
        mut settings,
        listeners,
        cache_folder,
        clock,
        simulated,
        attester,
        owners,
        keyserver,
    } = setup;
    let first = settings.borrow_and_update().clone();
    let plan = Plan { tenancy: first.tenancy, sizes: first.cache, folder: cache_folder };
    let https = listeners.listen.first().map(TcpListener::local_addr).transpose()?;
    let edge = Arc::new(Edge {
        clock,
        simulated,
        witness: evidence::Witness::new(attester),
        link: keyserver,
        compartments: Mutex::default(),
        settings: watch::Sender::new(Arc::new(first)),
        sites: watch::Sender::default(),
        desks: Mutex::default(),
        open: AtomicUsize::new(0),
        files: accept::open_files(),
        floods: Arc::new(Floods::new()),
        firewalls: firewall::Firewalls::new(),
        signing: tls::Signing::default(),
        https_port: https.map_or(443, |address| address.port()),
        stopping: AtomicBool::new(false),
        draining: AtomicBool::new(false),
        balancers: log::Seldom::default(),
    });
    let _admin = admin::start(&edge, listeners.admin)?;
    let secure = listeners.listen.into_iter().map(|listener| (listener, Door::Tls));
    let plain = listeners.http.into_iter().map(|listener| (listener, Door::Plain));
    let listeners = secure.chain(plain).collect();

    let (mut following, mut stop) = (pin!(compartments::follow(&edge, plan, owners)), pin!(stop));
    tokio::select! {
        // The first poll opens the compartments.
        biased;
        never = &mut following => match never {},
        () = edge.loaded() => {}
        _ = &mut stop => return Ok(()),
    }

    let mut workers = Workers::new();
    let (close, closed) = watch::channel(false);
    let running = async {
        edge.staff(&mut workers, Some(Reception { listeners, closed }))?;
        ready();
        loop {
            tokio::select! {
                _ = &mut stop => return Ok(()),
                Ok(()) = settings.changed() => {
                    edge.reconfigure(settings.borrow_and_update().clone());
                    edge.staff(&mut workers, None)?;
                }
                Some(ended) = workers.next() => ended.map_err(|_| io::Error::other("a worker failed"))??,
            }
        }
    };
    let outcome = tokio::select! {
        outcome = running => outcome,
        never = &mut following => match never {},
    };

    // Sites are still followed, so that a revocation also ends what is being drained.
    let draining = async {
        edge.stopping.store(true, Ordering::Relaxed);
        close.send_replace(true);
        close.closed().await;
        edge.desks.lock().clear();
        workers.count().await;
        if !edge.flush_logs().await {
            log::line(format_args!("the last lines of sites' logs could not be delivered"));
        }
    };
    tokio::select! {
        () = draining => outcome,
        never = following => match never {},
    }
}

impl Edge {
    /// Starts or retires workers until there are as many as the settings say. The first, which
    /// accepts for all, is never retired.
    fn staff(
        self: &Arc<Self>,
        workers: &mut Workers,
        mut reception: Option<Reception>,
    ) -> io::Result<()> {
        let wanted = self.settings.borrow().worker_count();
        let mut desks = self.desks.lock();
        desks.truncate(wanted);
        while desks.len() < wanted {
            let started = worker::start(self.clone(), desks.len(), reception.take())?;
            desks.push(started.desk);
            workers.push(started.ended);
        }
        Ok(())
    }

    fn reconfigure(&self, settings: Settings) {
        if settings.cache != self.settings.borrow().cache {
            log::line(format_args!("the cache's new size applies after a restart"));
        }
        self.settings.send_replace(Arc::new(settings));
    }
}

impl fmt::Debug for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Setup").field("listeners", &self.listeners).finish_non_exhaustive()
    }
}

impl fmt::Debug for Edge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Edge").finish_non_exhaustive()
    }
}
