//! A request's body, and the timer that tells a slow visitor from a slow origin.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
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

/// Most requests have no body, and then this allocates nothing.
#[derive(Default)]
pub(crate) struct Upload(Option<(AnyBody, Arc<Mutex<Progress>>)>);

type AnyBody = UnsyncBoxBody<Bytes, BoxError>;

#[derive(Default)]
struct Progress {
    moved: bool,
    awaits_visitor: bool,
    error: Option<BoxError>,
}

/// Follows one exchange, and blames the side that stalls or breaks it.
pub(crate) struct Watch {
    progress: Option<Arc<Mutex<Progress>>>,
    deadline: Option<Instant>,
}

impl Upload {
    pub(crate) fn new<B>(body: B) -> Self
    where
        B: Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let present = !body.is_end_stream();
        Self(present.then(|| (body.map_err(Into::into).boxed_unsync(), Arc::default())))
    }

    pub(crate) fn watch(&self) -> Watch {
        Watch { progress: self.0.as_ref().map(|(_, progress)| progress.clone()), deadline: None }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = &'static str;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let Some((body, progress)) = &mut self.0 else { return Poll::Ready(None) };
        let polled = Pin::new(body).poll_frame(cx);
        let mut progress = progress.lock();
        progress.moved |= polled.is_ready() || !progress.awaits_visitor;
        progress.awaits_visitor = polled.is_pending();
        polled.map_err(|error| {
            progress.error = Some(error);
            "the visitor's body failed"
        })
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), |(body, _)| body.size_hint())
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
        if let Some(progress) = &self.progress {
            let mut progress = progress.lock();
            awaits_visitor = progress.awaits_visitor;
            if mem::take(&mut progress.moved) {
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

    pub(crate) fn blame(&self, error: &hyper::Error) -> Error {
        match self.progress.as_ref().and_then(|progress| progress.lock().error.take()) {
            Some(cause) => Error::VisitorBody(cause),
            None if error.is_body_write_aborted() => {
                Error::VisitorBody("the body is shorter than its Content-Length".into())
            }
            None if error.is_parse() => Error::Malformed,
            None => Error::Closed,
        }
    }
}
