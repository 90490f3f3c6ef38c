//! Brings a stored or arriving body to one visitor.

use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use tokio::sync::mpsc;

use crate::body::Interrupted;
use crate::flight::{Piece, Reader};
use crate::record::Found;
use crate::site::slice;
use crate::visit::Visit;
use crate::{Body, Fetch};

pub(crate) enum Content {
    Whole(Bytes),
    Flight(Reader),
}

impl<B: 'static, F: Fetch<B>> Visit<B, F> {
    pub(crate) fn deliver(self: &Rc<Self>, found: Found, mut range: Range<u64>) -> Body<F::Body> {
        let reader = match found.content {
            _ if range.is_empty() => return Bytes::new().into(),
            Content::Whole(bytes) => return slice(&bytes, range).into(),
            Content::Flight(reader) => reader,
        };
        let length = found.record.stored.length().map(|_| range.end - range.start);
        let (sender, pieces) = mpsc::channel(1);
        tokio::task::spawn_local(async move {
            while let Ok(room) = sender.reserve().await {
                let piece = tokio::select! {
                    piece = reader.read(range.start) => piece,
                    () = sender.closed() => return,
                };
                let bytes = match piece {
                    Piece::Bytes(bytes) => slice(&bytes, 0..range.end - range.start),
                    Piece::Lost => return room.send(Err(Interrupted::NotRepeated)),
                    Piece::Broken => return room.send(Err(Interrupted::OriginBroke)),
                };
                range.start += bytes.len() as u64;
                let ended = bytes.is_empty() || range.is_empty();
                room.send(Ok(bytes));
                if ended {
                    return;
                }
            }
        });
        Body::delivered(pieces, length)
    }
}
