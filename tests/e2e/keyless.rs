//! Sites whose keys stay in a keyserver on the owner's premises.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use fixtures::{Ca, KeyType, PATIENCE, SoftHsm, eventually};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ClientConnection, HandshakeKind, StreamOwned};
use serde_json::Value;

use crate::harness::{
    Client, Fleet, Keyserver, Origin, Phoenix, Relay, Setup, admin, assert_contains, closed_port,
    site,
};

/// A keyserver, which edges reach through a relay.
struct Premises {
    keyserver: Keyserver,
    relay: Relay,
    address: SocketAddr,
    identity: String,
}

impl Premises {
    /// `ip` is the relay's, and `lines` are more of `[keyserver]`.
    fn new(setup: &Setup, ip: &str, lines: &str) -> Self {
        let relay = Relay::default();
        let keyserver = Self::start(setup, &relay, lines);
        let (address, identity) = (relay.listen(ip), keyserver.line_after("phoenix: identity "));
        Self { keyserver, relay, address, identity }
    }

    fn start(setup: &Setup, relay: &Relay, lines: &str) -> Keyserver {
        let keyserver = Keyserver::with_table(setup, &format!("listen = '127.0.0.1:0'\n{lines}"));
        relay.point_at(Some(keyserver.line_after("phoenix: edges on ").parse().unwrap()));
        keyserver
    }

    /// The line of a site that names it.
    fn line(&self, timeout: &str) -> String {
        let Self { address, identity, .. } = self;
        format!(
            "keyserver = {{ address = '{address}', identity = '{identity}', timeout = '{timeout}' }}\n"
        )
    }
}

/// What `site ARGUMENTS` prints about `up`.
fn report(setup: &Setup, arguments: &[&str]) -> Value {
    let command = [&["site"], arguments, &["--json", "--state=state"]].concat();
    serde_json::from_str(&setup.run(&command).success()).unwrap()
}

fn policy(setup: &Setup) -> String {
    std::fs::read_to_string(setup.state().join("policy.toml")).unwrap()
}

/// The flags that let `up` use a key, once `edges.toml` has its [`policy`].
fn for_up(setup: &Setup) -> String {
    let owner = report(setup, &["list"])["sites"][0]["owner"].as_str().unwrap().to_owned();
    format!("--owner {owner} --edges edges.toml")
}

fn await_problem(words: &str, status: impl Fn() -> Value) {
    eventually(words, || status()["problems"].to_string().contains(words).then_some(()));
}

fn await_page(visitor: &Client) {
    assert_eq!(eventually("the page", || visitor.try_get("/").ok()).ok(), "page");
}

#[test]
fn a_key_on_the_owners_premises_signs_only_for_their_site_on_the_edges_that_they_accept() {
    let (setup, ca, origin) =
        (Setup::new().edge("admin = '127.0.0.1:0'"), Ca::generate(), Origin::saying("page"));
    let far = Setup::new();
    let mut premises = Premises::new(&far, "127.0.0.1", "");
    let leaf = ca.issue(&["a.test", "b.test"], KeyType::Rsa2048);
    premises.keyserver.import("a", &leaf, "");
    setup.write("a.crt", &leaf.cert_pem);
    let stranger = secret::Signer::generate().public_key().to_string();
    let lines = format!("cert = 'a.crt'\n{}", premises.line("1s"));
    let elsewhere = lines.replace(&premises.identity, &stranger);
    let up = setup.up(&(site("a.test", &origin) + &lines + &site("b.test", &origin) + &elsewhere));
    assert_contains(
        &setup.run(&["check", "phoenix.toml"]).success(),
        &format!("keyserver    {}", premises.address),
    );
    let (status, mut visitor) =
        (|| report(&setup, &["status", "a.test"]), up.visitor("a.test").trusting(&ca.pem()));
    assert_eq!(status()["keyserver"]["identity"][0], *premises.identity);
    await_problem("the key's rules name no edges", status);

    let accepted = for_up(&setup);
    far.write("edges.toml", policy(&setup));
    premises
        .keyserver
        .key(&format!("allow a.stub --owner {stranger} --edges edges.toml"))
        .success();
    await_problem("do not name the site's owner", status);
    assert!(visitor.try_get("/").is_err());

    premises.keyserver.key(&format!("allow a.stub {accepted} --for tls-client")).success();
    await_problem("the key is not for tls-server", status);

    premises.keyserver.key(&format!("allow a.stub {accepted}")).success();
    assert_contains(&premises.keyserver.key("list").success(), ", edges of ed25519:");
    for version in [&TLS12, &TLS13] {
        visitor.versions = vec![version];
        await_page(&visitor);
    }
    eventually("no problem", || status()["problems"].as_array()?.is_empty().then_some(()));
    await_problem("not the pinned one", || report(&setup, &["status", "b.test"]));
    assert!(up.visitor("b.test").trusting(&ca.pem()).try_get("/").is_err());

    premises.relay.point_at(None);
    premises.keyserver.stop();
    await_problem("an edge cannot use the keyserver at 127.0.0.1", status);
    assert!(visitor.try_get("/").is_err());
    assert_eq!(admin(&up, "/healthz"), "ok\n");
    premises.keyserver = Premises::start(&far, &premises.relay, "");
    await_page(&visitor);

    // A policy for another build binds the link that is open.
    let build = status()["edges"][0]["identity"].as_str().unwrap().to_owned();
    far.write("edges.toml", policy(&setup).replace(&build, &"9f".repeat(32)));
    premises.keyserver.key(&format!("allow a.stub {accepted}")).success();
    assert!(visitor.try_get("/").is_err());
    await_problem("the key's policy does not accept the edge", status);
    assert!(!up.stderr().contains(&premises.address.to_string()));
}

#[test]
fn a_fleets_edge_dials_only_where_its_operator_allows_and_gets_signatures_from_a_device() {
    let (fleet, origin) = (Fleet::new(1, 1), Origin::saying("page"));
    let Some(hsm) = SoftHsm::new(&fleet.setup.path("hsm")) else { return };
    let far = fleet.setup.clone().env("SOFTHSM2_CONF", hsm.config.display());
    far.write("pin", SoftHsm::PIN);
    let identify = ["accelerator", "identity", "--pin-file=pin", "--module", SoftHsm::MODULE];
    let device = far.run(&identify).success();
    let table =
        format!("[keyserver.accelerator]\nmodule = '{}'\npin_file = 'pin'", SoftHsm::MODULE);
    let (premises, _provisioner) = (Premises::new(&far, "127.0.0.2", &table), fleet.provisioner(0));
    let flags =
        format!("--owner {} --edges policy.toml --device {device}", fleet.admit("ann", "a.test"));
    premises.keyserver.import("a", &fleet.ca.issue(&["a.test"], KeyType::P256), &flags);
    let (dead, _kept) = closed_port();
    let address = format!("'{}'", premises.address);
    let line = premises.line("5s").replace(&address, &format!("['{dead}', {address}]"));
    far.write("ann.toml", site("a.test", &origin) + "cert = 'a.crt'\n" + &line);
    fleet.push("ann").success();

    let token = fleet.token();
    let mut edge = fleet.edge_of(&fleet.setup, 0, &token, "origin_networks = '127.0.0.1'");
    await_problem("outside the operator's", || fleet.json("ann", "site status a.test"));
    assert!(premises.relay.seen().is_empty());
    edge.stop();
    let edge = fleet.edge(0, &token, "");
    await_page(&fleet.visitor(&edge, "a.test"));
}

/// A connection whose ClientHello has been sent.
fn begin(
    up: &Phoenix,
    name: &'static str,
    config: &Arc<ClientConfig>,
) -> StreamOwned<ClientConnection, TcpStream> {
    let mut tls = ClientConnection::new(config.clone(), name.try_into().unwrap()).unwrap();
    let mut socket = TcpStream::connect(up.address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    tls.write_tls(&mut socket).unwrap();
    StreamOwned::new(tls, socket)
}

fn finish(mut stream: StreamOwned<ClientConnection, TcpStream>, name: &str) -> HandshakeKind {
    write!(stream, "GET / HTTP/1.1\r\nhost: {name}\r\n\r\n").unwrap();
    let mut start = [0; 12];
    stream.read_exact(&mut start).unwrap();
    assert_eq!(&start, b"HTTP/1.1 200");
    stream.conn.handshake_kind().unwrap()
}

#[test]
fn handshakes_that_wait_for_a_far_key_hold_up_nothing_else() {
    // More than a site, and together more than a worker, may have under way with keys that are near.
    const EACH: usize = 270;
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let (setup, ca, origin) = (Setup::new(), Ca::generate(), Origin::saying("page"));
    let [stalled, prompt] =
        [Setup::new(), Setup::new()].map(|it| Premises::new(&it, "127.0.0.1", ""));
    let leaf = ca.issue(&["a.test", "b.test", "c.test"], KeyType::P256);
    setup.write("a.crt", &leaf.cert_pem);
    let far = |name, at: &Premises| site(name, &origin) + "cert = 'a.crt'\n" + &at.line("2m");
    let sites = [far("a.test", &stalled), far("b.test", &stalled), far("c.test", &prompt)].concat();
    let edge = "[edge]\nlisten = '127.0.0.1:0'\nworkers = 1\ntimeouts.handshake = '5m'\n\
                limits = { client_handshakes = 10000, client_connections = 10000 }\n";
    setup.write("phoenix.toml", [edge, &sites, &site("localhost", &origin)].concat());
    let up = setup.up_with(&["phoenix.toml"]);
    for premises in [&stalled, &prompt] {
        premises.keyserver.setup.write("edges.toml", policy(&setup));
        premises.keyserver.import("a", &leaf, &for_up(&setup));
    }
    let (resuming, mut fresh) = (Arc::new(ca.client_config()), ca.client_config());
    fresh.resumption = rustls::client::Resumption::disabled();
    let fresh = Arc::new(fresh);
    assert_eq!(finish(begin(&up, "a.test", &resuming), "a.test"), HandshakeKind::Full);

    stalled.relay.stall(true);
    let names = ["a.test", "b.test"].into_iter().cycle().take(2 * EACH);
    let waiting: Vec<_> = names.map(|name| (begin(&up, name, &fresh), name)).collect();
    assert_eq!(up.get("/").ok(), "page");
    assert_eq!(finish(begin(&up, "c.test", &fresh), "c.test"), HandshakeKind::Full);
    assert_eq!(finish(begin(&up, "a.test", &resuming), "a.test"), HandshakeKind::Resumed);
    for (stream, _) in &waiting {
        stream.sock.set_nonblocking(true).unwrap();
        assert_eq!(stream.sock.peek(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        stream.sock.set_nonblocking(false).unwrap();
    }
    stalled.relay.stall(false);
    for (stream, name) in waiting {
        assert_eq!(finish(stream, name), HandshakeKind::Full);
    }
}
