//! The Merkle tree. A node is a block of 128 entries, each of which pins one child by its seal.
//!
//! Its height is fixed, so resizing changes nothing in it, and a subtree of holes takes no room.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::cipher::Place;
use crate::space::Space;
use crate::store::{BATCH, ENTRY, Entry, Store};
use crate::{BLOCK, Error, Result};

pub(crate) struct Tree {
    /// The root node as it was last written.
    pub(crate) root: Entry,
    /// Nodes that changed since they were written, with all their ancestors.
    dirty: BTreeMap<Place, Arc<Node>>,
    /// Nodes that were checked.
    clean: Mutex<Cache>,
}

#[derive(Clone)]
pub(crate) struct Node([u8; BLOCK]);

/// What a walk finds.
pub(crate) enum Visit<'a> {
    /// A node, with the entry by which it was last written.
    Node(Place, Entry, &'a Node),
    /// These blocks are under a node that is not authentic.
    Damaged(Range<u64>),
}

/// Two generations: what was not used while the younger one filled up is dropped.
struct Cache {
    young: HashMap<Place, Arc<Node>>,
    old: HashMap<Place, Arc<Node>>,
    generation: usize,
}

pub(crate) const FANOUT: u32 = 128;
const ROOT: Place = Place { level: 5, index: 0 };

impl Tree {
    pub(crate) fn new(root: Entry, cached: usize) -> Self {
        let cache = Cache { young: HashMap::new(), old: HashMap::new(), generation: cached / 2 };
        Self { root, dirty: BTreeMap::new(), clean: Mutex::new(cache) }
    }

    /// How many nodes wait to be written.
    pub(crate) fn dirty(&self) -> usize {
        self.dirty.len()
    }

    /// Gives nothing for a subtree of holes.
    pub(crate) fn node(&self, store: &Store, place: Place) -> Result<Option<Arc<Node>>> {
        if let Some(node) = self.dirty.get(&place).cloned().or_else(|| self.clean.lock().get(place))
        {
            return Ok(Some(node));
        }
        let entry = match place {
            ROOT => self.root,
            _ => self
                .node(store, place.parent())?
                .map(|it| it.entry(place.index))
                .unwrap_or_default(),
        };
        if entry.is_hole() {
            return Ok(None);
        }
        let node = load(store, place, entry)?;
        self.clean.lock().insert(place, node.clone());
        Ok(Some(node))
    }

    /// Makes a node dirty, after which [`set`](Self::set) can change its children.
    pub(crate) fn pin(&mut self, store: &Store, place: Place) -> Result<()> {
        if self.dirty.contains_key(&place) {
            return Ok(());
        }
        if place != ROOT {
            self.pin(store, place.parent())?;
        }
        let node = self.node(store, place)?.unwrap_or_else(|| Arc::new(Node([0; BLOCK])));
        self.clean.get_mut().remove(place);
        self.dirty.insert(place, node);
        Ok(())
    }

    /// Returns the entry that was there.
    pub(crate) fn set(&mut self, place: Place, entry: Entry) -> Entry {
        if place == ROOT {
            return std::mem::replace(&mut self.root, entry);
        }
        let parent = self.dirty.get_mut(&place.parent()).expect("the parent was pinned");
        let stored =
            &mut Arc::make_mut(parent).0.as_chunks_mut().0[(place.index % FANOUT) as usize];
        Entry::decode(&std::mem::replace(stored, entry.encode()))
    }

    /// Writes the dirty nodes to free slots, children first. It can be tried again after an error.
    pub(crate) fn flush(&mut self, store: &mut Store, space: &mut Space) -> Result<()> {
        while let Some((&Place { level, .. }, _)) = self.dirty.first_key_value() {
            let batch = self.dirty.iter().take_while(|(place, _)| place.level == level).take(BATCH);
            let (empty, filled): (Vec<_>, Vec<_>) = batch
                .map(|(&place, node)| (place, node.clone()))
                .partition(|(_, node)| node.0 == [0; BLOCK]);
            let slots = space.take(filled.len(), &store.top)?;
            let blocks = filled.iter().map(|(place, node)| (*place, &node.0[..]));
            let entries = store
                .write(blocks, &slots, true)
                .inspect_err(|_| slots.iter().for_each(|&slot| space.release(slot)))?;
            let holes = empty.into_iter().map(|node| (node, Entry::default()));
            for ((place, node), entry) in filled.into_iter().zip(entries).chain(holes) {
                space.release(self.set(place, entry).slot);
                self.dirty.remove(&place);
                self.clean.get_mut().insert(place, node);
            }
        }
        Ok(())
    }

    /// Visits the nodes over `blocks`, in order. It reads each clean one from the host again.
    pub(crate) fn walk(
        &self,
        store: &Store,
        blocks: &Range<u64>,
        visit: &mut dyn FnMut(Visit) -> Result<()>,
    ) -> Result<()> {
        let mut ahead = vec![(ROOT, self.root)];
        while let Some((place, entry)) = ahead.pop() {
            let (covered, dirty) = (place.blocks(), self.dirty.get(&place));
            if covered.end <= blocks.start || blocks.end <= covered.start {
                continue;
            }
            let node = match dirty {
                Some(node) => node.clone(),
                None if entry.is_hole() => continue,
                None => match load(store, place, entry) {
                    Err(Error::Damaged) => {
                        visit(Visit::Damaged(covered.start..covered.end.min(blocks.end)))?;
                        continue;
                    }
                    node => node?,
                },
            };
            visit(Visit::Node(place, entry, &node))?;
            if place.level > 1 {
                // A dirty child that was never written is still a hole in its parent.
                let (child, Range { start, end }) =
                    (|index| Place { level: place.level - 1, index }, place.children());
                let mut children: Vec<_> = node.filled(place).map(|(index, _)| index).collect();
                children.extend(self.dirty.range(child(start)..child(end)).map(|(it, _)| it.index));
                children.sort_unstable();
                children.dedup();
                ahead.extend(children.iter().rev().map(|&index| (child(index), node.entry(index))));
            }
        }
        Ok(())
    }
}

fn load(store: &Store, place: Place, entry: Entry) -> Result<Arc<Node>> {
    let mut node = Arc::new(Node([0; BLOCK]));
    store.read(place, &[entry], &mut Arc::make_mut(&mut node).0)?;
    Ok(node)
}

impl Node {
    /// `index` is that of the child's place.
    pub(crate) fn entry(&self, index: u32) -> Entry {
        Entry::decode(&self.0.as_chunks::<ENTRY>().0[(index % FANOUT) as usize])
    }

    /// The children of the node at `place` that are not holes.
    pub(crate) fn filled(&self, place: Place) -> impl Iterator<Item = (u32, Entry)> {
        let stored = place.children().zip(self.0.as_chunks::<ENTRY>().0);
        stored
            .filter(|(_, it)| !matches!(it, [0, 0, 0, 0, ..]))
            .map(|(index, it)| (index, Entry::decode(it)))
    }
}

impl Place {
    pub(crate) fn parent(self) -> Self {
        Self { level: self.level + 1, index: self.index / FANOUT }
    }

    fn children(self) -> Range<u32> {
        self.index * FANOUT..(self.index + 1) * FANOUT
    }

    fn blocks(self) -> Range<u64> {
        let (index, width) = (u64::from(self.index), u64::from(FANOUT).pow(self.level.into()));
        index * width..(index + 1) * width
    }
}

impl Cache {
    fn get(&mut self, place: Place) -> Option<Arc<Node>> {
        if let Some(node) = self.young.get(&place) {
            return Some(node.clone());
        }
        let node = self.old.remove(&place)?;
        self.insert(place, node.clone());
        Some(node)
    }

    fn insert(&mut self, place: Place, node: Arc<Node>) {
        if self.young.len() >= self.generation {
            self.old = std::mem::take(&mut self.young);
        }
        self.young.insert(place, node);
    }

    fn remove(&mut self, place: Place) {
        self.young.remove(&place);
        self.old.remove(&place);
    }
}
