//! The file `blocks` in a volume's folder.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use parking_lot::{Mutex, MutexGuard};
use rustix::fs::{Advice, FallocateFlags};
use rustix::io::{Errno, retry_on_intr};

use super::moved;
use crate::{Error, Host, Io, Lane, Result, Ring};

#[derive(Debug)]
pub struct HostFile {
    /// One for each thread that may be busy at once. With none, I/O is synchronous.
    rings: Vec<Mutex<Ring>>,
    file: File,
    /// Opened apart, because the kernel keeps a ring's file a little longer than its process.
    lock: Option<File>,
}

const NAME: &str = "blocks";
const MAX_RINGS: usize = 4;
const ZEROS: usize = 256 << 10;

impl HostFile {
    /// Makes the folder too.
    pub fn create(folder: &Path, io: Io) -> Result<Self> {
        notation::file::create_private_folder(folder)?;
        let path = folder.join(NAME);
        let file = create_new(&path)?;
        let locked = || {
            File::open(folder)?.sync_all()?;
            Self::new(file, Some(lock(&path, File::try_lock)?), io)
        };
        locked().inspect_err(|_| drop(fs::remove_file(&path)))
    }

    pub fn open(folder: &Path, io: Io) -> Result<Self> {
        let path = folder.join(NAME);
        let lock = lock(&path, File::try_lock)?;
        Self::new(OpenOptions::new().read(true).write(true).open(path)?, Some(lock), io)
    }

    /// Any number of readers may share a volume, but not with a writer.
    pub fn open_read_only(folder: &Path, io: Io) -> Result<Self> {
        let path = folder.join(NAME);
        let lock = lock(&path, File::try_lock_shared)?;
        Self::new(File::open(path)?, Some(lock), io)
    }

    /// A file with no name, which is gone when it is closed.
    pub fn scratch(folder: &Path, io: Io) -> Result<Self> {
        notation::file::create_private_folder(folder)?;
        let path = folder.join(format!("scratch-{}", hex::encode(secret::random::<8>())));
        let file = create_new(&path)?;
        fs::remove_file(path)?;
        Self::new(file, None, io)
    }

    fn new(file: File, lock: Option<File>, io: Io) -> Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let rings = match io {
            Io::Sync => Ok(Vec::new()),
            _ => Ring::group(&file, cores.min(MAX_RINGS), io == Io::UringPoll),
        };
        let rings = rings.map_err(|cause| {
            Error::Host(io::Error::other(format!("io_uring is not available ({cause}); use sync")))
        })?;
        Ok(Self { rings: rings.into_iter().map(Mutex::new).collect(), file, lock })
    }

    fn ring(&self) -> Option<MutexGuard<'_, Ring>> {
        self.rings.iter().find_map(Mutex::try_lock).or_else(|| Some(self.rings.first()?.lock()))
    }
}

impl Host for HostFile {
    fn read(&self, runs: &mut [(u64, &mut [u8])]) -> io::Result<()> {
        if let Some(mut ring) = self.ring() {
            let pieces = runs.iter_mut().flat_map(|(offset, bytes)| {
                (*offset..).step_by(Lane::BYTES).zip(bytes.chunks_mut(Lane::BYTES))
            });
            return ring.run(pieces, async |lane, (offset, bytes)| lane.read(offset, bytes).await);
        }
        for (offset, bytes) in runs {
            let mut done = 0;
            while done < bytes.len() {
                let (rest, at) = (&mut bytes[done..], *offset + done as u64);
                let read = retry_on_intr(|| rustix::io::pread(&self.file, &mut *rest, at))?;
                done += moved(read, rest.len())?;
            }
        }
        Ok(())
    }

    fn write(&self, runs: &[(u64, &[u8])]) -> io::Result<()> {
        if let Some(mut ring) = self.ring() {
            let pieces = runs.iter().flat_map(|(offset, bytes)| {
                (*offset..).step_by(Lane::BYTES).zip(bytes.chunks(Lane::BYTES))
            });
            return ring.run(pieces, async |lane, (offset, bytes)| lane.write(offset, bytes).await);
        }
        for (offset, bytes) in runs {
            let mut done = 0;
            while done < bytes.len() {
                let (rest, at) = (&bytes[done..], offset + done as u64);
                let written = retry_on_intr(|| rustix::io::pwrite(&self.file, rest, at))?;
                done += moved(written, rest.len())?;
            }
        }
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let synced = match self.ring() {
            Some(mut ring) => ring.run([()], async |lane, ()| lane.sync().await),
            None => self.file.sync_data(),
        };
        // Linux marks the pages clean all the same, and recovery must not take them for the disk's.
        synced.inspect_err(|_| {
            let _ = rustix::fs::fadvise(&self.file, 0, None, Advice::DontNeed);
        })
    }

    fn allocate(&self, offset: u64, length: u64) -> io::Result<()> {
        let flags = FallocateFlags::empty();
        match retry_on_intr(|| rustix::fs::fallocate(&self.file, flags, offset, length)) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => {
                let (zeros, end) = (vec![0; ZEROS], offset + length);
                (offset..end).step_by(ZEROS).try_for_each(|at| {
                    let rest = usize::try_from(end - at).unwrap_or(ZEROS);
                    self.write(&[(at, &zeros[..rest.min(ZEROS)])])
                })
            }
            allocated => Ok(allocated?),
        }
    }

    fn shorten(&self, length: u64) -> io::Result<()> {
        if self.file.metadata()?.len() > length { self.file.set_len(length) } else { Ok(()) }
    }
}

impl Drop for HostFile {
    /// A child between its fork and its exec would otherwise keep the lock.
    fn drop(&mut self) {
        let _ = self.lock.as_ref().map(File::unlock);
    }
}

fn create_new(path: &Path) -> Result<File> {
    match OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(Error::Exists),
        file => Ok(file?),
    }
}

fn lock(path: &Path, how: fn(&File) -> std::result::Result<(), TryLockError>) -> Result<File> {
    let file = match fs::metadata(path) {
        // Opening a pipe would wait for ever.
        Ok(found) if !found.is_file() => return Err(Error::Missing),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Err(Error::Missing);
        }
        _ => File::open(path)?,
    };
    match how(&file) {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(Error::InUse),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}
