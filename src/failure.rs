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

    /// Another program's exit status. That program has spoken for itself.
    pub(crate) fn passed_on(status: u8) -> Result<(), Self> {
        if status == 0 { Ok(()) } else { Err(Self { status, cause: String::new() }) }
    }

    pub(crate) fn report(&self) -> ExitCode {
        if !self.cause.is_empty() {
            crate::output::log(self);
        }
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
