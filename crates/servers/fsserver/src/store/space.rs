//! Which blocks are in use. All the bitmaps are in memory: 32 KiB for each GiB that was ever used.

use std::collections::BTreeSet;
use std::ops::Range;

use disk::Disk;

use crate::{Result, narrow};

pub(crate) struct Space {
    groups: Vec<Group>,
    /// Blocks from here on are not handed out.
    end: u64,
    free: u64,
    /// Where the last run ended. Going on from there keeps what is written together close.
    next: u64,
    unwritten: BTreeSet<usize>,
}

#[derive(Default)]
struct Group {
    /// Empty until a block is used. The first bit is the bitmap's own block, and is never set.
    bits: Vec<u8>,
    used: u64,
}

const FIRST: u64 = 2;
const GROUP: u64 = 8 * crate::BLOCK;

impl Space {
    pub(crate) fn empty(end: u64) -> Self {
        let (groups, unwritten) = Default::default();
        let mut space = Self { groups, end: 0, free: 0, next: FIRST, unwritten };
        space.set_end(end);
        space
    }

    pub(super) fn read(disk: &Disk) -> Result<Self> {
        let mut space = Self::empty(disk.blocks());
        let mut bits = [0; disk::BLOCK];
        for (number, group) in space.groups.iter_mut().enumerate() {
            match disk.read(start_of(number), &mut bits) {
                // The files stay readable, and nothing is written over them.
                Err(disk::Error::Damaged) => bits.fill(u8::MAX),
                read => read?,
            }
            bits[0] &= !1;
            if bits != [0; disk::BLOCK] {
                let used = bits.iter().map(|byte| u64::from(byte.count_ones())).sum();
                *group = Group { bits: bits.to_vec(), used };
            }
        }
        space.set_end(disk.blocks());
        Ok(space)
    }

    pub(super) fn write(&mut self, disk: &mut Disk) -> Result<()> {
        for &number in &self.unwritten {
            if start_of(number) < disk.blocks() {
                disk.write_reserved(start_of(number), &self.groups[number].bits)?;
            }
        }
        self.unwritten.clear();
        Ok(())
    }

    pub(super) fn backlog(&self) -> usize {
        self.unwritten.len()
    }

    /// Blocks beyond a lowered end stay in use until they are released.
    pub(crate) fn set_end(&mut self, end: u64) {
        let groups = narrow(end.saturating_sub(FIRST).div_ceil(GROUP));
        self.groups.resize_with(groups.max(self.groups.len()), Group::default);
        self.end = end;
        let whole = narrow(end.saturating_sub(FIRST) / GROUP);
        let free_in_whole: u64 = self.groups[..whole].iter().map(|it| GROUP - 1 - it.used).sum();
        let rest = (start_of(whole) + 1..end).filter(|&block| !self.is_used(block));
        self.free = free_in_whole + rest.count() as u64;
    }

    pub(crate) fn free(&self) -> u64 {
        self.free
    }

    pub(crate) fn used(&self) -> u64 {
        self.groups.iter().map(|group| group.used).sum()
    }

    /// Whether `take` could ever have given this run.
    pub(crate) fn contains(&self, run: &Range<u64>) -> bool {
        run.start > FIRST && run.start < run.end && {
            let (group, bit) = place(run.start);
            bit > 0 && group < self.groups.len() && run.end <= start_of(group + 1)
        }
    }

    pub(crate) fn is_used(&self, block: u64) -> bool {
        let (group, bit) = place(block);
        let byte = self.groups.get(group).and_then(|group| group.bits.get(bit / 8));
        byte.is_some_and(|byte| byte >> (bit % 8) & 1 == 1)
    }

    pub(super) fn take(&mut self, goal: Option<u64>, most: u64) -> Option<Range<u64>> {
        if most == 0 || self.free == 0 {
            return None;
        }
        let goal = goal.filter(|&goal| self.is_free(goal));
        let start =
            goal.or_else(|| self.first_free(self.next)).or_else(|| self.first_free(FIRST))?;
        let length = (start..).take(narrow(most)).take_while(|&block| self.is_free(block)).count();
        let run = start..start + length as u64;
        self.next = run.end;
        self.mark(run.clone(), true);
        Some(run)
    }

    /// Returns how many blocks that changed.
    pub(crate) fn mark(&mut self, run: Range<u64>, used: bool) -> u64 {
        if !self.contains(&run) {
            return 0;
        }
        let (number, first) = place(run.start);
        let (group, mut changed, mut usable) = (&mut self.groups[number], 0, 0);
        group.bits.resize(disk::BLOCK, 0);
        for (block, bit) in run.zip(first..) {
            let (byte, mask) = (&mut group.bits[bit / 8], 1 << (bit % 8));
            if (*byte & mask != 0) != used {
                *byte ^= mask;
                changed += 1;
                usable += u64::from(block < self.end);
            }
        }
        (group.used, self.free) = if used {
            (group.used + changed, self.free - usable)
        } else {
            (group.used - changed, self.free + usable)
        };
        self.unwritten.insert(number);
        changed
    }

    fn is_free(&self, block: u64) -> bool {
        (FIRST..self.end).contains(&block) && place(block).1 > 0 && !self.is_used(block)
    }

    fn first_free(&self, mut block: u64) -> Option<u64> {
        while block < self.end {
            let (number, bit) = place(block);
            let group = &self.groups[number];
            if group.used == GROUP - 1 {
                block = start_of(number + 1);
            } else if group.bits.get(bit / 8) == Some(&u8::MAX) {
                block += 8 - bit as u64 % 8;
            } else if self.is_free(block) {
                return Some(block);
            } else {
                block += 1;
            }
        }
        None
    }
}

fn start_of(group: usize) -> u64 {
    FIRST + group as u64 * GROUP
}

/// A block's group, and its bit there.
fn place(block: u64) -> (usize, usize) {
    let offset = block.saturating_sub(FIRST);
    (narrow(offset / GROUP), narrow(offset % GROUP))
}
