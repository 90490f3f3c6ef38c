//! Each test checks a disk against a model of what its blocks should hold.

mod anchors;
mod crashes;
mod files;
mod kinds;
mod tampering;

use std::collections::BTreeMap;

use fastrand::Rng;
use notation::Size;

use crate::simulation::{MemoryAnchor, SimulatedHost};
use crate::{BLOCK, Disk, Label, MAX_BLOCKS, Options, Protection, Result};

const KINDS: [Protection; 3] = [Protection::Vericrypt, Protection::Crypt, Protection::Plain];
/// With a short log too, so that a few writes reach every limit.
const SMALL: Options = Options { cache: Size(0), reserve: 24 };
const LOG: u32 = 6;

#[derive(Clone, Default)]
struct Volume {
    host: SimulatedHost,
    anchor: MemoryAnchor,
}

/// The stamp of each block that is not zeros.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Model(BTreeMap<u64, u64>);

impl Volume {
    fn create(protection: Protection) -> (Self, Disk) {
        let (volume, label) = (Self::default(), Label { log: LOG, ..Label::new(protection) });
        let (host, anchor) = (Box::new(volume.host.clone()), Box::new(volume.anchor.clone()));
        (volume, Disk::create(host, anchor, label, MAX_BLOCKS, &SMALL).unwrap())
    }

    fn open(&self) -> Result<Disk> {
        Disk::open(Box::new(self.host.clone()), Box::new(self.anchor.clone()), &SMALL)
    }

    fn open_read_only(&self) -> Result<Disk> {
        Disk::open_read_only(Box::new(self.host.clone()), Box::new(self.anchor.clone()), &SMALL)
    }

    fn accept(&self) -> Result<Disk> {
        Disk::accept(Box::new(self.host.clone()), Box::new(self.anchor.clone()), &SMALL)
    }

    /// Another copy of the bytes, under the same anchor.
    fn copy(&self) -> Self {
        let copy = Self { host: SimulatedHost::default(), anchor: self.anchor.clone() };
        copy.host.set_bytes(self.host.bytes());
        copy
    }
}

fn content(block: u64, stamp: u64) -> Vec<u8> {
    [*b"phoenix!", *b"a block:", block.to_le_bytes(), stamp.to_le_bytes()]
        .concat()
        .repeat(BLOCK / 32)
}

impl Model {
    fn write(&mut self, disk: &mut Disk, block: u64, count: u64, stamp: u64) -> Result<()> {
        let blocks: Vec<_> = (block..block + count).map(|block| content(block, stamp)).collect();
        disk.write(block, &blocks.concat())?;
        self.0.extend((block..block + count).map(|block| (block, stamp)));
        Ok(())
    }

    /// A write or a discard: mostly near the edge of a leaf, and at times far off in the tree.
    fn change(&mut self, disk: &mut Disk, dice: &mut Rng) -> Result<()> {
        let block = match dice.u8(..4) {
            0 => [16_380, 1 << 21, (1 << 28) - 2, MAX_BLOCKS - 400][dice.usize(..4)],
            _ => 100 + dice.u64(..60),
        };
        let count = if dice.u8(..16) == 0 { dice.u64(60..130) } else { dice.u64(1..5) };
        if dice.u8(..5) > 0 {
            return self.write(disk, block, count, dice.u64(..));
        }
        disk.discard(block, 3 * count)?;
        self.0.retain(|at, _| !(block..block + 3 * count).contains(at));
        Ok(())
    }

    fn expected(&self, block: u64) -> Vec<u8> {
        self.0.get(&block).map_or(vec![0; BLOCK], |&stamp| content(block, stamp))
    }

    /// Every block must be readable, whether or not it matches.
    fn matches(&self, disk: &Disk) -> bool {
        let (report, mut read) = (disk.check(&mut |_| {}).unwrap(), vec![0; BLOCK]);
        assert_eq!((report.blocks, report.damaged), (disk.used(), vec![]));
        disk.used() == self.0.len() as u64
            && self.0.keys().all(|&block| {
                disk.read(block, &mut read).unwrap();
                read == self.expected(block)
            })
    }
}

/// Containers often forbid io_uring.
pub(crate) fn with_uring<T>(made: std::io::Result<T>) -> Option<T> {
    use std::io::ErrorKind::{PermissionDenied, Unsupported};
    match made {
        Err(error) if matches!(error.kind(), PermissionDenied | Unsupported) => {
            fixtures::skip("this kernel offers no io_uring");
            None
        }
        made => Some(made.unwrap()),
    }
}
