//! OpenSSL's async jobs. A call from inside one yields while it waits, so that the server's thread
//! can go on with other connections (STYX, figure 6).

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{io, ptr};

use corosensei::stack::DefaultStack;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::libcrypto::{Raw, check, libcrypto};
use crate::api::status::Status;
use crate::boundary::{Error, Result};
use crate::link::Yield;

/// A job's own stack has 32 KiB and no guard page, and libssl has used a part of it.
const STACK: usize = 256 << 10;
const KEPT_STACKS: usize = 64;

thread_local! {
    static STACKS: RefCell<Vec<DefaultStack>> = RefCell::default();
}

/// Runs `work`, and gives it a way to yield if this is a job.
pub(super) fn run<T>(work: impl FnOnce(Yield<'_>) -> Result<T>) -> Result<T> {
    let job = (libcrypto().ASYNC_get_current_job)();
    if job.is_null() {
        return work(None);
    }
    let kept = STACKS.with_borrow_mut(Vec::pop);
    let mut stack = kept.map_or_else(|| DefaultStack::new(STACK), Ok).map_err(cannot_yield)?;
    let pause = |socket: BorrowedFd<'_>, deadline: Instant| pause(job, socket, deadline);
    let outcome = corosensei::on_stack(&mut stack, || work(Some(&pause)));
    STACKS.with_borrow_mut(|stacks| stacks.extend((stacks.len() < KEPT_STACKS).then_some(stack)));
    outcome
}

fn pause(job: Raw, socket: BorrowedFd<'_>, deadline: Instant) -> Result {
    // SAFETY: the wait context closes it, and outlives each run of its job.
    let signal = unsafe { BorrowedFd::borrow_raw(signal(job)?) };
    let timer = timer(deadline).map_err(cannot_yield)?;
    let data = EventData::new_u64(0);
    let watched = epoll::add(signal, &timer, data, EventFlags::IN)
        .and_then(|()| epoll::add(signal, socket, data, EventFlags::IN));
    let paused = watched.map(|()| (libcrypto().ASYNC_pause_job)());
    // Closing the timer would not do, if a forked child has a copy.
    let _ = (epoll::delete(signal, socket), epoll::delete(signal, &timer));
    check(paused.map_err(cannot_yield)?, c"ASYNC_pause_job")
}

/// The descriptor that the server polls for this job: an epoll set, which is readable when a reply
/// has come or the time is up. It stays open until the server frees the wait context, as servers
/// expect from engines.
fn signal(job: Raw) -> Result<c_int> {
    static OURS: u8 = 0;
    let (library, name) = (libcrypto(), ptr::from_ref(&OURS).cast());
    let (mut signal, mut unused) = (-1, ptr::null_mut());
    // SAFETY: the job is running, and the wait context takes over the descriptor on success.
    unsafe {
        let waits = (library.ASYNC_get_wait_ctx)(job);
        if waits.is_null() {
            return Err(Error::invalid("the async job has no wait context"));
        }
        if (library.ASYNC_WAIT_CTX_get_fd)(waits, name, &mut signal, &mut unused) > 0 {
            return Ok(signal);
        }
        let new = epoll::create(CreateFlags::CLOEXEC).map_err(cannot_yield)?;
        let set = (library.ASYNC_WAIT_CTX_set_wait_fd)(waits, name, new.as_raw_fd(), unused, close);
        check(set, c"ASYNC_WAIT_CTX_set_wait_fd").map(|()| new.into_raw_fd())
    }
}

unsafe extern "C" fn close(_waits: Raw, _name: *const c_void, signal: c_int, _: Raw) {
    // SAFETY: `signal` gave it away, and OpenSSL calls this once.
    drop(unsafe { OwnedFd::from_raw_fd(signal) });
}

fn timer(deadline: Instant) -> io::Result<OwnedFd> {
    // Zero would turn the timer off.
    let left = deadline.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
    let it_value = Timespec::try_from(left).map_err(io::Error::other)?;
    let once = Itimerspec { it_interval: Timespec::default(), it_value };
    let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
    time::timerfd_settime(&timer, TimerfdTimerFlags::empty(), &once)?;
    Ok(timer)
}

fn cannot_yield(cause: impl Into<io::Error>) -> Error {
    Error::new(Status::Failed, format_args!("the async job cannot yield: {}", cause.into()))
}
