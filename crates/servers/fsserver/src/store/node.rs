//! One block of the tree.
//!
//! After its level and its count, in two bytes each, come the slots in order: a key and where its
//! value starts. Values are packed from the end of the block downwards. A leaf has level 0; the
//! values of any other node are block numbers, and each key is the least that its child may hold.

use disk::BLOCK;

pub(crate) type Key = u128;

#[derive(Clone)]
pub(super) struct Node(Box<[u8; BLOCK]>);

const HEADER: usize = 4;
const KEY: usize = 16;
const SLOT: usize = KEY + 2;
const ROOM: usize = BLOCK - HEADER;
/// Small enough that both parts of a split always fit.
const LONGEST_VALUE: usize = 300;
const HIGHEST_LEVEL: usize = 16;

impl Node {
    pub(super) fn empty(level: u8) -> Self {
        let mut bytes = Box::new([0; BLOCK]);
        bytes[0] = level;
        Self(bytes)
    }

    /// No method panics on a node that passed this.
    pub(super) fn parse(bytes: Box<[u8; BLOCK]>) -> Option<Self> {
        let node = Self(bytes);
        let (count, is_leaf) = (node.len(), node.level() == 0);
        let is_sound = |slot| {
            let length = node.end(slot).checked_sub(node.start(slot));
            length.is_some_and(|length| if is_leaf { length <= LONGEST_VALUE } else { length == 8 })
                && node.start(slot) >= HEADER + count * SLOT
                && (slot == 0 || node.key(slot - 1) < node.key(slot))
        };
        let fits = node.number(0) <= HIGHEST_LEVEL && count <= ROOM / SLOT;
        (fits && (is_leaf || count > 0) && (0..count).all(is_sound)).then_some(node)
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &*self.0
    }

    pub(super) fn level(&self) -> u8 {
        self.0[0]
    }

    pub(super) fn len(&self) -> usize {
        self.number(2)
    }

    pub(super) fn key(&self, slot: usize) -> Key {
        self.0[HEADER + slot * SLOT..].first_chunk().map_or(0, |key| Key::from_le_bytes(*key))
    }

    pub(super) fn value(&self, slot: usize) -> &[u8] {
        &self.0[self.start(slot)..self.end(slot)]
    }

    pub(super) fn child(&self, slot: usize) -> u64 {
        self.value(slot).try_into().map_or(0, u64::from_le_bytes)
    }

    /// The key's slot, or where it would go.
    pub(super) fn search(&self, key: Key) -> Result<usize, usize> {
        let (mut low, mut high) = (0, self.len());
        while low < high {
            let middle = (low + high) / 2;
            match self.key(middle) {
                found if found == key => return Ok(middle),
                found if found < key => low = middle + 1,
                _ => high = middle,
            }
        }
        Err(low)
    }

    pub(super) fn has_room_for(&self, value: &[u8]) -> bool {
        self.used() + SLOT + value.len() <= ROOM
    }

    pub(super) fn is_sparse(&self) -> bool {
        self.used() < ROOM / 4
    }

    pub(super) fn fits_with(&self, other: &Self) -> bool {
        self.used() + other.used() <= ROOM
    }

    /// With a value of the same length.
    pub(super) fn overwrite(&mut self, slot: usize, value: &[u8]) {
        let place = self.start(slot)..self.end(slot);
        self.0[place].copy_from_slice(value);
    }

    pub(super) fn insert(&mut self, slot: usize, key: Key, value: &[u8]) {
        let (count, end) = (self.len(), self.end(slot));
        let (bottom, at) = (self.end(count), HEADER + slot * SLOT);
        self.0.copy_within(bottom..end, bottom - value.len());
        self.0[end - value.len()..end].copy_from_slice(value);
        self.0.copy_within(at..HEADER + count * SLOT, at + SLOT);
        self.0[at..at + KEY].copy_from_slice(&key.to_le_bytes());
        self.set_start(slot, end);
        (slot..=count).for_each(|slot| self.set_start(slot, self.start(slot) - value.len()));
        self.set_number(2, count + 1);
    }

    pub(super) fn remove(&mut self, slot: usize) {
        let (count, start, length) = (self.len(), self.start(slot), self.value(slot).len());
        let (bottom, at) = (self.end(count), HEADER + slot * SLOT);
        self.0.copy_within(bottom..start, bottom + length);
        self.0.copy_within(at + SLOT..HEADER + count * SLOT, at);
        (slot..count - 1).for_each(|slot| self.set_start(slot, self.start(slot) + length));
        self.set_number(2, count - 1);
        // An image is not encrypted, and must not show the names of files that were removed.
        self.0[HEADER + (count - 1) * SLOT..bottom + length].fill(0);
    }

    pub(super) fn append(&mut self, other: &Self) {
        (0..other.len())
            .for_each(|slot| self.insert(self.len(), other.key(slot), other.value(slot)));
    }

    /// Two nodes that hold this one's entries and one more.
    pub(super) fn split(&self, slot: usize, key: Key, value: &[u8]) -> [Self; 2] {
        let own = |slot| (self.key(slot), self.value(slot));
        let entries = (0..slot).map(own).chain([(key, value)]).chain((slot..self.len()).map(own));
        // Keys mostly arrive in order, and an even split would then leave every node half empty.
        let share = if slot + 2 >= self.len() { ROOM * 7 / 8 } else { ROOM / 2 };
        let (mut parts, mut used) = ([(); 2].map(|()| Self::empty(self.level())), 0);
        for (key, value) in entries {
            used += SLOT + value.len();
            let part = &mut parts[usize::from(used > share)];
            part.insert(part.len(), key, value);
        }
        parts
    }

    fn used(&self) -> usize {
        self.len() * SLOT + BLOCK - self.end(self.len())
    }

    fn start(&self, slot: usize) -> usize {
        self.number(HEADER + slot * SLOT + KEY)
    }

    fn set_start(&mut self, slot: usize, start: usize) {
        self.set_number(HEADER + slot * SLOT + KEY, start);
    }

    fn end(&self, slot: usize) -> usize {
        if slot == 0 { BLOCK } else { self.start(slot - 1) }
    }

    fn number(&self, at: usize) -> usize {
        usize::from(self.0[at]) | usize::from(self.0[at + 1]) << 8
    }

    fn set_number(&mut self, at: usize, number: usize) {
        [self.0[at], self.0[at + 1], ..] = number.to_le_bytes();
    }
}
