//! A conclave for each owner, on loopback, and the router in front of them all.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use edge::router::{self, Route, Router};
use notation::{Domain, List};
use secret::PublicKey;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::failure::Failure;
use crate::front::Front;
use crate::host::{GRACE, Host, failure_of};
use crate::listen;
use crate::members::{ADMIN, HTTP, LISTEN, Listeners};
use crate::output::log;

pub(super) struct Conclaves {
    /// Visitors queue on these until the router is opened.
    listeners: Listeners,
    router: Option<Router>,
    /// To the edge's own conclave, which turns away those whom no owner's route takes.
    own: Route,
    owners: BTreeMap<PublicKey, Tenant>,
    /// Also those of owners who have left, while they drain.
    running: JoinSet<()>,
}

/// Dropping it stops the conclave.
struct Tenant {
    route: Route,
    order: watch::Sender<Order>,
    was_ready: watch::Receiver<bool>,
}

/// What one owner's conclave runs with.
#[derive(Clone, PartialEq)]
pub(super) struct Order {
    pub(super) settings: edge::Settings,
    pub(super) keyserver: keyserver::Settings,
    pub(super) folder: Option<PathBuf>,
}

const RESTART_PAUSE: Duration = Duration::from_secs(1);

impl Conclaves {
    /// Also returns the listeners for the edge's own conclave.
    pub(super) fn new(listeners: Listeners) -> Result<(Self, Listeners), Failure> {
        // Each conclave takes descriptors of this process, also before the router runs.
        router::allow_all_files();
        let (inner, route) = on_loopback()?;
        let own = Route { default: true, ..route };
        Ok((
            Self { listeners, router: None, own, owners: BTreeMap::new(), running: JoinSet::new() },
            inner,
        ))
    }

    pub(super) fn listeners(&self) -> &Listeners {
        &self.listeners
    }

    /// The operator's table, as it is for a conclave behind the router.
    pub(super) fn inner_settings(&self, settings: &edge::Settings) -> edge::Settings {
        let https = self.listeners.iter().find(|(name, _)| name == LISTEN);
        let port = https.and_then(|(_, socket)| NonZeroU16::new(socket.local_addr().ok()?.port()));
        edge::Settings {
            public_port: settings.public_port.or(port),
            proxy_protocol: List(Vec::from_iter(Ipv4Addr::LOCALHOST.to_string().parse())),
            ..settings.clone()
        }
    }

    /// Starts the owner's conclave, or reloads it.
    pub(super) fn set(
        &mut self,
        host: &Arc<Host>,
        owner: PublicKey,
        domains: Vec<Domain>,
        order: Order,
    ) -> Result<(), Failure> {
        while self.running.try_join_next().is_some() {}
        if let Some(tenant) = self.owners.get_mut(&owner) {
            tenant.route.domains = domains;
            tenant.order.send_if_modified(|old| std::mem::replace(old, order.clone()) != order);
            return Ok(());
        }
        let (listeners, route) = on_loopback()?;
        let ((order, orders), (ready, was_ready)) = (watch::channel(order), watch::channel(false));
        self.running.spawn(keep_running(host.clone(), owner, listeners, orders, ready));
        self.owners.insert(owner, Tenant { route: Route { domains, ..route }, order, was_ready });
        Ok(())
    }

    pub(super) fn dismiss(&mut self, owner: &PublicKey) {
        self.owners.remove(owner);
    }

    pub(super) async fn ready(&self, owner: &PublicKey) {
        if let Some(tenant) = self.owners.get(owner) {
            let _ = tenant.was_ready.clone().wait_for(|&ready| ready).await;
        }
    }

    pub(super) fn open(&mut self, settings: &edge::Settings) -> Result<(), Failure> {
        let (listeners, workers) =
            (listen::by_name(&self.listeners)?, settings.workers.map(usize::from));
        self.router = Some(Router::start(listeners, workers, self.router_settings(settings))?);
        Ok(())
    }

    pub(super) fn route(&self, settings: &edge::Settings) {
        self.router.iter().for_each(|router| router.reconfigure(self.router_settings(settings)));
    }

    /// The conclaves drain together, and the router carries their last replies.
    pub(super) async fn stop(self, own: Front) -> Result<(), Failure> {
        drop(self.listeners);
        if let Some(router) = &self.router {
            router.close().await;
        }
        drop(self.owners);
        let (stopped, _) = tokio::join!(own.stop(), self.running.join_all());
        if let Some(router) = self.router {
            router.drain(GRACE).await;
        }
        stopped
    }

    fn router_settings(&self, settings: &edge::Settings) -> router::Settings {
        let routes = self.owners.values().map(|tenant| &tenant.route);
        router::Settings {
            routes: routes.chain([&self.own]).cloned().collect(),
            proxy_protocol: settings.proxy_protocol.clone(),
            limits: (&settings.limits).into(),
            timeouts: (&settings.timeouts).into(),
        }
    }
}

/// This process keeps the listeners open, so visitors queue while a conclave starts again.
fn on_loopback() -> Result<(Listeners, Route), Failure> {
    let mut listeners = Listeners::new();
    let mut bind = |name| -> Result<SocketAddr, Failure> {
        listeners.extend(listen::bind(name, &[(Ipv4Addr::LOCALHOST, 0).into()])?);
        Ok(listeners[listeners.len() - 1].1.local_addr()?)
    };
    let (to, http, admin) = (vec![bind(LISTEN)?], vec![bind(HTTP)?], Some(bind(ADMIN)?));
    Ok((listeners, Route { to, http, admin, send_proxy: true, ..Route::default() }))
}

/// Until the sender of `orders` is dropped. Whatever befalls one owner's conclave stays here.
async fn keep_running(
    host: Arc<Host>,
    owner: PublicKey,
    listeners: Listeners,
    mut orders: watch::Receiver<Order>,
    ready: watch::Sender<bool>,
) {
    while orders.has_changed().is_ok() {
        let ended = match live(&host, listeners.clone(), &mut orders, &ready).await {
            Ok(front) => {
                drop(listeners);
                let stopped = front.stop().await;
                return stopped
                    .unwrap_or_else(|failure| log(format!("the conclave of {owner}: {failure}")));
            }
            Err(failure) => failure,
        };
        log(format!("the conclave of {owner} ended ({ended}); starting it again"));
        tokio::time::sleep(RESTART_PAUSE).await;
    }
}

/// Returns the conclave when it is to stop.
async fn live(
    host: &Host,
    listeners: Listeners,
    orders: &mut watch::Receiver<Order>,
    ready: &watch::Sender<bool>,
) -> Result<Front, Failure> {
    let Order { settings, keyserver, folder } = orders.borrow_and_update().clone();
    let mut front =
        Front::launch(host, folder, listeners, settings, Vec::new(), &keyserver).await?;
    loop {
        let was_ready = *ready.borrow();
        tokio::select! {
            Ok(()) = front.conclave.ready(), if !was_ready => drop(ready.send_replace(true)),
            failure = failure_of(&front.conclave) => return Err(failure),
            changed = orders.changed() => {
                if changed.is_err() {
                    return Ok(front);
                }
                let Order { settings, keyserver, .. } = orders.borrow_and_update().clone();
                front.reload(host, settings, &keyserver).await?;
            }
        }
    }
}
