//! Into a volume.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::io::Errno;
use serde_bytes::ByteBuf;

use super::{At, CopyError};
use crate::rpc::LARGEST_TRANSFER;
use crate::{Change, Error, Files, Kind, New, Operation, Owner, Replace, Result};

/// Copies a file or a folder to `target`, with owners, permissions, times, links and holes.
///
/// Folders are merged, and made if they are missing. A file takes the place of an older one only
/// once it is whole. `progress` hears of each batch of bytes.
pub fn copy_in(
    files: &mut impl Files,
    source: &Path,
    target: &Path,
    progress: &mut dyn FnMut(u64),
) -> Result<(), CopyError> {
    let metadata = fs::metadata(source).at(source)?;
    let mut copy = Inward { files, progress, linked: HashMap::new() };
    if !metadata.is_dir() {
        let (folder, name) = prepare(copy.files, target).at(target)?;
        return copy.leaf(source, &metadata, folder, name);
    }
    let top = copy.files.make_folders(target).at(target)?.inode;
    let mut waiting = vec![(source.to_owned(), metadata, top)];
    while let Some((path, metadata, folder)) = waiting.pop() {
        let mut entries =
            fs::read_dir(&path).and_then(Iterator::collect::<Result<Vec<_>, _>>).at(&path)?;
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            let (path, name) = (entry.path(), entry.file_name().into_vec());
            let metadata = entry.metadata().at(&path)?;
            if metadata.is_dir() {
                let inner = copy.folder(&metadata, folder, name).at(&path)?;
                waiting.push((path, metadata, inner));
            } else {
                copy.leaf(&path, &metadata, folder, name)?;
            }
        }
        copy.files.call(Operation::Change(folder, change(&metadata))).at(&path)?;
    }
    Ok(())
}

/// Stores a stream as a file that only its owner may read.
pub fn write_from(
    files: &mut impl Files,
    mut source: impl Read,
    target: &Path,
    progress: &mut dyn FnMut(u64),
) -> Result<(), CopyError> {
    let (folder, name) = prepare(files, target).at(target)?;
    let new =
        New { kind: Kind::File, permissions: 0o600, owner: Owner::of_this_process(), device: 0 };
    let mut copy = Inward { files, progress, linked: HashMap::new() };
    copy.file(folder, name, new, target, |copy, inode| copy.pour(&mut source, inode, 0, target))
        .map(drop)
}

struct Inward<'a, F> {
    files: &'a mut F,
    progress: &'a mut dyn FnMut(u64),
    /// The copy of each file with several names, by its device and inode.
    linked: HashMap<(u64, u64), u64>,
}

impl<F: Files> Inward<'_, F> {
    fn folder(&mut self, metadata: &Metadata, folder: u64, name: Vec<u8>) -> Result<u64> {
        let (name, new) = (ByteBuf::from(name), new(metadata)?);
        let make = Operation::Make { folder, name: name.clone(), new, target: ByteBuf::new() };
        let found = match self.files.call(make) {
            Err(Error::Refused(Errno::EXIST)) => {
                self.files.call(Operation::Lookup { folder, name })
            }
            made => made,
        };
        let found = found?.attributes()?;
        if found.kind == Kind::Folder { Ok(found.inode) } else { Err(Errno::NOTDIR.into()) }
    }

    fn leaf(
        &mut self,
        path: &Path,
        metadata: &Metadata,
        folder: u64,
        name: Vec<u8>,
    ) -> Result<(), CopyError> {
        let (new, identity) = (new(metadata).at(path)?, (metadata.dev(), metadata.ino()));
        if let Some(&inode) = self.linked.get(&identity) {
            return self
                .place(folder, name, |name| Operation::Link { inode, folder, name })
                .map(drop)
                .at(path);
        }
        let inode = if new.kind == Kind::File {
            let source = File::open(path).at(path)?;
            self.file(folder, name, new, path, |copy, inode| copy.content(&source, inode, path))?
        } else {
            let target = metadata.is_symlink().then(|| fs::read_link(path)).transpose().at(path)?;
            let target = ByteBuf::from(target.unwrap_or_default().as_os_str().as_bytes());
            self.place(folder, name, |name| Operation::Make {
                folder,
                name,
                new,
                target: target.clone(),
            })
            .at(path)?
        };
        if metadata.nlink() > 1 {
            self.linked.insert(identity, inode);
        }
        self.files.call(Operation::Change(inode, change(metadata))).map(drop).at(path)
    }

    /// The file has no name until `fill` has succeeded, so a failure leaves nothing behind.
    fn file(
        &mut self,
        folder: u64,
        name: Vec<u8>,
        new: New,
        path: &Path,
        fill: impl FnOnce(&mut Self, u64) -> Result<(), CopyError>,
    ) -> Result<u64, CopyError> {
        let made = self.files.call(Operation::MakeUnnamed { folder, new });
        let inode = made.and_then(|made| made.attributes()).at(path)?.inode;
        let link = |name| Operation::Link { inode, folder, name };
        let placed = fill(self, inode).and_then(|()| self.place(folder, name, link).at(path));
        let released = self.files.call(Operation::Release(inode)).at(path);
        placed.and_then(|inode| released.map(|_| inode))
    }

    /// Runs an operation that adds a name. If that is taken, it adds another and renames it.
    fn place(
        &mut self,
        folder: u64,
        name: Vec<u8>,
        add: impl Fn(ByteBuf) -> Operation,
    ) -> Result<u64> {
        match self.files.call(add(name.clone().into())) {
            Err(Error::Refused(Errno::EXIST)) => {}
            added => return Ok(added?.attributes()?.inode),
        }
        let draft = ByteBuf::from(format!(".phoenix-{:x}", u64::from_le_bytes(secret::random())));
        let inode = self.files.call(add(draft.clone()))?.attributes()?.inode;
        let (from, to) = ((folder, draft.clone()), (folder, name.into()));
        let renamed = self.files.call(Operation::Rename { from, to, replace: Replace::Allowed });
        if renamed.is_err() {
            _ = self.files.call(Operation::Remove { folder, name: draft, is_folder: false });
        }
        renamed.map(|_| inode)
    }

    fn content(&mut self, mut source: &File, inode: u64, path: &Path) -> Result<(), CopyError> {
        use rustix::fs::{SeekFrom::Data, SeekFrom::Hole, seek};
        let metadata = source.metadata().at(path)?;
        if metadata.blocks() * 512 >= metadata.len() {
            return self.pour(&mut source, inode, 0, path);
        }
        let mut end = 0;
        loop {
            let start = match seek(source, Data(end)) {
                Err(Errno::NXIO) => break,
                start => start.at(path)?,
            };
            end = seek(source, Hole(start)).at(path)?.max(start + 1);
            source.seek(SeekFrom::Start(start)).at(path)?;
            self.pour(&mut source.take(end - start), inode, start, path)?;
        }
        let size = Change { size: Some(metadata.len()), ..Change::default() };
        self.files.call(Operation::Change(inode, size)).map(drop).at(path)
    }

    fn pour(
        &mut self,
        source: &mut dyn Read,
        inode: u64,
        mut offset: u64,
        path: &Path,
    ) -> Result<(), CopyError> {
        loop {
            let mut data = Vec::new();
            let length =
                (&mut *source).take(LARGEST_TRANSFER).read_to_end(&mut data).at(path)? as u64;
            if length == 0 {
                return Ok(());
            }
            self.files
                .call(Operation::Write { inode, offset: Some(offset), data: data.into() })
                .at(path)?;
            (self.progress)(length);
            offset += length;
        }
    }
}

/// Makes the folders that lead to `target`.
fn prepare(files: &mut impl Files, target: &Path) -> Result<(u64, Vec<u8>)> {
    files.make_folders(target.parent().ok_or(Errno::ISDIR)?)?;
    files.locate(target)
}

fn new(metadata: &Metadata) -> Result<New> {
    Ok(New {
        kind: Kind::of_mode(metadata.mode()).ok_or(Errno::INVAL)?,
        permissions: metadata.mode(),
        owner: Owner { uid: metadata.uid(), gid: metadata.gid() },
        device: metadata.rdev().try_into().map_err(|_| Errno::OVERFLOW)?,
    })
}

fn change(metadata: &Metadata) -> Change {
    Change {
        permissions: Some(metadata.mode()),
        uid: Some(metadata.uid()),
        gid: Some(metadata.gid()),
        accessed: metadata.accessed().ok().map(Into::into),
        modified: metadata.modified().ok().map(Into::into),
        ..Change::default()
    }
}
