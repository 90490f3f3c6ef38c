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

use super::{Connection, Tunnel};
use crate::access::Logged;

/// A body that is all there, one that streams, or what follows a 101.
pub(crate) enum Content {
    Whole(Bytes),
    Stream(Pin<Box<dyn Body<Data = Bytes, Error = BoxError>>>),
    Tunnel(Box<Tunnel>),
}

/// A request that has been taken and not yet answered in full.
pub(crate) struct Exchange {
    connection: Rc<Connection>,
    answered: bool,
    event_stream: bool,
    pub(crate) log: Option<Box<Logged>>,
}

pub(crate) struct Outgoing {
    content: Content,
    connection: Rc<Connection>,
    /// A tunnel takes it over.
    exchange: Option<Exchange>,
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
            Self::Tunnel(_) => Poll::Ready(None),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Whole(bytes) => bytes.is_empty(),
            Self::Stream(body) => body.is_end_stream(),
            Self::Tunnel(_) => true,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Stream(body) => body.size_hint(),
            Self::Tunnel(_) => SizeHint::with_exact(0),
        }
    }
}

impl Exchange {
    pub(crate) fn begin(connection: &Rc<Connection>) -> Self {
        connection.activity.begin_exchange(connection.worker.now());
        Self { connection: connection.clone(), answered: false, event_stream: false, log: None }
    }

    pub(crate) fn connection(&self) -> &Rc<Connection> {
        &self.connection
    }

    pub(crate) fn mark_event_stream(&mut self) {
        self.event_stream = true;
        self.connection.activity.begin_event_stream();
    }

    pub(crate) fn send(mut self, content: Content) -> Outgoing {
        self.answered = true;
        let connection = self.connection.clone();
        let Content::Tunnel(tunnel) = content else {
            return Outgoing { content, connection, exchange: Some(self) };
        };
        connection.tunnel.set(Some(Box::new((*tunnel, self))));
        Outgoing { content: Content::EMPTY, connection, exchange: None }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let connection = &self.connection;
        connection.activity.end_exchange(connection.worker.now(), self.event_stream);
        if !self.answered {
            connection.note_cancellation();
        }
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
        if let Some(Ok(frame)) = &frame
            && let Some(logged) = self.exchange.as_mut().and_then(|exchange| exchange.log.as_mut())
        {
            logged.sent(frame.data_ref().map_or(0, Bytes::len));
        }
        let connection = &self.connection;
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
