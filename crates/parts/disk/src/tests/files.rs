//! Real files, through each kind of I/O.

use super::*;
use crate::{Error, Host, HostFile, Io, Ring};

fn kinds_of_io() -> Vec<Io> {
    match with_uring(Ring::group(&tempfile::tempfile().unwrap(), 1, true)) {
        Some(_) => vec![Io::Sync, Io::Uring, Io::UringPoll],
        None => vec![Io::Sync],
    }
}

#[test]
fn each_kind_of_io_reads_what_another_wrote_on_many_threads() {
    let (folder, anchor) = (tempfile::tempdir().unwrap(), MemoryAnchor::default());
    let (folder, mut dice) = (&folder.path().join("new"), Rng::with_seed(3));
    assert!(matches!(HostFile::open(folder, Io::Sync), Err(Error::Missing)));
    let host = Box::new(HostFile::create(folder, Io::Sync).unwrap());
    let (label, mut model) = (Label::new(Protection::Crypt), Model::default());
    drop(Disk::create(host, Box::new(anchor.clone()), label, MAX_BLOCKS, &SMALL).unwrap());
    assert!(matches!(HostFile::create(folder, Io::Sync), Err(Error::Exists)));
    for io in kinds_of_io().into_iter().chain([Io::Sync]) {
        let host = Box::new(HostFile::open(folder, io).unwrap());
        let mut disk = Disk::open(host, Box::new(anchor.clone()), &SMALL).unwrap();
        assert!(matches!(HostFile::open_read_only(folder, Io::Sync), Err(Error::InUse)));
        std::thread::scope(|threads| {
            for _ in 0..6 {
                threads.spawn(|| assert!(model.matches(&disk), "{io}"));
            }
        });
        (0..30).for_each(|_| model.change(&mut disk, &mut dice).unwrap());
        disk.close().unwrap();
    }
}

#[test]
fn more_runs_than_lanes_all_arrive_and_a_short_file_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    for io in kinds_of_io() {
        let host = HostFile::scratch(folder.path(), io).unwrap();
        let blocks: Vec<_> = (0..200).map(|block| content(block, 0)).collect();
        let runs: Vec<_> = (0..).step_by(BLOCK).zip(blocks.iter().map(Vec::as_slice)).collect();
        host.write(&runs).unwrap();
        let mut all = vec![0; 200 * BLOCK];
        let short = host.read(&mut [(1, &mut all)]).unwrap_err();
        assert_eq!(short.kind(), std::io::ErrorKind::UnexpectedEof, "{io}");
        host.read(&mut [(0, &mut all)]).unwrap();
        assert!(all == blocks.concat(), "{io}");
    }
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_newer_format_is_named_and_left_alone() {
    let (volume, _) = Volume::create(Protection::Vericrypt);
    volume.host.write(&[(0, &[2])]).unwrap();
    let before = volume.host.bytes();
    assert!(volume.accept().unwrap_err().to_string().contains("has format version 2"));
    assert!(volume.host.bytes() == before);
}

/// Each has block 1 in its tree and block 200 in its log. They are never written again.
#[test]
fn a_volume_of_format_1_still_opens() {
    let key = secret::Key::try_from(secret::Secret::new(vec![1; 32])).unwrap();
    for stored in [&include_bytes!("format-1.vericrypt")[..], include_bytes!("format-1.crypt")] {
        let volume = Volume { anchor: MemoryAnchor::new(key.clone()), ..Volume::default() };
        let (blocks, mark) = stored.split_at(stored.len() / BLOCK * BLOCK);
        volume.host.set_bytes(blocks.to_vec());
        volume.anchor.set_mark(Some(crate::Mark::decode(mark).unwrap()));
        assert!(Model([(1, 1), (200, 2)].into()).matches(&volume.open().unwrap()));
    }
}
