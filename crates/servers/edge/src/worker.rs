//! A thread with its own runtime, its own link to the keyserver and its own connections.

use std::cell::{Cell, OnceCell, Ref, RefCell};
use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::io;
use std::net::TcpListener;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use protocol::keyserver::Keyserver;
use protocol::tenancy::Scope;
use site::SiteId;
use tokio::net::TcpStream;
use tokio::runtime::{Builder, LocalOptions};
use tokio::sync::{Notify, Semaphore, mpsc, oneshot, watch};
use tokio::task::{JoinSet, spawn_local};
use tokio::time::MissedTickBehavior;

use crate::accept::{Acceptor, Arrival, Desk, Door};
use crate::connection::{Connection, Tick, Verdict};
use crate::floods::{Gauge, Limit};
use crate::sites::Sites;
use crate::{Edge, Settings};

/// How often deadlines and leases are checked.
const ROUND: Duration = Duration::from_millis(250);
/// Handshake steps at a time, for each keyserver. Each holds a stack.
const HANDSHAKES: usize = 512;

thread_local! {
 static CURRENT: OnceCell<Weak<Worker>> = const { OnceCell::new() };
}

#[derive(Debug)]
pub(crate) enum Order {
    Serve(Arrival),
    /// Close some connections that are not being used.
    MakeRoom,
}

pub(crate) struct Worker {
    pub(crate) edge: Arc<Edge>,
    /// Its place among the workers.
    pub(crate) index: usize,
    signers: RefCell<HashMap<Scope, Rc<Signer>>>,
    pub(crate) encoders: Gauge,
    sites: Latest<Sites>,
    settings: Latest<Settings>,
    started: Instant,
    now: Cell<Tick>,
    draining: Cell<Option<Tick>>,
    connections: RefCell<HashMap<*const Connection, Rc<Connection>>>,
    emptied: Notify,
    /// Sites that have turned a visitor away since the last round, for lack of room.
    crowded: RefCell<HashSet<SiteId>>,
}

/// A worker's link to one keyserver. Each has its own turns, so one that hangs takes no other's.
pub(crate) struct Signer {
    pub(crate) keyserver: Keyserver,
    pub(crate) handshakes: Semaphore,
}

/// A worker as its starter sees it. It drains and ends once its desk and all clones are dropped.
pub(crate) struct Started {
    pub(crate) desk: Desk,
    pub(crate) ended: oneshot::Receiver<io::Result<()>>,
}

/// The listeners that a worker accepts on, and the signal to stop that.
pub(crate) struct Reception {
    pub(crate) listeners: Vec<(TcpListener, Door)>,
    pub(crate) closed: watch::Receiver<bool>,
}

pub(crate) fn start(
    edge: Arc<Edge>,
    index: usize,
    reception: Option<Reception>,
) -> io::Result<Started> {
    let (orders, inbox) = mpsc::unbounded_channel();
    let (report, ended) = oneshot::channel();
    std::thread::Builder::new().name("edge worker".into()).spawn(move || {
        let runtime =
            Builder::new_current_thread().enable_all().build_local(LocalOptions::default());
        let runtime = match runtime {
            Ok(runtime) => runtime,
            Err(error) => return drop(report.send(Err(error))),
        };
        let work = async {
            if let Some(reception) = reception {
                reception.open(&edge)?;
            }
            // As a task, it is woken by the acceptor on this thread without a system call.
            spawn_local(Rc::new(Worker::new(edge, index)).run(inbox))
                .await
                .map_err(io::Error::other)
        };
        let result = reuse::during(|| runtime.block_on(work));
        // A name lookup that hangs must not hold up the stop.
        runtime.shutdown_background();
        let _ = report.send(result);
    })?;
    Ok(Started { desk: Desk { orders, load: Arc::default() }, ended })
}

impl Reception {
    fn open(self, edge: &Arc<Edge>) -> io::Result<()> {
        let mut acceptors = JoinSet::new();
        for (listener, door) in self.listeners {
            let mut closed = self.closed.clone();
            let stop = async move { drop(closed.wait_for(|&closed| closed).await) };
            acceptors.spawn_local(Acceptor::new(edge.clone(), listener, door)?.run(stop));
        }
        // Dropping the last receiver tells the starter that no more connections will come.
        spawn_local(async move {
            acceptors.join_all().await;
            drop(self.closed);
        });
        Ok(())
    }
}

impl Worker {
    fn new(edge: Arc<Edge>, index: usize) -> Self {
        Self {
            index,
            signers: RefCell::default(),
            encoders: Gauge::default(),
            sites: Latest::of(&edge.sites),
            settings: Latest::of(&edge.settings),
            edge,
            started: Instant::now(),
            now: Cell::default(),
            draining: Cell::new(None),
            connections: RefCell::default(),
            emptied: Notify::new(),
            crowded: RefCell::default(),
        }
    }

    /// This thread's, for code that all workers share.
    pub(crate) fn current() -> Option<Rc<Self>> {
        CURRENT.with(|current| current.get()?.upgrade())
    }

    pub(crate) fn signer(&self, scope: Scope) -> Rc<Signer> {
        let link = || {
            let (keyserver, handshakes) = ((self.edge.link)(scope), Semaphore::new(HANDSHAKES));
            Rc::new(Signer { keyserver, handshakes })
        };
        self.signers.borrow_mut().entry(scope).or_insert_with(link).clone()
    }

    pub(crate) fn sites(&self) -> Ref<'_, Sites> {
        self.sites.get()
    }

    pub(crate) fn settings(&self) -> Ref<'_, Settings> {
        self.settings.get()
    }

    pub(crate) fn now(&self) -> Tick {
        self.now.get()
    }

    pub(crate) fn draining(&self) -> Option<Tick> {
        self.draining.get()
    }

    pub(crate) fn note_crowded(&self, site: SiteId) {
        self.crowded.borrow_mut().insert(site);
    }

    async fn run(self: Rc<Self>, mut inbox: mpsc::UnboundedReceiver<Order>) {
        CURRENT.with(|current| drop(current.set(Rc::downgrade(&self))));
        // Links to owners' keyservers are made for their first handshakes.
        if self.edge.compartments.lock().contains_key(&Scope::All) {
            self.signer(Scope::All);
        }
        spawn_local(self.clone().keep_watch());
        while let Some(order) = inbox.recv().await {
            match order {
                Order::Serve(arrival) => self.serve(arrival),
                Order::MakeRoom => self.make_room(Limit::Connections, |_| true),
            }
        }

        self.draining.set(Some(self.now()));
        self.do_round();
        let patience = self.settings().timeouts.drain.0;
        let emptied = async {
            while !self.connections.borrow().is_empty() {
                self.emptied.notified().await;
            }
        };
        if tokio::time::timeout(patience, emptied).await.is_err() {
            let count = self.connections.borrow().len();
            crate::log::line(format_args!("timeouts.drain has passed; connections cut: {count}"));
        }
    }

    fn serve(self: &Rc<Self>, Arrival { socket, peer, door, seat }: Arrival) {
        let Ok(socket) = TcpStream::from_std(socket) else { return };
        let enrolled = Enrolled::new(Connection::new(self.clone(), socket, peer, door));
        spawn_local(async move {
            enrolled.0.run().await;
            drop((enrolled, seat));
        });
    }

    async fn keep_watch(self: Rc<Self>) {
        let mut rounds = tokio::time::interval(ROUND);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            rounds.tick().await;
            self.do_round();
        }
    }

    fn do_round(&self) {
        self.now.set(self.started.elapsed());
        let (sites, time) = (self.sites(), self.edge.clock.now());
        for connection in self.connections.borrow().values() {
            let is_served = |site| sites.get(site).is_some_and(|tenant| tenant.is_leased(time));
            if connection.visit().is_none_or(|visit| is_served(&visit.site)) {
                connection.check_deadlines();
            } else {
                connection.impose(Verdict::Cut);
            }
        }
        let is_open = |scope: &Scope| self.edge.compartments.lock().contains_key(scope);
        self.signers.borrow_mut().retain(|scope, _| is_open(scope));
        let crowded = self.crowded.take();
        if !crowded.is_empty() {
            let is_crowding = |connection: &Connection| {
                connection.visit().is_some_and(|visit| crowded.contains(&visit.site))
            };
            self.make_room(Limit::SiteConnections, is_crowding);
        }
    }

    /// Closes up to a sixteenth of the connections, those that have been still the longest.
    fn make_room(&self, limit: Limit, among: impl Fn(&Connection) -> bool) {
        let connections = self.connections.borrow();
        let mut still: Vec<_> = connections
            .values()
            .filter(|connection| among(connection))
            .filter_map(|connection| Some((connection.dispensable()?, connection)))
            .collect();
        still.sort_unstable_by_key(|&(how_long, _)| Reverse(how_long));
        for (_, connection) in still.into_iter().take(connections.len().div_ceil(16)) {
            self.edge.floods.refuse(limit);
            connection.impose(Verdict::Cut);
        }
    }
}

/// The worker's own reference to a snapshot, so that a request takes no lock and writes nothing
/// that another core reads.
struct Latest<T>(RefCell<(watch::Receiver<Arc<T>>, Arc<T>)>);

impl<T> Latest<T> {
    fn of(source: &watch::Sender<Arc<T>>) -> Self {
        let mut changes = source.subscribe();
        let current = changes.borrow_and_update().clone();
        Self(RefCell::new((changes, current)))
    }

    /// Never hold the result across an `await`: no newer snapshot is taken up while it is held.
    fn get(&self) -> Ref<'_, T> {
        if let Ok(mut latest) = self.0.try_borrow_mut()
            && latest.0.has_changed().unwrap_or(false)
        {
            let current = latest.0.borrow_and_update().clone();
            latest.1 = current;
        }
        Ref::map(self.0.borrow(), |(_, current)| &**current)
    }
}

/// Keeps a connection on its worker's list for as long as its task lives, even if that panics.
struct Enrolled(Rc<Connection>);

impl Enrolled {
    fn new(connection: Connection) -> Self {
        let connection = Rc::new(connection);
        connection
            .worker
            .connections
            .borrow_mut()
            .insert(Rc::as_ptr(&connection), connection.clone());
        Self(connection)
    }
}

impl Drop for Enrolled {
    fn drop(&mut self) {
        let worker = &self.0.worker;
        let mut connections = worker.connections.borrow_mut();
        connections.remove(&Rc::as_ptr(&self.0));
        if connections.is_empty() && worker.draining().is_some() {
            worker.emptied.notify_one();
        }
    }
}
