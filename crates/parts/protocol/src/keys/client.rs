//! One connection to a keyserver. It has no thread, lock or runtime, so it can live inside a
//! program that forks.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use channel::unix::{self, Credentials};
use channel::{Call, Line, LinkError, Route, Routing};
use notation::FormatError;
use rustix::net::SocketAddrUnix;

use super::pace::Pace;
use super::wire::{self, MESSAGE_LIMIT};
use super::{Address, Refusal};

/// Makes one call at a time. After any error but [`ClientError::Refused`], drop it.
///
/// A forked child must drop its copy too, which leaves the parent's connection as it was.
pub struct Client {
    line: Line,
    patience: Duration,
    routing: Routing,
    pace: Pace,
    call: Vec<u8>,
    /// A reply is due. It must not be taken for the answer to a later call.
    waiting: bool,
    /// The first call takes the socket: it may be the only one, and a stranger gets no ring.
    is_new: bool,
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
        Self::over(address.connect(patience)?, patience)
    }

    pub fn over(socket: UnixStream, patience: Duration) -> Result<Self, ClientError> {
        let mut line = Line::new(socket, MESSAGE_LIMIT).map_err(ClientError::Lost)?;
        line.limit_sending(patience);
        let (routing, pace, call) = Default::default();
        Ok(Self { line, patience, routing, pace, call, waiting: false, is_new: true })
    }

    /// For [`call`](Self::call). One who does not wait for a reply has no use for the ring.
    pub fn with_routing(self, routing: Routing) -> Self {
        Self { routing, ..self }
    }

    pub fn call<C: Call>(&mut self, call: &C) -> Result<C::Reply, ClientError> {
        let route = self.routing.route(self.pace.route(C::ROUTE, Instant::now()));
        self.start(call, if self.is_new { Route::Socket } else { route })?;
        let reply = self.line.receive(Some(self.patience))?;
        self.pace.answered(Instant::now());
        self.finish::<C>(&reply)
    }

    /// Starts a call, for [`try_receive`](Self::try_receive) to finish.
    pub fn send<C: Call>(&mut self, call: &C) -> Result<(), ClientError> {
        self.start(call, Route::Socket)
    }

    /// Never waits. On `None`, try again once the descriptor is readable.
    pub fn try_receive<C: Call>(&mut self) -> Result<Option<C::Reply>, ClientError> {
        self.line.try_receive()?.map(|reply| self.finish::<C>(&reply)).transpose()
    }

    fn start<C: Call>(&mut self, call: &C, route: Route) -> Result<(), ClientError> {
        if std::mem::replace(&mut self.waiting, true) {
            return Err(ClientError::Lost(io::Error::other("an earlier call got no reply")));
        }
        wire::encode_call(call, &mut self.call);
        Ok(self.line.send(route, &self.call)?)
    }

    fn finish<C: Call>(&mut self, reply: &[u8]) -> Result<C::Reply, ClientError> {
        let reply = wire::decode_reply::<C>(reply)?;
        (self.waiting, self.is_new) = (false, false);
        Ok(reply?)
    }
}

impl From<LinkError> for ClientError {
    fn from(error: LinkError) -> Self {
        match error {
            LinkError::Io(error) if error.kind() == ErrorKind::TimedOut => Self::TimedOut,
            other => Self::Lost(io::Error::other(other)),
        }
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.line.as_fd()
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Client").field(&self.line).finish()
    }
}

impl Address {
    /// `patience` bounds the wait for a full queue.
    pub fn connect(&self, patience: Duration) -> Result<UnixStream, ClientError> {
        let by_alias = || {
            let (name, user) = self.alias.as_ref()?;
            let name = SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()?;
            let stream = unix::connect_to(&name, patience).ok()?;
            (Credentials::of(&stream).ok()?.uid == *user).then_some(stream)
        };
        unix::connect(&self.path(), patience)
            .or_else(|cause| by_alias().ok_or(cause))
            .map_err(|cause| ClientError::Unreachable { address: self.clone(), cause })
    }
}
