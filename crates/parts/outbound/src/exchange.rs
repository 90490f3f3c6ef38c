//! One HTTP/1.1 connection, and one request on it.
//!
//! A connection has no task. Whoever waits for the response or reads its body does the I/O, which
//! saves two trips through the scheduler for each request and gives backpressure for nothing.

use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{Request, Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::time::{Sleep, sleep, timeout};

use crate::connect::{Endpoint, Stream};
use crate::pool::Place;
use crate::relay::Relay;
use crate::upload::{Upload, Watch};
use crate::{Error, Timeouts};

const MAX_HEAD: usize = 64 * 1024;
const MAX_FIELDS: usize = 256;
/// For each direction of one connection.
const MAX_BUFFER: usize = 128 * 1024;
/// How often one poll may go round before the worker's other tasks get a turn.
const MAX_ROUNDS: usize = 8;

pub(crate) struct Connection {
    sender: http1::SendRequest<Upload>,
    /// Gone once the connection has ended.
    driver: Option<http1::Connection<TokioIo<Stream>, Upload>>,
    relay: Relay,
    timer: Pin<Box<Sleep>>,
}

pub(crate) struct Failed {
    pub(crate) error: Error,
    /// The request, if no byte of it was written.
    pub(crate) unsent: Option<Box<Request<Upload>>>,
}

pub(crate) struct Answered(Response<Incoming>, Watch);

impl Connection {
    pub(crate) async fn open(endpoint: &Endpoint, limit: Duration) -> Result<Box<Self>, Error> {
        let stream = timeout(limit, endpoint.connect()).await.or(Err(Error::ConnectTimeout))??;
        let (sender, driver) = http1::Builder::new()
            .max_buf_size(MAX_BUFFER)
            .max_header_size(MAX_HEAD)
            .max_headers(MAX_FIELDS)
            // A proxy may unfold them instead of failing (RFC 9112, sections 5.1 and 5.2).
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .handshake(TokioIo::new(stream))
            .await
            .or(Err(Error::Closed))?;
        let timer = Box::pin(sleep(Duration::MAX));
        Ok(Box::new(Self { sender, driver: Some(driver), relay: Relay::new(), timer }))
    }

    /// Whether it is open and between requests.
    pub(crate) fn is_idle(&mut self) -> bool {
        self.drive();
        self.driver.is_some() && self.sender.is_ready()
    }

    pub(crate) async fn exchange(
        &mut self,
        request: Request<Upload>,
        timeouts: Timeouts,
    ) -> Result<Answered, Failed> {
        let mut watch = request.body().watch();
        let mut response = pin!(self.sender.try_send_request(request));
        let mut check = |timer: Pin<&mut Sleep>, cx: &mut Context<'_>| {
            let Poll::Ready(result) = response.as_mut().poll(cx) else {
                let error = ready!(watch.poll_stalled(timer, cx, timeouts.response, timeouts.idle));
                return Poll::Ready(Err(Failed { error, unsent: None }));
            };
            Poll::Ready(result.map_err(|mut failed| Failed {
                error: watch.blame(failed.error()),
                unsent: failed.take_message().map(Box::new),
            }))
        };
        let response = poll_fn(|cx| self.poll_until(cx, &mut check)).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            return Err(Failed { error: Error::Malformed, unsent: None });
        }
        watch.restart();
        Ok(Answered(response, watch))
    }

    pub(crate) fn stream(
        mut self: Box<Self>,
        Answered(mut response, watch): Answered,
        place: Place,
        timeouts: Timeouts,
    ) -> Response<ResponseBody> {
        // The length of such a response is not what the field says (RFC 9112, section 6.3).
        if response.headers().contains_key(TRANSFER_ENCODING) {
            response.headers_mut().remove(CONTENT_LENGTH);
        }
        // A small response has arrived whole by now.
        let source = if self.is_idle() {
            place.keep(self);
            None
        } else {
            Some((self, place))
        };
        response.map(|incoming| ResponseBody { incoming, source, watch, idle: timeouts.idle })
    }

    /// Does the connection's I/O until `check` is ready.
    fn poll_until<T>(
        &mut self,
        cx: &Context<'_>,
        mut check: impl FnMut(Pin<&mut Sleep>, &mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        for _ in 0..MAX_ROUNDS {
            self.drive();
            let checked = check(self.timer.as_mut(), &mut self.relay.context());
            if checked.is_ready() || self.relay.wait(cx.waker()) {
                return checked;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn drive(&mut self) {
        // hyper hands an error to the request or body that it concerns.
        if self.relay.take_woken()
            && let Some(driver) = &mut self.driver
            && driver.poll_without_shutdown(&mut self.relay.context()).is_ready()
        {
            self.driver = None;
        }
    }
}

/// A response's body and trailers. It reads from the origin only as fast as it is read itself.
/// A body that the origin cuts short ends with an error.
pub struct ResponseBody {
    incoming: Incoming,
    /// Gone once all of the body is in `incoming`.
    source: Option<(Box<Connection>, Place)>,
    watch: Watch,
    idle: Duration,
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let Self { incoming, source, watch, idle } = self.get_mut();
        let Some((connection, _)) = source else {
            return Pin::new(incoming).poll_frame(cx).map_err(|error| watch.blame(&error));
        };
        let frame = ready!(connection.poll_until(cx, |timer, cx| {
            match Pin::new(&mut *incoming).poll_frame(cx) {
                Poll::Pending => watch.poll_stalled(timer, cx, *idle, *idle).map(|e| Some(Err(e))),
                ready => ready.map_err(|error| watch.blame(&error)),
            }
        }));
        watch.restart();
        if matches!(frame, Some(Err(_))) {
            *source = None;
        } else if let Some((connection, place)) = source.take_if(|(open, _)| open.is_idle()) {
            place.keep(connection);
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
