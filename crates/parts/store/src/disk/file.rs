//! Reads a cache file. What the kernel has cached is read on the worker; all else on a thread.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use cache::{Key, Options};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::ReadWriteFlags;

use super::layout::{self, CHUNK, Cipher, FORMAT, Head, TAG};
use super::names::Name;
use super::{Disk, DiskKeys, Indexed, Unreadable};
use crate::delivery::Content;
use crate::record::Record;
use crate::site::slice;

/// A file up to this size is read with one call, and checked whole before any of it is sent.
const SMALL_FILE: u64 = 272 << 10;
/// The end of a larger file that is read at first, in the hope that it holds the head.
const FIRST_TAIL: usize = 8 << 10;
/// The host may have put a link or a pipe in a file's place.
pub(super) const GUARDED: OFlags = OFlags::CLOEXEC.union(OFlags::NOFOLLOW).union(OFlags::NONBLOCK);

/// An object that was found on disk.
pub(crate) struct Opened {
    pub(crate) record: Arc<Record>,
    pub(crate) content: Content,
    /// It has been used before.
    pub(crate) is_hot: bool,
}

/// The chunks of an open file, which stay readable if it is evicted meanwhile.
pub(crate) struct SealedBody {
    pub(super) disk: Arc<Disk>,
    /// `None` only while this is dropped.
    pub(super) file: Option<Arc<File>>,
    pub(super) cipher: Cipher,
    /// `None` while it is being written, when all its chunks are full.
    pub(super) finished: Option<Finished>,
}

pub(super) struct Finished {
    length: u64,
    name: Name,
    indexed: Indexed,
}

impl Opened {
    pub(super) async fn read(
        disk: &Arc<Disk>,
        keys: &DiskKeys,
        name: Name,
        indexed: Indexed,
        key: &Key,
        options: &Options,
    ) -> Result<Self, Unreadable> {
        let (file, size) = open(disk, name).await?;
        let is_small = size <= SMALL_FILE;
        let wanted = usize::try_from(size).ok().filter(|_| is_small).unwrap_or(FIRST_TAIL);
        let mut end = read_at(disk, &file, size - wanted as u64, wanted).await?;
        let tail_size = layout::tail_size(&end).filter(|&tail| (tail as u64) < size);
        let tail_size = tail_size.ok_or(Unreadable::Damaged)?;
        if tail_size > end.len() {
            end = read_at(disk, &file, size - tail_size as u64, tail_size).await?;
        }
        let tail = &end[end.len() - tail_size..];
        let head = Head::open(tail, keys, key)
            .filter(|_| indexed.edition.is_none_or(|edition| edition == layout::edition(tail)))
            .ok_or(Unreadable::Damaged)?;
        let record = Arc::new(head.record(keys, key, options).ok_or(Unreadable::Damaged)?);
        // The head is bound to its URL and form, but could still be another variant's.
        let plain = Name { id: crate::tier::Id { vary: 0, variant: 0, ..name.id }, ..name };
        if keys.variant(plain, record.stored.vary(), &record.selector).id != name.id {
            return Err(Unreadable::Damaged);
        }
        let cipher = Cipher::new(&head.body_key);
        let content = if is_small {
            Content::Whole(open_whole(end, &cipher, head.length).ok_or(Unreadable::Damaged)?)
        } else {
            let finished = Some(Finished { length: head.length, name, indexed });
            let body =
                Arc::new(SealedBody { disk: disk.clone(), file: Some(file), cipher, finished });
            Content::Sealed { body, first: None }
        };
        Ok(Self { record, content, is_hot: false })
    }
}

/// Decrypts a file in place, and closes the gaps that the tags leave.
fn open_whole(mut file: Vec<u8>, cipher: &Cipher, length: u64) -> Option<Bytes> {
    FORMAT.body(&file).ok()?;
    let mut end = 1;
    for number in 0..length.div_ceil(CHUNK as u64) {
        let start = usize::try_from(layout::chunk_offset(number)).ok()?;
        let chunk = file.get_mut(start..start + layout::chunk_size(number, length))?;
        let plain = cipher.open(number, chunk)?;
        if start != end {
            file.copy_within(start..start + plain, end);
        }
        end += plain;
    }
    Some(slice(&file.into(), 1..1 + length))
}

impl SealedBody {
    /// The plaintext from `offset` to the end of its chunk.
    pub(crate) async fn read(&self, offset: u64) -> Result<Bytes, Unreadable> {
        let read = self.read_chunk(offset).await;
        if let (Err(why), Some(finished)) = (&read, &self.finished) {
            self.disk.give_up(finished.name, finished.indexed, *why);
        }
        read
    }

    async fn read_chunk(&self, offset: u64) -> Result<Bytes, Unreadable> {
        let number = offset / CHUNK as u64;
        let length = self.finished.as_ref().map(|finished| finished.length);
        let size = length.map_or(CHUNK + TAG, |length| layout::chunk_size(number, length));
        let file = self.file.as_ref().ok_or(Unreadable::Unavailable)?;
        let mut chunk = read_at(&self.disk, file, layout::chunk_offset(number), size).await?;
        let plain = self.cipher.open(number, &mut chunk).ok_or(Unreadable::Damaged)?;
        chunk.truncate(plain);
        let start = number * CHUNK as u64;
        Ok(slice(&chunk.into(), offset - start..length.unwrap_or(u64::MAX).saturating_sub(start)))
    }
}

impl Drop for SealedBody {
    fn drop(&mut self) {
        // The last close of a deleted file frees its blocks, which takes long for a large one.
        let listed = |file: &Finished| self.disk.index.peek(file.name.id) == Some(file.indexed);
        if !self.finished.as_ref().is_some_and(listed) {
            let file = self.file.take();
            self.disk.writer.send(move || drop(file));
        }
    }
}

async fn open(disk: &Arc<Disk>, name: Name) -> Result<(Arc<File>, u64), Unreadable> {
    let path = disk.path(name);
    let opened = match rustix::fs::openat2(CWD, &path, GUARDED, Mode::empty(), ResolveFlags::CACHED)
    {
        Ok(file) => sized(file.into()),
        Err(_) => {
            let opening = disk.readers.run(move || open_blocking(&path, OFlags::RDONLY));
            opening.await.ok_or(Unreadable::Unavailable)?
        }
    };
    opened.map(|(file, size)| (Arc::new(file), size)).map_err(unreadable)
}

pub(super) fn open_blocking(path: &Path, access: OFlags) -> io::Result<(File, u64)> {
    sized(rustix::fs::open(path, GUARDED | access, Mode::empty())?.into())
}

fn sized(file: File) -> io::Result<(File, u64)> {
    let metadata = file.metadata()?;
    if metadata.is_file() {
        Ok((file, metadata.len()))
    } else {
        Err(io::ErrorKind::NotFound.into())
    }
}

async fn read_at(
    disk: &Disk,
    file: &Arc<File>,
    offset: u64,
    size: usize,
) -> Result<Vec<u8>, Unreadable> {
    let mut bytes = vec![0; size];
    let buffers = &mut [IoSliceMut::new(&mut bytes)];
    let got = rustix::io::preadv2(file, buffers, offset, ReadWriteFlags::NOWAIT).unwrap_or(0);
    if got == size {
        return Ok(bytes);
    }
    // A job that waits its turn holds no buffer.
    drop(bytes);
    let file = file.clone();
    let reading = disk.readers.run(move || {
        let mut bytes = vec![0; size];
        file.read_exact_at(&mut bytes, offset).map(|()| bytes)
    });
    reading.await.ok_or(Unreadable::Unavailable)?.map_err(unreadable)
}

fn unreadable(error: io::Error) -> Unreadable {
    use rustix::io::Errno;
    match Errno::from_io_error(&error) {
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::INTR) => Unreadable::Unavailable,
        _ => Unreadable::Damaged,
    }
}
