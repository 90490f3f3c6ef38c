//! Names: making, finding, listing, moving and removing them.

use std::ops::Range;

use rustix::io::Errno;
use secret::Digest;
use serde::{Deserialize, Serialize};

use super::records::{INDEX_END, LONGEST_NAME, Table};
use super::{Attributes, Entry, FileSystem, Kind, Owner, ROOT, Stamp};
use crate::store::Urgency;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct New {
    pub kind: Kind,
    pub permissions: u32,
    pub owner: Owner,
    pub device: u32,
}

/// What a rename does if the new name is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Replace {
    Allowed,
    Refused,
    Exchange,
}

/// How many names with one hash a folder can hold.
const BUCKET: u64 = 256;
const LONGEST_TARGET: usize = 4095;
/// Of folders in folders, when one is moved.
const DEEPEST: usize = 1 << 16;
const SET_GROUP: u16 = 0o2000;

impl FileSystem {
    pub fn lookup(&mut self, folder: u64, name: &[u8]) -> Result<Attributes> {
        self.inspect(|files| {
            let parent = files.folder(folder)?.parent;
            match name {
                b"." => files.load(folder),
                b".." => files.load(parent),
                _ => files.named(folder, name).map(|(_, attributes)| attributes),
            }
        })
    }

    /// Shows `add` the entries after a cookie, or from 0, until it returns false. `.` and `..` are
    /// first.
    pub fn list(
        &mut self,
        folder: u64,
        after: u64,
        mut add: impl FnMut(Entry) -> bool,
    ) -> Result<()> {
        self.inspect(|files| {
            let parent = files.folder(folder)?.parent;
            for (cookie, name, inode) in [(1, ".", folder), (2, "..", parent)] {
                if cookie > after
                    && !add(Entry { name: name.into(), inode, kind: Kind::Folder, cookie })
                {
                    return Ok(());
                }
            }
            let keys = Table::Entries.starting_at(folder, after.saturating_add(1));
            let end = files.store.find(keys, |key, value| match Entry::decode(key, value) {
                Ok(entry) => (!add(entry)).then_some(Ok(())),
                Err(error) => Some(Err(error)),
            });
            end?.unwrap_or(Ok(()))
        })
    }

    /// Makes an inode and its first name. Only a symbolic link has a `target`.
    pub fn make(
        &mut self,
        folder: u64,
        name: &[u8],
        new: New,
        target: &[u8],
    ) -> Result<Attributes> {
        self.alter(|files| {
            if (new.kind == Kind::Symlink) == target.is_empty() || target.contains(&0) {
                return Err(Errno::INVAL.into());
            }
            if target.len() > LONGEST_TARGET {
                return Err(Errno::NAMETOOLONG.into());
            }
            let mut made = files.inherit(folder, new)?;
            files.store_bytes(&mut made, 0, target)?;
            made.links = if new.kind == Kind::Folder { 2 } else { 1 };
            files.attach(folder, name, &made)?;
            files.save(&made, Urgency::Data).map(|()| made)
        })
    }

    /// Makes a file with no name, as `O_TMPFILE` does. It comes back held.
    pub fn make_unnamed(&mut self, folder: u64, new: New) -> Result<Attributes> {
        let made = self.alter(|files| {
            let made = files.inherit(folder, New { kind: Kind::File, ..new })?;
            files.store.put(Table::Orphans.key(0, made.inode), &[], Urgency::Data)?;
            files.save(&made, Urgency::Data).map(|()| made)
        })?;
        self.hold(made.inode);
        Ok(made)
    }

    pub fn link(&mut self, inode: u64, folder: u64, name: &[u8]) -> Result<Attributes> {
        self.alter(|files| {
            let mut linked = files.load(inode)?;
            if linked.kind == Kind::Folder {
                return Err(Errno::PERM.into());
            }
            if files.store.available() == 0 {
                return Err(Errno::NOSPC.into());
            }
            files.store.remove(Table::Orphans.key(0, inode))?;
            linked.links = linked.links.checked_add(1).ok_or(Errno::MLINK)?;
            linked.changed = Stamp::now();
            files.attach(folder, name, &linked)?;
            files.save(&linked, Urgency::Data).map(|()| linked)
        })
    }

    /// `rmdir` if `is_folder`, and else `unlink`.
    pub fn remove(&mut self, folder: u64, name: &[u8], is_folder: bool) -> Result<()> {
        self.alter(|files| {
            files.folder(folder)?;
            let (entry, removed) = files.named(folder, name)?;
            files.unlink(folder, &entry, removed, is_folder)
        })
    }

    pub fn rename(
        &mut self,
        (from, name): (u64, &[u8]),
        (to, new_name): (u64, &[u8]),
        replace: Replace,
    ) -> Result<()> {
        self.alter(|files| {
            files.folder(from)?;
            files.folder(to)?;
            let (entry, moved) = files.named(from, name)?;
            let mut exchanged = None;
            match (files.entry(to, new_name)?.ok(), replace) {
                (None, Replace::Exchange) => return Err(Errno::NOENT.into()),
                (None, _) => {}
                (Some(_), Replace::Refused) => return Err(Errno::EXIST.into()),
                (Some(other), _) if other.inode == moved.inode => return Ok(()),
                (Some(other), Replace::Allowed) => {
                    let replaced = files.load(other.inode)?;
                    files.unlink(to, &other, replaced, moved.kind == Kind::Folder)?;
                }
                (Some(other), Replace::Exchange) => {
                    files.detach(to, &other)?;
                    exchanged = Some(other.inode);
                }
            }
            files.detach(from, &entry)?;
            files.move_to(to, new_name, moved.inode)?;
            exchanged.map_or(Ok(()), |other| files.move_to(from, name, other))
        })
    }

    fn move_to(&mut self, folder: u64, name: &[u8], inode: u64) -> Result<()> {
        let mut moved = self.load(inode)?;
        if moved.kind == Kind::Folder && moved.parent != folder {
            self.refuse_loop(inode, folder)?;
            moved.parent = folder;
        }
        moved.changed = Stamp::now();
        self.attach(folder, name, &moved)?;
        self.save(&moved, Urgency::Data)
    }

    fn refuse_loop(&mut self, moved: u64, mut folder: u64) -> Result<()> {
        for _ in 0..DEEPEST {
            match folder {
                _ if folder == moved => return Err(Errno::INVAL.into()),
                ROOT => return Ok(()),
                _ => folder = self.load(folder)?.parent,
            }
        }
        Err(Errno::LOOP.into())
    }

    fn unlink(
        &mut self,
        folder: u64,
        entry: &Entry,
        mut lost: Attributes,
        is_folder: bool,
    ) -> Result<()> {
        match (lost.kind == Kind::Folder, is_folder) {
            (true, false) => return Err(Errno::ISDIR.into()),
            (false, true) => return Err(Errno::NOTDIR.into()),
            (false, false) => lost.links = lost.links.saturating_sub(1),
            (true, true) => {
                let entries = Table::Entries.starting_at(lost.inode, 0);
                if self.store.find(entries, |_, _| Some(()))?.is_some() {
                    return Err(Errno::NOTEMPTY.into());
                }
                lost.links = 0;
            }
        }
        lost.changed = Stamp::now();
        self.detach(folder, entry)?;
        self.abandon(&lost)
    }

    fn inherit(&mut self, folder: u64, new: New) -> Result<Attributes> {
        let parent = self.folder(folder)?;
        let mut made = self.new_inode(new, folder)?;
        if parent.permissions & SET_GROUP != 0 {
            made.owner.gid = parent.owner.gid;
            if made.kind == Kind::Folder {
                made.permissions |= SET_GROUP;
            }
        }
        Ok(made)
    }

    fn attach(&mut self, folder: u64, name: &[u8], child: &Attributes) -> Result<()> {
        let mut parent = self.folder(folder)?;
        if parent.links == 0 {
            return Err(Errno::NOENT.into());
        }
        let cookie = self.entry(folder, name)?.err().ok_or(Errno::EXIST)?.ok_or(Errno::NOSPC)?;
        let entry = Entry { name: name.to_vec(), inode: child.inode, kind: child.kind, cookie };
        self.store.put(Table::Entries.key(folder, cookie), &entry.encode(), Urgency::Data)?;
        let links = parent.links.checked_add((child.kind == Kind::Folder).into());
        parent.links = links.ok_or(Errno::MLINK)?;
        parent.touch();
        self.save(&parent, Urgency::Data)
    }

    fn detach(&mut self, folder: u64, entry: &Entry) -> Result<()> {
        let mut parent = self.folder(folder)?;
        self.store.remove(Table::Entries.key(folder, entry.cookie))?;
        parent.links = parent.links.saturating_sub((entry.kind == Kind::Folder).into());
        parent.touch();
        self.save(&parent, Urgency::Data)
    }

    fn folder(&mut self, inode: u64) -> Result<Attributes> {
        let attributes = self.load(inode)?;
        if attributes.kind == Kind::Folder { Ok(attributes) } else { Err(Errno::NOTDIR.into()) }
    }

    fn named(&mut self, folder: u64, name: &[u8]) -> Result<(Entry, Attributes)> {
        let entry = self.entry(folder, name)?.map_err(|_| Errno::NOENT)?;
        match self.load(entry.inode) {
            Err(Error::Refused(_)) => Err(Error::Damaged("a name leads to no inode")),
            loaded => Ok((entry, loaded?)),
        }
    }

    /// The entry of this name, or else a cookie that is free for it.
    fn entry(&mut self, folder: u64, name: &[u8]) -> Result<Result<Entry, Option<u64>>> {
        if name.len() > LONGEST_NAME {
            return Err(Errno::NAMETOOLONG.into());
        }
        if !Entry::is_name(name) {
            return Err(Errno::INVAL.into());
        }
        let Range { start: mut free, end } = bucket(name);
        let keys = Table::Entries.key(folder, free)..Table::Entries.key(folder, end);
        let found = self.store.find(keys, |key, value| match Entry::decode(key, value) {
            Ok(entry) if entry.name != name => {
                free += u64::from(entry.cookie == free);
                None
            }
            found => Some(found),
        });
        Ok(found?.transpose()?.ok_or((free < end).then_some(free)))
    }
}

/// The cookies that a name may have. The first bucket is left to `.` and `..`.
pub(super) fn bucket(name: &[u8]) -> Range<u64> {
    let hash = Digest::of(name).0.first_chunk().map_or(0, |hash| u64::from_le_bytes(*hash));
    let start = (hash % INDEX_END / BUCKET).max(1) * BUCKET;
    start..start + BUCKET
}
