//! Making a volume, and finding its newest whole commit again.

use secret::Key;

use crate::cipher::{Cipher, Place};
use crate::commit::Journal;
use crate::device::{Mode, block_count};
use crate::log::{Changes, Commit, History, Log, State};
use crate::space::Space;
use crate::store::{Entry, Store};
use crate::tree::{Tree, Visit};
use crate::{Anchor, Disk, Error, Host, Label, MAX_BLOCKS, Mark, Options, Protection, Result};

impl Disk {
    /// Makes an empty volume. If the anchor knows one already, that is like accepting an older copy.
    pub fn create(
        host: Box<dyn Host>,
        mut anchor: Box<dyn Anchor>,
        label: Label,
        blocks: u64,
        options: &Options,
    ) -> Result<Self> {
        let (blocks, mark) = (block_count(blocks)?, anchor.read()?);
        if label.protection == Protection::Verity {
            return Err(Error::Image);
        } else if mark.is_some() && !anchor.may_accept() {
            return Err(Error::Exists);
        }
        let (mut store, mut log) =
            (Store::new(host, Cipher::new(anchor.key(), &label)), Log::new(&label));
        log.format(&label, &store.top)?;
        let state = State { blocks, slots: log.end(), ..State::default() };
        log.write_head(&mut store.top, state, Entry::default())?;
        let mut disk = Self::empty(label, store, blocks, options);
        disk.space = Space::new(log.end());
        disk.claim(log, anchor, mark)
    }

    /// Opens a volume for writing, in a new epoch: any other writer can commit no more.
    pub fn open(
        host: Box<dyn Host>,
        mut anchor: Box<dyn Anchor>,
        options: &Options,
    ) -> Result<Self> {
        let (disk, log, mark) = Self::recover_fresh(host, &mut *anchor, options)?;
        disk.find_space(&log)?.claim(log, anchor, Some(mark))
    }

    /// Writes nothing, either to the volume or to its anchor.
    pub fn open_read_only(
        host: Box<dyn Host>,
        mut anchor: Box<dyn Anchor>,
        options: &Options,
    ) -> Result<Self> {
        Ok(Self::recover_fresh(host, &mut *anchor, options)?.0)
    }

    /// Opens any authentic copy of a volume, and makes it the newest.
    pub fn accept(
        host: Box<dyn Host>,
        mut anchor: Box<dyn Anchor>,
        options: &Options,
    ) -> Result<Self> {
        if !anchor.may_accept() {
            return Err(Error::Anchor("the owner has not allowed an older copy".into()));
        }
        let mark = anchor.read()?;
        let (disk, log) = Self::recover(host, anchor.key(), mark.as_ref(), options)?;
        disk.find_space(&log)?.claim(log, anchor, mark)
    }

    /// An empty `vericrypt` disk under a key that is never stored. It never syncs.
    pub fn ephemeral(scratch: Box<dyn Host>, blocks: u64, options: &Options) -> Result<Self> {
        let label = Label::new(Protection::Vericrypt);
        let store = Store::new(scratch, Cipher::new(&Key::generate(), &label));
        Ok(Self::empty(label, store, block_count(blocks)?, options))
    }

    /// An ephemeral disk that starts with this one's blocks, and leaves this one's file as it is.
    pub fn into_ephemeral(mut self, scratch: Box<dyn Host>) -> Result<Self> {
        let cipher = Cipher::new(&Key::generate(), &Label::new(Protection::Vericrypt));
        let first = self.space.end();
        self.store.cover(scratch, cipher, first);
        Ok(Self { space: Space::new(first), mode: Mode::Ephemeral, ..self })
    }

    /// Ephemeral, for now.
    pub(crate) fn empty(label: Label, store: Store, blocks: u32, options: &Options) -> Self {
        let tree = Tree::new(Entry::default(), options.cached_nodes());
        // Slot 0 stands for a hole.
        let (space, mode) = (Space::new(1), Mode::Ephemeral);
        Self { label, store, tree, space, mode, options: *options, blocks, used: 0 }
    }

    fn recover_fresh(
        host: Box<dyn Host>,
        anchor: &mut dyn Anchor,
        options: &Options,
    ) -> Result<(Self, Log, Mark)> {
        let mark = anchor.read()?;
        let (disk, log) = Self::recover(host, anchor.key(), mark.as_ref(), options)?;
        let mark = mark.ok_or(Error::Diverged)?;
        if mark.volume != disk.label.id {
            return Err(Error::OtherVolume);
        } else if disk.label.protection == Protection::Vericrypt {
            is_fresh(&log.last, &mark)?;
        }
        Ok((disk, log, mark))
    }

    /// Finds the newest commit that is whole, however old that is.
    fn recover(
        host: Box<dyn Host>,
        key: &Key,
        mark: Option<&Mark>,
        options: &Options,
    ) -> Result<(Self, Log)> {
        let label = Label::read(&*host)?;
        if label.protection == Protection::Verity {
            return Err(Error::Image);
        }
        let store = Store::new(host, Cipher::new(key, &label));
        let mut history = Log::read(&label, &store.top)?;
        // Only the last record can have outrun its blocks, and not if it was anchored.
        if mark.is_none_or(|mark| mark.root != history.log.last.tag)
            && let Some((_, changes)) = history.records.last()
            && !is_whole(&store, changes)?
            && let Some((before, _)) = history.records.pop()
        {
            history.log = before;
        }
        Self::replay(label, store, history, options)
    }

    /// Read-only, for now.
    pub(crate) fn replay(
        label: Label,
        store: Store,
        History { root, records, log }: History,
        options: &Options,
    ) -> Result<(Self, Log)> {
        let mut tree = Tree::new(root, options.cached_nodes());
        for (index, entry) in records.into_iter().flat_map(|(_, changes)| changes) {
            tree.pin(&store, Place::data(index).parent())?;
            tree.set(Place::data(index), entry);
        }
        let State { blocks, used, slots, .. } = log.last.state;
        let (space, mode) = (Space::new(slots), Mode::ReadOnly);
        Ok((Self { label, store, tree, space, mode, options: *options, blocks, used }, log))
    }

    fn find_space(self, log: &Log) -> Result<Self> {
        let (mut space, mut damaged) = (Space::new(log.end()), false);
        self.tree.walk(&self.store, &(0..MAX_BLOCKS), &mut |visit| {
            match visit {
                Visit::Node(place, entry, node) => {
                    space.occupy(entry.slot);
                    if place.level == 1 {
                        node.filled(place).for_each(|(_, entry)| space.occupy(entry.slot));
                    }
                }
                Visit::Damaged(_) => damaged = true,
            }
            Ok(())
        })?;
        // The node may yet be repaired, and there is no telling where its blocks are.
        if damaged {
            (log.end()..log.last.state.slots).for_each(|slot| space.occupy(slot));
        }
        Ok(Self { space, ..self })
    }

    /// Takes the next writer epoch, unless the anchor has moved on from `seen`.
    fn claim(self, log: Log, mut anchor: Box<dyn Anchor>, seen: Option<Mark>) -> Result<Self> {
        // A writer that was killed may have left its last commit in the host's cache alone.
        self.store.top.host.sync()?;
        let mark = Mark {
            volume: self.label.id,
            epoch: seen.map_or(1, |seen| seen.epoch.saturating_add(1)),
            writer: secret::random(),
            sequence: log.last.state.sequence,
            root: log.last.tag,
        };
        anchor.swap(seen.as_ref(), &mark)?;
        let journal = Journal::new(log, anchor, mark, self.label.protection);
        Ok(Self { mode: Mode::Durable(Box::new(journal)), ..self })
    }
}

/// A crash between volume and anchor leaves the volume ahead, but only by the anchor's own writer.
fn is_fresh(Commit { state, tag }: &Commit, mark: &Mark) -> Result<()> {
    if *tag == mark.root || state.writer == mark.writer && state.sequence > mark.sequence {
        Ok(())
    } else if state.sequence < mark.sequence {
        Err(Error::Older)
    } else {
        Err(Error::Diverged)
    }
}

fn is_whole(store: &Store, changes: &Changes) -> Result<bool> {
    for (&index, entry) in changes {
        if !entry.is_hole() && !store.is_whole(index, entry)? {
            return Ok(false);
        }
    }
    Ok(true)
}
