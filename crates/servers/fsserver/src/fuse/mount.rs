//! Attaching a FUSE device to a folder. A sandboxed member cannot, so its parent does.

use std::fs::{self, File};
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::mount::{MntFlags, MsFlags};
use rustix::fs::{AtFlags, CWD, StatxFlags};
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

use crate::Owner;

/// A folder with a volume on it. Dropping this unmounts it.
#[derive(Debug)]
pub struct Mount {
    folder: PathBuf,
    by_helper: bool,
    /// The device's number tells this mount from a later one on the same folder.
    device: (u32, u32),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct MountOptions {
    pub read_only: bool,
    /// Lets in users other than the one who mounts, as the permissions allow.
    pub allow_other: bool,
}

/// Mounts for users other than root.
const HELPER: &str = "fusermount3";
/// As much as one request can carry.
const READ_AHEAD_KIB: &str = "1024";

impl Mount {
    /// Whatever touches the folder waits until the descriptor is served, or closed.
    pub fn new(folder: &Path, options: MountOptions) -> io::Result<(Self, OwnedFd)> {
        Self::by(!rustix::process::geteuid().is_root(), folder, options)
    }

    pub(crate) fn by(
        by_helper: bool,
        folder: &Path,
        options: MountOptions,
    ) -> io::Result<(Self, OwnedFd)> {
        // A killed server leaves its mount behind.
        if rustix::fs::statfs(folder).is_err_and(|error| error == Errno::NOTCONN) {
            detach(by_helper, folder)?;
        }
        let folder = fs::canonicalize(folder)?;
        if fs::read_dir(&folder)?.next().is_some() {
            return Err(io::Error::other("it is not empty, and its files would be hidden"));
        }
        let words = if options.allow_other {
            "default_permissions,allow_other"
        } else {
            "default_permissions"
        };
        let descriptor = if by_helper {
            ask_helper(&folder, words, options.read_only)?
        } else {
            attach(&folder, words, options.read_only)?
        };
        Ok((Self { device: device_of(&folder)?, folder, by_helper }, descriptor))
    }

    /// Lets the kernel read further ahead, which only root may ask, and only once it is served.
    pub fn tune(&self) {
        let (major, minor) = self.device;
        _ = fs::write(format!("/sys/class/bdi/{major}:{minor}/read_ahead_kb"), READ_AHEAD_KIB);
    }

    /// Makes the kernel hand over the writes that it holds back, also those to open files.
    pub fn flush(&self) -> io::Result<()> {
        if self.is_attached() { Ok(rustix::fs::syncfs(File::open(&self.folder)?)?) } else { Ok(()) }
    }

    fn is_attached(&self) -> bool {
        device_of(&self.folder).is_ok_and(|device| device == self.device)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        if self.is_attached() {
            _ = detach(self.by_helper, &self.folder);
        }
    }
}

/// Asks the server nothing, so it works before it has started and after it has ended.
fn device_of(folder: &Path) -> io::Result<(u32, u32)> {
    let status = rustix::fs::statx(CWD, folder, AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
    Ok((status.stx_dev_major, status.stx_dev_minor))
}

fn attach(folder: &Path, words: &str, read_only: bool) -> io::Result<OwnedFd> {
    let device = File::options().read(true).write(true).open("/dev/fuse");
    let device = device.map_err(|error| io::Error::other(format!("/dev/fuse: {error}")))?;
    let (Owner { uid, gid }, number) = (Owner::of_this_process(), device.as_raw_fd());
    let data = format!("fd={number},rootmode=40000,user_id={uid},group_id={gid},{words}");
    let mut flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOATIME;
    flags.set(MsFlags::MS_RDONLY, read_only);
    nix::mount::mount(Some("phoenix"), folder, Some("fuse.phoenix"), flags, Some(data.as_str()))?;
    Ok(device.into())
}

/// The helper sends the descriptor over the socket that its environment names.
fn ask_helper(folder: &Path, words: &str, read_only: bool) -> io::Result<OwnedFd> {
    let (ours, theirs) = UnixStream::pair()?;
    let access = if read_only { "ro" } else { "rw" };
    let options = format!("{access},nosuid,nodev,noatime,fsname=phoenix,subtype=phoenix,{words}");
    run_helper(&["-o", &options], folder, OwnedFd::from(theirs).into())?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    rustix::net::recvmsg(&ours, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    descriptor.ok_or_else(|| io::Error::other(format!("{HELPER} sent no descriptor")))
}

/// Files that are still open do not keep it mounted.
fn detach(by_helper: bool, folder: &Path) -> io::Result<()> {
    if by_helper {
        return run_helper(&["-u", "-z"], folder, Stdio::null());
    }
    Ok(nix::mount::umount2(folder, MntFlags::MNT_DETACH)?)
}

fn run_helper(flags: &[&str], folder: &Path, socket: Stdio) -> io::Result<()> {
    let mut helper = Command::new(HELPER);
    helper.args(flags).arg("--").arg(folder).env("_FUSE_COMMFD", "0").stdin(socket);
    let output = helper.output().map_err(|error| {
        io::Error::other(format!("cannot run {HELPER}, which is in the package fuse3: {error}"))
    })?;
    if output.status.success() {
        return Ok(());
    }
    Err(io::Error::other(notation::printable(String::from_utf8_lossy(&output.stderr).trim())))
}
