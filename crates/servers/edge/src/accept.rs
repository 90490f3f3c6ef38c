//! Takes connections from the listeners and gives each to the worker that has the fewest.
//!
//! One task does this for all workers. If each listened for itself, all would wake for every
//! connection, and the quickest would take nearly all of a burst.

use std::io;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::SocketFlags;
use rustix::process::{Resource, getrlimit};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;

use crate::Edge;
use crate::floods::Limit;
use crate::log::Seldom;
use crate::worker::Order;

/// Descriptors that are kept for links, listeners and the cache.
const RESERVED_FILES: u64 = 32;
/// How much the kernel may hold for a visitor beyond what is in flight. Without this, a slow
/// reader pins megabytes, and its progress shows only at long intervals.
const UNSENT_IN_KERNEL: u32 = 256 * 1024;
const ROOM_POLL: Duration = Duration::from_millis(10);
/// How many times to look for room before turning away those who wait.
const ROOM_POLLS: u32 = 150;

/// The kind of listener that a connection came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Door {
    Tls,
    Plain,
}

/// A way to reach a worker.
#[derive(Clone, Debug)]
pub(crate) struct Desk {
    pub(crate) orders: mpsc::UnboundedSender<Order>,
    pub(crate) load: Arc<AtomicUsize>,
}

#[derive(Debug)]
pub(crate) struct Arrival {
    pub(crate) socket: TcpStream,
    pub(crate) peer: IpAddr,
    pub(crate) door: Door,
    pub(crate) seat: Seat,
}

/// Counts a connection until it is dropped.
#[derive(Debug)]
pub(crate) struct Seat {
    edge: Arc<Edge>,
    load: Arc<AtomicUsize>,
}

pub(crate) struct Acceptor {
    edge: Arc<Edge>,
    listener: AsyncFd<TcpListener>,
    door: Door,
    /// Closed to make room for accepting a connection that has to be turned away.
    spare: Option<OwnedFd>,
    complaints: Seldom,
}

impl Acceptor {
    pub(crate) fn new(edge: Arc<Edge>, listener: TcpListener, door: Door) -> io::Result<Self> {
        prepare(&listener)?;
        Ok(Self {
            edge,
            spare: listener.try_clone().ok().map(OwnedFd::from),
            listener: register(listener)?,
            door,
            complaints: Seldom::default(),
        })
    }

    pub(crate) async fn run(mut self, stop: impl Future) {
        tokio::select! {
            _ = self.accept_all() => {}
            _ = stop => {}
        }
        // Those in the backlog think that they are connected.
        while self.has_room() && self.accept_one().is_ok() {}
    }

    async fn accept_all(&mut self) -> io::Result<()> {
        loop {
            tokio::task::consume_budget().await;
            let mut readiness = self.listener.readable().await?;
            if !self.has_room() {
                // Being full is no reason to close anything until someone is waiting.
                if self.is_anyone_waiting() {
                    self.shed().await
                } else {
                    readiness.clear_ready()
                }
                continue;
            }
            match self.accept_one() {
                Ok(()) => {}
                Err(Errno::AGAIN) => readiness.clear_ready(),
                Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM)) => {
                    self.recover(error).await;
                }
                // These are about the one connection, which is gone.
                Err(Errno::CONNABORTED | Errno::INTR | Errno::PROTO) => {}
                Err(error) => {
                    self.complaints.line(format_args!("cannot accept a connection: {error}"));
                    tokio::time::sleep(ROOM_POLL).await;
                }
            }
        }
    }

    fn accept_one(&self) -> Result<(), Errno> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let (socket, peer) = rustix::net::acceptfrom_with(self.listener.get_ref(), flags)?;
        let peer = std::net::SocketAddr::try_from(peer.ok_or(Errno::CONNABORTED)?)?;
        let desks = self.edge.desks.lock();
        if let Some(desk) = desks.iter().min_by_key(|desk| desk.load.load(Ordering::Relaxed)) {
            let seat = Seat::take(&self.edge, desk);
            let arrival = Arrival {
                socket: socket.into(),
                peer: peer.ip().to_canonical(),
                door: self.door,
                seat,
            };
            let _ = desk.orders.send(Order::Serve(arrival));
        }
        Ok(())
    }

    fn has_room(&self) -> bool {
        (self.edge.open.load(Ordering::Relaxed) as u64) < self.edge.most_connections()
    }

    fn is_anyone_waiting(&self) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        let mut listener = [PollFd::new(self.listener.get_ref(), PollFlags::IN)];
        poll(&mut listener, Some(&Timespec::default())) != Ok(0)
    }

    /// Closes connections that their visitors are not using. If there are none, those who wait
    /// are turned away, so that they can try another edge.
    async fn shed(&mut self) {
        let limit = self.edge.most_connections();
        if limit == self.edge.room_in_files() {
            self.complaints.line(format_args!(
                "shedding load: the limit of {} open files (RLIMIT_NOFILE, `ulimit -n`) leaves \
                 file descriptors for {limit} connections",
                self.edge.files
            ));
        } else {
            self.complaints.line(format_args!("shedding load: limits.connections is {limit}"));
        }
        for poll in 0..ROOM_POLLS {
            if poll % 10 == 0 {
                self.ask_for_room();
            }
            tokio::time::sleep(ROOM_POLL).await;
            if self.has_room() {
                return;
            }
        }
        self.turn_away();
    }

    async fn recover(&mut self, error: Errno) {
        match error {
            Errno::MFILE => self.complaints.line(format_args!(
                "shedding load: out of file descriptors, at the limit of {} open files \
                 (RLIMIT_NOFILE, `ulimit -n`)",
                open_files()
            )),
            Errno::NFILE => self.complaints.line(format_args!(
                "shedding load: the system is at its limit of open files (fs.file-max)"
            )),
            _ => self.complaints.line(format_args!("shedding load: {error}")),
        }
        self.ask_for_room();
        tokio::time::sleep(10 * ROOM_POLL).await;
        if self.accept_one() == Err(error) {
            self.turn_away();
        }
    }

    fn ask_for_room(&self) {
        for desk in self.edge.desks.lock().iter() {
            let _ = desk.orders.send(Order::MakeRoom);
        }
    }

    fn turn_away(&mut self) {
        const AT_A_TIME: usize = 1024;
        self.spare = None;
        let listener = self.listener.get_ref();
        for _closed in listener.incoming().take(AT_A_TIME).map_while(Result::ok) {
            self.edge.floods.refuse(Limit::Connections);
        }
        self.spare = listener.try_clone().ok().map(OwnedFd::from);
    }
}

pub(crate) fn prepare(listener: &TcpListener) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    // Accepted sockets inherit these, which saves system calls for each.
    let options = SockRef::from(listener);
    let _ = options.set_tcp_notsent_lowat(UNSENT_IN_KERNEL);
    options.set_tcp_nodelay(true)
}

/// Tokio's own listener would tie each accepted socket to this thread's runtime.
#[expect(unsafe_code, reason = "tokio has no safe way to watch a descriptor")]
fn register(listener: TcpListener) -> io::Result<AsyncFd<TcpListener>> {
    // SAFETY: the listener owns its descriptor, and is never replaced inside the `AsyncFd`.
    Ok(unsafe { AsyncFd::register_with_interest(listener, Interest::READABLE) }?)
}

pub(crate) fn open_files() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

impl Edge {
    pub(crate) fn most_connections(&self) -> u64 {
        self.room_in_files().min(self.settings.borrow().limits.connections.get().into())
    }

    /// A third of the descriptors are left for connections to origins.
    fn room_in_files(&self) -> u64 {
        (self.files.saturating_sub(RESERVED_FILES) / 3 * 2).max(1)
    }
}

impl Seat {
    fn take(edge: &Arc<Edge>, desk: &Desk) -> Self {
        edge.open.fetch_add(1, Ordering::Relaxed);
        desk.load.fetch_add(1, Ordering::Relaxed);
        Self { edge: edge.clone(), load: desk.load.clone() }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.edge.open.fetch_sub(1, Ordering::Relaxed);
        self.load.fetch_sub(1, Ordering::Relaxed);
    }
}
