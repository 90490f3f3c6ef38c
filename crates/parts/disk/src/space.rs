//! Which slots of the host's file are free. It is not stored: opening a volume walks the tree.

use std::ops::Range;

use crate::store::Layer;
use crate::{Error, Result, bytes};

#[derive(Debug)]
pub(crate) struct Space {
    /// The slots below this are not for blocks. All other fields count from it.
    start: u32,
    /// The host has promised room for so many.
    length: u32,
    free: u32,
    taken: Vec<u64>,
    /// Taken since the last commit, so no commit needs them.
    fresh: Vec<u64>,
    /// The words of `fresh` that are not zero.
    fresh_words: Vec<usize>,
    /// The last commit needs these, and the next will not.
    retired: Vec<u32>,
    cursor: u32,
    /// No slot from here on was written yet.
    written: u32,
}

/// The file grows by an eighth, within these bounds: 1 MiB and 64 MiB.
const GROWTH: (u32, u32) = (256, 16384);
/// How many slots are zeroed at once, ahead of small commits.
const WARM: u32 = 256;

impl Space {
    pub(crate) fn new(start: u32) -> Self {
        let (taken, fresh, fresh_words, retired) = Default::default();
        Self {
            start,
            length: 0,
            free: 0,
            taken,
            fresh,
            fresh_words,
            retired,
            cursor: 0,
            written: 0,
        }
    }

    /// Notes a slot that the last commit uses.
    pub(crate) fn occupy(&mut self, slot: u32) {
        let Some(at) = slot.checked_sub(self.start) else { return };
        self.lengthen(at + 1);
        self.written = self.length;
        let (word, bit) = locate(at);
        self.free -= u32::from(self.taken[word] & bit == 0);
        self.taken[word] |= bit;
    }

    /// The first slot past the file.
    pub(crate) fn end(&self) -> u32 {
        self.start + self.length
    }

    /// Makes sure that the host has room for `wanted` more blocks.
    pub(crate) fn provide(&mut self, wanted: usize, layer: &Layer) -> Result<()> {
        let lacking = u32::try_from(wanted).or(Err(Error::Full))?.saturating_sub(self.free);
        if lacking == 0 {
            return Ok(());
        }
        let ample = lacking.max((self.length / 8).clamp(GROWTH.0, GROWTH.1));
        let mut grow = |more: u32| {
            self.end().checked_add(more).filter(|&end| end < u32::MAX).ok_or(Error::Full)?;
            layer.host.allocate(layer.offset(self.end()), bytes(more))?;
            self.lengthen(self.length + more);
            Ok(())
        };
        match grow(ample) {
            Err(Error::Full) if ample > lacking => grow(lacking),
            grown => grown,
        }
    }

    /// Takes the next free slots, so that blocks written together lie together.
    pub(crate) fn take(&mut self, count: usize, layer: &Layer) -> Result<Vec<u32>> {
        self.provide(count, layer)?;
        let mut slots = Vec::with_capacity(count);
        while slots.len() < count {
            if self.cursor >= self.length {
                self.cursor = 0;
            }
            let (word, bit) = locate(self.cursor);
            let skipped = (self.taken[word] >> (self.cursor % 64)).trailing_ones();
            if skipped > 0 {
                self.cursor = self.cursor.saturating_add(skipped);
                continue;
            }
            if self.fresh[word] == 0 {
                self.fresh_words.push(word);
            }
            self.taken[word] |= bit;
            self.fresh[word] |= bit;
            slots.push(self.start + self.cursor);
            self.free -= 1;
            self.cursor += 1;
            self.written = self.written.max(self.cursor);
        }
        Ok(slots)
    }

    /// Gives a slot back: at once if no commit needs it, and otherwise with the next.
    pub(crate) fn release(&mut self, slot: u32) {
        let Some(at) = slot.checked_sub(self.start).filter(|&at| at < self.length) else { return };
        let (word, bit) = locate(at);
        if self.fresh[word] & bit == 0 {
            self.retired.push(at);
        } else {
            // Its bit in `fresh` stays, and is right again when the slot is next taken.
            self.vacate(at);
        }
    }

    /// Call it only once a commit is durable.
    pub(crate) fn committed(&mut self) {
        for at in std::mem::take(&mut self.retired) {
            self.vacate(at);
        }
        for word in self.fresh_words.drain(..) {
            self.fresh[word] = 0;
        }
    }

    /// Free slots that are soon to be taken for the first time. A sync after a first write has to
    /// update the host's own records too, so it pays to write many at once.
    pub(crate) fn take_cold(&mut self) -> Option<Range<u32>> {
        let end = self.length.min(self.written.saturating_add(WARM));
        if self.cursor.saturating_add(WARM / 8) < self.written || end <= self.written {
            return None;
        }
        Some(self.start + std::mem::replace(&mut self.written, end)..self.start + end)
    }

    /// The first slot past all that are taken.
    pub(crate) fn high_water(&self) -> u32 {
        let highest = (0..self.length).rev().find(|&at| {
            let (word, bit) = locate(at);
            self.taken[word] & bit != 0
        });
        self.start + highest.map_or(0, |at| at + 1)
    }

    fn vacate(&mut self, at: u32) {
        let (word, bit) = locate(at);
        self.free += u32::from(self.taken[word] & bit != 0);
        self.taken[word] &= !bit;
    }

    fn lengthen(&mut self, length: u32) {
        if length > self.length {
            self.free += length - self.length;
            self.length = length;
            self.taken.resize(length.div_ceil(64) as usize, 0);
            self.fresh.resize(self.taken.len(), 0);
        }
    }
}

fn locate(at: u32) -> (usize, u64) {
    (at as usize / 64, 1 << (at % 64))
}
