//! The body of a response that has been through the cache.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use tokio::sync::mpsc;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// `O` is the origin's body, for a reply that is only passed on.
pub struct Body<O>(Kind<O>);

enum Kind<O> {
    Whole(Bytes),
    Passed(O),
    /// An empty piece marks the end, so that a sender that vanishes is not taken for one.
    Delivered {
        pieces: mpsc::Receiver<Result<Bytes, Interrupted>>,
        remaining: Option<u64>,
    },
}

/// Why a body ended early.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Interrupted {
    #[error("the origin's reply broke off, or was not as long as it said")]
    OriginBroke,
    #[error("the task that was reading the reply vanished")]
    WriterVanished,
    #[error("the cache lost the rest of the reply, and the origin did not send the same one again")]
    NotRepeated,
}

impl<O> Body<O> {
    pub(crate) fn passed(body: O) -> Self {
        Self(Kind::Passed(body))
    }

    /// The origin's own body, if the cache only passes it on.
    pub fn into_passed(self) -> Result<O, Self> {
        match self.0 {
            Kind::Passed(body) => Ok(body),
            _ => Err(self),
        }
    }

    pub(crate) fn delivered(
        pieces: mpsc::Receiver<Result<Bytes, Interrupted>>,
        length: Option<u64>,
    ) -> Self {
        Self(Kind::Delivered { pieces, remaining: length })
    }
}

impl<O> From<Bytes> for Body<O> {
    fn from(bytes: Bytes) -> Self {
        Self(Kind::Whole(bytes))
    }
}

impl<O> http_body::Body for Body<O>
where
    O: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
{
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let piece = match &mut self.0 {
            Kind::Passed(body) => return Pin::new(body).poll_frame(cx).map_err(Into::into),
            Kind::Whole(bytes) => std::mem::take(bytes),
            Kind::Delivered { pieces, remaining } => {
                let piece = ready!(pieces.poll_recv(cx)).ok_or(Interrupted::WriterVanished)??;
                *remaining = remaining.map(|bytes| bytes.saturating_sub(piece.len() as u64));
                if piece.is_empty() || *remaining == Some(0) {
                    self.0 = Kind::Whole(Bytes::new());
                }
                piece
            }
        };
        Poll::Ready((!piece.is_empty()).then(|| Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Whole(bytes) => bytes.is_empty(),
            Kind::Passed(body) => body.is_end_stream(),
            Kind::Delivered { .. } => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Kind::Passed(body) => body.size_hint(),
            Kind::Delivered { remaining, .. } => {
                remaining.map(SizeHint::with_exact).unwrap_or_default()
            }
        }
    }
}

impl<O> fmt::Debug for Body<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").finish_non_exhaustive()
    }
}
