//! `phoenix verify`, straight to an edge and through what an operator could put in front of it.

use std::fs;

use fixtures::{Ca, KeyType};
use protocol::visitor::{MEDIA_TYPE, Proof};
use serde_json::Value;

use crate::harness::{Finished, Origin, Phoenix, Setup, assert_contains, site};

fn showing_evidence() -> Setup {
    Setup::new().edge("evidence = true")
}

/// Under the policy that `up` wrote for `phoenix`.
fn verify(phoenix: &Phoenix, url: &str, more: &[&str]) -> Finished {
    phoenix.setup.run(&[&["verify", url, "--policy", "state/policy.toml"], more].concat())
}

fn report(phoenix: &Phoenix) -> Value {
    serde_json::from_str(&verify(phoenix, &phoenix.url("/"), &["--json"]).success()).unwrap()
}

#[test]
fn verify_accepts_the_edge_that_the_policy_names_and_no_other_build() {
    let phoenix = showing_evidence().up("");
    let report = report(&phoenix);
    let owner = owner::OwnerKeys::open(&owner::Home::in_state(&phoenix.setup.state())).unwrap();
    let owner = owner.public_key().to_string();
    assert_eq!((&report["platform"], &report["owner"]), (&"sim".into(), &owner.as_str().into()));
    let checked = verify(&phoenix, &phoenix.url("/any/page?x"), &["--owner", &owner]);
    assert_contains(&checked.stderr, "sim");
    assert_contains(&checked.success(), "verified");

    let policy = fs::read_to_string(phoenix.setup.state().join("policy.toml")).unwrap();
    let other = policy.replace(report["identity"].as_str().unwrap(), &"0".repeat(64));
    phoenix.setup.write("state/policy.toml", other);
    assert_contains(&verify(&phoenix, &phoenix.url("/"), &[]).failure(1), "identity");
    phoenix.setup.write("state/policy.toml", "");
    assert_contains(&verify(&phoenix, &phoenix.url("/"), &[]).failure(2), "[[conclave]]");
}

#[test]
fn verify_says_when_the_operator_shows_no_evidence() {
    let phoenix = Phoenix::demo();
    assert_contains(&verify(&phoenix, &phoenix.url("/"), &[]).failure(1), "`evidence = true`");
}

#[test]
fn verify_fails_through_a_proxy_that_ends_tls_even_with_the_sites_own_key() {
    let (setup, ca, origin) = (showing_evidence(), Ca::generate(), Origin::saying("hello"));
    let leaf = ca.issue(&["localhost"], KeyType::P256);
    let phoenix = setup.up(&(site("localhost", &origin) + &setup.write_leaf("site", &leaf)));
    let edge = phoenix.client().trusting(&ca.pem());
    let proxy = Origin::options().tls(&leaf).start(move |x| {
        let genuine = edge.get(x.request.target());
        assert!(Proof::decode(&genuine.body).is_ok());
        x.reply(200, &[&format!("content-type: {MEDIA_TYPE}")], &genuine.body);
    });
    let through = |address: std::net::SocketAddr| {
        verify(&phoenix, "https://localhost", &["--connect", &address.to_string()])
    };
    through(phoenix.address).success();
    assert_contains(&through(proxy.address).failure(1), "not bound to this connection");
}

#[test]
fn verify_fails_for_the_same_domain_under_another_owner() {
    let ours = showing_evidence().up("");
    // The same build, platform root and time key, so only the owner differs.
    let setup = showing_evidence();
    for key in ["state/owner/sim.key", "state/owner/time.key"] {
        setup.write(key, fs::read(ours.setup.path(key)).unwrap());
    }
    let theirs = setup.up("");
    let owner = report(&ours)["owner"].as_str().unwrap().to_owned();
    let unchecked = verify(&ours, &theirs.url("/"), &[]);
    assert_contains(&unchecked.stderr, "--owner");
    unchecked.success();
    let said = verify(&ours, &theirs.url("/"), &["--owner", &owner]).failure(1);
    assert_contains(&said, &format!("but {owner} is wanted"));
}
