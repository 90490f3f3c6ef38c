//! Out of a volume.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps};

use super::{At, CopyError};
use crate::rpc::LARGEST_TRANSFER;
use crate::{Answer, Attributes, Files, Kind, Operation};

/// Copies a file or a folder to `target`, which must not exist, with permissions, times, links and
/// holes. The copies are this user's, with no set-id bits. Devices and sockets are left out.
pub fn copy_out(
    files: &mut impl Files,
    source: &Path,
    target: &Path,
    progress: &mut dyn FnMut(u64),
) -> Result<(), CopyError> {
    let top = files.resolve(source, true).at(source)?;
    let mut waiting = vec![(top.inode, source.to_owned(), target.to_owned())];
    let (mut linked, mut folders) = (HashMap::<u64, PathBuf>::new(), Vec::new());
    while let Some((inode, source, path)) = waiting.pop() {
        if let Some(first) = linked.get(&inode) {
            fs::hard_link(first, &path).at(&path)?;
            continue;
        }
        let found =
            files.call(Operation::Attributes(inode)).and_then(Answer::attributes).at(&source)?;
        if found.links > 1 {
            linked.insert(inode, path.clone());
        }
        match found.kind {
            Kind::Folder => {
                DirBuilder::new().mode(0o700).create(&path).at(&path)?;
                for entry in files.entries(inode).at(&source)? {
                    let name = OsStr::from_bytes(&entry.name);
                    waiting.push((entry.inode, source.join(name), path.join(name)));
                }
                folders.push((found, path));
                continue;
            }
            Kind::File => {
                let file = File::options()
                    .write(true)
                    .create_new(true)
                    .mode(0o600)
                    .open(&path)
                    .at(&path)?;
                // Half a file must not pass for the whole.
                content(files, (&found, &source), (file, &path), progress)
                    .inspect_err(|_| drop(fs::remove_file(&path)))?;
            }
            Kind::Symlink => {
                let target = files.target(inode).at(&source)?;
                std::os::unix::fs::symlink(OsStr::from_bytes(&target), &path).at(&path)?;
            }
            Kind::Pipe => {
                rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::RUSR, 0).at(&path)?
            }
            Kind::Socket | Kind::CharacterDevice | Kind::BlockDevice => {
                linked.remove(&inode);
                continue;
            }
        }
        finish(&found, &path)?;
    }
    folders.iter().rev().try_for_each(|(found, path)| finish(found, path))
}

/// Writes one file's bytes to a stream.
pub fn read_to(
    files: &mut impl Files,
    source: &Path,
    mut target: impl Write,
) -> Result<(), CopyError> {
    let (found, name) = (files.resolve(source, true).at(source)?, Path::new("the output"));
    pour(files, (&found, source), 0..found.size, (&mut target, name), &mut drop)?;
    target.flush().at(name)
}

fn content(
    files: &mut impl Files,
    source: (&Attributes, &Path),
    (mut file, path): (File, &Path),
    progress: &mut dyn FnMut(u64),
) -> Result<(), CopyError> {
    let (inode, mut offset) = (source.0.inode, 0);
    while let Answer::Stretch(Some(data)) =
        files.call(Operation::NextData { inode, offset }).at(source.1)?
    {
        file.seek(SeekFrom::Start(data.start)).at(path)?;
        offset = data.end;
        pour(files, source, data, (&mut file, path), progress)?;
    }
    file.set_len(source.0.size).at(path)
}

fn pour(
    files: &mut impl Files,
    (found, source): (&Attributes, &Path),
    bytes: Range<u64>,
    (target, path): (&mut dyn Write, &Path),
    progress: &mut dyn FnMut(u64),
) -> Result<(), CopyError> {
    for offset in bytes.clone().step_by(crate::narrow(LARGEST_TRANSFER)) {
        let length = LARGEST_TRANSFER.min(bytes.end - offset);
        let read = files.call(Operation::Read { inode: found.inode, offset, length });
        target.write_all(&read.and_then(Answer::data).at(source)?).at(path)?;
        progress(length);
    }
    Ok(())
}

fn finish(found: &Attributes, path: &Path) -> Result<(), CopyError> {
    if found.kind != Kind::Symlink {
        let permissions = fs::Permissions::from_mode((found.permissions & 0o1777).into());
        fs::set_permissions(path, permissions).at(path)?;
    }
    let [last_access, last_modification] = [found.accessed, found.modified]
        .map(|stamp| Timespec { tv_sec: stamp.seconds, tv_nsec: stamp.nanoseconds.into() });
    let times = Timestamps { last_access, last_modification };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).at(path)
}
