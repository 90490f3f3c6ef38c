//! Errors

use std::ffi::c_char;

use crate::boundary;

/// A later version may add causes, and keeps these numbers.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Ok = 0,
    /// An argument is NULL, out of range or malformed, or the call is out of order.
    Invalid = 1,
    /// The output does not fit. Its length now holds the size to bring.
    TooSmall = 2,
    /// The server cannot be reached, or the link to it was lost.
    Unreachable = 3,
    /// The server did not answer in time.
    TimedOut = 4,
    /// This caller may not do that.
    Denied = 5,
    NotFound = 6,
    /// Data was changed on its way.
    NotAuthentic = 7,
    /// The server or the system refused for another reason.
    Failed = 8,
    /// A fault in the library.
    Internal = 9,
}

/// Why this thread's last failed call failed. Never NULL, and valid until its next one fails.
#[unsafe(no_mangle)]
pub extern "C" fn phoenix_last_error() -> *const c_char {
    boundary::last_error()
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn phoenix_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
