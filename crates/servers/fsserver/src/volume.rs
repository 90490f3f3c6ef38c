//! A file system that is being served.

use std::fmt;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::io::Errno;

use crate::rpc::Locks;
use crate::{Error, FileSystem, Result};

/// Clones share one file system. Serve it through FUSE or by calls, never both: the kernel's cache
/// and locks would know nothing of the calls.
#[derive(Clone)]
pub struct Volume(Arc<Shared>);

struct Shared {
    /// A panic poisons this, so half an operation is never committed.
    files: Mutex<Option<FileSystem>>,
    locks: Locks,
    report: fn(&Error),
    reported: parking_lot::Mutex<Vec<String>>,
}

/// The longest that a change waits to become durable.
const COMMIT_PERIOD: Duration = Duration::from_secs(5);
/// Of different failures in one commit period.
const MOST_REPORTS: usize = 4;

impl Volume {
    /// Commits in the background from now on. `report` hears the cause of each I/O error.
    pub fn start(files: FileSystem, report: fn(&Error)) -> io::Result<Self> {
        let (locks, reported) = Default::default();
        let shared = Arc::new(Shared { files: Mutex::new(Some(files)), locks, report, reported });
        let weak = Arc::downgrade(&shared);
        std::thread::Builder::new().name("commit".into()).spawn(move || {
            loop {
                std::thread::sleep(COMMIT_PERIOD);
                let Some(volume) = weak.upgrade().map(Self) else { return };
                volume.0.reported.lock().clear();
                _ = volume.with(FileSystem::sync);
            }
        })?;
        Ok(Self(shared))
    }

    /// Blocks until no other thread uses the file system.
    pub fn with<T>(&self, work: impl FnOnce(&mut FileSystem) -> Result<T>) -> Result<T> {
        let outcome = match self.0.files.lock().as_deref_mut() {
            Ok(Some(files)) => work(files),
            _ => Err(Errno::IO.into()),
        };
        outcome.inspect_err(|error| self.report(error))
    }

    /// Commits, and lets go of the disk. Every later operation fails.
    pub fn close(&self) -> Result<()> {
        let files = self.0.files.lock().map_err(|_| Errno::IO)?.take();
        files.map_or(Ok(()), FileSystem::close)
    }

    pub(crate) fn locks(&self) -> &Locks {
        &self.0.locks
    }

    fn report(&self, error: &Error) {
        if matches!(error, Error::Refused(_)) {
            return;
        }
        let (mut reported, cause) = (self.0.reported.lock(), error.to_string());
        if reported.len() < MOST_REPORTS && !reported.contains(&cause) {
            reported.push(cause);
            (self.0.report)(error);
        }
    }
}

impl fmt::Debug for Volume {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Volume").finish_non_exhaustive()
    }
}
