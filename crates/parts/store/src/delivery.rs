//! Brings a stored or arriving body to one visitor.
//!
//! If the cache loses the rest of a body after its start was sent, the rest comes from the origin,
//! provided that a strong validator, or a hash of what was sent, shows it to be the same body.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use cache::ContentRange;
use http::header::{IF_RANGE, RANGE};
use http::{HeaderValue, StatusCode};
use http_body_util::BodyExt;
use tokio::sync::mpsc;

use crate::body::Interrupted;
use crate::disk::SealedBody;
use crate::exchange::length_of;
use crate::flight::{Piece, Reader};
use crate::record::{Found, Record};
use crate::site::slice;
use crate::visit::Visit;
use crate::{Body, Fetch};

pub(crate) enum Content {
    Whole(Bytes),
    /// `first` is a piece that was checked before any header was sent, with its offset.
    Sealed {
        body: Arc<SealedBody>,
        first: Option<(u64, Bytes)>,
    },
    Flight(Reader),
}

struct Delivery<B, F: Fetch<B>> {
    visit: Rc<Visit<B, F>>,
    record: Arc<Record>,
    source: Source<F::Body>,
    range: Range<u64>,
    /// The next offset to send.
    offset: u64,
    /// A hash of what was sent, if the reply has no validator to resume by.
    sent: Option<Context>,
}

enum Source<O> {
    Cache(Content),
    /// The second is what has been read from it and not sent.
    Origin(O, Bytes),
}

impl<B: 'static, F: Fetch<B>> Visit<B, F> {
    pub(crate) fn deliver(self: &Rc<Self>, found: Found, range: Range<u64>) -> Body<F::Body> {
        let Found { record, content } = found;
        match &content {
            _ if range.is_empty() => return Bytes::new().into(),
            Content::Whole(bytes) => return slice(bytes, range).into(),
            Content::Sealed { .. } | Content::Flight(_) => {}
        }
        let length = record.stored.length().map(|_| range.end - range.start);
        // The caller's compression need not give the same bytes twice, whatever the ETag says.
        let compressed_here = record.stored.is_encoded() && !self.options.variant.is_empty();
        let resumable = record.stored.strong_validator().is_some() && !compressed_here;
        let delivery = Delivery {
            visit: self.clone(),
            record,
            source: Source::Cache(content),
            offset: range.start,
            range,
            sent: (!resumable).then(|| Context::new(&SHA256)),
        };
        let (sender, pieces) = mpsc::channel(1);
        tokio::task::spawn_local(delivery.run(sender));
        Body::delivered(pieces, length)
    }
}

impl<B: 'static, F: Fetch<B>> Delivery<B, F> {
    async fn run(mut self, sender: mpsc::Sender<Result<Bytes, Interrupted>>) {
        while let Ok(room) = sender.reserve().await {
            let piece = tokio::select! {
                biased;
                piece = self.next() => piece,
                () = sender.closed() => return,
            };
            let more = piece.as_ref().is_ok_and(|bytes| !bytes.is_empty());
            room.send(piece);
            if !more || self.offset == self.range.end {
                return;
            }
        }
    }

    /// Empty at the end of a body whose length was not known.
    async fn next(&mut self) -> Result<Bytes, Interrupted> {
        let bytes = loop {
            match self.read().await {
                Piece::Bytes(bytes) => break slice(&bytes, 0..self.range.end - self.offset),
                Piece::Broken(why) => return Err(why),
                Piece::Lost => {
                    // The flight must not wait for this reader meanwhile.
                    self.source = Source::Cache(Content::Whole(Bytes::new()));
                    self.source = Box::pin(self.resume()).await.ok_or(Interrupted::NotRepeated)?;
                }
            }
        };
        if bytes.is_empty() && self.record.stored.length().is_some() {
            return Err(Interrupted::OriginBroke);
        }
        self.offset += bytes.len() as u64;
        self.sent.iter_mut().for_each(|sent| sent.update(&bytes));
        Ok(bytes)
    }

    async fn read(&mut self) -> Piece {
        match &mut self.source {
            Source::Cache(Content::Whole(bytes)) => {
                Piece::Bytes(slice(bytes, self.offset..u64::MAX))
            }
            Source::Cache(Content::Flight(reader)) => reader.read(self.offset).await,
            Source::Cache(Content::Sealed { body, first }) => match first.take() {
                Some((offset, bytes)) if offset == self.offset => Piece::Bytes(bytes),
                _ => body.read(self.offset).await.map_or(Piece::Lost, Piece::Bytes),
            },
            Source::Origin(_, unsent) if !unsent.is_empty() => Piece::Bytes(std::mem::take(unsent)),
            Source::Origin(body, _) => {
                next_data(body).await.map_or(Piece::Broken(Interrupted::OriginBroke), Piece::Bytes)
            }
        }
    }

    /// Asks the origin for the same body again, and reads up to where the visitor is.
    async fn resume(&mut self) -> Option<Source<F::Body>> {
        let stored = &self.record.stored;
        let validator = stored.strong_validator().filter(|_| self.sent.is_none());
        let mut request = self.visit.request_for_whole();
        if let (Some((_, validator)), Some(_)) = (&validator, stored.length()) {
            let rest = format!("bytes={}-{}", self.offset, self.range.end - 1);
            request.headers.insert(RANGE, HeaderValue::try_from(rest).ok()?);
            request.headers.insert(IF_RANGE, (*validator).clone());
        }
        let (reply, mut body) = self.visit.fetch.fetch(&request, None).await.ok()?.into_parts();
        let (mut at, length) = match reply.status {
            StatusCode::PARTIAL_CONTENT if validator.is_some() => {
                let range = ContentRange::of(&reply.headers)?;
                (range.part.start, Some(range.total))
            }
            status if status == stored.status() => (0, length_of(&reply, &body)),
            _ => return None,
        };
        let same = at <= self.offset
            && stored.has_encoding_of(&reply.headers)
            && stored.length().zip(length).is_none_or(|(old, new)| old == new)
            && validator.is_none_or(|(name, value)| reply.headers.get(name) == Some(value));
        if !same {
            return None;
        }
        let (mut again, mut unsent) =
            (self.sent.as_ref().map(|_| Context::new(&SHA256)), Bytes::new());
        while at < self.offset {
            let bytes = next_data(&mut body).await.filter(|bytes| !bytes.is_empty())?;
            let repeated = slice(&bytes, self.range.start.saturating_sub(at)..self.offset - at);
            again.iter_mut().for_each(|again| again.update(&repeated));
            unsent = slice(&bytes, self.offset - at..u64::MAX);
            at += bytes.len() as u64;
        }
        let [sent, again] = [self.sent.take(), again].map(|hash| hash.map(secret::Digest::from));
        (sent == again).then_some(Source::Origin(body, unsent))
    }
}

/// Empty at the end, and `None` if the body broke.
async fn next_data(body: &mut (impl http_body::Body<Data = Bytes> + Unpin)) -> Option<Bytes> {
    while let Some(frame) = body.frame().await {
        if let Some(bytes) = frame.ok()?.into_data().ok().filter(|bytes| !bytes.is_empty()) {
            return Some(bytes);
        }
    }
    Some(Bytes::new())
}
