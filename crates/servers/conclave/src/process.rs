//! Starting this executable as a child, and that child's first steps.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use channel::{Post, Sender};
use notation::log;
use rustix::process::{DumpableBehavior, Resource, Rlimit, getrlimit, setrlimit};
use tokio::process::{Child, Command};

/// Runs `phoenix internal ARGUMENTS` with no environment, and a socket as its standard input.
pub(crate) fn spawn(arguments: &[&str]) -> io::Result<(Child, Post)> {
    let (ours, theirs) = UnixStream::pair()?;
    let post = Post::new(ours, Sender::Child)?;
    // The file that is running and was measured, even if an upgrade has replaced its path.
    let child = Command::new("/proc/self/exe")
        .arg0("phoenix")
        .arg("internal")
        .args(arguments)
        .env_clear()
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .spawn()?;
    Ok((child, post))
}

/// Hardens a process that [`spawn`] started, and returns its socket.
pub(crate) fn enter(name: &'static str) -> io::Result<UnixStream> {
    // A panic's message may quote a key or a request.
    std::panic::set_hook(Box::new(move |panic| match panic.location() {
        Some(place) => log(format_args!("{name} panicked at {place}")),
        None => log(format_args!("{name} panicked")),
    }));
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    rustix::thread::set_no_new_privs(true)?;
    rustix::thread::set_name(&CString::new(format!("phoenix-{name}"))?)?;
    let files = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.peer_addr().map_err(|_| io::Error::other("only phoenix itself runs this command"))?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    detach_from_the_host();
    Ok(socket)
}

/// A terminal or a service manager signals every process at once, but only the parent knows the
/// order in which to stop them.
#[allow(unsafe_code)]
fn detach_from_the_host() {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGXFSZ] {
        // SAFETY: ignoring a signal installs no handler.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    // Whatever the host left open would be a way round a member's sandbox. This needs Linux 5.11.
    // SAFETY: with this flag nothing is closed until the next exec.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
}
