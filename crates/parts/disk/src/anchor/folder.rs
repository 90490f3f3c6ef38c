//! The anchor of a lone volume: `volumes/ID/` in a state folder, with the files `key` and `root`.
//!
//! A commit writes the new root here before it returns, but the sync of that write follows within
//! [`SYNC_DELAY`]. The commit itself is durable in the volume by then, and opening accepts a volume
//! that is ahead, so a power cut loses nothing. It only leaves the state folder that much older.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use notation::file::{self, Readers};
use notation::{Format, Size};
use parking_lot::Mutex;
use secret::{Digest, Key, Secret};

use crate::{Anchor, BLOCK, Error, Mark, Result, VolumeId};

#[derive(Debug)]
pub struct FolderAnchor {
    key: Key,
    path: PathBuf,
    root: Arc<Mutex<Root>>,
}

/// Two copies of the mark, each in a block of its own with a checksum. One is always durable.
#[derive(Debug)]
struct Root {
    file: File,
    /// The copy that was written since the last sync.
    draft: Option<u64>,
    /// A late sync's, for the next call to report.
    failure: Option<io::Error>,
}

const KEY: Format = Format::new("volume's key", 1);
const SYNC_DELAY: Duration = Duration::from_millis(250);

impl FolderAnchor {
    /// Makes a new key.
    pub fn create(state: &Path, volume: VolumeId) -> Result<Self> {
        if Self::exists(state, volume) {
            return Err(Error::Exists);
        }
        let folder = Self::folder(state, volume);
        let key = Secret::new([&[KEY.version()], Key::generate().expose()].concat());
        // One at a time, so that each is synced into its parent.
        [state, &state.join("volumes"), &folder]
            .into_iter()
            .try_for_each(file::create_private_folder)
            .and_then(|()| file::replace(&folder.join("key"), key.expose(), Readers::User))
            .map_err(|error| failed(&folder, &error))?;
        Self::open(state, volume)
    }

    pub fn open(state: &Path, volume: VolumeId) -> Result<Self> {
        let folder = Self::folder(state, volume);
        let (key_path, path) = (folder.join("key"), folder.join("root"));
        let stored = file::read(&key_path, Size::kib(4)).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::Anchor(format!(
                "{} has no key for this volume; name the state folder that made it with --state",
                state.display()
            )),
            _ => failed(&key_path, &error),
        })?;
        let key = Key::try_from(Secret::new(KEY.body(Secret::new(stored).expose())?.to_vec()));
        let key = key.map_err(|_| failed(&key_path, &"it is damaged"))?;
        // Without its root a volume can still be accepted.
        let open = || {
            if !path.try_exists()? {
                file::replace(&path, &[0; 2 * BLOCK], Readers::User)?;
            }
            OpenOptions::new().read(true).write(true).open(&path)
        };
        let file = open().map_err(|error| failed(&path, &error))?;
        Ok(Self {
            key,
            path,
            root: Arc::new(Mutex::new(Root { file, draft: None, failure: None })),
        })
    }

    /// Whether this state folder anchors the volume.
    pub fn exists(state: &Path, volume: VolumeId) -> bool {
        Self::folder(state, volume).join("key").exists()
    }

    fn folder(state: &Path, volume: VolumeId) -> PathBuf {
        state.join("volumes").join(volume.to_string())
    }

    /// Copies of the volume may be open in other processes.
    fn locked<T>(&self, work: impl FnOnce(&mut Root) -> Result<T>) -> Result<T> {
        let mut root = self.root.lock();
        let result = match root.failure.take() {
            Some(failure) => Err(Error::Host(failure)),
            None => root.file.lock().map_err(Error::Host).and_then(|()| work(&mut root)),
        };
        let _ = root.file.unlock();
        result.map_err(|error| match error {
            Error::Host(error) => failed(&self.path, &error),
            error => error,
        })
    }

    /// Returns whether a thread is now waiting to do it.
    fn sync_soon(&self) -> bool {
        let root = Arc::downgrade(&self.root);
        let sync = move || {
            std::thread::sleep(SYNC_DELAY);
            if let Some(root) = root.upgrade() {
                let mut root = root.lock();
                root.failure = root.sync_draft().err();
            }
        };
        std::thread::Builder::new().name("anchor".into()).spawn(sync).is_ok()
    }
}

impl Anchor for FolderAnchor {
    fn key(&self) -> &Key {
        &self.key
    }

    fn read(&mut self) -> Result<Option<Mark>> {
        self.locked(|root| Ok(root.newest()?.map(|(mark, _)| mark)))
    }

    fn swap(&mut self, old: Option<&Mark>, new: &Mark) -> Result<()> {
        self.locked(|root| {
            let newest = root.newest()?;
            match newest.as_ref().map(|(mark, _)| mark) {
                found if found == Some(new) => return root.file.sync_data().map_err(Error::Host),
                found if found != old => return Err(Error::Fenced),
                _ => {}
            }
            // A new epoch must be durable before its writer writes, and so must the copy that it
            // leaves alone, which another process may have drafted.
            let claims = old.is_none_or(|old| old.epoch != new.epoch);
            if claims {
                root.draft = None;
                root.file.sync_data().map_err(Error::Host)?;
            }
            let offset = root.draft.unwrap_or(newest.map_or(0, |(_, at)| BLOCK as u64 - at));
            let mut copy = new.encode();
            copy.extend(Digest::of(&copy).0);
            root.file.write_all_at(&copy, offset).map_err(Error::Host)?;
            let awaited = root.draft.replace(offset).is_some();
            if claims || !(awaited || self.sync_soon()) {
                root.sync_draft().map_err(Error::Host)?;
            }
            Ok(())
        })
    }

    fn flush(&mut self) -> Result<()> {
        self.locked(|root| root.sync_draft().map_err(Error::Host))
    }
}

impl Drop for FolderAnchor {
    fn drop(&mut self) {
        let _ = self.root.lock().sync_draft();
    }
}

impl Root {
    /// With its offset. A copy that is torn or cut off does not count.
    fn newest(&self) -> Result<Option<(Mark, u64)>> {
        let mut found = Vec::new();
        for offset in [0, BLOCK as u64] {
            let mut copy = [0; Mark::LENGTH + 32];
            match self.file.read_exact_at(&mut copy, offset) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => continue,
                read => read.map_err(Error::Host)?,
            }
            let (mark, checksum) = copy.split_at(Mark::LENGTH);
            if Digest::of(mark).0 == checksum {
                found.push((Mark::decode(mark)?, offset));
            }
        }
        Ok(found.into_iter().max_by_key(|(mark, _)| mark.version()))
    }

    fn sync_draft(&mut self) -> io::Result<()> {
        self.draft.take().map_or(Ok(()), |_| self.file.sync_data())
    }
}

fn failed(path: &Path, cause: &dyn std::fmt::Display) -> Error {
    Error::Anchor(format!("{}: {cause}", path.display()))
}
