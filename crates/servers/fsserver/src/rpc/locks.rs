//! Advisory locks on ranges of bytes, between links.

use std::collections::HashMap;
use std::ops::Range;

use parking_lot::Mutex;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lock {
    Shared,
    Exclusive,
}

/// By inode.
#[derive(Default)]
pub(crate) struct Locks(Mutex<HashMap<u64, Vec<Held>>>);

struct Held {
    link: u64,
    bytes: Range<u64>,
    lock: Lock,
}

/// Of locked files, and of locks on one file.
const MOST: usize = 65_536;

impl Locks {
    /// Replaces what this link has on these bytes.
    pub(super) fn set(
        &self,
        link: u64,
        inode: u64,
        bytes: Range<u64>,
        lock: Option<Lock>,
    ) -> Result<(), Errno> {
        if bytes.is_empty() {
            return Err(Errno::INVAL);
        }
        let mut all = self.0.lock();
        let old = all.get(&inode).map_or(&[][..], Vec::as_slice);
        let mut new = Vec::from_iter(lock.map(|lock| Held { link, bytes: bytes.clone(), lock }));
        for held in old {
            let Range { start, end } = held.bytes;
            let overlaps = start < bytes.end && bytes.start < end;
            let clashes = lock.is_some_and(|lock| [lock, held.lock].contains(&Lock::Exclusive));
            let kept = match (overlaps, held.link == link) {
                (true, true) => [start..bytes.start, bytes.end..end],
                (true, false) if clashes => return Err(Errno::AGAIN),
                _ => [start..end, 0..0],
            };
            let kept = kept.into_iter().filter(|bytes| !bytes.is_empty());
            new.extend(kept.map(|bytes| Held { bytes, ..*held }));
        }
        if new.is_empty() {
            all.remove(&inode);
        } else if new.len() > MOST || (old.is_empty() && all.len() >= MOST) {
            return Err(Errno::NOLCK);
        } else {
            all.insert(inode, new);
        }
        Ok(())
    }

    pub(super) fn release(&self, link: u64) {
        self.0.lock().retain(|_, locks| {
            locks.retain(|held| held.link != link);
            !locks.is_empty()
        });
    }
}
