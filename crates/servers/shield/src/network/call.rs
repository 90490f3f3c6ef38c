//! One system call that a program waits in, for the shield to answer (seccomp_unotify(2)).
#![allow(unsafe_code)]

use std::fs;
use std::io;
use std::net::{SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use libc::{c_long, seccomp_notif, seccomp_notif_addfd, seccomp_notif_resp};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};
use socket2::Socket;

pub(super) struct Call {
    calls: Arc<OwnedFd>,
    notice: seccomp_notif,
}

/// The process that made a call.
pub(super) struct Caller {
    pub(super) pid: u32,
    handle: OwnedFd,
}

pub(super) enum Answer {
    Done,
    /// The kernel makes the call itself, under Landlock.
    LeftToKernel,
}

impl Call {
    /// `None` when no process is left that could make one.
    pub(super) fn next(calls: &Arc<OwnedFd>) -> io::Result<Option<Self>> {
        loop {
            let mut wanted = [PollFd::new(calls, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut wanted, None))?;
            if !wanted[0].revents().contains(PollFlags::IN) {
                return Ok(None);
            }
            // SAFETY: the structure is all integers.
            let mut notice: seccomp_notif = unsafe { std::mem::zeroed() };
            // SAFETY: this request fills in that structure.
            match unsafe { control(calls, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notice) } {
                Ok(()) => return Ok(Some(Self { calls: calls.clone(), notice })),
                // The caller was interrupted meanwhile.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINTR)) => {}
                Err(error) => return Err(error),
            }
        }
    }

    pub(super) fn number(&self) -> c_long {
        self.notice.data.nr.into()
    }

    /// As the kernel reads an `int`.
    #[allow(clippy::cast_possible_truncation)]
    pub(super) fn integer(&self, argument: usize) -> i32 {
        (self.notice.data.args[argument] as u32).cast_signed()
    }

    pub(super) fn caller(&self) -> io::Result<Caller> {
        let open = |pid: u32| {
            let number = Pid::from_raw(pid.cast_signed()).ok_or(Errno::SRCH)?;
            io::Result::Ok(Caller {
                pid,
                handle: rustix::process::pidfd_open(number, PidfdFlags::empty())?,
            })
        };
        // Only a process's first thread has a handle.
        let caller = open(self.notice.pid).or_else(|_| {
            let status = fs::read_to_string(format!("/proc/{}/status", self.notice.pid))?;
            let leader =
                status.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok());
            open(leader.ok_or(Errno::SRCH)?)
        })?;
        self.is_waiting().map(|()| caller)
    }

    /// A copy of the address in the second and third arguments. The program can no longer change it.
    pub(super) fn address(&self) -> io::Result<SocketAddr> {
        let mut bytes = [0u8; 28];
        let length = usize::try_from(self.integer(2)).map_err(|_| Errno::INVAL)?.min(bytes.len());
        let theirs = usize::try_from(self.notice.data.args[1]).map_err(|_| Errno::FAULT)?;
        let from =
            libc::iovec { iov_base: std::ptr::without_provenance_mut(theirs), iov_len: length };
        let to = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: length };
        // SAFETY: `to` is within `bytes`, and the kernel checks `from`.
        let read =
            unsafe { libc::process_vm_readv(self.notice.pid.cast_signed(), &to, 1, &from, 1, 0) };
        if usize::try_from(read) != Ok(length) {
            return Err(Errno::FAULT.into());
        }
        self.is_waiting()?;
        Ok(parse_address(&bytes[..length]).ok_or(Errno::AFNOSUPPORT)?)
    }

    /// Puts `new` in the place of the socket in the first argument.
    pub(super) fn replace_socket(&self, caller: &Caller, new: &Socket) -> io::Result<()> {
        let number = self.integer(0);
        let info = fs::read_to_string(format!("/proc/{}/fdinfo/{number}", caller.pid))?;
        let flags = info
            .lines()
            .find_map(|line| u32::from_str_radix(line.strip_prefix("flags:")?.trim(), 8).ok());
        let mut order = seccomp_notif_addfd {
            id: self.notice.id,
            flags: libc::SECCOMP_ADDFD_FLAG_SETFD.try_into().map_err(io::Error::other)?,
            srcfd: new.as_raw_fd().cast_unsigned(),
            newfd: number.cast_unsigned(),
            newfd_flags: flags.unwrap_or(0) & libc::O_CLOEXEC.cast_unsigned(),
        };
        // SAFETY: this request reads that structure.
        unsafe { control(&self.calls, libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut order) }
    }

    pub(super) fn answer(&self, answer: io::Result<Answer>) {
        let (error, flags) = match answer {
            Ok(Answer::Done) => (0, 0),
            Ok(Answer::LeftToKernel) => (0, 1),
            Err(error) => (-error.raw_os_error().unwrap_or(libc::EHOSTUNREACH), 0),
        };
        let mut reply = seccomp_notif_resp { id: self.notice.id, val: 0, error, flags };
        // SAFETY: this request reads that structure. It fails only if the caller is gone.
        _ = unsafe { control(&self.calls, libc::SECCOMP_IOCTL_NOTIF_SEND, &mut reply) };
    }

    /// Otherwise the caller's number may have passed to another process.
    fn is_waiting(&self) -> io::Result<()> {
        // SAFETY: this request reads a 64-bit number.
        unsafe { control(&self.calls, libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { self.notice.id }) }
    }
}

impl Caller {
    pub(super) fn descriptor(&self, number: RawFd) -> io::Result<OwnedFd> {
        Ok(rustix::process::pidfd_getfd(&self.handle, number, PidfdGetfdFlags::empty())?)
    }
}

/// Tells network namespaces apart.
pub(super) fn namespace_of(socket: &impl AsFd) -> io::Result<u64> {
    const SO_NETNS_COOKIE: i32 = 71;
    let (mut cookie, mut length) = (0u64, 8);
    let (socket, value) = (socket.as_fd().as_raw_fd(), (&raw mut cookie).cast());
    // SAFETY: the kernel writes at most `length` bytes to `cookie`.
    let done =
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, SO_NETNS_COOKIE, value, &mut length) };
    if done == 0 { Ok(cookie) } else { Err(io::Error::last_os_error()) }
}

/// # Safety
/// `T` must be the type that `request` takes.
unsafe fn control<T>(calls: &OwnedFd, request: libc::Ioctl, argument: &mut T) -> io::Result<()> {
    // SAFETY: as the caller promises.
    let done = unsafe { libc::ioctl(calls.as_raw_fd(), request, std::ptr::from_mut(argument)) };
    if done < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// A `sockaddr_in` or `sockaddr_in6`.
fn parse_address(bytes: &[u8]) -> Option<SocketAddr> {
    let (&[a, b, c, d], rest) = bytes.split_first_chunk()?;
    let port = u16::from_be_bytes([c, d]);
    match i32::from(u16::from_ne_bytes([a, b])) {
        libc::AF_INET if bytes.len() >= 16 => Some((*rest.first_chunk::<4>()?, port).into()),
        libc::AF_INET6 => Some(
            SocketAddrV6::new((*rest.get(4..)?.first_chunk::<16>()?).into(), port, 0, 0).into(),
        ),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_read_as_the_c_library_lays_it_out_and_never_when_cut() {
        for (text, least) in [("192.0.2.7:443", 16), ("[2001:db8::7]:8443", 24)] {
            let address: SocketAddr = text.parse().unwrap();
            let raw = socket2::SockAddr::from(address);
            // SAFETY: these are the bytes of the address.
            let bytes =
                unsafe { std::slice::from_raw_parts(raw.as_ptr().cast(), raw.len() as usize) };
            assert_eq!(parse_address(bytes), Some(address));
            assert!((0..least).all(|cut| parse_address(&bytes[..cut]).is_none()));
        }
    }
}
