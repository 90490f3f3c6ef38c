//! Block devices on a host that lies.
//!
//! Start at [`Disk`]. It never overwrites what is committed: each block goes to a free slot of the
//! [`Host`]'s file, and a `tree` says where it is and how to check it. A commit is one record in
//! the `log`, and an [`Anchor`] outside the volume remembers the newest. docs/disk.md has the
//! format.

mod anchor;
mod cipher;
mod commit;
mod device;
mod error;
mod host;
mod image;
mod label;
mod log;
mod open;
#[cfg(any(test, feature = "simulation"))]
pub mod simulation;
mod space;
mod store;
mod tree;

pub use anchor::{Anchor, FolderAnchor, Mark};
pub use device::{Disk, Options};
pub use error::{Error, Result};
pub use host::{Host, HostFile, Io, Lane, Ring};
pub use image::Report;
pub use label::{Label, Protection, VolumeId};

/// The size of a block, in bytes.
pub const BLOCK: usize = 4096;
/// 8 TiB.
pub const MAX_BLOCKS: u64 = 1 << 31;

/// The bytes in so many blocks.
const fn bytes(blocks: u32) -> u64 {
    blocks as u64 * BLOCK as u64
}

#[cfg(test)]
mod tests;
