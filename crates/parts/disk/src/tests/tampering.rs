//! The test plays the host. A read must give the right bytes or an I/O error.

use super::*;
use crate::{Error, Host};

/// A volume with a tree, a log on top of it, and the file as it was after each commit.
fn lived_in() -> (Volume, Disk, Model, Vec<Vec<u8>>) {
    let ((volume, mut disk), mut model) = (Volume::create(Protection::Vericrypt), Model::default());
    let mut past = Vec::new();
    for stamp in 0..u64::from(LOG) + 3 {
        past.push(volume.host.bytes());
        model.write(&mut disk, 126 + stamp % 2, 2, stamp).unwrap();
        model.write(&mut disk, stamp % 4 * 20_000, 1, stamp).unwrap();
        disk.commit().unwrap();
    }
    (volume, disk, model, past)
}

/// Returns whether any read failed.
fn never_lies(disk: &Disk, model: &Model, what: &str) -> bool {
    let mut failed = false;
    for block in model.0.keys().copied().chain([1, 129, 20_001, 999_999]) {
        let mut read = vec![1; BLOCK];
        match disk.read(block, &mut read) {
            Ok(()) => assert!(read == model.expected(block), "{what}: block {block} is wrong"),
            Err(error) => {
                assert!(error.errno() == 5 && read == [0; BLOCK], "{what}: {error}");
                failed = true;
            }
        }
    }
    failed
}

/// Each edit of each block that was ever written: flipped, zeroed, swapped, cut off, put back.
fn edits(now: &[u8], past: &[Vec<u8>], mut visit: impl FnMut(String, Vec<u8>)) {
    let blocks: Vec<_> = now.chunks(BLOCK).collect();
    let length = blocks.iter().rposition(|block| *block != [0; BLOCK]).unwrap() + 1;
    let (now, mut dice) = (&now[..length * BLOCK], Rng::with_seed(1));
    for slot in 0..length {
        let (at, other) = (slot * BLOCK, dice.usize(..length));
        let mut edit = |what: &str, change: &mut dyn FnMut(&mut Vec<u8>)| {
            let mut bytes = now.to_vec();
            change(&mut bytes);
            visit(format!("slot {slot} {what}"), bytes);
        };
        edit("flipped at its start", &mut |bytes| {
            bytes[at + dice.usize(..40)] ^= 1 << dice.u8(..8)
        });
        edit("flipped", &mut |bytes| bytes[at + dice.usize(..BLOCK)] ^= 1 << dice.u8(..8));
        edit("zeroed", &mut |bytes| bytes[at..][..BLOCK].fill(0));
        edit("cut", &mut |bytes| bytes.truncate(at + dice.usize(..BLOCK)));
        edit("swapped", &mut |bytes| {
            bytes[at..][..BLOCK].copy_from_slice(blocks[other]);
            bytes[other * BLOCK..][..BLOCK].copy_from_slice(blocks[slot]);
        });
        // Older versions of its own block live in other slots.
        for back in (3..=6).filter_map(|back| slot.checked_sub(back)) {
            edit("replaced", &mut |bytes| bytes[at..][..BLOCK].copy_from_slice(blocks[back]));
        }
        let mut olds: Vec<_> = past.iter().filter_map(|old| old.get(at..at + BLOCK)).collect();
        olds.dedup();
        for old in olds {
            edit("put back", &mut |bytes| bytes[at..][..BLOCK].copy_from_slice(old));
        }
    }
}

#[test]
fn no_edit_of_a_closed_volume_gives_a_wrong_byte() {
    let (volume, _, model, past) = lived_in();
    let (mut refused, mut caught, mut harmless) = (0, 0, 0);
    edits(&volume.host.bytes(), &past, |what, bytes| {
        volume.host.set_bytes(bytes);
        let Ok(disk) = volume.open() else { return refused += 1 };
        let failed = never_lies(&disk, &model, &what);
        assert_eq!(failed, !disk.check(&mut |_| {}).unwrap().damaged.is_empty(), "{what}");
        *(if failed { &mut caught } else { &mut harmless }) += 1;
    });
    assert!(refused > 20 && caught > 20 && harmless > 20, "{refused}, {caught}, {harmless}");
}

#[test]
fn no_edit_of_an_open_volume_gives_a_wrong_byte() {
    let (volume, warm, model, past) = lived_in();
    let (now, mut caught) = (volume.host.bytes(), 0);
    edits(&now, &past, |what, bytes| {
        volume.host.set_bytes(now[..now.len().min(80 * BLOCK)].to_vec());
        let cold = volume.open_read_only().unwrap();
        volume.host.set_bytes(bytes);
        never_lies(&warm, &model, &what);
        caught += u32::from(never_lies(&cold, &model, &what));
    });
    assert!(caught > 20);
    for old in past {
        volume.host.set_bytes(old);
        assert!(never_lies(&warm, &model, "all of it put back"));
    }
}

#[test]
fn no_edit_of_an_image_gives_a_wrong_byte() {
    let ((_, mut disk, model, _), host) = (lived_in(), SimulatedHost::default());
    let (root, other) = (disk.export(Box::new(host.clone())).unwrap(), SimulatedHost::default());
    model.clone().write(&mut disk, 126, 1, 99).unwrap();
    disk.export(Box::new(other.clone())).unwrap();
    let mut caught = 0;
    edits(&host.bytes(), &[other.bytes()], |what, bytes| {
        host.set_bytes(bytes);
        if let Ok(image) = Disk::open_image(Box::new(host.clone()), root, &SMALL) {
            caught += u32::from(never_lies(&image, &model, &what));
        }
    });
    assert!(caught > 20);
}

#[test]
fn every_older_copy_is_refused_until_it_is_accepted() {
    let (volume, _, _, past) = lived_in();
    let newest = volume.copy();
    for old in past {
        volume.host.set_bytes(old);
        assert!(matches!(volume.open(), Err(Error::Older)));
        assert!(matches!(volume.open_read_only(), Err(Error::Older)));
    }
    volume.accept().unwrap();
    assert!(volume.open().unwrap().check(&mut |_| {}).unwrap().damaged.is_empty());
    assert!(matches!(newest.open(), Err(Error::Diverged)));
}

#[test]
fn the_host_cannot_lower_the_protection_or_offer_another_volume() {
    let (volume, disk, _, _) = lived_in();
    let label = Label { protection: Protection::Plain, ..disk.label() };
    volume.host.write(&[(0, &label.encode())]).unwrap();
    assert!(matches!(volume.open(), Err(Error::Damaged)));
    assert!(matches!(volume.accept(), Err(Error::Damaged)));

    let same_key = Box::new(MemoryAnchor::new(crate::Anchor::key(&volume.anchor).clone()));
    Disk::create(Box::new(volume.host.clone()), same_key, Label::new(Protection::Plain), 9, &SMALL)
        .unwrap();
    assert!(matches!(volume.open(), Err(Error::OtherVolume)));
}

#[test]
fn writing_beside_a_damaged_node_leaves_its_blocks_for_a_repair() {
    let (volume, disk, mut model, _) = lived_in();
    disk.close().unwrap();
    let (disk, mut leaf) = (volume.open().unwrap(), 0);
    let mut find = |visit: crate::tree::Visit| {
        if let crate::tree::Visit::Node(_, entry, _) = visit {
            leaf = crate::bytes(entry.slot);
        }
        Ok(())
    };
    disk.tree.walk(&disk.store, &(20_000..20_001), &mut find).unwrap();
    let mut sound = [0; BLOCK];
    volume.host.read(&mut [(leaf, &mut sound)]).unwrap();
    volume.host.write(&[(leaf, &[0; BLOCK])]).unwrap();

    let mut disk = volume.open().unwrap();
    let damaged = disk.check(&mut |_| {}).unwrap().damaged;
    assert_eq!((damaged.len(), &damaged[0]), (1, &(19_968..20_096)));
    model.write(&mut disk, 500, 100, 1).unwrap();
    disk.close().unwrap();
    volume.host.write(&[(leaf, &sound)]).unwrap();
    assert!(model.matches(&volume.open().unwrap()));
}
