//! Moving files and whole folders between this machine and a volume, with no mount.

mod inward;
mod outward;

use std::ffi::OsStr;
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub use inward::{copy_in, write_from};
pub use outward::{copy_out, read_to};
use rustix::io::Errno;

use crate::{Files, Kind, Operation};

/// It names a file, so it is for whoever asked for the copy, and not for a log.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", notation::printable(&path.to_string_lossy()))]
pub struct CopyError {
    path: PathBuf,
    cause: String,
}

/// Of folders in folders. No deeper path fits in `PATH_MAX`.
const DEEPEST: usize = 2048;

/// Adds the path to an error.
trait At<T> {
    fn at(self, path: &Path) -> Result<T, CopyError>;
}

impl<T, E: Display> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T, CopyError> {
        self.map_err(|cause| CopyError { path: path.into(), cause: cause.to_string() })
    }
}

/// As `rm -r`.
pub fn remove_all(files: &mut impl Files, path: &Path) -> Result<(), CopyError> {
    let (folder, name) = files.locate(path).at(path)?;
    let found = files.resolve(path, false).at(path)?;
    let mut waiting = vec![(folder, name, (found.inode, found.kind), path.to_owned(), false)];
    while let Some((folder, name, (inode, kind), path, is_emptied)) = waiting.pop() {
        let is_folder = kind == Kind::Folder;
        if is_emptied || !is_folder {
            files.call(Operation::Remove { folder, name: name.into(), is_folder }).at(&path)?;
            continue;
        }
        refuse_depth(&path)?;
        waiting.push((folder, name, (inode, kind), path.clone(), true));
        for entry in files.entries(inode).at(&path)? {
            let inner = path.join(OsStr::from_bytes(&entry.name));
            waiting.push((inode, entry.name, (entry.inode, entry.kind), inner, false));
        }
    }
    Ok(())
}

fn refuse_depth(path: &Path) -> Result<(), CopyError> {
    if path.components().count() > DEEPEST { Err(Errno::NAMETOOLONG).at(path) } else { Ok(()) }
}
