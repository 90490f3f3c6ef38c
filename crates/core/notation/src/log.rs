//! The host's log. Nothing of a request, and nothing secret, may go into it.

use std::fmt::Display;
use std::io::{self, Write};

/// One write to standard error, so that lines of several processes do not mix. A closed pipe or
/// terminal must not stop a server, so it cannot fail.
pub fn log(line: impl Display) {
    _ = io::stderr().write_all(format!("phoenix: {line}\n").as_bytes());
}
