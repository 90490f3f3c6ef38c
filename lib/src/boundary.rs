//! Where C meets Rust: arguments are checked on the way in, and errors and panics become a status
//! on the way out.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use std::{ptr, slice};

use crate::api::status::Status;

#[derive(Clone, Debug)]
pub(crate) struct Error {
    pub(crate) status: Status,
    pub(crate) text: CString,
}

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

/// A caller's buffer, and the place for the length of what goes into it.
pub(crate) struct Output<'a, T> {
    start: *mut T,
    length: &'a mut usize,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The whole body of an exported function.
pub(crate) fn guard(body: impl FnOnce() -> Result) -> Status {
    let Err(error) = catch(body) else { return Status::Ok };
    // The slot is gone if C calls from a thread's destructor.
    let _ = LAST_ERROR.try_with(|last| last.replace(error.text));
    error.status
}

/// A panic that reached C would abort the host's process.
pub(crate) fn catch<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|_| Err(Error::new(Status::Internal, "a fault in libphoenix")))
}

pub(crate) fn last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

impl Error {
    pub(crate) fn new(status: Status, text: impl Display) -> Self {
        let text = CString::new(text.to_string().replace('\0', " ")).unwrap_or_default();
        Self { status, text }
    }

    pub(crate) fn invalid(text: impl Display) -> Self {
        Self::new(Status::Invalid, text)
    }

    fn null(name: &str) -> Self {
        Self::invalid(format_args!("`{name}` is NULL"))
    }
}

/// `pointer` is NULL or valid for `'a`, here and below.
pub(crate) unsafe fn borrow<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or_else(|| Error::null(name))
}

pub(crate) unsafe fn borrow_mut<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_mut() }.ok_or_else(|| Error::null(name))
}

pub(crate) unsafe fn bytes<'a>(pointer: *const u8, length: usize, name: &str) -> Result<&'a [u8]> {
    match (pointer.is_null(), isize::try_from(length)) {
        (_, Ok(0)) => Ok(&[]),
        (true, _) => Err(Error::null(name)),
        (_, Err(_)) => Err(Error::invalid(format_args!("the length of `{name}` is negative"))),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { slice::from_raw_parts(pointer, length) }),
    }
}

pub(crate) unsafe fn c_string<'a>(pointer: *const c_char, name: &str) -> Result<&'a CStr> {
    // SAFETY: the caller's promise, which includes the NUL.
    (!pointer.is_null())
        .then(|| unsafe { CStr::from_ptr(pointer) })
        .ok_or_else(|| Error::null(name))
}

pub(crate) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    let text = unsafe { c_string(pointer, name) }?.to_str();
    text.map_err(|_| Error::invalid(format_args!("`{name}` is not UTF-8")))
}

/// Gives C a new handle through `out`, or NULL if `make` fails.
pub(crate) unsafe fn hand_out<T>(out: *mut *mut T, make: impl FnOnce() -> Result<T>) -> Result {
    // SAFETY: the caller's promise.
    let out = unsafe { borrow_mut(out, "out") }?;
    *out = ptr::null_mut();
    *out = Box::into_raw(Box::new(make()?));
    Ok(())
}

/// Drops a boxed value that C has done with.
pub(crate) unsafe fn release<T>(handle: *mut T) {
    let _ = catch(|| {
        // SAFETY: it came from `Box::into_raw`, and C gives it back once.
        drop((!handle.is_null()).then(|| unsafe { Box::from_raw(handle) }));
        Ok(())
    });
}

impl<'a, T: Copy> Output<'a, T> {
    /// `start` has room for `*length` items.
    pub(crate) unsafe fn new(start: *mut T, length: *mut usize, name: &str) -> Result<Self> {
        // SAFETY: the caller's promise.
        let length: &'a mut usize = unsafe { borrow_mut(length, "the output's length") }?;
        if start.is_null() && *length > 0 {
            return Err(Error::null(name));
        }
        Ok(Self { start, length })
    }

    /// Check this before a call that cannot be made again.
    pub(crate) fn require(&mut self, needed: usize) -> Result {
        let room = *self.length;
        if room >= needed {
            return Ok(());
        }
        *self.length = needed;
        Err(Error::new(Status::TooSmall, format_args!("the output needs {needed}, not {room}")))
    }

    pub(crate) fn write(mut self, items: &[T]) -> Result {
        self.require(items.len())?;
        // SAFETY: there is room, and a copy of nothing may go to NULL.
        unsafe { ptr::copy(items.as_ptr(), self.start, items.len()) };
        *self.length = items.len();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_its_message_stays_out_of_the_error() {
        assert_eq!(guard(|| panic!("plaintext")), Status::Internal);
        // SAFETY: no call has failed since.
        assert_eq!(unsafe { CStr::from_ptr(last_error()) }, c"a fault in libphoenix");
    }
}
