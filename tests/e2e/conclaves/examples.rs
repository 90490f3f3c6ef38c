//! Each folder of `examples/conclaves` as it stands, with its real client, in a network of its own.

use fixtures::{eventually, tool};
use rustix::process::Signal;

use super::*;
use crate::harness::{Capture, Network, Origin, Process};

struct Example {
    setup: Setup,
    marker: String,
    capture: Capture,
    _network: Network,
}

impl Example {
    fn new(name: &str, tools: &[&str]) -> Option<Self> {
        tools.iter().try_for_each(|name| tool(name).map(drop))?;
        let (network, setup) = (Network::new(&[])?, stage()?);
        copy_example(&setup, name);
        Some(Self { capture: network.capture(&setup)?, setup, marker: canary(), _network: network })
    }

    fn curl(&self, url: &str) -> String {
        let arguments =
            ["-sSi", "--noproxy", "*", "--cacert", "ca.pem", "--interface", "10.0.2.1", "-4", url];
        run(self.setup.program("curl").args(arguments)).success()
    }

    /// In no file of the host's, on no wire, and in nothing that Phoenix printed. The last packet
    /// is a control, which shows that the capture had caught up.
    fn assert_marker_is_hidden(self) {
        let (control, origin) = (canary(), Origin::saying(""));
        run(self.setup.program("curl").args([
            "--noproxy",
            "*",
            &format!("{}/{control}", origin.url()),
        ]))
        .success();
        let file = || Haystack::files([self.setup.path("capture")]);
        eventually("the capture", || {
            run(self.setup.program("curl").args(["--noproxy", "*", &origin.url()]));
            file().holds(&control).then_some(())
        });
        assert!(!self.capture.finish().holds(&self.marker));
        assert!(!hosts_files(&self.setup).holds(&self.marker));
    }
}

fn processes(conclave: &Phoenix, name: &str) -> Vec<Process> {
    conclave
        .process()
        .descendants()
        .into_iter()
        .filter(|it| it.read("comm").trim() == name)
        .collect()
}

#[test]
fn nginx_caches_on_a_volume_filters_with_modsecurity_and_never_holds_its_key() {
    let Some(example) = Example::new("nginx", &["nginx", "curl"]) else { return };
    let (Example { setup, marker, .. }, ca) = (&example, Ca::generate());
    let (site, page) = (ca.issue(&["localhost"], KeyType::P256), format!("page {marker}"));
    setup.write("ca.pem", ca.pem()).write_leaf("site", &site);
    let origin =
        Origin::options().address("127.0.0.1:19443").tls(&ca.issue(&["localhost"], KeyType::P256));
    let origin = origin.start(move |x| x.reply(200, &["cache-control: max-age=3600"], &page));
    let (mut conclave, url) = (start(setup), format!("https://localhost:18443/{marker}"));
    for status in ["X-Cache: MISS", "X-Cache: HIT"] {
        let reply =
            eventually(status, || Some(example.curl(&url)).filter(|it| it.contains(status)));
        assert_contains(&reply, &format!("page {marker}"));
        assert_contains(&reply, "X-Client: 10.0.2.1");
    }
    let fetched = origin.requests().len();
    assert_contains(
        &example.curl("https://localhost:18443/?id=1%27%20or%20%271%27=%271"),
        "403 Forbidden",
    );
    let nginx = eventually("four workers", || {
        Some(processes(&conclave, "nginx")).filter(|all| all.len() > 4)
    });
    // In PKCS#8, the 32 secret bytes of a P-256 key start here.
    let secret = &site.key.secret_der()[36..68];
    let reversed: Vec<u8> = secret.iter().rev().copied().collect();
    for memory in [nginx[0], conclave.member("shield")].map(Haystack::memory_of) {
        assert!(!memory.holds(secret) && !memory.holds(&reversed));
    }
    conclave.stop();
    assert_contains(&setup.run(&["attach", "nginx", "--state", "state"]).success(), marker);

    let mut conclave = start(setup);
    assert_contains(&example.curl(&url), "X-Cache: HIT");
    assert_eq!(origin.requests().len(), fetched);
    conclave.stop();
    example.assert_marker_is_hidden();
}

#[test]
fn apache_serves_measured_pages_with_a_key_in_the_keyserver() {
    let Some(example) = Example::new("apache", &["apache2", "curl"]) else { return };
    let mut conclave = start(&example.setup);
    example.setup.write("site/index.html", "changed by the host");
    let url = format!("https://localhost:18444/?{}", example.marker);
    assert_contains(&example.curl(&url), "Served from a conclave.");
    conclave.stop();
    let log = example.setup.run(&["attach", "apache", "--state", "state"]).success();
    assert_contains(&log, &format!("10.0.2.1 GET /?{}", example.marker));
    example.assert_marker_is_hidden();
}

#[test]
fn redis_keeps_its_data_across_a_restart_and_a_kill() {
    let Some(example) = Example::new("redis", &["redis-server", "redis-cli", "curl"]) else {
        return;
    };
    let Example { setup, marker, .. } = &example;
    let loaded = |conclave| {
        eventually("Redis to load", || (redis(setup, 16379, &["ping"]) == "PONG").then_some(()));
        conclave
    };
    let mut conclave: Phoenix = loaded(start(setup));
    assert_eq!(redis(setup, 16379, &["set", "first", marker]), "OK");
    assert_eq!(redis(setup, 16379, &["save"]), "OK");
    conclave.stop();

    let mut conclave = loaded(start(setup));
    assert_eq!(redis(setup, 16379, &["set", "second", marker]), "OK");
    let all = conclave.process().descendants();
    conclave.process().kill_tree();
    conclave.wait();
    eventually("the end of all", || {
        all.iter()
            .all(|it| {
                !it.is_running()
                    && it
                        .read("status")
                        .lines()
                        .all(|line| !line.starts_with("Threads") || line.ends_with("\t1"))
            })
            .then_some(())
    });

    let mut conclave = loaded(start(setup));
    assert_eq!(redis(setup, 16379, &["mget", "first", "second"]), format!("{marker}\n{marker}"));
    processes(&conclave, "redis-server")[0].signal(Signal::KILL);
    assert_eq!(conclave.wait().code(), Some(137));
    example.assert_marker_is_hidden();
}

#[test]
fn memcached_answers_only_clients_with_a_certificate() {
    let Some(example) = Example::new("memcached", &["memcached", "openssl", "curl"]) else {
        return;
    };
    let Example { setup, marker, .. } = &example;
    let mut conclave = start(setup);
    let ask = |login: &str| {
        let lines = format!("set k 0 0 {}\\r\\n{marker}\\r\\nget k\\r\\nquit\\r\\n", marker.len());
        let client =
            format!("openssl s_client -quiet -connect 127.0.0.1:21211 -CAfile ca.pem {login}");
        run(setup.program("sh").args(["-c", &format!("printf '{lines}' | {client}")])).stdout
    };
    assert_contains(&ask("-cert client.crt -key client.key"), &format!("{marker}\r\nEND"));
    assert_eq!(ask(""), "");
    assert_eq!(processes(&conclave, "memcached")[0].status("Uid"), 65534);
    conclave.stop();
    example.assert_marker_is_hidden();
}

#[test]
fn sqlite_is_used_through_its_console_and_keeps_its_rows() {
    let Some(example) = Example::new("sqlite", &["sqlite3", "curl"]) else { return };
    let Example { setup, marker, .. } = &example;
    for (input, output) in [
        (format!("create table t(x); insert into t values ('{marker}');\n"), "wal\n".to_owned()),
        ("select x from t; pragma integrity_check;\n".into(), format!("wal\n{marker}\nok\n")),
    ] {
        let mut conclave = start(setup);
        assert_eq!(type_in(setup, &["sqlite", "--state", "state"], &input).success(), output);
        assert!(conclave.wait().success());
    }
    example.assert_marker_is_hidden();
}
