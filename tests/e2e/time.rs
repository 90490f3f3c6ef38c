//! Signed time, against a host whose clock lies.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::process::Child;
use std::time::{Duration, SystemTime};

use fixtures::{Ca, KeyType, Leaf, eventually};
use rustix::process::Signal;

use crate::harness::{
    Http, LyingHost, Origin, Phoenix, Process, Setup, assert_contains, run, site,
};

const DAY: Duration = Duration::from_secs(24 * 3600);

/// `phoenix timeserver`, with a key of its own.
pub(crate) struct Timeserver {
    setup: Setup,
    child: Child,
    address: SocketAddr,
    key: String,
    base64: String,
}

impl Timeserver {
    pub(crate) fn start(setup: &Setup) -> Self {
        Self::at(setup, "127.0.0.1:0")
    }

    fn at(setup: &Setup, listen: &str) -> Self {
        let mut command = setup.command(&["timeserver", "--state", "state", "--listen", listen]);
        let child = command.stdout(File::create(setup.path("said")).unwrap()).spawn().unwrap();
        let (address, key, base64) = (([127, 0, 0, 1], 0).into(), String::new(), String::new());
        let mut server = Self { setup: setup.clone(), child, address, key, base64 };
        let said = eventually("the time server", || {
            fs::read_to_string(setup.path("said")).ok().filter(|said| said.ends_with('\n'))
        });
        let words: Vec<&str> = said.split_whitespace().collect();
        assert_eq!(words[..3], ["phoenix:", "ready", "on"]);
        server.address = words[3].parse().unwrap();
        server.key = words[6].trim_matches('"').into();
        server.base64 = words[words.len() - 1].into();
        server
    }

    fn entry(&self) -> String {
        format!("{{ address = '{}', key = '{}' }}", self.address, self.key)
    }

    fn stop(&mut self) {
        Process::of(&self.child).signal(Signal::TERM);
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Timeserver {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub(crate) fn table(servers: &[&Timeserver]) -> String {
    let entries: Vec<String> = servers.iter().map(|server| server.entry()).collect();
    format!("[time]\nservers = [{}]\n", entries.join(", "))
}

fn valid_until(ca: &Ca, name: &str, end: SystemTime) -> Leaf {
    ca.issue_with(&[name], KeyType::P256, |params| params.not_after = end.into())
}

#[test]
fn roughenoughs_client_accepts_our_answers_and_only_under_our_key() {
    let Some(client) = fixtures::tool("roughenough_client") else { return };
    let [server, other] = [(); 2].map(|()| Timeserver::start(&Setup::new()));
    let ask = |key: &str, version: &str| {
        let (mut client, port) =
            (server.setup.program(client.get_program()), server.address.port());
        client.args(["127.0.0.1", &port.to_string(), "--epoch", "-k", key, "-P", version]);
        run(&mut client)
    };
    for version in ["1", "19", "both"] {
        let said = ask(&server.base64, version).success();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        assert!((now - 60..=now).any(|second| said.contains(&second.to_string())), "{said}");
    }
    assert_ne!(ask(&other.base64, "1").code, Some(0));
}

#[test]
fn with_the_hosts_clock_a_year_back_an_expired_certificate_is_still_refused() {
    let (setup, ca, now) = (Setup::new(), Ca::generate(), SystemTime::now());
    let host = LyingHost::new(&setup);
    host.set_clock_back(365 * DAY.as_secs());
    let [expired, valid] = [now - 30 * DAY, now + 30 * DAY].map(|end| {
        Origin::options().tls(&valid_until(&ca, "127.0.0.1", end)).start(|x| x.reply(200, &[], ""))
    });
    // The sites' own certificates hold at both times, so that the visitor can get in either way.
    let own = setup.write_leaf("site", &ca.issue(&["expired.test", "valid.test"], KeyType::P256));
    let sites = [("expired.test", &expired), ("valid.test", &valid)]
        .map(|(domain, origin)| site(domain, origin) + &own + "origin_ca = 'ca.pem'\n")
        .concat();
    let lying = host.under(setup.write("ca.pem", ca.pem()));
    let statuses = |phoenix: &Phoenix| {
        let status = |domain| phoenix.visitor(domain).trusting(&ca.pem()).get("/").status();
        ["expired.test", "valid.test"].map(status)
    };

    // A time server on the same host repeats its lie. This shows that the lie reaches the edge.
    assert_eq!(statuses(&lying.up(&sites)), [200, 200]);

    let liar = Timeserver::start(&host.under(&Setup::new()));
    let honest = [(); 2].map(|()| Timeserver::start(&Setup::new()));
    let time = table(&[&liar, &honest[0], &honest[1]]);
    let mut phoenix = lying.up(&format!("{time}{sites}"));
    assert_eq!(statuses(&phoenix), [502, 200]);
    assert!(host.has_lied_about_time());
    for role in ["provisioner", "keyserver", "edge"] {
        assert_contains(&phoenix.stderr(), &format!("{role}: the host's clock says"));
    }
    phoenix.stop();

    let own = setup.write_leaf("old", &valid_until(&ca, "old.test", now - 30 * DAY));
    lying.write_config(&format!("{time}{}{own}", site("old.test", &valid)));
    assert_contains(&lying.run(&["up", "--state", "state", "phoenix.toml"]).failure(2), "expired");
}

#[test]
fn a_frozen_clock_with_no_time_server_serves_a_bounded_number_of_requests() {
    let (setup, mut server) = (Setup::new(), Timeserver::start(&Setup::new()));
    let host = LyingHost::new(&setup);
    let origin = Origin::start(|x| x.reply(200, &["cache-control: max-age=3600"], "hello"));
    let sites = format!("{}requests = 1000\n{}", table(&[&server]), site("localhost", &origin));
    let phoenix = host.under(&setup).up(&sites);
    let mut visitor = phoenix.client().connect(Http::H2);
    server.stop();
    host.freeze_clocks();
    let served = (0..2000).take_while(|_| visitor.get("/").status() == 200).count();
    assert!((990..=1000).contains(&served), "{served}");
    assert_eq!(visitor.get("/").status(), 503);
    assert_contains(&phoenix.stderr(), "edge: no signed time");

    let _server = Timeserver::at(&server.setup, &server.address.to_string());
    eventually("service to go on", || (visitor.get("/").status() == 200).then_some(()));
}

#[test]
fn an_edge_that_reaches_its_time_server_is_never_held_up_even_after_a_reload() {
    let server = Timeserver::start(&Setup::new());
    let origin = Origin::start(|x| x.reply(200, &["cache-control: max-age=3600"], "hello"));
    let sites = format!("{}requests = 2000\n{}", table(&[&server]), site("localhost", &origin));
    let phoenix = Setup::new().up(&sites);
    assert!(phoenix.reload(&sites));
    let mut visitor = phoenix.client().connect(Http::H1);
    (0..4500).for_each(|_| assert_eq!(visitor.get("/").status(), 200));
}

#[test]
fn the_time_servers_keys_are_measured_and_their_addresses_are_not() {
    let (setup, home) = (Setup::new(), Setup::new());
    let policy = |server: &Timeserver| {
        setup.up(&table(&[server])).stop();
        fs::read_to_string(setup.state().join("policy.toml")).unwrap()
    };
    let first = Timeserver::start(&home);
    assert_eq!(policy(&first), policy(&Timeserver::start(&home)));
    assert_ne!(policy(&first), policy(&Timeserver::start(&Setup::new())));
}

#[test]
fn up_does_not_start_without_a_quorum_and_says_who_did_not_answer() {
    let [alive, mut dead] = [(); 2].map(|()| Timeserver::start(&Setup::new()));
    dead.stop();
    let setup = Setup::new();
    let said = setup.write_config(&table(&[&alive, &dead])).run(&["up", "phoenix.toml"]).failure(1);
    assert_contains(&said, "2 of 2 time servers must agree");
    assert_contains(&said, &format!("{}: ", dead.address));
}
