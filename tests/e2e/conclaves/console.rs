//! The console shield, with a host that meddles.

use super::*;

const ATTACH: [&str; 4] = ["attach", "app", "--state", "state"];

#[test]
fn all_output_reaches_a_reader_and_only_the_latest_is_kept_for_later() {
    let Some(setup) = stage() else { return };
    let mut conclave =
        start(setup.write("conclave.toml", script("app", "read count; seq $count; cat")));
    let expected: String = (1..=300_000).map(|number| format!("{number}\n")).collect();
    assert!(
        type_in(&setup, &ATTACH[1..], "300000\nlast\n").success() == expected.clone() + "last\n"
    );
    assert!(conclave.wait().success());
    let later = setup.run(&ATTACH);
    assert_contains(&later.stderr, "no longer has the first");
    assert!(later.stdout.len() > 500_000 && (expected + "last\n").ends_with(&later.success()));
}

#[test]
fn attach_notices_a_replay_a_gap_a_change_and_a_cut_end() {
    let Some(setup) = stage() else { return };
    let marker = canary();
    let whole = finish(&setup, &script("app", &format!("echo {marker}; echo {marker} >&2")), "app");
    assert_contains(&whole.success(), &marker);
    assert!(!Haystack::files(files_under(&setup.state())).holds(&marker));
    let (record, mut frames) = (fs::read(setup.path("state/console/app")).unwrap(), Vec::new());
    let mut rest = &record[..];
    while let [_, high, low, ..] = rest {
        frames.push(
            rest.split_off(..3 + usize::from(u16::from_be_bytes([*high, *low]))).unwrap().to_vec(),
        );
    }
    let mut changed = frames[3].clone();
    *changed.last_mut().unwrap() ^= 1;
    frames.push(changed);
    for (order, cause) in [
        (&[0, 1, 2, 3, 3, 4, 5][..], "block 1 was replayed"),
        (&[0, 1, 2, 4, 5], "there is a gap"),
        (&[0, 1, 2, 6, 4, 5], "block 1 was changed"),
        (&[0, 1, 2, 3, 4], "cut before its end"),
    ] {
        setup.write(
            "state/console/app",
            order.iter().flat_map(|&at| frames[at].clone()).collect::<Vec<_>>(),
        );
        assert_contains(&setup.run(&ATTACH).failure(1), cause);
    }
}
