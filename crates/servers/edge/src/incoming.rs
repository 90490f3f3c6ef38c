//! A request's body as it comes from the visitor, and what happens to the part that nobody reads.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Version};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use tokio::runtime::Handle;

/// How long the rest of an HTTP/2 upload is read and thrown away.
const LINGER: Duration = Duration::from_secs(5);

/// Dropping hyper's own body resets an HTTP/2 stream right behind the response. RFC 9113, 8.1
/// allows that, but curl 7.88 then loses the response, and so shows no 401, 403 or 413 for an
/// upload. This one gives the visitor time to end the stream first.
pub(crate) struct Incoming {
    /// Taken only on drop.
    body: Option<hyper::body::Incoming>,
    lingers: bool,
}

impl Incoming {
    pub(crate) fn wrap(request: Request<hyper::body::Incoming>) -> Request<Self> {
        let lingers = request.version() == Version::HTTP_2;
        request.map(|body| Self { body: Some(body), lingers })
    }
}

impl Body for Incoming {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        self.body.as_mut().map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(cx))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        // The stream counts against `limits.streams` until it ends, which bounds these tasks.
        if self.lingers
            && let Some(mut body) = self.body.take_if(|body| !body.is_end_stream())
            && let Ok(runtime) = Handle::try_current()
        {
            let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
            runtime.spawn(async { tokio::time::timeout(LINGER, discard).await });
        }
    }
}
