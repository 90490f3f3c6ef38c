//! Sends a request: its head, then its body at the pace of the slower side (RFC 9112).

use std::io::{IoSlice, Write};
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http::header::{
    AUTHORIZATION, CACHE_CONTROL, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE,
    HOST, MAX_FORWARDS, SET_COOKIE, TE, TRAILER, TRANSFER_ENCODING,
};
use http::{HeaderMap, HeaderName, HeaderValue};
use http_body::{Body, Frame};
use tokio::io::AsyncWrite;

use crate::Error;
use crate::connect::Stream;
use crate::head::{Head, Length};
use crate::upload::Upload;

/// Pieces are copied together up to this size, so that a small request takes one system call.
const GATHER: usize = 8 * 1024;
/// An origin acts on these before it reads the body (RFC 9110, section 6.5.1).
const NO_TRAILERS: [HeaderName; 12] = [
    AUTHORIZATION,
    CACHE_CONTROL,
    CONTENT_ENCODING,
    CONTENT_LENGTH,
    CONTENT_RANGE,
    CONTENT_TYPE,
    HOST,
    MAX_FORWARDS,
    SET_COOKIE,
    TE,
    TRAILER,
    TRANSFER_ENCODING,
];

#[derive(Default)]
pub(super) struct Writer {
    /// To be sent from `written` on, then `piece`, then `after`.
    gathered: Vec<u8>,
    written: usize,
    piece: Bytes,
    after: &'static [u8],
    /// Until its end has been gathered.
    body: Option<(Upload, Framing)>,
    state: State,
}

#[derive(Default, PartialEq, Eq)]
enum State {
    Sending,
    #[default]
    Done,
    /// The origin takes no more. It may still have answered, say with 413.
    Refused,
}

enum Framing {
    Remaining(u64),
    /// With the names that the head's `Trailer` lists.
    Chunks(Vec<HeaderName>),
}

impl Writer {
    pub(super) fn start(&mut self, head: &Head<'_>, body: Upload) {
        let text = &mut self.gathered;
        text.extend_from_slice(head.method().as_str().as_bytes());
        text.push(b' ');
        text.extend_from_slice(head.target().as_str().as_bytes());
        text.extend_from_slice(b" HTTP/1.1\r\n");
        head.each_field(|name, value| write_field(text, name, value));
        text.extend_from_slice(b"\r\n");
        self.body = match head.length() {
            Length::Unstated | Length::Exact(0) => None,
            Length::Exact(length) => Some((body, Framing::Remaining(length))),
            Length::Chunks => Some((body, Framing::Chunks(head.trailers()))),
        };
        self.state = State::Sending;
    }

    pub(super) fn is_done(&self) -> bool {
        self.state == State::Done
    }

    /// Ready when there is no more to send. An error is the body's.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut Stream,
    ) -> Poll<Result<(), Error>> {
        while self.state == State::Sending {
            let has_room = self.piece.is_empty() && self.gathered.len() < GATHER;
            if let Some((body, _)) = self.body.as_mut().filter(|_| has_room)
                && let Poll::Ready(frame) = Pin::new(body).poll_frame(cx)
            {
                self.gather(frame.transpose().or(Err(Error::Closed))?)?;
                continue;
            }
            let stream = Pin::new(&mut *stream);
            let written = match (&self.gathered[self.written..], &self.piece[..]) {
                ([], []) => {
                    match ready!(stream.poll_flush(cx)) {
                        Ok(()) if self.body.is_some() => return Poll::Pending,
                        Ok(()) => self.state = State::Done,
                        Err(_) => self.give_up(),
                    }
                    continue;
                }
                (text, []) => stream.poll_write(cx, text),
                (text, piece) => {
                    stream.poll_write_vectored(cx, &[text, piece, self.after].map(IoSlice::new))
                }
            };
            match ready!(written) {
                Ok(0) | Err(_) => self.give_up(),
                Ok(count) => self.advance(count),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn give_up(&mut self) {
        *self = Self { state: State::Refused, ..Self::default() };
    }

    fn advance(&mut self, count: usize) {
        let of_text = count.min(self.gathered.len() - self.written);
        self.written += of_text;
        if self.written == self.gathered.len() {
            self.gathered.clear();
            self.written = 0;
        }
        let beyond = count - of_text;
        if beyond < self.piece.len() {
            self.piece.advance(beyond);
        } else {
            let after = &mem::take(&mut self.after)[beyond - mem::take(&mut self.piece).len()..];
            self.gathered.extend_from_slice(after);
        }
    }

    /// `None` is the body's end.
    fn gather(&mut self, frame: Option<Frame<Bytes>>) -> Result<(), Error> {
        let Some((_, framing)) = &mut self.body else { return Ok(()) };
        let text = &mut self.gathered;
        let piece = match frame.map(Frame::into_data) {
            Some(Ok(piece)) if piece.is_empty() => return Ok(()),
            Some(Ok(piece)) => piece,
            end => {
                let trailers = end.and_then(|end| end.err()?.into_trailers().ok());
                framing.end(text, &trailers.unwrap_or_default())?;
                self.body = None;
                return Ok(());
            }
        };
        match framing {
            Framing::Remaining(remaining) => {
                *remaining = remaining.checked_sub(piece.len() as u64).ok_or_else(wrong_length)?;
                if *remaining == 0 {
                    self.body = None;
                }
            }
            Framing::Chunks(_) => {
                // Writing to a vector cannot fail.
                let _ = write!(text, "{:X}\r\n", piece.len());
                self.after = b"\r\n";
            }
        }
        if piece.len() < GATHER {
            text.extend_from_slice(&piece);
            text.extend_from_slice(mem::take(&mut self.after));
        } else {
            self.piece = piece;
        }
        Ok(())
    }
}

impl Framing {
    fn end(&self, text: &mut Vec<u8>, trailers: &HeaderMap) -> Result<(), Error> {
        let Self::Chunks(announced) = self else { return Err(wrong_length()) };
        text.extend_from_slice(b"0\r\n");
        for (name, value) in trailers {
            if announced.contains(name) && !NO_TRAILERS.contains(name) {
                write_field(text, name, value);
            }
        }
        text.extend_from_slice(b"\r\n");
        Ok(())
    }
}

fn wrong_length() -> Error {
    Error::VisitorBody("the body is not as long as its Content-Length".into())
}

/// Neither type can hold a line break.
fn write_field(text: &mut Vec<u8>, name: &HeaderName, value: &HeaderValue) {
    text.extend_from_slice(name.as_ref());
    text.extend_from_slice(b": ");
    text.extend_from_slice(value.as_bytes());
    text.extend_from_slice(b"\r\n");
}
