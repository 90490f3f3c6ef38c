//! What is special about Unix sockets: they have paths, carry descriptors, and say who is at the
//! other end.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, recvmsg, sendmsg,
};

/// In one message. Linux takes at most 253.
pub const MOST_DESCRIPTORS: usize = 200;

const SPACE: usize = rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS));

/// Listens at a path of any length, in place of a socket on which nobody answers.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket())
        && connect(path, Duration::from_secs(1))
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    {
        std::fs::remove_file(path)?;
    }
    by_short_name(path, |path| UnixListener::bind(path))
}

/// Connects to a path of any length. `patience` bounds the wait for a full queue.
pub fn connect(path: &Path, patience: Duration) -> io::Result<UnixStream> {
    by_short_name(path, |path| connect_to(&SocketAddrUnix::new(path)?, patience))
}

/// [`connect`], for an abstract name too.
pub fn connect_to(name: &SocketAddrUnix, patience: Duration) -> io::Result<UnixStream> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
    let stream =
        UnixStream::from(rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?);
    stream.set_write_timeout(Some(patience))?;
    rustix::io::retry_on_intr(|| rustix::net::connect(&stream, name))?;
    Ok(stream)
}

/// An address holds 107 bytes. A descriptor of its folder gives a longer path a short name.
fn by_short_name<T>(path: &Path, then: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let (Some(folder), Some(name), 108..) =
        (path.parent(), path.file_name(), path.as_os_str().len())
    else {
        return then(path);
    };
    let folder = rustix::fs::open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    then(&PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name))
}

/// One write, which raises no SIGPIPE. The descriptors travel with its first byte.
pub fn send_with(
    socket: impl AsFd,
    bytes: &[u8],
    enclosed: &[BorrowedFd<'_>],
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !enclosed.is_empty() && !control.push(SendAncillaryMessage::ScmRights(enclosed)) {
        return Err(io::Error::other("too many descriptors for one message"));
    }
    Ok(sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?)
}

/// One read, which adds to `enclosed`. At the limit on open files the kernel drops descriptors, so
/// count them.
pub fn receive_with(
    socket: impl AsFd,
    bytes: &mut [u8],
    enclosed: &mut Vec<OwnedFd>,
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let into = &mut [IoSliceMut::new(bytes)];
    let length = recvmsg(socket, into, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(batch) = message {
            enclosed.extend(batch);
        }
    }
    Ok(length)
}

/// Who the peer was when it connected, by the kernel's word.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credentials {
    /// None if the peer is outside this PID namespace.
    pub pid: Option<u32>,
    pub uid: u32,
    pub gid: u32,
    /// The supplementary ones.
    pub groups: Vec<u32>,
}

impl Credentials {
    pub fn of(socket: impl AsFd) -> io::Result<Self> {
        // Not through rustix, whose type cannot hold the pid 0 of another namespace.
        let [pid, uid, gid] = numbers(socket.as_fd(), libc::SO_PEERCRED)?[..] else {
            return Err(io::Error::other("the kernel gave no credentials"));
        };
        let groups = match numbers(socket.as_fd(), libc::SO_PEERGROUPS) {
            Err(error) if error.raw_os_error() == Some(libc::ENOPROTOOPT) => Vec::new(),
            groups => groups?,
        };
        Ok(Self { pid: Some(pid).filter(|&pid| pid != 0), uid, gid, groups })
    }
}

/// An option whose value is a list of 32-bit numbers.
#[allow(unsafe_code)]
fn numbers(socket: BorrowedFd<'_>, option: libc::c_int) -> io::Result<Vec<u32>> {
    let ask = |mut length: libc::socklen_t| {
        let mut list = vec![0u32; length as usize / 4];
        let (socket, into) = (socket.as_raw_fd(), list.as_mut_ptr().cast());
        // SAFETY: `list` has `length` bytes, and any bytes are valid numbers.
        let status =
            unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, option, into, &mut length) };
        list.truncate(length as usize / 4);
        if status == 0 { Ok(list) } else { Err(io::Error::last_os_error()) }
    };
    match ask(256) {
        // Linux allows 65,536 groups.
        Err(error) if error.raw_os_error() == Some(libc::ERANGE) => ask(4 << 16),
        list => list,
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use rustix::process::{getegid, geteuid, getgroups};

    use super::*;

    #[test]
    fn a_descriptor_arrives_and_works() {
        let (one, other) = UnixStream::pair().unwrap();
        let (mut near, far) = UnixStream::pair().unwrap();
        assert_eq!(send_with(&one, b"x", &[far.as_fd()]).unwrap(), 1);
        let mut enclosed = Vec::new();
        assert_eq!(receive_with(&other, &mut [0; 8], &mut enclosed).unwrap(), 1);
        UnixStream::from(enclosed.remove(0)).write_all(b"y").unwrap();
        let mut byte = [0];
        near.read_exact(&mut byte).unwrap();
        assert_eq!(&byte, b"y");
        assert!(send_with(&one, b"x", &[far.as_fd(); 2 * MOST_DESCRIPTORS]).is_err());
    }

    #[test]
    fn a_long_path_works_and_only_a_dead_socket_is_replaced() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("long".repeat(40)).join("it.sock");
        std::fs::create_dir(path.parent().unwrap()).unwrap();
        drop(listen(&path).unwrap());
        let _listener = listen(&path).unwrap();
        connect(&path, Duration::from_secs(60)).unwrap();
        assert_eq!(listen(&path).unwrap_err().kind(), io::ErrorKind::AddrInUse);
        std::fs::write(path.with_extension("txt"), "kept").unwrap();
        assert!(listen(&path.with_extension("txt")).is_err());
    }

    #[test]
    fn credentials_are_the_peers() {
        let (one, _other) = UnixStream::pair().unwrap();
        let expected = Credentials {
            pid: Some(std::process::id()),
            uid: geteuid().as_raw(),
            gid: getegid().as_raw(),
            groups: getgroups().unwrap().iter().map(|group| group.as_raw()).collect(),
        };
        assert_eq!(Credentials::of(&one).unwrap(), expected);
    }
}
