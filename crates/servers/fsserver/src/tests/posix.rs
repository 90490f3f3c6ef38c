//! Rules that the kernel would enforce on a mount, and that callers by RPC rely on here.

use super::*;
use crate::{Change, Mount, MountOptions, Replace, Volume};

#[test]
fn names_are_refused_as_posix_says() {
    let mut files = empty(256);
    let outer = make(&mut files, ROOT, "outer", Kind::Folder);
    let inner = make(&mut files, outer, "inner", Kind::Folder);
    let file = make(&mut files, ROOT, "file", Kind::File);
    let before = tree(&mut files).unwrap();
    let long = "x".repeat(256);
    for (name, errno) in [
        ("", Errno::INVAL),
        ("..", Errno::INVAL),
        ("a/b", Errno::INVAL),
        ("a\0", Errno::INVAL),
        (&long, Errno::NAMETOOLONG),
        ("file", Errno::EXIST),
    ] {
        assert_eq!(refusal(files.make(ROOT, name.as_bytes(), new(Kind::File), &[])), errno);
    }
    let mut rename = |from: (u64, &str), to: (u64, &str), replace| {
        refusal(files.rename((from.0, from.1.as_bytes()), (to.0, to.1.as_bytes()), replace))
    };
    assert_eq!(rename((ROOT, "outer"), (inner, "loop"), Replace::Allowed), Errno::INVAL);
    assert_eq!(rename((outer, "inner"), (ROOT, "outer"), Replace::Exchange), Errno::INVAL);
    assert_eq!(rename((outer, "inner"), (ROOT, "outer"), Replace::Allowed), Errno::NOTEMPTY);
    assert_eq!(rename((ROOT, "outer"), (ROOT, "file"), Replace::Allowed), Errno::NOTDIR);
    assert_eq!(rename((ROOT, "file"), (outer, "inner"), Replace::Allowed), Errno::ISDIR);
    assert_eq!(rename((ROOT, "file"), (ROOT, "outer"), Replace::Refused), Errno::EXIST);
    assert_eq!(rename((ROOT, "file"), (file, "x"), Replace::Allowed), Errno::NOTDIR);
    assert_eq!(refusal(files.link(outer, ROOT, b"second")), Errno::PERM);
    assert_eq!(refusal(files.write(outer, None, b"x")), Errno::ISDIR);
    assert_eq!(refusal(files.write(file, Some(u64::MAX), b"x")), Errno::FBIG);
    assert_eq!(refusal(files.attributes(0)), Errno::NOENT);
    assert_eq!(tree(&mut files).unwrap(), before);
    files.rename((outer, b"inner"), (ROOT, b"file"), Replace::Exchange).unwrap();
    assert_eq!(at(&mut files, "/file/..").unwrap().links, 4);
    assert_sound(&mut files);
}

#[test]
fn a_listing_sees_each_name_once_while_others_come_and_go() {
    let mut files = empty(1024);
    let names: Vec<_> = (0..1500).map(|number| format!("kept {number:04}")).collect();
    names.iter().for_each(|name| _ = make(&mut files, ROOT, name, Kind::File));
    let (mut seen, mut after) = (Vec::new(), 2);
    loop {
        let mut batch = Vec::new();
        files
            .list(ROOT, after, |entry| {
                batch.push(entry);
                batch.len() < 50
            })
            .unwrap();
        let Some(last) = batch.last() else { break };
        after = last.cookie;
        files.remove(ROOT, &last.name, false).unwrap();
        if batch.len() == 50 {
            make(&mut files, ROOT, &format!("new {after}"), Kind::File);
        }
        seen.extend(batch.into_iter().map(|entry| String::from_utf8(entry.name).unwrap()));
    }
    seen.retain(|name| name.starts_with("kept"));
    seen.sort();
    assert_eq!(seen, names);
}

#[test]
fn a_hole_takes_no_space_however_long() {
    let mut files = empty(256);
    let (inode, last) = (make(&mut files, ROOT, "a", Kind::File), i64::MAX as u64 - 1);
    files.write(inode, Some(last), b"x").unwrap();
    assert_eq!(files.attributes(inode).unwrap().blocks, 1);
    assert_eq!(files.next_data(inode, 0).unwrap(), Some(last - last % 4096..last + 1));
    let mut bytes = [9; 4];
    assert_eq!((files.read(inode, last - 2, &mut bytes).unwrap(), bytes), (3, *b"\0\0x\x09"));
    assert_eq!(
        files.change(inode, &Change { size: Some(5), ..Change::default() }).unwrap().blocks,
        0
    );
}

/// Users other than root can mount only this way.
#[test]
fn fusermount_hands_over_a_device_that_can_be_served() {
    if !fixtures::fuse() || fixtures::tool("fusermount3").is_none() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let volume = Volume::start(empty(256), |error| panic!("{error}")).unwrap();
    let (mount, device) = Mount::by(true, folder.path(), MountOptions::default()).unwrap();
    let mounted = volume.serve_fuse(device).unwrap();
    std::fs::create_dir(folder.path().join("made")).unwrap();
    drop(mount);
    mounted.wait().unwrap();
    assert!(!folder.path().join("made").exists());
    assert_eq!(volume.with(tree).unwrap(), Tree::from([("/made".into(), None)]));
}
