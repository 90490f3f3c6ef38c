//! Messages between a keyserver and a local caller, one call at a time.
//!
//! On a socket each message follows a version byte and its length in four bytes. A call is its
//! method behind one byte of length, then the method's version and CBOR. So is a reply, less the
//! method.

use std::fmt;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use channel::Call;
use notation::{Format, FormatError};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags};
use serde::Serialize;

use super::Refusal;

/// The largest call or reply. It holds the list of a full store.
pub const MESSAGE_LIMIT: usize = 32 << 20;

/// Carries whole messages. Its descriptor turns readable when one may have come.
pub trait Transport: AsFd + fmt::Debug + Send {
    fn send(&mut self, message: &[u8]) -> io::Result<()>;

    /// Fails with [`ErrorKind::WouldBlock`] if no whole message is there, either at once or, with
    /// `wait`, when the time is up. Nothing is lost by that.
    fn receive(&mut self, wait: bool) -> io::Result<&[u8]>;
}

/// A blocking Unix socket, with the timeouts that were set on it. A small message takes one system
/// call to send, and one to receive.
pub struct Socket {
    stream: UnixStream,
    limit: usize,
    outbox: Vec<u8>,
    inbox: Vec<u8>,
    /// How much of the inbox was received, and how much of that was handed out.
    filled: usize,
    taken: usize,
}

/// A call as the keyserver gets it.
pub struct Request<'a> {
    method: &'a str,
    body: &'a [u8],
}

const FRAME: Format = Format::new("frame", 1);
const HEADER: usize = 5;
const FIRST_INBOX: usize = 2048;

const fn format<C: Call>() -> Format {
    Format::new("message", C::VERSION)
}

pub(super) fn encode_call<C: Call>(call: &C, bytes: &mut Vec<u8>) {
    bytes.clear();
    bytes.push(C::METHOD.len().try_into().expect("a method has at most 255 bytes"));
    bytes.extend_from_slice(C::METHOD.as_bytes());
    format::<C>().encode_into(call, bytes);
}

pub(super) fn decode_reply<C: Call>(
    bytes: &[u8],
) -> Result<Result<C::Reply, Refusal>, FormatError> {
    format::<C>().decode(bytes)
}

impl<'a> Request<'a> {
    /// What is not a call has a method that nobody knows.
    pub fn new(message: &'a [u8]) -> Self {
        let parts = message.split_first().and_then(|(&n, rest)| rest.split_at_checked(n.into()));
        let (method, body) = parts.unwrap_or_default();
        Self { method: str::from_utf8(method).unwrap_or_default(), body }
    }

    pub fn method(&self) -> &'a str {
        self.method
    }

    /// Appends the reply to `reply`.
    pub fn answer<C: Call>(
        &self,
        reply: &mut Vec<u8>,
        run: impl FnOnce(C) -> Result<C::Reply, Refusal>,
    ) {
        let call = format::<C>().decode(self.body);
        self.reply(reply, call.map_err(|error| Refusal::Invalid(error.to_string())).and_then(run));
    }

    pub fn refuse(&self, reply: &mut Vec<u8>, refusal: Refusal) {
        self.reply::<()>(reply, Err(refusal));
    }

    /// In the caller's version, so that it can read a refusal of that very version.
    fn reply<T: Serialize>(&self, reply: &mut Vec<u8>, outcome: Result<T, Refusal>) {
        Format::new("message", self.body.first().copied().unwrap_or(1))
            .encode_into(&outcome, reply);
    }
}

impl Socket {
    /// A message longer than `limit` ends the link.
    pub fn new(stream: UnixStream, limit: usize) -> Self {
        let inbox = vec![0; FIRST_INBOX];
        Self { stream, limit, outbox: Vec::new(), inbox, filled: 0, taken: 0 }
    }

    pub fn stream(&self) -> &UnixStream {
        &self.stream
    }

    /// Where the first message in the inbox ends, once its header is there.
    fn end(&self) -> io::Result<Option<usize>> {
        let Some(header @ &[_, a, b, c, d]) = self.inbox[..self.filled].first_chunk::<HEADER>()
        else {
            return Ok(None);
        };
        FRAME.body(header).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
        match u32::from_be_bytes([a, b, c, d]) as usize {
            length if length <= self.limit => Ok(Some(HEADER + length)),
            length => Err(too_long(length, self.limit)),
        }
    }
}

fn too_long(length: usize, limit: usize) -> io::Error {
    let cause = format!("a message has {length} bytes, but the limit is {limit}");
    io::Error::new(ErrorKind::InvalidData, cause)
}

impl Transport for Socket {
    fn send(&mut self, message: &[u8]) -> io::Result<()> {
        let length = u32::try_from(message.len()).ok().filter(|_| message.len() <= MESSAGE_LIMIT);
        let length = length.ok_or_else(|| too_long(message.len(), MESSAGE_LIMIT))?;
        self.outbox.clear();
        self.outbox.push(FRAME.version());
        self.outbox.extend_from_slice(&length.to_be_bytes());
        self.outbox.extend_from_slice(message);
        let mut rest = &self.outbox[..];
        while !rest.is_empty() {
            // A C program does not ignore SIGPIPE.
            let sent = retry_on_intr(|| rustix::net::send(&self.stream, rest, SendFlags::NOSIGNAL));
            rest = &rest[sent?..];
        }
        Ok(())
    }

    fn receive(&mut self, wait: bool) -> io::Result<&[u8]> {
        self.inbox.copy_within(self.taken..self.filled, 0);
        self.filled -= std::mem::take(&mut self.taken);
        let flags = if wait { RecvFlags::empty() } else { RecvFlags::DONTWAIT };
        loop {
            match self.end()? {
                Some(end) if end <= self.filled => {
                    self.taken = end;
                    return Ok(&self.inbox[HEADER..end]);
                }
                // It grows with the bytes that arrive, never with the length that a header claims.
                Some(end) if self.filled == self.inbox.len() => {
                    self.inbox.resize(end.min(16 * self.filled), 0);
                }
                _ => {}
            }
            match rustix::net::recv(&self.stream, &mut self.inbox[self.filled..], flags) {
                Ok((0, _)) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok((length, _)) => self.filled += length,
                Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.stream.fmt(f)
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("method", &self.method).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn messages_arrive_whole_wherever_they_are_cut() {
        let long = vec![7; 3 * FIRST_INBOX];
        let frame = |body: &[u8]| {
            [&[1][..], &u32::try_from(body.len()).unwrap().to_be_bytes(), body].concat()
        };
        let bytes = [frame(&long), frame(b""), frame(b"last")].concat();
        for cut in (0..9).chain([FIRST_INBOX, HEADER + long.len() - 1]) {
            let (mut peer, stream) = UnixStream::pair().unwrap();
            let mut socket = Socket::new(stream, long.len());
            peer.write_all(&bytes[..cut]).unwrap();
            assert_eq!(socket.receive(false).unwrap_err().kind(), ErrorKind::WouldBlock);
            peer.write_all(&bytes[cut..]).unwrap();
            drop(peer);
            for message in [&long[..], b"", b"last"] {
                assert_eq!(socket.receive(true).unwrap(), message);
            }
            assert_eq!(socket.receive(true).unwrap_err().kind(), ErrorKind::UnexpectedEof);
        }
    }

    #[test]
    fn a_frame_is_refused_by_its_header_alone() {
        for (header, cause) in [(b"\x01\0\0\0\x65", "limit is 100"), (b"GET /", "version 71")] {
            let (mut peer, stream) = UnixStream::pair().unwrap();
            peer.write_all(header).unwrap();
            let error = Socket::new(stream, 100).receive(true).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
