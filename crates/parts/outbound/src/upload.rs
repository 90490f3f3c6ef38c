//! A request's body, which can start again for a while, and the timer that tells a slow visitor
//! from a slow origin.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use parking_lot::Mutex;
use tokio::time::{Instant, Sleep};

use crate::{BoxError, Error};

/// Longer timeouts are cut to this, so that adding one to the time cannot overflow.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
/// How much of a body is kept for another attempt.
const MAX_KEPT_BYTES: usize = 64 * 1024;
const MAX_KEPT_PIECES: usize = 32;

/// The visitor's body. Most requests have none, and then this allocates nothing.
#[derive(Clone, Default)]
pub(crate) struct Source(Option<Arc<Mutex<State>>>);

struct State {
    body: UnsyncBoxBody<Bytes, BoxError>,
    has_ended: bool,
    /// Every piece so far, until there are too many.
    kept: Option<Vec<Bytes>>,
    /// What the latest attempt has still to send of those, last first.
    to_repeat: Vec<Bytes>,
    attempt: u32,
    moved: bool,
    /// With HTTP/2 another task sends the body, and wakes this one when it has moved.
    watcher: Option<Waker>,
    awaits_visitor: bool,
    error: Option<BoxError>,
}

/// The body as one attempt sends it.
pub(crate) struct Upload {
    source: Source,
    attempt: u32,
}

/// Follows one attempt, and blames the side that stalls or breaks it.
pub(crate) struct Watch {
    source: Source,
    deadline: Option<Instant>,
}

impl Source {
    pub(crate) fn new<B>(body: B) -> Self
    where
        B: Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        if body.is_end_stream() {
            return Self(None);
        }
        Self(Some(Arc::new(Mutex::new(State {
            body: body.map_err(Into::into).boxed_unsync(),
            has_ended: false,
            kept: Some(Vec::new()),
            to_repeat: Vec::new(),
            attempt: 0,
            moved: false,
            watcher: None,
            awaits_visitor: false,
            error: None,
        }))))
    }

    pub(crate) fn can_start(&self) -> bool {
        self.0.as_ref().is_none_or(|state| state.lock().kept.is_some())
    }

    /// The body from its first byte, unless some is gone. An earlier attempt gets no more of it.
    pub(crate) fn start(&self) -> Option<Upload> {
        let mut attempt = 0;
        if let Some(state) = &self.0 {
            let mut state = state.lock();
            state.to_repeat = state.kept.as_ref()?.iter().rev().cloned().collect();
            state.attempt += 1;
            state.awaits_visitor = false;
            attempt = state.attempt;
        }
        Some(Upload { source: self.clone(), attempt })
    }
}

impl State {
    fn poll_visitor(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, ()>>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        let Some(frame) = ready!(Pin::new(&mut self.body).poll_frame(cx)) else {
            self.has_ended = true;
            return Poll::Ready(None);
        };
        let data = frame.as_ref().ok().and_then(Frame::data_ref);
        self.kept = self.kept.take().zip(data).and_then(|(mut kept, data)| {
            kept.push(data.clone());
            let size: usize = kept.iter().map(Bytes::len).sum();
            (size <= MAX_KEPT_BYTES && kept.len() <= MAX_KEPT_PIECES).then_some(kept)
        });
        Poll::Ready(Some(frame.map_err(|error| self.error = Some(error))))
    }
}

impl Upload {
    pub(crate) fn watch(&self) -> Watch {
        Watch { source: self.source.clone(), deadline: None }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = &'static str;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let Some(state) = &self.source.0 else { return Poll::Ready(None) };
        let mut state = state.lock();
        if state.attempt != self.attempt {
            return Poll::Ready(Some(Err("a later attempt has the body")));
        }
        let polled = match state.to_repeat.pop() {
            Some(piece) => Poll::Ready(Some(Ok(Frame::data(piece)))),
            None => state.poll_visitor(cx),
        };
        if polled.is_ready() || !state.awaits_visitor {
            state.moved = true;
            if let Some(watcher) = state.watcher.take() {
                watcher.wake();
            }
        }
        state.awaits_visitor = polled.is_pending();
        polled.map_err(|()| "the visitor's body failed")
    }

    fn is_end_stream(&self) -> bool {
        self.source.0.as_ref().is_none_or(|state| {
            let state = state.lock();
            let is_current = state.attempt == self.attempt;
            is_current && state.to_repeat.is_empty() && state.body.is_end_stream()
        })
    }

    fn size_hint(&self) -> SizeHint {
        let Some(state) = &self.source.0 else { return SizeHint::with_exact(0) };
        let state = state.lock();
        let repeated: usize = state.to_repeat.iter().map(Bytes::len).sum();
        let exact = state.body.size_hint().exact();
        exact.map_or_else(SizeHint::new, |rest| {
            SizeHint::with_exact(rest.saturating_add(repeated as u64))
        })
    }
}

impl Watch {
    pub(crate) fn restart(&mut self) {
        self.deadline = None;
    }

    /// Ready once nothing has moved for as long as the side whose turn it is may take.
    pub(crate) fn poll_stalled(
        &mut self,
        mut timer: Pin<&mut Sleep>,
        cx: &mut Context<'_>,
        for_origin: Duration,
        for_visitor: Duration,
    ) -> Poll<Error> {
        let mut awaits_visitor = false;
        if let Some(state) = &self.source.0 {
            let mut state = state.lock();
            awaits_visitor = state.awaits_visitor;
            state.watcher = Some(cx.waker().clone());
            if mem::take(&mut state.moved) {
                self.deadline = None;
            }
        }
        let allowed = if awaits_visitor { for_visitor } else { for_origin };
        let deadline = *self.deadline.get_or_insert_with(|| Instant::now() + allowed.min(LONGEST));
        // A timer that is set too early is left alone until it fires, so a busy connection
        // touches the runtime's timer wheel about once a timeout and not once a request.
        if timer.deadline() > deadline {
            timer.as_mut().reset(deadline);
        }
        loop {
            ready!(timer.as_mut().poll(cx));
            if timer.deadline() == deadline {
                break;
            }
            timer.as_mut().reset(deadline);
        }
        Poll::Ready(if awaits_visitor { Error::VisitorSlow } else { Error::ResponseTimeout })
    }

    /// The error of the visitor's body, if it had one.
    pub(crate) fn visitors_fault(&self) -> Option<Error> {
        self.source.0.as_ref()?.lock().error.take().map(Error::VisitorBody)
    }

    pub(crate) fn blame(&self, error: &hyper::Error) -> Error {
        match self.visitors_fault() {
            Some(fault) => fault,
            None if error.is_body_write_aborted() => {
                Error::VisitorBody("the body is shorter than its Content-Length".into())
            }
            None if error.is_parse() => Error::Malformed,
            None => Error::Closed,
        }
    }
}
