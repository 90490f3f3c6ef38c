//! A response's body, and what it keeps open.

use std::io::Cursor;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, mem};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::time::Sleep;

use crate::Error;
use crate::http1::Connection;
use crate::http2::Link;
use crate::pool::Place;
use crate::upload::Watch;

/// A response's body and trailers. It reads from the origin only as fast as it is read itself.
/// A body that the origin cuts short ends with an error.
pub struct ResponseBody(State);

enum State {
    /// It is empty once it has been read.
    Whole(Bytes),
    Coming(Box<Coming>),
    Failed,
}

struct Coming {
    carrier: Carrier,
    place: Place,
    watch: Watch,
    idle: Duration,
}

/// What the rest of a response comes over.
pub(crate) enum Carrier {
    Http1 { origin: usize, connection: Box<Connection> },
    Http2 { incoming: Incoming, _share: Arc<Link>, timer: Pin<Box<Sleep>> },
    Switched(Box<Connection>),
}

impl ResponseBody {
    pub(crate) fn new(
        mut carrier: Carrier,
        place: Place,
        mut watch: Watch,
        idle: Duration,
    ) -> Self {
        // A small response has arrived whole by now.
        if let Carrier::Http1 { connection, .. } = &mut carrier
            && let Some(whole) = connection.take_whole_body()
        {
            carrier.give_back(place);
            return Self(State::Whole(whole));
        }
        watch.restart();
        Self(State::Coming(Box::new(Coming { carrier, place, watch, idle })))
    }

    /// All of the body, if it came with the head.
    pub fn into_whole(self) -> Result<Bytes, Self> {
        match self.0 {
            State::Whole(bytes) => Ok(bytes),
            State::Coming(_) | State::Failed => Err(self),
        }
    }

    /// After a 101 response, the connection to the origin. It no longer counts as a request in
    /// flight, and has no timeout.
    pub fn into_tunnel(self) -> Option<impl AsyncRead + AsyncWrite + Send + Unpin + use<>> {
        let State::Coming(coming) = self.0 else { return None };
        let Carrier::Switched(connection) = coming.carrier else { return None };
        let (stream, early) = connection.into_stream();
        let (reader, writer) = tokio::io::split(stream);
        Some(tokio::io::join(Cursor::new(early).chain(reader), writer))
    }
}

impl Carrier {
    fn give_back(self, place: Place) {
        if let Self::Http1 { origin, connection } = self
            && let Some(connection) = connection.into_idle()
        {
            place.keep(origin, connection);
        }
    }
}

impl Coming {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let Self { carrier, watch, idle, .. } = self;
        match carrier {
            Carrier::Http1 { connection, .. } => connection.poll_frame(cx, watch, *idle),
            Carrier::Http2 { incoming, timer, .. } => match Pin::new(incoming).poll_frame(cx) {
                Poll::Pending => {
                    watch.poll_stalled(timer.as_mut(), cx, *idle, *idle).map(Err).map(Some)
                }
                polled => polled.map_err(|error| watch.blame(&error)),
            },
            Carrier::Switched(_) => Poll::Ready(None),
        }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let coming = match &mut self.0 {
            State::Whole(bytes) if bytes.is_empty() => return Poll::Ready(None),
            State::Whole(bytes) => return Poll::Ready(Some(Ok(Frame::data(mem::take(bytes))))),
            State::Coming(coming) => coming,
            State::Failed => return Poll::Ready(Some(Err(Error::Closed))),
        };
        let frame = ready!(coming.poll_frame(cx));
        coming.watch.restart();
        if matches!(frame, Some(Err(_))) {
            self.0 = State::Failed;
        } else if (frame.is_none() || self.is_end_stream())
            && let State::Coming(ended) = mem::replace(&mut self.0, State::Whole(Bytes::new()))
        {
            ended.carrier.give_back(ended.place);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            State::Coming(coming) if let Carrier::Http2 { incoming, .. } = &coming.carrier => {
                incoming.is_end_stream()
            }
            _ => self.size_hint().exact() == Some(0),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            State::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            State::Failed => SizeHint::new(),
            State::Coming(coming) => match &coming.carrier {
                Carrier::Http1 { connection, .. } => connection.size_hint(),
                Carrier::Http2 { incoming, .. } => incoming.size_hint(),
                Carrier::Switched(_) => SizeHint::with_exact(0),
            },
        }
    }
}

impl fmt::Debug for ResponseBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
