//! The records of a `plain` or `crypt` volume, which the host can change unnoticed.

use std::sync::LazyLock;

use disk::simulation::SimulatedHost;
use disk::{BLOCK, Disk, Options};
use fsserver::{Change, FileSystem, Files, Kind, New, Owner, ROOT, Replace};

const BLOCKS: u64 = 64;
/// The blocks of a sound volume whose tree has two levels.
static SOUND: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut files = FileSystem::format(scratch(), Owner::default()).expect("a new disk");
    for number in 0..12 {
        let made = files.make(ROOT, &[b'a' + number; 250], new(Kind::File), &[]).expect("room");
        if number < 2 {
            files.write(made.inode, Some(4000), &[number; 200]).expect("room");
        }
    }
    files.sync().expect("a sound host");
    let mut blocks = vec![0; 10 * BLOCK];
    files.disk().read(0, &mut blocks).expect("a sound host");
    blocks
});

/// Each three bytes of the input are a place in the volume, and what to put there.
pub fn run(input: &[u8]) {
    let (mut disk, mut blocks) = (scratch(), SOUND.clone());
    for &[high, low, byte] in input.as_chunks().0 {
        let place = usize::from(u16::from_be_bytes([high, low])) % blocks.len();
        blocks[place] = byte;
    }
    disk.write(0, &blocks).expect("a sound host");
    let Ok(mut files) = FileSystem::open(disk) else { return };
    let was_sound = files.check(&mut drop).is_ok();
    _ = files.make(ROOT, b"new", new(Kind::Folder), &[]);
    for entry in files.entries(ROOT).unwrap_or_default().iter().take(3) {
        _ = files.read(entry.inode, 1, &mut [0; 5000]);
        _ = files.write(entry.inode, None, b"more");
        _ = files.next_data(entry.inode, 0);
        _ = files.change(entry.inode, &Change { size: Some(9), ..Change::default() });
        _ = files.rename((ROOT, &entry.name), (ROOT, b"moved"), Replace::Allowed);
    }
    assert!(!was_sound || files.check(&mut drop).is_ok());
}

/// They touch the start and the end of each block, where slots and values are.
pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |block: u8| [[block << 4, 2, 1], [block << 4, 12, 0], [block << 4 | 15, 240, 1]];
    (1..10).flat_map(seed).map(Vec::from).collect()
}

fn scratch() -> Disk {
    let options = Options { reserve: 0, ..Options::default() };
    Disk::ephemeral(Box::new(SimulatedHost::default()), BLOCKS, &options).expect("a sound host")
}

fn new(kind: Kind) -> New {
    New { kind, permissions: 0o700, owner: Owner::default(), device: 0 }
}
