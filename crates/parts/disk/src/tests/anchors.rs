//! Writer epochs, outages, and the anchor in a state folder.

use super::*;
use crate::simulation::Outage;
use crate::{Anchor, Error, FolderAnchor};

#[test]
fn of_two_clones_only_the_one_that_opened_last_can_write() {
    let (volume, mut first) = Volume::create(Protection::Vericrypt);
    let (clone, mut model) = (volume.copy(), Model::default());
    let mut second = clone.open().unwrap();
    for stamp in 0..3 {
        let _ = Model::default().write(&mut first, 0, 1, stamp);
        assert!(matches!(first.commit(), Err(Error::Fenced)));
    }
    assert!(matches!(volume.open(), Err(Error::Diverged)));
    // Being refused took no epoch.
    model.write(&mut second, 1, 1, 2).unwrap();
    second.commit().unwrap();
    assert!(model.matches(&clone.open().unwrap()));
}

#[test]
fn a_commit_can_be_repeated_after_an_outage_of_the_anchor() {
    for outage in [Outage::RequestLost, Outage::ReplyLost] {
        let ((volume, mut disk), mut model) =
            (Volume::create(Protection::Vericrypt), Model::default());
        volume.anchor.set_outage(Some(outage));
        for block in 0..3 {
            model.write(&mut disk, block, 1, 1).unwrap();
            assert!(matches!(disk.commit(), Err(Error::Anchor(_))));
        }
        let unfinished = volume.copy();
        volume.anchor.set_outage(None);
        disk.commit().unwrap();
        assert!(matches!(unfinished.open(), Err(Error::Older)));
        assert!(model.matches(&volume.open().unwrap()));
    }
}

#[test]
fn a_state_folder_anchors_across_processes_and_outlives_a_torn_write() {
    let (state, host) = (tempfile::tempdir().unwrap(), SimulatedHost::default());
    let (state, label, mut model) =
        (state.path(), Label::new(Protection::Vericrypt), Model::default());
    let missing = FolderAnchor::open(state, label.id).unwrap_err();
    assert!(missing.to_string().contains("has no key for this volume"));
    let created = Box::new(FolderAnchor::create(state, label.id).unwrap());
    assert!(matches!(FolderAnchor::create(state, label.id), Err(Error::Exists)));
    let anchor = || Box::new(FolderAnchor::open(state, label.id).unwrap());
    let open = |host: &SimulatedHost| Disk::open(Box::new(host.clone()), anchor(), &SMALL);

    let mut first = Disk::create(Box::new(host.clone()), created, label, 99, &SMALL).unwrap();
    let old = SimulatedHost::default();
    for stamp in 0..3 {
        old.set_bytes(host.bytes());
        model.write(&mut first, 0, 1, stamp).unwrap();
        first.commit().unwrap();
        assert!(matches!(open(&old), Err(Error::Older)));
    }
    old.set_bytes(host.bytes());
    let mut second = open(&old).unwrap();
    Model::default().write(&mut first, 0, 1, 8).unwrap();
    assert!(matches!(first.commit(), Err(Error::Fenced)));
    model.write(&mut second, 0, 1, 9).unwrap();
    second.commit().unwrap();
    drop((first, second));

    let path = state.join(format!("volumes/{}/root", label.id));
    let (mut root, newest) = (std::fs::read(&path).unwrap(), anchor().read().unwrap().unwrap());
    let torn = if root.starts_with(&newest.encode()) { 0 } else { BLOCK };
    root[torn + 50] ^= 1;
    std::fs::write(&path, root).unwrap();
    assert!(model.matches(&open(&old).unwrap()));

    std::fs::remove_file(path).unwrap();
    assert!(matches!(open(&old), Err(Error::Diverged)));
    Disk::accept(Box::new(old.clone()), anchor(), &SMALL).unwrap();
    assert!(model.matches(&open(&old).unwrap()));
}

#[test]
fn without_the_owners_word_neither_an_older_copy_nor_a_new_volume_takes_the_anchor() {
    let (mut volume, disk) = Volume::create(Protection::Vericrypt);
    volume.anchor.accepts = false;
    assert!(volume.accept().unwrap_err().to_string().contains("owner has not allowed"));
    let (host, anchor) = (Box::new(SimulatedHost::default()), Box::new(volume.anchor.clone()));
    assert!(matches!(Disk::create(host, anchor, disk.label(), 9, &SMALL), Err(Error::Exists)));
}
