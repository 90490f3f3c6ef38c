//! One HTTP/2 connection, which a worker's requests to one origin share.

use std::error::Error as _;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, ready};

use http::{Request, Response, Version};
use hyper::body::Incoming;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::time::Sleep;

use crate::connect::Endpoint;
use crate::error::Failed;
use crate::http1::MAX_HEAD;
use crate::upload::{Upload, Watch};
use crate::{Error, Timeouts};

const MAX_STREAMS: u32 = 100;
/// The most that a slow visitor makes us hold, each way.
const STREAM_WINDOW: u32 = 256 * 1024;

/// The pool holds one reference, and each request another.
pub(crate) struct Link {
    sender: http2::SendRequest<Upload>,
    /// What the origin allows, as last seen.
    max_streams: Arc<AtomicUsize>,
}

impl Link {
    pub(crate) async fn open(endpoint: &Endpoint) -> Result<Arc<Self>, Error> {
        let stream = endpoint.connect(Version::HTTP_2).await?;
        let (sender, mut driver) = http2::Builder::new(TokioExecutor::new())
            .initial_stream_window_size(STREAM_WINDOW)
            // Room for every stream's window, so that slow visitors hold up no one else.
            .initial_connection_window_size(STREAM_WINDOW * MAX_STREAMS)
            .max_send_buf_size(STREAM_WINDOW as usize)
            .max_header_list_size(MAX_HEAD)
            .handshake(TokioIo::new(stream))
            .await
            .or(Err(Error::Closed))?;
        let max_streams = Arc::new(AtomicUsize::new(MAX_STREAMS as usize));
        let seen = max_streams.clone();
        // It ends when the link is gone.
        tokio::spawn(poll_fn(move |cx| {
            seen.store(driver.current_max_send_streams().clamp(1, MAX_STREAMS as usize), Relaxed);
            Pin::new(&mut driver).poll(cx)
        }));
        Ok(Arc::new(Self { sender, max_streams }))
    }

    pub(crate) fn is_open(&self) -> bool {
        self.sender.is_ready()
    }

    pub(crate) fn is_in_use(link: &Arc<Self>) -> bool {
        Arc::strong_count(link) > 1
    }

    pub(crate) fn has_room(link: &Arc<Self>) -> bool {
        link.is_open() && Arc::strong_count(link) <= link.max_streams.load(Relaxed)
    }

    pub(crate) async fn exchange(
        &self,
        request: Request<Upload>,
        watch: &mut Watch,
        mut timer: Pin<&mut Sleep>,
        timeouts: Timeouts,
    ) -> Result<Response<Incoming>, Failed> {
        let mut response = pin!(self.sender.clone().try_send_request(request));
        poll_fn(|cx| {
            let Poll::Ready(result) = response.as_mut().poll(cx) else {
                let stalled =
                    watch.poll_stalled(timer.as_mut(), cx, timeouts.response, timeouts.idle);
                return Poll::Ready(Err(ready!(stalled).into()));
            };
            Poll::Ready(result.map_err(|failed| Failed {
                error: watch.blame(failed.error()),
                untouched: failed.message().is_some() || was_refused(failed.error()),
            }))
        })
        .await
    }
}

/// The two ways in which an origin promises that it did nothing (RFC 9113, section 8.7). h2 reports
/// a GOAWAY only to the streams that are beyond its last.
fn was_refused(error: &hyper::Error) -> bool {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>());
    cause.is_some_and(|cause| {
        cause.is_remote()
            && match cause.reason() {
                Some(h2::Reason::REFUSED_STREAM) => cause.is_reset(),
                Some(h2::Reason::NO_ERROR) => cause.is_go_away(),
                _ => false,
            }
    })
}
