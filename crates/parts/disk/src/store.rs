//! Sealed blocks in the slots of a host's file.

use crate::cipher::{Cipher, Place, SEAL, Seal};
use crate::{BLOCK, Error, Host, Result, bytes};

#[derive(Debug)]
pub(crate) struct Store {
    /// The one that is written.
    pub(crate) top: Layer,
    /// What an ephemeral disk started from, lowest slots first.
    below: Vec<Layer>,
    /// Ciphertext on its way out.
    outgoing: Vec<u8>,
}

#[derive(Debug)]
pub(crate) struct Layer {
    pub(crate) host: Box<dyn Host>,
    pub(crate) cipher: Cipher,
    /// The slot at the start of the host's file.
    first: u32,
}

/// Where a block is and how to check it. The default is a hole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) slot: u32,
    pub(crate) seal: Seal,
}

pub(crate) const ENTRY: usize = 4 + SEAL;
/// Blocks move in batches that stay in the core's cache between the copy and the cipher.
pub(crate) const BATCH: usize = 64;

impl Store {
    pub(crate) fn new(host: Box<dyn Host>, cipher: Cipher) -> Self {
        Self { top: Layer { host, cipher, first: 0 }, below: Vec::new(), outgoing: Vec::new() }
    }

    /// From now on, the slots from `first` up are this host's.
    pub(crate) fn cover(&mut self, host: Box<dyn Host>, cipher: Cipher, first: u32) {
        self.below.push(std::mem::replace(&mut self.top, Layer { host, cipher, first }));
    }

    /// Reads and opens the blocks from `start` on. After an error, `into` may hold anything.
    pub(crate) fn read(&self, start: Place, entries: &[Entry], into: &mut [u8]) -> Result<()> {
        let mut end = u32::MAX;
        for layer in std::iter::once(&self.top).chain(self.below.iter().rev()) {
            let holds =
                |entry: &Entry| !entry.is_hole() && (layer.first..end).contains(&entry.slot);
            let follows = |a: &Entry, b: &Entry| holds(a) && holds(b) && a.slot + 1 == b.slot;
            let (mut runs, mut rest) = (Vec::new(), &mut *into);
            for run in entries.chunk_by(follows) {
                let blocks = rest.split_off_mut(..run.len() * BLOCK).ok_or(Error::Range)?;
                if holds(&run[0]) {
                    runs.push((layer.offset(run[0].slot), blocks));
                }
            }
            layer.host.read(&mut runs)?;
            for ((entry, block), index) in entries.iter().zip(into.chunks_mut(BLOCK)).zip(0..) {
                if holds(entry) {
                    let place = Place { index: start.index + index, ..start };
                    layer.cipher.open(place, &entry.seal, block)?;
                } else if entry.is_hole() {
                    block.fill(0);
                }
            }
            end = layer.first;
        }
        Ok(())
    }

    /// Whether all of a block of data reached the disk before a crash.
    pub(crate) fn is_whole(&self, index: u32, entry: &Entry) -> Result<bool> {
        let (Layer { host, cipher, .. }, mut block) = (&self.top, [0; BLOCK]);
        match host.read(&mut [(self.top.offset(entry.slot), &mut block)]).map_err(Error::from) {
            Ok(()) => Ok(cipher.is_whole(Place::data(index), &entry.seal, &mut block)),
            Err(Error::Damaged) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Seals each block into its slot; see [`Cipher::seal`].
    pub(crate) fn write<'a>(
        &mut self,
        mut blocks: impl Iterator<Item = (Place, &'a [u8])>,
        slots: &[u32],
        checked: bool,
    ) -> Result<Vec<Entry>> {
        let mut entries = Vec::with_capacity(slots.len());
        if self.outgoing.is_empty() {
            self.outgoing = vec![0; BATCH * BLOCK];
        }
        for slots in slots.chunks(BATCH) {
            let places = slots.iter().zip(self.outgoing.chunks_mut(BLOCK));
            for ((&slot, stored), (place, plain)) in places.zip(&mut blocks) {
                let seal = self.top.cipher.seal(place, plain, stored, checked);
                entries.push(Entry { slot, seal });
            }
            let (mut runs, mut rest) = (Vec::new(), &self.outgoing[..]);
            for run in slots.chunk_by(|a, b| a + 1 == *b) {
                let stored = rest.split_off(..run.len() * BLOCK).ok_or(Error::Range)?;
                runs.push((self.top.offset(run[0]), stored));
            }
            self.top.host.write(&runs)?;
        }
        Ok(entries)
    }
}

impl Layer {
    pub(crate) fn offset(&self, slot: u32) -> u64 {
        bytes(slot - self.first)
    }
}

impl Entry {
    pub(crate) fn is_hole(&self) -> bool {
        self.slot == 0
    }

    pub(crate) fn decode(bytes: &[u8; ENTRY]) -> Self {
        let [a, b, c, d, seal @ ..] = *bytes;
        Self { slot: u32::from_le_bytes([a, b, c, d]), seal }
    }

    pub(crate) fn encode(&self) -> [u8; ENTRY] {
        let mut bytes = [0; ENTRY];
        bytes[..4].copy_from_slice(&self.slot.to_le_bytes());
        bytes[4..].copy_from_slice(&self.seal);
        bytes
    }
}
