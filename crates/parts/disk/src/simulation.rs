//! A host and an anchor in memory, which a test can crash, fill up and edit. Clones share one state.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::Mutex;
use secret::Key;

use crate::{Anchor, BLOCK, Error, Host, Mark, Result};

#[derive(Clone, Default)]
pub struct SimulatedHost(Arc<Mutex<Machine>>);

#[derive(Default)]
struct Machine {
    /// What reads see.
    cache: Vec<u8>,
    disk: Vec<u8>,
    /// Since the last sync: an offset and at most a block, or with no bytes a new length.
    unsynced: Vec<(usize, Vec<u8>)>,
    capacity: Option<u64>,
    calls_left: Option<u64>,
    syncs: u64,
}

const SECTOR: usize = 512;

impl SimulatedHost {
    /// So many more calls that change something succeed, and then none until the crash.
    pub fn cut_power_after(&self, calls: u64) {
        self.0.lock().calls_left = Some(calls);
    }

    /// Drops, reorders and tears what was not synced, and restores the power.
    pub fn crash(&self, seed: u64) {
        let (machine, mut dice) = (&mut *self.0.lock(), Rng::with_seed(seed));
        let mut unsynced = std::mem::take(&mut machine.unsynced);
        dice.shuffle(&mut unsynced);
        // Sometimes nearly all is lost, and sometimes nearly nothing.
        let luck = [2, 50, 80, 98][dice.usize(..4)];
        for (offset, bytes) in unsynced {
            match (dice.u8(..100) < luck, dice.u8(..3)) {
                (true, _) => apply(&mut machine.disk, offset, &bytes),
                (false, 0) => {
                    for (sector, at) in bytes.chunks(SECTOR).zip((offset..).step_by(SECTOR)) {
                        if dice.bool() {
                            apply(&mut machine.disk, at, sector);
                        }
                    }
                }
                (false, 1) if !bytes.is_empty() => {
                    apply(&mut machine.disk, offset, &bytes[..dice.usize(1..=bytes.len())]);
                }
                _ => {}
            }
        }
        (machine.cache, machine.calls_left) = (machine.disk.clone(), None);
    }

    /// Ends the process but not the machine: what was not synced stays in the host's cache.
    pub fn restore_power(&self) {
        self.0.lock().calls_left = None;
    }

    /// The file cannot grow beyond so many bytes.
    pub fn set_capacity(&self, bytes: Option<u64>) {
        self.0.lock().capacity = bytes;
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.0.lock().cache.clone()
    }

    pub fn set_bytes(&self, bytes: Vec<u8>) {
        let mut machine = self.0.lock();
        (machine.cache, machine.disk, machine.unsynced) = (bytes.clone(), bytes, Vec::new());
    }

    pub fn syncs(&self) -> u64 {
        self.0.lock().syncs
    }
}

impl Machine {
    fn spend(&mut self) -> io::Result<()> {
        if let Some(left) = &mut self.calls_left {
            *left = left.checked_sub(1).ok_or_else(|| io::Error::other("the power is off"))?;
        }
        Ok(())
    }

    fn room(&self, end: u64) -> io::Result<usize> {
        let fits = end <= self.capacity.unwrap_or(u64::MAX).max(self.cache.len() as u64);
        usize::try_from(end).ok().filter(|_| fits).ok_or(ErrorKind::StorageFull.into())
    }

    fn change(&mut self, offset: usize, bytes: &[u8]) {
        apply(&mut self.cache, offset, bytes);
        self.unsynced.push((offset, bytes.to_vec()));
    }
}

fn apply(file: &mut Vec<u8>, offset: usize, bytes: &[u8]) {
    let end = offset + bytes.len();
    if end > file.len() {
        file.extend_from_slice(&vec![0; end - file.len()]);
    } else if bytes.is_empty() {
        file.truncate(end);
    }
    file[offset..end].copy_from_slice(bytes);
}

impl Host for SimulatedHost {
    fn read(&self, runs: &mut [(u64, &mut [u8])]) -> io::Result<()> {
        let machine = self.0.lock();
        for (offset, into) in runs {
            let rest = usize::try_from(*offset).ok().and_then(|offset| machine.cache.get(offset..));
            let stored = rest.and_then(|rest| rest.get(..into.len()));
            into.copy_from_slice(stored.ok_or(ErrorKind::UnexpectedEof)?);
        }
        Ok(())
    }

    fn write(&self, runs: &[(u64, &[u8])]) -> io::Result<()> {
        let mut machine = self.0.lock();
        machine.spend()?;
        for (offset, bytes) in runs {
            for (block, at) in bytes.chunks(BLOCK).zip((*offset..).step_by(BLOCK)) {
                let end = machine.room(at + block.len() as u64)?;
                machine.change(end - block.len(), block);
            }
        }
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let machine = &mut *self.0.lock();
        machine.spend()?;
        for (offset, bytes) in machine.unsynced.drain(..) {
            apply(&mut machine.disk, offset, &bytes);
        }
        machine.syncs += 1;
        Ok(())
    }

    fn allocate(&self, offset: u64, length: u64) -> io::Result<()> {
        let mut machine = self.0.lock();
        machine.spend()?;
        let end = machine.room(offset + length)?;
        if end > machine.cache.len() {
            machine.change(end - 1, &[0]);
        }
        Ok(())
    }

    fn shorten(&self, length: u64) -> io::Result<()> {
        let mut machine = self.0.lock();
        machine.spend()?;
        if let Some(length) = usize::try_from(length).ok().filter(|&it| it < machine.cache.len()) {
            machine.change(length, &[]);
        }
        Ok(())
    }
}

impl std::fmt::Debug for SimulatedHost {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("SimulatedHost")
    }
}

#[derive(Clone, Debug)]
pub struct MemoryAnchor {
    /// What [`Anchor::may_accept`] says. Each clone has its own.
    pub accepts: bool,
    key: Key,
    state: Arc<Mutex<(Option<Mark>, Option<Outage>)>>,
}

/// How swaps fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    RequestLost,
    ReplyLost,
}

impl MemoryAnchor {
    pub fn new(key: Key) -> Self {
        Self { accepts: true, key, state: Arc::default() }
    }

    pub fn set_outage(&self, outage: Option<Outage>) {
        self.state.lock().1 = outage;
    }

    pub fn mark(&self) -> Option<Mark> {
        self.state.lock().0
    }

    pub fn set_mark(&self, mark: Option<Mark>) {
        self.state.lock().0 = mark;
    }
}

impl Default for MemoryAnchor {
    fn default() -> Self {
        Self::new(Key::generate())
    }
}

impl Anchor for MemoryAnchor {
    fn key(&self) -> &Key {
        &self.key
    }

    fn read(&mut self) -> Result<Option<Mark>> {
        Ok(self.mark())
    }

    fn may_accept(&self) -> bool {
        self.accepts
    }

    fn swap(&mut self, old: Option<&Mark>, new: &Mark) -> Result<()> {
        let (mark, outage) = &mut *self.state.lock();
        if *outage != Some(Outage::RequestLost) {
            if mark.as_ref() != old && mark.as_ref() != Some(new) {
                return Err(Error::Fenced);
            }
            *mark = Some(*new);
        }
        outage.map_or(Ok(()), |_| Err(Error::Anchor("it does not answer".into())))
    }
}
