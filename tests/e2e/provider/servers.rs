//! Debian's servers, unmodified. Each has an RSA and a P-256 stub, ordinary keys of both kinds beside
//! them, and asks for client certificates.

use std::collections::HashSet;
use std::error::Error;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::sync::Arc;

use fixtures::{Ca, KeyType, Leaf, eventually};
use rustix::process::{Signal, geteuid};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ClientConnection, StreamOwned, SupportedProtocolVersion};
use socket2::Socket;

use super::{configure, with_provider};
use crate::harness::{
    Haystack, Keyserver, Phoenix, Process, Setup, assert_contains, closed_port, patient, run,
};
use crate::secrecy::traces_of;

struct Stage {
    setup: Setup,
    keys: Option<Keyserver>,
    ca: Ca,
    sites: Vec<Site>,
    visitors: [Leaf; 2],
    program: PathBuf,
    running: Vec<Phoenix>,
    /// What to send, and how the reply starts.
    dialogue: (&'static str, &'static str),
}

struct Site {
    kind: KeyType,
    is_stub: bool,
    leaf: Leaf,
    /// The certificate, and then the key or its stub.
    file: String,
    address: SocketAddr,
    _reserved: Socket,
}

type Tls = StreamOwned<ClientConnection, TcpStream>;
type Outcome = Result<String, Box<dyn Error>>;

const KINDS: [KeyType; 2] = [KeyType::P256, KeyType::Rsa2048];
const HTTP: (&str, &str) = ("GET / HTTP/1.0\r\nHost: localhost\r\n\r\n", "HTTP/1.1 2");
const WORKERS: usize = 3;

impl Stage {
    fn new(program: &str, rules: &str) -> Option<Self> {
        let program = fixtures::tool(program)?.get_program().into();
        let (setup, ca) = (Setup::new(), Ca::generate());
        setup.write("ca.pem", ca.pem());
        let (keys, visitors) =
            (Some(Keyserver::start(&setup)), KINDS.map(|kind| ca.issue(&["visitor"], kind)));
        let (sites, running) = (Vec::new(), Vec::new());
        let mut stage = Self { setup, keys, ca, sites, visitors, program, running, dialogue: HTTP };
        for kind in KINDS {
            stage.add_site(kind, Some(rules));
            stage.add_site(kind, None);
        }
        Some(stage)
    }

    fn add_site(&mut self, kind: KeyType, rules: Option<&str>) {
        let leaf = self.ca.issue(&["localhost"], kind);
        let import = |rules| self.keys.as_ref().unwrap().import("site", &leaf, rules).to_pem();
        let key = rules.map_or(leaf.key_pem.clone(), import);
        let file = self.path(&format!("site-{}.pem", self.sites.len()));
        self.setup.write(&file, leaf.cert_pem.clone() + &key);
        // A server can bind it too, but the kernel gives it to no one else.
        let (address, reserved) = closed_port();
        reserved.set_reuse_address(true).unwrap();
        let is_stub = rules.is_some();
        self.sites.push(Site { kind, is_stub, leaf, file, address, _reserved: reserved });
    }

    fn path(&self, name: &str) -> String {
        self.setup.path(name).display().to_string()
    }

    fn for_each_site(&self, lines: impl Fn(&str, SocketAddr) -> String) -> String {
        self.sites.iter().map(|site| lines(&site.file, site.address)).collect()
    }

    fn launch(&mut self, config: &str, arguments: &[&str]) {
        let file = self.path(&format!("server-{}.conf", self.running.len()));
        self.setup.write(&file, config);
        let mut command = with_provider(&self.setup, &self.program);
        command.args(arguments).arg(file).process_group(0);
        self.running.push(Phoenix::spawn(&self.setup, command));
    }

    fn wait_for_ports(&self) {
        for site in &self.sites {
            eventually("the server's port", || {
                assert!(self.running.iter().all(|server| server.process().is_running()));
                TcpStream::connect(site.address).ok()
            });
        }
    }

    fn processes(&self) -> Vec<Process> {
        let tree =
            |server: &Phoenix| [vec![server.process()], server.process().descendants()].concat();
        self.running.iter().flat_map(tree).collect()
    }

    /// Sends the ClientHello and no more.
    fn greet(
        &self,
        site: &Site,
        version: &'static SupportedProtocolVersion,
        visitor: &Leaf,
    ) -> Tls {
        let config = ClientConfig::builder_with_provider(Arc::new(default_provider()))
            .with_protocol_versions(&[version])
            .unwrap()
            .with_root_certificates(self.ca.roots())
            .with_client_auth_cert(vec![visitor.cert.clone()], visitor.key.clone_key());
        let client = ClientConnection::new(config.unwrap().into(), "localhost".try_into().unwrap());
        let socket = patient(TcpStream::connect(site.address).unwrap()).unwrap();
        let mut tls = StreamOwned::new(client.unwrap(), socket);
        tls.conn.write_tls(&mut tls.sock).unwrap();
        tls
    }

    fn converse(&self, mut tls: Tls) -> Outcome {
        tls.write_all(self.dialogue.0.as_bytes())?;
        let mut reply = [0; 1024];
        let length = tls.read(&mut reply)?;
        let reply = String::from_utf8_lossy(&reply[..length]).into_owned();
        if reply.starts_with(self.dialogue.1) { Ok(reply) } else { Err(reply.into()) }
    }

    fn visit(&self, site: &Site) -> Outcome {
        self.converse(self.greet(site, &TLS13, &self.visitors[0]))
    }

    fn serves_every_site(&self) {
        for site in &self.sites {
            for version in [&TLS12, &TLS13] {
                for visitor in &self.visitors {
                    let reply = self.converse(self.greet(site, version, visitor));
                    assert!(reply.is_ok(), "{} over {version:?}: {reply:?}", site.file);
                }
            }
        }
    }

    fn serves_only_ordinary_keys(&self) {
        for site in &self.sites {
            assert_eq!(self.visit(site).is_ok(), !site.is_stub, "{}", site.file);
        }
    }

    fn holds_only_ordinary_keys(&self) {
        if !fixtures::root("read a server's memory") {
            return;
        }
        let dumps: Vec<_> = self.processes().into_iter().map(Haystack::memory_of).collect();
        for site in &self.sites {
            let is_held = |trace: &Vec<u8>| dumps.iter().any(|dump| dump.holds(trace));
            let is_found = traces_of(&site.leaf, site.kind).iter().any(is_held);
            assert_eq!(is_found, !site.is_stub, "{}", site.file);
        }
    }

    fn restart_keyserver(&mut self) {
        self.keys.take().unwrap().kill();
        self.keys = Some(Keyserver::start(&self.setup));
    }

    fn keeps_every_promise(&mut self) {
        self.wait_for_ports();
        self.serves_every_site();
        let stranger = Ca::generate().issue(&["visitor"], KeyType::P256);
        assert!(self.converse(self.greet(&self.sites[0], &TLS12, &stranger)).is_err());
        self.holds_only_ordinary_keys();

        // The workers' connections are dead now, and no handshake may fail for that.
        self.restart_keyserver();
        self.serves_every_site();

        self.keys.take().unwrap().kill();
        self.serves_only_ordinary_keys();
        self.keys = Some(Keyserver::start(&self.setup));
        self.serves_every_site();
    }

    /// Started by root, its workers are `nobody`, who cannot even enter the scratch folder.
    fn launch_nginx(&mut self) {
        let servers = self.for_each_site(|file, address| {
            format!(
                "server {{ listen {address} ssl reuseport; ssl_certificate {file};
                 ssl_certificate_key {file}; add_header worker $pid; return 204; }}"
            )
        });
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let config = format!(
            "daemon off; pid nginx.pid; worker_processes {WORKERS}; events {{}}
             http {{ {temporary} access_log off; ssl_protocols TLSv1.2 TLSv1.3;
                     ssl_verify_client on; ssl_client_certificate ca.pem; {servers} }}"
        );
        self.launch(&config, &["-e", "stderr", "-p", &self.path(""), "-c"]);
    }

    /// One for each site.
    fn launch_redis(&mut self) {
        self.dialogue = ("PING\r\n", "+PONG");
        for index in 0..self.sites.len() {
            let (file, port) = (&self.sites[index].file, self.sites[index].address.port());
            let config = format!(
                "bind 127.0.0.1\nport 0\ntls-port {port}\nsave ''\ntls-ca-cert-file ca.pem\n\
                 tls-cert-file {file}\ntls-key-file {file}\n"
            );
            self.launch(&config, &[]);
        }
    }

    fn launch_haproxy(&mut self, global: &str) {
        let (ca, user) =
            (self.path("ca.pem"), if geteuid().is_root() { "user nobody" } else { "" });
        let binds = self.for_each_site(|file, address| {
            format!("bind {address} ssl crt {file} ca-file {ca} verify required\n")
        });
        let config = format!(
            "global\nmaxconn 50\n{user}\n{global}\nfrontend sites\nmode http\ntimeout client 1h\n\
             {binds}http-request return status 200\n"
        );
        self.launch(&config, &["-db", "-f"]);
    }
}

#[test]
fn nginx_serves_from_every_worker_and_after_a_reload_with_keys_that_it_does_not_hold() {
    let Some(mut stage) = Stage::new("nginx", "") else { return };
    let signing_workers = |stage: &Stage| {
        let mut seen = HashSet::new();
        eventually("every worker to sign", || {
            let reply = stage.visit(&stage.sites[0]).unwrap();
            seen.insert(reply.split_once("worker: ").unwrap().1.trim().to_owned());
            (seen.len() == WORKERS).then(|| seen.clone())
        })
    };
    stage.launch_nginx();
    stage.wait_for_ports();
    let before = signing_workers(&stage);
    stage.keeps_every_promise();

    let old = stage.running[0].process().descendants();
    stage.running[0].process().signal(Signal::HUP);
    eventually("the reload", || old.iter().all(|worker| !worker.is_running()).then_some(()));
    assert!(signing_workers(&stage).is_disjoint(&before));
    stage.serves_every_site();
    stage.holds_only_ordinary_keys();
}

#[test]
fn apache_serves_with_keys_that_it_does_not_hold() {
    let Some(mut stage) = Stage::new("apache2", "") else { return };
    let modules = ["mpm_event", "authz_core", "alias", "ssl"]
        .map(|name| format!("LoadModule {name}_module /usr/lib/apache2/modules/mod_{name}.so\n"))
        .concat();
    let hosts = stage.for_each_site(|file, address| {
        format!(
            "Listen {address}\n<VirtualHost {address}>\nSSLEngine on\n\
             SSLCertificateFile {file}\nSSLCertificateKeyFile {file}\n</VirtualHost>\n"
        )
    });
    // One child with small stacks leaves little memory to search.
    let config = format!(
        "{modules}ServerName localhost\nPidFile apache.pid\nErrorLog apache.log\nMutex pthread\n\
         DefaultRuntimeDir .\nUser #65534\nGroup #65534\nThreadStackSize 262144\n\
         StartServers 1\nServerLimit 1\nThreadsPerChild 8\nMaxRequestWorkers 8\n\
         SSLVerifyClient require\nSSLCACertificateFile ca.pem\nRedirect 204 /\n{hosts}"
    );
    stage.launch(&config, &["-DFOREGROUND", "-d", &stage.path(""), "-f"]);
    stage.keeps_every_promise();
}

#[test]
fn redis_serves_with_keys_that_it_does_not_hold() {
    let Some(mut stage) = Stage::new("redis-server", "") else { return };
    stage.launch_redis();
    stage.keeps_every_promise();
}

#[test]
fn haproxy_serves_with_keys_that_it_does_not_hold() {
    let Some(mut stage) = Stage::new("haproxy", "") else { return };
    stage.launch_haproxy("nbthread 2");
    stage.keeps_every_promise();
}

#[test]
fn a_server_calls_by_ring_if_the_config_says_so_and_again_after_a_restart() {
    let Some(mut stage) = Stage::new("redis-server", "") else { return };
    configure(&stage.setup, "calls = ring");
    stage.sites.truncate(1);
    stage.launch_redis();
    stage.wait_for_ports();
    stage.serves_every_site();
    stage.restart_keyserver();
    stage.serves_every_site();
    assert_contains(&stage.running[0].process().read("maps"), "phoenix-ring");
}

#[test]
fn haproxy_in_async_mode_serves_others_while_handshakes_wait_for_the_keyserver() {
    let Some(mut stage) = Stage::new("haproxy", "") else { return };
    configure(&stage.setup, "timeout = 1h");
    stage.launch_haproxy("nbthread 1\nssl-mode-async");
    stage.wait_for_ports();
    stage.serves_every_site();

    let keyserver = stage.keys.as_ref().unwrap().member("keyserver");
    keyserver.freeze();
    let waiting =
        [&TLS12, &TLS13].map(|version| stage.greet(&stage.sites[0], version, &stage.visitors[0]));
    drop(stage.greet(&stage.sites[0], &TLS13, &stage.visitors[0]));
    stage.visit(&stage.sites[1]).unwrap();
    keyserver.signal(Signal::CONT);
    for tls in waiting {
        stage.converse(tls).unwrap();
    }
    stage.serves_every_site();
}

#[test]
fn a_server_whose_user_the_key_does_not_name_gets_no_signature() {
    let Some(mut stage) = Stage::new("nginx", "--user 54321") else { return };
    stage.launch_nginx();
    stage.wait_for_ports();
    stage.serves_only_ordinary_keys();
    let logged = || stage.running[0].stderr().contains("does not let this user").then_some(());
    eventually("the cause in nginx's log", logged);
}

#[test]
fn a_tls_12_client_may_ask_for_any_padding_hash_and_group() {
    let Some(mut stage) = Stage::new("nginx", "") else { return };
    stage.add_site(KeyType::P384, Some(""));
    stage.add_site(KeyType::Ed25519, Some(""));
    stage.launch_nginx();
    stage.wait_for_ports();
    for (site, schemes, group, used) in [
        (0, "ECDSA+SHA512", "P-521:P-256", "SHA512"),
        (2, "RSA+SHA256", "X448", "type: RSA\n"),
        (2, "RSA+SHA224:RSA+SHA384", "P-256", "SHA384"),
        (2, "RSA-PSS+SHA512", "P-384", "type: RSA-PSS"),
        (4, "ECDSA+SHA256", "X25519:P-384", "SHA256"),
        (5, "ed25519", "X25519", "type: ed25519"),
    ] {
        let Some(mut client) = fixtures::tool("openssl") else { return };
        client.args(["s_client", "-brief", "-tls1_2", "-sigalgs", schemes, "-groups", group]);
        let finished = run(client.arg("-connect").arg(stage.sites[site].address.to_string()));
        assert_contains(&finished.stderr.to_lowercase(), &used.to_lowercase());
        finished.success();
    }
}
