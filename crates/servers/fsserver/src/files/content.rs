//! A file's bytes.
//!
//! What its last block holds beyond its size is arbitrary, and is cleared when the file grows. So
//! shrinking writes no data, and works on a full host.

use std::ops::Range;

use rustix::io::Errno;

use super::records::LONGEST_FILE;
use super::{Attributes, FileSystem, Kind};
use crate::{BLOCK, Result, narrow};

impl FileSystem {
    /// Reads a file or a symbolic link. It is short only at the end.
    pub fn read(&mut self, inode: u64, offset: u64, into: &mut [u8]) -> Result<usize> {
        self.inspect(|files| {
            let file = files.load(inode)?;
            if file.kind != Kind::Symlink {
                regular(&file)?;
            }
            let length = into.len().min(narrow(file.size.saturating_sub(offset)));
            for (bytes, whole) in pieces(offset..offset + length as u64) {
                let into = &mut into[narrow(bytes.start - offset)..narrow(bytes.end - offset)];
                if whole {
                    files.read_blocks(inode, bytes.start / BLOCK, into)?;
                } else {
                    let mut block = [0; disk::BLOCK];
                    files.read_blocks(inode, bytes.start / BLOCK, &mut block)?;
                    into.copy_from_slice(&block[narrow(bytes.start % BLOCK)..][..into.len()]);
                }
            }
            Ok(length)
        })
    }

    /// With no offset it appends. Returns the offset that it used.
    pub fn write(&mut self, inode: u64, offset: Option<u64>, data: &[u8]) -> Result<u64> {
        self.edit(inode, |files, file| {
            let offset = offset.unwrap_or(file.size);
            files.store_bytes(file, offset, data).map(|()| offset)
        })
    }

    /// Gives each hole in these bytes a place, as `fallocate` does.
    pub fn allocate(
        &mut self,
        inode: u64,
        offset: u64,
        length: u64,
        keep_size: bool,
    ) -> Result<()> {
        self.edit(inode, |files, file| {
            let end = end_of(offset, length)?;
            if !keep_size && end > file.size {
                files.truncate(file, end)?;
            }
            let mut blocks = offset / BLOCK..end.div_ceil(BLOCK);
            while !blocks.is_empty() {
                let (extent, is_new) = files.map(file, blocks.clone())?;
                if is_new {
                    files.store.disk.discard(extent.place, extent.len())?;
                }
                blocks.start = extent.blocks.end;
            }
            Ok(())
        })
    }

    /// Clears these bytes and frees their whole blocks. The size stays.
    pub fn punch(&mut self, inode: u64, offset: u64, length: u64) -> Result<()> {
        self.edit(inode, |files, file| {
            for (bytes, whole) in pieces(offset..end_of(offset, length)?) {
                if whole {
                    let freed = files.unmap(inode, bytes.start / BLOCK..bytes.end / BLOCK)?;
                    file.blocks = file.blocks.saturating_sub(freed);
                } else {
                    files.clear(inode, bytes)?;
                }
            }
            Ok(())
        })
    }

    /// The first stretch of data at or after `offset`, for `SEEK_DATA` and `SEEK_HOLE`.
    pub fn next_data(&mut self, inode: u64, offset: u64) -> Result<Option<Range<u64>>> {
        self.inspect(|files| {
            let size = files.load(inode)?.size;
            let Some(first) = files.extent_from(inode, offset / BLOCK)? else { return Ok(None) };
            let Range { start, mut end } = first.blocks;
            while let Some(next) = files.extent_from(inode, end)?
                && next.blocks.start == end
            {
                end = next.blocks.end;
            }
            let data = offset.max(start * BLOCK)..size.min(end * BLOCK);
            Ok(Some(data).filter(|data| !data.is_empty()))
        })
    }

    pub(super) fn truncate(&mut self, file: &mut Attributes, size: u64) -> Result<()> {
        regular(file)?;
        if end_of(size, 0)? > file.size {
            self.clear_tail(file, size)?;
        } else {
            let freed = self.unmap(file.inode, size.div_ceil(BLOCK)..u64::MAX)?;
            file.blocks = file.blocks.saturating_sub(freed);
        }
        file.size = size;
        Ok(())
    }

    pub(super) fn store_bytes(
        &mut self,
        file: &mut Attributes,
        offset: u64,
        data: &[u8],
    ) -> Result<()> {
        if data.is_empty() {
            return Ok(());
        }
        let end = end_of(offset, data.len() as u64)?;
        self.clear_tail(file, offset)?;
        for (bytes, whole) in pieces(offset..end) {
            let data = &data[narrow(bytes.start - offset)..narrow(bytes.end - offset)];
            let (first, skipped) = (bytes.start / BLOCK, narrow(bytes.start % BLOCK));
            if whole {
                self.write_blocks(file, first, data)?;
            } else {
                let mut block = [0; disk::BLOCK];
                if skipped > 0 || bytes.end < file.size {
                    self.read_blocks(file.inode, first, &mut block)?;
                }
                block[skipped..][..data.len()].copy_from_slice(data);
                self.write_blocks(file, first, &block)?;
            }
        }
        file.size = file.size.max(end);
        Ok(())
    }

    pub(super) fn read_blocks(
        &mut self,
        inode: u64,
        mut first: u64,
        mut into: &mut [u8],
    ) -> Result<()> {
        let end = first + into.len() as u64 / BLOCK;
        while first < end
            && let Some(extent) = self.extent_from(inode, first)?
            && extent.blocks.start < end
        {
            let extent = extent.within(&(first..end));
            let (hole, rest) = into.split_at_mut(narrow((extent.blocks.start - first) * BLOCK));
            let (data, rest) = rest.split_at_mut(narrow(extent.len() * BLOCK));
            hole.fill(0);
            self.store.disk.read(extent.place, data)?;
            (first, into) = (extent.blocks.end, rest);
        }
        into.fill(0);
        Ok(())
    }

    pub(super) fn write_blocks(
        &mut self,
        file: &mut Attributes,
        mut first: u64,
        mut data: &[u8],
    ) -> Result<()> {
        while !data.is_empty() {
            let (extent, _) = self.map(file, first..first + data.len() as u64 / BLOCK)?;
            let (now, later) = data.split_at(narrow(extent.len() * BLOCK));
            self.store.disk.write(extent.place, now)?;
            (first, data) = (extent.blocks.end, later);
        }
        Ok(())
    }

    fn edit<T>(
        &mut self,
        inode: u64,
        work: impl FnOnce(&mut Self, &mut Attributes) -> Result<T>,
    ) -> Result<T> {
        self.alter(|files| {
            let old = files.load(inode)?;
            regular(&old)?;
            let mut new = old;
            let done = work(files, &mut new)?;
            new.touch();
            files.update(&old, &new).map(|()| done)
        })
    }

    /// Clears the last block from the file's end up to `end`.
    fn clear_tail(&mut self, file: &Attributes, end: u64) -> Result<()> {
        let tail = file.size..end.min(file.size.next_multiple_of(BLOCK));
        if tail.is_empty() { Ok(()) } else { self.clear(file.inode, tail) }
    }

    /// Of bytes within one block.
    fn clear(&mut self, inode: u64, bytes: Range<u64>) -> Result<()> {
        let number = bytes.start / BLOCK;
        let extent = self.extent_from(inode, number)?.filter(|it| it.blocks.contains(&number));
        let Some(extent) = extent else { return Ok(()) };
        let (place, mut block) = (extent.within(&(number..number + 1)).place, [0; disk::BLOCK]);
        self.store.disk.read(place, &mut block)?;
        let part = &mut block[narrow(bytes.start % BLOCK)..][..narrow(bytes.end - bytes.start)];
        if *part != [0; disk::BLOCK][..part.len()] {
            part.fill(0);
            self.store.disk.write(place, &block)?;
        }
        Ok(())
    }
}

/// Splits bytes into part of a block, whole blocks, and part of a block. Each may be missing.
fn pieces(Range { start, end }: Range<u64>) -> impl Iterator<Item = (Range<u64>, bool)> {
    let first = start.checked_next_multiple_of(BLOCK).map_or(end, |first| first.min(end));
    let last = (end - end % BLOCK).max(first);
    let all = [(start..first, false), (first..last, true), (last..end, false)];
    all.into_iter().filter(|(bytes, _)| !bytes.is_empty())
}

fn end_of(offset: u64, length: u64) -> Result<u64> {
    Ok(offset.checked_add(length).filter(|&end| end <= LONGEST_FILE).ok_or(Errno::FBIG)?)
}

fn regular(file: &Attributes) -> Result<()> {
    match file.kind {
        Kind::File => Ok(()),
        Kind::Folder => Err(Errno::ISDIR.into()),
        _ => Err(Errno::INVAL.into()),
    }
}
