//! The file shield's second half: one program's own view. It is read-only but for its volumes and a
//! few folders in memory, and nothing else of the host is mounted in it.

use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount, mount_bind};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};
use startup::Protection;

use super::layout::{mount_memory, under};
use crate::context;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Mount {
    pub(super) from: OsString,
    pub(super) to: PathBuf,
    pub(super) protection: Protection,
}

/// Of the machine, for a program that may see it. No home folders, and no servers' sockets.
pub(super) const SHOWN: [&str; 7] = ["/bin", "/etc", "/lib", "/lib64", "/opt", "/sbin", "/usr"];
pub(super) const IN_MEMORY: [&str; 4] = ["/run", "/tmp", "/var/tmp", "/dev/shm"];
const DEVICES: [&str; 5] = ["/dev/full", "/dev/null", "/dev/random", "/dev/urandom", "/dev/zero"];
const LINKS: [(&str, &str); 4] = [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")];

/// With `hidden`, the machine's programs show through where `root` has none, but for that folder.
pub(super) fn enter(root: &Path, mounts: &[Mount], hidden: Option<&Path>) -> io::Result<()> {
    super::unshare(UnshareFlags::NEWNS)?;
    mount_bind(root, root)?;
    let top = rustix::fs::open(root, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    // Copies that are made now stay writable when all else becomes read-only.
    let in_memory = IN_MEMORY.iter().map(|path| {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let folder = rustix::fs::openat2(&top, *path, flags, Mode::empty(), ResolveFlags::IN_ROOT)?;
        Ok((copy(folder.as_fd(), "".as_ref())?, Path::new(path), 0))
    });
    let volumes = mounts.iter().map(|mount| {
        let limit = match mount.protection {
            Protection::Authenticated => libc::MOUNT_ATTR_RDONLY,
            // Code from the host's folder would run with the program's secrets, and a link in it
            // could lead to them.
            Protection::Plain => libc::MOUNT_ATTR_NOEXEC | libc::MOUNT_ATTR_NOSYMFOLLOW,
            _ => 0,
        };
        Ok((copy(CWD, mount.from.as_ref())?, &*mount.to, limit))
    });
    let later: Vec<_> = in_memory.chain(volumes).collect::<io::Result<_>>()?;

    if let Some(hidden) = hidden {
        for folder in SHOWN.iter().map(Path::new).filter(|it| it.is_dir() && !it.is_symlink()) {
            show(folder, &under(root, folder))
                .map_err(context(format!("show {}", folder.display())))?;
        }
        let hidden = under(root, &fs::canonicalize(hidden)?);
        if hidden.is_dir()
            && SHOWN.iter().any(|shown| hidden.starts_with(under(root, shown.as_ref())))
        {
            mount_memory(&hidden, "mode=0")?;
        }
    }
    for device in DEVICES.map(Path::new) {
        File::create(under(root, device))?;
        mount_bind(device, under(root, device))?;
    }
    for (name, number) in LINKS {
        // A restart finds them there.
        _ = symlink(format!("/proc/self/fd{number}"), root.join("dev").join(name));
    }
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("proc", root.join("proc"), "proc", flags, None).map_err(context("mount /proc"))?;

    rustix::process::chdir(root)?;
    rustix::process::pivot_root(".", ".")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    rustix::process::chdir("/")?;
    restrict(File::open("/")?.as_fd(), libc::MOUNT_ATTR_RDONLY, libc::AT_RECURSIVE)?;
    for (copy, to, _) in &later {
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        restrict(copy.as_fd(), libc::MOUNT_ATTR_NODEV, libc::AT_RECURSIVE)?;
        let attached = fs::create_dir_all(to)
            .and_then(|()| Ok(rustix::mount::move_mount(copy, "", CWD, *to, flags)?));
        attached.map_err(context(format!("mount {}", to.display())))?;
    }
    // Last, because an inner volume may have needed a folder in an outer one.
    later.iter().try_for_each(|(copy, _, limit)| restrict(copy.as_fd(), *limit, 0))
}

fn copy(at: BorrowedFd<'_>, path: &Path) -> io::Result<OwnedFd> {
    use OpenTreeFlags as Flags;
    let flags = Flags::OPEN_TREE_CLONE
        | Flags::OPEN_TREE_CLOEXEC
        | Flags::AT_EMPTY_PATH
        | Flags::AT_RECURSIVE;
    Ok(rustix::mount::open_tree(at, path, flags)?)
}

/// Lays the measured files in `ours` over the machine's, so that the host cannot replace them.
fn show(theirs: &Path, ours: &Path) -> io::Result<()> {
    // By descriptor, because the options have no room for a comma or a colon in a path.
    let Ok(lower) = File::open(theirs) else { return Ok(()) };
    let upper = File::open(ours)?;
    let options =
        format!("lowerdir=/proc/self/fd/{}:/proc/self/fd/{}", upper.as_raw_fd(), lower.as_raw_fd());
    if mount("overlay", ours, "overlay", MountFlags::NODEV, &*CString::new(options)?).is_ok() {
        return Ok(());
    }
    // Without root, a folder that has mounts in it cannot be a layer. Its entries can.
    for entry in fs::read_dir(theirs)? {
        let entry = entry?;
        let (kind, place) = (entry.file_type()?, ours.join(entry.file_name()));
        let known = fs::symlink_metadata(&place).ok();
        if kind.is_dir() && known.as_ref().is_none_or(fs::Metadata::is_dir) {
            fs::create_dir_all(&place).and_then(|()| show(&entry.path(), &place))?;
        } else if kind.is_symlink() && known.is_none() {
            symlink(fs::read_link(entry.path())?, place)?;
        } else if kind.is_file() && known.is_none_or(|it| it.is_file() && it.len() == 0) {
            File::create(&place)?;
            mount_bind(entry.path(), &place)?;
        }
    }
    Ok(())
}

/// Adds `limit` to a mount, which never honours set-user-id bits either.
#[allow(unsafe_code)]
fn restrict(mount: BorrowedFd<'_>, limit: u64, flags: i32) -> io::Result<()> {
    let attr_set = limit | libc::MOUNT_ATTR_NOSUID;
    let change = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let (flags, size) = (flags | libc::AT_EMPTY_PATH, size_of_val(&change));
    // SAFETY: the path and the structure outlive the call, and the size is the structure's.
    let done = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &raw const change,
            size,
        )
    };
    if done == 0 { Ok(()) } else { Err(context("restrict a mount")(io::Error::last_os_error())) }
}
