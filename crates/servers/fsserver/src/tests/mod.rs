//! The file system on a simulated host. What needs a mount is in `tests/e2e/volumes`.

mod calls;
mod copies;
mod faults;
mod model;
mod posix;

use std::collections::BTreeMap;
use std::path::Path;

use disk::simulation::{MemoryAnchor, SimulatedHost};
use disk::{Disk, Label, Options, Protection};
use fastrand::Rng;
use rustix::io::Errno;

use crate::{Attributes, FileSystem, Files, Kind, New, Owner, ROOT, Result};

#[derive(Clone, Default)]
struct Machine {
    host: SimulatedHost,
    anchor: MemoryAnchor,
}

/// Each path, and its bytes unless it is a folder.
type Tree = BTreeMap<String, Option<Vec<u8>>>;

impl Machine {
    fn format(&self, protection: Protection, blocks: u64) -> FileSystem {
        let (host, anchor) = (Box::new(self.host.clone()), Box::new(self.anchor.clone()));
        let disk = Disk::create(host, anchor, Label::new(protection), blocks, &options());
        FileSystem::format(disk.unwrap(), Owner::default()).unwrap()
    }

    fn disk(&self) -> disk::Result<Disk> {
        Disk::open(Box::new(self.host.clone()), Box::new(self.anchor.clone()), &options())
    }

    fn open(&self) -> Result<FileSystem> {
        FileSystem::open(self.disk()?)
    }
}

fn options() -> Options {
    Options { reserve: 64, ..Options::default() }
}

fn empty(blocks: u64) -> FileSystem {
    Machine::default().format(Protection::Vericrypt, blocks)
}

fn new(kind: Kind) -> New {
    New { kind, permissions: 0o755, owner: Owner::default(), device: 0 }
}

fn make(files: &mut FileSystem, folder: u64, name: &str, kind: Kind) -> u64 {
    files.make(folder, name.as_bytes(), new(kind), &[]).unwrap().inode
}

fn at(files: &mut impl Files, path: &str) -> Result<Attributes> {
    files.resolve(Path::new(path), false)
}

fn content(files: &mut FileSystem, inode: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0xee; crate::narrow(files.attributes(inode)?.size)];
    assert_eq!(files.read(inode, 0, &mut bytes)?, bytes.len());
    Ok(bytes)
}

fn tree(files: &mut FileSystem) -> Result<Tree> {
    let (mut tree, mut waiting) = (Tree::new(), vec![(ROOT, String::new())]);
    while let Some((folder, path)) = waiting.pop() {
        for entry in files.entries(folder)? {
            let path = format!("{path}/{}", String::from_utf8_lossy(&entry.name));
            if entry.kind == Kind::Folder {
                tree.insert(path.clone(), None);
                waiting.push((entry.inode, path));
            } else {
                tree.insert(path, Some(content(files, entry.inode)?));
            }
        }
    }
    Ok(tree)
}

#[track_caller]
fn assert_sound(files: &mut FileSystem) {
    assert_eq!(files.check(&mut drop).unwrap().damaged_blocks, 0);
}

#[track_caller]
fn refusal<T>(outcome: Result<T>) -> Errno {
    outcome.err().expect("it must be refused").errno()
}

/// Never zero, and with a period that no block size divides.
fn pattern(dice: &mut Rng, length: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..13).map(|_| dice.u8(1..)).collect();
    period.repeat(length / 13 + 1)[..length].to_vec()
}
