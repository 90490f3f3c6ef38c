//! Folders that go in and come out again.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::time::{Duration, SystemTime};

use super::*;
use crate::{copy_in, copy_out, write_from};

#[test]
fn a_folder_comes_back_with_its_links_holes_modes_and_times() {
    let scratch = tempfile::tempdir().unwrap();
    let (source, target) = (scratch.path().join("in"), scratch.path().join("out"));
    let (odd, then) =
        (OsStr::from_bytes(b"caf\xe9\n -x"), SystemTime::UNIX_EPOCH + Duration::new(86_400, 5));
    fs::create_dir_all(source.join("sub/empty")).unwrap();
    fs::write(source.join(odd), "odd").unwrap();
    fs::set_permissions(source.join(odd), Permissions::from_mode(0o4751)).unwrap();
    fs::hard_link(source.join(odd), source.join("sub/twin")).unwrap();
    symlink("/sub/../sub/twin", source.join("sub/link")).unwrap();
    symlink("loop", source.join("loop")).unwrap();
    let sparse = File::create(source.join("sparse")).unwrap();
    sparse.write_all_at(b"middle", 1 << 30).and_then(|()| sparse.set_len(1 << 31)).unwrap();
    sparse
        .set_modified(then)
        .and_then(|()| File::open(source.join("sub"))?.set_modified(then))
        .unwrap();

    let mut files = empty(256);
    for _ in 0..2 {
        copy_in(&mut files, &source, Path::new("/"), &mut drop).unwrap();
    }
    assert_sound(&mut files);
    assert_eq!(files.resolve(Path::new("sub/link"), true).unwrap().permissions, 0o4751);
    assert_eq!(refusal(files.resolve(Path::new("loop"), true)), Errno::LOOP);
    assert_eq!(at(&mut files, "../..").unwrap().inode, ROOT);
    copy_out(&mut files, Path::new("/"), &target, &mut drop).unwrap();

    let status = |name: &str| fs::symlink_metadata(target.join(name)).unwrap();
    assert_eq!(fs::read_dir(&target).unwrap().count(), 4);
    assert_eq!(fs::read(target.join(odd)).unwrap(), b"odd");
    assert_eq!((status("sub/twin").nlink(), status("sub/twin").mode() & 0o7777), (2, 0o751));
    assert_eq!(fs::read_link(target.join("sub/link")).unwrap(), Path::new("/sub/../sub/twin"));
    assert_eq!([status("sub"), status("sparse")].map(|it| it.modified().unwrap()), [then; 2]);
    assert!(
        status("sub/empty").is_dir()
            && status("sparse").len() == 1 << 31
            && status("sparse").blocks() < 4096
    );
    let mut middle = [9; 8];
    File::open(target.join("sparse")).unwrap().read_exact_at(&mut middle, (1 << 30) - 1).unwrap();
    assert_eq!(&middle, b"\0middle\0");
    let again = copy_out(&mut files, Path::new("sub/twin"), &target.join("sparse"), &mut drop);
    assert!(again.unwrap_err().to_string().contains("File exists"));
}

#[test]
fn a_file_that_does_not_fit_leaves_the_older_one() {
    let mut files = empty(512);
    write_from(&mut files, &b"old"[..], Path::new("a"), &mut drop).unwrap();
    let before = files.usage();
    let error =
        write_from(&mut files, &vec![1; 3 << 20][..], Path::new("a"), &mut drop).unwrap_err();
    assert!(error.to_string().starts_with("a: No space left"), "{error}");
    assert_eq!(tree(&mut files).unwrap(), Tree::from([("/a".into(), Some(b"old".to_vec()))]));
    assert_eq!(files.usage(), before);
}
