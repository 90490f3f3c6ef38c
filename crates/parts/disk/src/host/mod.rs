//! The host's side of a volume: one file, of which nothing is believed.

mod file;
mod ring;

use std::fmt;
use std::io::{self, ErrorKind};
use std::str::FromStr;

pub use file::HostFile;
pub use ring::{Lane, Ring};

/// Each run is an offset and its bytes. The runs of one call may happen in any order.
pub trait Host: fmt::Debug + Send + Sync {
    /// Fails with [`ErrorKind::UnexpectedEof`] if the file is too short.
    fn read(&self, runs: &mut [(u64, &mut [u8])]) -> io::Result<()>;

    fn write(&self, runs: &[(u64, &[u8])]) -> io::Result<()>;

    /// Makes all earlier writes durable.
    fn sync(&self) -> io::Result<()>;

    /// Finds room for a range that holds nothing of value, so that writes to it will not fail.
    fn allocate(&self, offset: u64, length: u64) -> io::Result<()>;

    /// Cuts the file off, if it is longer.
    fn shorten(&self, length: u64) -> io::Result<()>;
}

/// How reads, writes and syncs reach the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Io {
    /// A system call for each.
    #[default]
    Sync,
    /// Queues that are shared with the kernel, and a system call for each batch.
    Uring,
    /// The same queues, which a thread of the kernel polls. While it is busy there is no call.
    UringPoll,
}

/// Checks how many bytes the host says that it moved.
fn moved(claimed: usize, asked: usize) -> io::Result<usize> {
    match claimed {
        0 if asked > 0 => Err(ErrorKind::UnexpectedEof.into()),
        _ if claimed > asked => Err(io::Error::other("it claims more bytes than it was given")),
        _ => Ok(claimed),
    }
}

impl FromStr for Io {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut all = [Self::Sync, Self::Uring, Self::UringPoll].into_iter();
        let found = all.find(|io| io.to_string() == text);
        found.ok_or_else(|| format!("{text:?} is not a kind of I/O; use sync, uring or uring-poll"))
    }
}

impl fmt::Display for Io {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sync => "sync",
            Self::Uring => "uring",
            Self::UringPoll => "uring-poll",
        })
    }
}

notation::serde_as_text!(Io);
