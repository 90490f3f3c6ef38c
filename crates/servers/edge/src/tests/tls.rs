use std::io;
use std::sync::Arc;

use fixtures::KeyType;
use parking_lot::Mutex;
use rustls::client::{
    ClientSessionStore, Resumption, Tls12ClientSessionValue, Tls13ClientSessionValue,
};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::ServerName;
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, HandshakeKind, NamedGroup, SupportedProtocolVersion};
use secret::{Certificate, KeyKind};

use super::{CA, Client, LEASE, Rig};

fn config(
    version: &'static SupportedProtocolVersion,
    change: impl FnOnce(&mut CryptoProvider),
) -> ClientConfig {
    let mut provider = aws_lc_rs::default_provider();
    change(&mut provider);
    let builder = ClientConfig::builder_with_provider(provider.into());
    builder
        .with_protocol_versions(&[version])
        .unwrap()
        .with_root_certificates(CA.roots())
        .with_no_client_auth()
}

fn visit(rig: &Rig, name: &str, config: &Arc<ClientConfig>) -> io::Result<Client> {
    let mut client = Client::connect(rig.address, name, config.clone())?;
    assert_eq!(client.get("/bytes/1").status, 200);
    Ok(client)
}

fn leaf(client: &Client) -> Certificate {
    Certificate::from_der(&client.session().peer_certificates().unwrap()[0]).unwrap()
}

#[test]
fn every_kind_of_key_signs_for_both_versions() {
    let rig = Rig::start();
    for key in [KeyType::P256, KeyType::P384, KeyType::Ed25519, KeyType::Rsa2048] {
        rig.publish_with("a", &["a.test"], &[key], |_| {});
        for version in [&TLS12, &TLS13] {
            visit(&rig, "a.test", &config(version, |_| {}).into()).unwrap();
        }
    }
    assert_eq!(rig.keyserver.signatures(), 8);
}

#[test]
fn the_key_exchange_is_post_quantum_when_the_client_can() {
    let group = Rig::start().connect("a.test").session().negotiated_key_exchange_group();
    assert_eq!(group.unwrap().name(), NamedGroup::X25519MLKEM768);
}

#[test]
fn a_client_without_post_quantum_groups_gets_its_first_choice_with_no_retry() {
    use aws_lc_rs::kx_group::{SECP256R1, SECP384R1, X25519};
    let rig = Rig::start();
    for groups in [[X25519, SECP384R1], [SECP256R1, SECP384R1], [SECP384R1, X25519]] {
        let config = config(&TLS13, |provider| provider.kx_groups = groups.to_vec());
        let client = visit(&rig, "a.test", &config.into()).unwrap();
        assert_eq!(
            client.session().negotiated_key_exchange_group().unwrap().name(),
            groups[0].name()
        );
        assert_eq!(client.session().handshake_kind(), Some(HandshakeKind::Full));
    }
}

#[test]
fn a_handshake_is_signed_after_a_hello_retry() {
    let groups = vec![aws_lc_rs::kx_group::SECP256R1MLKEM768, aws_lc_rs::kx_group::X25519MLKEM768];
    let client = visit(
        &Rig::start(),
        "a.test",
        &config(&TLS13, |provider| provider.kx_groups = groups).into(),
    );
    assert_eq!(
        client.unwrap().session().handshake_kind(),
        Some(HandshakeKind::FullWithHelloRetryRequest)
    );
}

#[test]
fn rsa_is_only_for_a_client_that_cannot_take_ecdsa() {
    let rig = Rig::start();
    rig.publish_with("a", &["a.test"], &[KeyType::Rsa2048, KeyType::P256], |_| {});
    let only_rsa = vec![aws_lc_rs::cipher_suite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256];
    for (config, kind) in [
        (config(&TLS13, |_| {}), KeyKind::P256),
        (config(&TLS12, |_| {}), KeyKind::P256),
        (config(&TLS12, |provider| provider.cipher_suites = only_rsa), KeyKind::Rsa),
    ] {
        assert_eq!(leaf(&visit(&rig, "a.test", &config.into()).unwrap()).key_kind(), Some(kind));
    }
}

#[test]
fn an_exact_name_comes_before_a_wildcard_and_an_unknown_one_gets_an_alert() {
    let rig = Rig::start();
    rig.publish("exact", &["www.b.test"], |_| {});
    rig.publish("wild", &["*.b.test"], |_| {});
    let served_for = |name| leaf(&rig.connect(name)).names()[0].to_string();
    assert_eq!(["WWW.b.test", "cdn.b.test"].map(served_for), ["www.b.test", "*.b.test"]);
    for name in ["b.test", "x.cdn.b.test", "127.0.0.1"] {
        let error = visit(&rig, name, &CA.client_config().into()).err().unwrap();
        assert!(error.to_string().contains("UnrecognisedName"), "{name}: {error}");
    }
}

#[test]
fn a_client_that_names_no_server_gets_the_only_site_or_the_one_with_the_address() {
    let rig = Rig::start();
    let mut unnamed = CA.client_config();
    unnamed.enable_sni = false;
    let mut client = Client::connect(rig.address, "a.test", unnamed.into()).unwrap();
    let reply = client.send("GET / HTTP/1.1\r\nHost: 127.0.0.1:8443\r\n\r\n").reply();
    assert!(reply.text().contains("\nhost: a.test:8443\n"), "{}", reply.text());

    rig.publish("by address", &["127.0.0.1"], |_| {});
    assert!(rig.connect("127.0.0.1").get("/").text().contains("\nhost: 127.0.0.1\n"));
}

#[test]
fn a_session_resumes_on_any_worker_and_after_a_change_with_no_signature() {
    for version in [&TLS12, &TLS13] {
        let rig = Rig::with("workers = 2");
        let config = config(version, |_| {}).into();
        let _keeps_the_first_worker_busy = visit(&rig, "a.test", &config).unwrap();
        rig.publish("a", &["a.test", "new.test"], |_| {});
        let second = visit(&rig, "a.test", &config).unwrap();
        assert_eq!(second.session().handshake_kind(), Some(HandshakeKind::Resumed));
        assert_eq!(rig.keyserver.signatures(), 1);
    }
}

#[test]
fn a_domain_that_moves_to_another_site_inherits_neither_tickets_nor_cache() {
    for version in [&TLS12, &TLS13] {
        let rig = Rig::start();
        let config = config(version, |_| {}).into();
        visit(&rig, "a.test", &config).unwrap();
        rig.publish("heir", &["a.test"], |_| {});
        let client = visit(&rig, "a.test", &config).unwrap();
        assert_eq!(client.session().handshake_kind(), Some(HandshakeKind::Full));
        assert_eq!(rig.origin.requests(), 2);
    }
}

/// Offers its latest ticket to any server.
#[derive(Debug, Default)]
struct Indiscreet(Mutex<Option<Tls13ClientSessionValue>>);

impl ClientSessionStore for Indiscreet {
    fn set_kx_hint(&self, _: ServerName<'static>, _: NamedGroup) {}
    fn kx_hint(&self, _: &ServerName<'_>) -> Option<NamedGroup> {
        None
    }
    fn set_tls12_session(&self, _: ServerName<'static>, _: Tls12ClientSessionValue) {}
    fn tls12_session(&self, _: &ServerName<'_>) -> Option<Tls12ClientSessionValue> {
        None
    }
    fn remove_tls12_session(&self, _: &ServerName<'static>) {}
    fn insert_tls13_ticket(&self, _: ServerName<'static>, ticket: Tls13ClientSessionValue) {
        *self.0.lock() = Some(ticket);
    }
    fn take_tls13_ticket(&self, _: &ServerName<'static>) -> Option<Tls13ClientSessionValue> {
        self.0.lock().take()
    }
}

#[test]
fn one_sites_ticket_gives_a_full_handshake_at_another() {
    let rig = Rig::start();
    rig.publish("b", &["b.test"], |_| {});
    let mut config = CA.client_config();
    config.resumption = Resumption::store(Arc::new(Indiscreet::default()));
    let config = config.into();
    let kind = |name| visit(&rig, name, &config).unwrap().session().handshake_kind().unwrap();
    let kinds = ["a.test", "a.test", "b.test"].map(kind);
    assert_eq!(kinds, [HandshakeKind::Full, HandshakeKind::Resumed, HandshakeKind::Full]);
}

#[test]
fn a_ticket_is_no_way_around_the_end_of_a_lease() {
    let rig = Rig::start();
    (rig.advance)(LEASE - std::time::Duration::from_secs(1));
    let config = CA.client_config().into();
    visit(&rig, "a.test", &config).unwrap();
    (rig.advance)(std::time::Duration::from_secs(1));
    assert!(Client::connect(rig.address, "a.test", config).is_err());
}
