//! How writes become durable, all at once: first in the volume, and then at its anchor.

use crate::device::Mode;
use crate::log::{Changes, Log, State};
use crate::store::{Entry, Layer};
use crate::{Anchor, BLOCK, Disk, Error, Mark, Protection, Result};

/// What a volume that lasts has to know between commits.
#[derive(Debug)]
pub(crate) struct Journal {
    log: Log,
    anchor: Box<dyn Anchor>,
    /// What the anchor is known to hold.
    mark: Mark,
    protection: Protection,
    /// It rises with each attempt, so no two commits of one writer share a number.
    sequence: u64,
    /// Since the last commit. With none, the next has to be a checkpoint.
    changes: Option<Changes>,
    pub(crate) pending: u64,
    /// Some of the changed blocks cannot be checked after a crash.
    unchecked: bool,
    stopped: Option<Stop>,
}

#[derive(Clone, Copy, Debug)]
enum Stop {
    Fenced,
    /// After a failed sync the kernel may drop the pages, and the next would seem to succeed.
    Unsynced,
}

/// Up to so many blocks, a commit is small: it is worth a checksum on each to save a sync.
const SMALL: u64 = 64;

impl Disk {
    /// Makes all changes since the last commit durable. A crash leaves all of them or none.
    ///
    /// After [`Error::Full`] or [`Error::Anchor`] nothing is lost, and it can be tried again.
    pub fn commit(&mut self) -> Result<()> {
        let Mode::Durable(journal) = &mut self.mode else { return Ok(()) };
        journal.usable()?;
        journal.anchor_last()?;
        if journal.pending == 0 && journal.log.last.state.blocks == self.blocks {
            return Ok(());
        }
        if !journal.changes.as_ref().is_some_and(|changes| journal.log.fits(changes.len())) {
            return self.checkpoint();
        }
        let layer = &mut self.store.top;
        if journal.pending <= SMALL
            && let Some(cold) = self.space.take_cold()
        {
            // It only saves time later, and the record's own write reports a host that fails.
            let _ = layer.host.write(&[(layer.offset(cold.start), &vec![0; cold.len() * BLOCK])]);
        }
        // Otherwise one sync does for blocks and record, since recovery checks those of the last.
        if journal.unchecked {
            journal.sync(layer)?;
        }
        let state = journal.next_state(self.blocks, self.used, self.space.end());
        journal.log.append(layer, state, journal.changes.get_or_insert_default())?;
        journal.sync(layer)?;
        self.space.committed();
        journal.begin()
    }

    /// Commits, leaves no log to replay, and gives the free end of the file back to the host.
    pub fn close(mut self) -> Result<()> {
        self.commit()?;
        if matches!(&self.mode, Mode::Durable(journal) if !journal.log.is_empty()) {
            match self.checkpoint() {
                Ok(()) | Err(Error::Full) => {}
                Err(error) => return Err(error),
            }
        }
        let Mode::Durable(journal) = &mut self.mode else { return Ok(()) };
        journal.anchor.flush()?;
        let end = self.space.high_water().saturating_add(self.options.reserve);
        Ok(self.store.top.host.shorten(self.store.top.offset(end))?)
    }

    fn checkpoint(&mut self) -> Result<()> {
        self.flush_tree()?;
        let Mode::Durable(journal) = &mut self.mode else { return Ok(()) };
        let layer = &mut self.store.top;
        journal.sync(layer)?;
        let state = journal.next_state(self.blocks, self.used, self.space.end());
        journal.log.write_head(layer, state, self.tree.root)?;
        journal.sync(layer)?;
        self.space.committed();
        journal.begin()
    }

    pub(crate) fn flush_tree(&mut self) -> Result<()> {
        // The log builds on the head's nodes, which this retires.
        if let Mode::Durable(journal) = &mut self.mode {
            journal.changes = None;
        }
        self.tree.flush(&mut self.store, &mut self.space)
    }
}

impl Journal {
    pub(crate) fn new(
        log: Log,
        anchor: Box<dyn Anchor>,
        mark: Mark,
        protection: Protection,
    ) -> Self {
        let (sequence, changes) = (log.last.state.sequence, Some(Changes::new()));
        let (pending, unchecked, stopped) = Default::default();
        Self { log, anchor, mark, protection, sequence, changes, pending, unchecked, stopped }
    }

    pub(crate) fn usable(&self) -> Result<()> {
        match self.stopped {
            None => Ok(()),
            Some(Stop::Fenced) => Err(Error::Fenced),
            Some(Stop::Unsynced) => Err(Error::Unsynced),
        }
    }

    /// Whether so many more blocks are to get seals that recovery can check.
    pub(crate) fn checks(&mut self, blocks: usize) -> bool {
        self.unchecked |=
            self.protection != Protection::Vericrypt && self.pending + blocks as u64 > SMALL;
        !self.unchecked
    }

    pub(crate) fn note(&mut self, index: u32, entry: Entry) {
        self.pending += 1;
        if let Some(changes) = &mut self.changes {
            changes.insert(index, entry);
            if !self.log.fits(changes.len()) {
                self.changes = None;
            }
        }
    }

    fn next_state(&mut self, blocks: u32, used: u32, slots: u32) -> State {
        self.sequence += 1;
        State { writer: self.mark.writer, sequence: self.sequence, blocks, used, slots }
    }

    fn sync(&mut self, layer: &Layer) -> Result<()> {
        layer.host.sync().map_err(|error| {
            self.stopped = Some(Stop::Unsynced);
            error.into()
        })
    }

    /// Starts on the next commit, once the last is durable in the volume.
    fn begin(&mut self) -> Result<()> {
        (self.changes, self.pending, self.unchecked) = (Some(Changes::new()), 0, false);
        self.anchor_last()
    }

    /// A swap whose reply was lost is repeated before any other, so the anchor is never more than
    /// one known step from `mark`.
    fn anchor_last(&mut self) -> Result<()> {
        let last = &self.log.last;
        let mark = Mark { sequence: last.state.sequence, root: last.tag, ..self.mark };
        if self.protection != Protection::Vericrypt || mark == self.mark {
            return Ok(());
        }
        let swapped = self.anchor.swap(Some(&self.mark), &mark);
        match swapped {
            Ok(()) => self.mark = mark,
            Err(Error::Fenced) => self.stopped = Some(Stop::Fenced),
            Err(_) => {}
        }
        swapped
    }
}
