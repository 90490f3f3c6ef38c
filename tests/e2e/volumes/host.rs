//! The test plays the host of its own volume.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use fixtures::fuse;
use rustix::fs::Advice;
use rustix::io::Errno;

use super::{errno, write_synced};
use crate::harness::{
    Haystack, Mounted, Setup, Volume, assert_contains, canary, files_under, noise,
};

const BLOCK: usize = 4096;

/// Reads from the fsserver, and not from the kernel's cache.
fn read_anew(mounted: &Mounted, name: &str) -> io::Result<Vec<u8>> {
    rustix::fs::fadvise(File::open(mounted.path(name))?, 0, None, Advice::DontNeed)?;
    fs::read(mounted.path(name))
}

/// In place, as the fsserver has the file open.
fn overwrite(volume: &Volume, bytes: &[u8]) {
    let file = File::options().write(true).open(volume.blocks()).unwrap();
    file.write_all_at(bytes, 0).and_then(|()| file.set_len(bytes.len() as u64)).unwrap();
}

/// The offsets of the blocks that a write changed.
fn changed(old: &[u8], new: &[u8]) -> Vec<usize> {
    let differs =
        |&at: &usize| old.get(at..at + BLOCK).unwrap_or(&[0; BLOCK]) != &new[at..at + BLOCK];
    (0..new.len()).step_by(BLOCK).filter(differs).collect()
}

#[test]
fn the_host_sees_no_name_or_content_unless_the_volume_is_plain() {
    for (protection, shows) in [("vericrypt", false), ("crypt", false), ("plain", true)] {
        let (setup, [folder, name, content]) = (Setup::new(), [(); 3].map(|()| canary()));
        setup.write(&format!("base/{folder}/{name}"), &content);
        let volume = Volume::create_in(
            setup,
            &["--size", "8MiB", "--from", "base", "--protection", protection],
        );
        let files = files_under(&volume.setup.path("vol"));
        assert_eq!(files, [volume.blocks()]);
        let seen = Haystack::files([files, files_under(&volume.setup.state())].concat());
        assert_eq!(
            [folder, name, content].map(|word| seen.holds(word)),
            [shows; 3],
            "{protection}"
        );
    }
}

#[test]
fn under_a_mount_flipped_swapped_cut_and_restored_blocks_give_the_right_bytes_or_eio() {
    if !fuse() {
        return;
    }
    let (volume, data) = (Volume::create(&["--size", "8MiB"]), noise(16 * BLOCK));
    let mounted = volume.mount(&[]);
    write_synced(&mounted.path("a"), &noise(data.len())).unwrap();
    let old = fs::read(volume.blocks()).unwrap();
    write_synced(&mounted.path("a"), &data).unwrap();
    let new = fs::read(volume.blocks()).unwrap();
    let places = changed(&old, &new);
    type Attack<'a> = &'a dyn Fn(&mut Vec<u8>, usize);
    let attacks: [Attack; 4] = [
        &|bytes, at| bytes[at + 77] ^= 4,
        &|bytes, at| bytes[at - BLOCK..at + BLOCK].rotate_left(BLOCK),
        &|bytes, at| bytes.truncate(at + 100),
        &|bytes, at| {
            bytes[at..at + BLOCK].copy_from_slice(old.get(at..at + BLOCK).unwrap_or(&[0; BLOCK]))
        },
    ];
    for (number, attack) in attacks.iter().enumerate() {
        let refused = places.iter().filter(|&&at| {
            let mut bytes = new.clone();
            attack(&mut bytes, at);
            overwrite(&volume, &bytes);
            match read_anew(&mounted, "a") {
                Ok(found) => assert!(found == data, "attack {number} at {at}"),
                failed => return errno(failed) == Errno::IO,
            }
            false
        });
        assert!(refused.count() >= 16, "attack {number}");
    }
    overwrite(&volume, &old);
    assert_eq!(errno(read_anew(&mounted, "a")), Errno::IO);
    assert_contains(&mounted.phoenix.stderr(), "changed or damaged on the host");
    overwrite(&volume, &new);
    assert!(read_anew(&mounted, "a").unwrap() == data);
    mounted.stop();
    volume.assert_sound();
}

#[test]
fn a_block_that_was_changed_between_mounts_fails_only_its_own_file_which_check_names() {
    if !fuse() {
        return;
    }
    let (setup, data) = (Setup::new(), noise(64 * BLOCK));
    setup.write("large", &data).write("base/small", "spared");
    let volume = Volume::create_in(setup, &["--size", "8MiB", "--from", "base"]);
    let old = fs::read(volume.blocks()).unwrap();
    volume.run("put", &["large", "dir/large"]).success();
    let mut bytes = fs::read(volume.blocks()).unwrap();
    let places = changed(&old, &bytes);
    bytes[places[places.len() / 2]] ^= 1;
    overwrite(&volume, &bytes);

    let check = volume.run("check", &[]);
    assert_eq!(check.stdout, "damaged blocks: 1\ndamaged: /dir/large\n");
    check.failure(1);
    assert_contains(&volume.run("get", &["dir/large", "out"]).failure(1), "changed or damaged");
    assert!(!volume.setup.path("out").exists());
    let mounted = volume.mount(&[]);
    assert_eq!(errno(fs::read(mounted.path("dir/large"))), Errno::IO);
    assert_eq!(fs::read(mounted.path("small")).unwrap(), b"spared");
    fs::remove_file(mounted.path("dir/large")).unwrap();
    mounted.stop();
    volume.assert_sound();
}

#[test]
fn an_older_copy_is_refused_until_it_is_accepted() {
    let setup = Setup::new();
    setup.write("base/a", "old").write("new", "new");
    let volume = Volume::create_in(setup, &["--size", "8MiB", "--from", "base"]);
    let old = fs::read(volume.blocks()).unwrap();
    volume.run("put", &["new", "a"]).success();
    let new = fs::read(volume.blocks()).unwrap();
    overwrite(&volume, &old);
    for (verb, arguments) in [("mount", &["mnt"][..]), ("check", &[]), ("get", &["a"])] {
        assert_contains(&volume.run(verb, arguments).failure(1), "older than the last one written");
    }
    assert_contains(&volume.run("accept", &[]).success(), "every other copy is refused");
    assert_eq!(volume.run("get", &["a"]).success(), "old");
    overwrite(&volume, &new);
    assert_contains(&volume.run("get", &["a"]).failure(1), "phoenix volume accept");
}

#[test]
fn another_volume_of_the_same_user_cannot_take_its_place() {
    let volume = Volume::create(&["--size", "1MiB"]);
    let other = [
        "--state",
        "state",
        "volume",
        "create",
        "other",
        "--size",
        "1MiB",
        "--protection",
        "plain",
    ];
    volume.setup.run(&other).success();
    fs::rename(volume.setup.path("other/blocks"), volume.blocks()).unwrap();
    assert_contains(&volume.run("ls", &[]).failure(1), "another volume has taken the place");
    assert_contains(&volume.run("accept", &[]).success(), "older copies still open");
    volume.assert_sound();
}

#[test]
fn a_read_only_volume_is_in_the_clear_and_pinned_by_its_root() {
    let (volume, content) = (Volume { setup: Setup::new() }, canary());
    volume.setup.write("base/a", &content);
    let created = volume.run("create", &["--from", "base", "--read-only"]).success();
    let root = created.trim_end().rsplit(' ').next().unwrap();
    assert_eq!(volume.run("get", &["a"]).success(), content);
    assert_contains(&volume.run("rm", &["a"]).failure(1), "Read-only file system");
    if fuse() {
        let mounted = volume.mount(&[]);
        assert_eq!(fs::read_to_string(mounted.path("a")).unwrap(), content);
        assert_eq!(errno(fs::remove_file(mounted.path("a"))), Errno::ROFS);
        mounted.stop();
    }

    fs::remove_dir_all(volume.setup.state()).unwrap();
    assert_contains(&volume.run("ls", &[]).failure(1), "give its root with --root");
    assert_contains(
        &volume.run("ls", &["--root", &"0".repeat(64)]).failure(1),
        "changed or damaged",
    );
    assert_eq!(volume.run("get", &["a", "--root", root]).success(), content);
    let mut bytes = fs::read(volume.blocks()).unwrap();
    let place = memchr::memmem::find(&bytes, content.as_bytes()).unwrap();
    bytes[place] = b'd';
    overwrite(&volume, &bytes);
    assert_contains(&volume.run("get", &["a"]).failure(1), "changed or damaged");
}
