//! Reading and writing an open volume. `open` makes one, and `commit` makes its writes last.

use std::fmt;
use std::ops::Range;

use notation::Size;

use crate::cipher::Place;
use crate::commit::Journal;
use crate::space::Space;
use crate::store::{BATCH, Entry, Store};
use crate::tree::{FANOUT, Tree, Visit};
use crate::{BLOCK, Error, Label, MAX_BLOCKS, Result};

/// A device of [`BLOCK`]-sized blocks, which read as zeros until they are written.
///
/// Dropping it is the same as a crash: what was not [committed](Self::commit) is gone.
pub struct Disk {
    pub(crate) label: Label,
    pub(crate) store: Store,
    pub(crate) tree: Tree,
    pub(crate) space: Space,
    pub(crate) mode: Mode,
    pub(crate) options: Options,
    pub(crate) blocks: u32,
    pub(crate) used: u32,
}

#[derive(Debug)]
pub(crate) enum Mode {
    ReadOnly,
    /// Nothing is logged or synced.
    Ephemeral,
    Durable(Box<Journal>),
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// For nodes of the tree, each MiB of which covers 128 MiB of data. Changed nodes may take a
    /// quarter as much again.
    pub cache: Size,
    /// The blocks that only [`Disk::write_reserved`] and commits may use.
    pub reserve: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self { cache: Size::mib(32), reserve: 1024 }
    }
}

impl Options {
    pub(crate) fn cached_nodes(&self) -> usize {
        (self.cache.as_usize() / BLOCK).max(32)
    }
}

impl Disk {
    pub fn label(&self) -> Label {
        self.label
    }

    pub fn blocks(&self) -> u64 {
        self.blocks.into()
    }

    /// How many blocks hold data.
    pub fn used(&self) -> u64 {
        self.used.into()
    }

    /// How many blocks changed since the last commit. The host keeps their old copies until then.
    pub fn pending(&self) -> u64 {
        match &self.mode {
            Mode::Durable(journal) => journal.pending,
            _ => 0,
        }
    }

    pub fn is_read_only(&self) -> bool {
        matches!(self.mode, Mode::ReadOnly)
    }

    /// Fills `into` with whole blocks, or with zeros if it fails.
    pub fn read(&self, block: u64, into: &mut [u8]) -> Result<()> {
        self.read_blocks(block, into).inspect_err(|_| into.fill(0))
    }

    fn read_blocks(&self, block: u64, mut into: &mut [u8]) -> Result<()> {
        let Range { mut start, end } = self.range_of(block, into)?;
        let mut entries = Vec::with_capacity(BATCH.min(into.len() / BLOCK));
        while start < end {
            let leaf = self.tree.node(&self.store, Place::data(start).parent())?;
            let batch = (start..end.min((start + 1).next_multiple_of(FANOUT))).take(BATCH);
            entries.clear();
            let first = Place::data(start);
            for index in batch {
                entries.push(leaf.as_ref().map(|leaf| leaf.entry(index)).unwrap_or_default());
                start += 1;
            }
            let blocks = into.split_off_mut(..entries.len() * BLOCK).ok_or(Error::Range)?;
            self.store.read(first, &entries, blocks)?;
        }
        Ok(())
    }

    /// Writes whole blocks: all of them, or none.
    pub fn write(&mut self, block: u64, data: &[u8]) -> Result<()> {
        self.write_leaving(self.options.reserve, block, data)
    }

    /// The same, but on a full host it uses the reserve. It is for what a commit cannot do
    /// without, so that files can still be deleted.
    pub fn write_reserved(&mut self, block: u64, data: &[u8]) -> Result<()> {
        self.write_leaving(0, block, data)
    }

    fn write_leaving(&mut self, reserve: u32, block: u64, data: &[u8]) -> Result<()> {
        self.make_room()?;
        let range = self.range_of(block, data)?;
        if range.is_empty() {
            return Ok(());
        }
        for index in range.start / FANOUT..range.end.div_ceil(FANOUT) {
            self.tree.pin(&self.store, Place { level: 1, index })?;
        }
        self.space.provide(range.len() + self.tree.dirty() + reserve as usize, &self.store.top)?;
        let slots = self.space.take(range.len(), &self.store.top)?;
        let checked = match &mut self.mode {
            Mode::Durable(journal) => journal.checks(range.len()),
            _ => false,
        };
        let blocks = range.clone().map(Place::data).zip(data.chunks(BLOCK));
        let entries = self
            .store
            .write(blocks, &slots, checked)
            .inspect_err(|_| slots.iter().for_each(|&slot| self.space.release(slot)))?;
        range.zip(entries).for_each(|(index, entry)| self.set(index, entry));
        Ok(())
    }

    /// Turns blocks back into zeros, and frees their room. After an error, some may be done.
    pub fn discard(&mut self, block: u64, count: u64) -> Result<()> {
        self.make_room()?;
        let range = self.range(block, count)?;
        let mut leaves: Vec<_> =
            (range.start / FANOUT..range.end.div_ceil(FANOUT)).take(3).collect();
        // A walk passes over holes, but reads past the cache.
        if leaves.len() > 2 {
            leaves.clear();
            self.tree.walk(&self.store, &(block..block + count), &mut |visit| match visit {
                Visit::Node(place, ..) => {
                    leaves.extend((place.level == 1).then_some(place.index));
                    Ok(())
                }
                Visit::Damaged(_) => Err(Error::Damaged),
            })?;
        }
        for leaf in leaves.into_iter().map(|index| Place { level: 1, index }) {
            let Some(node) = self.tree.node(&self.store, leaf)? else { continue };
            let filled = node.filled(leaf).map(|(index, _)| index);
            let doomed: Vec<_> = filled.filter(|index| range.contains(index)).collect();
            drop(node);
            if !doomed.is_empty() {
                self.make_room()?;
                self.tree.pin(&self.store, leaf)?;
                doomed.into_iter().for_each(|index| self.set(index, Entry::default()));
            }
        }
        Ok(())
    }

    /// Blocks past the new end are discarded. Like a write, it lasts from the next commit on.
    pub fn resize(&mut self, blocks: u64) -> Result<()> {
        let (blocks, old) = (block_count(blocks)?, self.blocks);
        self.discard(blocks.min(old).into(), old.saturating_sub(blocks).into())?;
        self.blocks = blocks;
        Ok(())
    }

    /// Its leaf must be pinned.
    fn set(&mut self, index: u32, entry: Entry) {
        let old = self.tree.set(Place::data(index), entry);
        self.used = self.used + u32::from(!entry.is_hole()) - u32::from(!old.is_hole());
        self.space.release(old.slot);
        if let Mode::Durable(journal) = &mut self.mode {
            journal.note(index, entry);
        }
    }

    /// Checks that changes are allowed, and keeps the dirty nodes within their limit.
    fn make_room(&mut self) -> Result<()> {
        match &self.mode {
            Mode::ReadOnly => return Err(Error::ReadOnly),
            Mode::Ephemeral => {}
            Mode::Durable(journal) => journal.usable()?,
        }
        if self.tree.dirty() > self.options.cached_nodes() / 4 {
            self.flush_tree()?;
        }
        Ok(())
    }

    fn range_of(&self, block: u64, data: &[u8]) -> Result<Range<u32>> {
        if !data.len().is_multiple_of(BLOCK) {
            return Err(Error::Range);
        }
        self.range(block, (data.len() / BLOCK) as u64)
    }

    fn range(&self, block: u64, count: u64) -> Result<Range<u32>> {
        match (u32::try_from(block), u32::try_from(block.saturating_add(count))) {
            (Ok(start), Ok(end)) if end <= self.blocks => Ok(start..end),
            _ => Err(Error::Range),
        }
    }
}

pub(crate) fn block_count(blocks: u64) -> Result<u32> {
    u32::try_from(blocks).ok().filter(|_| blocks <= MAX_BLOCKS).ok_or(Error::TooLarge)
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Disk").field("label", &self.label).finish_non_exhaustive()
    }
}
