//! Power cuts at every kind of moment.

use std::collections::HashMap;

use super::*;
use crate::Error;
use crate::simulation::Outage;
use crate::tree::Visit;

/// Works until the power fails. Returns the last acknowledged state, and one that was under way.
fn work(volume: &Volume, mut model: Model, dice: &mut Rng) -> (Model, Option<Model>) {
    let mut synced = model.clone();
    let mut disk = match volume.open() {
        Err(Error::Host(_)) => return (synced, None),
        disk => disk.unwrap(),
    };
    let mut marks = vec![volume.anchor.mark()];
    let outcome = loop {
        if (0..dice.u8(1..4)).any(|_| model.change(&mut disk, dice).is_err()) {
            break None;
        }
        // The power may also fail between the volume's sync and the anchor.
        if dice.u8(..20) == 0 {
            let outage = if dice.bool() { Outage::RequestLost } else { Outage::ReplyLost };
            volume.anchor.set_outage(Some(outage));
        }
        if disk.commit().is_err() {
            break Some(model);
        }
        marks.push(volume.anchor.mark());
        synced = model.clone();
    };
    volume.anchor.set_outage(None);
    // A lone volume's anchor may lose its last few swaps.
    if dice.u8(..4) == 0 {
        volume.anchor.set_mark(marks[dice.usize(..marks.len())]);
    }
    (synced, outcome)
}

/// Ten crashes for each seed, one on top of the other.
fn survives(protection: Protection, seeds: u64) {
    let (mut undone, mut done) = (0, 0);
    for seed in 0..seeds {
        let ((volume, _), mut dice) = (Volume::create(protection), Rng::with_seed(seed));
        let mut model = Model::default();
        for crash in 0..10 {
            volume.host.cut_power_after(dice.u64(..40));
            let (synced, under_way) = work(&volume, model, &mut dice);
            // Killed first, restarted on the host's cache, and only then the power cut.
            let seen = (dice.u8(..4) == 0).then(|| {
                volume.host.restore_power();
                !synced.matches(&volume.open().unwrap())
            });
            volume.host.crash(dice.u64(..));
            let context = format!("{protection}, seed {seed}, crash {crash}");
            let disk = volume.open_read_only().unwrap_or_else(|error| panic!("{context}: {error}"));
            let moved = !synced.matches(&disk);
            assert!(seen.is_none_or(|seen| seen == moved), "{context}: what was read is gone");
            (undone, done) =
                (undone + u32::from(!moved && under_way.is_some()), done + u32::from(moved));
            model = if moved { under_way.expect(&context) } else { synced };
            assert!(!moved || model.matches(&disk), "{context}");
        }
    }
    assert!(undone > 0 && done > 0, "no commit was cut both ways: {undone}, {done}");
}

#[test]
fn crashes_of_vericrypt_lose_nothing_synced_and_none_looks_like_tampering() {
    survives(Protection::Vericrypt, 30);
}

#[test]
fn crashes_of_crypt_lose_nothing_synced() {
    survives(Protection::Crypt, 20);
}

#[test]
fn crashes_of_plain_lose_nothing_synced() {
    survives(Protection::Plain, 20);
}

#[test]
fn after_a_failed_sync_nothing_is_acknowledged() {
    let (volume, mut disk) = Volume::create(Protection::Vericrypt);
    Model::default().write(&mut disk, 0, 1, 1).unwrap();
    disk.commit().unwrap();
    Model::default().write(&mut disk, 0, 1, 2).unwrap();
    volume.host.cut_power_after(1);
    assert!(matches!(disk.commit(), Err(Error::Host(_))));
    volume.host.restore_power();
    assert!(matches!(disk.commit(), Err(Error::Unsynced)));
    assert!(matches!(disk.write(0, &[0; BLOCK]), Err(Error::Unsynced)));
}

#[test]
fn no_crash_or_rollback_repeats_a_nonce() {
    let (volume, _) = Volume::create(Protection::Vericrypt);
    let (bytes, mark) = (volume.host.bytes(), volume.anchor.mark());
    let mut tags = HashMap::new();
    for round in 0..12 {
        // The volume and its anchor go back together, so nothing stored tells the rounds apart.
        if round % 2 == 0 {
            volume.host.set_bytes(bytes.clone());
            volume.anchor.set_mark(mark);
        }
        let mut disk = volume.open().unwrap();
        Model::default().write(&mut disk, 0, 20, round).unwrap();
        disk.flush_tree().unwrap();
        let mut note = |visit: Visit| {
            let Visit::Node(place, _, node) = visit else { panic!("a damaged node") };
            for (_, entry) in node.filled(place) {
                let (nonce, tag) = entry.seal.split_at(12);
                assert_eq!(tags.insert(nonce.to_vec(), tag.to_vec()), None, "round {round}");
            }
            Ok(())
        };
        disk.tree.walk(&disk.store, &(0..MAX_BLOCKS), &mut note).unwrap();
        volume.host.crash(round);
    }
    assert_eq!(tags.len(), 12 * 24);
}
