//! Promise 10 for a keyserver's stored keys: through upgrades, a change of hands and `kill -9`.

use std::collections::HashSet;
use std::sync::Mutex;

use fixtures::{Ca, KeyType, eventually};
use protocol::keys::{Delete, Generate, KeyId, List, Refusal, Rules, Stub};

use crate::harness::{Keyserver, Setup, assert_contains};
use crate::keyserver::sign;

fn signs(stub: &Stub) -> Result<(), Refusal> {
    sign(&mut Keyserver::caller(stub), stub, None)
}

#[test]
fn keys_and_identity_outlive_an_upgrade_and_a_new_owners_key() {
    let old = Setup::new();
    let mut keyserver = Keyserver::start(&old);
    let stub = keyserver.import("a", &Ca::generate().issue(&["a.test"], KeyType::P256), "");
    let identity = keyserver.line_after("phoenix: identity ");
    keyserver.stop();
    // As `owner rotate` would.
    std::fs::remove_file(old.state().join("owner/owner.key")).unwrap();
    let keyserver = Keyserver::start(&old.copy_binary("-2"));
    assert_eq!((signs(&stub), keyserver.line_after("phoenix: identity ")), (Ok(()), identity));
}

#[test]
fn an_owner_elsewhere_unlocks_only_a_build_that_their_policy_accepts() {
    let first = Setup::new();
    let [second, third] = ["-2", "-3"].map(|suffix| first.clone().copy_binary(suffix));
    let start = |build| Keyserver::with_table(build, "unlock = 'manual'");
    let accept = || std::fs::copy(first.state().join("policy.toml"), first.path("policy.toml"));
    let key = |who: &str, words: &str| {
        let line = format!("key {words} --keyserver state/owner.sock --policy policy.toml");
        first.run(&[line.split(' ').collect(), vec!["--state", who]].concat())
    };

    let mut keyserver = start(&first);
    accept().unwrap();
    let stub = Stub::parse(key("alice", "generate").success().as_bytes()).unwrap();
    assert_contains(&key("mallory", "list").failure(1), "another owner");
    keyserver.stop();
    let mut keyserver = start(&first);
    assert_eq!(signs(&stub), Ok(()));
    keyserver.stop();

    let mut keyserver = start(&second);
    assert_contains(&key("alice", "unlock").failure(1), "no attested channel");
    accept().unwrap();
    assert_contains(&key("mallory", "unlock").failure(1), "another owner");
    assert_contains(&signs(&stub).unwrap_err().to_string(), "phoenix key unlock");
    key("alice", "unlock").success();
    assert_eq!(signs(&stub), Ok(()));
    key("alice", "unlock --seal signer").success();
    keyserver.stop();

    let _keyserver = start(&third);
    assert_eq!(signs(&stub), Ok(()));
    assert!(!first.state().join("owner/owner.key").exists());
}

#[test]
fn kill_9_during_key_changes_loses_no_acknowledged_key_and_brings_back_no_deleted_one() {
    const WRITERS: usize = 3;
    let setup = Setup::new();
    let mut keyserver = Keyserver::start(&setup);
    let first = keyserver.stub("first", "generate");
    let (kept, deleted) = (Mutex::new(vec![first.clone()]), Mutex::new(Vec::new()));
    // Until the keyserver dies. A key whose deletion got no answer may be there or not.
    let change = |mut caller: protocol::keys::Client| {
        let generate = Generate { kind: "p256".parse().unwrap(), rules: Rules::default() };
        for _ in 0..1000 {
            let made = caller.call(&generate).ok()?;
            kept.lock().unwrap().push(made);
            let doomed = caller.call(&generate).ok()?.id();
            caller.call(&Delete(doomed)).ok()?;
            deleted.lock().unwrap().push(doomed);
        }
        Some(())
    };
    for round in 0..8 {
        let enough = kept.lock().unwrap().len() + 2 * WRITERS + round;
        let callers = [(); WRITERS].map(|()| Keyserver::caller(&first));
        std::thread::scope(|scope| {
            for caller in callers {
                scope.spawn(|| change(caller));
            }
            eventually("changes", || (kept.lock().unwrap().len() >= enough).then_some(()));
            keyserver.kill();
        });
        keyserver = Keyserver::start(&setup);
        let mut caller = Keyserver::caller(&first);
        let listed: HashSet<KeyId> =
            caller.call(&List).unwrap().iter().map(|it| it.stub.id()).collect();
        assert!(deleted.lock().unwrap().iter().all(|id| !listed.contains(id)));
        kept.lock().unwrap().iter().for_each(|stub| sign(&mut caller, stub, None).unwrap());
        assert!(!keyserver.stderr().contains("left out"), "{}", keyserver.stderr());
    }
}
