//! One HTTP/1.1 connection, and one request on it.
//!
//! A connection has no task. Whoever waits for the response or reads its body does the I/O, which
//! saves two trips through the scheduler for each request and gives backpressure for nothing.
//! hyper's client would put channels between the two, and needs its own copy of each request's head.

mod fields;
mod reader;
mod writer;

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Method, Response, Version};
use http_body::{Frame, SizeHint};
pub use reader::Reader;
use tokio::io::AsyncReadExt;
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, Sleep, sleep};
use writer::Writer;

use crate::connect::{Endpoint, Stream};
use crate::head::Head;
use crate::upload::{Upload, Watch};
use crate::{Error, Timeouts};

pub(crate) const MAX_HEAD: u32 = 64 * 1024;

pub(crate) struct Connection {
    stream: Stream,
    writer: Writer,
    reader: Reader,
    /// When the origin has said that it is about to close it.
    expires: Option<Instant>,
    timer: Pin<Box<Sleep>>,
}

impl Connection {
    pub(crate) async fn open(endpoint: &Endpoint) -> Result<Box<Self>, Error> {
        Ok(Box::new(Self {
            stream: endpoint.connect(Version::HTTP_11).await?,
            writer: Writer::default(),
            reader: Reader::default(),
            expires: None,
            timer: Box::pin(sleep(Duration::MAX)),
        }))
    }

    /// The connection, if both messages are complete and another request may follow them.
    pub(crate) fn into_idle(mut self: Box<Self>) -> Option<Box<Self>> {
        self.reader.rest();
        (self.writer.is_done() && self.reader.is_between_responses()).then_some(self)
    }

    /// Whatever an idle connection has to read, be it the end, is no answer to the next request.
    pub(crate) fn is_reusable(&mut self) -> bool {
        self.expires.is_none_or(|expires| Instant::now() < expires)
            && unconstrained(self.stream.read(&mut [0])).now_or_never().is_none()
    }

    /// Returns the response's head. The rest comes from [`poll_frame`](Self::poll_frame).
    pub(crate) fn exchange<'a>(
        &'a mut self,
        head: &Head<'_>,
        body: Upload,
        watch: &'a mut Watch,
        timeouts: &'a Timeouts,
    ) -> impl Future<Output = Result<Response<()>, Error>> + use<'a> {
        self.writer.start(head, body);
        let is_head = head.method() == Method::HEAD;
        poll_fn(move |cx| {
            let patience = (timeouts.response, timeouts.idle);
            let response =
                ready!(self.poll_until(cx, watch, patience, |reader| reader.head(is_head)))?;
            self.expires = self.reader.time_to_reuse().map(|time| Instant::now() + time);
            Poll::Ready(Ok(response))
        })
    }

    pub(crate) fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
        watch: &mut Watch,
        idle: Duration,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        self.poll_until(cx, watch, (idle, idle), Reader::frame).map(Result::transpose)
    }

    /// The body, if all of it came with the head and nothing is left to send.
    pub(crate) fn take_whole_body(&mut self) -> Option<Bytes> {
        self.writer.is_done().then(|| self.reader.take_whole_body())?
    }

    pub(crate) fn size_hint(&self) -> SizeHint {
        self.reader.remaining().map(SizeHint::with_exact).unwrap_or_default()
    }

    /// After a 101 response: the stream, and what was read from it beyond that response.
    pub(crate) fn into_stream(self) -> (Stream, Bytes) {
        (self.stream, self.reader.into_unread())
    }

    /// Sends and receives until `read` has enough, or one side has stalled for its time.
    fn poll_until<T>(
        &mut self,
        cx: &mut Context<'_>,
        watch: &mut Watch,
        (for_origin, for_visitor): (Duration, Duration),
        mut read: impl FnMut(&mut Reader) -> Poll<Result<T, Error>>,
    ) -> Poll<Result<T, Error>> {
        if let Poll::Ready(Err(error)) = self.writer.poll(cx, &mut self.stream) {
            return Poll::Ready(Err(watch.visitors_fault().unwrap_or(error)));
        }
        loop {
            if let Poll::Ready(outcome) = read(&mut self.reader) {
                return Poll::Ready(outcome);
            }
            let received = pin!(self.stream.read_buf(self.reader.room())).poll(cx);
            match received {
                Poll::Ready(Ok(0)) => self.reader.close()?,
                Poll::Ready(Ok(_)) => {}
                Poll::Ready(Err(_)) => return Poll::Ready(Err(Error::Closed)),
                Poll::Pending => {
                    let timer = self.timer.as_mut();
                    return watch.poll_stalled(timer, cx, for_origin, for_visitor).map(Err);
                }
            }
        }
    }
}
