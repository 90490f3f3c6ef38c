//! Collapsing (RFC 9111 section 4): who is already asking the origin for what, and which URLs are
//! not worth waiting for.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use clock::Time;
use parking_lot::Mutex;

use crate::budget::Budget;
use crate::flight::{Flight, Outcome, Reader};
use crate::tier::{Id, index};

const SHARDS: usize = 256;
const MARKS: usize = 1 << 16;
/// How long a URL's requests go straight to the origin after a reply that could not be shared.
const MARK_SECONDS: u64 = 120;
/// A mark holds the top of a fingerprint, and in these bits the second at which it was made.
const SECOND: u64 = (1 << 24) - 1;

pub(crate) struct Flights {
    shards: Box<[Shard]>,
    marks: Box<[AtomicU64]>,
    budget: Arc<Budget>,
}

#[derive(Default)]
#[repr(align(64))]
struct Shard {
    flights: Mutex<HashMap<Id, Arc<Flight>>>,
    landings: AtomicU64,
}

pub(crate) enum Joined {
    Leading(Lead),
    Following(Reader),
    /// A flight landed since the caller looked in the tiers, and may have left what it wants.
    LookAgain,
}

/// The duty to ask the origin for those who wait. Dropping it lets them elect another.
pub(crate) struct Lead {
    flights: Arc<Flights>,
    id: Id,
    pub(crate) flight: Arc<Flight>,
}

impl Flights {
    pub(crate) fn new(budget: Arc<Budget>) -> Arc<Self> {
        Arc::new(Self {
            shards: (0..SHARDS).map(|_| Shard::default()).collect(),
            marks: (0..MARKS).map(|_| AtomicU64::new(0)).collect(),
            budget,
        })
    }

    /// Read this before a lookup, and give it to [`join`](Self::join).
    pub(crate) fn landings(&self, id: Id) -> u64 {
        self.shard(id).landings.load(Ordering::Acquire)
    }

    pub(crate) fn join(self: &Arc<Self>, id: Id, landings: Option<u64>) -> Joined {
        let mut flights = self.shard(id).flights.lock();
        if let Some(reader) = flights.get(&id).and_then(Flight::reader) {
            return Joined::Following(reader);
        }
        if landings.is_some_and(|seen| seen != self.landings(id)) {
            return Joined::LookAgain;
        }
        let flight = Flight::new(self.budget.charge(0));
        flights.insert(id, flight.clone());
        Joined::Leading(Lead { flights: self.clone(), id, flight })
    }

    /// Takes no more followers for this flight.
    pub(crate) fn close(&self, id: Id, flight: &Arc<Flight>) {
        let shard = self.shard(id);
        let mut flights = shard.flights.lock();
        if flights.get(&id).is_some_and(|listed| Arc::ptr_eq(listed, flight)) {
            flights.remove(&id);
            shard.landings.fetch_add(1, Ordering::Release);
        }
    }

    pub(crate) fn is_unshared(&self, id: Id, now: Time) -> bool {
        let mark = self.mark(id).load(Ordering::Relaxed);
        // Another worker's clock reading may be a little ahead of this one.
        let age = (now.as_secs() + 1).wrapping_sub(mark) & SECOND;
        mark & !SECOND == id.fingerprint() & !SECOND && age <= MARK_SECONDS
    }

    pub(crate) fn set_unshared(&self, id: Id, unshared: bool, now: Time) {
        let (mark, tag) = (self.mark(id), id.fingerprint() & !SECOND);
        let old = mark.load(Ordering::Relaxed);
        let new = match unshared {
            true => tag | now.as_secs() & SECOND,
            false if old & !SECOND == tag => 0,
            false => old,
        };
        // Workers share the line, so it is not written for nothing.
        if new != old {
            mark.store(new, Ordering::Relaxed);
        }
    }

    fn mark(&self, id: Id) -> &AtomicU64 {
        &self.marks[index(id.fingerprint(), MARKS)]
    }

    fn shard(&self, id: Id) -> &Shard {
        &self.shards[index(id.url, SHARDS)]
    }
}

impl Lead {
    /// Ends a flight that has no body to share.
    pub(crate) fn end(self, outcome: Outcome) {
        self.flights.close(self.id, &self.flight);
        self.flight.announce(outcome);
    }
}

impl Drop for Lead {
    fn drop(&mut self) {
        self.flights.close(self.id, &self.flight);
        self.flight.announce(Outcome::LeaderVanished);
    }
}
