//! Let's Encrypt's test CA, which really validates, and a DNS server for it to ask.
//!
//! The CA must know the edge's ports before either starts. So each one has a loopback address of
//! its own, on which every port is fixed.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};

use fixtures::{Ca, KeyType, Leaf, eventually, tool};
use serde_json::{Value, json};

use super::{Client, Http, Message, Origin, Phoenix, Request, Setup, Wire};

pub struct Pebble {
    pub setup: Setup,
    /// On loopback, every name resolves to it.
    pub ip: Ipv4Addr,
    /// Vouches for the CA's own server, as `acme-ca.pem`.
    pub server_ca: Ca,
    children: Vec<Child>,
}

pub(super) const EDGE_HTTPS: u16 = 24443;
pub(super) const EDGE_HTTP: u16 = 24080;
const ACME: u16 = 24000;
const MANAGEMENT: u16 = 24001;
const DNS: u16 = 24053;
const DNS_MANAGEMENT: u16 = 24055;

impl Pebble {
    /// With a DNS server that takes TXT records by [`Self::webhook`].
    pub fn start() -> Option<Self> {
        Self::start_with(json!({}))
    }

    /// `settings` go into Pebble's config.
    pub fn start_with(settings: Value) -> Option<Self> {
        let ip = own_loopback();
        Self::start_at(ip, ip, settings)
    }

    /// It listens on `ip`, and every name resolves to `edge`.
    pub fn start_at(ip: Ipv4Addr, edge: Ipv4Addr, settings: Value) -> Option<Self> {
        let (mut pebble, mut dns) = (Self::new(ip), tool("pebble-challtestsrv")?);
        // It would start these on every interface.
        dns.args(["-http01=", "-https01=", "-tlsalpn01=", "-doh=", "-defaultIPv6="]);
        dns.arg(format!("-defaultIPv4={edge}"));
        dns.arg(format!("-dnsserver={}", pebble.at(DNS)));
        dns.arg(format!("-management={}", pebble.at(DNS_MANAGEMENT)));
        pebble.spawn("dns", dns, &[DNS, DNS_MANAGEMENT]);
        pebble.with_ca(settings)
    }

    /// With Knot serving the zone `a.test`, which the TSIG key `update` may change.
    pub fn start_with_knot(key: &str) -> Option<Self> {
        let (mut pebble, mut knot) = (Self::new(own_loopback()), tool("knotd")?);
        let (ip, folder) = (pebble.ip, pebble.setup.path("knot"));
        let zone = format!("@ 60 SOA ns me 1 60 60 600 1\n@ 60 NS ns\nns 60 A {ip}\n");
        let folder = folder.display();
        let config = format!(
            "server:\n  listen: {ip}@{DNS}\n  rundir: {folder}\ndatabase:\n  storage: {folder}\n\
             key:\n  - id: update\n    algorithm: hmac-sha512\n    secret: {key}\n\
             acl:\n  - id: update\n    key: update\n    action: update\n\
             zone:\n  - domain: a.test\n    storage: {folder}\n    acl: update\n"
        );
        pebble.setup.write("knot/a.test.zone", zone).write("knot/knot.conf", config);
        knot.arg("-c").arg(pebble.setup.path("knot/knot.conf"));
        pebble.spawn("dns", knot, &[DNS]);
        pebble.with_ca(json!({}))
    }

    fn new(ip: Ipv4Addr) -> Self {
        let setup = Setup::new().edge(&format!("http = '{ip}:{EDGE_HTTP}'"));
        Self { setup, ip, server_ca: Ca::generate(), children: Vec::new() }
    }

    fn with_ca(mut self, mut settings: Value) -> Option<Self> {
        let mut pebble = tool("pebble")?;
        self.setup.write("acme-ca.pem", self.server_ca.pem());
        self.setup.write_leaf("pebble", &self.server_leaf());
        let own = json!({
            "listenAddress": self.at(ACME), "managementListenAddress": self.at(MANAGEMENT),
            "certificate": self.setup.path("pebble.crt"), "privateKey": self.setup.path("pebble.key"),
            "httpPort": EDGE_HTTP, "tlsPort": EDGE_HTTPS,
            "keyAlgorithm": "ecdsa", "caaIdentities": ["ca.test"],
        });
        settings.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
        self.setup.write("pebble.json", json!({ "pebble": settings }).to_string());
        pebble.arg("-strict").arg("-config").arg(self.setup.path("pebble.json"));
        pebble.arg(format!("-dnsserver={}", self.at(DNS))).env_clear();
        // Nothing by chance: no pauses, no refused nonces, and every name validated every time.
        pebble.env("PEBBLE_VA_NOSLEEP", "1");
        pebble.env("PEBBLE_WFE_NONCEREJECT", "0").env("PEBBLE_AUTHZREUSE", "0");
        self.spawn("pebble", pebble, &[ACME, MANAGEMENT]);
        Some(self)
    }

    fn spawn(&mut self, name: &str, mut command: Command, ports: &[u16]) {
        let log = File::create(self.setup.path(&format!("{name}.log"))).unwrap();
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        self.children.push(command.spawn().unwrap());
        for &port in ports {
            eventually(name, || TcpStream::connect(self.at(port)).ok());
        }
    }

    fn at(&self, port: u16) -> SocketAddr {
        (self.ip, port).into()
    }

    /// A certificate for this address, from [`Self::server_ca`].
    pub fn server_leaf(&self) -> Leaf {
        self.server_ca.issue(&[&self.ip.to_string()], KeyType::P256)
    }

    pub fn dns_address(&self) -> SocketAddr {
        self.at(DNS)
    }

    pub fn edge_http(&self) -> SocketAddr {
        self.at(EDGE_HTTP)
    }

    /// The `acme` table of a site. More of its keys can be appended.
    pub fn table(&self) -> String {
        format!("[site.acme]\ndirectory = 'https://{}/dir'\nca = 'acme-ca.pem'\n", self.at(ACME))
    }

    /// `phoenix up`, where the CA will look for it.
    pub fn up(&self, sites: &str) -> Phoenix {
        let listen = self.at(EDGE_HTTPS);
        let arguments = ["phoenix.toml", "--listen", &listen.to_string()];
        let mut phoenix = self.setup.write_config(sites).up_with(&arguments);
        phoenix.address = listen;
        phoenix
    }

    /// A visitor of `domain` who trusts only what this CA issues.
    pub fn visitor(&self, domain: &str) -> Client {
        Client::new(self.at(EDGE_HTTPS), domain).trusting(&self.root())
    }

    pub fn root(&self) -> String {
        self.manage(Request::get("/roots/0")).ok()
    }

    pub fn manage(&self, request: Request) -> Message {
        let client = Client::new(self.at(MANAGEMENT), &self.ip.to_string());
        let request = request.header("user-agent", "test");
        client.trusting(&self.server_ca.pem()).connect(Http::H1).send(request)
    }

    /// Writes TXT records to the DNS server, for an owner whose `webhook` is its `/dns`.
    pub fn webhook(&self) -> Origin {
        let address = self.at(DNS_MANAGEMENT);
        let webhook = Origin::options().address(&format!("{}:0", self.ip)).tls(&self.server_leaf());
        webhook.start(move |exchange| {
            let record: Value = serde_json::from_slice(&exchange.request.body).unwrap();
            let adds = exchange.request.target() == "/dns/present";
            let path = if adds { "set-txt" } else { "clear-txt" };
            let body = json!({ "host": record["fqdn"], "value": record["value"] }).to_string();
            let head =
                format!("POST /{path} HTTP/1.1\r\nHost: dns\r\nContent-Length: {}", body.len());
            Wire::connect(address).send(format!("{head}\r\n\r\n{body}")).response().ok();
            exchange.reply(200, &[], "");
        })
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.setup.path("pebble.log")).unwrap_or_default()
    }

    /// How many certificates it has issued.
    pub fn issued(&self) -> usize {
        self.states().len()
    }

    /// `Valid` or `Revoked`, for each certificate in the order of issue.
    pub fn states(&self) -> Vec<String> {
        let state = |rest: &str| {
            let path = format!("/cert-status-by-serial/{}", rest.split(' ').next().unwrap());
            let reply: Value =
                serde_json::from_str(&self.manage(Request::get(&path)).ok()).unwrap();
            reply["Status"].as_str().unwrap().to_owned()
        };
        self.log().split("Issued certificate serial ").skip(1).map(state).collect()
    }

    /// The CA goes away for good.
    pub fn stop_ca(&mut self) {
        self.children.pop().into_iter().for_each(end);
    }
}

/// An address that no other test has, so that fixed ports on it are free.
pub(super) fn own_loopback() -> Ipv4Addr {
    let [a, b, c] = secret::random();
    Ipv4Addr::new(127, 1 + a % 254, b, 1 + c % 254)
}

fn end(mut child: Child) {
    let _ = child.kill();
    let _ = child.wait();
}

impl Drop for Pebble {
    fn drop(&mut self) {
        self.children.drain(..).for_each(end);
        if std::thread::panicking() {
            let dns = fs::read_to_string(self.setup.path("dns.log")).unwrap_or_default();
            eprintln!("-- pebble\n{}-- its DNS server\n{dns}", self.log());
        }
    }
}
