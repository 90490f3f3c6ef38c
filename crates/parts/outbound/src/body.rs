//! A response's body, and what it keeps open.

use std::fmt;
use std::io::Cursor;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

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
pub struct ResponseBody {
    incoming: Incoming,
    carrier: Carrier,
    place: Option<Place>,
    watch: Watch,
    idle: Duration,
}

/// What the rest of a response comes over.
pub(crate) enum Carrier {
    Http1 {
        origin: usize,
        connection: Box<Connection>,
    },
    Http2 {
        _share: Arc<Link>,
        timer: Pin<Box<Sleep>>,
    },
    Switched(Box<Connection>),
    /// There is no more to come.
    Done,
}

impl ResponseBody {
    pub(crate) fn new(
        incoming: Incoming,
        carrier: Carrier,
        place: Place,
        mut watch: Watch,
        idle: Duration,
    ) -> Self {
        watch.restart();
        let mut body = Self { incoming, carrier, place: Some(place), watch, idle };
        // A small response has arrived whole by now.
        body.give_back_if_idle();
        body
    }

    /// After a 101 response, the connection to the origin. It no longer counts as a request in
    /// flight, and has no timeout.
    pub fn into_tunnel(self) -> Option<impl AsyncRead + AsyncWrite + Send + Unpin + use<>> {
        let Carrier::Switched(connection) = self.carrier else { return None };
        let (stream, early) = connection.into_stream()?;
        let (reader, writer) = tokio::io::split(stream);
        Some(tokio::io::join(Cursor::new(early).chain(reader), writer))
    }

    fn give_back_if_idle(&mut self) {
        if let Carrier::Http1 { connection, .. } = &mut self.carrier
            && connection.is_idle()
            && let Carrier::Http1 { origin, connection } =
                std::mem::replace(&mut self.carrier, Carrier::Done)
            && let Some(place) = self.place.take()
        {
            place.keep(origin, connection);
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
        let Self { incoming, carrier, watch, idle, .. } = &mut *self;
        let mut next = |timer: Option<Pin<&mut Sleep>>, cx: &mut Context<'_>| match (
            Pin::new(&mut *incoming).poll_frame(cx),
            timer,
        ) {
            (Poll::Pending, Some(timer)) => {
                watch.poll_stalled(timer, cx, *idle, *idle).map(|error| Some(Err(error)))
            }
            (polled, _) => polled.map_err(|error| watch.blame(&error)),
        };
        let frame = ready!(match carrier {
            Carrier::Http1 { connection, .. } =>
                connection.poll_until(cx, |timer, cx| next(Some(timer), cx)),
            Carrier::Http2 { timer, .. } => next(Some(timer.as_mut()), cx),
            Carrier::Switched(_) | Carrier::Done => next(None, cx),
        });
        self.watch.restart();
        match frame {
            Some(Err(_)) => (self.carrier, self.place) = (Carrier::Done, None),
            _ => self.give_back_if_idle(),
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.size_hint()
    }
}

impl fmt::Debug for ResponseBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
