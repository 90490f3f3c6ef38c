//! Frames, read and written in batches.
//!
//! A frame is a version byte, a kind byte, the call's number in 8 bytes, the payload's length in 4,
//! and the payload. A call's payload starts with its method, behind one byte of length.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use notation::{Format, FormatError, Size};
use tokio::io::ReadBuf;

use super::Stream;
use super::buffer::{Buffer, IDLE_CAPACITY, wipe};

/// Why a link ended.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("the peer closed the link")]
    Closed,
    #[error(transparent)]
    Io(io::Error),
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error("the peer sent a message of {found} bytes, but the limit is {limit}")]
    TooLarge { found: usize, limit: Size },
    #[error("the memory that is shared with the peer was tampered with")]
    Tampered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Call = 0,
    Reply = 1,
    /// In place of a reply: its payload is text.
    Failure = 2,
}

pub(super) struct Frame {
    pub(super) kind: Kind,
    pub(super) id: u64,
    pub(super) payload: Buffer,
}

pub(super) struct Wire<S> {
    stream: S,
    limit: Size,
    /// Bytes `start..end` are received and not yet handed out. All others are zero.
    inbox: Buffer,
    start: usize,
    end: usize,
    pub(super) outbox: Buffer,
    sent: usize,
}

const FORMAT: Format = Format::new("frame", 1);
pub(crate) const MALFORMED: LinkError = LinkError::Format(FormatError::Malformed { name: "frame" });
pub(super) const HEADER: usize = 14;

/// How many bytes one link may have waiting, in either direction.
pub(super) fn backlog(limit: Size) -> usize {
    limit.as_usize().saturating_mul(2).max(4 << 20)
}

pub(super) fn header(kind: Kind, id: u64, length: u32) -> [u8; HEADER] {
    let mut header = [0; HEADER];
    header[..2].copy_from_slice(&[FORMAT.version(), kind as u8]);
    header[2..10].copy_from_slice(&id.to_be_bytes());
    header[10..].copy_from_slice(&length.to_be_bytes());
    header
}

/// The length for a header, if it is allowed.
pub(crate) fn within(limit: Size, length: usize) -> Option<u32> {
    u32::try_from(length).ok().filter(|_| length <= limit.as_usize())
}

impl<S: Stream> Wire<S> {
    pub(super) fn new(stream: S, limit: Size) -> Self {
        let inbox = Buffer::zeroed(IDLE_CAPACITY);
        Self { stream, limit, inbox, start: 0, end: 0, outbox: Buffer::default(), sent: 0 }
    }

    pub(super) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, LinkError>> {
        loop {
            if let Some(frame) = self.take_frame()? {
                return Poll::Ready(Ok(frame));
            }
            self.make_room();
            let mut room = ReadBuf::new(&mut self.inbox[self.end..]);
            ready!(Pin::new(&mut self.stream).poll_read(cx, &mut room))?;
            match room.filled().len() {
                0 => return Poll::Ready(Err(LinkError::Closed)),
                length => self.end += length,
            }
        }
    }

    /// Ready once the outbox is empty.
    pub(super) fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), LinkError>> {
        if self.outbox.is_empty() {
            return Poll::Ready(Ok(()));
        }
        while self.sent < self.outbox.len() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.outbox[self.sent..]))? {
                0 => return Poll::Ready(Err(LinkError::Closed)),
                length => self.sent += length,
            }
        }
        ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
        self.outbox.truncate(0);
        self.sent = 0;
        Poll::Ready(Ok(()))
    }

    fn take_frame(&mut self) -> Result<Option<Frame>, LinkError> {
        let received = &mut self.inbox[self.start..self.end];
        let Some((header, rest)) = received.split_first_chunk::<HEADER>() else { return Ok(None) };
        FORMAT.body(header)?;
        let [_, kind, id @ .., a, b, c, d] = *header;
        let kinds = [Kind::Call, Kind::Reply, Kind::Failure];
        let kind = *kinds.get(usize::from(kind)).ok_or(MALFORMED)?;
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        within(self.limit, length)
            .ok_or(LinkError::TooLarge { found: length, limit: self.limit })?;
        let Some(payload) = rest.get(..length) else { return Ok(None) };
        let frame = Frame { kind, id: u64::from_be_bytes(id), payload: payload.into() };
        wipe(&mut received[..HEADER + length]);
        self.start += HEADER + length;
        Ok(Some(frame))
    }

    /// The inbox grows with the bytes that arrive, never with the length that a header claims.
    fn make_room(&mut self) {
        let held = self.end - self.start;
        if held == 0 {
            if self.inbox.len() > IDLE_CAPACITY {
                self.inbox = Buffer::zeroed(IDLE_CAPACITY);
            }
            (self.start, self.end) = (0, 0);
        } else if self.end == self.inbox.len() {
            let whole_frame = self.limit.as_usize().saturating_add(HEADER);
            let mut inbox = Buffer::zeroed((2 * held).min(whole_frame).max(IDLE_CAPACITY));
            inbox[..held].copy_from_slice(&self.inbox[self.start..]);
            (self.inbox, self.start, self.end) = (inbox, 0, held);
        }
    }
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match error.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => Self::Closed,
            _ => Self::Io(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tokio::io::AsyncWriteExt;

    use super::*;

    /// Returns the payloads, why the link ended, and the inbox at that moment.
    fn receive(bytes: Vec<u8>, step: usize) -> (Vec<Vec<u8>>, LinkError, Vec<u8>) {
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            let (mut peer, stream) = tokio::io::duplex(step);
            tokio::spawn(async move { peer.write_all(&bytes).await });
            let (mut wire, mut payloads) = (Wire::new(stream, Size(100_000)), Vec::new());
            loop {
                match poll_fn(|cx| wire.poll_frame(cx)).await {
                    Ok(frame) => payloads.push(frame.payload.to_vec()),
                    Err(error) => return (payloads, error, wire.inbox.to_vec()),
                }
            }
        })
    }

    fn frame(payload: &[u8]) -> Vec<u8> {
        [&header(Kind::Reply, 7, payload.len().try_into().unwrap()), payload].concat()
    }

    #[test]
    fn a_frame_is_refused_by_its_header_alone() {
        let refusal = |header: &[u8]| receive(header.to_vec(), 64).1.to_string();
        assert!(refusal(&header(Kind::Call, 1, 100_001)).contains("100001 bytes, but the limit"));
        assert!(refusal(b"GET / HTTP/1.1\r\n").contains("format version 71"));
        assert!(refusal(&[1, 9, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]).contains("damaged"));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn frames_arrive_whole_however_they_are_split_and_leave_no_copy(
            lengths in vec(prop_oneof![0..40usize, 30_000..=100_000usize, Just(100_000)], 1..6),
            step in prop_oneof![100..300usize, 30_000..200_000usize],
        ) {
            let sent: Vec<_> = (1..).zip(lengths).map(|(byte, length)| vec![byte; length]).collect();
            let bytes = sent.iter().flat_map(|payload| frame(payload)).collect();
            let (received, end, inbox) = receive(bytes, step);
            prop_assert!(received == sent && matches!(end, LinkError::Closed));
            prop_assert!(inbox.iter().all(|&byte| byte == 0));
        }
    }
}
