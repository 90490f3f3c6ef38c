//! `phoenix keyserver`: who may call it, where its keys are, and keys that it leases.

use fixtures::{Ca, KeyType, eventually};
use protocol::keys::session::{Side, Start};
use protocol::keys::{
    Address, Claim, Client, ClientError, Delete, Generate, Input, List, Pass, Refusal, Rules, Sign,
    Stub,
};
use rustix::process::Signal;
use secret::KeyKind;
use serde_json::{Value, json};

use crate::harness::{
    Fleet, Haystack, Keyserver, Origin, Setup, assert_contains, files_under, run,
};
use crate::secrecy::traces_of;

const WORKER: u32 = 61_001;
const STRANGER: u32 = 61_002;
const TEAM: u32 = 61_003;

/// Has a TLS 1.3 server's message signed.
pub(crate) fn sign(client: &mut Client, stub: &Stub, pass: Option<Pass>) -> Result<(), Refusal> {
    let message = [&[b' '; 64][..], b"TLS 1.3, server CertificateVerify\0", &[9; 32]].concat();
    let scheme = KeyKind::of(&stub.public_key).unwrap().schemes()[0].into();
    let call = Sign { key: stub.id(), scheme, input: Input::Message(message.into()), pass };
    refusal(client.call(&call)).map(|signature| assert!(signature.len() >= 64))
}

fn refusal<T>(outcome: Result<T, ClientError>) -> Result<T, Refusal> {
    outcome.map_err(|error| match error {
        ClientError::Refused(refusal) => refusal,
        other => panic!("{other}"),
    })
}

#[test]
fn a_caller_that_is_not_allowed_gets_nothing() {
    if !fixtures::root("call as other users") {
        return;
    }
    let keyserver = Keyserver::with_table(&Setup::new(), "");
    let stub = keyserver.stub("a", &format!("generate --user {WORKER} --group {TEAM}"));
    let (key, mut stranger) = (stub.id(), Keyserver::caller_as(&stub, STRANGER, &[WORKER]));
    let generate = Generate { kind: "p256".parse().unwrap(), rules: Rules::default() };
    let start = Start { key, side: Side::Server, group: 29, pass: None };
    let refusals = [
        sign(&mut stranger, &stub, None).err(),
        refusal(stranger.call(&Claim(key))).err(),
        refusal(stranger.call(&start)).err(),
        refusal(stranger.call(&generate)).err(),
        refusal(stranger.call(&Delete(key))).err(),
        sign(&mut Keyserver::caller(&stub), &stub, None).err(),
    ];
    assert_eq!(refusals, [const { Some(Refusal::Denied) }; 6]);
    assert_eq!(stranger.call(&List).unwrap(), []);
    for (user, groups) in [(WORKER, &[][..]), (TEAM, &[]), (STRANGER, &[TEAM])] {
        assert_eq!(sign(&mut Keyserver::caller_as(&stub, user, groups), &stub, None), Ok(()));
    }

    let mut worker = Keyserver::caller_as(&stub, WORKER, &[]);
    keyserver.key("allow a.stub --user root").success();
    assert_eq!(sign(&mut worker, &stub, None), Err(Refusal::Denied));
    keyserver.setup.write("keyserver.toml", format!("[keyserver]\nadmins = '{STRANGER}'"));
    keyserver.process().signal(Signal::HUP);
    let made = eventually("the new administrator", || stranger.call(&generate).ok());
    assert_eq!(sign(&mut stranger, &made, None), Ok(()));
    assert_eq!(sign(&mut stranger, &stub, None), Err(Refusal::Denied));
}

#[test]
fn a_worker_signs_with_the_pass_of_its_parent_also_in_a_crowd_and_after_a_restart() {
    if !fixtures::root("call as other users") {
        return;
    }
    let setup = Setup::new();
    let keyserver = Keyserver::start(&setup);
    let stub = keyserver.stub("a", "generate");
    let pass = Keyserver::caller(&stub).call(&Claim(stub.id())).unwrap();
    let mut early = Keyserver::caller_as(&stub, WORKER, &[]);
    let mut crowd: Vec<_> = (0..300).map(|_| Keyserver::caller_as(&stub, STRANGER, &[])).collect();
    for worker in [&mut Keyserver::caller_as(&stub, WORKER, &[]), &mut early] {
        assert_eq!(sign(worker, &stub, None), Err(Refusal::Denied));
        assert_eq!(sign(worker, &stub, pass), Ok(()));
    }
    assert_eq!(sign(&mut Keyserver::caller(&stub), &stub, None), Ok(()));
    assert!(crowd[299].call(&List).is_ok());
    assert!(matches!(crowd[0].call(&List), Err(ClientError::Lost(_))));

    keyserver.kill();
    let _keyserver = Keyserver::start(&setup);
    assert_eq!(sign(&mut Keyserver::caller_as(&stub, WORKER, &[]), &stub, pass), Ok(()));
}

#[test]
fn root_finds_no_key_in_the_keyservers_memory_or_files() {
    if !fixtures::root("read a member's memory") {
        return;
    }
    let (keyserver, ca) = (Keyserver::start(&Setup::new()), Ca::generate());
    if keyserver.stderr().contains("memfd_secret failed") {
        return fixtures::skip("this kernel has no memfd_secret");
    }
    let keys = [KeyType::P256, KeyType::P384, KeyType::Ed25519, KeyType::Rsa2048].map(|kind| {
        let leaf = ca.issue(&["a.test"], kind);
        (kind, keyserver.import("a", &leaf, ""), traces_of(&leaf, kind))
    });
    let found = |haystack: &Haystack| {
        let found = keys.iter().filter(|(.., traces)| traces.iter().any(|it| haystack.holds(it)));
        found.map(|(kind, ..)| *kind).collect::<Vec<_>>()
    };
    // As they are after an import, and after they were read from the disk.
    for _ in 0..2 {
        let mut caller = Keyserver::caller(&keys[0].1);
        keys.iter().for_each(|(_, stub, _)| sign(&mut caller, stub, None).unwrap());
        let member = keyserver.member("keyserver");
        // The thread that served the last import may still be clearing up.
        let memory = eventually("no key", || {
            Some(Haystack::memory_of(member)).filter(|memory| found(memory).is_empty())
        });
        assert!(memory.holds(keyserver.setup.state().as_os_str().as_encoded_bytes()));
        assert_contains(&member.read("maps"), "secretmem");
        assert_eq!(found(&Haystack::memory_of(member.parent())), []);
        member.signal(Signal::KILL);
        eventually("its end", || (!member.is_running()).then_some(()));
    }
    assert_eq!(found(&Haystack::memory_of(keyserver.process())), []);
    assert_eq!(found(&Haystack::files(files_under(&keyserver.setup.path("")))), []);
}

#[test]
fn keys_still_work_where_secret_memory_is_short_or_missing() {
    let setup = Setup::new();
    let (missing, full) = ("memfd_secret failed", "secret memory is full");
    for (limit, warning) in [("-l 0", missing), ("-l 128", full), ("-f 100", missing)] {
        let phoenix = setup.command(&[]).get_program().to_owned();
        let mut command = setup.program("sh");
        let script = format!("ulimit {limit} && exec \"$0\" keyserver --state state");
        command.args(["-c", &script]).arg(phoenix);
        let mut keyserver = crate::harness::Phoenix::spawn(&setup, command);
        keyserver.line_after("phoenix: ready");
        let socket = Address::new(&setup.state().join("keyserver.sock"));
        let mut caller = Client::connect(&socket, fixtures::PATIENCE).unwrap();
        let generate = Generate { kind: "p256".parse().unwrap(), rules: Rules::default() };
        let key = caller.call(&generate).unwrap().id();
        for _ in 0..1000 {
            caller.call(&Start { key, side: Side::Server, group: 23, pass: None }).unwrap();
        }
        let stub = caller.call(&generate).unwrap();
        assert_eq!(sign(&mut caller, &stub, None), Ok(()));
        let log = keyserver.stderr();
        assert!(log.contains(warning) || log.contains(missing), "{log}");
        keyserver.stop();
    }
}

#[test]
fn keys_are_listed_requested_for_and_deleted_with_or_without_a_running_keyserver() {
    let Some(_) = fixtures::tool("openssl") else { return };
    let setup = Setup::new();
    let key = |words: &str| Keyserver::key_in(&setup, words);
    let listed = || serde_json::from_str::<Value>(&key("list --json").success()).unwrap();
    assert_eq!(listed(), json!({ "keys": [] }));
    let openssl = |words: &str| run(setup.program("openssl").args(words.split(' '))).success();
    openssl("genrsa -traditional -out rsa.key 2048");
    openssl("ecparam -genkey -name secp384r1 -out ec.key");
    setup.write("rsa.stub", key("import rsa.key").success());

    let mut keyserver = Keyserver::start(&setup);
    keyserver.stub("ec", "import ec.key --for any --for tls-client --group 7 --no-heirs");
    assert_contains(
        &keyserver.stdout(),
        &format!("OPENSSL_CONF={}", keyserver.openssl_cnf().display()),
    );
    keyserver.stub("ed", "generate --type ed25519");
    for name in ["rsa", "ec", "ed"] {
        let csr = key(&format!("csr {name}.stub --domain bücher.test --domain 10.0.0.1")).success();
        setup.write("request", csr);
        let text = openssl("req -in request -verify -text -pubkey -noout");
        assert_contains(&text, "DNS:xn--bcher-kva.test, IP Address:10.0.0.1");
        let checked = run(setup.program("openssl").args(["req", "-in", "request", "-verify"]));
        assert_contains(&checked.stderr, "verify OK");
        if name != "ed" {
            assert_contains(&text, &openssl(&format!("pkey -in {name}.key -pubout")));
        }
    }
    let all = listed();
    let ec = all["keys"].as_array().unwrap().iter().find(|it| it["type"] == "p384").unwrap();
    let rules = [&ec["for"], &ec["users"], &ec["groups"], &ec["heirs"]];
    assert_eq!(json!(rules), json!([["any", "tls-client"], [], [7], false]));
    let id = &ec["id"].as_str().unwrap()[..16];
    assert_contains(&key("list").success(), &format!("{id}  P-384    any,tls-client  group 7\n"));
    assert_eq!(key(&format!("stub {id}")).success(), ec["stub"]);
    key(&format!("delete {id}")).success();
    assert_contains(&key("delete ec.stub").failure(1), "holds no key");
    assert_contains(&key("import ec.stub").failure(2), "ec.stub: it is a stub");
    assert_contains(&key("delete ec.key").failure(2), "holds no PHOENIX KEY block");
    assert_contains(&key("generate --user no-such-user").failure(2), "there is no user");
    assert_contains(&key("generate --type rsa1024").failure(2), "rsa2048");

    let stub = Stub::parse(&std::fs::read(setup.path("rsa.stub")).unwrap()).unwrap();
    assert_eq!(sign(&mut Keyserver::caller(&stub), &stub, None), Ok(()));
    keyserver.stop();
    assert!(Client::connect(&stub.address, fixtures::PATIENCE).is_err());
    assert_eq!(listed()["keys"].as_array().unwrap().len(), 2);
}

#[test]
fn a_stubs_abstract_name_counts_only_if_the_keyservers_user_listens_there() {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixListener};

    let (name, user) = (crate::harness::canary(), rustix::process::geteuid().as_raw());
    let _ours = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    for (expected, trusted) in [(user, true), (user + 1, false)] {
        let address = Address::new(&Setup::new().path("none")).with_alias(name.clone(), expected);
        assert_eq!(Client::connect(&address, fixtures::PATIENCE).is_ok(), trusted);
    }
}

#[test]
fn a_bad_file_is_refused_with_its_line() {
    let setup = Setup::new();
    for (lines, cause) in [
        ("sael = 'signer'", "seal"),
        ("admins = ['no-such-user']", "keyserver.toml:2"),
        ("users = 'root'", "for leased keys"),
        ("provisioners = '127.0.0.1:1'", "join_token"),
    ] {
        setup.write("keyserver.toml", format!("[keyserver]\n{lines}\n"));
        for command in ["keyserver", "check"] {
            assert_contains(&setup.run(&[command, "keyserver.toml"]).failure(2), cause);
        }
    }
}

#[test]
fn a_leased_key_signs_until_its_site_is_removed_and_reaches_no_disk() {
    let (fleet, origin) = (Fleet::new(1, 0), Origin::saying("hello"));
    let setup = &fleet.setup;
    setup.write("bare.toml", "[keyserver]\nplatform = 'sim'");
    let ours = fleet.run("state", "keyserver bare.toml --print-policy").success();
    setup.write("policy.toml", fleet.policy(setup, 0) + &ours);
    let _provisioner = fleet.provisioner(0);
    let (address, token) = (fleet.replica(0), fleet.token());
    let table = format!("platform = 'sim'\nprovisioners = '{address}'\njoin_token = '{token}'");
    let keyserver = Keyserver::with_table(setup, &table);
    fleet.admit("alice", "a.test");
    let traces = traces_of(&fleet.write_site("alice", "a.test", &origin, "1", ""), KeyType::P256);
    fleet.push("alice").success();

    let socket = Address::new(&setup.state().join("keyserver.sock"));
    let mut caller = Client::connect(&socket, fixtures::PATIENCE).unwrap();
    let listed = eventually("the lease", || caller.call(&List).ok()?.pop());
    assert_eq!(listed.leased_for.as_deref(), Some("a.test"));
    assert_eq!(sign(&mut caller, &listed.stub, None), Ok(()));
    let input = Input::Message(b"anything".to_vec().into());
    let anything = Sign { key: listed.stub.id(), scheme: 0x0403, input, pass: None };
    assert_eq!(refusal(caller.call(&anything)), Err(Refusal::Purpose));
    setup.write("a.stub", listed.stub.to_pem());
    for words in ["allow a.stub --for any", "csr a.stub --domain a.test", "delete a.stub"] {
        assert_contains(&keyserver.key(words).failure(1), "the key is leased");
    }
    let is_clean = |place: Haystack| !traces.iter().any(|trace| place.holds(trace));
    assert!(is_clean(Haystack::files(files_under(&setup.state()))));
    if fixtures::root("read a member's memory") && !keyserver.stderr().contains("memfd_secret") {
        let member = keyserver.member("keyserver");
        eventually("no key", || is_clean(Haystack::memory_of(member)).then_some(()));
    }

    fleet.run("alice", "site remove a.test").success();
    assert_eq!(sign(&mut caller, &listed.stub, None), Err(Refusal::UnknownKey));
}
