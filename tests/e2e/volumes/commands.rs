//! What needs no mount.

use std::fs::{self, File};

use serde_json::{Value, json};

use crate::harness::{Setup, Volume, assert_contains, noise};

#[test]
fn files_go_in_and_out_by_rpc() {
    let (volume, data) = (Volume::create(&["--size", "16MiB"]), noise(2_500_000));
    volume.setup.write("site/img/large", &data).write("site/a\x1b[2Jb", "x").write("note", "piped");
    volume.run("put", &["site", "/www"]).success();
    volume.run("put", &["note", "www/img"]).success();
    let piped = volume
        .command("put", &["-", "new/piped"])
        .stdin(File::open(volume.setup.path("note")).unwrap())
        .output();
    assert!(piped.unwrap().status.success());
    volume.run("mv", &["new/piped", "www/moved"]).success();

    assert_contains(&volume.run("ls", &["www"]).success(), " 1 a\\u{1b}[2Jb\n");
    let listed: Value =
        serde_json::from_str(&volume.run("ls", &["www", "--json"]).success()).unwrap();
    let [name, kind, mode, size] = ["name", "kind", "mode", "size"].map(|field| &listed[2][field]);
    assert_eq!(json!([name, kind, mode, size]), json!(["moved", "file", "0600", 5]));
    volume.run("get", &["www/img", "copy"]).success();
    assert!(fs::read(volume.setup.path("copy/large")).unwrap() == data);
    assert_eq!(fs::read(volume.setup.path("copy/note")).unwrap(), b"piped");

    assert_contains(&volume.run("get", &["www/nothing"]).failure(1), "www/nothing: No such file");
    assert_contains(&volume.run("rm", &["www"]).failure(1), "www: Directory not empty");
    volume.run("rm", &["-r", "www"]).success();
    let report: Value = serde_json::from_str(&volume.run("check", &["--json"]).success()).unwrap();
    assert_eq!(json!([report["sound"], report["folders"], report["files"]]), json!([true, 2, 0]));
}

#[test]
fn a_volume_grows_and_shrinks_but_not_below_its_files() {
    let (volume, data) = (Volume::create(&["--size", "2MiB"]), noise(3 << 20));
    volume.setup.write("large", &data);
    assert_contains(&volume.run("put", &["large", "a"]).failure(1), "No space left");
    assert_contains(&volume.run("resize", &["--size", "1GiB"]).success(), "resized vol to 1GiB");
    volume.run("put", &["large", "a"]).success();
    assert_contains(&volume.run("resize", &["--size", "3MiB"]).failure(1), "they need 4MiB");
    volume.run("resize", &["--size", "4MiB"]).success();
    volume.run("get", &["a", "copy"]).success();
    assert!(fs::read(volume.setup.path("copy")).unwrap() == data);
}

#[test]
fn mistakes_are_named_and_harm_nothing() {
    let volume = Volume { setup: Setup::new() };
    volume.setup.write("base/large", noise(2 << 20));
    assert_contains(&volume.run("check", &[]).failure(1), "vol is not a volume");
    for (arguments, status, cause) in [
        (&["--size", "4KiB"][..], 2, "a volume has from 1MiB to 8TiB"),
        (&["--size", "1GiB", "--protection", "rot13"], 2, "use vericrypt, crypt or plain"),
        (&["--size", "1GiB", "--from", "missing"], 2, "missing is not a folder"),
        (&["--read-only", "--from", "."], 2, "the volume is inside it"),
        (&["--size", "1MiB", "--from", "base"], 1, "base/large: No space left"),
    ] {
        assert_contains(&volume.run("create", arguments).failure(status), cause);
    }
    volume.run("create", &["--size", "4MiB", "--from", "base"]).success();
    assert_contains(&volume.run("create", &["--size", "4MiB"]).failure(1), "vol exists");
    let elsewhere = volume.setup.run(&["--state", "other", "volume", "ls", "vol"]).failure(1);
    assert_contains(&elsewhere, "state folder");
    assert_contains(&volume.run("ls", &[]).success(), "2097152 large");
}
