//! Puts files in place: a tree into memory, and a folder of the host's under a mount point.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::CWD;
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags, mount};
use startup::{Kind, Tree};

use super::root::IN_MEMORY;
use crate::context;

/// The folder of a plain volume, without anything that is mounted in it.
pub(super) struct HostsFolder {
    mount: OwnedFd,
    is_new: bool,
}

/// procfs, sysfs and configfs, which show the conclave's own processes and its platform.
const KERNELS_OWN: [libc::c_long; 3] = [0x9fa0, 0x6265_6572, 0x6265_6570];

impl HostsFolder {
    pub(super) fn take(path: &Path) -> io::Result<Self> {
        let is_new = !path.exists();
        fs::create_dir_all(path)?;
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let mount = rustix::mount::open_tree(CWD, path, flags)?;
        if KERNELS_OWN.contains(&rustix::fs::fstatfs(&mount)?.f_type) {
            return Err(io::Error::other("it is one of the kernel's own"));
        }
        Ok(Self { mount, is_new })
    }

    /// A new one goes to this user and group.
    pub(super) fn attach(self, place: &Path, (uid, gid): (u32, u32)) -> io::Result<()> {
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
        rustix::mount::move_mount(&self.mount, "", CWD, place, flags)?;
        if self.is_new { lchown(place, Some(uid), Some(gid)) } else { Ok(()) }
    }
}

/// With an `owner` the files may be written. With none, each gets its own, where this user may give
/// files away, and equal ones that stay read-only share their memory.
pub(super) fn unpack(tree: &Tree, folder: &Path, owner: Option<(u32, u32)>) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let writable: Vec<_> = IN_MEMORY.iter().flat_map(|path| tree.resolve(path.as_ref())).collect();
    let mut firsts = BTreeMap::new();
    for (inside, node) in tree.nodes() {
        let path = under(folder, inside);
        match &node.kind {
            Kind::Folder => fs::create_dir(&path)?,
            Kind::Link(target) => symlink(OsStr::from_bytes(target), &path)?,
            Kind::File(content) => {
                if owner.is_none() && !writable.iter().any(|it| inside.starts_with(it)) {
                    let likeness = (content.digest, node.mode, node.uid, node.gid);
                    let first = firsts.entry(likeness).or_insert_with(|| path.clone());
                    if *first != path {
                        fs::hard_link(first, &path)?;
                        continue;
                    }
                }
                let mut from = io::BufReader::with_capacity(1 << 18, content.open()?);
                io::copy(&mut from, &mut File::create_new(&path)?)?;
            }
        }
        let (uid, gid) = owner.unwrap_or((node.uid, node.gid));
        _ = lchown(&path, Some(uid), Some(gid));
        if !matches!(node.kind, Kind::Link(_)) {
            fs::set_permissions(&path, Permissions::from_mode(node.mode))?;
        }
    }
    Ok(())
}

/// Never swapped out to the host's disk, where the kernel can promise that.
pub(super) fn mount_memory(folder: &Path, options: &str) -> io::Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    let with = |more| {
        io::Result::Ok(mount(
            "tmpfs",
            folder,
            "tmpfs",
            flags,
            &*CString::new(format!("{options}{more}"))?,
        )?)
    };
    with(",noswap").or_else(|_| with("")).map_err(context("mount a file system in memory"))
}

pub(super) fn under(folder: &Path, path: &Path) -> PathBuf {
    folder.join(path.strip_prefix("/").unwrap_or(path))
}
