//! Named locks and shared memory, from a memserver. A handle is for one thread at a time. A forked
//! child may go on using it, but does not inherit its lock.

use std::ffi::{c_char, c_void};
use std::time::Duration;

use segment::{Held, Options, Refusal};

use super::keys::path_from;
use super::status::Status;
use crate::boundary::{self, Error, Output, Result, borrow_mut, guard};

/// As a timeout: for as long as the lock's holder lives.
pub const PHOENIX_FOREVER: u32 = 0xffff_ffff;

#[derive(Debug)]
pub struct Segment {
    handle: segment::Segment,
    is_mapped: bool,
}

/// The first handle to `name` makes the segment, full of zeros, and it lasts until the last one is
/// closed. `memserver` is its state folder or its socket. With a `size` of 0 it is only a lock.
/// `form` is "vericrypt", "vericrypt-basic" or "crypt". All handles must agree on size and form.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_segment_open(
    memserver: *const c_char,
    name: *const c_char,
    size: usize,
    form: *const c_char,
    out: *mut *mut Segment,
) -> Status {
    let open = || {
        // SAFETY: the header's rules, here and below.
        let (path, name, form) = unsafe {
            (path_from(memserver)?, boundary::text(name, "name")?, boundary::text(form, "form")?)
        };
        let socket = if path.is_dir() { path.join(segment::SOCKET) } else { path };
        let form = form.parse().map_err(Error::invalid)?;
        let handle = segment::Segment::open(Options { form, ..Options::new(socket, name, size) })?;
        Ok(Segment { handle, is_mapped: false })
    };
    // SAFETY: the header's rules.
    guard(|| unsafe { boundary::hand_out(out, open) })
}

/// Takes NULL too. If it holds the lock, its changes are discarded. Its mapping ends.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_segment_close(segment: *mut Segment) {
    // SAFETY: the header's rules.
    unsafe { boundary::release(segment) }
}

/// How the handle calls the memserver: "auto", which is the default, "socket" or "ring".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_segment_set_calls(
    segment: *mut Segment,
    calls: *const c_char,
) -> Status {
    guard(|| {
        // SAFETY: the header's rules.
        let (it, calls) =
            unsafe { (borrow_mut(segment, "segment")?, boundary::text(calls, "calls")?) };
        it.handle.set_routing(calls.parse().map_err(Error::invalid)?);
        Ok(())
    })
}

/// Gives the address of this handle's copy, which is aligned to a page and never moves. Use it only
/// while you hold the lock. From now on each unlock compares the whole copy to find the changes, so
/// a large segment is quicker by offset.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_segment_map(
    segment: *mut Segment,
    out: *mut *mut c_void,
) -> Status {
    guard(|| {
        // SAFETY: the header's rules.
        let (it, out) = unsafe { (borrow_mut(segment, "segment")?, borrow_mut(out, "out")?) };
        if it.handle.held().map(Held::keep).is_ok() {
            it.while_held(|held| held.map().map(drop))?;
        }
        (it.is_mapped, *out) = (true, it.handle.address().cast());
        Ok(())
    })
}

/// Waiters are served in order. A `timeout_ms` of 0 takes the lock only if it is free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_segment_lock(segment: *mut Segment, timeout_ms: u32) -> Status {
    guard(|| {
        // SAFETY: the header's rules.
        let Segment { handle, is_mapped } = unsafe { borrow_mut(segment, "segment") }?;
        let mut held = match timeout_ms {
            PHOENIX_FOREVER => handle.lock()?,
            _ => handle.lock_within(Duration::from_millis(timeout_ms.into()))?,
        };
        if *is_mapped {
            held.map()?;
        }
        held.keep();
        Ok(())
    })
}

/// Publishes all changes or none, and gives up the lock either way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_segment_unlock(segment: *mut Segment) -> Status {
    // SAFETY: the header's rules.
    guard(|| Ok(unsafe { borrow_mut(segment, "segment") }?.handle.held()?.unlock()?))
}

/// Gives up the lock and discards the changes, as the death of the process would.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_segment_abandon(segment: *mut Segment) -> Status {
    // SAFETY: the header's rules.
    guard(|| Ok(unsafe { borrow_mut(segment, "segment") }?.handle.held().map(drop)?))
}

/// Copies exactly `length` bytes. It needs the lock, and keeps it even if it fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_segment_read(
    segment: *mut Segment,
    offset: usize,
    into: *mut c_void,
    length: usize,
) -> Status {
    guard(|| {
        let mut room = length;
        // SAFETY: the header's rules.
        let (it, into) = unsafe {
            (borrow_mut(segment, "segment")?, Output::new(into.cast::<u8>(), &mut room, "into")?)
        };
        // Not straight into the caller's buffer, which may lie in the mapping.
        into.write(&it.while_held(|held| held.view(offset, length).map(<[u8]>::to_vec))?)
    })
}

/// It needs the lock, and keeps it even if it fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_segment_write(
    segment: *mut Segment,
    offset: usize,
    bytes: *const c_void,
    length: usize,
) -> Status {
    guard(|| {
        // SAFETY: the header's rules.
        let (it, bytes) = unsafe {
            (borrow_mut(segment, "segment")?, boundary::bytes(bytes.cast(), length, "bytes")?)
        };
        // They may lie in the mapping.
        let copy = it.is_mapped.then(|| bytes.to_vec());
        it.while_held(|held| held.write(offset, copy.as_deref().unwrap_or(bytes)))
    })
}

impl Segment {
    fn while_held<T>(
        &mut self,
        work: impl FnOnce(&mut Held<'_>) -> std::result::Result<T, segment::Error>,
    ) -> Result<T> {
        let mut held = self.handle.held()?;
        let done = work(&mut held);
        held.keep();
        Ok(done?)
    }
}

impl From<segment::Error> for Error {
    fn from(error: segment::Error) -> Self {
        use segment::Error::*;
        let status = match &error {
            Unreachable { .. } | Lost => Status::Unreachable,
            TimedOut => Status::TimedOut,
            Tampered => Status::NotAuthentic,
            OutOfRange { .. } | NotHeld | AlreadyHeld => Status::Invalid,
            Refused(Refusal::Name | Refusal::TooLarge | Refusal::Differs { .. }) => Status::Invalid,
            Refused(Refusal::Stranger(_)) => Status::Denied,
            Refused(Refusal::Gone) => Status::NotFound,
            Refused(_) | Io(_) => Status::Failed,
        };
        Self::new(status, error)
    }
}
