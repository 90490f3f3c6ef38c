//! Real programs on a mounted volume.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use fixtures::{find_tool, fuse, tool};

use crate::harness::{Volume, assert_contains, noise, run};

const FSX: &str = "
flen = 131072
nomsyncafterwrite = true
opsize = { min = 1, max = 9000 }
[weights]
close_open = 1
invalidate = 1
truncate = 2
fsync = 0.02
fdatasync = 0.02
posix_fallocate = 0.5
punch_hole = 1
sendfile = 1
posix_fadvise = 2
copy_file_range = 1
";

const PJDFSTEST: &str = "
[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}
[settings]
naptime = 0.03
[dummy_auth]
entries = [['nobody', 'nogroup'], ['daemon', 'daemon']]
";

/// Runs a script in the mounted volume, and returns its output.
#[track_caller]
fn shell(volume: &Volume, script: &str) -> String {
    run(volume.setup.program("sh").args(["-ec", &format!("cd mnt; {script}")])).success()
}

#[test]
fn fsx_passes_100_000_operations() {
    let (true, Some(mut fsx)) = (fuse(), tool("fsx")) else { return };
    let volume = Volume::create(&["--size", "16MiB"]);
    volume.setup.write("fsx.toml", FSX);
    let mounted = volume.mount(&[]);
    fsx.current_dir(volume.setup.path(""))
        .args("-N 100000 -S 8 -f fsx.toml -P . mnt/file".split(' '));
    assert_contains(&run(&mut fsx).success(), "All operations completed A-OK!");
    mounted.stop();
    volume.assert_sound();
}

#[test]
fn fio_verifies_what_it_wrote_also_after_another_mount() {
    if !fuse() || tool("fio").is_none() {
        return;
    }
    let volume = Volume::create(&["--size", "64MiB"]);
    let jobs = "--verify=crc32c --verify_fatal=1 --verify_state_save=0 --size=6m \
        --name=sequential --rw=write --bs=1m --fallocate=none \
        --name=random --rw=randwrite --bs=4k --fallocate=none --fdatasync=256 \
        --name=direct --rw=randwrite --bs=6k --direct=1 \
        --name=mapped --rw=randwrite --bs=16k --ioengine=mmap";
    for pass in ["", "--verify_only"] {
        let mounted = volume.mount(&[]);
        assert_eq!(shell(&volume, &format!("fio {pass} {jobs}")).matches("err= 0").count(), 4);
        mounted.stop();
    }
    volume.assert_sound();
}

#[test]
fn two_sqlite_writers_in_wal_mode_keep_every_row_through_a_crash() {
    if !fuse() || tool("sqlite3").is_none() {
        return;
    }
    let volume = Volume::create(&["--size", "64MiB"]);
    let insert = "insert into t select randomblob(300) from generate_series(1, 100);\n";
    volume.setup.write(
        "rows.sql",
        format!(".timeout 60000\npragma synchronous = full;\n{}", insert.repeat(40)),
    );
    let mounted = volume.mount(&[]);
    let schema = "pragma journal_mode = wal; create table t(v); create index i on t(v)";
    assert_eq!(shell(&volume, &format!("sqlite3 db '{schema}'")), "wal\n");
    shell(&volume, "sqlite3 -bail db <../rows.sql & sqlite3 -bail db <../rows.sql; wait $!");
    let server = mounted.phoenix.member("fsserver");
    drop(mounted);
    fixtures::eventually("the fsserver to end", || (!server.is_running()).then_some(()));
    let mounted = volume.mount(&[]);
    let check = "sqlite3 db 'pragma integrity_check; select count(*) from t; pragma journal_mode'";
    assert_eq!(shell(&volume, check), "ok\n8000\nwal\n");
    mounted.stop();
    volume.assert_sound();
}

#[test]
fn a_git_clone_passes_fsck() {
    if !fuse() || tool("git").is_none() {
        return;
    }
    let volume = Volume::create(&["--size", "64MiB"]);
    for number in 0..300 {
        volume.setup.write(&format!("origin/{}/{number} é.bin", number % 7), noise(number * 53));
    }
    let git = "git -c user.name=test -c user.email=test@localhost -c gc.autoDetach=false";
    let mounted = volume.mount(&[]);
    shell(
        &volume,
        &format!(
            "cd ../origin; ln -s 0 link; chmod +x 1/*; git init -q; git add .; {git} commit -qm one"
        ),
    );
    shell(
        &volume,
        &format!(
            "git clone -q --no-local ../origin c; cd c; git mv 2 two; {git} commit -qm two; {git} gc -q"
        ),
    );
    mounted.stop();
    let mounted = volume.mount(&[]);
    let check = "cd c; git fsck --full --strict 2>&1; git status --short; git checkout -q HEAD~; diff -r -x .git . ../../origin";
    assert_eq!(shell(&volume, check), "");
    mounted.stop();
    volume.assert_sound();
}

#[test]
fn pjdfstest_passes_what_a_plain_folder_passes() {
    if !fuse() || tool("pjdfstest").is_none() {
        return;
    }
    let volume = Volume::create(&["--size", "64MiB"]);
    volume.setup.write("pjdfstest.toml", PJDFSTEST).write("plain/.keep", "");
    fs::set_permissions(volume.setup.path(""), Permissions::from_mode(0o755)).unwrap();
    let mounted = volume.mount(&["--allow-other"]);
    let passed = |folder: &Path| -> BTreeSet<String> {
        let mut suite = volume.setup.program(find_tool("pjdfstest").unwrap());
        let output = run(suite.args(["-c", "pjdfstest.toml", "-p"]).arg(folder)).stdout;
        output
            .lines()
            .filter_map(|line| Some(line.strip_suffix(" ok")?.trim().to_owned()))
            .collect()
    };
    let (plain, ours) = std::thread::scope(|scope| {
        let plain = scope.spawn(|| passed(&volume.setup.path("plain")));
        let ours = passed(&mounted.path(""));
        (plain.join().unwrap(), ours)
    });
    assert!(ours.len() >= 340, "only {} passed", ours.len());
    // It skips itself, as the C library knows no limit on links for FUSE.
    let missed: Vec<_> =
        plain.difference(&ours).filter(|it| *it != "link::link_count_max").collect();
    assert!(missed.is_empty(), "{missed:?}");
    mounted.stop();
    volume.assert_sound();
}
