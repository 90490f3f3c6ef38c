//! `phoenix trust`, always on a scratch system root.

use std::fs;

use crate::harness::{Phoenix, Setup, assert_contains, files_under};

const TRUST: [&str; 5] = ["trust", "--root", "system", "--state", "state"];

#[test]
fn trust_adds_the_local_ca_once_and_remove_takes_only_that_out() {
    for store in ["usr/local/share/ca-certificates", "etc/pki/ca-trust/source/anchors"] {
        let phoenix = Phoenix::demo();
        let (setup, other) = (&phoenix.setup, format!("system/{store}/other.crt"));
        setup.write(&other, "another CA");
        for _ in 0..2 {
            setup.run(&TRUST).success();
        }
        let mut added = files_under(&setup.path("system"));
        added.retain(|path| *path != setup.path(&other));
        assert_eq!(added.len(), 1);
        assert_eq!(fs::read(&added[0]).unwrap(), fs::read(phoenix.ca()).unwrap());

        setup.run(&[&TRUST[..], &["--remove"]].concat()).success();
        assert_eq!(files_under(&setup.path("system")), [setup.path(&other)]);
    }
}

#[test]
fn trust_with_no_local_ca_says_what_to_do_and_makes_none() {
    let setup = Setup::new();
    setup.write("system/usr/local/share/ca-certificates/other.crt", "another CA");
    assert_contains(&setup.run(&TRUST).failure(1), "phoenix up");
    assert_eq!(files_under(&setup.path("")).len(), 1);
}
