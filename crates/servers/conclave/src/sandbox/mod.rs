//! What a member that was broken into still cannot do. Landlock confines its files, and seccomp
//! its system calls.

mod files;
mod syscalls;

use std::io;
use std::path::PathBuf;

pub(crate) use files::can_read_resolver_files;
use manifest::{Role, Sandbox};
use notation::log;
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};
pub use syscalls::forbid_new_rings;

/// Whether the kernel has Landlock, and whether it has seccomp.
pub fn sandbox_support() -> (bool, bool) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    (files::is_available(), status.contains("\nSeccomp:"))
}

/// Confines this thread and those that it starts. What the kernel lacks is said, and skipped.
pub(crate) fn enter(role: Role, profile: Sandbox, folders: &[PathBuf]) -> io::Result<()> {
    if profile == Sandbox::Supervisor {
        return Ok(());
    }
    if !files::confine(profile, folders)? {
        log(format_args!("Landlock is not available, so the {role}'s files are not confined"));
    }
    // Under sudo the state folder may be another user's. Landlock bounds what this one reaches.
    let kept = capabilities(None)?.effective & CapabilitySet::DAC_OVERRIDE;
    let inheritable = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })?;
    if !syscalls::confine(role, profile)? {
        log(format_args!(
            "seccomp is not available, so the {role}'s system calls are not confined"
        ));
    }
    Ok(())
}
