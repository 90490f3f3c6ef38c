//! A handle's connection to the memserver.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use channel::{Line, LinkError, Route, Routing, unix};
use rustix::net::{Shutdown, shutdown};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use crate::error::{Error, Result};
use crate::protocol::{FORMAT, MESSAGE_LIMIT, Open, Opened, Reply, Request, Turn};
use crate::{Form, Options};

/// All of a handle that a forked child must not share with its parent.
#[derive(Debug)]
pub(crate) struct Link {
    line: Line,
    form: Form,
    pub(crate) routing: Routing,
    pub(crate) opened: Opened,
    pages_sealed: u64,
    is_lost: bool,
}

/// For any answer but the turn of a lock.
const PATIENCE: Duration = Duration::from_secs(30);

impl Link {
    /// Also returns the segment's memory on the host.
    pub(crate) fn open(options: &Options, again: Option<u64>) -> Result<(Self, Vec<OwnedFd>)> {
        let Options { ref socket, ref name, size, form, routing } = *options;
        let unreachable = |cause| Error::Unreachable { path: socket.clone(), cause };
        let stream = unix::connect(socket, PATIENCE).map_err(unreachable)?;
        let mut line = Line::new(stream, MESSAGE_LIMIT)?;
        let greeting = receive(&mut line, Some(PATIENCE));
        if let Reply::Refused(refusal) =
            greeting.map_err(|it| unreachable(std::io::Error::other(it)))?
        {
            return Err(refusal.into());
        }
        let open = FORMAT.encode(&Request::Open(Open { name: name.clone(), size, form, again }));
        // Linux before 5.3 has none, and the server then goes by the socket alone.
        let process = pidfd_open(getpid(), PidfdFlags::empty()).ok();
        let sent = line.send_with(&open, process.as_ref().map(AsFd::as_fd).as_slice());
        match sent.and_then(|()| receive(&mut line, Some(PATIENCE))) {
            Ok(Reply::Opened(opened)) => {
                let memory = line.take_enclosed();
                Ok((Self { line, form, routing, opened, pages_sealed: 0, is_lost: false }, memory))
            }
            Ok(Reply::Refused(refusal)) => Err(refusal.into()),
            _ => Err(Error::Lost),
        }
    }

    pub(crate) fn call(&mut self, request: &Request) -> Result<Reply> {
        let patience = match request {
            Request::Lock { turn: Turn::Awaited(wait), .. } => {
                wait.map(|wait| wait.saturating_add(PATIENCE))
            }
            _ => Some(PATIENCE),
        };
        let route = self.routing.route(self.best_route(request));
        let sent = self.line.send(route, &FORMAT.encode(request));
        match sent.and_then(|()| receive(&mut self.line, patience)) {
            Ok(Reply::TimedOut) => Err(Error::TimedOut),
            Ok(Reply::OutOfTurn) => Err(Error::Tampered),
            Ok(reply) => Ok(reply),
            Err(LinkError::Tampered | LinkError::TooLarge { .. }) => {
                self.lose();
                Err(Error::Tampered)
            }
            Err(_) => Err(self.lose()),
        }
    }

    /// Ends the link, also for children that inherited it, so that the server frees the lock.
    pub(crate) fn lose(&mut self) -> Error {
        self.is_lost = true;
        _ = shutdown(&self.line, Shutdown::Both);
        Error::Lost
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.is_lost
    }

    pub(crate) fn server_is_gone(&self) -> bool {
        self.line.peer_is_gone()
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.line.is_inherited()
    }

    /// It depends on nothing in the host's memory, and a fork gets a new writer, so none repeats.
    pub(crate) fn next_nonce(&mut self) -> Result<[u8; 12]> {
        let [0, 0, count @ ..] = self.pages_sealed.to_be_bytes() else { return Err(self.lose()) };
        self.pages_sealed += 1;
        let mut nonce = [0; 12];
        nonce[..6].copy_from_slice(&self.opened.writer.to_be_bytes()[2..]);
        nonce[6..].copy_from_slice(&count);
        Ok(nonce)
    }

    /// docs/performance.md has the measurements behind this.
    fn best_route(&self, request: &Request) -> Route {
        let pages = match request {
            Request::Read { count, .. } => *count,
            Request::Write { changes, .. } if self.form == Form::VericryptBasic => changes.len(),
            _ => 0,
        };
        if pages <= 4 { Route::Ring } else { Route::Socket }
    }
}

fn receive(line: &mut Line, patience: Option<Duration>) -> std::result::Result<Reply, LinkError> {
    Ok(FORMAT.decode(&line.receive(patience)?)?)
}
