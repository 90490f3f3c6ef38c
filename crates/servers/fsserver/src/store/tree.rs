//! The sorted map.

use std::ops::Range;

use super::node::{Key, Node};
use super::{ROOT_NODE, Store, Urgency};
use crate::{Error, Result};

/// The way from the root to where a key belongs.
struct Path {
    /// Each branch, and the slot that leads on.
    branches: Vec<(u64, usize)>,
    leaf: u64,
    /// The least key of the leaves after this one.
    bound: Option<Key>,
}

impl Store {
    pub(crate) fn get(&mut self, key: Key) -> Result<Option<&[u8]>> {
        let leaf = self.descend(key)?.leaf;
        let leaf = self.node(leaf, Some(0))?;
        Ok(leaf.search(key).ok().map(|slot| leaf.value(slot)))
    }

    /// Shows `visit` each entry in order, until it returns something.
    pub(crate) fn find<T>(
        &mut self,
        Range { mut start, end }: Range<Key>,
        mut visit: impl FnMut(Key, &[u8]) -> Option<T>,
    ) -> Result<Option<T>> {
        while start < end {
            let Path { leaf, bound, .. } = self.descend(start)?;
            let leaf = self.node(leaf, Some(0))?;
            for slot in leaf.search(start).unwrap_or_else(|next| next)..leaf.len() {
                if leaf.key(slot) >= end {
                    return Ok(None);
                }
                if let Some(found) = visit(leaf.key(slot), leaf.value(slot)) {
                    return Ok(Some(found));
                }
            }
            start = bound.unwrap_or(end);
        }
        Ok(None)
    }

    /// `urgency` applies only where a value is replaced by one of the same length.
    pub(crate) fn put(&mut self, key: Key, value: &[u8], urgency: Urgency) -> Result<()> {
        let path = self.descend(key)?;
        let leaf = self.node(path.leaf, Some(0))?;
        match leaf.search(key) {
            Ok(slot) if leaf.value(slot) == value => Ok(()),
            Ok(slot) if leaf.value(slot).len() == value.len() => {
                self.edit(path.leaf, urgency).map(|leaf| leaf.overwrite(slot, value))
            }
            Ok(slot) => {
                self.edit(path.leaf, Urgency::Data)?.remove(slot);
                self.insert(&path.branches, (path.leaf, slot), key, value)
            }
            Err(slot) => self.insert(&path.branches, (path.leaf, slot), key, value),
        }
    }

    pub(crate) fn remove(&mut self, key: Key) -> Result<()> {
        let Path { mut branches, leaf: mut block, .. } = self.descend(key)?;
        let Ok(slot) = self.node(block, Some(0))?.search(key) else { return Ok(()) };
        self.edit(block, Urgency::Data)?.remove(slot);
        while let Some((parent, slot)) = branches.pop() {
            if !self.node(block, None)?.is_sparse() {
                break;
            }
            if !(slot > 0 && self.merge(parent, slot)?) {
                self.merge(parent, slot + 1)?;
            }
            block = parent;
        }
        loop {
            let root = self.node(ROOT_NODE, None)?;
            let (Some(below), 1) = (root.level().checked_sub(1), root.len()) else { return Ok(()) };
            let child = root.child(0);
            *self.edit(ROOT_NODE, Urgency::Data)? = self.node(child, Some(below))?.clone();
            self.release(child..child + 1);
        }
    }

    /// Every node's block but the root's, after a check that its keys are where a search looks.
    pub(crate) fn node_blocks(&mut self) -> Result<Vec<u64>> {
        let (mut blocks, mut waiting) = (Vec::new(), vec![(ROOT_NODE, None, 0..Key::MAX)]);
        while let Some((block, level, keys)) = waiting.pop() {
            let node = self.node(block, level)?;
            if keys.is_empty() || (0..node.len()).any(|slot| !keys.contains(&node.key(slot))) {
                return Err(Error::Damaged("a node's keys are out of order"));
            }
            let Some(below) = node.level().checked_sub(1) else {
                self.trim();
                continue;
            };
            for slot in 0..node.len() {
                let end = if slot + 1 < node.len() { node.key(slot + 1) } else { keys.end };
                waiting.push((node.child(slot), Some(below), node.key(slot)..end));
                blocks.push(node.child(slot));
            }
        }
        Ok(blocks)
    }

    /// Gives each node at `limit` or above a new block.
    pub(crate) fn move_nodes_below(&mut self, limit: u64) -> Result<()> {
        let mut waiting = vec![(ROOT_NODE, None)];
        while let Some((block, level)) = waiting.pop() {
            let node = self.node(block, level)?.clone();
            let Some(below) = node.level().checked_sub(1) else { continue };
            for slot in 0..node.len() {
                let mut child = node.child(slot);
                if child >= limit {
                    let moved = self.node(child, Some(below))?.clone();
                    self.release(child..child + 1);
                    child = self.add_node(moved)?;
                    self.edit(block, Urgency::Data)?.overwrite(slot, &child.to_le_bytes());
                }
                if below > 0 {
                    waiting.push((child, Some(below)));
                }
            }
        }
        Ok(())
    }

    fn descend(&mut self, key: Key) -> Result<Path> {
        let (mut path, mut level) =
            (Path { branches: Vec::new(), leaf: ROOT_NODE, bound: None }, None);
        loop {
            let node = self.node(path.leaf, level)?;
            level = node.level().checked_sub(1);
            if level.is_none() {
                return Ok(path);
            }
            let slot = node.search(key).unwrap_or_else(|next| next.saturating_sub(1));
            if slot + 1 < node.len() {
                path.bound = Some(node.key(slot + 1));
            }
            if path.bound.is_some_and(|bound| bound <= key) {
                return Err(Error::Damaged("a node's keys are out of order"));
            }
            path.branches.push((path.leaf, slot));
            path.leaf = node.child(slot);
        }
    }

    fn insert(
        &mut self,
        branches: &[(u64, usize)],
        (block, slot): (u64, usize),
        key: Key,
        value: &[u8],
    ) -> Result<()> {
        let node = self.edit(block, Urgency::Data)?;
        if node.has_room_for(value) {
            node.insert(slot, key, value);
            return Ok(());
        }
        let [left, right] = node.split(slot, key, value);
        let separator = right.key(0);
        let right = self.add_node(right)?.to_le_bytes();
        if let Some((&(parent, slot), above)) = branches.split_last() {
            *self.edit(block, Urgency::Data)? = left;
            return self.insert(above, (parent, slot + 1), separator, &right);
        }
        let mut root = Node::empty(left.level() + 1);
        root.insert(0, 0, &self.add_node(left)?.to_le_bytes());
        root.insert(1, separator, &right);
        *self.edit(ROOT_NODE, Urgency::Data)? = root;
        Ok(())
    }

    /// Moves the child at `slot` into the one before it, if there is such a child and both fit.
    fn merge(&mut self, parent: u64, slot: usize) -> Result<bool> {
        let node = self.node(parent, None)?;
        if slot >= node.len() {
            return Ok(false);
        }
        let (level, left, right) =
            (node.level().checked_sub(1), node.child(slot - 1), node.child(slot));
        let moved = self.node(right, level)?.clone();
        if !self.node(left, level)?.fits_with(&moved) {
            return Ok(false);
        }
        self.edit(left, Urgency::Data)?.append(&moved);
        self.edit(parent, Urgency::Data)?.remove(slot);
        self.release(right..right + 1);
        Ok(true)
    }
}
