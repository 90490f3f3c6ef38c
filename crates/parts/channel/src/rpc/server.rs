//! The answering side of a link.

use std::fmt;
use std::future::poll_fn;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use notation::{Size, printable};

use super::buffer::Buffer;
use super::wire::{self, Frame, Kind, LinkError, Wire};
use super::{Call, Stream, format};

/// A call that is not yet decoded. Match its [`method`](Self::method) against each
/// [`Call::METHOD`] that this peer may use.
pub struct Request {
    payload: Buffer,
    body: usize,
}

pub struct Response {
    kind: Kind,
    payload: Buffer,
}

pub(super) const MOST_CALLS: usize = 16_384;

/// After this much work, replies go out and other links get their turn. The caller can then work
/// on the first replies of a long batch while the last are being made.
const TURN: Duration = Duration::from_micros(500);

/// Answers calls until the peer hangs up, which is `Ok`. `limit` bounds each request and reply.
///
/// The handler's futures run concurrently inside this one, and are dropped with the link. Work
/// that blocks, or that must not be cut short, belongs in a task that the handler awaits.
pub async fn serve<F: Future<Output = Response>>(
    stream: impl Stream,
    limit: Size,
    mut handler: impl FnMut(Request) -> F,
) -> Result<(), LinkError> {
    let mut wire = Wire::new(stream, limit);
    let mut running = FuturesUnordered::new();
    let mut held = 0;
    let backlog = wire::backlog(limit);
    let end = poll_fn(|cx| -> Poll<Result<(), LinkError>> {
        let started = Instant::now();
        while started.elapsed() < TURN {
            // A peer that does not read its replies gets no more work done.
            if wire.outbox.len() > backlog && wire.poll_send(cx)?.is_pending() {
                return Poll::Pending;
            }
            if let Poll::Ready(Some((id, size, response))) = running.poll_next_unpin(cx) {
                held -= size;
                Response::write(response, id, limit, &mut wire.outbox);
                continue;
            }
            let Poll::Ready(frame) = wire.poll_frame(cx)? else {
                _ = wire.poll_send(cx)?;
                return Poll::Pending;
            };
            let (id, size) = (frame.id, frame.payload.len());
            let request = Request::new(frame)?;
            if running.len() < MOST_CALLS && held + size <= backlog {
                held += size;
                running.push(handler(request).map(move |response| (id, size, response)));
            } else {
                Response::failure("too many calls in flight").write(id, limit, &mut wire.outbox);
            }
        }
        _ = wire.poll_send(cx)?;
        cx.waker().wake_by_ref();
        Poll::Pending
    });
    match end.await {
        Err(LinkError::Closed) => Ok(()),
        other => other,
    }
}

impl Request {
    fn new(Frame { kind, payload, .. }: Frame) -> Result<Self, LinkError> {
        match payload.first().map(|&length| 1 + usize::from(length)) {
            Some(body) if kind == Kind::Call && body <= payload.len() => Ok(Self { payload, body }),
            _ => Err(wire::MALFORMED),
        }
    }

    pub fn method(&self) -> &str {
        std::str::from_utf8(&self.payload[1..self.body]).unwrap_or_default()
    }

    /// Decodes the call, runs `work`, and encodes its reply. The caller sees the text of an error.
    pub async fn answer<C: Call, F>(self, work: impl FnOnce(C) -> F) -> Response
    where
        F: Future<Output = Result<C::Reply, String>>,
    {
        let call = match self.decode() {
            Ok(call) => call,
            Err(response) => return response,
        };
        Response::of::<C>(work(call).await)
    }

    /// [`answer`](Self::answer), for work that does not wait.
    pub fn answer_now<C: Call>(self, work: impl FnOnce(C) -> Result<C::Reply, String>) -> Response {
        match self.decode() {
            Ok(call) => Response::of::<C>(work(call)),
            Err(response) => response,
        }
    }

    /// The response to a method that does not exist, or not for this peer.
    pub fn unknown(self) -> Response {
        Response::failure(format!("there is no method `{}` here", printable(self.method())))
    }

    fn decode<C: Call>(self) -> Result<C, Response> {
        if self.method() != C::METHOD {
            return Err(self.unknown());
        }
        let call = format::<C>().decode(&self.payload[self.body..]);
        call.map_err(|error| Response::failure(format!("{}: {error}", C::METHOD)))
    }
}

impl Response {
    pub fn failure(cause: impl fmt::Display) -> Self {
        Self { kind: Kind::Failure, payload: cause.to_string().as_bytes().into() }
    }

    fn of<C: Call>(result: Result<C::Reply, String>) -> Self {
        let mut payload = Buffer::default();
        match result.map(|reply| payload.encode(format::<C>(), &reply)) {
            Ok(Ok(())) => Self { kind: Kind::Reply, payload },
            Ok(Err(_)) => Self::failure("the reply cannot be encoded"),
            Err(cause) => Self::failure(cause),
        }
    }

    fn write(mut self, id: u64, limit: Size, to: &mut Buffer) {
        let found = self.payload.len();
        if self.kind == Kind::Reply && wire::within(limit, found).is_none() {
            self = Self::failure(format!("the reply has {found} bytes, but the limit is {limit}"));
        }
        let length = u32::try_from(self.payload.len().min(limit.as_usize())).unwrap_or(u32::MAX);
        to.extend(&wire::header(self.kind, id, length));
        to.extend(&self.payload[..length as usize]);
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("method", &self.method()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Response").field("kind", &self.kind).finish_non_exhaustive()
    }
}
