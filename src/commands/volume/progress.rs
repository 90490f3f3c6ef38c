//! A count of bytes on a terminal's last line.

use std::io::{self, IsTerminal, Write};

pub(super) struct Progress {
    verb: &'static str,
    bytes: u64,
    /// In MiB.
    shown: u64,
}

impl Progress {
    pub(super) fn new(verb: &'static str) -> Self {
        Self { verb, bytes: 0, shown: 0 }
    }

    pub(super) fn add(&mut self, bytes: u64) {
        self.show(self.bytes + bytes);
    }

    pub(super) fn show(&mut self, bytes: u64) {
        self.bytes = bytes;
        if bytes >> 20 >= self.shown + 16 && io::stderr().is_terminal() {
            self.shown = bytes >> 20;
            _ = write!(io::stderr(), "\r{} {} MiB", self.verb, self.shown);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.shown > 0 {
            _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
