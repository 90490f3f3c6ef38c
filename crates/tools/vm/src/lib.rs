//! A VM image, and what each platform will measure when it boots.
//!
//! An [`Image`] is a kernel, an initrd and a command line, for direct boot under OVMF. A
//! [`Prediction`] follows from those and the [`Firmware`], and gives the identities for a policy.
//! Process 1 of the image is in the `boot` crate.

mod firmware;
mod initrd;
mod kernel;
mod modules;
mod prediction;
mod registers;
mod snp;
mod tdx;

#[cfg(test)]
mod tests;

use std::io;

use boot::Role;
pub use firmware::Firmware;
pub use kernel::Kernel;
pub use modules::add_modules;
pub use prediction::Prediction;
pub use snp::{CpuModel, Launch, Shape};
use startup::Tree;

#[derive(Debug)]
pub struct Image {
    pub kernel: Kernel,
    pub initrd: Vec<u8>,
}

/// A sentence on why an input cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Unfit(String);

impl Image {
    /// The host can raise the interrupt of 32-bit system calls, and can choose the boot loader's seed.
    /// It can offer an ACPI store for errors, to which a panic would write the log, registers and all.
    /// A busy host fails the kernel's test of its timer.
    pub const COMMAND_LINE: &str = "console=ttyS0 quiet panic=-1 oops=panic nohibernate no_timer_check \
        ia32_emulation=0 random.trust_cpu=1 random.trust_bootloader=0 pstore.backend=none";
    /// A script that starts it on each platform.
    pub const QEMU: &str = include_str!("qemu.sh");

    /// `files` has the executable at `program`.
    pub fn new(kernel: Kernel, files: &Tree, program: &str, role: Role) -> io::Result<Self> {
        let initrd = initrd::pack(files, program, role)?;
        Ok(Self { kernel: kernel.for_initrd(initrd.len()).map_err(io::Error::other)?, initrd })
    }
}

fn unfit<T>(cause: impl Into<String>) -> Result<T, Unfit> {
    Err(Unfit(cause.into()))
}

/// A little-endian number of `N` bytes.
fn number<const N: usize>(bytes: &[u8], at: usize) -> Option<usize> {
    let field = bytes.get(at..)?.first_chunk::<N>()?;
    field
        .iter()
        .rev()
        .try_fold(0_usize, |sum, &byte| Some(sum.checked_mul(256)? | usize::from(byte)))
}
