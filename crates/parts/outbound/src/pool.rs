//! The connections that one worker keeps for one site, and the bound on its requests.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::exchange::Connection;
use crate::{Error, Settings};

/// Workers beyond this many share pools with others.
const SLOTS: usize = 128;
/// Idle connections are looked at this many times before they are too old.
const SWEEPS: u32 = 16;

/// A site's pools, one for each worker that has used it.
pub(crate) struct Pools {
    limits: Limits,
    slots: OnceLock<Box<[OnceLock<Arc<Pool>>]>>,
}

#[derive(Clone, Copy)]
struct Limits {
    max_active: usize,
    max_idle: usize,
    keep_idle: Duration,
}

pub(crate) struct Pool {
    limits: Limits,
    places: Semaphore,
    /// Only one worker takes this lock. It is there so that futures are `Send`.
    idle: Mutex<Idle>,
}

#[derive(Default)]
struct Idle {
    /// Oldest first, each with the number of sweeps that it has seen.
    connections: VecDeque<(Box<Connection>, u32)>,
    is_swept: bool,
}

/// The right to have one request in flight.
pub(crate) struct Place(Arc<Pool>);

impl Pools {
    pub(crate) fn new(&Settings { max_active, max_idle, keep_idle, .. }: &Settings) -> Self {
        Self { limits: Limits { max_active, max_idle, keep_idle }, slots: OnceLock::new() }
    }

    pub(crate) fn local(&self) -> &Arc<Pool> {
        static WORKERS: AtomicUsize = AtomicUsize::new(0);
        thread_local! {
            static SLOT: usize = WORKERS.fetch_add(1, Ordering::Relaxed) % SLOTS;
        }
        let slots = self.slots.get_or_init(|| (0..SLOTS).map(|_| OnceLock::new()).collect());
        slots[SLOT.with(|slot| *slot)].get_or_init(|| {
            let places = Semaphore::new(self.limits.max_active.min(Semaphore::MAX_PERMITS));
            Arc::new(Pool { limits: self.limits, places, idle: Mutex::default() })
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

    /// Closes connections that are too old or that the origin has closed, until none is left.
    async fn sweep(pool: Weak<Self>, period: Duration) {
        loop {
            sleep(period).await;
            let Some(pool) = pool.upgrade() else { return };
            let mut idle = pool.idle.lock();
            idle.connections.retain_mut(|(connection, sweeps)| {
                *sweeps += 1;
                *sweeps < SWEEPS && connection.is_idle()
            });
            if idle.connections.is_empty() {
                *idle = Idle::default();
                return;
            }
        }
    }
}

impl Place {
    /// The connection that was used last, which the origin is least likely to be closing.
    pub(crate) fn take_idle(&self) -> Option<Box<Connection>> {
        let mut idle = self.0.idle.lock();
        loop {
            let (mut connection, _) = idle.connections.pop_back()?;
            if connection.is_idle() {
                return Some(connection);
            }
        }
    }

    pub(crate) fn keep(self, connection: Box<Connection>) {
        let Pool { limits, idle, .. } = &*self.0;
        let mut idle = idle.lock();
        if !idle.is_swept {
            let Ok(runtime) = Handle::try_current() else { return };
            runtime.spawn(Pool::sweep(Arc::downgrade(&self.0), limits.keep_idle / SWEEPS));
            idle.is_swept = true;
        }
        idle.connections.push_back((connection, 0));
        if idle.connections.len() > limits.max_idle {
            idle.connections.pop_front();
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.places.add_permits(1);
    }
}
