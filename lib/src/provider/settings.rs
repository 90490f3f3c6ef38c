//! The provider's section of `openssl.cnf`.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use channel::Routing;
use protocol::keys::Stub;

use crate::boundary::{Error, Result};
use crate::link::{DEFAULT_TIMEOUT, Target};

pub(super) struct Settings {
    /// In place of the one that a stub names.
    socket: Option<PathBuf>,
    timeout: Duration,
    routing: Routing,
}

impl Settings {
    pub(super) fn read<'a>(value_of: impl Fn(&'static CStr) -> Option<&'a CStr>) -> Result<Self> {
        Ok(Self {
            socket: value_of(c"socket").map(|path| OsStr::from_bytes(path.to_bytes()).into()),
            timeout: value_of(c"timeout").map_or(Ok(DEFAULT_TIMEOUT), timeout)?,
            routing: value_of(c"calls").map(routing).transpose()?.unwrap_or_default(),
        })
    }

    pub(super) fn keyserver_of(&self, stub: &Stub) -> Target {
        let moved = self.socket.as_ref().map(|socket| stub.address.moved_to(socket));
        let address = moved.unwrap_or_else(|| stub.address.clone());
        Target { address, timeout: self.timeout, routing: self.routing }
    }
}

fn routing(text: &CStr) -> Result<Routing> {
    let parsed = text.to_string_lossy().parse();
    parsed.map_err(|cause| Error::invalid(format_args!("`calls` in openssl.cnf: {cause}")))
}

fn timeout(text: &CStr) -> Result<Duration> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(3600);
    let timeout = humantime::parse_duration(&text.to_string_lossy()).ok();
    timeout.filter(|timeout| allowed.contains(timeout)).ok_or_else(|| {
        Error::invalid("`timeout` in openssl.cnf is a duration from 1ms to 1h, such as 10s")
    })
}
