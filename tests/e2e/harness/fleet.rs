//! A fleet, on loopback or on a [`Network`]: each provisioner, edge, owner and etcd node has its own
//! state folder.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};

use fixtures::{Ca, KeyType, Leaf, eventually};
use serde_json::Value;

use super::pebble::{EDGE_HTTP, EDGE_HTTPS, own_loopback};
use super::{Client, Finished, Network, Origin, Phoenix, Setup, run};

pub struct Fleet {
    pub setup: Setup,
    /// Issues the sites' and etcd's certificates.
    pub ca: Ca,
    /// This fleet's own loopback address, so that its fixed ports are free.
    ip: Ipv4Addr,
    pub network: Option<Network>,
    replicas: u16,
    pub(super) etcd_nodes: u16,
    /// More lines of `[provisioner]`.
    pub store: String,
    operator: String,
}

impl Fleet {
    /// Makes the operator, and `policy.toml` for this many provisioners and edges.
    pub fn new(replicas: u16, edges: u16) -> Self {
        Self::on_network(None, replicas, edges)
    }

    /// This many etcd nodes, provisioners and edges, each on a host named like its state folder.
    pub fn apart(count: u16) -> Option<Self> {
        let named = |role| (0..count).map(move |n| format!("{role}{n}"));
        let hosts: Vec<_> = ["etcd", "provisioner", "edge"].into_iter().flat_map(named).collect();
        Some(Self::on_network(Some(Network::new(&hosts)?), count, count))
    }

    fn on_network(network: Option<Network>, replicas: u16, edges: u16) -> Self {
        let (setup, ca, ip) = (Setup::new(), Ca::generate(), own_loopback());
        let (etcd_nodes, store, operator) = Default::default();
        let mut fleet = Self { setup, ca, ip, network, replicas, etcd_nodes, store, operator };
        fleet.setup.write("policy.toml", fleet.policy(&fleet.setup, edges));
        fleet.operator = fleet.init("operator");
        fleet
    }

    /// The entries that accept `build` on each host. No server may be running.
    pub fn policy(&self, build: &Setup, edges: u16) -> String {
        build.write("bare.toml", "[edge]\nplatform = 'sim'\n[provisioner]\nplatform = 'sim'");
        let hosts =
            (0..self.replicas).map(|n| ("provisioner", n)).chain((0..edges).map(|n| ("edge", n)));
        let entry = |(role, n)| {
            build
                .run(&[role, "bare.toml", "--print-policy", "--state", &format!("{role}{n}")])
                .success()
        };
        hosts.map(entry).collect()
    }

    /// Runs `owner init`, and returns the id.
    pub fn init(&self, who: &str) -> String {
        let addresses: Vec<String> =
            (0..self.replicas).map(|n| format!("--provisioner={}", self.replica(n))).collect();
        let addresses = addresses.join(" ");
        self.run(who, &format!("owner init --policy policy.toml {addresses}"))
            .success()
            .trim()
            .into()
    }

    /// A new owner who has `domain`.
    pub fn admit(&self, who: &str, domain: &str) -> String {
        let id = self.init(who);
        self.run("operator", &format!("fleet admit {id} --domain {domain}")).success();
        id
    }

    pub fn token(&self) -> String {
        self.run("operator", "fleet token").success().trim().into()
    }

    pub fn run(&self, who: &str, line: &str) -> Finished {
        self.setup.run(&[line.split(' ').collect(), vec!["--state", who]].concat())
    }

    pub fn json(&self, who: &str, line: &str) -> Value {
        serde_json::from_str(&self.run(who, &format!("{line} --json")).success()).unwrap()
    }

    /// Writes `WHO.toml` with one site, which has a new key and whose replies carry `x-mark`.
    pub fn write_site(
        &self,
        who: &str,
        domain: &str,
        origin: &Origin,
        mark: &str,
        lines: &str,
    ) -> Leaf {
        let leaf = self.ca.issue(&[domain], KeyType::P256);
        let (site, files) = (super::site(domain, origin), self.setup.write_leaf(who, &leaf));
        let rule = format!("[[site.rule]]\nresponse_headers.set.x-mark = '{mark}'\n");
        self.setup.write(&format!("{who}.toml"), format!("{site}{files}{lines}\n{rule}"));
        leaf
    }

    pub fn push(&self, who: &str) -> Finished {
        self.run(who, &format!("site push {who}.toml"))
    }

    pub fn replica(&self, n: u16) -> SocketAddr {
        (self.ip_of("provisioner", n), 7000 + n).into()
    }

    pub fn provisioner(&self, n: u16) -> Phoenix {
        self.provisioner_of(&self.setup, n)
    }

    pub fn provisioner_of(&self, build: &Setup, n: u16) -> Phoenix {
        let (listen, operator, store) = (self.replica(n), &self.operator, &self.store);
        let table = format!("listen = '{listen}'\noperator_key = '{operator}'\n{store}");
        self.server(build, "provisioner", n, &table)
    }

    /// It may reach origins on loopback.
    pub fn edge(&self, n: u16, token: &str, lines: &str) -> Phoenix {
        self.edge_of(&self.setup, n, token, &format!("origin_networks = '127.0.0.0/8'\n{lines}"))
    }

    pub fn edge_of(&self, build: &Setup, n: u16, token: &str, lines: &str) -> Phoenix {
        let listen = match (&self.network, self.public_ip("edge", n)) {
            (Some(_), ip) => format!("listen = '{ip}:{EDGE_HTTPS}'\nhttp = '{ip}:{EDGE_HTTP}'"),
            (None, ip) => format!("listen = '{ip}:0'"),
        };
        let table = format!(
            "name = 'edge{n}'\n{listen}\nworkers = 1\n\
             provisioners = {}\njoin_token = '{token}'\n{lines}",
            self.all_replicas()
        );
        self.server(build, "edge", n, &table)
    }

    pub fn visitor(&self, edge: &Phoenix, domain: &str) -> Client {
        Client::new(edge.address, domain).trusting(&self.ca.pem())
    }

    /// The `x-mark` that the edge serves for the domain, or nothing if it does not serve it.
    pub fn mark(&self, edge: &Phoenix, domain: &str) -> Option<String> {
        Some(self.visitor(edge, domain).try_get("/").ok()?.header("x-mark")?.to_string())
    }

    /// Waits until each of the edges serves this mark.
    #[track_caller]
    pub fn await_mark<'a>(
        &self,
        edges: impl IntoIterator<Item = &'a Phoenix>,
        domain: &str,
        mark: &str,
    ) {
        for edge in edges {
            eventually(mark, || self.mark(edge, domain).filter(|served| served == mark));
        }
    }

    /// Waits until replica `n` has the keys of this many sites, and returns its list of all sites.
    #[track_caller]
    pub fn await_open(&self, n: u16, sites: usize) -> Vec<Value> {
        let own = format!("owner init --policy policy.toml --provisioner {}", self.replica(n));
        self.run("operator", &own).success();
        let all = eventually("the replica's keys", || {
            let status = self.run("operator", "fleet status --json").stdout;
            let all = serde_json::from_str::<Value>(&status).ok()?["sites"].as_array()?.clone();
            (all.iter().filter(|site| site["state"] == "open").count() == sites).then_some(all)
        });
        self.init("operator");
        all
    }

    /// A change may fail while etcd elects a leader. This tries until one is acknowledged.
    #[track_caller]
    pub fn insist(&self, who: &str, line: &str) {
        let mut said = String::new();
        eventually(line, || {
            let Finished { code, stderr, .. } = self.run(who, line);
            if code != Some(0) && stderr != said {
                eprintln!("{who}: {line}: {stderr}");
            }
            said = stderr;
            (code == Some(0) || said.contains("the change is stored")).then_some(())
        });
    }

    /// Waits until a replica is in touch with its store.
    pub fn await_healthy(&self, provisioner: &Phoenix) {
        eventually("a healthy replica", || {
            (admin(provisioner, "/healthz") == "ok\n").then_some(())
        });
    }

    pub fn destroy(&self, folder: &str) {
        fs::remove_dir_all(self.setup.path(folder)).unwrap();
    }

    /// Where the other servers reach a host.
    pub(super) fn ip_of(&self, role: &str, n: u16) -> Ipv4Addr {
        self.network.as_ref().map_or(self.ip, |network| network.inside(&format!("{role}{n}")))
    }

    /// Where visitors reach it.
    fn public_ip(&self, role: &str, n: u16) -> Ipv4Addr {
        let outside = |network: &Network| network.outside(&format!("{role}{n}"));
        self.network.as_ref().map_or(Ipv4Addr::LOCALHOST, outside)
    }

    pub(super) fn on<T>(&self, role: &str, n: u16, start: impl FnOnce() -> T) -> T {
        match &self.network {
            Some(network) => network.on(&format!("{role}{n}"), start),
            None => start(),
        }
    }

    pub(super) fn all_replicas(&self) -> String {
        format!("{:?}", (0..self.replicas).map(|n| self.replica(n).to_string()).collect::<Vec<_>>())
    }

    fn server(&self, build: &Setup, role: &str, n: u16, table: &str) -> Phoenix {
        let (state, file) = (format!("{role}{n}"), format!("{role}{n}.toml"));
        let ip = self.public_ip(role, n);
        build.write(&file, format!("[{role}]\nplatform = 'sim'\nadmin = '{ip}:0'\n{table}\n"));
        let command = build.command(&[role, &file, "--state", &state]);
        let mut server = self.on(role, n, || Phoenix::start(build, command));
        server.address.set_ip(ip.into());
        server
    }
}

/// The body of a page on a server's `admin` listener.
pub fn admin(server: &Phoenix, path: &str) -> String {
    let url = format!("http://{}{path}", server.line_after("phoenix: admin on "));
    run(server.setup.program("curl").args(["-s", &url])).success()
}
