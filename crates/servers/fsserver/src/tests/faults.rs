//! Crashes, full disks and a host that changes bytes.

use super::model::Model;
use super::*;
use crate::{Change, Error};

#[test]
fn after_each_of_200_crashes_it_is_as_at_the_last_sync_or_the_one_that_was_cut_short() {
    let mut outcomes = [0; 2];
    for seed in 0..20 {
        let (machine, mut dice) = (Machine::default(), Rng::with_seed(seed));
        let protection = [Protection::Vericrypt, Protection::Crypt, Protection::Plain]
            [dice.usize(..5).saturating_sub(2)];
        let mut files = machine.format(protection, 512);
        let mut model = Model::start(&mut files);
        for crash in 0..10 {
            let (mut synced, mut syncing) = (model.clone(), None);
            machine.host.cut_power_after(dice.usize(..60) as u64);
            while model.step(&mut files, &mut dice).is_ok() {
                let sync = match dice.usize(..6) {
                    0 => files.sync(),
                    1 => files.sync_data(),
                    _ => continue,
                };
                if sync.is_err() {
                    syncing = Some(model.clone());
                    break;
                }
                synced = model.clone();
            }
            drop(files);
            machine.host.crash(seed * 10 + crash);
            files = machine.open().unwrap_or_else(|error| panic!("{seed}, {crash}: {error}"));
            let found = tree(&mut files).unwrap();
            outcomes[usize::from(syncing.is_some())] += 1;
            model = [Some(synced), syncing]
                .into_iter()
                .flatten()
                .find(|model| model.tree() == found)
                .unwrap_or_else(|| {
                    panic!("seed {seed}, crash {crash}: a state that never was synced")
                });
            assert_sound(&mut files);
        }
    }
    assert!(outcomes.iter().all(|&count| count > 20), "{outcomes:?}");
}

#[test]
fn a_file_that_was_open_with_no_name_is_freed_after_a_crash() {
    let machine = Machine::default();
    let mut files = machine.format(Protection::Vericrypt, 256);
    let (before, inode) = (files.usage(), make(&mut files, ROOT, "a", Kind::File));
    files.write(inode, None, &[1; 50_000]).unwrap();
    files.hold(inode);
    files.remove(ROOT, b"a", false).unwrap();
    assert_eq!(content(&mut files, inode).unwrap(), [1; 50_000]);
    assert_sound(&mut files);
    files.sync().unwrap();
    drop(files);
    let mut files = machine.open().unwrap();
    assert_eq!(files.usage(), before);
    assert!(make(&mut files, ROOT, "a", Kind::File) > inode);
}

#[test]
fn a_full_volume_or_host_refuses_more_stays_sound_and_can_be_emptied() {
    for host_is_full in [false, true] {
        let machine = Machine::default();
        let mut files =
            machine.format(Protection::Vericrypt, if host_is_full { 1 << 20 } else { 256 });
        machine
            .host
            .set_capacity(host_is_full.then(|| machine.host.bytes().len() as u64 + (2 << 20)));
        let (mut stored, mut dice) = (Tree::new(), Rng::with_seed(1));
        let refused = (0..1000).find_map(|number| {
            let (name, data) = (number.to_string().repeat(80), pattern(&mut dice, 30_000));
            let inode = match files.make(ROOT, name.as_bytes(), new(Kind::File), &[]) {
                Ok(made) => made.inode,
                Err(error) => return Some(error),
            };
            let written = files.write(inode, None, &data);
            stored
                .insert(format!("/{name}"), Some(if written.is_ok() { data } else { Vec::new() }));
            written.err()
        });
        assert_eq!(refused.unwrap().errno(), Errno::NOSPC);
        files.sync().unwrap();
        drop(files);
        let mut files = machine.open().unwrap();
        assert!(tree(&mut files).unwrap() == stored);
        assert_sound(&mut files);
        stored.keys().for_each(|path| files.remove(ROOT, &path.as_bytes()[1..], false).unwrap());
        files.sync().unwrap();
        let inode = make(&mut files, ROOT, "again", Kind::File);
        files.write(inode, None, &pattern(&mut dice, 500_000)).unwrap();
        assert_sound(&mut files);
    }
}

#[test]
fn whichever_block_the_host_changes_a_read_gives_the_right_bytes_or_an_io_error() {
    let (machine, mut dice) = (Machine::default(), Rng::with_seed(5));
    let mut files = machine.format(Protection::Vericrypt, 256);
    let mut model = Model::start(&mut files);
    (0..40).for_each(|_| model.step(&mut files, &mut dice).unwrap());
    files.close().unwrap();
    let (bytes, expected, mut caught) = (machine.host.bytes(), model.tree(), 0);
    for (number, _) in bytes.chunks(4096).enumerate().filter(|(_, block)| **block != [0; 4096]) {
        let mut changed = bytes.clone();
        changed[number * 4096 + dice.usize(..4096)] ^= 1;
        machine.host.set_bytes(changed);
        let disk = Disk::open_read_only(
            Box::new(machine.host.clone()),
            Box::new(machine.anchor.clone()),
            &options(),
        );
        match disk
            .map_err(Error::from)
            .and_then(FileSystem::open)
            .and_then(|mut files| tree(&mut files))
        {
            Ok(found) => assert!(found == expected, "block {number}"),
            Err(error) => {
                assert_eq!(error.errno(), Errno::IO, "block {number}");
                caught += 1;
            }
        }
    }
    assert!(caught > 10, "{caught}");
}

#[test]
fn a_damaged_bitmap_costs_its_free_space_and_no_file() {
    let machine = Machine::default();
    let mut files = machine.format(Protection::Vericrypt, 256);
    let inode = make(&mut files, ROOT, "a", Kind::File);
    files.write(inode, None, b"data").unwrap();
    files.close().unwrap();
    let (mut disk, mut bitmap) = (machine.disk().unwrap(), [0; 4096]);
    let old = machine.host.bytes();
    disk.read(2, &mut bitmap).and_then(|()| disk.write(2, &bitmap)).unwrap();
    let place = old.iter().zip(machine.host.bytes()).position(|(old, new)| *old != new).unwrap();
    disk.close().unwrap();
    let mut bytes = machine.host.bytes();
    bytes[place] ^= 1;
    machine.host.set_bytes(bytes);
    let mut files = machine.open().unwrap();
    assert_eq!((content(&mut files, inode).unwrap(), files.usage().free), (b"data".into(), 0));
}

#[test]
fn a_check_finds_records_that_disagree() {
    let machine = Machine::default();
    let mut files = machine.format(Protection::Plain, 256);
    let inode = make(&mut files, ROOT, "name", Kind::File);
    files.write(inode, None, b"data").unwrap();
    files.close().unwrap();
    let (bytes, mark) = (machine.host.bytes(), machine.anchor.mark());
    let rename = |root: &mut [u8]| {
        let place = root.windows(4).position(|word| word == b"name").unwrap();
        root[place] = b'f';
    };
    type Edit = fn(&mut [u8]);
    let changes: [(u64, Edit, &str); 4] = [
        (2, |bitmap| bitmap[0] = 0, "a block in use is marked as free"),
        (2, |bitmap| bitmap[9] = 1, "blocks are in use by nothing"),
        (1, rename, "a name is out of place"),
        (1, |root| root[2] -= 1, "blocks are in use by nothing"),
    ];
    for (block, change, expected) in changes {
        machine.host.set_bytes(bytes.clone());
        machine.anchor.set_mark(mark);
        let (mut disk, mut content) = (machine.disk().unwrap(), [0; 4096]);
        disk.read(block, &mut content).unwrap();
        change(&mut content);
        disk.write(block, &content).unwrap();
        let error = FileSystem::open(disk).unwrap().check(&mut drop).unwrap_err();
        assert_eq!(error.to_string(), format!("the volume is damaged: {expected}"));
    }
}

#[test]
fn a_newer_format_is_refused_by_its_number() {
    let machine = Machine::default();
    machine.format(Protection::Vericrypt, 256).close().unwrap();
    let mut disk = machine.disk().unwrap();
    disk.write(0, &[2; 4096]).unwrap();
    assert!(FileSystem::open(disk).unwrap_err().to_string().contains("has format version 2"));
}

/// The stored blocks are never written again.
#[test]
fn a_file_system_of_format_1_still_opens() {
    let machine = Machine::default();
    machine.format(Protection::Vericrypt, 256).close().unwrap();
    let mut disk = machine.disk().unwrap();
    disk.write(0, include_bytes!("format-1.blocks")).unwrap();
    let mut files = FileSystem::open(disk).unwrap();
    let file = files.resolve(Path::new("link"), true).unwrap();
    assert_eq!(file, at(&mut files, "again").unwrap());
    assert_eq!((file.links, file.owner.uid, file.permissions, file.blocks), (2, 3, 0o755, 1));
    assert_eq!(file.modified, crate::Stamp { seconds: 5, nanoseconds: 7 });
    assert!(
        content(&mut files, file.inode).unwrap() == [&[0; 10_000][..], b"after a hole"].concat()
    );
    assert_sound(&mut files);
}

#[test]
fn a_data_sync_leaves_times_behind_and_a_full_one_does_not() {
    let machine = Machine::default();
    let mut files = machine.format(Protection::Vericrypt, 256);
    let inode = make(&mut files, ROOT, "a", Kind::File);
    files.sync().unwrap();
    let modified = crate::Stamp { seconds: -5, nanoseconds: 7 };
    files.change(inode, &Change { modified: Some(modified), ..Change::default() }).unwrap();
    let syncs = machine.host.syncs();
    files.sync_data().unwrap();
    assert_eq!(machine.host.syncs(), syncs);
    files.sync().unwrap();
    drop(files);
    assert_eq!(machine.open().unwrap().attributes(inode).unwrap().modified, modified);
}
