//! The images in which a conclave is shipped.
//!
//! Each holds a [`Cargo`]: this executable, the measured files, and the host's half of
//! `conclave.toml`. [`oci`] puts it in a container image, and reads others' images as roots.

mod cargo;
pub mod oci;

use std::fs::File;
use std::io;

pub use cargo::{Cargo, Seal};

/// A file in memory, so that nothing is left on a disk.
pub fn scratch() -> io::Result<File> {
    Ok(rustix::fs::memfd_create("scratch", rustix::fs::MemfdFlags::CLOEXEC)?.into())
}
