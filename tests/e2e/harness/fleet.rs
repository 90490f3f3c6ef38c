//! A fleet on loopback: each provisioner, edge, owner and etcd node has its own state folder.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Child, Stdio};

use fixtures::{Ca, KeyType, Leaf, eventually};
use serde_json::Value;

use super::{Client, Finished, Origin, Phoenix, Setup, run};

pub struct Fleet {
    pub setup: Setup,
    /// Issues the sites' and etcd's certificates.
    pub ca: Ca,
    /// This fleet's own loopback address, so that its fixed ports are free.
    ip: Ipv4Addr,
    replicas: u16,
    /// More lines of `[provisioner]`.
    pub store: String,
    operator: String,
}

/// Killed on drop.
pub struct EtcdNode(Child);

impl Fleet {
    /// Makes the operator, and `policy.toml` for this many provisioners and edges.
    pub fn new(replicas: u16, edges: u16) -> Self {
        let [a, b, c] = secret::random();
        let ip = Ipv4Addr::new(127, a.clamp(1, 254), b, c.clamp(1, 254));
        let (store, operator) = Default::default();
        let mut fleet =
            Self { setup: Setup::new(), ca: Ca::generate(), ip, replicas, store, operator };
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
        (self.ip, 7000 + n).into()
    }

    pub fn provisioner(&self, n: u16) -> Phoenix {
        self.provisioner_of(&self.setup, n)
    }

    pub fn provisioner_of(&self, build: &Setup, n: u16) -> Phoenix {
        let (listen, operator, store) = (self.replica(n), &self.operator, &self.store);
        let table = format!(
            "listen = '{listen}'\nadmin = '127.0.0.1:0'\noperator_key = '{operator}'\n{store}"
        );
        self.server(build, "provisioner", n, &table)
    }

    /// It may reach origins on loopback.
    pub fn edge(&self, n: u16, token: &str, lines: &str) -> Phoenix {
        self.edge_of(&self.setup, n, token, &format!("origin_networks = '127.0.0.0/8'\n{lines}"))
    }

    pub fn edge_of(&self, build: &Setup, n: u16, token: &str, lines: &str) -> Phoenix {
        let table = format!(
            "name = 'edge{n}'\nlisten = '127.0.0.1:0'\nadmin = '127.0.0.1:0'\nworkers = 1\n\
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

    /// Starts three nodes that ask for client certificates, and makes them the fleet's store.
    pub fn start_etcd(&mut self) -> Option<Vec<EtcdNode>> {
        fixtures::tool("etcdctl")?;
        self.setup.write("etcd-ca.pem", self.ca.pem());
        self.setup.write_leaf("etcd", &self.ca.issue(&[&self.ip.to_string()], KeyType::P256));
        let urls: Vec<String> = (0..3).map(|n| self.etcd_url(n)).collect();
        self.store = format!(
            "peers = {}\nstore = {{ etcd = {urls:?}, ca = 'etcd-ca.pem', cert = 'etcd.crt', key = 'etcd.key' }}",
            self.all_replicas()
        );
        let nodes = (0..3).map(|n| self.etcd_node(n)).collect();
        self.etcdctl(&["get", "ready"]);
        nodes
    }

    pub fn etcd_node(&self, n: u16) -> Option<EtcdNode> {
        let peer = |n| format!("http://{}:{}", self.ip, 7200 + n);
        let cluster: Vec<String> = (0..3).map(|n| format!("n{n}={}", peer(n))).collect();
        let (url, peer, cluster) = (self.etcd_url(n), peer(n), cluster.join(","));
        let flags = format!(
            "--name n{n} --data-dir etcd{n} --listen-client-urls {url} --advertise-client-urls {url} \
             --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --initial-cluster {cluster} \
             --cert-file etcd.crt --key-file etcd.key --trusted-ca-file etcd-ca.pem --client-cert-auth"
        );
        fixtures::tool("etcd")?;
        let mut etcd = self.setup.program("etcd");
        Some(EtcdNode(
            etcd.args(flags.split(' '))
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        ))
    }

    /// Tries until the cluster does it.
    pub fn etcdctl(&self, arguments: &[&str]) -> Vec<u8> {
        let urls: Vec<String> = (0..3).map(|n| self.etcd_url(n)).collect();
        let flags = format!(
            "--endpoints={} --cacert=etcd-ca.pem --cert=etcd.crt --key=etcd.key",
            urls.join(",")
        );
        eventually("etcd", || {
            let output = self
                .setup
                .program("etcdctl")
                .args(flags.split(' '))
                .args(arguments)
                .output()
                .unwrap();
            output.status.success().then_some(output.stdout)
        })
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

    fn etcd_url(&self, n: u16) -> String {
        format!("https://{}:{}", self.ip, 7100 + n)
    }

    fn all_replicas(&self) -> String {
        format!("{:?}", (0..self.replicas).map(|n| self.replica(n).to_string()).collect::<Vec<_>>())
    }

    fn server(&self, build: &Setup, role: &str, n: u16, table: &str) -> Phoenix {
        let (state, file) = (format!("{role}{n}"), format!("{role}{n}.toml"));
        build.write(&file, format!("[{role}]\nplatform = 'sim'\n{table}\n"));
        Phoenix::start(build, build.command(&[role, &file, "--state", &state]))
    }
}

/// The body of a page on a server's `admin` listener.
pub fn admin(server: &Phoenix, path: &str) -> String {
    let url = format!("http://{}{path}", server.line_after("phoenix: admin on "));
    run(server.setup.program("curl").args(["-s", &url])).success()
}

impl Drop for EtcdNode {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
