//! A site's purge log, shared between workers so that a hit reads one number and takes no lock.

use std::sync::atomic::{AtomicU64, Ordering};

use cache::{Options, Purge, PurgeLog, Purged};
use parking_lot::RwLock;

use crate::record::Record;

/// Editions are unique in the process, since an entry can outlive the log that cleared it.
static NEXT_EDITION: AtomicU64 = AtomicU64::new(1);

pub(crate) struct Purges {
    log: RwLock<PurgeLog>,
    edition: AtomicU64,
    latest: AtomicU64,
}

impl Purges {
    pub(crate) fn new() -> Self {
        let edition = NEXT_EDITION.fetch_add(1, Ordering::Relaxed).into();
        Self { log: RwLock::default(), edition, latest: AtomicU64::new(0) }
    }

    pub(crate) fn extend(&self, floor: u64, purges: &[Purge]) {
        let mut log = self.log.write();
        log.extend(floor, purges);
        self.latest.store(log.latest(), Ordering::Release);
        self.edition.store(NEXT_EDITION.fetch_add(1, Ordering::Relaxed), Ordering::Release);
    }

    pub(crate) fn latest(&self) -> u64 {
        self.latest.load(Ordering::Acquire)
    }

    pub(crate) fn judge(&self, record: &Record, options: &Options) -> Purged {
        let edition = self.edition.load(Ordering::Acquire);
        if record.cleared.load(Ordering::Relaxed) == edition {
            return Purged::No;
        }
        let purged = self.log.read().judge(record.purge, &record.key, &record.stored, options);
        if purged == Purged::No {
            record.cleared.store(edition, Ordering::Relaxed);
        }
        purged
    }
}
