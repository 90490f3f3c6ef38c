//! The host's log. Nothing of a request, and nothing secret, may go into it.

use std::fmt;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const QUIET: Duration = Duration::from_secs(10);

pub(crate) fn line(message: fmt::Arguments<'_>) {
    line_of("edge", message);
}

fn line_of(speaker: &str, message: fmt::Arguments<'_>) {
    notation::log(format_args!("{speaker}: {message}"));
}

/// For a complaint that a flood could repeat without end.
#[derive(Debug, Default)]
pub(crate) struct Seldom(Mutex<Option<Instant>>);

impl Seldom {
    pub(crate) fn line(&self, message: fmt::Arguments<'_>) {
        self.line_of("edge", message);
    }

    pub(crate) fn line_of(&self, speaker: &str, message: fmt::Arguments<'_>) {
        let Some(mut last) = self.0.try_lock() else { return };
        if last.is_none_or(|last| last.elapsed() >= QUIET) {
            *last = Some(Instant::now());
            line_of(speaker, message);
        }
    }
}
