//! A volume as a whole: checking all of it, and copying it to a read-only image.
//!
//! An image is laid out like any volume, with no log and with hashes for seals. One digest of its
//! label and head pins it, so it needs no key and no anchor.

use std::ops::Range;

use secret::Digest;

use crate::cipher::Cipher;
use crate::log::{Log, State};
use crate::space::Space;
use crate::store::Store;
use crate::tree::Visit;
use crate::{BLOCK, Disk, Error, Host, Label, Options, Protection, Result, VolumeId};

/// What [`Disk::check`] found.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// How many blocks of data were read and are sound.
    pub blocks: u64,
    /// In order. Under a damaged node, holes count too.
    pub damaged: Vec<Range<u64>>,
}

/// The same blocks always give the same image.
const IMAGE: Label = Label { id: VolumeId([0; 16]), protection: Protection::Verity, log: 0 };

impl Disk {
    /// Reads every node and block from the host. `progress` hears how many blocks are done.
    pub fn check(&self, progress: &mut dyn FnMut(u64)) -> Result<Report> {
        let (mut report, mut done, mut buffer) = (Report::default(), 0, Vec::new());
        self.each_run(&mut |run, sound| {
            if !sound {
                report.damage(run);
                return Ok(());
            }
            done += run.end - run.start;
            if self.is_sound(&run, &mut buffer)? {
                report.blocks += run.end - run.start;
            } else {
                for block in run.map(|block| block..block + 1) {
                    if self.is_sound(&block, &mut buffer)? {
                        report.blocks += 1;
                    } else {
                        report.damage(block);
                    }
                }
            }
            progress(done);
            Ok(())
        })?;
        Ok(report)
    }

    /// Copies the present blocks to an image, and returns its root hash.
    pub fn export(&self, host: Box<dyn Host>) -> Result<Digest> {
        let (mut log, mut buffer) = (Log::new(&IMAGE), Vec::new());
        // Not the caller's, since the size of the cache decides where nodes land.
        let options = Options { reserve: 0, ..Options::default() };
        let mut image = Self::empty(IMAGE, Store::new(host, Cipher::Hashed), self.blocks, &options);
        image.space = Space::new(log.end());
        log.format(&IMAGE, &image.store.top)?;
        self.each_run(&mut |run, sound| {
            if !sound || !self.is_sound(&run, &mut buffer)? {
                return Err(Error::Damaged);
            }
            image.write(run.start, &buffer)
        })?;
        image.flush_tree()?;
        let (layer, slots) = (&mut image.store.top, image.space.high_water());
        let state = State { blocks: image.blocks, used: image.used, slots, ..State::default() };
        log.write_head(layer, state, image.tree.root)?;
        layer.host.shorten(layer.offset(slots))?;
        layer.host.sync()?;
        Ok(root_hash(&state, &image))
    }

    /// Opens what [`export`](Self::export) made.
    pub fn open_image(host: Box<dyn Host>, root: Digest, options: &Options) -> Result<Self> {
        if Label::read(&*host)? != IMAGE {
            return Err(Error::Damaged);
        }
        let store = Store::new(host, Cipher::Hashed);
        let history = Log::read(&IMAGE, &store.top)?;
        let (image, log) = Self::replay(IMAGE, store, history, options)?;
        if root_hash(&log.last.state, &image) == root { Ok(image) } else { Err(Error::Damaged) }
    }

    /// Visits each run of blocks that hold data within a leaf, or that are under an unsound node.
    fn each_run(&self, visit: &mut dyn FnMut(Range<u64>, bool) -> Result<()>) -> Result<()> {
        self.tree.walk(&self.store, &(0..self.blocks()), &mut |found| match found {
            Visit::Node(place, _, leaf) if place.level == 1 => {
                let filled: Vec<u64> = leaf.filled(place).map(|(index, _)| index.into()).collect();
                let mut runs = filled.chunk_by(|a, b| a + 1 == *b);
                runs.try_for_each(|run| visit(run[0]..run[0] + run.len() as u64, true))
            }
            Visit::Node(..) => Ok(()),
            Visit::Damaged(blocks) => visit(blocks, false),
        })
    }

    /// Reads a run into `buffer`.
    fn is_sound(&self, run: &Range<u64>, buffer: &mut Vec<u8>) -> Result<bool> {
        buffer.resize(run.clone().count() * BLOCK, 0);
        match self.read(run.start, buffer) {
            Err(Error::Damaged) => Ok(false),
            read => read.map(|()| true),
        }
    }
}

fn root_hash(state: &State, image: &Disk) -> Digest {
    let counts = [state.blocks, state.used, state.slots].map(u32::to_le_bytes);
    let parts = [&IMAGE.encode()[..], counts.as_flattened(), &image.tree.root.encode()];
    Digest::of_parts("phoenix image", &parts)
}

impl Report {
    fn damage(&mut self, blocks: Range<u64>) {
        match self.damaged.last_mut() {
            Some(last) if last.end == blocks.start => last.end = blocks.end,
            _ => self.damaged.push(blocks),
        }
    }
}
