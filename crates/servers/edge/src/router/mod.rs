//! A router in front of edges. It reads the name that a visitor asks for, and passes the bytes on
//! unchanged, so it has no key and sees no plaintext of a TLS connection.
//!
//! `visit` shows the way of a connection: `greeting` finds the name, and `relay` moves the bytes.

mod greeting;
mod pages;
mod relay;
mod settings;
mod visit;

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;
use std::{fmt, io};

#[doc(hidden)]
pub use greeting::{Greeting, Name};
use notation::Domain;
use parking_lot::RwLock;
use protocol::tenancy::nearest_grant;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
pub use settings::{Limits, Route, Settings, Timeouts};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::accept::{self, Door};
use crate::floods::{Floods, Gauge};
use crate::log::Seldom;
use crate::metrics::Labelled;
use crate::{Listeners, admin};

/// It runs on threads of its own. Dropping it cuts every connection.
pub struct Router {
    shared: Arc<Shared>,
    runtime: Option<Runtime>,
    close: watch::Sender<bool>,
    _admin: JoinSet<()>,
}

struct Shared {
    table: RwLock<Arc<Table>>,
    floods: Arc<Floods>,
    open: Gauge,
    /// Connections that have not reached a route yet.
    greeting: Gauge,
    outcomes: Labelled<{ visit::Outcome::NAMES.len() }>,
    /// The limit on open files.
    files: u64,
    stopping: AtomicBool,
    complaints: Seldom,
}

/// The settings, ready for looking up. A connection keeps the one that it began under.
struct Table {
    settings: Settings,
    /// The two limits that the edge's count of clients reads.
    client_limits: crate::Limits,
    /// Places in `settings.routes`, as are the next two.
    by_domain: HashMap<Domain, usize>,
    default: Option<usize>,
    loads: Vec<Arc<Load>>,
}

/// What lasts from one reload to the next for a route whose addresses stay the same.
#[derive(Default)]
struct Load {
    connections: Gauge,
    turn: AtomicUsize,
}

/// Descriptors that are kept for all but connections: in all, and for each route's processes.
const RESERVED_FILES: (u64, u64) = (64, 8);
const POLL: Duration = Duration::from_millis(10);
/// How long a stop waits for visitors who have connected and said nothing yet.
const LAST_GREETINGS: Duration = Duration::from_millis(750);

impl Router {
    /// With no `workers`, one a core. It calls [`allow_all_files`].
    pub fn start(
        listeners: Listeners,
        workers: Option<usize>,
        settings: Settings,
    ) -> io::Result<Self> {
        allow_all_files();
        let shared = Arc::new(Shared {
            table: RwLock::new(Arc::new(Table::new(settings, None))),
            floods: Arc::new(Floods::new()),
            open: Gauge::default(),
            greeting: Gauge::default(),
            outcomes: Default::default(),
            files: accept::open_files(),
            stopping: AtomicBool::new(false),
            complaints: Seldom::default(),
        });
        // Named here, since tokio would take the count from the environment.
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(workers.unwrap_or_else(cores)).thread_name("router");
        let runtime = builder.enable_all().build()?;
        let (handle, close) = (runtime.handle().clone(), watch::Sender::new(false));
        let mut router = Self { shared, runtime: Some(runtime), close, _admin: JoinSet::new() };
        let _inside = handle.enter();
        router._admin = admin::start(&router.shared, listeners.admin)?;
        for (listeners, door) in [(listeners.listen, Door::Tls), (listeners.http, Door::Plain)] {
            for listener in listeners {
                accept::prepare(&listener)?;
                let (shared, closed) = (router.shared.clone(), router.close.subscribe());
                handle.spawn(shared.accept(
                    tokio::net::TcpListener::from_std(listener)?,
                    door,
                    closed,
                ));
            }
        }
        Ok(router)
    }

    /// It applies to new connections, and closes none.
    pub fn reconfigure(&self, settings: Settings) {
        let table = Arc::new(Table::new(settings, Some(&self.shared.table())));
        *self.shared.table.write() = table;
    }

    /// Takes the connections that are already queued, and then no more. Returns once they have
    /// reached their routes, which can then be told to stop.
    pub async fn close(&self) {
        self.shared.stopping.store(true, Ordering::Relaxed);
        self.close.send_replace(true);
        self.close.closed().await;
        emptied(&self.shared.greeting, LAST_GREETINGS).await;
    }

    /// Waits for the open connections to end, and returns how many have not.
    pub async fn drain(self, patience: Duration) -> u32 {
        emptied(&self.shared.open, patience).await;
        self.shared.open.get()
    }
}

/// Raises this process's limit on open files to the hard limit.
pub fn allow_all_files() {
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}

async fn emptied(gauge: &Gauge, patience: Duration) {
    let start = Instant::now();
    while gauge.get() > 0 && start.elapsed() < patience {
        sleep(POLL).await;
    }
}

impl Shared {
    fn table(&self) -> Arc<Table> {
        self.table.read().clone()
    }

    /// Each takes two descriptors.
    fn most_connections(&self, table: &Table) -> u32 {
        let reserved = RESERVED_FILES.0 + RESERVED_FILES.1 * table.loads.len() as u64;
        let room = u32::try_from(self.files.saturating_sub(reserved) / 2).unwrap_or(u32::MAX);
        room.clamp(1, table.settings.limits.connections.get())
    }

    async fn accept(
        self: Arc<Self>,
        listener: tokio::net::TcpListener,
        door: Door,
        mut closed: watch::Receiver<bool>,
    ) {
        let accepting = async {
            loop {
                match listener.accept().await {
                    Ok((socket, peer)) => self.admit(socket, peer, door),
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                    Err(error) => {
                        self.complain(format_args!("cannot accept a connection: {error}"));
                        sleep(10 * POLL).await;
                    }
                }
            }
        };
        tokio::select! {
            () = accepting => {}
            _ = closed.wait_for(|&closed| closed) => {}
        }
        // Those in the backlog think that they are connected.
        let Ok(listener) = listener.into_std() else { return };
        let backlog = std::iter::from_fn(|| TcpListener::accept(&listener).ok());
        for (socket, peer) in backlog.take(self.most_connections(&self.table()) as usize) {
            let socket = socket.set_nonblocking(true).and(Ok(socket));
            if let Ok(socket) = socket.and_then(tokio::net::TcpStream::from_std) {
                self.admit(socket, peer, door);
            }
        }
    }

    fn complain(&self, message: fmt::Arguments<'_>) {
        self.complaints.line_of("router", message);
    }
}

impl Table {
    /// Of two routes that name one domain, or are both the default, the first has it.
    fn new(settings: Settings, before: Option<&Self>) -> Self {
        let mut by_domain = HashMap::new();
        for (place, route) in settings.routes.iter().enumerate().rev() {
            by_domain.extend(route.domains.iter().map(|domain| (domain.clone(), place)));
        }
        let known: HashMap<&Vec<SocketAddr>, &Arc<Load>> = (before.iter())
            .flat_map(|old| old.settings.routes.iter().map(|route| &route.to).zip(&old.loads))
            .collect();
        let load = |route: &Route| known.get(&route.to).copied().cloned().unwrap_or_default();
        let Limits { client_connections, exempt, .. } = settings.limits.clone();
        Self {
            client_limits: crate::Limits { client_connections, exempt, ..Default::default() },
            by_domain,
            default: settings.routes.iter().position(|route| route.default),
            loads: settings.routes.iter().map(load).collect(),
            settings,
        }
    }

    fn find(&self, name: Option<&str>) -> Option<(&Route, &Load)> {
        let named = name.and_then(|name| nearest_grant(&self.by_domain, name)).copied();
        named.or(self.default).map(|place| (&self.settings.routes[place], &*self.loads[place]))
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        // Unlike dropping it, this may be done inside another runtime.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl fmt::Debug for Router {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Router").finish_non_exhaustive()
    }
}
