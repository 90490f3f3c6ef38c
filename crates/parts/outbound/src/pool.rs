//! The connections that one worker keeps for one site, and the bound on its requests.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{self, Semaphore};
use tokio::time::{sleep, timeout};

use crate::http1::Connection;
use crate::http2::Link;
use crate::per_thread::PerThread;
use crate::{Error, Settings};

/// Idle connections are looked at this many times before they are too old.
const SWEEPS: u32 = 16;

/// A site's pools, one for each worker that has used it.
pub(crate) struct Pools {
    limits: Limits,
    pools: PerThread<Arc<Pool>>,
}

#[derive(Clone, Copy)]
struct Limits {
    origins: usize,
    max_active: usize,
    max_idle: usize,
    keep_idle: Duration,
}

pub(crate) struct Pool {
    limits: Limits,
    places: Semaphore,
    /// Counts requests, so that origins take turns.
    turn: AtomicUsize,
    /// For each origin, held while an HTTP/2 connection is opened, so that a burst opens one.
    opening: Box<[sync::Mutex<()>]>,
    /// Only one worker takes this lock. It is there so that futures are `Send`.
    idle: Mutex<Idle>,
}

#[derive(Default)]
struct Idle {
    /// Oldest first.
    connections: VecDeque<Kept<Box<Connection>>>,
    /// These stay here while they are in use.
    links: Vec<Kept<Arc<Link>>>,
    is_swept: bool,
}

struct Kept<T> {
    origin: usize,
    /// How many it has seen since its last use.
    sweeps: u32,
    open: T,
}

/// The task that closes idle connections. They cannot outlast their worker's runtime, which drops
/// this as it ends, so those that are left go with it.
struct Sweeper(Weak<Pool>);

/// The right to have one request in flight.
pub(crate) struct Place(Arc<Pool>);

impl Pools {
    pub(crate) fn new(
        &Settings { max_active, max_idle, keep_idle, .. }: &Settings,
        origins: usize,
    ) -> Self {
        Self {
            limits: Limits { origins, max_active, max_idle, keep_idle },
            pools: PerThread::new(),
        }
    }

    pub(crate) fn local(&self) -> &Arc<Pool> {
        self.pools.get_or(|| {
            let places = Semaphore::new(self.limits.max_active.min(Semaphore::MAX_PERMITS));
            Arc::new(Pool {
                limits: self.limits,
                places,
                turn: AtomicUsize::new(0),
                opening: (0..self.limits.origins).map(|_| sync::Mutex::new(())).collect(),
                idle: Mutex::default(),
            })
        })
    }
}

impl Pool {
    pub(crate) async fn enter(pool: &Arc<Self>, patience: Duration) -> Result<Place, Error> {
        let permit = match pool.places.try_acquire() {
            Ok(permit) => permit,
            Err(_) => {
                let waited = Box::pin(timeout(patience, pool.places.acquire())).await;
                waited.ok().and_then(Result::ok).ok_or(Error::Busy)?
            }
        };
        permit.forget();
        Ok(Place(pool.clone()))
    }

    /// Adds to the idle connections, and sees to it that they are swept.
    fn add(pool: &Arc<Self>, add: impl FnOnce(&mut Idle)) {
        let mut idle = pool.idle.lock();
        add(&mut idle);
        if mem::replace(&mut idle.is_swept, true) {
            return;
        }
        // With no runtime, or one that is ending, the sweeper is dropped here and takes the lock.
        drop(idle);
        let sweeper = Sweeper(Arc::downgrade(pool));
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(sweeper.run(pool.limits.keep_idle / SWEEPS));
        }
    }
}

impl Sweeper {
    /// Closes connections that are too old or that the origin has closed, until none is left.
    async fn run(self, period: Duration) {
        loop {
            sleep(period).await;
            let Some(pool) = self.0.upgrade() else { return };
            let mut idle = pool.idle.lock();
            idle.connections.retain_mut(|kept| {
                kept.sweeps += 1;
                kept.sweeps < SWEEPS && kept.open.is_reusable()
            });
            idle.links.retain_mut(|kept| {
                kept.sweeps = if Link::is_in_use(&kept.open) { 0 } else { kept.sweeps + 1 };
                kept.sweeps < SWEEPS && kept.open.is_open()
            });
            if idle.connections.is_empty() && idle.links.is_empty() {
                return;
            }
        }
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        if let Some(pool) = self.0.upgrade() {
            *pool.idle.lock() = Idle::default();
        }
    }
}

impl Place {
    pub(crate) fn next_turn(&self) -> usize {
        self.0.turn.fetch_add(1, Ordering::Relaxed)
    }

    /// The connection that was used last, which the origin is least likely to be closing.
    pub(crate) fn take_idle(&self, origin: usize) -> Option<Box<Connection>> {
        let connections = &mut self.0.idle.lock().connections;
        loop {
            let last = connections.iter().rposition(|kept| kept.origin == origin)?;
            let mut connection = connections.remove(last)?.open;
            if connection.is_reusable() {
                return Some(connection);
            }
        }
    }

    pub(crate) fn keep(self, origin: usize, connection: Box<Connection>) {
        Pool::add(&self.0, |idle| {
            idle.connections.push_back(Kept { origin, sweeps: 0, open: connection });
            if idle.connections.len() > self.0.limits.max_idle {
                idle.connections.pop_front();
            }
        });
    }

    /// An HTTP/2 connection with room for one more request.
    pub(crate) fn share_link(&self, origin: usize) -> Option<Arc<Link>> {
        let links = &mut self.0.idle.lock().links;
        let kept =
            links.iter_mut().find(|kept| kept.origin == origin && Link::has_room(&kept.open))?;
        kept.sweeps = 0;
        Some(kept.open.clone())
    }

    /// Opens an HTTP/2 connection, unless another request has done so in the meantime.
    pub(crate) async fn add_link(
        &self,
        origin: usize,
        open: impl Future<Output = Result<Arc<Link>, Error>>,
    ) -> Result<Arc<Link>, Error> {
        let _opening = self.0.opening[origin].lock().await;
        if let Some(link) = self.share_link(origin) {
            return Ok(link);
        }
        let link = open.await?;
        Pool::add(&self.0, |idle| idle.links.push(Kept { origin, sweeps: 0, open: link.clone() }));
        Ok(link)
    }

    /// Lets the requests on `link` finish, and gives it no more.
    pub(crate) fn retire(&self, link: &Arc<Link>) {
        self.0.idle.lock().links.retain(|kept| !Arc::ptr_eq(&kept.open, link));
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.places.add_permits(1);
    }
}
