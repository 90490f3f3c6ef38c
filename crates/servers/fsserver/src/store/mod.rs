//! What the file system is stored in: one sorted map, and runs of blocks for data.
//!
//! | block | holds |
//! |---|---|
//! | 0 | the format's version |
//! | 1 | the root of the map, a B+ tree |
//! | 2 and up | groups of 32,768 blocks, each starting with the bitmap of those in use |
//!
//! The disk's commit is atomic, so everything is rewritten in place and there is no journal.

mod node;
mod space;
mod tree;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use disk::Disk;
pub(crate) use node::Key;
use node::Node;
use notation::Format;
use rustix::io::Errno;
pub(crate) use space::Space;

use crate::{Error, Result};

pub(crate) struct Store {
    pub(crate) disk: Disk,
    pub(crate) space: Space,
    nodes: HashMap<u64, Node>,
    unwritten: BTreeMap<u64, Urgency>,
    step: Step,
}

/// Which sync must write a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    /// Only times changed, which `fdatasync` may leave behind.
    Times,
    Data,
}

/// What the operation under way has done, so that it can happen wholly or not at all.
#[derive(Default)]
struct Step {
    /// Each node that it changed or made, as it was before.
    before: BTreeMap<u64, Option<Node>>,
    taken: Vec<Range<u64>>,
    /// Still in use until the step succeeds.
    released: Vec<Range<u64>>,
}

const FORMAT: Format = Format::new("file system", 1);
const ROOT_NODE: u64 = 1;
/// 64 MiB, which holds the records of about 200,000 small files.
const MOST_NODES: usize = 16_384;
/// Blocks that only the tree may take, since even deleting can split a node.
pub(crate) const RESERVE: u64 = 32;

impl Store {
    pub(crate) fn format(mut disk: Disk) -> Result<Self> {
        let mut first = [0; disk::BLOCK];
        first[0] = FORMAT.version();
        disk.write(0, &first)?;
        disk.write(ROOT_NODE, Node::empty(0).bytes())?;
        Self::open(disk)
    }

    pub(crate) fn open(disk: Disk) -> Result<Self> {
        let mut first = [0; disk::BLOCK];
        disk.read(0, &mut first)?;
        if first[0] == 0 {
            return Err(Error::Damaged("it holds no file system"));
        }
        FORMAT.body(&first)?;
        let space = Space::read(&disk)?;
        let (nodes, unwritten, step) = Default::default();
        Ok(Self { disk, space, nodes, unwritten, step })
    }

    /// Ends a step. After a failure the map and the free space are as they were before it.
    pub(crate) fn settle<T>(&mut self, outcome: Result<T>) -> Result<T> {
        let Step { before, taken, released } = std::mem::take(&mut self.step);
        if outcome.is_err() {
            for (block, node) in before {
                if let Some(node) = node {
                    self.nodes.insert(block, node);
                } else {
                    self.forget(block);
                }
            }
        }
        for run in if outcome.is_ok() { released } else { taken } {
            self.forget(run.start);
            // Nothing relies on a free block's content, so a failure costs only the host's space.
            _ = self.disk.discard(run.start, run.end - run.start);
            self.space.mark(run, false);
        }
        self.trim();
        outcome
    }

    /// Makes durable each change that is at least this urgent. It can be tried again if it fails.
    pub(crate) fn commit(&mut self, least: Urgency) -> Result<()> {
        if self.disk.is_read_only() {
            return Ok(());
        }
        for (block, _) in self.unwritten.iter().filter(|(_, urgency)| **urgency >= least) {
            if let Some(node) = self.nodes.get(block) {
                self.disk.write_reserved(*block, node.bytes())?;
            }
        }
        self.unwritten.retain(|_, urgency| *urgency < least);
        self.space.write(&mut self.disk)?;
        Ok(self.disk.commit()?)
    }

    /// Blocks that the next commit has yet to write.
    pub(crate) fn backlog(&self) -> usize {
        self.unwritten.len() + self.space.backlog()
    }

    /// Between one and `most` blocks for data, at `goal` if that is free.
    pub(crate) fn take(&mut self, goal: Option<u64>, most: u64) -> Result<Range<u64>> {
        self.take_reserved(goal, most.min(self.available()))
    }

    /// Blocks that new data and new files may use.
    pub(crate) fn available(&self) -> u64 {
        self.space.free().saturating_sub(RESERVE)
    }

    pub(crate) fn release(&mut self, run: Range<u64>) {
        self.step.released.push(run);
    }

    fn take_reserved(&mut self, goal: Option<u64>, most: u64) -> Result<Range<u64>> {
        let run = self.space.take(goal, most).ok_or(Errno::NOSPC)?;
        self.step.taken.push(run.clone());
        Ok(run)
    }

    /// `level` is what its parent expects, which rules out cycles.
    fn node(&mut self, block: u64, level: Option<u8>) -> Result<&Node> {
        use std::collections::hash_map::Entry;
        let node = match self.nodes.entry(block) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                if block != ROOT_NODE && !self.space.contains(&(block..block.saturating_add(1))) {
                    return Err(Error::Damaged("a node is out of bounds"));
                }
                let mut bytes = Box::new([0; disk::BLOCK]);
                self.disk.read(block, &mut *bytes)?;
                unknown.insert(Node::parse(bytes).ok_or(Error::Damaged("a node is malformed"))?)
            }
        };
        if level.is_some_and(|level| level != node.level()) {
            return Err(Error::Damaged("a node is at the wrong depth"));
        }
        Ok(node)
    }

    /// Of a node that this step has read.
    fn edit(&mut self, block: u64, urgency: Urgency) -> Result<&mut Node> {
        let node = self.nodes.get_mut(&block).ok_or(Error::Damaged("a node is used twice"))?;
        self.step.before.entry(block).or_insert_with(|| Some(node.clone()));
        let known = self.unwritten.entry(block).or_insert(urgency);
        *known = urgency.max(*known);
        Ok(node)
    }

    fn add_node(&mut self, node: Node) -> Result<u64> {
        let block = self.take_reserved(None, 1)?.start;
        if self.nodes.contains_key(&block) {
            return Err(Error::Damaged("a node is marked as free"));
        }
        self.nodes.insert(block, node);
        self.unwritten.insert(block, Urgency::Data);
        self.step.before.insert(block, None);
        Ok(block)
    }

    fn forget(&mut self, block: u64) {
        self.nodes.remove(&block);
        self.unwritten.remove(&block);
    }

    /// Drops an arbitrary quarter of the cache: a node is cheap to read again.
    fn trim(&mut self) {
        if self.nodes.len() > MOST_NODES {
            let mut excess = self.nodes.len() - MOST_NODES * 3 / 4;
            self.nodes.retain(|block, node| {
                let dropped =
                    excess > 0 && node.level() == 0 && !self.unwritten.contains_key(block);
                excess -= usize::from(dropped);
                !dropped
            });
        }
    }
}
