//! A WebSocket after its handshake: bytes pass both ways, and the edge reads none of them.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use super::{Connection, Stage};

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Duplex for T {}

pub(crate) struct Tunnel {
    pub(crate) origin: Box<dyn Duplex>,
    /// How long both sides may be silent.
    pub(crate) idle: Duration,
}

impl Tunnel {
    /// `early` came with the request. WebSocket has its own way to close, so when either side
    /// ends the stream, both are done.
    pub(super) async fn run(self, connection: &Connection, early: Bytes) -> bool {
        connection.enter(Stage::Tunnel { idle: self.idle });
        connection.linger();
        let (mut from_origin, mut to_origin) = tokio::io::split(self.origin);
        let (mut from_visitor, mut to_visitor) =
            ((&early[..]).chain(Visitor(connection)), Visitor(connection));
        let mut both = pin!(async {
            tokio::select! {
                copied = tokio::io::copy(&mut from_visitor, &mut to_origin) => copied,
                copied = tokio::io::copy(&mut from_origin, &mut to_visitor) => copied,
            }
        });
        matches!(poll_fn(|cx| connection.drive(cx, both.as_mut())).await, Ok(Ok(_)))
    }
}

struct Visitor<'a>(&'a Connection);

impl AsyncRead for Visitor<'_> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut unfilled = hyper::rt::ReadBuf::new(into.initialize_unfilled());
        let count = ready!(self.0.poll_read(cx, unfilled.unfilled()))?;
        into.advance(count);
        self.0.activity.sent(self.0.worker.now());
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Visitor<'_> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let count = ready!(self.0.poll_write(cx, &[IoSlice::new(bytes)]))?;
        self.0.activity.sent(self.0.worker.now());
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
