//! What a handle and the memserver have in common. Programs need none of it.
//!
//! A connection is one handle. The server speaks first, with [`Reply::Done`] or a refusal, and the
//! first request is an [`Open`].

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use channel::SharedMemory;
use notation::{Format, Size};
use rustix::fs::{MemfdFlags, memfd_create};
use secret::Key;
use serde::{Deserialize, Serialize};

use crate::keepers::ledger_words;
pub use crate::tickets::{Ticket, Tickets};
use crate::{Form, PAGE, Refusal};

pub const FORMAT: Format = Format::new("memserver's message", 1);
pub const MESSAGE_LIMIT: Size = Size::kib(512);
/// In one message: pages with their bytes, and pages without.
pub const MOST_PAGES: usize = 64;
pub const MOST_CHANGES: usize = 4096;

pub const LARGEST: Size = Size::gib(1);
pub const LONGEST_NAME: usize = 255;
pub const MOST_HANDLES: usize = 4096;

#[allow(missing_debug_implementations, reason = "it holds a segment's bytes")]
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// A pidfd of the caller may be enclosed.
    Open(Open),
    /// Is answered as `Changes` is.
    Lock {
        turn: Turn,
        since: u64,
    },
    /// Asks for the pages that were changed after this version.
    Changes {
        since: u64,
    },
    Read {
        first: usize,
        count: usize,
    },
    /// Nobody sees any of a holder's writes before the one that unlocks.
    Write {
        changes: Vec<Change>,
        unlock: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Open {
    pub name: String,
    pub size: usize,
    pub form: Form,
    /// For a forked child, which must not make a new segment in place of its parent's.
    pub again: Option<u64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Turn {
    /// The host's memory says that this ticket is being served.
    Claimed(u32),
    /// The server queues for the caller, for at most this long.
    Awaited(Option<Duration>),
}

#[allow(missing_debug_implementations, reason = "it holds a segment's bytes")]
#[derive(Serialize, Deserialize)]
pub enum Reply {
    Done,
    Refused(Refusal),
    /// Enclosed are the lock, unless the server keeps it, and what [`host_memory`] made.
    Opened(Opened),
    /// In `vericrypt-basic` they come without their bytes.
    Changes {
        changes: Vec<Change>,
        version: u64,
        more: bool,
    },
    Pages(#[serde(with = "serde_bytes")] Vec<u8>),
    Unlocked {
        version: u64,
    },
    TimedOut,
    OutOfTurn,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Opened {
    pub id: u64,
    #[serde(with = "secret::exposed")]
    pub key: Key,
    /// Marks this handle's tickets. No other open handle has it, and it is never 0.
    pub place: u32,
    /// Starts this handle's nonces. No other handle has ever had it with this key.
    pub writer: u64,
}

/// A page's number, and its bytes or its [`SEAL`].
#[allow(missing_debug_implementations, reason = "it holds a segment's bytes")]
#[derive(Serialize, Deserialize)]
pub struct Change(pub usize, #[serde(with = "serde_bytes")] pub Vec<u8>);

/// The length of what names one version of a page in the host's memory: a slot, a nonce and a tag.
pub const SEAL: usize = 29;
/// A writer's number has 48 bits in a nonce, and its count of pages the other 48.
pub const MOST_WRITERS: u64 = 1 << 48;

/// The memory in which the host keeps a new segment: its pages, and for `crypt` its ledger.
pub fn host_memory(form: Form, size: usize) -> io::Result<Vec<OwnedFd>> {
    let mut files = Vec::new();
    if form != Form::VericryptBasic {
        files.push(memfd_create("phoenix-pages", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    }
    if form == Form::Crypt {
        files.push(SharedMemory::create("phoenix-ledger", ledger_words(size.div_ceil(PAGE)))?);
    }
    Ok(files)
}
