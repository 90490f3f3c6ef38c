//! Reads the start of a body into memory for the rules, and never onto a disk.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;

use super::Held;
use crate::refusal::Refusal;

pub(super) struct Ahead {
    pub(super) bytes: Bytes,
    pub(super) trailers: Option<HeaderMap>,
    pub(super) is_whole: bool,
}

impl Ahead {
    /// Stops at the body's end, or once it has more than `limit`.
    pub(super) async fn read<B: Body<Data = Bytes> + Unpin>(
        body: &mut B,
        limit: usize,
        held: &mut Held,
        blame: impl Fn(B::Error) -> Refusal,
    ) -> Result<Self, Refusal> {
        let (mut bytes, mut trailers) = (Vec::new(), None);
        while bytes.len() <= limit && !body.is_end_stream() {
            let Some(frame) = body.frame().await else { break };
            match frame.map_err(&blame)?.into_data() {
                Ok(data) => {
                    held.grow_to(bytes.len() + data.len())?;
                    bytes.extend_from_slice(&data);
                }
                Err(frame) => trailers = frame.into_trailers().ok(),
            }
        }
        Ok(Self { is_whole: bytes.len() <= limit, bytes: bytes.into(), trailers })
    }
}

/// A body again, as it was before its start was read.
pub(super) struct Resumed<B> {
    pub(super) ahead: Ahead,
    pub(super) rest: B,
    /// Keeps the bytes counted until they are passed on.
    pub(super) held: Option<Held>,
}

impl<B: Body<Data = Bytes> + Unpin> Body for Resumed<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        if !self.ahead.bytes.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.ahead.bytes)))));
        }
        self.held = None;
        if self.ahead.is_whole {
            return Poll::Ready(
                self.ahead.trailers.take().map(|trailers| Ok(Frame::trailers(trailers))),
            );
        }
        Pin::new(&mut self.rest).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.ahead.is_whole && self.ahead.bytes.is_empty() && self.ahead.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let ahead = self.ahead.bytes.len() as u64;
        match self.rest.size_hint().exact() {
            _ if self.ahead.trailers.is_some() => SizeHint::default(),
            _ if self.ahead.is_whole => SizeHint::with_exact(ahead),
            rest => rest.map_or_else(SizeHint::default, |rest| SizeHint::with_exact(ahead + rest)),
        }
    }
}
