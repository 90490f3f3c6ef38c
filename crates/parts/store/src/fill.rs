//! The task that reads a storable body from the origin, into a flight and into the tiers.
//!
//! While memory may take the object, the window keeps all of it. While the disk may, the window
//! keeps little, and slow readers read the file. In both cases the origin sets the pace. When
//! neither may, the readers do, and one who holds up the others is left to ask the origin itself.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep, timeout};

use crate::body::Interrupted;
use crate::disk::Spool;
use crate::flight::Flight;
use crate::flights::Lead;
use crate::record::Record;
use crate::site::Site;
use crate::stamps::Stamp;

/// What a window may always hold, however short memory is.
const WINDOW: u64 = 256 << 10;
/// How far apart readers may drift while memory allows it.
const SHARED_WINDOW: u64 = 4 << 20;
/// A smaller piece is copied, since it may pin a much larger read buffer.
const SMALL_PIECE: usize = 32 << 10;
const MAX_UNATTENDED_TIME: Duration = Duration::from_secs(600);
/// How long the slowest reader may keep others waiting, in all.
const PATIENCE: Duration = Duration::from_secs(1);
/// The same, where it is less sure that the origin would send that reader the rest.
const PATIENCE_WITHOUT_VALIDATOR: Duration = Duration::from_secs(30);

pub(crate) struct Fill {
    site: Arc<Site>,
    record: Arc<Record>,
    stamp: Stamp,
    flight: Arc<Flight>,
    /// Keeps the flight open to followers until the tiers have the object.
    _lead: Option<Lead>,
    /// The window still holds every byte, for the memory tier.
    keeping: bool,
    spool: Option<Box<Spool>>,
    unattended: Option<(OwnedSemaphorePermit, Instant)>,
    held_up: Duration,
}

impl Fill {
    pub(crate) fn start<O>(
        site: Arc<Site>,
        record: Arc<Record>,
        stamp: Stamp,
        flight: Arc<Flight>,
        lead: Option<Lead>,
        body: O,
    ) where
        O: http_body::Body<Data = Bytes> + Unpin + 'static,
    {
        let length = record.stored.length();
        let disk = site.disk().filter(|(disk, _)| length.unwrap_or(0) <= disk.largest_object());
        let mut fill = Self {
            keeping: length.unwrap_or(0) <= site.store.budget.largest_object(),
            spool: disk.and_then(|(disk, keys)| Spool::new(disk, keys)),
            site,
            record,
            stamp,
            flight,
            _lead: lead,
            unattended: None,
            held_up: Duration::ZERO,
        };
        if length == Some(0) {
            fill.complete(Bytes::new());
        }
        tokio::task::spawn_local(fill.run(body));
    }

    async fn run<O: http_body::Body<Data = Bytes> + Unpin>(mut self, mut body: O) {
        let flight = self.flight.clone();
        let mut exhausted = false;
        while flight.window().end.is_none() {
            if !self.is_wanted() {
                return;
            }
            if !self.make_room().await {
                continue;
            }
            let frame = tokio::select! {
                biased;
                // Trailers are dropped (RFC 9111 section 3.1).
                frame = body.frame() => frame.map(|frame| frame.ok().map(|frame| frame.into_data().unwrap_or_default())),
                () = flight.read.notified() => continue,
            };
            exhausted = frame.is_none();
            match frame {
                Some(Some(piece)) => self.take(piece),
                None if self.record.stored.length().is_none() => self.complete(Bytes::new()),
                Some(None) | None => flight.end(Err(Interrupted::OriginBroke)),
            }
        }
        if flight.window().end != Some(Ok(())) {
            return;
        }
        // Its connection is reused only once the body has been seen to end.
        let drain = async move {
            if !exhausted {
                let _ = timeout(Duration::from_secs(1), body.frame()).await;
            }
        };
        tokio::join!(drain, self.finish_file());
    }

    fn is_wanted(&mut self) -> bool {
        if self.flight.window().reader_count() > 0 {
            self.unattended = None;
            return true;
        }
        if self.unattended.is_none() {
            let permit = self.site.tenant.unattended.clone().try_acquire_owned();
            self.unattended = permit.ok().map(|permit| (permit, Instant::now()));
        }
        let in_time = |(_, since): &(_, Instant)| since.elapsed() < MAX_UNATTENDED_TIME;
        (self.keeping || self.spool.is_some()) && self.unattended.as_ref().is_some_and(in_time)
    }

    /// False if there was none. It has then waited for something to change.
    async fn make_room(&mut self) -> bool {
        if let Some(spool) = self.spool.take_if(|spool| spool.is_due()) {
            self.spool = spool.flush().await;
            if let Some(spool) = &self.spool {
                let mut window = self.flight.window();
                window.file = window.file.take().or_else(|| spool.body());
                window.on_disk = spool.written();
            }
        }
        let awaited = {
            let mut window = self.flight.window();
            if self.keeping {
                return true;
            }
            if self.spool.is_some() {
                let on_disk = window.on_disk;
                window.trim(on_disk, 2 * WINDOW);
                return true;
            }
            let needed = window.needed_from();
            window.trim(needed, 0);
            let shared = window.reader_count() > 1 && self.site.can_buffer(WINDOW);
            if window.size() < if shared { SHARED_WINDOW } else { WINDOW } {
                return true;
            }
            window.is_awaited()
        };
        if !awaited {
            self.flight.read.notified().await;
            return false;
        }
        let resumable = self.record.stored.strong_validator().is_some();
        let patience = if resumable { PATIENCE } else { PATIENCE_WITHOUT_VALIDATOR };
        let since = Instant::now();
        tokio::select! {
            () = self.flight.read.notified(), if self.held_up < patience => self.held_up += since.elapsed(),
            () = sleep(patience.saturating_sub(self.held_up)) => {
                self.flight.window().abandon_oldest();
                self.held_up = Duration::ZERO;
            }
        }
        false
    }

    fn take(&mut self, piece: Bytes) {
        let size = piece.len() as u64;
        let received = self.flight.window().received() + size;
        // A small object needs no budget, so that one site's slow visitors cannot stop all caching.
        self.keeping &= received <= self.site.store.budget.largest_object()
            && (received <= WINDOW || self.site.can_buffer(size));
        let piece = if piece.len() < SMALL_PIECE { Bytes::copy_from_slice(&piece) } else { piece };
        self.spool.take_if(|_| {
            self.site.disk().is_some_and(|(disk, _)| received > disk.largest_object())
        });
        match self.record.stored.length() {
            Some(length) if received > length => self.flight.end(Err(Interrupted::OriginBroke)),
            Some(length) if received == length => self.complete(piece),
            _ if piece.is_empty() => {}
            _ => {
                self.spool.iter_mut().for_each(|spool| spool.push(piece.clone()));
                self.flight.window().push(piece);
                self.flight.written.notify_waiters();
            }
        }
    }

    /// Stores the object before any reader sees its `last` piece, so that their next request hits.
    fn complete(&mut self, last: Bytes) {
        let length = self.flight.window().received() + last.len() as u64;
        self.record = self.record.with_length(length);
        self.spool.iter_mut().for_each(|spool| spool.push(last.clone()));
        // The older reply must go even if this one never reaches that tier.
        if let Some((disk, keys)) = self.site.disk() {
            disk.remove(keys, &self.record);
        }
        if self.keeping {
            let mut pieces = self.flight.window().pieces();
            pieces.push(last);
            let whole = self.site.hold(&self.record, pieces.concat());
            self.site.keep(self.record.clone(), whole.clone(), self.stamp);
            self.flight.window().replace(whole);
        } else {
            self.site.store.memory.remove(self.site.id_of(&self.record));
            self.flight.window().push(last);
        }
        self.flight.end(Ok(()));
    }

    async fn finish_file(mut self) {
        if let (Some(spool), Some((_, keys))) = (self.spool.take(), self.site.disk()) {
            let (store, stamp) = (self.site.store.clone(), self.stamp);
            spool.finish(keys, &self.record, move || store.stamps.holds(stamp)).await;
        }
    }
}

impl Drop for Fill {
    fn drop(&mut self) {
        self.flight.end(Err(Interrupted::WriterVanished));
    }
}
