//! A reply on its way from the origin: one task writes it, and visitors on any worker read it, each
//! at their own pace. Its newest part is in memory, and what lies before that may be on disk.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use clock::Time;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use crate::body::Interrupted;
use crate::budget::Charge;
use crate::disk::SealedBody;
use crate::record::Record;
use crate::site::slice;
use crate::stamps::Stamp;

/// What a piece costs beside its bytes, so that a body sent byte by byte is counted too.
const PIECE_OVERHEAD: u64 = 96;
/// Neighbours that together are no larger are joined, or that cost could be many times the body's.
const JOINED_PIECE: usize = 1024;

pub(crate) struct Flight {
    outcome: OnceLock<Outcome>,
    window: Mutex<Window>,
    /// Wakes the readers.
    pub(crate) written: Notify,
    /// Wakes the writer, when a reader has moved or left.
    pub(crate) read: Notify,
}

/// What came of asking the origin.
#[derive(Clone)]
pub(crate) enum Outcome {
    /// A storable reply, which each follower must still check against its own request.
    Filling { record: Arc<Record>, stamp: Stamp, sent: Time },
    /// The stored reply is fresh again.
    Validated,
    /// The reply was for the leader alone.
    Unshared,
    /// The origin is down, slow or in error.
    Failed,
    /// The leader's visitor left before the origin answered.
    LeaderVanished,
}

pub(crate) struct Window {
    /// Each with its offset.
    pieces: VecDeque<(u64, Bytes)>,
    received: u64,
    /// The file being written, and how much of the body can be read from it.
    pub(crate) file: Option<Arc<SealedBody>>,
    pub(crate) on_disk: u64,
    pub(crate) end: Option<Result<(), Interrupted>>,
    /// The next offset that each reader wants.
    readers: HashMap<u64, u64>,
    last_reader: u64,
    charge: Charge,
}

pub(crate) struct Reader {
    pub(crate) flight: Arc<Flight>,
    number: u64,
}

pub(crate) enum Piece {
    /// Empty at the end of the body.
    Bytes(Bytes),
    /// The cache no longer has these bytes, but the origin may.
    Lost,
    Broken(Interrupted),
}

impl Flight {
    pub(crate) fn new(charge: Charge) -> Arc<Self> {
        let window = Window {
            pieces: VecDeque::new(),
            received: 0,
            file: None,
            on_disk: 0,
            end: None,
            readers: HashMap::new(),
            last_reader: 0,
            charge,
        };
        Arc::new(Self {
            outcome: OnceLock::new(),
            window: Mutex::new(window),
            written: Notify::new(),
            read: Notify::new(),
        })
    }

    pub(crate) fn window(&self) -> MutexGuard<'_, Window> {
        self.window.lock()
    }

    /// `None` if the body can no longer be had from its start. The window waits for a reader.
    pub(crate) fn reader(self: &Arc<Self>) -> Option<Reader> {
        let mut window = self.window();
        if window.start() > window.on_disk || matches!(window.end, Some(Err(_))) {
            return None;
        }
        window.last_reader += 1;
        let number = window.last_reader;
        window.readers.insert(number, 0);
        Some(Reader { flight: self.clone(), number })
    }

    /// Only the first outcome counts.
    pub(crate) fn announce(&self, outcome: Outcome) {
        if self.outcome.set(outcome).is_ok() {
            self.written.notify_waiters();
        }
    }

    pub(crate) fn is_announced(&self) -> bool {
        self.outcome.get().is_some()
    }

    pub(crate) async fn outcome(&self) -> Outcome {
        loop {
            let written = self.written.notified();
            if let Some(outcome) = self.outcome.get() {
                return outcome.clone();
            }
            written.await;
        }
    }

    /// Only the first end counts.
    pub(crate) fn end(&self, end: Result<(), Interrupted>) {
        self.window().end.get_or_insert(end);
        self.written.notify_waiters();
    }
}

impl Window {
    pub(crate) fn received(&self) -> u64 {
        self.received
    }

    fn start(&self) -> u64 {
        self.pieces.front().map_or(self.received, |(offset, _)| *offset)
    }

    /// The memory that it holds.
    pub(crate) fn size(&self) -> u64 {
        self.received - self.start() + self.pieces.len() as u64 * PIECE_OVERHEAD
    }

    pub(crate) fn push(&mut self, piece: Bytes) {
        let offset = self.received;
        self.received += piece.len() as u64;
        match self.pieces.back_mut() {
            Some((_, last)) if last.len() + piece.len() <= JOINED_PIECE => {
                *last = [&last[..], &piece[..]].concat().into();
            }
            _ => self.pieces.push_back((offset, piece)),
        }
        self.charge.set(self.size());
    }

    pub(crate) fn pieces(&self) -> Vec<Bytes> {
        self.pieces.iter().map(|(_, piece)| piece.clone()).collect()
    }

    /// Swaps the pieces for the whole body, which is charged by itself.
    pub(crate) fn replace(&mut self, whole: Bytes) {
        self.received = whole.len() as u64;
        self.pieces = [(0, whole)].into();
        self.charge.set(0);
    }

    pub(crate) fn reader_count(&self) -> usize {
        self.readers.len()
    }

    /// Whether some reader has taken all that there is.
    pub(crate) fn is_awaited(&self) -> bool {
        self.readers.values().any(|&offset| offset >= self.received)
    }

    /// The first offset that a reader will want from memory.
    pub(crate) fn needed_from(&self) -> u64 {
        let wanted = self.readers.values().map(|&offset| offset.max(self.on_disk));
        wanted.filter(|&offset| offset >= self.start()).min().unwrap_or(self.received)
    }

    /// Drops the pieces that end by `offset`, oldest first, down to `size`.
    pub(crate) fn trim(&mut self, offset: u64, size: u64) {
        let passed = |(start, piece): &(u64, Bytes)| start + piece.len() as u64 <= offset;
        while self.size() > size && self.pieces.front().is_some_and(passed) {
            self.pieces.pop_front();
        }
        self.charge.set(self.size());
    }

    /// Moves on without the slowest readers.
    pub(crate) fn abandon_oldest(&mut self) {
        self.pieces.pop_front();
    }
}

impl Reader {
    /// The bytes from `offset` on, once there are any.
    pub(crate) async fn read(&self, offset: u64) -> Piece {
        self.flight.window().readers.insert(self.number, offset);
        self.flight.read.notify_one();
        loop {
            let written = self.flight.written.notified();
            match self.try_read(offset) {
                Ok(Some(piece)) => return piece,
                Ok(None) => written.await,
                Err(file) => return file.read(offset).await.map_or(Piece::Lost, Piece::Bytes),
            }
        }
    }

    /// The error is the file that has those bytes.
    fn try_read(&self, offset: u64) -> Result<Option<Piece>, Arc<SealedBody>> {
        let window = self.flight.window();
        if offset < window.start() {
            let file = window.file.clone().filter(|_| offset < window.on_disk);
            return file.map_or(Ok(Some(Piece::Lost)), Err);
        }
        if offset < window.received {
            let index = window.pieces.partition_point(|(start, _)| *start <= offset) - 1;
            let (start, piece) = &window.pieces[index];
            return Ok(Some(Piece::Bytes(slice(piece, offset - start..u64::MAX))));
        }
        Ok(window.end.map(|end| match end {
            Ok(()) => Piece::Bytes(Bytes::new()),
            Err(Interrupted::WriterVanished) => Piece::Lost,
            Err(why) => Piece::Broken(why),
        }))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.flight.window().readers.remove(&self.number);
        self.flight.read.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::budget::Budget;

    #[test]
    fn a_body_that_comes_byte_by_byte_takes_little_more_than_its_size() {
        let flight = Flight::new(Budget::new(0).charge(0));
        let (reader, body) = (flight.reader().unwrap(), (0..=250).cycle().take(10_000));
        for (offset, byte) in (0..).zip(body.clone()) {
            flight.window().push(vec![byte].into());
            let read = reader.try_read(offset);
            assert!(matches!(read, Ok(Some(Piece::Bytes(bytes))) if bytes[..] == [byte]));
        }
        let window = flight.window();
        assert!(window.size() < 12_000, "{}", window.size());
        assert!(window.pieces().concat().into_iter().eq(body));
    }
}
