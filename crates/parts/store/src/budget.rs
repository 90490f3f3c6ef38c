//! Counts memory for as long as it is really held: by a fill in progress, or by a slow visitor
//! who is still reading an object that the tier has evicted.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;

const MAX_OBJECT: u64 = 16 << 20;

pub(crate) struct Budget {
    live: AtomicU64,
    memory: u64,
}

/// Gives its bytes back when dropped.
pub(crate) struct Charge {
    budget: Arc<Budget>,
    bytes: u64,
}

struct Charged {
    bytes: Vec<u8>,
    _charge: Charge,
}

impl Budget {
    pub(crate) fn new(memory: u64) -> Arc<Self> {
        Arc::new(Self { live: AtomicU64::new(0), memory })
    }

    /// The largest body that the memory tier takes.
    pub(crate) fn largest_object(&self) -> u64 {
        (self.memory / 8).min(MAX_OBJECT)
    }

    /// What is left for the memory tier beside the disk tier's index, with room for that to triple:
    /// it grows on another thread, which the allocator does not hand what a worker has freed.
    pub(crate) fn beside(&self, index: u64) -> u64 {
        self.memory - (3 * index).min(self.memory / 4)
    }

    /// Whether what is held outside the tier, which holds `in_tier`, may grow by `more`.
    pub(crate) fn allows(&self, more: u64, in_tier: u64) -> bool {
        self.live.load(Ordering::Relaxed).saturating_sub(in_tier) + more <= self.memory / 4
    }

    pub(crate) fn charge(self: &Arc<Self>, bytes: u64) -> Charge {
        self.live.fetch_add(bytes, Ordering::Relaxed);
        Charge { budget: self.clone(), bytes }
    }

    /// `weight` stays charged until the last slice of the result is dropped.
    pub(crate) fn hold(self: &Arc<Self>, bytes: Vec<u8>, weight: u64) -> Bytes {
        Bytes::from_owner(Charged { bytes, _charge: self.charge(weight) })
    }
}

impl Charge {
    pub(crate) fn set(&mut self, bytes: u64) {
        self.budget.live.fetch_add(bytes.wrapping_sub(self.bytes), Ordering::Relaxed);
        self.bytes = bytes;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_keeps_the_whole_body_charged() {
        let budget = Budget::new(400);
        let slice = budget.hold(vec![0; 100], 100).slice(..1);
        assert!(!budget.allows(1, 0));
        assert!(budget.allows(100, 100));
        drop(slice);
        assert!(budget.allows(100, 0));
    }
}
