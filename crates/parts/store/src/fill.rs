//! The task that reads a storable body from the origin, into a flight and into the tiers.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout};

use crate::body::Interrupted;
use crate::flight::{Flight, Reader};
use crate::record::Record;
use crate::site::Site;
use crate::stamps::Stamp;

/// How far a fill reads ahead of its slowest reader, when it keeps nothing.
const WINDOW: u64 = 256 << 10;
/// A smaller piece is copied, since it may pin a much larger read buffer.
const SMALL_PIECE: usize = 16 << 10;
const MAX_UNATTENDED_TIME: Duration = Duration::from_secs(600);

pub(crate) struct Fill {
    site: Arc<Site>,
    record: Arc<Record>,
    stamp: Stamp,
    flight: Arc<Flight>,
    /// The window still holds every byte, for the memory tier.
    keeping: bool,
    unattended: Option<(OwnedSemaphorePermit, Instant)>,
}

impl Fill {
    pub(crate) fn start<O>(site: Arc<Site>, record: Arc<Record>, stamp: Stamp, body: O) -> Reader
    where
        O: http_body::Body<Data = Bytes> + Unpin + 'static,
    {
        let flight = Flight::new(site.store.budget.charge(0));
        let reader = flight.reader();
        let mut fill = Self { site, record, stamp, flight, keeping: true, unattended: None };
        if fill.record.stored.length() == Some(0) {
            fill.complete(Bytes::new());
        }
        tokio::task::spawn_local(fill.run(body));
        reader
    }

    async fn run<O: http_body::Body<Data = Bytes> + Unpin>(mut self, mut body: O) {
        let flight = self.flight.clone();
        while flight.window().end.is_none() {
            if !self.is_wanted() {
                return;
            }
            let frame = tokio::select! {
                biased;
                frame = body.frame(), if self.has_room() => frame,
                () = flight.read.notified() => continue,
            };
            match frame.map(|frame| frame.map(|frame| frame.into_data().unwrap_or_default())) {
                Some(Ok(piece)) => self.take(piece),
                None if self.record.stored.length().is_none() => {
                    return self.complete(Bytes::new());
                }
                Some(Err(_)) | None => return flight.end(Err(Interrupted::OriginBroke)),
            }
        }
        // Its connection is reused only once the body has been seen to end.
        let _ = timeout(Duration::from_secs(1), body.frame()).await;
    }

    fn is_wanted(&mut self) -> bool {
        if self.flight.window().is_attended() {
            self.unattended = None;
            return true;
        }
        if self.unattended.is_none() {
            let permit = self.site.tenant.unattended.clone().try_acquire_owned();
            self.unattended = permit.ok().map(|permit| (permit, Instant::now()));
        }
        let in_time = |(_, since): &(_, Instant)| since.elapsed() < MAX_UNATTENDED_TIME;
        self.keeping && self.unattended.as_ref().is_some_and(in_time)
    }

    fn has_room(&self) -> bool {
        if self.keeping {
            return true;
        }
        let mut window = self.flight.window();
        window.trim();
        window.size() < WINDOW
    }

    fn take(&mut self, piece: Bytes) {
        let size = piece.len() as u64;
        let received = self.flight.window().received() + size;
        self.keeping &=
            received <= self.site.store.budget.largest_object() && self.site.can_buffer(size);
        match self.record.stored.length() {
            Some(length) if received > length => self.flight.end(Err(Interrupted::OriginBroke)),
            Some(length) if received == length => self.complete(piece),
            _ if piece.is_empty() => {}
            _ => {
                let small = piece.len() < SMALL_PIECE;
                self.flight.window().push(if small {
                    Bytes::copy_from_slice(&piece)
                } else {
                    piece
                });
                self.flight.written.notify_waiters();
            }
        }
    }

    /// Stores the object before any reader sees its `last` piece, so that their next request hits.
    fn complete(&mut self, last: Bytes) {
        if self.keeping {
            let mut pieces = self.flight.window().pieces();
            pieces.push(last);
            let whole = pieces.concat();
            let record = self.record.with_length(whole.len() as u64);
            let weight = record.weight(whole.len());
            let whole = self.site.store.budget.hold(whole, weight);
            self.site.keep(record, whole.clone(), self.stamp);
            self.flight.window().replace(whole);
        } else {
            self.site.discard(&self.record);
            self.flight.window().push(last);
        }
        self.flight.end(Ok(()));
    }
}

impl Drop for Fill {
    fn drop(&mut self) {
        self.flight.end(Err(Interrupted::WriterVanished));
    }
}
