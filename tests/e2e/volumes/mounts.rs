//! How a mount starts, behaves and ends.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Command;

use fixtures::{eventually, fuse};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use rustix::process::Signal;

use super::{errno, write_synced};
use crate::harness::{Setup, Unmount, Volume, assert_contains, noise, run};

#[test]
fn files_outlast_a_mount_under_each_protection_which_says_what_it_lacks() {
    if !fuse() {
        return;
    }
    for (protection, warning) in [
        ("vericrypt", "only as fresh as its state folder"),
        ("crypt", "detects no changes"),
        ("plain", "hides nothing"),
    ] {
        let (volume, data) =
            (Volume::create(&["--size", "8MiB", "--protection", protection]), noise(300_001));
        let mut mounted = volume.mount(&[]);
        assert_contains(&mounted.phoenix.stderr(), warning);
        fs::write(mounted.path("a"), &data).unwrap();
        // Another test's child may hold a copy of the descriptor until it has started.
        eventually("umount", || {
            run(Command::new("umount").arg(mounted.path(""))).code.filter(|&code| code == 0)
        });
        assert_eq!(mounted.phoenix.wait().code(), Some(0));
        let mounted = volume.mount(&["--read-only"]);
        assert!(fs::read(mounted.path("a")).unwrap() == data);
        assert_eq!(errno(fs::write(mounted.path("b"), "")), Errno::ROFS);
        mounted.stop();
    }
}

#[test]
fn holes_locks_swaps_and_files_with_no_name_work() {
    if !fuse() {
        return;
    }
    let volume = Volume::create(&["--size", "8MiB"]);
    let mounted = volume.mount(&[]);
    let [a, b] = ["a", "b"].map(|name| mounted.path(name));
    let sparse = File::create(&a).unwrap();
    sparse.write_all_at(b"end", 1 << 40).and_then(|()| sparse.sync_all()).unwrap();
    sparse.lock().unwrap();
    assert!(matches!(File::open(&a).unwrap().try_lock(), Err(TryLockError::WouldBlock)));

    let unnamed = rustix::fs::open(
        mounted.path(""),
        OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC,
        Mode::RUSR,
    );
    let mut unnamed = File::from(unnamed.unwrap());
    unnamed.write_all(b"named later").unwrap();
    rustix::fs::linkat(&unnamed, "", CWD, &b, AtFlags::EMPTY_PATH).unwrap();
    rustix::fs::renameat_with(CWD, &a, CWD, &b, RenameFlags::EXCHANGE).unwrap();
    drop((sparse, unnamed));
    mounted.stop();

    let mounted = volume.mount(&[]);
    let (status, open) = (fs::metadata(&b).unwrap(), File::open(&a).unwrap());
    assert_eq!((status.len(), status.blocks()), ((1 << 40) + 3, 8));
    fs::remove_file(&a).unwrap();
    assert_eq!(std::io::read_to_string(open).unwrap(), "named later");
    mounted.stop();
    volume.assert_sound();
}

#[test]
fn only_the_sandboxed_fsserver_holds_the_device_and_its_death_loses_nothing_synced() {
    if !fuse() {
        return;
    }
    let volume = Volume::create(&["--size", "8MiB"]);
    let mut mounted = volume.mount(&[]);
    let (command, server) = (mounted.phoenix.process(), mounted.phoenix.member("fsserver"));
    assert_eq!((server.status("Seccomp"), server.status("NoNewPrivs")), (2, 1));
    eventually("the others to let go of the device", || {
        let holders = [command].into_iter().chain(command.descendants()).filter(|process| {
            let mut open = fs::read_dir(format!("/proc/{}/fd", process.pid)).unwrap().flatten();
            open.any(|it| fs::read_link(it.path()).is_ok_and(|target| target.ends_with("dev/fuse")))
        });
        holders.eq([server]).then_some(())
    });
    assert_contains(&volume.run("ls", &[]).failure(1), "in use by another process");
    write_synced(&mounted.path("a"), b"synced").unwrap();
    server.signal(Signal::KILL);
    assert_eq!(mounted.phoenix.wait().code(), Some(1));
    assert_contains(&mounted.phoenix.stderr(), "the fsserver ended");
    assert!(!Unmount(volume.setup.path("mnt")).is_mounted());
    assert_eq!(volume.run("get", &["a"]).success(), "synced");
}

#[test]
fn a_mount_that_a_killed_command_left_behind_is_replaced() {
    if !fuse() {
        return;
    }
    let volume = Volume::create(&["--size", "8MiB"]);
    let killed = volume.mount(&[]);
    write_synced(&killed.path("a"), b"synced").unwrap();
    killed.phoenix.process().signal(Signal::KILL);
    eventually("the mount to die", || {
        rustix::fs::statfs(killed.path("")).err().filter(|&it| it == Errno::NOTCONN)
    });
    let mounted = volume.mount(&[]);
    // It stops even though a file is open.
    let open = File::open(mounted.path("a")).unwrap();
    assert_eq!(std::io::read_to_string(&open).unwrap(), "synced");
    mounted.stop();
    volume.setup.write("mnt/precious", "");
    assert_contains(
        &volume.run("mount", &["mnt"]).failure(1),
        "cannot mount on mnt: it is not empty",
    );
}

#[test]
fn a_full_volume_or_host_disk_gives_enospc_and_stays_sound() {
    if !fuse() {
        return;
    }
    for (size, host) in [("8MiB", "64m"), ("1GiB", "16m")] {
        let setup = Setup::new();
        let _disk = small_disk(&setup, host);
        let (volume, kept) = (Volume::create_in(setup, &["--size", size]), noise(100_000));
        let mounted = volume.mount(&[]);
        write_synced(&mounted.path("kept"), &kept).unwrap();
        // `write` itself has to fail, or a program that writes until it does would never end.
        let mut fill = volume.setup.program("dd");
        let output =
            run(fill.args(["if=/dev/zero", "of=mnt/flood", "bs=64k", "count=32k"])).failure(1);
        assert_contains(&output, "error writing 'mnt/flood': No space left on device");
        assert_eq!(errno(write_synced(&mounted.path("more"), &noise(4 << 20))), Errno::NOSPC);
        mounted.stop();
        volume.assert_sound();

        let mounted = volume.mount(&[]);
        assert!(fs::read(mounted.path("kept")).unwrap() == kept);
        fs::remove_file(mounted.path("flood")).unwrap();
        eventually("the space to come back", || {
            write_synced(&mounted.path("more"), &noise(2 << 20)).ok()
        });
        mounted.stop();
        volume.assert_sound();
    }
}

#[test]
fn a_host_with_no_room_for_a_new_volume_is_left_with_none_of_it() {
    if !fuse() {
        return;
    }
    let volume = Volume { setup: Setup::new() };
    let disk = small_disk(&volume.setup, "1m");
    assert_contains(&volume.run("create", &["--size", "8MiB"]).failure(1), "disk is full");
    assert_eq!(fs::read_dir(&disk.0).unwrap().count(), 0);
}

/// Puts a file system of this size on `vol`.
fn small_disk(setup: &Setup, size: &str) -> Unmount {
    let (disk, size) = (Unmount(setup.path("vol")), format!("size={size}"));
    fs::create_dir(&disk.0).unwrap();
    run(Command::new("mount").args(["-t", "tmpfs", "-o", &size, "host"]).arg(&disk.0)).success();
    disk
}

#[test]
fn an_ephemeral_mount_starts_from_the_same_state_each_time() {
    if !fuse() {
        return;
    }
    for kind in [&["--size", "8MiB"][..], &["--read-only"]] {
        let setup = Setup::new();
        setup.write("base/etc/motd", "fixed");
        let volume = Volume::create_in(setup, &[&["--from", "base"], kind].concat());
        let before = fs::read(volume.blocks()).unwrap();
        for _ in 0..2 {
            let mounted = volume.mount(&["--ephemeral"]);
            assert_eq!(fs::read(mounted.path("etc/motd")).unwrap(), b"fixed");
            fs::create_dir(mounted.path("new")).unwrap();
            write_synced(&mounted.path("etc/motd"), b"changed").unwrap();
            assert_eq!(fs::read(mounted.path("etc/motd")).unwrap(), b"changed");
            mounted.stop();
        }
        assert!(fs::read(volume.blocks()).unwrap() == before);
    }
}
