//! Two queues of encrypted records, one each way, in memory that the host can read and write.
//!
//! A message is one or more records. A record is a word that says how many of the message's bytes
//! are still to come, up to 16 KiB of them under AES-256-GCM, and the tag. Each direction has its
//! own key, and the nonce counts records. Each side keeps its own positions and counts in private:
//! what it reads of the other's is checked against them, and never used as an index.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use notation::Size;
use secret::Key;

use crate::memory::SharedMemory;
use crate::rpc::buffer::Buffer;
use crate::rpc::wire::{LinkError, within};

pub(super) struct Ring {
    memory: SharedMemory,
    outgoing: Direction,
    incoming: Direction,
    /// Where a record is encrypted. In the ring itself the host would see it before that.
    scratch: Box<[u8]>,
    /// The message that is arriving, and how much of it has.
    arriving: Option<(Buffer, usize)>,
    knocks_heard: u64,
    is_dozing: bool,
}

struct Direction {
    /// Its first word in the shared memory.
    start: usize,
    key: LessSafeKey,
    /// How many words, and how many records, have passed this side.
    position: u64,
    records: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Side {
    Caller = 0,
    Callee = 1,
}

/// What a side waits for.
#[derive(Clone, Copy)]
pub(super) enum Want {
    Record = 1,
    Room = 2,
}

// The words of one direction. Those that change at different times have a cache line each.
pub(super) const WRITTEN: usize = 0;
pub(super) const TAKEN: usize = 8;
/// The [`Want`] of this direction's writer while it sleeps, or 0.
const ASLEEP: usize = 16;
/// Counts the writer's messages by socket.
const KNOCKS: usize = 24;
pub(super) const DATA: usize = 32;
const CAPACITY: usize = (128 << 10) / 8;
pub(super) const WORDS: usize = 2 * (DATA + CAPACITY);

/// Short enough that the reader decrypts one record while the writer encrypts the next.
const RECORD: usize = 16 << 10;
const TAG: usize = 16;

const fn words_for(length: usize) -> usize {
    1 + length.div_ceil(8) + TAG / 8
}

impl Ring {
    pub(super) fn new(memory: SharedMemory, key: &Key, side: Side) -> Self {
        let direction = |writer: u8| {
            let key = key.derive("phoenix ring 1", &[&[writer]]);
            let key = UnboundKey::new(&AES_256_GCM, key.expose()).expect("a key has 32 bytes");
            let start = usize::from(writer) * (DATA + CAPACITY);
            Direction { start, key: LessSafeKey::new(key), position: 0, records: 0 }
        };
        Self {
            memory,
            outgoing: direction(side as u8),
            incoming: direction(1 - side as u8),
            scratch: vec![0; RECORD].into(),
            arriving: None,
            knocks_heard: 0,
            is_dozing: false,
        }
    }

    pub(super) fn memory(&self) -> &SharedMemory {
        &self.memory
    }

    /// Writes the next record of a message that has `rest` left, if there is room, and returns how
    /// much of `rest` that was.
    pub(super) fn put(&mut self, rest: &[u8]) -> Result<Option<usize>, LinkError> {
        let (length, header) = (rest.len().min(RECORD), (rest.len() as u64).to_ne_bytes());
        if self.room().ok_or(LinkError::Tampered)? < words_for(RECORD) as u64 {
            return Ok(None);
        }
        let Self { memory, outgoing, scratch, .. } = self;
        let body = &mut scratch[..length];
        body.copy_from_slice(&rest[..length]);
        let nonce = outgoing.next_nonce();
        let tag = outgoing.key.seal_in_place_separate_tag(nonce, Aad::from(header), body);
        let tag = tag.expect("a record is within the cipher's limit");
        for part in [&header, &*body, tag.as_ref()] {
            outgoing.copy_in(memory, part);
        }
        outgoing.word(memory, WRITTEN).store(outgoing.position, SeqCst);
        Ok(Some(length))
    }

    /// Reads one record, and returns whether there was one.
    pub(super) fn take(&mut self, limit: Size) -> Result<bool, LinkError> {
        let Self { memory, incoming, arriving, .. } = self;
        let waiting = incoming.word(memory, WRITTEN).load(SeqCst).wrapping_sub(incoming.position);
        if waiting == 0 {
            return Ok(false);
        }
        let (mut header, mut tag) = ([0; 8], [0; TAG]);
        incoming.copy_out(memory, &mut header);
        let left = usize::try_from(u64::from_ne_bytes(header)).unwrap_or(usize::MAX);
        within(limit, left).ok_or(LinkError::TooLarge { found: left, limit })?;
        let (message, filled) = arriving.get_or_insert_with(|| (Buffer::zeroed(left), 0));
        let length = left.min(RECORD);
        if left != message.len() - *filled
            || !(words_for(length) as u64..=CAPACITY as u64).contains(&waiting)
        {
            return Err(LinkError::Tampered);
        }
        let body = &mut message[*filled..][..length];
        incoming.copy_out(memory, body);
        incoming.copy_out(memory, &mut tag);
        incoming.word(memory, TAKEN).store(incoming.position, SeqCst);
        let nonce = incoming.next_nonce();
        let opened = incoming.key.open_in_place_separate_tag(nonce, Aad::from(header), &tag, body);
        opened.map_err(|_| LinkError::Tampered)?;
        *filled += length;
        Ok(true)
    }

    pub(super) fn whole_message(&mut self) -> Option<Buffer> {
        let (message, _) = self.arriving.take_if(|(message, filled)| *filled == message.len())?;
        self.rise();
        Some(message)
    }

    /// Also true where the words make no sense, which the next `put` or `take` then reports.
    pub(super) fn has(&self, want: Want) -> bool {
        match want {
            Want::Record => {
                self.incoming.word(&self.memory, WRITTEN).load(SeqCst) != self.incoming.position
            }
            Want::Room => self.room().is_none_or(|room| room >= words_for(RECORD) as u64),
        }
    }

    /// Asks the peer for a bell, and returns whether it is safe to sleep until then.
    pub(super) fn doze(&mut self, want: Want) -> bool {
        // The peer publishes and then reads this word, so one of the two sees the other's store.
        self.outgoing.word(&self.memory, ASLEEP).store(want as u64, SeqCst);
        self.is_dozing = true;
        if self.has(want) {
            self.rise();
        }
        self.is_dozing
    }

    pub(super) fn rise(&mut self) {
        if std::mem::take(&mut self.is_dozing) {
            self.outgoing.word(&self.memory, ASLEEP).store(0, SeqCst);
            self.heard_knock();
        }
    }

    /// Whether the peer sleeps until it has what this side has just provided. True once a sleep.
    pub(super) fn must_wake(&self, provided: Want) -> bool {
        let asleep = self.incoming.word(&self.memory, ASLEEP);
        asleep.load(SeqCst) == provided as u64
            && asleep.compare_exchange(provided as u64, 0, SeqCst, SeqCst).is_ok()
    }

    /// Tells a peer that spins that the next message comes by socket.
    pub(super) fn knock(&self) {
        self.outgoing.word(&self.memory, KNOCKS).fetch_add(1, Relaxed);
    }

    pub(super) fn heard_knock(&mut self) -> bool {
        let knocks = self.incoming.word(&self.memory, KNOCKS).load(Relaxed);
        std::mem::replace(&mut self.knocks_heard, knocks) != knocks
    }

    fn room(&self) -> Option<u64> {
        let taken = self.outgoing.word(&self.memory, TAKEN).load(SeqCst);
        (CAPACITY as u64).checked_sub(self.outgoing.position.wrapping_sub(taken))
    }
}

impl Direction {
    fn word<'a>(&self, memory: &'a SharedMemory, word: usize) -> &'a AtomicU64 {
        &memory.words()[self.start + word]
    }

    fn next_nonce(&mut self) -> Nonce {
        let mut nonce = [0; 12];
        nonce[4..].copy_from_slice(&self.records.to_be_bytes());
        self.records += 1;
        Nonce::assume_unique_for_key(nonce)
    }

    /// The next `count` words, in two runs because they may wrap.
    fn advance<'a>(&mut self, memory: &'a SharedMemory, count: usize) -> [&'a [AtomicU64]; 2] {
        #[allow(clippy::cast_possible_truncation, reason = "it is below the capacity")]
        let at = (self.position % CAPACITY as u64) as usize;
        let (before, after) = memory.words()[self.start + DATA..][..CAPACITY].split_at(at);
        let first = count.min(after.len());
        self.position += count as u64;
        [&after[..first], &before[..count - first]]
    }

    fn copy_in(&mut self, memory: &SharedMemory, bytes: &[u8]) {
        let (mut whole, rest) = bytes.as_chunks::<8>();
        for run in self.advance(memory, whole.len()) {
            for (word, chunk) in run.iter().zip(whole) {
                word.store(u64::from_ne_bytes(*chunk), Relaxed);
            }
            whole = &whole[run.len()..];
        }
        if !rest.is_empty() {
            let mut last = [0; 8];
            last[..rest.len()].copy_from_slice(rest);
            self.copy_in(memory, &last);
        }
    }

    fn copy_out(&mut self, memory: &SharedMemory, bytes: &mut [u8]) {
        let (mut whole, rest) = bytes.as_chunks_mut::<8>();
        for run in self.advance(memory, whole.len()) {
            for (word, chunk) in run.iter().zip(&mut *whole) {
                *chunk = word.load(Relaxed).to_ne_bytes();
            }
            whole = &mut whole[run.len()..];
        }
        if !rest.is_empty() {
            let mut last = [0; 8];
            self.copy_out(memory, &mut last);
            rest.copy_from_slice(&last[..rest.len()]);
        }
    }
}
