//! Blocking calls between two processes on one host, each by socket or by shared-memory ring.
//!
//! A side that finds the ring empty spins, and then sleeps on the socket, where the other rings a
//! bell. So a peer's death wakes it too, and one descriptor serves an event loop for both routes.

mod ring;
mod route;
mod socket;
mod spin;
#[cfg(test)]
mod tests;

use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use std::{fmt, io};

use notation::Size;
use rustix::event::PollFlags;
use secret::{Key, Secret};

use self::ring::{Ring, Side, Want};
pub use self::route::{Route, Routing, RoutingError};
use self::socket::{Kind, Socket};
use self::spin::Spin;
use crate::memory::{SharedMemory, generation};
use crate::rpc::buffer::Buffer;
use crate::rpc::wire::{LinkError, MALFORMED, within};

/// One end of a link with one call in flight. Any error ends it, even a timeout: a late reply
/// would pass for the answer to the next call.
pub struct Line {
    socket: Socket,
    limit: Size,
    ring: Option<Ring>,
    /// False too once a ring could not be made, or was refused.
    allows_ring: bool,
    /// The peer has offered a ring, which it may do once.
    was_offered: bool,
    /// How long the peer may take to accept a message, or a ring.
    sending: Duration,
    spin: Spin,
    /// Of the last message, in either direction.
    route: Route,
    generation: u64,
    ended: bool,
}

/// Bytes that are wiped on drop.
pub struct Message(Buffer);

impl Line {
    /// `limit` bounds each request and reply.
    pub fn new(socket: UnixStream, limit: Size) -> io::Result<Self> {
        Ok(Self {
            socket: Socket::new(socket, limit)?,
            limit,
            ring: None,
            allows_ring: true,
            was_offered: false,
            sending: Duration::from_secs(15),
            spin: Spin::default(),
            route: Route::Socket,
            generation: generation(),
            ended: false,
        })
    }

    /// A lower limit for what the peer sends.
    pub fn limit_incoming(&mut self, limit: Size) {
        self.socket.limit = limit;
    }

    /// How long the peer may take to accept a message, in place of 15 seconds.
    pub fn limit_sending(&mut self, patience: Duration) {
        self.sending = patience;
    }

    /// Whether a ring may be set up from now on. A caller that is refused one keeps to the socket.
    pub fn allow_ring(&mut self, allowed: bool) {
        self.allows_ring = allowed;
    }

    pub fn call(
        &mut self,
        route: Route,
        request: &[u8],
        patience: Option<Duration>,
    ) -> Result<Message, LinkError> {
        self.send(route, request)?;
        self.receive(patience)
    }

    /// The first call by ring sets it up, in one round trip. Where that cannot be done, calls
    /// take the socket.
    pub fn send(&mut self, route: Route, message: &[u8]) -> Result<(), LinkError> {
        if route == Route::Socket || (self.ring.is_none() && !self.allows_ring) {
            return self.send_with(message, &[]);
        }
        self.check_length(message)?;
        self.guarded(|line| {
            if line.ring.is_none() {
                line.offer_ring()?;
            }
            line.send_by_ring(message)
        })
    }

    /// Answers by the route that the call took.
    pub fn reply(&mut self, message: &[u8]) -> Result<(), LinkError> {
        self.send(self.route, message)
    }

    /// Sends by socket, with up to four descriptors for [`take_enclosed`](Self::take_enclosed).
    pub fn send_with(
        &mut self,
        message: &[u8],
        enclosed: &[BorrowedFd<'_>],
    ) -> Result<(), LinkError> {
        self.check_length(message)?;
        self.guarded(|line| line.send_by_socket(message, enclosed))
    }

    /// With no `patience` it waits for as long as the peer lives.
    pub fn receive(&mut self, patience: Option<Duration>) -> Result<Message, LinkError> {
        let deadline = patience.and_then(|patience| Instant::now().checked_add(patience));
        self.guarded(|line| {
            loop {
                if let Some(message) = line.gather()? {
                    return Ok(message);
                }
                line.wait(Want::Record, deadline)?;
            }
        })
    }

    /// Neither spins nor sleeps. After `None`, the line's descriptor becomes readable when it is
    /// worth asking again.
    pub fn try_receive(&mut self) -> Result<Option<Message>, LinkError> {
        self.guarded(|line| {
            loop {
                if let Some(message) = line.gather()? {
                    return Ok(Some(message));
                }
                if line.ring.as_mut().is_none_or(|ring| ring.doze(Want::Record))
                    && !line.socket.fill()?
                {
                    return Ok(None);
                }
            }
        })
    }

    /// The descriptors that came with the messages so far.
    pub fn take_enclosed(&mut self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.socket.enclosed)
    }

    /// Ends the line when this pidfd's process does. A child that inherited the peer's socket
    /// would otherwise hide its death.
    pub fn watch(&mut self, process: OwnedFd) {
        self.socket.watched = Some(process);
    }

    pub fn peer_is_gone(&self) -> bool {
        self.socket.peer_is_gone()
    }

    /// Whether this process is a fork of the one that made the line. If so every use of it fails,
    /// because both would count the same nonces.
    pub fn is_inherited(&self) -> bool {
        self.generation != generation()
    }

    /// All that the host sees of calls by ring, once there is one.
    pub fn shared_memory(&self) -> Option<&SharedMemory> {
        self.ring.as_ref().map(Ring::memory)
    }

    fn guarded<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, LinkError>,
    ) -> Result<T, LinkError> {
        if self.ended || self.is_inherited() {
            return Err(LinkError::Closed);
        }
        work(self).inspect_err(|_| self.ended = true)
    }

    fn check_length(&self, message: &[u8]) -> Result<(), LinkError> {
        let (found, limit) = (message.len(), self.limit);
        let cause = || format!("the message has {found} bytes, but the limit is {limit}");
        within(limit, found).map(drop).ok_or_else(|| LinkError::Io(io::Error::other(cause())))
    }

    fn send_by_socket(&mut self, body: &[u8], with: &[BorrowedFd<'_>]) -> Result<(), LinkError> {
        self.route = Route::Socket;
        self.ring.iter().for_each(Ring::knock);
        self.socket.send(Kind::Message, body, with, Instant::now() + self.sending)
    }

    fn send_by_ring(&mut self, message: &[u8]) -> Result<(), LinkError> {
        let (mut rest, mut deadline) = (message, None);
        while let Some(ring) = &mut self.ring {
            self.route = Route::Ring;
            let Some(length) = ring.put(rest)? else {
                let deadline = *deadline.get_or_insert_with(|| Instant::now() + self.sending);
                self.wait(Want::Room, Some(deadline))?;
                if self.socket.take()?.is_some() {
                    return Err(MALFORMED);
                }
                continue;
            };
            if ring.must_wake(Want::Record) {
                self.socket.ring_bell();
            }
            rest = &rest[length..];
            if rest.is_empty() {
                return Ok(());
            }
        }
        self.send_by_socket(message, &[])
    }

    /// A whole message, from what has arrived by either route.
    fn gather(&mut self) -> Result<Option<Message>, LinkError> {
        if let Some(ring) = &mut self.ring {
            while ring.take(self.socket.limit)? {
                self.route = Route::Ring;
                if ring.must_wake(Want::Room) {
                    self.socket.ring_bell();
                }
                if let Some(message) = ring.whole_message() {
                    return Ok(Some(Message(message)));
                }
            }
        }
        match self.socket.take()? {
            Some((Kind::Message, message)) => {
                self.route = Route::Socket;
                Ok(Some(Message(message)))
            }
            Some((Kind::Offer, _)) if self.ring.is_none() && !self.was_offered => {
                self.was_offered = true;
                self.accept_ring()?;
                self.gather()
            }
            Some(_) => Err(MALFORMED),
            None => Ok(None),
        }
    }

    /// Returns when it is worth looking again.
    fn wait(&mut self, want: Want, deadline: Option<Instant>) -> Result<(), LinkError> {
        if let Some(ring) = &mut self.ring {
            let spun = self.route == Route::Ring
                && self.spin.until(|| ring.has(want) || ring.heard_knock());
            if (spun && ring.has(want)) || !ring.doze(want) {
                return Ok(());
            }
        }
        self.socket.wait(PollFlags::IN, deadline)?;
        self.ring.iter_mut().for_each(Ring::rise);
        self.socket.fill().map(drop)
    }

    fn offer_ring(&mut self) -> Result<(), LinkError> {
        self.allows_ring = false;
        let Ok(file) = SharedMemory::create("phoenix-ring", ring::WORDS) else { return Ok(()) };
        let Ok(memory) = SharedMemory::map(&file, ring::WORDS) else { return Ok(()) };
        let deadline = Instant::now() + self.sending;
        self.socket.send(Kind::Offer, &[], &[file.as_fd()], deadline)?;
        let key = loop {
            match self.socket.take()? {
                Some((Kind::Acceptance, key)) => break Key::try_from(Secret::new(key.to_vec())),
                Some(_) => return Err(MALFORMED),
                None => self.wait(Want::Record, Some(deadline))?,
            }
        };
        self.ring = key.ok().map(|key| Ring::new(memory, &key, Side::Caller));
        Ok(())
    }

    /// This side makes the key, since a caller may be a fresh fork, whose generator is slow to seed.
    fn accept_ring(&mut self) -> Result<(), LinkError> {
        let file = self.socket.enclosed.pop().filter(|_| self.allows_ring);
        let memory = file.map(|file| SharedMemory::map(file, ring::WORDS));
        let key = Key::generate();
        self.ring = memory.and_then(Result::ok).map(|it| Ring::new(it, &key, Side::Callee));
        let key = if self.ring.is_some() { key.expose() } else { &[] };
        self.socket.send(Kind::Acceptance, key, &[], Instant::now() + self.sending)
    }
}

impl AsFd for Line {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Deref for Message {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Line").field("route", &self.route).finish_non_exhaustive()
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Message(..)")
    }
}
