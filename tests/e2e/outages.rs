//! A whole fleet on hosts of its own, whose parts are killed, cut off and destroyed in turn.

use std::thread;
use std::time::{Duration, SystemTime};

use fixtures::{KeyType, Leaf, eventually};
use serde_json::json;

use crate::harness::{
    Client, Fleet, Haystack, Http, Load, Network, Origin, Pebble, Phoenix, Request, admin, canary,
    files_under, site,
};

/// Ann's site has a managed certificate, and Bob uploads his.
struct World {
    etcd: Vec<Phoenix>,
    replicas: Vec<Phoenix>,
    edges: Vec<Phoenix>,
    token: String,
    /// In every page and every site, and to be found nowhere else.
    secret: String,
    origin: Origin,
    pebble: Pebble,
    /// Of the certificates that it issues.
    root: String,
    /// The last, so that the network outlasts all that runs on it.
    fleet: Fleet,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    Partition,
}

/// The curve's name and the tag after it, as in a P-256 private key and in no certificate.
const PRIVATE_KEY: &[u8] = b"\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07\x04";

#[test]
fn no_acknowledged_change_and_no_request_is_lost_while_each_part_is_killed_and_cut_off_in_turn() {
    let Some(mut world) = World::new() else { return };
    let network = world.fleet.network.as_ref().unwrap();
    let Some(capture) = network.capture(&world.fleet.setup) else { return };
    let (bob, upload) = world.start_serving();
    let certificate = world.anns_visitor(&world.edges[0]).new_certificate(None);
    let account = world.fleet.run("ann", "site caa a.test").success();

    let mut added = Vec::new();
    for fault in [Fault::Kill, Fault::Partition] {
        added.extend((0..3).map(|n| world.survive(fault, n)));
    }
    for n in 0..3 {
        world.fleet.await_open(n, 2 + added.len());
    }
    added.iter().for_each(|domain| world.fleet.await_mark(&world.edges, domain, &world.secret));
    assert_eq!(world.pebble.issued(), 1);

    world.outlive_the_provisioners();
    let stored = world.fleet.etcdctl(&["get", "--prefix", "phoenix/"]);
    let disks = ["etcd0", "provisioner0", "edge0"].map(|it| world.fleet.setup.path(it));
    world.fleet.setup.write("etcd-contents", stored);
    let stored = Haystack::files([world.fleet.setup.path("etcd-contents")]);
    let disks = Haystack::files(disks.iter().flat_map(|folder| files_under(folder)));
    for (place, seen) in [("etcd", stored), ("a disk", disks), ("a link", capture.finish())] {
        assert!(seen.holds(&bob), "the search finds what {place} does hold");
        let (key, origin) = (upload.key.secret_der(), world.origin.url());
        assert!(key.windows(PRIVATE_KEY.len()).any(|bytes| bytes == PRIVATE_KEY));
        for secret in [world.secret.as_bytes(), origin.as_bytes(), &key[36..68], PRIVATE_KEY] {
            assert!(!seen.holds(secret), "{place} holds {}", secret.escape_ascii());
        }
    }

    world.etcd.drain(..).chain(world.edges.drain(..)).for_each(Phoenix::kill);
    for n in 0..3 {
        world.fleet.destroy(&format!("etcd{n}"));
        world.fleet.destroy(&format!("provisioner{n}/provisioner"));
    }
    world.etcd = (0..3).map(|n| world.fleet.etcd_node(n)).collect();
    world.start_serving();
    world.anns_visitor(&world.edges[0]).new_certificate(Some(&certificate));
    assert_eq!(world.fleet.run("ann", "site caa a.test").success(), account);
}

impl World {
    fn new() -> Option<Self> {
        let (mut fleet, secret) = (Fleet::apart(3)?, canary());
        let first_edge = fleet.network.as_ref()?.outside("edge0");
        let pebble = Pebble::start_at(Network::OUTSIDE, first_edge, json!({}))?;
        fleet.setup.write("acme-ca.pem", pebble.server_ca.pem()).write("ca.pem", fleet.ca.pem());
        let (ip, page) = (Network::OUTSIDE.to_string(), secret.clone());
        let origin = Origin::options().address(&format!("{ip}:0"));
        let origin = origin.tls(&fleet.ca.issue(&[&ip], KeyType::P256));
        let origin = origin.start(move |x| x.reply(200, &[], &page));
        let (etcd, (replicas, edges, token)) = (fleet.start_etcd(3)?, Default::default());
        let root = pebble.root();
        Some(Self { etcd, replicas, edges, token, secret, origin, pebble, root, fleet })
    }

    /// From an empty etcd to both sites on every edge. Returns Bob's id and key.
    fn start_serving(&mut self) -> (String, Leaf) {
        let fleet = &self.fleet;
        self.replicas = (0..3).map(|n| fleet.provisioner(n)).collect();
        self.replicas.iter().for_each(|replica| fleet.await_healthy(replica));
        self.token = eventually("a token", || {
            let made = fleet.run("operator", "fleet token");
            (made.code == Some(0)).then(|| made.stdout.trim().to_owned())
        });
        self.edges = (0..3).map(|n| self.edge(n)).collect();
        let [_, bob] = [("ann", "a.test"), ("bob", "b.test")].map(|(who, domain)| {
            let id = fleet.init(who);
            fleet.insist("operator", &format!("fleet admit {id} --domain {domain}"));
            id
        });
        let upload = self.push_bobs("b.test");
        self.push_anns("start", "");
        self.await_anns(&self.edges, "start");
        fleet.await_mark(&self.edges, "b.test", &self.secret);
        for n in 0..3 {
            fleet.await_open(n, 2);
        }
        (bob, upload)
    }

    /// Takes out etcd node, provisioner and edge `n` together, in the middle of one push and before
    /// another. Returns the site that the second adds.
    fn survive(&mut self, fault: Fault, n: u16) -> String {
        let (at, mark) = (usize::from(n), format!("{fault:?}-{n}").to_lowercase());
        let hosts = ["etcd", "provisioner", "edge"].map(|role| format!("{role}{n}"));
        let parts = [&mut self.etcd, &mut self.replicas, &mut self.edges].map(|it| it.remove(at));
        let (network, added) = (self.fleet.network.as_ref().unwrap(), format!("{mark}.b.test"));
        let cut_off = matches!(fault, Fault::Partition).then_some(&parts[2]);
        let load = self.edges.iter().chain(cut_off).fold(Load::gentle(), |load, edge| {
            let load = load.on_new_connections(&self.anns_visitor(edge));
            load.on_open_connections(&self.fleet.visitor(edge, "b.test"))
        });

        let survivors = thread::scope(|scope| {
            scope.spawn(|| self.push_anns(&mark, ""));
            let survivors = match fault {
                Fault::Kill => {
                    parts.into_iter().for_each(Phoenix::kill);
                    None
                }
                Fault::Partition => {
                    hosts.iter().for_each(|host| network.cut_off(host));
                    Some(parts)
                }
            };
            self.push_bobs(&added);
            survivors
        });
        self.fleet.await_mark(&self.edges, &added, &self.secret);
        self.await_anns(&self.edges, &mark);

        let [etcd, replica, edge] = match survivors {
            None => [self.fleet.etcd_node(n), self.fleet.provisioner(n), self.edge(n)],
            Some(parts) => {
                assert_eq!(self.fleet.mark(&parts[2], &added), None, "the edge was cut off");
                hosts.iter().for_each(|host| network.rejoin(host));
                parts
            }
        };
        self.fleet.await_healthy(&replica);
        self.fleet.await_mark([&edge], &added, &self.secret);
        self.await_anns([&edge], &mark);
        self.fleet.await_mark([&edge], "b.test", &self.secret);
        assert_eq!(load.finish(), [""; 0], "{mark}");
        self.etcd.insert(at, etcd);
        self.replicas.insert(at, replica);
        self.edges.insert(at, edge);
        added
    }

    /// Ann's lease is short, and Bob's a day.
    fn outlive_the_provisioners(&mut self) {
        self.push_anns("short", "lease = '6s'");
        self.await_anns(&self.edges, "short");
        let load = self.edges.iter().fold(Load::gentle(), |load, edge| {
            load.on_new_connections(&self.fleet.visitor(edge, "b.test"))
        });
        let visitor = self.anns_visitor(&self.edges[0]);
        let mut open = eventually("a connection", || visitor.try_connect(Http::H2).ok());
        self.replicas.drain(..).for_each(Phoenix::kill);

        let ends: Vec<_> = self.edges.iter().map(first_lease_end).collect();
        let mut serving: Vec<_> = self.edges.iter().zip(ends).collect();
        eventually("the leases to end", || {
            serving.retain(|(edge, end)| {
                let served = self.anns_mark(edge).is_some();
                assert!(served || SystemTime::now() + Duration::from_secs(1) > *end, "too early");
                served
            });
            serving.is_empty().then_some(())
        });
        assert!(!open.try_send(Request::get("/")).is_ok_and(|reply| reply.status() == 200));
        assert_eq!(load.finish(), [""; 0]);
    }

    fn edge(&self, n: u16) -> Phoenix {
        self.fleet.edge_of(&self.fleet.setup, n, &self.token, "")
    }

    fn push_anns(&self, mark: &str, lines: &str) {
        let (site, acme) = (site("a.test", &self.origin), self.pebble.table());
        let rule = format!("[[site.rule]]\nresponse_headers.set.x-mark = '{mark}'");
        self.fleet
            .setup
            .write("ann.toml", format!("{site}origin_ca = 'ca.pem'\n{lines}\n{acme}{rule}"));
        self.fleet.insist("ann", "site push ann.toml --json");
    }

    fn push_bobs(&self, domain: &str) -> Leaf {
        let (fleet, lines) = (&self.fleet, "origin_ca = 'ca.pem'");
        let leaf = fleet.write_site("bob", domain, &self.origin, &self.secret, lines);
        fleet.insist("bob", "site push bob.toml --json");
        leaf
    }

    fn anns_visitor(&self, edge: &Phoenix) -> Client {
        Client::new(edge.address, "a.test").trusting(&self.root)
    }

    fn anns_mark(&self, edge: &Phoenix) -> Option<String> {
        Some(self.anns_visitor(edge).try_get("/").ok()?.header("x-mark")?.to_owned())
    }

    fn await_anns<'a>(&self, edges: impl IntoIterator<Item = &'a Phoenix>, mark: &str) {
        for edge in edges {
            eventually(mark, || self.anns_mark(edge).filter(|served| served == mark));
        }
    }
}

fn first_lease_end(edge: &Phoenix) -> SystemTime {
    let metrics = admin(edge, "/metrics");
    let ends = metrics.lines().filter(|line| line.starts_with("phoenix_site_lease_end_seconds"));
    let first = ends.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).min();
    SystemTime::UNIX_EPOCH + Duration::from_secs(first.unwrap())
}
