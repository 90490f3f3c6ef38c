//! Unless a function says otherwise:
//! - it returns PHOENIX_OK or a cause, and phoenix_last_error() then has the details;
//! - a pointer is valid for the length given with it, and is NULL only if that length is 0;
//! - text is UTF-8 and ends with a NUL;
//! - an output's length holds its buffer's size on entry, and the bytes written on return.

pub mod keys;
pub mod segments;
pub mod sessions;
pub mod status;
