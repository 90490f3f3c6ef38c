//! Keeps a vendor's module away from the keyserver's files and memory.
//!
//! Nobody knows which files, devices and sockets a module needs, so it is left all the others.

use std::io;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, RulesetStatus,
    Scope, path_beneath_rules,
};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

/// Closes the `hidden` folders to this thread and to those that it starts, and with them the memory
/// of every other process. Returns whether the kernel has Landlock.
pub fn confine(hidden: &[PathBuf]) -> io::Result<bool> {
    let hidden: Vec<_> = hidden.iter().filter_map(|folder| folder.canonicalize().ok()).collect();
    let mut open = Vec::new();
    all_but(Path::new("/"), &hidden, &mut open);
    let status = restrict(&open).map_err(io::Error::other)?;
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    Ok(status != RulesetStatus::NotEnforced)
}

/// Landlock can only allow, so this lists everything beside the way to each hidden folder.
fn all_but(path: &Path, hidden: &[PathBuf], open: &mut Vec<PathBuf>) {
    if !hidden.iter().any(|folder| folder.starts_with(path)) {
        open.push(path.to_owned());
    } else if !hidden.iter().any(|folder| folder == path) {
        // A link is judged by where it leads, and a rule on one could open a hidden folder.
        let entries = path.read_dir().into_iter().flatten().flatten();
        for entry in entries.filter(|it| it.file_type().is_ok_and(|kind| !kind.is_symlink())) {
            all_but(&entry.path(), hidden, open);
        }
    }
}

fn restrict(open: &[PathBuf]) -> Result<RulesetStatus, RulesetError> {
    let all = AccessFs::from_all(ABI::V6);
    let rules = Ruleset::default().handle_access(all)?.scope(Scope::Signal)?.create()?;
    Ok(rules.add_rules(path_beneath_rules(open, all))?.restrict_self()?.ruleset)
}
