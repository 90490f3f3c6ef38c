//! The records in the map, and their keys.
//!
//! A key is an inode's number, a [`Table`] and an index, so all about one file is in one place.
//! Numbers in values are little-endian. Inode 0 holds the volume's own records.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::store::Key;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Table {
    /// [`Attributes`]. For inode 0, a number above that of every inode.
    Inode = 0,
    /// A folder's [`Entry`]s, by a hash of the name.
    Entries = 1,
    /// [`Extent`]s, by their ends.
    Extents = 2,
    /// Of inode 0, by number: the inodes that have no name, but are still open.
    Orphans = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    pub inode: u64,
    pub kind: Kind,
    pub permissions: u16,
    pub owner: Owner,
    pub links: u32,
    pub size: u64,
    /// Of 4 KiB.
    pub blocks: u64,
    pub device: u32,
    /// Of a folder.
    pub parent: u64,
    pub accessed: Stamp,
    pub modified: Stamp,
    pub changed: Stamp,
}

/// The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    File = 0,
    Folder = 1,
    Symlink = 2,
    Pipe = 3,
    Socket = 4,
    CharacterDevice = 5,
    BlockDevice = 6,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

/// A time since 1970, as in a `timespec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub seconds: i64,
    pub nanoseconds: u32,
}

/// A name in a folder.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    #[serde(with = "serde_bytes")]
    pub name: Vec<u8>,
    pub inode: u64,
    pub kind: Kind,
    /// Where a listing goes on after this entry, whatever is added or removed meanwhile.
    pub cookie: u64,
}

/// Blocks of a file that follow each other on the disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Extent {
    pub(super) blocks: Range<u64>,
    pub(super) place: u64,
}

/// The rest of a value.
struct Fields<'a>(&'a [u8]);

pub(super) const INDEX_END: u64 = 1 << 62;
pub(super) const LONGEST_NAME: usize = 255;
pub(super) const LONGEST_FILE: u64 = i64::MAX as u64;
const MALFORMED: Error = Error::Damaged("a record is malformed");

impl Table {
    pub(super) fn key(self, inode: u64, index: u64) -> Key {
        (Key::from(inode) << 64 | (self as Key) << 62).saturating_add(index.min(INDEX_END).into())
    }

    pub(super) fn starting_at(self, inode: u64, index: u64) -> Range<Key> {
        self.key(inode, index)..self.key(inode, INDEX_END)
    }

    #[allow(clippy::cast_possible_truncation, reason = "it takes the key apart")]
    pub(super) fn parse(key: Key) -> (u64, Self, u64) {
        let tables = [Self::Inode, Self::Entries, Self::Extents, Self::Orphans];
        ((key >> 64) as u64, tables[(key >> 62) as usize & 3], key as u64 % INDEX_END)
    }
}

impl Attributes {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut value = Vec::with_capacity(80);
        value.push(self.kind as u8);
        value.extend_from_slice(&self.permissions.to_le_bytes());
        for number in [self.owner.uid, self.owner.gid, self.links, self.device] {
            value.extend_from_slice(&number.to_le_bytes());
        }
        for number in [self.size, self.blocks, self.parent] {
            value.extend_from_slice(&number.to_le_bytes());
        }
        for stamp in [self.accessed, self.modified, self.changed] {
            value.extend_from_slice(&stamp.seconds.to_le_bytes());
            value.extend_from_slice(&stamp.nanoseconds.to_le_bytes());
        }
        value
    }

    pub(super) fn decode(inode: u64, value: &[u8]) -> Result<Self> {
        let mut fields = Fields(value);
        let attributes = Self {
            inode,
            kind: fields.kind()?,
            permissions: u16::from_le_bytes(fields.take()?) & 0o7777,
            owner: Owner { uid: fields.short()?, gid: fields.short()? },
            links: fields.short()?,
            device: fields.short()?,
            size: fields.long()?,
            blocks: fields.long()?,
            parent: fields.long()?,
            accessed: fields.stamp()?,
            modified: fields.stamp()?,
            changed: fields.stamp()?,
        };
        let is_sound = attributes.size <= LONGEST_FILE && attributes.blocks <= disk::MAX_BLOCKS;
        if is_sound { Ok(attributes) } else { Err(MALFORMED) }
    }

    /// Its content changed.
    pub(super) fn touch(&mut self) {
        self.modified = Stamp::now();
        self.changed = self.modified;
    }
}

impl Kind {
    /// From the `S_IFMT` bits.
    pub(crate) fn of_mode(mode: u32) -> Option<Self> {
        Some(match mode & libc::S_IFMT {
            libc::S_IFREG => Self::File,
            libc::S_IFDIR => Self::Folder,
            libc::S_IFLNK => Self::Symlink,
            libc::S_IFIFO => Self::Pipe,
            libc::S_IFSOCK => Self::Socket,
            libc::S_IFCHR => Self::CharacterDevice,
            libc::S_IFBLK => Self::BlockDevice,
            _ => return None,
        })
    }
}

impl Owner {
    pub fn of_this_process() -> Self {
        Self { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw() }
    }
}

impl Stamp {
    /// By the clock that the kernel stamps writes with. A finer one would run ahead of it.
    pub fn now() -> Self {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
        Self { seconds: now.tv_sec, nanoseconds: now.tv_nsec.try_into().unwrap_or_default() }
    }
}

impl From<SystemTime> for Stamp {
    fn from(time: SystemTime) -> Self {
        let nanoseconds = match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(after) => after.as_nanos().cast_signed(),
            Err(before) => -before.duration().as_nanos().cast_signed(),
        };
        Self {
            seconds: nanoseconds.div_euclid(1_000_000_000).try_into().unwrap_or_default(),
            nanoseconds: nanoseconds.rem_euclid(1_000_000_000).try_into().unwrap_or_default(),
        }
    }
}

impl From<Stamp> for SystemTime {
    fn from(Stamp { seconds, nanoseconds }: Stamp) -> Self {
        let (epoch, whole) = (Self::UNIX_EPOCH, Duration::from_secs(seconds.unsigned_abs()));
        let time = if seconds < 0 { epoch.checked_sub(whole) } else { epoch.checked_add(whole) };
        let fraction = Duration::from_nanos(nanoseconds.min(999_999_999).into());
        time.and_then(|time| time.checked_add(fraction)).unwrap_or(epoch)
    }
}

impl Entry {
    pub(super) fn encode(&self) -> Vec<u8> {
        [&[self.kind as u8][..], &self.inode.to_le_bytes(), &self.name].concat()
    }

    pub(super) fn decode(key: Key, value: &[u8]) -> Result<Self> {
        let mut fields = Fields(value);
        let (kind, inode, name) = (fields.kind()?, fields.long()?, fields.0.to_vec());
        if inode == 0 || !Self::is_name(&name) {
            return Err(MALFORMED);
        }
        Ok(Self { name, inode, kind, cookie: Table::parse(key).2 })
    }

    pub(crate) fn is_name(name: &[u8]) -> bool {
        !matches!(name, b"" | b"." | b"..")
            && name.len() <= LONGEST_NAME
            && !name.contains(&b'/')
            && !name.contains(&0)
    }
}

impl std::fmt::Debug for Entry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Entry").field("inode", &self.inode).finish_non_exhaustive()
    }
}

impl Extent {
    pub(super) fn len(&self) -> u64 {
        self.blocks.end - self.blocks.start
    }

    pub(super) fn run(&self) -> Range<u64> {
        self.place..self.place + self.len()
    }

    /// The part that holds these blocks, which must overlap it.
    pub(super) fn within(&self, blocks: &Range<u64>) -> Self {
        let blocks = blocks.start.max(self.blocks.start)..blocks.end.min(self.blocks.end);
        Self { place: self.place + (blocks.start - self.blocks.start), blocks }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        [self.place.to_le_bytes(), self.len().to_le_bytes()].concat()
    }

    pub(super) fn decode(key: Key, value: &[u8]) -> Result<Self> {
        let (mut fields, end) = (Fields(value), Table::parse(key).2);
        let (place, length) = (fields.long()?, fields.long()?);
        let is_sound = (1..=end).contains(&length)
            && end <= LONGEST_FILE.div_ceil(crate::BLOCK)
            && place <= disk::MAX_BLOCKS;
        if is_sound { Ok(Self { blocks: end - length..end, place }) } else { Err(MALFORMED) }
    }
}

impl Fields<'_> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let Some((field, rest)) = self.0.split_first_chunk() else { return Err(MALFORMED) };
        self.0 = rest;
        Ok(*field)
    }

    fn short(&mut self) -> Result<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn long(&mut self) -> Result<u64> {
        self.take().map(u64::from_le_bytes)
    }

    fn stamp(&mut self) -> Result<Stamp> {
        Ok(Stamp { seconds: self.long()?.cast_signed(), nanoseconds: self.short()? })
    }

    fn kind(&mut self) -> Result<Kind> {
        use Kind::*;
        let [number] = self.take()?;
        let kinds = [File, Folder, Symlink, Pipe, Socket, CharacterDevice, BlockDevice];
        kinds.get(usize::from(number)).copied().ok_or(MALFORMED)
    }
}
