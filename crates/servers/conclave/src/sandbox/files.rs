//! The files that a member may open.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetError, RulesetStatus, Scope, make_bitflags, path_beneath_rules,
};
use manifest::Sandbox;

/// To count cores and memory, and for AWS-LC's generator.
const MACHINE: &[&str] = &[
    "/dev/sysgenid",
    "/dev/urandom",
    "/proc/meminfo",
    "/proc/self",
    "/sys/devices/system/cpu",
    "/sys/fs/cgroup",
];

/// What getaddrinfo reads and loads. Not all of `/etc`, where keys are kept.
const RESOLVER: &[&str] = &[
    "/etc/gai.conf",
    "/etc/host.conf",
    "/etc/hosts",
    "/etc/ld.so.cache",
    "/etc/nsswitch.conf",
    "/etc/resolv.conf",
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
];

pub(super) fn is_available() -> bool {
    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    strict.handle_access(AccessFs::from_all(ABI::V1)).and_then(Ruleset::create).is_ok()
}

/// Returns whether the kernel has Landlock.
pub(super) fn confine(profile: Sandbox, folders: &[PathBuf]) -> io::Result<bool> {
    for folder in folders {
        notation::file::create_private_folder(folder).map_err(|error| {
            io::Error::other(format!("cannot make the folder {}: {error}", folder.display()))
        })?;
    }
    let mut readable: Vec<PathBuf> = MACHINE.iter().map(PathBuf::from).collect();
    if profile == Sandbox::Networked {
        readable.extend(RESOLVER.iter().map(PathBuf::from).chain(resolver_folder()));
    }
    let status = restrict(&readable, folders)
        .map_err(|error| io::Error::other(format!("Landlock failed: {error}")))?;
    Ok(status != RulesetStatus::NotEnforced)
}

/// A rule follows a file, not its name. Where a daemon keeps replacing `resolv.conf` in a folder
/// of its own, the rule must be on that folder.
fn resolver_folder() -> Option<PathBuf> {
    let folder = fs::canonicalize("/etc/resolv.conf").ok()?.parent()?.to_owned();
    (folder.starts_with("/run") && folder != Path::new("/run")).then_some(folder)
}

/// False once one of them has been replaced, or made, since the sandbox was entered.
pub(crate) fn can_read_resolver_files() -> bool {
    let is_denied = |path: &&str| {
        fs::File::open(path).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
    };
    !["/etc/hosts", "/etc/nsswitch.conf", "/etc/resolv.conf"].iter().any(is_denied)
}

fn restrict(readable: &[PathBuf], writable: &[PathBuf]) -> Result<RulesetStatus, RulesetError> {
    let read = make_bitflags!(AccessFs::{ReadFile | ReadDir});
    let write = make_bitflags!(AccessFs::{
        WriteFile | Truncate | MakeReg | MakeDir | RemoveFile | RemoveDir | Refer
    });
    let restricted = Ruleset::default()
        .handle_access(AccessFs::from_all(ABI::V6))?
        .scope(Scope::from_all(ABI::V6))?
        .create()?
        .add_rules(path_beneath_rules(readable, read))?
        .add_rules(path_beneath_rules(writable, read | write))?
        .restrict_self()?;
    Ok(restricted.ruleset)
}
