//! One connection to a keyserver. It has no thread, lock or runtime, so it can live inside a
//! program that forks.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use channel::Call;
use notation::FormatError;
use rustix::fs::{Mode, OFlags};
use rustix::io::retry_on_intr;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};

use super::wire::{self, MESSAGE_LIMIT, Socket, Transport};
use super::{Address, Refusal};

/// Makes one call at a time. After any error but [`ClientError::Refused`], drop it.
///
/// A forked child must drop its copy too, which leaves the parent's connection as it was.
pub struct Client {
    transport: Box<dyn Transport>,
    call: Vec<u8>,
    /// A reply is due. It must not be taken for the answer to a later call.
    waiting: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("cannot reach the keyserver at {address}: {cause}")]
    Unreachable { address: Address, cause: io::Error },
    /// The call may or may not have run.
    #[error("the link to the keyserver was lost: {0}")]
    Lost(io::Error),
    #[error("the keyserver did not answer in time")]
    TimedOut,
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl Client {
    /// `patience` bounds each wait: for the connection, and later for each send and each reply.
    pub fn connect(address: &Address, patience: Duration) -> Result<Self, ClientError> {
        Ok(Self::over(Box::new(Socket::new(address.connect(patience)?, MESSAGE_LIMIT))))
    }

    pub fn over(transport: Box<dyn Transport>) -> Self {
        Self { transport, call: Vec::new(), waiting: false }
    }

    pub fn call<C: Call>(&mut self, call: &C) -> Result<C::Reply, ClientError> {
        self.send(call)?;
        self.reply::<C>(true)?.ok_or(ClientError::TimedOut)
    }

    /// Starts a call, for [`try_receive`](Self::try_receive) to finish.
    pub fn send<C: Call>(&mut self, call: &C) -> Result<(), ClientError> {
        if std::mem::replace(&mut self.waiting, true) {
            return Err(ClientError::Lost(io::Error::other("an earlier call got no reply")));
        }
        wire::encode_call(call, &mut self.call);
        self.transport.send(&self.call).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => ClientError::TimedOut,
            _ => ClientError::Lost(error),
        })
    }

    /// Never waits. On `None`, try again once the descriptor is readable.
    pub fn try_receive<C: Call>(&mut self) -> Result<Option<C::Reply>, ClientError> {
        self.reply::<C>(false)
    }

    fn reply<C: Call>(&mut self, wait: bool) -> Result<Option<C::Reply>, ClientError> {
        let reply = match self.transport.receive(wait) {
            Ok(reply) => wire::decode_reply::<C>(reply)?,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            Err(error) => return Err(ClientError::Lost(error)),
        };
        self.waiting = false;
        Ok(Some(reply?))
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.transport.as_fd()
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Client").field(&self.transport).finish()
    }
}

impl Address {
    /// A socket on which no wait is longer than `patience`.
    pub fn connect(&self, patience: Duration) -> Result<UnixStream, ClientError> {
        let by_alias = || {
            let (name, user) = self.alias.as_ref()?;
            let name = SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()?;
            let stream = dial(&name, patience).ok()?;
            (sockopt::socket_peercred(&stream).ok()?.uid.as_raw() == *user).then_some(stream)
        };
        dial_path(&self.path(), patience)
            .or_else(|cause| by_alias().ok_or(cause))
            .map_err(|cause| ClientError::Unreachable { address: self.clone(), cause })
    }
}

fn dial_path(path: &Path, patience: Duration) -> io::Result<UnixStream> {
    if let Ok(name) = SocketAddrUnix::new(path) {
        return dial(&name, patience);
    }
    // An address holds about 100 bytes, and a descriptor gives a longer path a short name.
    let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    dial(&SocketAddrUnix::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?, patience)
}

fn dial(name: &SocketAddrUnix, patience: Duration) -> io::Result<UnixStream> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
    let stream =
        UnixStream::from(rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?);
    // The first also bounds a `connect` to a full queue.
    stream.set_write_timeout(Some(patience))?;
    stream.set_read_timeout(Some(patience))?;
    retry_on_intr(|| rustix::net::connect(&stream, name))?;
    Ok(stream)
}
