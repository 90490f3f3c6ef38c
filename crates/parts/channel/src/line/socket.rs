//! A line's frames on its socket: a version byte, a kind byte, the length in 4 bytes, and the body.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use notation::{Format, Size};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::rpc::buffer::{Buffer, wipe};
use crate::rpc::wire::{LinkError, MALFORMED, within};
use crate::unix::{receive_with, send_with};

pub(super) struct Socket {
    stream: UnixStream,
    pub(super) limit: Size,
    /// Its first `staged` bytes are received and not yet handed out. All others are zero.
    stage: Buffer,
    staged: usize,
    /// A frame whose header has come, and how much of its body has.
    arriving: Option<(Kind, Buffer, usize)>,
    pub(super) enclosed: Vec<OwnedFd>,
    pub(super) watched: Option<OwnedFd>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Message = 0,
    /// Wakes the peer to look at the ring.
    Bell = 1,
    /// A ring's memory is enclosed.
    Offer = 2,
    /// That ring's key, or nothing for a refusal.
    Acceptance = 3,
}

const FORMAT: Format = Format::new("frame", 1);
const HEADER: usize = 6;
/// A frame up to this size takes one system call on each side.
const STAGE: usize = 16 << 10;
const KEY: usize = 32;
const MOST_ENCLOSED: usize = 4;

impl Socket {
    pub(super) fn new(stream: UnixStream, limit: Size) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        let (stage, enclosed) = (Buffer::zeroed(STAGE), Vec::new());
        Ok(Self { stream, limit, stage, staged: 0, arriving: None, enclosed, watched: None })
    }

    pub(super) fn send(
        &self,
        kind: Kind,
        body: &[u8],
        mut enclosed: &[BorrowedFd<'_>],
        deadline: Instant,
    ) -> Result<(), LinkError> {
        let (start, rest) = body.split_at(body.len().min(STAGE - HEADER));
        let mut first = Buffer::zeroed(HEADER + start.len());
        first[..HEADER].copy_from_slice(&header(kind, body.len()));
        first[HEADER..].copy_from_slice(start);
        for mut bytes in [&first[..], rest] {
            while !bytes.is_empty() {
                match send_with(&self.stream, bytes, enclosed) {
                    Ok(length) => (bytes, enclosed) = (&bytes[length..], &[]),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        self.wait(PollFlags::OUT, Some(deadline))?;
                    }
                    Err(error) => return Err(error.into()),
                }
            }
        }
        Ok(())
    }

    /// If it cannot be sent, the peer is gone or has bells waiting already.
    pub(super) fn ring_bell(&self) {
        _ = send_with(&self.stream, &header(Kind::Bell, 0), &[]);
    }

    /// Reads once, and returns whether anything came. Call it only after `take` gave nothing.
    pub(super) fn fill(&mut self) -> Result<bool, LinkError> {
        let (room, filled) = match &mut self.arriving {
            Some((_, body, filled)) => (&mut body[*filled..], filled),
            None => (&mut self.stage[self.staged..], &mut self.staged),
        };
        match receive_with(&self.stream, room, &mut self.enclosed) {
            Ok(0) => Err(LinkError::Closed),
            Ok(length) => {
                *filled += length;
                self.enclosed.truncate(MOST_ENCLOSED);
                Ok(true)
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// The next whole frame that is not a bell, from what has been read.
    pub(super) fn take(&mut self) -> Result<Option<(Kind, Buffer)>, LinkError> {
        while self.arriving.is_none() {
            let staged = &mut self.stage[..self.staged];
            let Some((header, rest)) = staged.split_first_chunk::<HEADER>() else { break };
            FORMAT.body(header)?;
            let [_, kind, length @ ..] = *header;
            let found = u32::from_be_bytes(length) as usize;
            let kind = match (kind, found) {
                (0, _) if within(self.limit, found).is_none() => {
                    return Err(LinkError::TooLarge { found, limit: self.limit });
                }
                (0, _) => Kind::Message,
                (1, 0) => Kind::Bell,
                (2, 0) => Kind::Offer,
                (3, 0 | KEY) => Kind::Acceptance,
                _ => return Err(MALFORMED),
            };
            let (mut body, filled) = (Buffer::zeroed(found), found.min(rest.len()));
            body[..filled].copy_from_slice(&rest[..filled]);
            staged.copy_within(HEADER + filled.., 0);
            self.staged -= HEADER + filled;
            wipe(&mut staged[self.staged..]);
            self.arriving = (kind != Kind::Bell).then_some((kind, body, filled));
        }
        let whole = self.arriving.take_if(|(_, body, filled)| *filled == body.len());
        Ok(whole.map(|(kind, body, _)| (kind, body)))
    }

    pub(super) fn wait(&self, on: PollFlags, deadline: Option<Instant>) -> Result<(), LinkError> {
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            return match self.poll(on, left) {
                Err(Errno::INTR) => continue,
                Err(error) => Err(LinkError::Io(error.into())),
                Ok([true, _]) => Ok(()),
                Ok([_, true]) => Err(LinkError::Closed),
                Ok(_) => Err(LinkError::Io(ErrorKind::TimedOut.into())),
            };
        }
    }

    pub(super) fn peer_is_gone(&self) -> bool {
        self.poll(PollFlags::RDHUP, Some(Duration::ZERO)).is_ok_and(|ready| ready.contains(&true))
    }

    /// Whether the socket is ready, and whether the watched process has ended.
    fn poll(&self, on: PollFlags, patience: Option<Duration>) -> Result<[bool; 2], Errno> {
        let watched = self.watched.as_ref().map_or(self.stream.as_fd(), AsFd::as_fd);
        let mut both = [PollFd::new(&self.stream, on), PollFd::new(&watched, PollFlags::IN)];
        let patience = patience.and_then(|patience| Timespec::try_from(patience).ok());
        poll(&mut both[..1 + usize::from(self.watched.is_some())], patience.as_ref())?;
        Ok(both.map(|one| !one.revents().is_empty()))
    }
}

fn header(kind: Kind, length: usize) -> [u8; HEADER] {
    let [a, b, c, d] = u32::try_from(length).unwrap_or(u32::MAX).to_be_bytes();
    [FORMAT.version(), kind as u8, a, b, c, d]
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
