//! Notices that a URL was invalidated while a reply for it was on its way.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::tier::index;

const SLOTS: usize = 1 << 14;
/// A slot holds the top half of the last invalidated URL's hash, and a count.
const TAG: u64 = !0 << 32;

pub(crate) struct Stamps(Box<[AtomicU64]>);

/// A URL's slot as it was at some moment.
#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    url: u64,
    seen: u64,
}

impl Stamps {
    pub(crate) fn new() -> Self {
        Self((0..SLOTS).map(|_| AtomicU64::new(0)).collect())
    }

    pub(crate) fn read(&self, url: u64) -> Stamp {
        Stamp { url, seen: self.0[index(url, SLOTS)].load(Ordering::SeqCst) }
    }

    pub(crate) fn invalidate(&self, url: u64) {
        let next = |old: u64| url & TAG | old.wrapping_add(1) & !TAG;
        self.0[index(url, SLOTS)].update(Ordering::SeqCst, Ordering::SeqCst, next);
    }

    /// Another URL in the same slot does not count, or a flood of POSTs could spoil every fill.
    pub(crate) fn holds(&self, stamp: Stamp) -> bool {
        let now = self.read(stamp.url).seen;
        now == stamp.seen || now & TAG != stamp.url & TAG
    }
}
