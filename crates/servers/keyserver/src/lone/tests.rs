//! Calls through a [`Connection`], by socket and ring, and the store on a real disk.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use aws_lc_rs::signature;
use clock::{Clock, Time};
use protocol::keys::owner::{Sealing, Standing, Unlock, Wrapped};
use protocol::keys::session::{Close, Derive, Finished, Open, Seal, SessionId, Side, Start};
use protocol::keys::*;
use secret::{Key, Signer};
use serde_bytes::ByteBuf;

use super::key_pair::KeyPair;
use super::keys::Held;
use super::*;
use crate::handshake::tests::{certificate_verify, client_certificate_verify, key_exchange};

const ADMIN: u32 = 1;
const USER: u32 = 2;
const STRANGER: u32 = 3;

struct Asker(Client, #[allow(dead_code, reason = "it is there to be dropped second")] Answering);

/// Waits for the keyserver's end of a connection to close.
struct Answering(Option<thread::JoinHandle<()>>);

impl Drop for Answering {
    fn drop(&mut self) {
        self.0.take().map(thread::JoinHandle::join);
    }
}

impl Asker {
    /// Each user is in the group of its own number plus 100.
    fn new(keys: &Arc<Keys>, user: u32) -> Self {
        let mut connection =
            Connection::new(keys.clone(), Caller { user, groups: vec![user + 100] });
        let (near, far) = UnixStream::pair().unwrap();
        let mut line = channel::Line::new(far, MESSAGE_LIMIT).unwrap();
        let answering = thread::spawn(move || {
            while let Ok(call) = line.receive(None) {
                let mut reply = Vec::new();
                connection.answer(&call, &mut reply);
                line.reply(&reply).unwrap();
            }
        });
        let client = Client::over(near, Duration::from_secs(60)).unwrap();
        Self(client.with_routing(channel::Routing::Ring), Answering(Some(answering)))
    }

    fn ask<C: channel::Call>(&mut self, call: C) -> Result<C::Reply, Refusal> {
        self.0.call(&call).map_err(|error| match error {
            ClientError::Refused(refusal) => refusal,
            other => panic!("{other}"),
        })
    }

    fn sign(&mut self, key: KeyId, message: &[u8], pass: Option<Pass>) -> Result<ByteBuf, Refusal> {
        self.ask(Sign { key, scheme: 0x0403, input: Input::Message(message.to_vec().into()), pass })
    }

    /// A client's and a server's session that have agreed with each other.
    fn sessions(&mut self, key: KeyId) -> [SessionId; 2] {
        let [client, server] = [Side::Client, Side::Server]
            .map(|side| self.ask(Start { key, side, group: 29, pass: None }).unwrap());
        self.ask(derive(client.session, &server.share)).unwrap();
        self.ask(derive(server.session, &client.share)).unwrap();
        [client.session, server.session]
    }

    fn seal(&mut self, session: SessionId, text: &[u8]) -> Result<ByteBuf, Refusal> {
        self.ask(Seal { session, content_type: 23, plaintext: text.to_vec().into() })
    }

    fn open(&mut self, session: SessionId, fragment: &[u8]) -> Result<ByteBuf, Refusal> {
        self.ask(Open { session, content_type: 23, fragment: fragment.to_vec().into() })
    }
}

fn derive(session: SessionId, peer: &[u8]) -> Derive {
    let (client_random, server_random, peer_share) = ([1; 32], [2; 32], peer.to_vec().into());
    Derive { session, suite: 0xc02b, peer_share, client_random, server_random, session_hash: None }
}

fn keys(clock: Clock, store: Option<Store>) -> Arc<Keys> {
    let keys = Keys::new(Address::new(Path::new("/socket")), clock, store);
    keys.set_admins(vec![Principal::User(ADMIN)]);
    keys
}

fn rules(purpose: Purpose) -> Rules {
    Rules { callers: vec![Principal::User(USER)], purposes: vec![purpose], ..Rules::default() }
}

fn holding(rules: Rules) -> (Arc<Keys>, KeyId) {
    let keys = keys(Clock::host(), None);
    let id = keys.hold(&KeyPair::generate(KeyType::P256).unwrap(), rules).unwrap().id();
    (keys, id)
}

fn change_rules(keys: &Keys, id: KeyId, rules: Rules) {
    keys.hold(&keys.find(id).unwrap().key.der, rules).unwrap();
}

#[test]
fn a_caller_that_no_rule_names_gets_nothing_and_cannot_tell_which_keys_exist() {
    let (keys, key) = holding(rules(Purpose::Any));
    let mut stranger = Asker::new(&keys, STRANGER);
    for key in [key, KeyId::of(b"none")] {
        assert_eq!(stranger.sign(key, &certificate_verify(), None), Err(Refusal::Denied));
        assert_eq!(stranger.ask(Claim(key)).err(), Some(Refusal::Denied));
        let start = Start { key, side: Side::Server, group: 29, pass: None };
        assert_eq!(stranger.ask(start).err(), Some(Refusal::Denied));
        assert_eq!(stranger.ask(Delete(key)), Err(Refusal::Denied));
    }
    assert_eq!(stranger.ask(List), Ok(Vec::new()));
    let generate = || Generate { kind: KeyType::P256, rules: Rules::default() };
    assert_eq!(stranger.ask(generate()), Err(Refusal::Denied));

    let (mut user, mut admin) = (Asker::new(&keys, USER), Asker::new(&keys, ADMIN));
    assert!(user.sign(key, b"anything", None).is_ok());
    assert_eq!(user.ask(Delete(key)), Err(Refusal::Denied));
    assert_eq!(user.ask(List), admin.ask(List));
    assert_eq!(admin.sign(key, b"anything", None), Err(Refusal::Denied));
    assert_eq!(admin.sign(KeyId::of(b"none"), b"", None), Err(Refusal::UnknownKey));

    let callers = vec![Principal::Group(STRANGER + 100)];
    change_rules(&keys, key, Rules { callers, ..rules(Purpose::Any) });
    assert!(stranger.sign(key, b"anything", None).is_ok());
    assert_eq!(user.sign(key, b"anything", None), Err(Refusal::Denied));
}

#[test]
fn a_pass_works_only_for_its_key_and_while_its_claimer_is_named() {
    let (keys, key) = holding(rules(Purpose::Any));
    let other = keys.hold(&KeyPair::generate(KeyType::P256).unwrap(), rules(Purpose::Any));
    let pass = Asker::new(&keys, USER).ask(Claim(key)).unwrap().unwrap();
    let mut worker = Asker::new(&keys, STRANGER);
    let mut works = |key, pass| worker.sign(key, b"", Some(pass)).is_ok();
    assert!(works(key, pass));
    assert!(!works(other.unwrap().id(), pass));
    assert!(!works(key, Pass { tag: pass.tag.map(|byte| !byte), ..pass }));
    change_rules(&keys, key, Rules { heirs: false, ..rules(Purpose::Any) });
    assert!(!works(key, pass) && Asker::new(&keys, USER).ask(Claim(key)).unwrap().is_none());
    change_rules(&keys, key, Rules { callers: vec![Principal::User(9)], ..rules(Purpose::Any) });
    assert!(!works(key, pass) && !works(key, Pass { of: Principal::User(9), ..pass }));
    change_rules(&keys, key, rules(Purpose::Any));
    assert!(works(key, pass));
}

#[test]
fn a_key_signs_only_what_its_purposes_cover() {
    let exchange = |parameters: &[u8], point| [&[9; 64], parameters, &vec![9; point]].concat();
    let dhe = [&[1, 0][..], &[9; 256], &[0, 1, 2, 1, 0]].concat();
    let messages = [
        certificate_verify(),
        exchange(&[3, 0, 30, 56], 56),
        key_exchange(25, &aws_lc_rs::agreement::ECDH_P521),
        client_certificate_verify(),
        exchange(&[3, 0, 30, 56], 57),
        exchange(&dhe, 256),
    ];
    for (purpose, signed) in [
        (Purpose::TlsServer, 0..3),
        (Purpose::TlsClient, 3..4),
        (Purpose::Sessions, 0..0),
        (Purpose::Any, 0..7),
    ] {
        let (keys, key) = holding(rules(purpose));
        let whole = messages.iter().map(|it| Input::Message(it.clone().into()));
        for (index, input) in whole.chain([Input::Digest(vec![9; 32].into())]).enumerate() {
            let refusal =
                Asker::new(&keys, USER).ask(Sign { key, scheme: 0x0403, input, pass: None });
            let expected = Some(Refusal::Purpose).filter(|_| !signed.contains(&index));
            assert_eq!(refusal.err(), expected, "{purpose} {index}");
        }
    }
    assert_eq!(Rules::default().purposes, [Purpose::TlsServer]);
}

#[test]
fn every_scheme_verifies_and_no_other_is_signed_with() {
    use signature::*;
    type Schemes<'a> = &'a [(u16, &'static dyn VerificationAlgorithm)];
    let p256: Schemes = &[
        (0x0403, &ECDSA_P256_SHA256_ASN1),
        (0x0503, &ECDSA_P256_SHA384_ASN1),
        (0x0603, &ECDSA_P256_SHA512_ASN1),
    ];
    let p384: Schemes = &[
        (0x0403, &ECDSA_P384_SHA256_ASN1),
        (0x0503, &ECDSA_P384_SHA384_ASN1),
        (0x0603, &ECDSA_P384_SHA512_ASN1),
    ];
    let rsa: Schemes = &[
        (0x0401, &RSA_PKCS1_2048_8192_SHA256),
        (0x0501, &RSA_PKCS1_2048_8192_SHA384),
        (0x0601, &RSA_PKCS1_2048_8192_SHA512),
        (0x0804, &RSA_PSS_2048_8192_SHA256),
        (0x0805, &RSA_PSS_2048_8192_SHA384),
        (0x0806, &RSA_PSS_2048_8192_SHA512),
    ];
    let ed25519: Schemes = &[(0x0807, &ED25519)];
    let kinds = [KeyType::P256, KeyType::P384, KeyType::Rsa2048, KeyType::Ed25519];
    for (kind, schemes) in kinds.into_iter().zip([p256, p384, rsa, ed25519]) {
        let key = super::key_pair::KeyPair::generate(kind).unwrap();
        let key = super::key_pair::KeyPair::load(&key).unwrap();
        for scheme in 0x0200..0x0810 {
            let signed = key.sign(scheme, &Input::Message(b"text".to_vec().into()));
            match schemes.iter().find(|(known, _)| *known == scheme) {
                Some(&(_, algorithm)) => UnparsedPublicKey::new(algorithm, key.bare_public_key())
                    .verify(b"text", &signed.unwrap())
                    .unwrap(),
                None => assert_eq!(signed, Err(Refusal::Scheme)),
            }
        }
    }
}

#[test]
fn a_leased_key_and_its_sessions_stop_at_the_end_of_the_lease() {
    let (clock, advance) = Clock::manual(Time::from_secs(100));
    let keys = keys(clock, None);
    let pair = Arc::new(KeyPair::load(&KeyPair::generate(KeyType::P256).unwrap()).unwrap());
    let (key, lease) = (KeyId::of(&pair.public_key), ("a.test".into(), Time::from_secs(101)));
    keys.leased.write().insert(key, Arc::new(Held::new(pair, rules(Purpose::Any), Some(lease))));
    let mut user = Asker::new(&keys, USER);
    let [session, _] = user.sessions(key);
    assert!(user.sign(key, b"", None).is_ok() && user.seal(session, b"").is_ok());
    advance(Duration::from_secs(1));
    let ended = Err(Refusal::Unavailable("the key's lease has ended".into()));
    assert_eq!((user.sign(key, b"", None), user.seal(session, b"")), (ended.clone(), ended));
}

#[test]
fn a_key_for_sessions_vouches_only_for_a_share_that_the_keyserver_holds() {
    let (keys, key) = holding(rules(Purpose::Sessions));
    let mut user = Asker::new(&keys, USER);
    let started = user.ask(Start { key, side: Side::Server, group: 29, pass: None }).unwrap();
    let exchange = |share: &[u8]| [&[7; 64][..], &[3, 0, 29, 32], share].concat();
    assert!(user.sign(key, &exchange(&started.share), None).is_ok());
    assert_eq!(user.sign(key, &exchange(&[9; 32]), None), Err(Refusal::Purpose));
}

#[test]
fn keys_are_derived_once_and_no_nonce_repeats() {
    let (keys, key) = holding(rules(Purpose::TlsServer));
    let mut user = Asker::new(&keys, USER);
    let [client, server] = user.sessions(key);
    let mut nonces = std::collections::HashSet::new();
    for _ in 0..3 {
        let fragment = user.seal(client, b"same").unwrap();
        assert!(nonces.insert(fragment[..8].to_vec()));
        assert_eq!(user.open(server, &fragment).unwrap(), b"same"[..]);
    }
    let finished =
        |session| Finished { session, side: Side::Client, transcript_hash: vec![5; 32].into() };
    assert_eq!(user.ask(finished(client)).unwrap(), user.ask(finished(server)).unwrap());
    assert!(user.seal(client, &[0; 16384]).is_ok() && user.seal(client, &[0; 16385]).is_err());
    assert!(matches!(user.ask(derive(client, &[9; 32])), Err(Refusal::Invalid(_))));
    assert_eq!(user.seal(client, b"same"), Err(Refusal::UnknownSession));

    assert_eq!(Asker::new(&keys, USER).seal(server, b""), Err(Refusal::UnknownSession));
    change_rules(&keys, key, Rules::default());
    assert_eq!(user.seal(server, b""), Err(Refusal::Denied));
    user.ask(Close(server)).unwrap();
    assert_eq!(user.seal(server, b""), Err(Refusal::UnknownSession));
}

#[test]
fn two_sessions_that_take_the_same_side_toward_each_other_share_no_nonce() {
    let (keys, key) = holding(rules(Purpose::TlsServer));
    let mut user = Asker::new(&keys, USER);
    let [one, other] =
        [Side::Server; 2].map(|side| user.ask(Start { key, side, group: 29, pass: None }).unwrap());
    let [first, second] = [(&one, &other), (&other, &one)].map(|(own, peer)| {
        user.ask(derive(own.session, &peer.share)).unwrap();
        user.seal(own.session, b"text").unwrap()
    });
    assert_ne!(first[..8], second[..8]);
}

#[test]
fn a_changed_cut_replayed_or_reflected_record_ends_the_session() {
    let (keys, key) = holding(rules(Purpose::TlsServer));
    let mut user = Asker::new(&keys, USER);
    let length = 4 + protocol::keys::session::RECORD_OVERHEAD;
    for case in 0..2 * length + 2 {
        let [client, server] = user.sessions(key);
        let (mut fragment, mut reader) = (user.seal(client, b"text").unwrap(), server);
        match case {
            _ if case < length => fragment[case] ^= 1,
            _ if case < 2 * length => fragment.truncate(case - length),
            _ if case == 2 * length => drop(user.open(server, &fragment).unwrap()),
            _ => reader = client,
        }
        assert_eq!(user.open(reader, &fragment), Err(Refusal::BadRecord), "{case}");
        assert_eq!(user.seal(reader, b""), Err(Refusal::UnknownSession));
    }
}

#[test]
fn a_share_off_the_curve_or_of_low_order_gives_no_keys() {
    let (keys, key) = holding(rules(Purpose::TlsServer));
    let mut user = Asker::new(&keys, USER);
    for (group, share) in
        [(29, &[0; 32][..]), (23, &[4; 65]), (24, &[4; 97]), (23, &[0]), (29, &[])]
    {
        let started = user.ask(Start { key, side: Side::Server, group, pass: None }).unwrap();
        assert!(matches!(user.ask(derive(started.session, share)), Err(Refusal::Invalid(_))));
        assert_eq!(user.seal(started.session, b""), Err(Refusal::UnknownSession));
    }
}

/// A store's folder, its owner, and the platform's keys.
struct Disk {
    folder: tempfile::TempDir,
    owner: secret::PublicKey,
    key: Key,
    seals: Seals,
}

impl Disk {
    /// With two keys.
    fn new(sealing: Sealing) -> Self {
        let seals =
            Seals { by_measurement: Some(Key::generate()), by_signer: Some(Key::generate()) };
        let (folder, owner) = (tempfile::tempdir().unwrap(), Signer::generate().public_key());
        let disk = Self { folder, owner, key: Key::generate(), seals };
        let keys = disk.start();
        disk.unlock(&keys, &disk.key, sealing).unwrap();
        (0..2).for_each(|_| drop(keys.generate(KeyType::P256, rules(Purpose::Any)).unwrap()));
        disk
    }

    fn start(&self) -> Arc<Keys> {
        keys(Clock::host(), Some(Store::open(self.folder.path(), self.seals.clone()).unwrap()))
    }

    fn unlock(&self, keys: &Keys, key: &Key, sealing: Sealing) -> Result<(), Refusal> {
        let call = Unlock { key: key.clone(), wrapped: Wrapped(vec![7; 60].into()), sealing };
        keys.store()?.unlock(self.owner, call).map(|open| keys.load_from(&open))
    }

    /// How many keys a start has, if need be with the owner's help, and whether it was needed.
    fn recovered(&self) -> (usize, bool) {
        let keys = self.start();
        let standing = keys.store().unwrap().standing(self.owner).unwrap();
        if let Standing::Locked(wrapped) = &standing {
            assert_eq!(wrapped.0, [7; 60][..]);
            assert!(self.unlock(&keys, &Key::generate(), Sealing::Measurement).is_err());
            self.unlock(&keys, &self.key, Sealing::Measurement).unwrap();
        }
        (keys.list(|_| true).len(), matches!(standing, Standing::Locked(_)))
    }

    fn files(&self) -> Vec<std::path::PathBuf> {
        let entries = fs::read_dir(self.folder.path()).unwrap();
        let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        paths
    }
}

#[test]
fn a_new_build_needs_the_owner_unless_the_seal_is_by_signer() {
    for (sealing, needs_owner) in [(Sealing::Measurement, true), (Sealing::Signer, false)] {
        let mut disk = Disk::new(sealing);
        assert_eq!(disk.recovered(), (2, false));
        disk.seals.by_measurement = Some(Key::generate());
        assert_eq!([disk.recovered(), disk.recovered()], [(2, needs_owner), (2, false)]);
        disk.seals = Seals::default();
        assert_eq!([disk.recovered(), disk.recovered()], [(2, true); 2]);
        let refusal = disk.unlock(&disk.start(), &disk.key, Sealing::Signer).unwrap_err();
        assert_eq!(refusal.to_string(), "this platform cannot seal by signer");
    }
}

#[test]
fn damage_to_the_header_costs_no_key_and_damage_to_a_key_costs_no_other() {
    let disk = Disk::new(Sealing::Measurement);
    let [first, second, header] = disk.files().try_into().unwrap();
    let whole = fs::read(&header).unwrap();
    for at in (1..whole.len()).step_by(23) {
        let mut changed = whole.clone();
        changed[at] ^= 1;
        for bytes in [&changed, &whole[..at]] {
            fs::write(&header, bytes).unwrap();
            assert_eq!(disk.recovered().0, 2, "{at}");
        }
    }
    fs::remove_file(&header).unwrap();
    assert_eq!(disk.recovered(), (2, true));
    fs::copy(&second, &first).unwrap();
    let keys = disk.start();
    let [listed] = keys.list(|_| true).try_into().unwrap();
    keys.delete(listed.stub.id()).unwrap();
    assert_eq!((disk.recovered(), disk.files()), ((0, false), vec![first, header]));
}

#[test]
fn a_file_of_a_newer_format_is_never_replaced() {
    let disk = Disk::new(Sealing::Measurement);
    let (keys, files) = (disk.start(), disk.files());
    files.iter().for_each(|path| fs::write(path, [2]).unwrap());
    let refusal = keys.allow(keys.list(|_| true)[0].stub.id(), Rules::default()).unwrap_err();
    assert!(refusal.to_string().contains("format version 2"), "{refusal}");
    assert!(Store::open(disk.folder.path(), disk.seals.clone()).is_err());
    assert!(files.iter().all(|path| fs::read(path).unwrap() == [2]));
}

#[test]
fn a_change_that_the_disk_refuses_is_not_served() {
    let disk = Disk::new(Sealing::Measurement);
    let keys = disk.start();
    fs::remove_dir_all(disk.folder.path()).unwrap();
    assert!(matches!(keys.generate(KeyType::P256, Rules::default()), Err(Refusal::Unavailable(_))));
    assert_eq!(keys.list(|_| true).len(), 2);
}
