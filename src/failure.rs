//! Why a command did not finish, and the exit status that says so.

use std::fmt;
use std::process::ExitCode;

use notation::ConfigError;

#[derive(Debug)]
pub(crate) struct Failure {
    status: u8,
    cause: String,
}

impl Failure {
    /// Exit status 1: it failed, or was refused.
    pub(crate) fn new(cause: impl fmt::Display) -> Self {
        Self { status: 1, cause: cause.to_string() }
    }

    /// Exit status 2: wrong usage or config.
    pub(crate) fn usage(cause: impl fmt::Display) -> Self {
        Self { status: 2, cause: cause.to_string() }
    }

    pub(crate) fn status(&self) -> ExitCode {
        ExitCode::from(self.status)
    }
}

impl<E: std::error::Error + 'static> From<E> for Failure {
    fn from(error: E) -> Self {
        let cause: &dyn std::error::Error = &error;
        if cause.is::<ConfigError>() { Self::usage(cause) } else { Self::new(cause) }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}
