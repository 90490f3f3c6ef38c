//! What goes through a whole volume: checking it, and changing its size.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::folders::bucket;
use super::records::{Extent, Table};
use super::{Attributes, Entry, FileSystem, Kind, ROOT};
use crate::store::{Key, RESERVE, Space};
use crate::{BLOCK, Error, Result, narrow};

/// What a check found in a file system whose records agree with each other.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Findings {
    pub folders: u64,
    /// All other inodes.
    pub files: u64,
    pub damaged_blocks: u64,
    /// The inodes that hold such blocks.
    pub damaged_files: BTreeSet<u64>,
}

/// What the records say of one inode.
#[derive(Default)]
struct Tally {
    attributes: Option<Attributes>,
    /// The last folder that names it, and as what.
    named: Option<(u64, Kind)>,
    names: u64,
    subfolders: u64,
    blocks: u64,
    end: u64,
    is_orphan: bool,
}

/// Blocks that are moved in one step.
const STRIDE: u64 = 256;

impl FileSystem {
    /// Reads every block, and compares every record with the others. `progress` gets the number of
    /// blocks read so far.
    pub fn check(&mut self, progress: &mut dyn FnMut(u64)) -> Result<Findings> {
        let damaged = self.store.disk.check(progress)?.damaged;
        let mut claims = Claims(Space::empty(self.store.disk.blocks()));
        for block in self.store.node_blocks()? {
            claims.add(block..block + 1, &self.store.space)?;
        }
        let damaged_blocks = damaged.iter().map(|run| run.end - run.start).sum();
        let mut findings = Findings { damaged_blocks, ..Findings::default() };
        let mut tallies = BTreeMap::<u64, Tally>::new();
        self.for_each_record(|files, key, value| {
            let (inode, table, index) = Table::parse(key);
            match (table, inode) {
                (Table::Inode, 0) => {}
                (Table::Orphans, 0) => tallies.entry(index).or_default().is_orphan = true,
                (Table::Orphans, _) => require(false, "a record is out of place")?,
                (Table::Inode, _) => {
                    require(inode < files.next_inode, "an inode's number was never given out")?;
                    tallies.entry(inode).or_default().attributes =
                        Some(Attributes::decode(inode, value)?);
                }
                (Table::Entries, _) => {
                    let entry = Entry::decode(key, value)?;
                    require(bucket(&entry.name).contains(&index), "a name is out of place")?;
                    tallies.entry(inode).or_default().subfolders +=
                        u64::from(entry.kind == Kind::Folder);
                    let child = tallies.entry(entry.inode).or_default();
                    (child.named, child.names) = (Some((inode, entry.kind)), child.names + 1);
                }
                (Table::Extents, _) => {
                    let (extent, tally) =
                        (Extent::decode(key, value)?, tallies.entry(inode).or_default());
                    require(extent.blocks.start >= tally.end, "extents overlap")?;
                    (tally.end, tally.blocks) = (extent.blocks.end, tally.blocks + extent.len());
                    let run = extent.run();
                    let next = damaged.get(damaged.partition_point(|bad| bad.end <= run.start));
                    if next.is_some_and(|bad| bad.start < run.end) {
                        findings.damaged_files.insert(inode);
                    }
                    claims.add(run, &files.store.space)?;
                }
            }
            Ok(())
        })?;
        require(claims.0.used() == self.store.space.used(), "blocks are in use by nothing")?;
        for (&inode, tally) in &tallies {
            match tally.verify(inode)? {
                Kind::Folder => findings.folders += 1,
                _ => findings.files += 1,
            }
        }
        verify_tree(&tallies).map(|()| findings)
    }

    /// Shrinking moves what lies beyond the new end. The size changes in one commit, at the last.
    pub fn resize(&mut self, blocks: u64) -> Result<()> {
        let old = self.store.disk.blocks();
        let resized = self.make_room(blocks).and_then(|()| {
            self.sync()?;
            Ok(self.store.disk.resize(blocks)?)
        });
        self.store.space.set_end(if resized.is_ok() { blocks } else { old });
        resized.and_then(|()| self.sync())
    }

    fn make_room(&mut self, end: u64) -> Result<()> {
        if end >= self.store.disk.blocks() {
            return Ok(());
        }
        if Space::empty(end).free() < self.store.space.used() + RESERVE {
            return Err(Errno::NOSPC.into());
        }
        self.store.space.set_end(end);
        let mut buffer = vec![0; narrow(STRIDE * BLOCK)];
        self.for_each_record(|files, key, value| {
            let (inode, Table::Extents, _) = Table::parse(key) else { return Ok(()) };
            let extent = Extent::decode(key, value)?;
            let beyond = extent.blocks.start + end.saturating_sub(extent.place)..extent.blocks.end;
            for first in beyond.step_by(narrow(STRIDE)) {
                let count = STRIDE.min(extent.blocks.end - first);
                let data = &mut buffer[..narrow(count * BLOCK)];
                files.alter(|files| {
                    let mut file = files.load(inode)?;
                    files.read_blocks(inode, first, data)?;
                    files.unmap(inode, first..first + count)?;
                    files.write_blocks(&mut file, first, data)
                })?;
            }
            Ok(())
        })?;
        self.alter(|files| files.store.move_nodes_below(end))
    }

    /// `visit` may change the records. It sees them in batches, each as it was when the batch began.
    fn for_each_record(
        &mut self,
        mut visit: impl FnMut(&mut Self, Key, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut from = 0;
        loop {
            let mut batch = Vec::new();
            let last = self.inspect(|files| {
                files.store.find(from..Key::MAX, |key, value| {
                    batch.push((key, value.to_vec()));
                    (batch.len() == 1024).then_some(key)
                })
            })?;
            batch.iter().try_for_each(|(key, value)| visit(self, *key, value))?;
            let Some(last) = last else { return Ok(()) };
            from = last + 1;
        }
    }
}

/// The blocks that some record points to.
struct Claims(Space);

impl Claims {
    fn add(&mut self, run: Range<u64>, space: &Space) -> Result<()> {
        let is_new = self.0.mark(run.clone(), true) == run.end - run.start;
        require(is_new, "a block is used twice, or is out of bounds")?;
        require(
            run.into_iter().all(|block| space.is_used(block)),
            "a block in use is marked as free",
        )
    }
}

impl Tally {
    fn verify(&self, inode: u64) -> Result<Kind> {
        let own = self.attributes.ok_or(Error::Damaged("a record belongs to no inode"))?;
        let names = self.names + u64::from(inode == ROOT);
        let links = match (own.kind, names) {
            (Kind::Folder, 1) => 2 + self.subfolders,
            (Kind::Folder, 2..) => return Err(Error::Damaged("a folder has two names")),
            _ => names,
        };
        require(u64::from(own.links) == links, "a count of links is wrong")?;
        require(self.is_orphan == (links == 0), "an inode is lost")?;
        require(own.blocks == self.blocks, "a count of blocks is wrong")?;
        let agrees =
            |(parent, kind)| kind == own.kind && (kind != Kind::Folder || parent == own.parent);
        require(self.named.is_none_or(agrees), "a name and its inode disagree").map(|()| own.kind)
    }
}

/// Each inode with a name must hang from the root, by folders alone.
fn verify_tree(tallies: &BTreeMap<u64, Tally>) -> Result<()> {
    let is_folder = |inode| {
        tallies.get(&inode).and_then(|it| it.attributes).is_some_and(|it| it.kind == Kind::Folder)
    };
    require(is_folder(ROOT), "it has no root")?;
    let mut reached = BTreeSet::from([ROOT]);
    for (mut folder, _) in tallies.values().filter_map(|tally| tally.named) {
        let mut way = BTreeSet::new();
        while !reached.contains(&folder) {
            let parent = tallies.get(&folder).and_then(|it| it.named);
            let parent = parent.filter(|_| is_folder(folder) && way.insert(folder));
            folder = parent.ok_or(Error::Damaged("a folder cannot be reached from the root"))?.0;
        }
        reached.extend(way);
    }
    Ok(())
}

fn require(holds: bool, otherwise: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Damaged(otherwise)) }
}
