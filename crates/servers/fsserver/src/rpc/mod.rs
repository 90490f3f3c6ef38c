//! The file system as calls, for members that have no FUSE.
//!
//! A caller that the manifest names has the whole volume, as root has a disk. What it holds or
//! locks is let go when its link ends.

mod client;
mod locks;
mod server;

use std::fmt;
use std::ops::Range;

use channel::Call;
pub use client::{Files, Remote};
pub use locks::Lock;
pub(crate) use locks::Locks;
use notation::Size;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{Attributes, Change, Entry, New, Replace, Usage};

/// Each is the method of [`FileSystem`](crate::FileSystem) that has its name.
#[derive(Serialize, Deserialize)]
pub enum Operation {
    Attributes(u64),
    Change(u64, Change),
    Lookup {
        folder: u64,
        name: ByteBuf,
    },
    /// Gives a batch, which is empty at the end.
    List {
        folder: u64,
        after: u64,
    },
    Make {
        folder: u64,
        name: ByteBuf,
        new: New,
        target: ByteBuf,
    },
    MakeUnnamed {
        folder: u64,
        new: New,
    },
    Link {
        inode: u64,
        folder: u64,
        name: ByteBuf,
    },
    Remove {
        folder: u64,
        name: ByteBuf,
        is_folder: bool,
    },
    Rename {
        from: (u64, ByteBuf),
        to: (u64, ByteBuf),
        replace: Replace,
    },
    /// Of at most 1 MiB, as is a write.
    Read {
        inode: u64,
        offset: u64,
        length: u64,
    },
    Write {
        inode: u64,
        offset: Option<u64>,
        data: ByteBuf,
    },
    Allocate {
        inode: u64,
        offset: u64,
        length: u64,
        keep_size: bool,
    },
    Punch {
        inode: u64,
        offset: u64,
        length: u64,
    },
    NextData {
        inode: u64,
        offset: u64,
    },
    Hold(u64),
    Release(u64),
    /// As `F_SETLK`, with the link as the owner. `None` unlocks.
    Lock {
        inode: u64,
        bytes: Range<u64>,
        lock: Option<Lock>,
    },
    Sync {
        only_data: bool,
    },
    Usage,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Done,
    Attributes(Attributes),
    Entries(Vec<Entry>),
    Data(ByteBuf),
    Offset(u64),
    Stretch(Option<Range<u64>>),
    Usage(Usage),
}

/// An error's number, and its cause if the number does not say it all.
type Refusal = (i32, Option<String>);

pub(crate) const LARGEST_TRANSFER: u64 = 1 << 20;
const LIMIT: Size = Size(LARGEST_TRANSFER + 4096);

impl Call for Operation {
    const METHOD: &str = "file";
    type Reply = Result<Answer, Refusal>;
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Operation").field(&std::mem::discriminant(self)).finish()
    }
}

impl fmt::Debug for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Answer").field(&std::mem::discriminant(self)).finish()
    }
}
