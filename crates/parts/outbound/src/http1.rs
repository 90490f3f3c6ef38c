//! One HTTP/1.1 connection, and one request on it.
//!
//! A connection has no task. Whoever waits for the response or reads its body does the I/O, which
//! saves two trips through the scheduler for each request and gives backpressure for nothing.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, Request, Response, StatusCode, Version};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, Sleep, sleep};

use crate::connect::{Endpoint, Stream};
use crate::error::Failed;
use crate::relay::Relay;
use crate::upload::{Upload, Watch};
use crate::{Error, Timeouts};

pub(crate) const MAX_HEAD: u32 = 64 * 1024;
const MAX_FIELDS: usize = 256;
/// For each direction of one connection.
const MAX_BUFFER: usize = 128 * 1024;
/// How often one poll may go round before the worker's other tasks get a turn.
const MAX_ROUNDS: usize = 8;

pub(crate) struct Connection {
    sender: http1::SendRequest<Upload>,
    /// Gone once the connection has ended.
    driver: Option<http1::Connection<TokioIo<Stream>, Upload>>,
    ended: Option<http1::Parts<TokioIo<Stream>>>,
    /// When the origin has said that it is about to close it.
    expires: Option<Instant>,
    relay: Relay,
    timer: Pin<Box<Sleep>>,
}

impl Connection {
    pub(crate) async fn open(endpoint: &Endpoint) -> Result<Box<Self>, Error> {
        let stream = endpoint.connect(Version::HTTP_11).await?;
        let (sender, driver) = http1::Builder::new()
            .max_buf_size(MAX_BUFFER)
            .max_header_size(MAX_HEAD as usize)
            .max_headers(MAX_FIELDS)
            // A proxy may unfold them instead of failing (RFC 9112, sections 5.1 and 5.2).
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .handshake(TokioIo::new(stream))
            .await
            .or(Err(Error::Closed))?;
        let timer = Box::pin(sleep(Duration::MAX));
        Ok(Box::new(Self {
            sender,
            driver: Some(driver),
            ended: None,
            expires: None,
            relay: Relay::new(),
            timer,
        }))
    }

    /// Whether it is open and between requests.
    pub(crate) fn is_idle(&mut self) -> bool {
        self.drive();
        self.driver.is_some() && self.sender.is_ready()
    }

    pub(crate) fn is_reusable(&mut self) -> bool {
        self.expires.is_none_or(|expires| Instant::now() < expires) && self.is_idle()
    }

    pub(crate) async fn exchange(
        &mut self,
        request: Request<Upload>,
        watch: &mut Watch,
        timeouts: Timeouts,
    ) -> Result<Response<Incoming>, Failed> {
        let mut response = pin!(self.sender.try_send_request(request));
        let mut check = |timer: Pin<&mut Sleep>, cx: &mut Context<'_>| {
            let Poll::Ready(result) = response.as_mut().poll(cx) else {
                let error = ready!(watch.poll_stalled(timer, cx, timeouts.response, timeouts.idle));
                return Poll::Ready(Err(error.into()));
            };
            Poll::Ready(result.map_err(|failed| Failed {
                error: watch.blame(failed.error()),
                untouched: failed.message().is_some(),
            }))
        };
        let mut response = poll_fn(|cx| self.poll_until(cx, &mut check)).await?;
        self.expires = time_to_reuse(response.headers()).map(|time| Instant::now() + time);
        // The length of such a response is not what the field says (RFC 9112, section 6.3).
        if response.headers().contains_key(TRANSFER_ENCODING) {
            if !is_only_chunked(response.headers()) {
                return Err(Error::Malformed.into());
            }
            response.headers_mut().remove(CONTENT_LENGTH);
        }
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            response.extensions_mut().remove::<hyper::upgrade::OnUpgrade>();
        }
        Ok(response)
    }

    /// After a 101 response: the stream, and what was read from it beyond that response.
    pub(crate) fn into_stream(self) -> Option<(Stream, Bytes)> {
        let parts = self.ended.or_else(|| self.driver.map(http1::Connection::into_parts))?;
        Some((parts.io.into_inner(), parts.read_buf))
    }

    /// Does the connection's I/O until `check` is ready.
    pub(crate) fn poll_until<T>(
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
            self.ended = self.driver.take().map(http1::Connection::into_parts);
        }
    }
}

/// The field goes no further than this hop, so a body in any other coding would be passed on, and
/// stored, with nothing to say how to read it. We never offer one (RFC 9112, section 7.4).
fn is_only_chunked(headers: &HeaderMap) -> bool {
    let lists = headers.get_all(TRANSFER_ENCODING).iter();
    let mut codings = lists
        .flat_map(|list| list.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|coding| !coding.eq_ignore_ascii_case(b"identity"));
    codings.next().is_none_or(|coding| coding.eq_ignore_ascii_case(b"chunked"))
        && codings.next().is_none()
}

/// Node and Apache announce how soon they close an idle connection. A POST that is sent at that
/// moment is lost, so we stop a little earlier.
fn time_to_reuse(headers: &HeaderMap) -> Option<Duration> {
    static KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");
    let mut parameters = headers.get(&KEEP_ALIVE)?.to_str().ok()?.split([',', ';']);
    let seconds: u32 = parameters.find_map(|parameter| {
        let (name, value) = parameter.split_once('=')?;
        value.trim().parse().ok().filter(|_| name.trim().eq_ignore_ascii_case("timeout"))
    })?;
    let announced = Duration::from_secs(seconds.into());
    Some(announced - Duration::from_secs(1).min(announced / 2))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_is_given_up_shortly_before_the_origins_announced_timeout() {
        for (field, millis) in [
            ("timeout=5", Some(4000)),
            ("max=100, Timeout = 1", Some(500)),
            ("timeout=0", Some(0)),
            ("timeout=-1, max=5", None),
        ] {
            let headers =
                HeaderMap::from_iter([("keep-alive".parse().unwrap(), field.parse().unwrap())]);
            assert_eq!(time_to_reuse(&headers), millis.map(Duration::from_millis), "{field}");
        }
    }
}
