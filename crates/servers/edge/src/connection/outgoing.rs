//! A response's body on its way to the visitor. It tells the connection's [`Activity`] whose turn
//! it is, down to the last byte that hyper holds.
//!
//! [`Activity`]: super::Activity

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame, SizeHint};
use store::BoxError;

use super::Connection;

/// A body that is all there, or one that streams.
pub(crate) enum Content {
    Whole(Bytes),
    Stream(Pin<Box<dyn Body<Data = Bytes, Error = BoxError>>>),
}

/// A request that has been taken and not yet answered in full.
pub(crate) struct Exchange(Rc<Connection>);

pub(crate) struct Outgoing {
    content: Content,
    exchange: Exchange,
}

pub(crate) struct Piece {
    bytes: Bytes,
    connection: Rc<Connection>,
}

impl Content {
    pub(crate) const EMPTY: Self = Self::Whole(Bytes::new());

    pub(crate) fn stream(body: impl Body<Data = Bytes, Error = BoxError> + 'static) -> Self {
        Self::Stream(Box::pin(body))
    }
}

impl Body for Content {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match self.get_mut() {
            Self::Whole(bytes) if bytes.is_empty() => Poll::Ready(None),
            Self::Whole(bytes) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Self::Stream(body) => body.as_mut().poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Whole(bytes) => bytes.is_empty(),
            Self::Stream(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Stream(body) => body.size_hint(),
        }
    }
}

impl Exchange {
    pub(crate) fn begin(connection: &Rc<Connection>) -> Self {
        connection.activity.begin_exchange(connection.worker.now());
        Self(connection.clone())
    }

    pub(crate) fn connection(&self) -> &Rc<Connection> {
        &self.0
    }

    pub(crate) fn send(self, content: Content) -> Outgoing {
        Outgoing { content, exchange: self }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.0.activity.end_exchange(self.0.worker.now());
    }
}

impl Body for Outgoing {
    type Data = Piece;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Piece>, BoxError>>> {
        let frame = ready!(Pin::new(&mut self.content).poll_frame(cx));
        let connection = self.exchange.connection();
        let piece = |bytes| {
            connection.activity.begin_piece(connection.worker.now());
            Piece { bytes, connection: connection.clone() }
        };
        Poll::Ready(frame.map(|frame| frame.map(|frame| frame.map_data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.content.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.content.size_hint()
    }
}

impl Buf for Piece {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
        if count > 0 {
            self.connection.activity.sent(self.connection.worker.now());
        }
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        self.connection.activity.end_piece();
    }
}
