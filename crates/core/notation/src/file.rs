//! Bounded reads and durable writes.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::Size;

/// Who may read a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readers {
    User,
    Anyone,
}

/// Reads a whole file, unless it is larger than `limit`.
pub fn read(path: &Path, limit: Size) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    // One allocation, so that growing the buffer leaves no copy of a key behind.
    let expected = Size(file.metadata()?.len()).min(limit);
    let mut bytes = Vec::with_capacity(expected.as_usize().saturating_add(1));
    file.take(limit.0.saturating_add(1)).read_to_end(&mut bytes)?;
    if bytes.len() > limit.as_usize() {
        let cause = format!("the file is larger than the limit of {limit}");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, cause));
    }
    Ok(bytes)
}

/// Replaces a file. After a crash it holds the old bytes or the new, and after `Ok` the new.
pub fn replace(path: &Path, bytes: &[u8], readers: Readers) -> io::Result<()> {
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
    let draft = path.with_added_extension(format!("{}-{serial}.new", std::process::id()));
    let mode = match readers {
        Readers::User => 0o600,
        Readers::Anyone => 0o644,
    };
    let write = || {
        // A crashed process with the same id may have left its draft.
        let _ = fs::remove_file(&draft);
        let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(&draft)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&draft, path)
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft)))?;
    sync_parent(path)
}

/// Makes a folder, and any missing parents, that only this user can enter.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    sync_parent(path)
}

fn sync_parent(path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    File::open(parent.unwrap_or(Path::new(".")))?.sync_all()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_replaced_file_is_private_and_leaves_no_draft() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        replace(&path, b"old", Readers::Anyone).unwrap();
        replace(&path, b"new", Readers::User).unwrap();
        assert_eq!(read(&path, Size(3)).unwrap(), b"new");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn an_endless_file_is_refused_by_its_size() {
        let error = read(Path::new("/dev/zero"), Size::kib(1)).unwrap_err();
        assert_eq!(error.to_string(), "the file is larger than the limit of 1KiB");
    }
}
