//! A request's body on its way to the origin, within its size and its time.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tokio::time::{Instant, Sleep};

use crate::connection::Connection;
use crate::head;
use crate::incoming::Incoming;
use crate::refusal::Refusal;

/// What each byte adds to the time that the visitor may take, for a least rate of 500 a second.
const TIME_PER_BYTE: Duration = Duration::from_millis(2);

/// The default is an empty body.
#[derive(Default)]
pub(crate) struct Upload {
    /// What was read and put back.
    ahead: Bytes,
    coming: Option<Box<Coming>>,
}

struct Coming {
    body: Incoming,
    room: u64,
    /// How long the visitor may still keep us waiting. Waiting for the origin does not use it up.
    credit: Duration,
    most_credit: Duration,
    timer: Pin<Box<Sleep>>,
    waiting: bool,
    _token: Arc<()>,
}

impl Upload {
    pub(crate) fn new(
        body: Incoming,
        limit: u64,
        connection: &Connection,
    ) -> Result<Self, Refusal> {
        if body.is_end_stream() {
            return Ok(Self::default());
        }
        if body.size_hint().lower() > limit {
            return Err(Refusal::LargeBody);
        }
        let credit = connection.worker.settings().timeouts.body.0;
        let coming = Coming {
            body,
            room: limit,
            credit,
            most_credit: credit,
            timer: Box::pin(tokio::time::sleep(credit)),
            waiting: false,
            _token: connection.begin_upload(),
        };
        Ok(Self { ahead: Bytes::new(), coming: Some(Box::new(coming)) })
    }

    pub(crate) fn put_back(&mut self, bytes: Bytes) {
        self.ahead = bytes;
    }
}

impl Coming {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) else {
            if !std::mem::replace(&mut self.waiting, true) {
                self.timer.as_mut().reset(Instant::now() + self.credit);
            }
            return self.timer.as_mut().poll(cx).map(|()| Some(Err(Refusal::SlowBody)));
        };
        if std::mem::take(&mut self.waiting) {
            self.credit = self.timer.deadline().saturating_duration_since(Instant::now());
        }
        Poll::Ready(frame.map(|frame| self.admit(frame.map_err(|_| Refusal::Malformed)?)))
    }

    fn admit(&mut self, mut frame: Frame<Bytes>) -> Result<Frame<Bytes>, Refusal> {
        if let Some(trailers) = frame.trailers_mut() {
            head::clean_trailers(trailers);
        }
        let length = frame.data_ref().map_or(0, Bytes::len);
        self.room = self.room.checked_sub(length as u64).ok_or(Refusal::LargeBody)?;
        let earned = TIME_PER_BYTE * u32::try_from(length).unwrap_or(u32::MAX);
        self.credit = (self.credit + earned).min(self.most_credit);
        Ok(frame)
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        if !self.ahead.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.ahead)))));
        }
        let Some(coming) = &mut self.coming else { return Poll::Ready(None) };
        let frame = ready!(coming.poll_frame(cx));
        if frame.as_ref().is_none_or(|frame| frame.is_ok() && coming.body.is_end_stream()) {
            self.coming = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.ahead.is_empty() && self.coming.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.coming.as_ref().map_or(Some(0), |coming| coming.body.size_hint().exact());
        rest.map_or_else(SizeHint::default, |rest| {
            SizeHint::with_exact(rest + self.ahead.len() as u64)
        })
    }
}
