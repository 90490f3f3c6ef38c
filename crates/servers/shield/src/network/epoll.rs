//! Some programs, nginx among them, add a socket to an epoll set before they connect it. The kernel
//! knows an entry by file and number, so one for a replaced socket has to be made again.

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;

use socket2::Socket;

use super::call::Caller;

/// Sets are made early in a program's life, so they have low numbers.
const SEARCHED: usize = 256;

#[allow(unsafe_code)]
pub(super) fn carry_over(
    caller: &Caller,
    number: RawFd,
    old: &Socket,
    new: &Socket,
) -> io::Result<()> {
    let (folder, inode) = (format!("/proc/{}", caller.pid), rustix::fs::fstat(old)?.st_ino);
    for entry in fs::read_dir(format!("{folder}/fd"))?.take(SEARCHED).flatten() {
        let is_set =
            fs::read_link(entry.path()).is_ok_and(|it| it == Path::new("anon_inode:[eventpoll]"));
        let Some(set) =
            entry.file_name().to_str().and_then(|it| it.parse().ok()).filter(|_| is_set)
        else {
            continue;
        };
        let info = fs::read_to_string(format!("{folder}/fdinfo/{set}")).unwrap_or_default();
        let Some((events, data)) = info.lines().find_map(|line| watch(line, number, inode)) else {
            continue;
        };
        let (set, mut event) = (caller.descriptor(set)?, libc::epoll_event { events, u64: data });
        let ours = [set.as_raw_fd(), old.as_raw_fd(), new.as_raw_fd()];
        // The entry must have the program's number, which the shield may be using for something else.
        let add = move || {
            // SAFETY: this thread takes its own copy of the table of descriptors, changes only that
            // copy, and runs no other code before it ends.
            let is_added = unsafe {
                libc::unshare(libc::CLONE_FILES) == 0 && {
                    let [set, old, new] =
                        ours.map(|it| if it == number { libc::dup(it) } else { it });
                    // The old one, which never connected, would be reported as hung up.
                    let steps = [(old, libc::EPOLL_CTL_DEL), (new, libc::EPOLL_CTL_ADD)];
                    steps.into_iter().all(|(socket, change)| {
                        libc::dup2(socket, number) == number
                            && libc::epoll_ctl(set, change, number, &mut event) == 0
                    })
                }
            };
            if is_added { Ok(()) } else { Err(io::Error::last_os_error()) }
        };
        std::thread::Builder::new().spawn(add)?.join().map_err(|_| rustix::io::Errno::IO)??;
    }
    Ok(())
}

/// The events and data of a line of `fdinfo`, if it is for this socket (proc_pid_fdinfo(5)).
fn watch(line: &str, number: RawFd, inode: u64) -> Option<(u32, u64)> {
    let field = |name, radix| {
        u64::from_str_radix(line.split_once(name)?.1.split_whitespace().next()?, radix).ok()
    };
    if field("tfd:", 10)? != u64::try_from(number).ok()? || field("ino:", 16)? != inode {
        return None;
    }
    Some((field("events:", 16)?.try_into().ok()?, field("data:", 16)?))
}

#[cfg(test)]
mod tests {
    use rustix::event::epoll;

    use super::*;

    #[test]
    fn an_entry_is_read_as_this_kernel_prints_it() {
        let (socket, _) = std::os::unix::net::UnixStream::pair().unwrap();
        let set = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&set, &socket, epoll::EventData::new_u64(u64::MAX - 7), flags).unwrap();
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", set.as_raw_fd())).unwrap();
        let find = |inode| info.lines().find_map(|line| watch(line, socket.as_raw_fd(), inode));
        let inode = rustix::fs::fstat(&socket).unwrap().st_ino;
        let (events, data) = find(inode).unwrap();
        assert_eq!((events & flags.bits(), data), (flags.bits(), u64::MAX - 7));
        assert_eq!(find(inode + 1), None);
    }
}
