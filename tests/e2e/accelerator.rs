//! Keys that sign on a PKCS#11 device, which is SoftHSM in the driver's process.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::thread;

use fixtures::{Ca, KeyType, Leaf, PATIENCE, SoftHsm, eventually};
use protocol::keys::{Client, Input, Sign, Stub};
use rustix::process::Signal;
use rustls::SignatureScheme::{self, ECDSA_NISTP256_SHA256, RSA_PSS_SHA256};
use rustls::crypto::aws_lc_rs::default_provider;
use secret::KeyKind;

use crate::harness::{Keyserver, Relay, Setup, assert_contains, noise, run};

/// A token with an identity, in the folder `hsm`.
struct Card {
    setup: Setup,
    identity: String,
}

const LOGIN: [&str; 4] = ["--module", SoftHsm::MODULE, "--pin-file", "pin"];

impl Card {
    fn new() -> Option<Self> {
        let setup = Setup::new();
        let hsm = SoftHsm::new(&setup.path("hsm"))?;
        let setup = setup.env("SOFTHSM2_CONF", hsm.config.display());
        setup.write("pin", format!("{}\r\n", SoftHsm::PIN));
        Some(Self { identity: identity(&setup), setup })
    }

    /// `lines` are more of `[keyserver.accelerator]`.
    fn keyserver(&self, module: &str, lines: &str) -> Keyserver {
        Keyserver::with_table(&self.setup, &table(module, lines))
    }

    fn import(&self, kind: KeyType, flags: &[&str]) -> (Stub, Leaf) {
        let leaf = Ca::generate().issue(&["a.test"], kind);
        self.setup.write("key.pem", &leaf.key_pem);
        (self.import_file("key.pem", flags), leaf)
    }

    fn import_file(&self, file: &str, flags: &[&str]) -> Stub {
        let words = format!("import {file} --for any {}", flags.join(" "));
        Stub::parse(Keyserver::key_in(&self.setup, &words).success().as_bytes()).unwrap()
    }

    fn pin(&self, kind: KeyType) -> (Stub, Leaf) {
        self.import(kind, &["--device", &self.identity])
    }
}

fn table(module: &str, lines: &str) -> String {
    format!("[keyserver.accelerator]\nmodule = '{module}'\npin_file = 'pin'\n{lines}")
}

fn identity(setup: &Setup) -> String {
    setup.run(&[&["accelerator", "identity"][..], &LOGIN].concat()).success().trim().into()
}

/// Returns the signature, once it has been verified.
fn try_sign(key: &Stub, scheme: SignatureScheme) -> Result<Vec<u8>, String> {
    let message = noise(100);
    let input = Input::Message(message.clone().into());
    let call = Sign { key: key.id(), scheme: scheme.into(), input, pass: None };
    let signed = Client::connect(&key.address, PATIENCE).and_then(|mut it| it.call(&call));
    let signature = signed.map_err(|error| error.to_string())?.into_vec();
    let header = match KeyKind::of(&key.public_key).unwrap() {
        KeyKind::P256 => 26,
        KeyKind::P384 => 23,
        _ => 24,
    };
    let known = default_provider().signature_verification_algorithms.mapping;
    let mut ways = known.iter().find(|(known, _)| *known == scheme).unwrap().1.iter();
    let public = &key.public_key[header..];
    assert!(ways.any(|it| it.verify_signature(public, &message, &signature).is_ok()), "{scheme:?}");
    Ok(signature)
}

/// Tries again only if the device took too long, as it may on a busy machine.
fn sign(key: &Stub, scheme: SignatureScheme) -> Vec<u8> {
    eventually("a signature", || match try_sign(key, scheme) {
        Err(cause)
            if ["no reply", "not connected", "keeping up"].iter().any(|it| cause.contains(it)) =>
        {
            None
        }
        signed => Some(signed.unwrap()),
    })
}

#[test]
fn a_capture_of_the_link_to_the_device_holds_its_signatures_and_no_part_of_a_key() {
    let Some(card) = Card::new() else { return };
    assert_eq!(identity(&card.setup), card.identity);
    let keyserver = card.keyserver(SoftHsm::MODULE, "");
    let keys = [KeyType::Rsa2048, KeyType::P256, KeyType::P384].map(|kind| card.pin(kind));
    sign(&keys[1].0, ECDSA_NISTP256_SHA256);

    // A driver behind the relay is next in the queue when the keyserver loses its own.
    let (relay, (near, far)) = (Relay::default(), UnixStream::pair().unwrap());
    relay.join(UnixStream::connect(card.setup.path("state/accelerator.sock")).unwrap(), near);
    let mut driver = card.setup.command(&[&["internal", "accelerator"][..], &LOGIN].concat());
    let mut driver = driver.stdin(OwnedFd::from(far)).stdout(Stdio::null()).spawn().unwrap();
    let own = keyserver.member("accelerator");
    own.signal(Signal::KILL);
    eventually("the driver to end", || (!own.is_running()).then_some(()));

    let holds = |needle: &[u8]| memchr::memmem::find(&relay.seen(), needle).is_some();
    for (stub, leaf) in &keys {
        for &scheme in KeyKind::of(&stub.public_key).unwrap().schemes() {
            // An ECDSA signature is encoded anew, and keeps the last bytes of its second half.
            assert!(holds(sign(stub, scheme).last_chunk::<16>().unwrap()), "{scheme:?}");
        }
        assert!(!leaf.key.secret_der().windows(16).any(holds));
    }
    drop(keyserver);
    driver.wait().unwrap();
}

#[test]
fn a_substituted_token_is_refused_and_the_pinned_one_gets_its_keys_again() {
    let (Some(card), Some(other)) = (Card::new(), Card::new()) else { return };
    let keyserver = card.keyserver(SoftHsm::MODULE, "");
    let [(used, _), (unused, _)] = [(); 2].map(|()| card.pin(KeyType::P256));
    sign(&used, ECDSA_NISTP256_SHA256);
    let config = |card: &Card| fs::read(card.setup.path("hsm/softhsm2.conf")).unwrap();
    let plug_in = |config: &[u8]| {
        card.setup.write("hsm/softhsm2.conf", config);
        let driver = keyserver.member("accelerator");
        driver.signal(Signal::KILL);
        eventually("the driver to end", || (!driver.is_running()).then_some(()));
    };
    let own = config(&card);

    plug_in(&config(&other));
    let words = format!("is {}, but the key is pinned to {}", other.identity, card.identity);
    for key in [&used, &unused] {
        eventually("the refusal", || {
            try_sign(key, ECDSA_NISTP256_SHA256).unwrap_err().contains(&words).then_some(())
        });
    }
    plug_in(&own);
    for key in [&used, &unused] {
        sign(key, ECDSA_NISTP256_SHA256);
    }
    // The driver goes with the keyserver's member, and another finds the new one.
    let member = keyserver.member("keyserver");
    member.signal(Signal::KILL);
    eventually("the member to end", || (!member.is_running()).then_some(()));
    eventually("a signature", || try_sign(&used, ECDSA_NISTP256_SHA256).ok());
}

#[test]
fn keys_in_any_encoding_take_turns_in_a_device_that_holds_only_one() {
    let (Some(card), Some(_)) = (Card::new(), fixtures::tool("openssl")) else { return };
    let _keyserver = card.keyserver(SoftHsm::MODULE, "token = 'card'\nkeys = 1\nsessions = 4");
    let kinds = [(KeyType::Rsa2048, RSA_PSS_SHA256), (KeyType::P256, ECDSA_NISTP256_SHA256)];
    let keys = kinds.map(|(kind, scheme)| {
        card.setup.write("new.pem", Ca::generate().issue(&["a.test"], kind).key_pem);
        let convert = ["pkey", "-traditional", "-in", "new.pem", "-out", "old.pem"];
        run(card.setup.program("openssl").args(convert)).success();
        (card.import_file("old.pem", &["--device", &card.identity]), scheme)
    });
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| keys.iter().cycle().take(8).for_each(|it| drop(sign(&it.0, it.1))));
        }
    });
}

#[test]
fn a_slow_device_works_on_many_signatures_at_once_holds_up_no_other_key_and_may_be_reset() {
    let Some(mut card) = Card::new() else { return };
    let (folder, module) = (card.setup.path("device"), card.setup.path("device/module.so"));
    card.setup.write("device/module.c", include_str!("harness/device.c"));
    let build = ["-shared", "-fPIC", "-o", "device/module.so", "device/module.c", "-ldl"];
    run(card.setup.program("cc").args(build)).success();
    let private = card.setup.write("state/private", "").path("state/private");
    card.setup = (card.setup.env("DEVICE", folder.display()))
        .env("MODULE", SoftHsm::MODULE)
        .env("PRY", private.display());
    let keyserver = card.keyserver(module.to_str().unwrap(), "");
    let (slow, local) = (card.pin(KeyType::P256).0, card.import(KeyType::P256, &[]).0);

    card.setup.write("device/stall", "");
    thread::scope(|scope| {
        let waiting: Vec<_> =
            (0..16).map(|_| scope.spawn(|| sign(&slow, ECDSA_NISTP256_SHA256))).collect();
        eventually("16 signatures in the device", || {
            let names = fs::read_dir(&folder).unwrap().map(|it| it.unwrap().file_name());
            let inside = names.filter(|name| name.to_string_lossy().starts_with("session-"));
            (inside.count() >= 16).then_some(())
        });
        try_sign(&local, ECDSA_NISTP256_SHA256).unwrap();
        assert!(!waiting.iter().any(|it| it.is_finished()));
        fs::remove_file(folder.join("stall")).unwrap();
    });

    let before = keyserver.member("accelerator");
    card.setup.write("device/reset", "");
    sign(&slow, ECDSA_NISTP256_SHA256);
    eventually("the driver to be replaced", || (!before.is_running()).then_some(()));
    assert!(private.exists());
    if !keyserver.stderr().contains("Landlock is not available") {
        assert!(!folder.join("pried").exists());
    }
}

#[test]
fn a_device_that_cannot_be_used_is_named_and_a_wrong_pin_is_tried_only_once() {
    let Some(card) = Card::new() else { return };
    let refusal = |module, lines, code| {
        card.setup.write("keyserver.toml", table(module, lines));
        card.setup.run(&["keyserver", "keyserver.toml", "--state=state"]).failure(code)
    };
    assert_contains(&refusal("missing.so", "", 1), "cannot load the module");
    assert_contains(&refusal(SoftHsm::MODULE, "token = 'x'", 1), "the module has \"card\"");
    assert_contains(&refusal(SoftHsm::MODULE, "sesions = 1", 2), "did you mean `sessions`?");

    let keyserver = card.keyserver(SoftHsm::MODULE, "");
    let generate =
        ["key", "generate", "--type=ed25519", "--state=state", "--device", &card.identity];
    assert_contains(&card.setup.run(&generate).failure(1), "only RSA, P-256 and P-384");
    card.setup.write("pin", "0000");
    keyserver.member("accelerator").signal(Signal::KILL);
    eventually("it to give up", || {
        keyserver.stderr().contains("could lock the token").then_some(())
    });
    assert_eq!(keyserver.stderr().matches("refuses the login").count(), 1);
}
