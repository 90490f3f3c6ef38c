//! A handle's private copy of its segment, and which of its pages differ from the shared state.

use std::collections::BTreeSet;
use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::null_mut;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use crate::PAGE;
use crate::error::{Error, Result};

pub(crate) struct Replica {
    size: usize,
    bytes: Private,
    /// What `bytes` would be without the writes through a mapping, which only a comparison shows.
    twin: Option<Private>,
    is_mapped: bool,
    /// Pages that others have changed. They are fetched when they are needed.
    pub(crate) stale: BTreeSet<usize>,
    dirty: BTreeSet<usize>,
}

/// Fills a run of whole pages, given the number of the first.
pub(crate) trait Fetch: FnMut(usize, &mut [u8]) -> Result {}

impl<F: FnMut(usize, &mut [u8]) -> Result> Fetch for F {}

impl Replica {
    pub(crate) fn new(size: usize) -> io::Result<Self> {
        let (bytes, stale, dirty) = (Private::new(size)?, BTreeSet::new(), BTreeSet::new());
        Ok(Self { size, bytes, twin: None, is_mapped: false, stale, dirty })
    }

    pub(crate) fn address(&self) -> *mut u8 {
        self.bytes.start
    }

    pub(crate) fn view(
        &mut self,
        offset: usize,
        length: usize,
        fetch: impl Fetch,
    ) -> Result<&[u8]> {
        self.refresh(self.pages_of(offset, length)?, fetch)?;
        Ok(&self.bytes[offset..][..length])
    }

    pub(crate) fn write(&mut self, offset: usize, bytes: &[u8], mut fetch: impl Fetch) -> Result {
        let (pages, end) = (self.pages_of(offset, bytes.len())?, offset + bytes.len());
        // Only a page of which some bytes stay needs its present ones.
        for edge in [offset, end] {
            if !bytes.is_empty() && !edge.is_multiple_of(PAGE) && edge != self.size {
                self.refresh(edge / PAGE..edge / PAGE + 1, &mut fetch)?;
            }
        }
        self.bytes[offset..end].copy_from_slice(bytes);
        for page in pages {
            self.stale.remove(&page);
            self.dirty.insert(page);
        }
        Ok(())
    }

    pub(crate) fn map(&mut self, fetch: impl Fetch) -> Result<&mut [u8]> {
        self.refresh(0..self.size.div_ceil(PAGE), fetch)?;
        if self.twin.is_none() {
            let mut twin = Private::new(self.size)?;
            for (copy, page) in twin.chunks_mut(PAGE).zip(self.bytes.chunks(PAGE)) {
                // A page of zeros that is only read takes no memory.
                if copy != page {
                    copy.copy_from_slice(page);
                }
            }
            self.twin = Some(twin);
        }
        self.is_mapped = true;
        Ok(&mut self.bytes[..self.size])
    }

    /// Hands the changed pages to `publish`. If that fails, they are discarded.
    pub(crate) fn commit(&mut self, publish: impl FnOnce(&[(usize, &[u8])]) -> Result) -> Result {
        let changed = self.take_changed();
        let pages: Vec<_> = changed.iter().map(|&page| (page, &self.bytes[span(page)])).collect();
        publish(&pages).inspect_err(|_| self.stale.extend(&changed))?;
        if let Some(twin) = &mut self.twin {
            pages.into_iter().for_each(|(page, bytes)| twin[span(page)].copy_from_slice(bytes));
        }
        Ok(())
    }

    pub(crate) fn discard(&mut self) {
        let changed = self.take_changed();
        self.stale.extend(changed);
    }

    fn take_changed(&mut self) -> BTreeSet<usize> {
        let mut changed = std::mem::take(&mut self.dirty);
        if let (true, Some(twin)) = (std::mem::take(&mut self.is_mapped), &self.twin) {
            let pairs = self.bytes.chunks(PAGE).zip(twin.chunks(PAGE)).enumerate();
            changed.extend(pairs.filter(|(_, (now, before))| now != before).map(|(page, _)| page));
        }
        changed
    }

    fn refresh(&mut self, pages: Range<usize>, mut fetch: impl Fetch) -> Result {
        while let Some(&first) = self.stale.range(pages.clone()).next() {
            let stale = self.stale.range(first..pages.end);
            let end = first + stale.zip(first..).take_while(|&(&a, b)| a == b).count();
            let run = first * PAGE..end * PAGE;
            fetch(first, &mut self.bytes[run.clone()])?;
            if let Some(twin) = &mut self.twin {
                twin[run.clone()].copy_from_slice(&self.bytes[run]);
            }
            (first..end).for_each(|page| _ = self.stale.remove(&page));
        }
        Ok(())
    }

    fn pages_of(&self, offset: usize, length: usize) -> Result<Range<usize>> {
        match offset.checked_add(length).filter(|&end| end <= self.size) {
            None => Err(Error::OutOfRange { offset, length, size: self.size }),
            Some(_) if length == 0 => Ok(0..0),
            Some(end) => Ok(offset / PAGE..end.div_ceil(PAGE)),
        }
    }
}

fn span(page: usize) -> Range<usize> {
    page * PAGE..(page + 1) * PAGE
}

/// Whole pages of zeros, which never move, take no memory until used, and stay out of core dumps.
struct Private {
    start: *mut u8,
    length: usize,
}

#[allow(unsafe_code)]
// SAFETY: it owns its mapping as a `Vec` owns its buffer.
unsafe impl Send for Private {}

#[allow(unsafe_code)]
impl Private {
    fn new(size: usize) -> io::Result<Self> {
        let (length, access) =
            (size.div_ceil(PAGE).max(1) * PAGE, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping, at an address that the kernel chooses.
        let start = unsafe { mmap_anonymous(null_mut(), length, access, MapFlags::PRIVATE) }?;
        // SAFETY: this advice changes no byte.
        _ = unsafe { madvise(start, length, Advice::LinuxDontDump) };
        Ok(Self { start: start.cast(), length })
    }
}

#[allow(unsafe_code)]
impl Deref for Private {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping has this length, and lasts as long as `self`.
        unsafe { std::slice::from_raw_parts(self.start, self.length) }
    }
}

#[allow(unsafe_code)]
impl DerefMut for Private {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and `self` is borrowed alone.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.length) }
    }
}

#[allow(unsafe_code)]
impl Drop for Private {
    fn drop(&mut self) {
        // SAFETY: nothing borrows from the mapping any more.
        _ = unsafe { munmap(self.start.cast(), self.length) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn published(replica: &mut Replica) -> Vec<usize> {
        let mut numbers = Vec::new();
        let note = |pages: &[(usize, &[u8])]| {
            numbers.extend(pages.iter().map(|(page, _)| page));
            Ok(())
        };
        replica.commit(note).unwrap();
        numbers
    }

    #[test]
    fn only_pages_that_changed_and_are_needed_move() {
        let (mut replica, mut fetched) = (Replica::new(100 * PAGE).unwrap(), Vec::new());
        let mut fetch = |first, into: &mut [u8]| {
            fetched.push((first, into.len() / PAGE));
            into.fill(1);
            Ok(())
        };
        replica.stale.extend([3, 4, 5, 50, 51, 70]);
        replica.write(3 * PAGE + 1, &[2; 2 * PAGE], &mut fetch).unwrap();
        assert_eq!(published(&mut replica), [3, 4, 5]);
        replica.map(&mut fetch).unwrap()[9 * PAGE] = 3;
        assert_eq!(published(&mut replica), [9]);
        replica.map(&mut fetch).unwrap();
        assert!(published(&mut replica).is_empty());
        assert_eq!(fetched, [(3, 1), (5, 1), (50, 2), (70, 1)]);
    }
}
