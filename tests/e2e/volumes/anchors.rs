//! Volumes that are anchored at a provisioner, and the ways to call the host.

use std::fs;
use std::process::Command;

use fixtures::{eventually, fuse};
use rustix::io::Errno;

use super::{errno, write_synced};
use crate::harness::{Fleet, Phoenix, Setup, Volume, assert_contains, files_under, run};

/// The owner's state folder is `state`, and the volume has a file `a` that says "old".
fn anchored(fleet: &Fleet) -> Volume {
    fleet.admit("state", "a.test");
    fleet.setup.write("base/a", "old").write("new", "new");
    Volume::create_in(fleet.setup.clone(), &["--size", "8MiB", "--from", "base"])
}

fn with_provisioner() -> (Fleet, Phoenix, Volume) {
    let fleet = Fleet::new(1, 0);
    let provisioner = fleet.provisioner(0);
    let volume = anchored(&fleet);
    (fleet, provisioner, volume)
}

/// Replaces the volume and the owner's whole state folder.
fn copy(from: &Setup, to: &Setup) {
    for name in ["vol", "state"] {
        let _ = fs::remove_dir_all(to.path(name));
        run(Command::new("cp").arg("-a").arg(from.path(name)).arg(to.path(name))).success();
    }
}

#[test]
fn with_a_provisioner_putting_back_the_whole_state_folder_is_refused_until_it_is_accepted() {
    let ((fleet, _provisioner, volume), backup) = (with_provisioner(), Setup::new());
    copy(&volume.setup, &backup);
    volume.run("put", &["new", "a"]).success();
    assert_eq!(volume.run("get", &["a"]).success(), "new");
    copy(&backup, &volume.setup);
    for (verb, arguments) in [("check", &[][..]), ("rm", &["a"])] {
        assert_contains(&volume.run(verb, arguments).failure(1), "older than the last one written");
    }
    volume.run("accept", &[]).success();
    assert_eq!(volume.run("get", &["a"]).success(), "old");
    let checked = volume.run("check", &[]);
    assert!(!checked.stderr.contains("only as fresh"), "{}", checked.stderr);
    assert!(!files_under(&volume.setup.state()).iter().any(|file| file.ends_with("key")));

    fleet.admit("bob", "b.test");
    assert_contains(&fleet.run("bob", "volume ls vol").failure(1), "does not know this volume");
    assert_contains(&fleet.run("bob", "volume accept vol").failure(1), "changed or damaged");
}

#[test]
fn of_two_clones_with_their_own_state_folders_only_one_can_write() {
    if !fuse() {
        return;
    }
    let ((_fleet, _provisioner, volume), clone) =
        (with_provisioner(), Volume { setup: Setup::new() });
    copy(&volume.setup, &clone.setup);
    let (first, second) = (volume.mount(&[]), clone.mount(&[]));
    assert_eq!(errno(write_synced(&first.path("a"), b"first")), Errno::IO);
    write_synced(&second.path("a"), b"second").unwrap();
    assert_contains(&first.phoenix.stderr(), "another copy of the volume was opened");
    drop(first);
    assert_contains(&volume.run("put", &["new", "a"]).failure(1), "phoenix volume accept");
    write_synced(&second.path("b"), b"still").unwrap();
    second.stop();
    assert_eq!(clone.run("get", &["a"]).success(), "second");
}

#[test]
fn a_volume_outlasts_a_new_owner_key_and_the_loss_of_the_store_and_the_state_folder() {
    let (fleet, mut provisioner, volume) = with_provisioner();
    let heir = fleet.run("state", "owner rotate").success();
    volume.run("put", &["new", "a"]).success();
    fleet.run("state", "owner backup owner.bak").success();

    provisioner.stop();
    assert_contains(&volume.run("ls", &[]).failure(1), "cannot reach the provisioner");
    ["state", "provisioner0/provisioner"].into_iter().for_each(|folder| fleet.destroy(folder));
    let _provisioner = fleet.provisioner(0);
    fleet.run("state", "owner restore owner.bak").success();
    fleet.run("operator", &format!("fleet admit {} --domain a.test", heir.trim())).success();
    assert_contains(&volume.run("ls", &[]).failure(1), "run `phoenix volume accept`");
    volume.run("accept", &[]).success();
    assert_eq!(volume.run("get", &["a"]).success(), "new");
}

#[test]
fn volumes_open_under_a_newer_binary_and_a_mount_outlasts_an_upgrade_of_the_provisioner() {
    let (fleet, mut provisioner, volume) = with_provisioner();
    fleet.run("alone", "volume create lone --size 1MiB --from base").success();
    let mounted = fuse().then(|| volume.mount(&[]));
    provisioner.stop();
    let newer = fleet.setup.clone().copy_binary("newer");
    fleet.setup.write("policy.toml", fleet.policy(&fleet.setup, 0) + &fleet.policy(&newer, 0));
    fleet.init("state");
    let _provisioner = fleet.provisioner_of(&newer, 0);
    let expected = mounted.map_or("old", |mounted| {
        write_synced(&mounted.path("a"), b"upgraded").unwrap();
        mounted.stop();
        "upgraded"
    });
    assert_eq!(newer.run(&["volume", "get", "lone", "a", "--state", "alone"]).success(), "old");
    assert_eq!(Volume { setup: newer }.run("get", &["a"]).success(), expected);
}

#[test]
fn on_etcd_a_mount_goes_on_at_another_replica_which_refuses_an_older_copy() {
    let mut fleet = Fleet::new(2, 0);
    let Some(_etcd) = fleet.start_etcd(1).filter(|_| fuse()) else { return };
    let [first, second] = [0, 1].map(|n| fleet.provisioner(n));
    [&first, &second].into_iter().for_each(|replica| fleet.await_healthy(replica));
    let (volume, backup) = (anchored(&fleet), Setup::new());
    let mounted = volume.mount(&[]);
    write_synced(&mounted.path("a"), b"at the first").unwrap();
    copy(&volume.setup, &backup);
    drop(first);
    write_synced(&mounted.path("a"), b"at the second").unwrap();
    mounted.stop();
    let read =
        eventually("etcd", || Some(volume.run("get", &["a"]).stdout).filter(|it| !it.is_empty()));
    assert_eq!(read, "at the second");
    copy(&backup, &volume.setup);
    assert_contains(&volume.run("ls", &[]).failure(1), "older than the last one written");
}

#[test]
fn the_sandboxed_fsserver_can_use_io_uring_and_then_make_no_more_rings() {
    if disk::Ring::group(&tempfile::tempfile().unwrap(), 1, true).is_err() {
        return fixtures::skip("this kernel offers no io_uring");
    }
    let volume = Volume::create(&["--size", "8MiB"]);
    volume.setup.write("new", "new");
    volume.run("put", &["new", "a", "--io", "uring"]).success();
    assert_eq!(volume.run("get", &["a", "--io", "uring-poll"]).success(), "new");
    assert_contains(&volume.run("ls", &["--io", "aio"]).failure(2), "sync, uring or uring-poll");
    if fuse() {
        let mounted = volume.mount(&["--io", "uring-poll"]);
        write_synced(&mounted.path("a"), b"polled").unwrap();
        let [server, client] = ["fsserver", "fsclient"].map(|role| mounted.phoenix.member(role));
        assert!(server.read("maps").contains("[io_uring]"));
        assert_eq!(server.status("Seccomp_filters"), client.status("Seccomp_filters") + 1);
        mounted.stop();
        assert_eq!(volume.run("get", &["a"]).success(), "polled");
    }
}
