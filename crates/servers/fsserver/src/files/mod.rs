//! The file system: inodes here, names in `folders`, data in `content`.
//!
//! Each operation changes the records wholly or not at all, and a commit falls between two of them.
//! Permissions are stored here and enforced by the kernel.

mod check;
mod content;
mod extents;
mod folders;
mod records;

use std::collections::HashMap;
use std::fmt;

pub use check::Findings;
use disk::Disk;
pub use folders::{New, Replace};
use notation::Size;
use records::Table;
pub use records::{Attributes, Entry, Kind, Owner, Stamp};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::store::{Store, Urgency};
use crate::{BLOCK, Error, Result};

pub struct FileSystem {
    store: Store,
    /// How often each inode is held. One that is held outlives its last name.
    holds: HashMap<u64, u64>,
    /// No number is used twice, so a stale one never names another file.
    next_inode: u64,
}

/// New attributes. The time of the last change becomes now unless it is given.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Change {
    pub permissions: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<Stamp>,
    pub modified: Option<Stamp>,
    pub changed: Option<Stamp>,
}

/// In blocks of 4 KiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub blocks: u64,
    pub free: u64,
    pub available: u64,
}

pub const ROOT: u64 = 1;
pub const SMALLEST: Size = Size::mib(1);
/// Inode numbers are set aside in batches, so that few commits write the counter.
const INODE_BATCH: u64 = 4096;
/// Half of what the disk keeps back for a commit when the host is full.
const MOST_BACKLOG: usize = 512;
/// The host keeps the old copy of each block until the next commit.
const MOST_PENDING: u64 = (1 << 30) / BLOCK;

impl FileSystem {
    /// Makes an empty one on a new disk.
    pub fn format(disk: Disk, owner: Owner) -> Result<Self> {
        let mut files =
            Self { store: Store::format(disk)?, holds: HashMap::new(), next_inode: ROOT };
        files.alter(|files| {
            let new = New { kind: Kind::Folder, permissions: 0o755, owner, device: 0 };
            let root = files.new_inode(new, ROOT)?;
            files.save(&Attributes { links: 2, ..root }, Urgency::Data)
        })?;
        files.sync().map(|()| files)
    }

    /// Frees the files that were open and had no name when it last stopped.
    pub fn open(disk: Disk) -> Result<Self> {
        let mut files = Self { store: Store::open(disk)?, holds: HashMap::new(), next_inode: 0 };
        files.next_inode = files.inode_limit()?.max(ROOT + 1);
        // A full host or a damaged orphan must not keep anyone from the other files.
        _ = files.free_orphans();
        Ok(files)
    }

    pub fn attributes(&mut self, inode: u64) -> Result<Attributes> {
        self.inspect(|files| files.load(inode))
    }

    pub fn change(&mut self, inode: u64, change: &Change) -> Result<Attributes> {
        self.alter(|files| {
            let old = files.load(inode)?;
            let mut new = old;
            if let Some(size) = change.size {
                files.truncate(&mut new, size)?;
                new.touch();
            }
            new.permissions = change.permissions.map_or(old.permissions, permission_bits);
            new.owner.uid = change.uid.unwrap_or(old.owner.uid);
            new.owner.gid = change.gid.unwrap_or(old.owner.gid);
            new.accessed = change.accessed.unwrap_or(old.accessed);
            new.modified = change.modified.unwrap_or(new.modified);
            new.changed = change.changed.unwrap_or_else(Stamp::now);
            files.update(&old, &new).map(|()| new)
        })
    }

    /// Keeps an inode, with or without a name, until it is released.
    pub fn hold(&mut self, inode: u64) {
        *self.holds.entry(inode).or_default() += 1;
    }

    pub fn release(&mut self, inode: u64, times: u64) -> Result<()> {
        let Some(holds) = self.holds.get_mut(&inode) else { return Ok(()) };
        *holds = holds.saturating_sub(times);
        if *holds > 0 {
            return Ok(());
        }
        self.holds.remove(&inode);
        if self.attributes(inode)?.links > 0 {
            return Ok(());
        }
        self.alter(|files| files.free(inode))
    }

    /// Makes every change so far durable.
    pub fn sync(&mut self) -> Result<()> {
        self.store.commit(Urgency::Times)
    }

    /// The same, but it may leave out changes to times.
    pub fn sync_data(&mut self) -> Result<()> {
        self.store.commit(Urgency::Data)
    }

    pub fn usage(&self) -> Usage {
        let (blocks, free) = (self.store.disk.blocks(), self.store.space.free());
        Usage { blocks, free, available: self.store.available() }
    }

    /// It holds a whole file system only after [`sync`](Self::sync).
    pub fn disk(&self) -> &Disk {
        &self.store.disk
    }

    /// Dropping it instead is a crash.
    pub fn close(mut self) -> Result<()> {
        if self.store.disk.is_read_only() {
            return Ok(());
        }
        _ = self.free_orphans();
        self.sync()?;
        Ok(self.store.disk.close()?)
    }

    fn inspect<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = work(self);
        self.store.settle(outcome)
    }

    fn alter<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.store.disk.is_read_only() {
            return Err(Errno::ROFS.into());
        }
        if self.store.backlog() > MOST_BACKLOG || self.store.disk.pending() > MOST_PENDING {
            self.sync()?;
        }
        self.inspect(work)
    }

    fn load(&mut self, inode: u64) -> Result<Attributes> {
        let value = self.store.get(Table::Inode.key(inode, 0))?.filter(|_| inode != 0);
        Attributes::decode(inode, value.ok_or(Errno::NOENT)?)
    }

    fn save(&mut self, attributes: &Attributes, urgency: Urgency) -> Result<()> {
        self.store.put(Table::Inode.key(attributes.inode, 0), &attributes.encode(), urgency)
    }

    fn update(&mut self, old: &Attributes, new: &Attributes) -> Result<()> {
        let Attributes { accessed, modified, changed, .. } = *new;
        let only_times = *new == Attributes { accessed, modified, changed, ..*old };
        self.save(new, if only_times { Urgency::Times } else { Urgency::Data })
    }

    /// Not yet saved, and with no link.
    fn new_inode(&mut self, new: New, parent: u64) -> Result<Attributes> {
        let inode = self.next_inode;
        if self.store.available() == 0 || inode >= records::INDEX_END {
            return Err(Errno::NOSPC.into());
        }
        if inode >= self.inode_limit()? {
            let limit = (inode + INODE_BATCH).to_le_bytes();
            self.store.put(Table::Inode.key(0, 0), &limit, Urgency::Data)?;
        }
        self.next_inode += 1;
        let (now, is_folder) = (Stamp::now(), new.kind == Kind::Folder);
        Ok(Attributes {
            inode,
            kind: new.kind,
            permissions: permission_bits(new.permissions),
            owner: new.owner,
            links: 0,
            size: if is_folder { BLOCK } else { 0 },
            blocks: 0,
            device: new.device,
            parent: if is_folder { parent } else { 0 },
            accessed: now,
            modified: now,
            changed: now,
        })
    }

    fn inode_limit(&mut self) -> Result<u64> {
        let Some(value) = self.store.get(Table::Inode.key(0, 0))? else { return Ok(0) };
        let limit = value.try_into().map(u64::from_le_bytes);
        limit.map_err(|_| Error::Damaged("the count of inodes is malformed"))
    }

    /// Saves an inode that has lost a link, or frees it.
    fn abandon(&mut self, attributes: &Attributes) -> Result<()> {
        let inode = attributes.inode;
        if attributes.links == 0 {
            if !self.holds.contains_key(&inode) {
                return self.free(inode);
            }
            self.store.put(Table::Orphans.key(0, inode), &[], Urgency::Data)?;
        }
        self.save(attributes, Urgency::Data)
    }

    fn free(&mut self, inode: u64) -> Result<()> {
        self.unmap(inode, 0..u64::MAX)?;
        self.store.remove(Table::Inode.key(inode, 0))?;
        self.store.remove(Table::Orphans.key(0, inode))
    }

    fn free_orphans(&mut self) -> Result<()> {
        let mut from = 0;
        let number = |key, _: &[u8]| Some(Table::parse(key).2);
        while let Some(inode) = self.store.find(Table::Orphans.starting_at(0, from), number)? {
            self.alter(|files| files.free(inode))?;
            from = inode + 1;
        }
        Ok(())
    }
}

fn permission_bits(mode: u32) -> u16 {
    (mode & 0o7777) as u16
}

impl fmt::Debug for FileSystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileSystem").finish_non_exhaustive()
    }
}
