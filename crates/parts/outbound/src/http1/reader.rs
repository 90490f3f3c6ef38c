//! Turns an origin's bytes into responses (RFC 9112, sections 6 and 7). It does no I/O.

use std::fmt;
use std::task::Poll;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use http::header::CONTENT_LENGTH;
use http::{Response, StatusCode, Version};
use http_body::Frame;

use super::MAX_HEAD;
use super::fields::{self, Hop};
use crate::Error;

/// The least and most room for one read. In between it is as large as the body has been so far.
const LEAST_READ: usize = 8 * 1024;
const MOST_READ: usize = 128 * 1024;
/// A chunk's size with its extensions.
const MAX_SIZE_LINE: usize = 4096;
/// By how much a body's extensions may outweigh its data.
const MAX_EXTENSIONS: usize = 16 * 1024;
/// 1xx responses and empty lines before the final response.
const MAX_INTERIM: u32 = 10_000;

/// Append to [`room`](Self::room) whenever a call is pending.
#[derive(Default)]
pub struct Reader {
    input: BytesMut,
    /// How much of the body has been given out.
    taken: usize,
    /// How much of its size lines was more than a size needs.
    extensions: usize,
    /// How much of `input` is known not to end a head or trailers.
    searched: usize,
    interim: u32,
    body: Body,
    persists: bool,
    time_to_reuse: Option<Duration>,
}

/// What comes next.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Body {
    #[default]
    Nothing,
    Bytes(u64),
    UntilClosed,
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
}

impl Reader {
    pub fn room(&mut self) -> &mut BytesMut {
        let wanted = match self.body {
            Body::Nothing => 0,
            Body::Bytes(left) => usize::try_from(left).unwrap_or(usize::MAX),
            _ => self.taken,
        };
        // A body that trickles would otherwise get a new buffer for each of its pieces.
        if self.body == Body::Nothing || self.input.capacity() - self.input.len() < LEAST_READ {
            self.input.reserve(wanted.clamp(LEAST_READ, MOST_READ));
        }
        &mut self.input
    }

    /// The origin has ended its side.
    pub fn close(&mut self) -> Result<(), Error> {
        if self.body != Body::UntilClosed {
            return Err(Error::Closed);
        }
        self.body = Body::Nothing;
        Ok(())
    }

    /// The next final response, or a 101. `is_head` is whether it answers a HEAD.
    pub fn head(&mut self, is_head: bool) -> Poll<Result<Response<()>, Error>> {
        loop {
            if self.interim > MAX_INTERIM {
                return Poll::Ready(Err(Error::Malformed));
            }
            let empty_line = match self.input[..] {
                [b'\r'] => return Poll::Pending,
                [b'\r', b'\n', ..] => 2,
                [b'\n', ..] => 1,
                _ => 0,
            };
            if empty_line > 0 {
                self.input.advance(empty_line);
                self.interim += 1;
                continue;
            }
            let Some((mut response, hop)) = self.section(fields::head)? else {
                return Poll::Pending;
            };
            let status = response.status();
            if !status.is_informational() || status == StatusCode::SWITCHING_PROTOCOLS {
                (self.interim, self.taken, self.extensions) = (0, 0, 0);
                self.begin_body(&mut response, &hop, is_head)?;
                return Poll::Ready(Ok(response));
            }
            self.interim += 1;
        }
    }

    /// Section 6.3.
    fn begin_body(
        &mut self,
        response: &mut Response<()>,
        hop: &Hop,
        is_head: bool,
    ) -> Result<(), Error> {
        let (status, is_old) = (response.status().as_u16(), response.version() == Version::HTTP_10);
        let headers = response.headers_mut();
        let is_chunked = hop.has_coding && fields::is_chunked(headers)?;
        if hop.has_coding {
            headers.remove(CONTENT_LENGTH);
        }
        self.body = match (hop.has_coding, hop.has_length) {
            _ if is_head || matches!(status, 101 | 204 | 304) => Body::Nothing,
            (true, _) if is_old => return Err(Error::Malformed),
            (true, _) if is_chunked => Body::ChunkSize,
            (false, true) => match fields::length(headers)? {
                0 => Body::Nothing,
                length => Body::Bytes(length),
            },
            _ => Body::UntilClosed,
        };
        // Whatever sent two kinds of length may disagree with us on where the next response begins.
        let is_last = hop.closes || (hop.has_coding && hop.has_length) || status == 101;
        self.persists = !is_last && (!is_old || hop.keeps_alive) && self.body != Body::UntilClosed;
        self.time_to_reuse = hop.time_to_reuse;
        Ok(())
    }

    /// The next part of the body, or `None` at its end.
    pub fn frame(&mut self) -> Poll<Result<Option<Frame<Bytes>>, Error>> {
        let data = loop {
            match self.body {
                Body::Nothing => return Poll::Ready(Ok(None)),
                _ if self.input.is_empty() => return Poll::Pending,
                Body::UntilClosed => break self.take(u64::MAX).0,
                Body::Bytes(length) => {
                    let (data, left) = self.take(length);
                    self.body = if left == 0 { Body::Nothing } else { Body::Bytes(left) };
                    break data;
                }
                Body::ChunkSize => match self.chunk_size()? {
                    None => return Poll::Pending,
                    Some(0) => self.body = Body::Trailers,
                    Some(size) => self.body = Body::Chunk(size),
                },
                Body::Chunk(size) => {
                    let (data, left) = self.take(size);
                    self.body = if left == 0 { Body::ChunkEnd } else { Body::Chunk(left) };
                    break data;
                }
                Body::ChunkEnd | Body::Trailers if self.input[..] == *b"\r" => {
                    return Poll::Pending;
                }
                Body::ChunkEnd | Body::Trailers if self.input.starts_with(b"\r\n") => {
                    self.input.advance(2);
                    let is_end = self.body == Body::Trailers;
                    self.body = if is_end { Body::Nothing } else { Body::ChunkSize };
                }
                Body::ChunkEnd => return Poll::Ready(Err(Error::Malformed)),
                Body::Trailers => {
                    let Some(trailers) = self.section(fields::trailers)? else {
                        return Poll::Pending;
                    };
                    self.body = Body::Nothing;
                    return Poll::Ready(Ok(Some(Frame::trailers(trailers))));
                }
            }
        };
        Poll::Ready(Ok(Some(Frame::data(data))))
    }

    /// Up to `wanted` bytes, and how many are still wanted.
    fn take(&mut self, wanted: u64) -> (Bytes, u64) {
        let count = usize::try_from(wanted).unwrap_or(usize::MAX).min(self.input.len());
        self.taken = self.taken.saturating_add(count);
        (self.input.split_to(count).freeze(), wanted - count as u64)
    }

    /// Section 7.1. Extensions are dropped.
    fn chunk_size(&mut self) -> Result<Option<u64>, Error> {
        let Some(end) = self.input.iter().take(MAX_SIZE_LINE).position(|&byte| byte == b'\n')
        else {
            return if self.input.len() < MAX_SIZE_LINE { Ok(None) } else { Err(Error::Malformed) };
        };
        let line = self.input[..end].strip_suffix(b"\r").filter(|line| !line.contains(&b'\r'));
        let digits = line.and_then(|line| line.split(|&byte| byte == b';').next());
        let digits = digits.map(<[u8]>::trim_ascii_end).filter(|digits| !digits.is_empty());
        let add = |sum: u64, &digit| {
            sum.checked_mul(16)?.checked_add(char::from(digit).to_digit(16)?.into())
        };
        let size = digits.and_then(|digits| digits.iter().try_fold(0, add));
        self.input.advance(end + 1);
        // A size has up to 16 digits, and then comes `\r`.
        self.extensions += end.saturating_sub(17);
        let is_modest = self.extensions.saturating_sub(self.taken) <= MAX_EXTENSIONS;
        size.filter(|_| is_modest).map(Some).ok_or(Error::Malformed)
    }

    /// Parses lines up to an empty one. After a first try it waits for that line, so an origin that
    /// sends them byte by byte cannot make it start over for each.
    fn section<T>(
        &mut self,
        parse: impl FnOnce(&[u8]) -> Result<Option<(T, usize)>, Error>,
    ) -> Result<Option<T>, Error> {
        let input = &self.input[..self.input.len().min(MAX_HEAD as usize)];
        let news = &input[self.searched.saturating_sub(2)..];
        let has_ended = || {
            news.windows(2).any(|two| two == b"\n\n")
                || news.windows(3).any(|three| three == b"\n\r\n")
        };
        let is_first = self.searched == 0;
        if !input.is_empty() && (is_first || has_ended()) {
            match parse(input)? {
                Some((parsed, size)) => {
                    self.input.advance(size);
                    self.searched = 0;
                    return Ok(Some(parsed));
                }
                None if is_first => {}
                None => return Err(Error::Malformed),
            }
        }
        self.searched = input.len();
        if self.searched < MAX_HEAD as usize { Ok(None) } else { Err(Error::Malformed) }
    }

    pub(super) fn take_whole_body(&mut self) -> Option<Bytes> {
        let length = self.remaining().filter(|&length| length <= self.input.len() as u64)?;
        self.body = Body::Nothing;
        Some(if length == 0 { Bytes::new() } else { self.take(length).0 })
    }

    pub(super) fn remaining(&self) -> Option<u64> {
        match self.body {
            Body::Nothing => Some(0),
            Body::Bytes(length) => Some(length),
            _ => None,
        }
    }

    /// Bytes beyond a response would be taken for the start of the next visitor's.
    pub fn is_between_responses(&self) -> bool {
        self.persists && self.body == Body::Nothing && self.input.is_empty()
    }

    pub(super) fn time_to_reuse(&self) -> Option<Duration> {
        self.time_to_reuse
    }

    /// Gives up a buffer that grew for a large body.
    pub(super) fn rest(&mut self) {
        if self.taken > LEAST_READ {
            self.input = BytesMut::from(&self.input[..]);
        }
    }

    pub(super) fn into_unread(self) -> Bytes {
        self.input.freeze()
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").finish_non_exhaustive()
    }
}
