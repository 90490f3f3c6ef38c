//! Commits as they are stored, in the blocks after the label.
//!
//! A checkpoint writes the tree, and then its root to the older of two heads. A small commit
//! leaves the tree alone, and appends a record of the entries that changed. Each record is sealed
//! with the tag of the one before, so only an unbroken chain from a head can be read.

use std::collections::BTreeMap;

use crate::cipher::{Cipher, SEAL, Seal};
use crate::store::{ENTRY, Entry, Layer};
use crate::{BLOCK, Error, Label, Result, bytes};

#[derive(Debug)]
pub(crate) struct Log {
    /// In blocks, as is `next`.
    length: u32,
    /// Which head the records follow.
    head: u32,
    next: u32,
    pub(crate) last: Commit,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Commit {
    pub(crate) state: State,
    /// Of its head or record. It pins every byte of the volume.
    pub(crate) tag: Tag,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct State {
    /// Random for each time that the volume is opened.
    pub(crate) writer: [u8; 16],
    pub(crate) sequence: u64,
    pub(crate) blocks: u32,
    pub(crate) used: u32,
    /// No slot from here on is in use.
    pub(crate) slots: u32,
}

/// All that a volume's log holds.
pub(crate) struct History {
    pub(crate) root: Entry,
    /// Each with the log as it stood before.
    pub(crate) records: Vec<(Log, Changes)>,
    pub(crate) log: Log,
}

pub(crate) type Tag = [u8; 16];
/// The new entries of blocks of data.
pub(crate) type Changes = BTreeMap<u32, Entry>;

const HEADS: u32 = 1;
const RECORDS: u32 = 3;
/// In the clear: the length in blocks, and the seal.
const FRAME: usize = 4 + SEAL;
const STATE: usize = 36;
const CHANGE: usize = 4 + ENTRY;
/// In blocks. Beyond this, a checkpoint is no dearer.
const LONGEST_RECORD: u32 = 32;
/// In place of the tag before.
const OF_A_HEAD: &[u8] = b"head";

impl Log {
    pub(crate) fn new(label: &Label) -> Self {
        Self { length: label.log, head: 1, next: 0, last: Commit::default() }
    }

    /// The first slot after the log.
    pub(crate) fn end(&self) -> u32 {
        RECORDS + self.length
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.next == 0
    }

    /// Whether the next record has room for so many changes.
    pub(crate) fn fits(&self, changes: usize) -> bool {
        let room = (self.length - self.next).min(LONGEST_RECORD) as usize * BLOCK;
        FRAME + STATE + 4 + changes * CHANGE <= room
    }

    /// Writes the label, and zeros after it, so that a record never waits for the host to find room.
    pub(crate) fn format(&self, label: &Label, layer: &Layer) -> Result<()> {
        let mut start = vec![0; self.end() as usize * BLOCK];
        start[..BLOCK].copy_from_slice(&label.encode());
        Ok(layer.host.write(&[(0, &start)])?)
    }

    pub(crate) fn read(label: &Label, layer: &Layer) -> Result<History> {
        let mut log = Self::new(label);
        let mut stored = vec![0; (log.end() - HEADS) as usize * BLOCK];
        layer.host.read(&mut [(bytes(HEADS), &mut stored)])?;
        let (heads, records) = stored.split_at_mut(2 * BLOCK);
        let heads = heads.chunks_mut(BLOCK).zip(0..).filter_map(|(stored, head)| {
            let (commit, _, rest) = unframe(&layer.cipher, OF_A_HEAD, stored)?;
            Some((commit, head, Entry::decode(rest.first_chunk()?)))
        });
        let root;
        (log.last, log.head, root) =
            heads.max_by_key(|(commit, ..)| commit.state.sequence).ok_or(Error::Damaged)?;
        let mut history = History { root, records: Vec::new(), log };
        loop {
            let log = &history.log;
            let stored = &mut records[log.next as usize * BLOCK..];
            let Some((last, length, rest)) = unframe(&layer.cipher, &log.last.tag, stored) else {
                return Ok(history);
            };
            let changes = decode_changes(rest).ok_or(Error::Damaged)?;
            let after = Self { last, next: log.next + length, ..*log };
            history.records.push((std::mem::replace(&mut history.log, after), changes));
        }
    }

    /// The tree under `root` must be durable already.
    pub(crate) fn write_head(
        &mut self,
        layer: &mut Layer,
        state: State,
        root: Entry,
    ) -> Result<()> {
        let (stored, last) = frame(&mut layer.cipher, OF_A_HEAD, state, &root.encode());
        layer.host.write(&[(bytes(HEADS + 1 - self.head), &stored)])?;
        *self = Self { head: 1 - self.head, next: 0, last, ..*self };
        Ok(())
    }

    /// The changes must [fit](Self::fits).
    pub(crate) fn append(
        &mut self,
        layer: &mut Layer,
        state: State,
        changes: &Changes,
    ) -> Result<()> {
        let mut rest = Vec::with_capacity(4 + changes.len() * CHANGE);
        rest.extend(u32::try_from(changes.len()).or(Err(Error::Range))?.to_le_bytes());
        for (index, entry) in changes {
            rest.extend_from_slice(&index.to_le_bytes());
            rest.extend_from_slice(&entry.encode());
        }
        let (stored, last) = frame(&mut layer.cipher, &self.last.tag, state, &rest);
        layer.host.write(&[(bytes(RECORDS + self.next), &stored)])?;
        *self = Self { next: self.next + blocks_in(&stored), last, ..*self };
        Ok(())
    }
}

fn frame(cipher: &mut Cipher, before: &[u8], state: State, rest: &[u8]) -> (Vec<u8>, Commit) {
    let mut stored = vec![0; (FRAME + STATE + rest.len()).next_multiple_of(BLOCK)];
    let mut plain = vec![0; stored.len() - FRAME];
    let State { writer, sequence, blocks, used, slots } = state;
    let counts = [blocks, used, slots].map(u32::to_le_bytes);
    plain[..STATE]
        .copy_from_slice(&[&writer, &sequence.to_le_bytes()[..], counts.as_flattened()].concat());
    plain[STATE..][..rest.len()].copy_from_slice(rest);
    let (length, seal) =
        (blocks_in(&stored), cipher.seal_record(before, &plain, &mut stored[FRAME..]));
    stored[..4].copy_from_slice(&length.to_le_bytes());
    stored[4..FRAME].copy_from_slice(&seal);
    (stored, Commit { state, tag: tag(&seal) })
}

/// Gives the commit at the start of `stored`, its length in blocks, and the rest of its body.
fn unframe<'a>(
    cipher: &Cipher,
    before: &[u8],
    stored: &'a mut [u8],
) -> Option<(Commit, u32, &'a [u8])> {
    let length = u32::from_le_bytes(*stored.first_chunk()?);
    let stored = stored.get_mut(4..(length as usize).checked_mul(BLOCK)?)?;
    let (seal, body) = stored.split_first_chunk_mut::<SEAL>()?;
    cipher.open_record(before, seal, body).ok()?;
    let mut body = &*body;
    let state = State {
        writer: take(&mut body)?,
        sequence: u64::from_le_bytes(take(&mut body)?),
        blocks: u32::from_le_bytes(take(&mut body)?),
        used: u32::from_le_bytes(take(&mut body)?),
        slots: u32::from_le_bytes(take(&mut body)?),
    };
    Some((Commit { state, tag: tag(seal) }, length, body))
}

fn decode_changes(mut rest: &[u8]) -> Option<Changes> {
    let count = u32::from_le_bytes(take(&mut rest)?);
    let change = |_| Some((u32::from_le_bytes(take(&mut rest)?), Entry::decode(&take(&mut rest)?)));
    (0..count).map(change).collect()
}

pub(crate) fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

fn tag(seal: &Seal) -> Tag {
    *seal.last_chunk().expect("a seal ends with a tag")
}

fn blocks_in(stored: &[u8]) -> u32 {
    u32::try_from(stored.len() / BLOCK).expect("a record is short")
}
