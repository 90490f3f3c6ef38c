//! Writes a cache file, under a temporary name until it is whole.
//!
//! What a worker has allocated comes back from the writer thread to be freed. The allocator is slow
//! to reuse what another thread frees, which under a flood of small objects costs tens of MiB.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use rustix::fs::OFlags;
use tokio::sync::OwnedSemaphorePermit;

use super::layout::{self, CHUNK, Cipher, FORMAT, Head, TAG, TRAILER};
use super::names::Name;
use super::{Disk, DiskKeys, SealedBody, file};
use crate::record::Record;

/// How much is handed to the writer thread at once.
const BATCH: usize = 2 * CHUNK;

/// Each step takes it and gives it back, unless the disk failed. Dropping it deletes the file.
pub(crate) struct Spool {
    disk: Arc<Disk>,
    site: u64,
    key: secret::Key,
    cipher: Cipher,
    waiting: Vec<Bytes>,
    waiting_size: usize,
    /// The start of the next chunk.
    partial: Vec<u8>,
    chunks: u64,
    file: Option<(Arc<File>, PathBuf)>,
    size: u64,
    reserved: u64,
    permit: Option<OwnedSemaphorePermit>,
}

impl Spool {
    /// `None` if too many files are being written.
    pub(crate) fn new(disk: &Arc<Disk>, keys: &DiskKeys) -> Option<Box<Self>> {
        let permit = Some(disk.spools.clone().try_acquire_owned().ok()?);
        let key = secret::Key::generate();
        Some(Box::new(Self {
            disk: disk.clone(),
            site: keys.site,
            cipher: Cipher::new(&key),
            key,
            waiting: Vec::new(),
            waiting_size: 0,
            partial: Vec::new(),
            chunks: 0,
            file: None,
            size: 0,
            reserved: 0,
            permit,
        }))
    }

    pub(crate) fn push(&mut self, piece: Bytes) {
        self.waiting_size += piece.len();
        self.waiting.push(piece);
    }

    pub(crate) fn is_due(&self) -> bool {
        self.waiting_size >= BATCH || self.waiting.len() >= 1024
    }

    /// How much of the body can be read back.
    pub(crate) fn written(&self) -> u64 {
        self.chunks * CHUNK as u64
    }

    pub(crate) fn body(&self) -> Option<Arc<SealedBody>> {
        let (disk, file) = (self.disk.clone(), Some(self.file.as_ref()?.0.clone()));
        Some(Arc::new(SealedBody { disk, file, cipher: Cipher::new(&self.key), finished: None }))
    }

    pub(crate) async fn flush(mut self: Box<Self>) -> Option<Box<Self>> {
        let disk = self.disk.clone();
        let flushed = disk.writer.run(move || self.write_waiting().map(|()| self)).await?;
        let mut spool = flushed.inspect_err(|error| disk.complain(error)).ok()?;
        spool.waiting.clear();
        spool.waiting_size = 0;
        Some(spool)
    }

    /// Puts the file in its place, if `is_wanted` still says so once it is whole.
    pub(crate) async fn finish(
        mut self: Box<Self>,
        keys: &DiskKeys,
        record: &Record,
        is_wanted: impl Fn() -> bool + Send + 'static,
    ) {
        let length = self.written() + (self.partial.len() + self.waiting_size) as u64;
        let head = Head::new(record, length, self.key.clone());
        let Some(tail) = head.seal(keys, &record.key, None) else { return };
        let (disk, name) = (self.disk.clone(), keys.name(record));
        let commit = move || {
            if let Err(error) = self.commit(name, length, &tail, is_wanted) {
                self.disk.complain(&error);
            }
            (self, tail)
        };
        disk.writer.run(commit).await;
    }

    // All that follows runs on the writer thread.

    fn commit(
        &mut self,
        name: Name,
        length: u64,
        tail: &[u8],
        is_wanted: impl Fn() -> bool,
    ) -> io::Result<()> {
        static ZEROS: [u8; 4096] = [0; 4096];
        self.write_waiting()?;
        let mut padding =
            usize::try_from(layout::padded(length) - length).map_err(io::Error::other)?;
        while padding > 0 {
            let step = padding.min(ZEROS.len());
            self.add(&ZEROS[..step])?;
            padding -= step;
        }
        let mut last = std::mem::take(&mut self.partial);
        if !last.is_empty() {
            self.cipher.seal(self.chunks, &mut last);
        }
        last.extend_from_slice(tail);
        self.append(&last)?;

        let disk = self.disk.clone();
        if let Some((_, path)) = self.file.as_ref().filter(|_| is_wanted()) {
            fs::rename(path, disk.path(name))?;
            self.file = None;
            disk.index.release(self.site, std::mem::take(&mut self.reserved));
            disk.enter(name, self.size, Some(layout::edition(tail)))
                .for_each(|gone| disk.delete(gone));
            // An invalidation on a worker may have just missed it.
            if !is_wanted() {
                disk.index.remove(name.id);
                disk.delete(name);
            }
        }
        Ok(())
    }

    fn write_waiting(&mut self) -> io::Result<()> {
        let waiting = std::mem::take(&mut self.waiting);
        let written = waiting.iter().try_for_each(|piece| self.add(piece));
        self.waiting = waiting;
        written
    }

    fn add(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(bytes.len().min(CHUNK - self.partial.len()));
            self.partial.extend_from_slice(now);
            bytes = later;
            if self.partial.len() == CHUNK {
                let mut chunk = std::mem::take(&mut self.partial);
                chunk.reserve_exact(TAG);
                self.cipher.seal(self.chunks, &mut chunk);
                self.append(&chunk)?;
                self.chunks += 1;
                chunk.clear();
                self.partial = chunk;
            }
        }
        Ok(())
    }

    /// Makes room first, so that unfinished files count against the limit too.
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let size = self.size.max(1) + bytes.len() as u64;
        let more = self.disk.weight(size) - self.reserved;
        let (granted, gone) = self.disk.index.reserve(self.site, more);
        gone.into_iter()
            .for_each(|(id, indexed)| self.disk.delete(Name { site: indexed.site, id }));
        if !granted {
            return Err(io::Error::other("files that are still being written fill it"));
        }
        self.reserved += more;
        if self.file.is_none() {
            self.create()?;
        }
        self.size = size;
        self.file.iter().try_for_each(|(file, _)| (&**file).write_all(bytes))
    }

    fn create(&mut self) -> io::Result<()> {
        let unique = u64::from_le_bytes(secret::random());
        let path = self.disk.folder.join(format!("{}{unique:016x}", self.disk.run));
        let create =
            || File::options().read(true).write(true).create_new(true).mode(0o600).open(&path);
        // Operators empty a cache by deleting its folder.
        let file = create().or_else(|_| {
            notation::file::create_private_folder(&self.disk.folder)?;
            create()
        })?;
        let (file, _) = self.file.insert((Arc::new(file), path));
        (&**file).write_all(&[FORMAT.version()])
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        if self.file.is_some() || self.reserved > 0 {
            let (disk, site, reserved) = (self.disk.clone(), self.site, self.reserved);
            let (file, permit) = (self.file.take(), self.permit.take());
            self.disk.writer.send(move || {
                let _ = file.map(|(_, path)| fs::remove_file(path));
                disk.index.release(site, reserved);
                drop(permit);
            });
        }
    }
}

impl Disk {
    /// Writes a validated reply's new head over its old one, and leaves the body.
    pub(crate) async fn refresh(self: &Arc<Self>, keys: &DiskKeys, record: Arc<Record>) {
        let name = keys.name(&record);
        if !self.index.contains(name.id) {
            return;
        }
        let (disk, keys) = (self.clone(), keys.clone());
        let refresh = move || {
            if disk.replace_head(&keys, name, &record).is_none() {
                disk.index.remove(name.id);
                disk.delete(name);
            }
        };
        self.writer.run(refresh).await;
    }

    fn replace_head(&self, keys: &DiskKeys, name: Name, record: &Record) -> Option<()> {
        let (file, size) = file::open_blocking(&self.path(name), OFlags::RDWR).ok()?;
        let mut trailer = [0; TRAILER];
        file.read_exact_at(&mut trailer, size.checked_sub(TRAILER as u64)?).ok()?;
        let mut tail = vec![0; layout::tail_size(&trailer)?];
        let start = size.checked_sub(tail.len() as u64)?;
        file.read_exact_at(&mut tail, start).ok()?;
        // The origin confirmed one body, and the file may hold another.
        let old = Head::open(&tail, keys, &record.key).filter(|old| old.serial == record.serial)?;
        let tail = Head::new(record, old.length, old.body_key).seal(
            keys,
            &record.key,
            Some(tail.len()),
        )?;
        file.write_all_at(&tail, start).ok()?;
        // It may have been invalidated meanwhile, and must then stay out of the index.
        self.index.update(name.id, |indexed| indexed.edition = Some(layout::edition(&tail)))
    }
}
