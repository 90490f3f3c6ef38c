//! The fsserver: a POSIX file system on a [`disk::Disk`], which hides it and makes commits atomic.
//!
//! Start at [`FileSystem`]. A [`Volume`] shares one between threads, and serves it through FUSE or
//! by [`Operation`]s on a link. [`copy_in`] and [`copy_out`] move whole folders.

mod copy;
mod error;
mod files;
mod fuse;
mod rpc;
mod store;
#[cfg(test)]
mod tests;
mod volume;

pub use copy::{CopyError, copy_in, copy_out, read_to, remove_all, write_from};
pub use error::{Error, Result};
pub use files::{
    Attributes, Change, Entry, FileSystem, Findings, Kind, New, Owner, ROOT, Replace, SMALLEST,
    Stamp, Usage,
};
pub use fuse::{Mount, MountOptions, Mounted};
pub use rpc::{Answer, Files, Lock, Operation, Remote};
pub use volume::Volume;

const BLOCK: u64 = disk::BLOCK as u64;

/// For a length that is known to fit in memory.
fn narrow(length: u64) -> usize {
    usize::try_from(length).unwrap_or(usize::MAX)
}
