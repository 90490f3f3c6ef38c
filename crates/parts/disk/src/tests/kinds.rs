//! What each kind of disk does on an honest host.

use super::*;
use crate::Error;

fn shows(host: &SimulatedHost) -> bool {
    host.bytes().chunks(BLOCK).any(|block| block.starts_with(b"phoenix!a block:"))
}

#[test]
fn every_kind_keeps_what_was_committed_and_only_plain_shows_it() {
    for (protection, seed) in KINDS.into_iter().zip(0..) {
        let ((volume, mut disk), mut dice) = (Volume::create(protection), Rng::with_seed(seed));
        let mut model = Model::default();
        for round in 0..40 {
            (0..dice.u8(..8)).for_each(|_| model.change(&mut disk, &mut dice).unwrap());
            disk.commit().unwrap();
            if round % 8 == 7 {
                model.clone().change(&mut disk, &mut dice).unwrap();
                disk = volume.open().unwrap();
                assert!(model.matches(&disk), "{protection}, round {round}");
            }
        }
        let mut run = vec![1; 300 * BLOCK];
        disk.read(0, &mut run).unwrap();
        assert!(run.chunks(BLOCK).zip(0..).all(|(read, block)| read == model.expected(block)));
        disk.close().unwrap();
        assert!(model.matches(&volume.open_read_only().unwrap()));
        assert_eq!(shows(&volume.host), protection == Protection::Plain);
    }
}

#[test]
fn a_small_commit_syncs_once_and_an_empty_one_never() {
    for protection in KINDS {
        let (volume, mut disk) = Volume::create(protection);
        let before = volume.host.syncs();
        for stamp in 0..u64::from(LOG) {
            Model::default().write(&mut disk, 7, 3, stamp).unwrap();
            assert_eq!(disk.pending(), 3);
            disk.commit().unwrap();
            disk.commit().unwrap();
        }
        assert_eq!(volume.host.syncs() - before, u64::from(LOG));
    }
}

#[test]
fn rewriting_and_discarding_give_room_back() {
    let ((volume, mut disk), mut model) = (Volume::create(Protection::Vericrypt), Model::default());
    for stamp in 0..60 {
        model.write(&mut disk, 0, 50, stamp).unwrap();
        if stamp < 30 {
            disk.commit().unwrap();
        }
    }
    assert!(volume.host.bytes().len() <= 300 * BLOCK);
    disk.discard(0, MAX_BLOCKS).unwrap();
    assert_eq!(disk.used(), 0);
    disk.close().unwrap();
    assert_eq!(volume.host.bytes().len(), (3 + LOG + SMALL.reserve) as usize * BLOCK);
}

#[test]
fn resizing_cuts_blocks_off_and_bounds_requests() {
    let ((volume, mut disk), mut model) = (Volume::create(Protection::Vericrypt), Model::default());
    model.write(&mut disk, 8, 4, 1).unwrap();
    disk.resize(10).unwrap();
    disk.commit().unwrap();
    let mut disk = volume.open().unwrap();
    for (block, length) in [(10, BLOCK), (9, 2 * BLOCK), (u64::MAX, BLOCK), (0, 512)] {
        assert!(matches!(disk.read(block, &mut vec![0; length]), Err(Error::Range)));
        assert!(matches!(disk.write(block, &vec![0; length]), Err(Error::Range)));
    }
    assert!(matches!(disk.resize(MAX_BLOCKS + 1), Err(Error::TooLarge)));
    disk.resize(12).unwrap();
    disk.commit().unwrap();
    model.0.retain(|&block, _| block < 10);
    let mut disk = volume.open_read_only().unwrap();
    assert!(disk.blocks() == 12 && model.matches(&disk));
    assert!(matches!(disk.write(0, &[0; BLOCK]), Err(Error::ReadOnly)));
}

#[test]
fn a_full_host_gives_enospc_and_the_volume_stays_sound() {
    for protection in KINDS {
        let ((volume, mut disk), mut model) = (Volume::create(protection), Model::default());
        volume.host.set_capacity(Some(200 * BLOCK as u64));
        let mut writes = (0..100).map(|step| model.write(&mut disk, step * 40, 5, 1));
        assert_eq!(writes.find_map(Result::err).unwrap().errno(), 28);
        assert!(model.0.len() > 120 && model.matches(&disk));
        disk.commit().unwrap();
        drop(disk);
        volume.host.crash(0);

        // Deleting needs a little room, and then makes more.
        let mut disk = volume.open().unwrap();
        assert!(model.matches(&disk));
        assert!(matches!(model.write(&mut disk, 9000, 20, 2), Err(Error::Full)));
        disk.write_reserved(0, &content(0, 2)).unwrap();
        disk.discard(1, 9000).unwrap();
        disk.commit().unwrap();
        let mut model = Model([(0, 2)].into());
        model.write(&mut disk, 9000, 100, 3).unwrap();
        disk.close().unwrap();
        assert!(model.matches(&volume.open().unwrap()));
    }
}

#[test]
fn an_image_is_in_the_clear_and_the_same_blocks_give_the_same_root() {
    let export = |order: [u64; 3]| {
        let (scratch, host) = (SimulatedHost::default(), SimulatedHost::default());
        let mut disk = Disk::ephemeral(Box::new(scratch), 1 << 20, &SMALL).unwrap();
        let mut model = Model::default();
        order.into_iter().for_each(|block| model.write(&mut disk, block, 9, 1).unwrap());
        (disk.export(Box::new(host.clone())).unwrap(), host, model)
    };
    let (root, host, model) = export([0, 125, 70_000]);
    assert_eq!(root, export([70_000, 0, 125]).0);
    // Users pin roots, so no build may give another.
    assert_eq!(
        root.to_string(),
        "20fdcf56b526f933494d22cb0c0b1d8ac03268a5c1be37170597081e61576145"
    );
    let mut image = Disk::open_image(Box::new(host.clone()), root, &SMALL).unwrap();
    assert!(model.matches(&image) && shows(&host));
    assert!(matches!(image.discard(0, 1), Err(Error::ReadOnly)));
    let other = Box::new(export([0, 125, 70_001]).1);
    assert!(matches!(Disk::open_image(other, root, &SMALL), Err(Error::Damaged)));
}

#[test]
fn an_ephemeral_disk_starts_the_same_each_time_and_never_syncs_or_shows_a_write() {
    let ((volume, mut disk), mut base) = (Volume::create(Protection::Plain), Model::default());
    base.write(&mut disk, 90, 60, 1).unwrap();
    disk.commit().unwrap();
    let image = SimulatedHost::default();
    let root = disk.export(Box::new(image.clone())).unwrap();
    let before = (volume.host.bytes(), image.bytes());
    for seed in 0..4 {
        let start = match seed % 2 {
            0 => Disk::open_image(Box::new(image.clone()), root, &SMALL),
            _ => volume.open_read_only(),
        };
        let (scratch, mut dice) = (SimulatedHost::default(), Rng::with_seed(seed));
        let mut disk = start.unwrap().into_ephemeral(Box::new(scratch.clone())).unwrap();
        let mut model = base.clone();
        assert!(model.matches(&disk));
        (0..40).for_each(|_| model.change(&mut disk, &mut dice).unwrap());
        disk.commit().unwrap();
        assert!(model.matches(&disk));
        assert!(scratch.syncs() == 0 && !shows(&scratch));
        scratch.set_bytes(vec![0; scratch.bytes().len()]);
        assert!(!disk.check(&mut |_| {}).unwrap().damaged.is_empty());
    }
    assert!(before == (volume.host.bytes(), image.bytes()));
}
