//! Where a file's blocks are on the disk. A block with no extent is a hole.

use std::ops::Range;

use super::records::{Extent, Table};
use super::{Attributes, FileSystem};
use crate::store::Urgency;
use crate::{Error, Result};

impl FileSystem {
    /// The extent that holds this block, or else the next.
    pub(super) fn extent_from(&mut self, inode: u64, block: u64) -> Result<Option<Extent>> {
        let keys = Table::Extents.starting_at(inode, block.saturating_add(1));
        match self.store.find(keys, |key, value| Some(Extent::decode(key, value)))?.transpose()? {
            Some(extent) if !self.store.space.contains(&extent.run()) => {
                Err(Error::Damaged("an extent is out of bounds"))
            }
            found => Ok(found),
        }
    }

    /// A place for the first of these blocks and as many more as follow it, and whether it is new.
    pub(super) fn map(
        &mut self,
        file: &mut Attributes,
        blocks: Range<u64>,
    ) -> Result<(Extent, bool)> {
        let inode = file.inode;
        let mut next = self.extent_from(inode, blocks.start.saturating_sub(1))?;
        let before = next.take_if(|extent| extent.blocks.end == blocks.start);
        if before.is_some() {
            next = self.extent_from(inode, blocks.start)?;
        }
        let end = match next {
            Some(extent) if extent.blocks.start <= blocks.start => {
                return Ok((extent.within(&blocks), false));
            }
            next => next.map_or(blocks.end, |extent| extent.blocks.start.min(blocks.end)),
        };
        let run = self.store.take(before.as_ref().map(|it| it.run().end), end - blocks.start)?;
        let new =
            Extent { blocks: blocks.start..blocks.start + (run.end - run.start), place: run.start };
        let mut stored = new.clone();
        if let Some(before) = before.filter(|before| before.run().end == run.start) {
            self.store.remove(Table::Extents.key(inode, before.blocks.end))?;
            (stored.blocks.start, stored.place) = (before.blocks.start, before.place);
        }
        self.save_extent(inode, &stored)?;
        file.blocks += new.len();
        Ok((new, true))
    }

    /// Makes a hole of these blocks, and returns how many it freed.
    pub(super) fn unmap(&mut self, inode: u64, mut blocks: Range<u64>) -> Result<u64> {
        let mut freed = 0;
        while !blocks.is_empty()
            && let Some(extent) = self.extent_from(inode, blocks.start)?
            && extent.blocks.start < blocks.end
        {
            let cut = extent.within(&blocks);
            self.store.remove(Table::Extents.key(inode, extent.blocks.end))?;
            for kept in [extent.blocks.start..cut.blocks.start, cut.blocks.end..extent.blocks.end] {
                if !kept.is_empty() {
                    self.save_extent(inode, &extent.within(&kept))?;
                }
            }
            self.store.release(cut.run());
            freed += cut.len();
            blocks.start = cut.blocks.end;
        }
        Ok(freed)
    }

    fn save_extent(&mut self, inode: u64, extent: &Extent) -> Result<()> {
        self.store.put(
            Table::Extents.key(inode, extent.blocks.end),
            &extent.encode(),
            Urgency::Data,
        )
    }
}
