//! A body on its way from the origin: one task writes it, and visitors on any worker read it, each
//! at their own pace.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use crate::body::Interrupted;
use crate::budget::Charge;
use crate::site::slice;

/// What a piece costs beside its bytes, so that a body sent byte by byte is counted too.
const PIECE_OVERHEAD: u64 = 96;

pub(crate) struct Flight {
    window: Mutex<Window>,
    /// Wakes the readers.
    pub(crate) written: Notify,
    /// Wakes the writer, when a reader has moved or left.
    pub(crate) read: Notify,
}

/// The part of the body that is in memory.
pub(crate) struct Window {
    /// Each with its offset.
    pieces: VecDeque<(u64, Bytes)>,
    received: u64,
    pub(crate) end: Option<Result<(), Interrupted>>,
    /// The next offset that each reader wants.
    readers: HashMap<u64, u64>,
    last_reader: u64,
    charge: Charge,
}

pub(crate) struct Reader {
    flight: Arc<Flight>,
    number: u64,
}

pub(crate) enum Piece {
    /// Empty at the end of the body.
    Bytes(Bytes),
    /// The window has moved on without this reader, or its writer vanished.
    Lost,
    Broken,
}

impl Flight {
    pub(crate) fn new(charge: Charge) -> Arc<Self> {
        let window = Window {
            pieces: VecDeque::new(),
            received: 0,
            end: None,
            readers: HashMap::new(),
            last_reader: 0,
            charge,
        };
        Arc::new(Self { window: Mutex::new(window), written: Notify::new(), read: Notify::new() })
    }

    pub(crate) fn window(&self) -> MutexGuard<'_, Window> {
        self.window.lock()
    }

    /// The window waits for a reader from now on.
    pub(crate) fn reader(self: &Arc<Self>) -> Reader {
        let mut window = self.window();
        window.last_reader += 1;
        let number = window.last_reader;
        window.readers.insert(number, 0);
        Reader { flight: self.clone(), number }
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
        self.pieces.push_back((offset, piece));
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

    pub(crate) fn is_attended(&self) -> bool {
        !self.readers.is_empty()
    }

    /// Drops what every reader has passed.
    pub(crate) fn trim(&mut self) {
        let start = self.start();
        let slowest = self.readers.values().copied().filter(|&at| at >= start).min();
        let passed = |(offset, piece): &(u64, Bytes)| {
            slowest.is_none_or(|slowest| offset + piece.len() as u64 <= slowest)
        };
        while self.pieces.front().is_some_and(passed) {
            self.pieces.pop_front();
        }
        self.charge.set(self.size());
    }
}

impl Reader {
    /// The bytes from `offset` on, once there are any.
    pub(crate) async fn read(&self, offset: u64) -> Piece {
        self.flight.window().readers.insert(self.number, offset);
        self.flight.read.notify_one();
        loop {
            let written = self.flight.written.notified();
            if let Some(piece) = self.try_read(offset) {
                return piece;
            }
            written.await;
        }
    }

    fn try_read(&self, offset: u64) -> Option<Piece> {
        let window = self.flight.window();
        if offset < window.start() {
            return Some(Piece::Lost);
        }
        if offset < window.received {
            let index = window.pieces.partition_point(|(start, _)| *start <= offset) - 1;
            let (start, piece) = &window.pieces[index];
            return Some(Piece::Bytes(slice(piece, offset - start..u64::MAX)));
        }
        window.end.map(|end| match end {
            Ok(()) => Piece::Bytes(Bytes::new()),
            Err(Interrupted::WriterVanished) => Piece::Lost,
            Err(_) => Piece::Broken,
        })
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.flight.window().readers.remove(&self.number);
        self.flight.read.notify_one();
    }
}
