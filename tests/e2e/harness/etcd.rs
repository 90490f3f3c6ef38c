//! A fleet's etcd: real nodes that ask for client certificates.

use std::process::Command;

use fixtures::{KeyType, eventually};

use super::{Fleet, Phoenix, run};

impl Fleet {
    /// Starts a cluster, and makes it the store of the provisioners that start from now on.
    pub fn start_etcd(&mut self, nodes: u16) -> Option<Vec<Phoenix>> {
        fixtures::tool("etcd").and(fixtures::tool("etcdctl"))?;
        self.etcd_nodes = nodes;
        let ips: Vec<String> = (0..nodes).map(|n| self.ip_of("etcd", n).to_string()).collect();
        let ips: Vec<&str> = ips.iter().map(String::as_str).collect();
        self.setup.write("etcd-ca.pem", self.ca.pem());
        self.setup.write_leaf("etcd", &self.ca.issue(&ips, KeyType::P256));
        self.store = format!(
            "peers = {}\nstore = {{ etcd = {:?}, ca = 'etcd-ca.pem', cert = 'etcd.crt', key = 'etcd.key' }}",
            self.all_replicas(),
            self.etcd_urls()
        );
        let nodes = (0..nodes).map(|n| self.etcd_node(n)).collect();
        self.etcdctl(&["get", "ready"]);
        Some(nodes)
    }

    /// It is killed on drop.
    pub fn etcd_node(&self, n: u16) -> Phoenix {
        let (url, peer) = (&self.etcd_urls()[usize::from(n)], self.etcd_peer(n));
        let flags = format!(
            "--listen-client-urls {url} --advertise-client-urls {url} --listen-peer-urls {peer} \
             --cert-file etcd.crt --key-file etcd.key --trusted-ca-file etcd-ca.pem \
             --client-cert-auth --pre-vote --logger zap --log-level error {}",
            self.membership(n)
        );
        let mut etcd = self.setup.program("etcd");
        etcd.args(flags.split(' '));
        self.on("etcd", n, || Phoenix::spawn(&self.setup, etcd))
    }

    /// Tries until the cluster does it.
    pub fn etcdctl(&self, arguments: &[&str]) -> Vec<u8> {
        eventually("etcd", || {
            let output = self.etcd_client().args(arguments).output().unwrap();
            output.status.success().then_some(output.stdout)
        })
    }

    /// Replaces the data of a node that is not running with a snapshot.
    pub fn restore_etcd(&self, n: u16, snapshot: &str) {
        self.destroy(&format!("etcd{n}"));
        let restore = format!("snapshot restore {snapshot} {}", self.membership(n));
        run(self.etcd_client().args(restore.split(' '))).success();
    }

    fn etcd_client(&self) -> Command {
        let mut etcdctl = self.setup.program("etcdctl");
        etcdctl.args(["--cacert=etcd-ca.pem", "--cert=etcd.crt", "--key=etcd.key"]);
        etcdctl.arg(format!("--endpoints={}", self.etcd_urls().join(",")));
        etcdctl
    }

    fn membership(&self, n: u16) -> String {
        let all = (0..self.etcd_nodes).map(|n| format!("n{n}={}", self.etcd_peer(n)));
        let (peer, all) = (self.etcd_peer(n), all.collect::<Vec<_>>().join(","));
        format!(
            "--name n{n} --data-dir etcd{n} --initial-advertise-peer-urls {peer} \
             --initial-cluster {all}"
        )
    }

    fn etcd_urls(&self) -> Vec<String> {
        let url = |n| format!("https://{}:{}", self.ip_of("etcd", n), 7100 + n);
        (0..self.etcd_nodes).map(url).collect()
    }

    /// In the clear, so that a capture shows what the nodes store.
    fn etcd_peer(&self, n: u16) -> String {
        format!("http://{}:{}", self.ip_of("etcd", n), 7200 + n)
    }
}
