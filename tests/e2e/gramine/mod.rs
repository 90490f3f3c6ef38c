//! `phoenix image gramine`. Gramine itself is not run: each manifest's command line runs under
//! `sim`, with only the system calls that `lacking.c` says Gramine has.

#![cfg(target_arch = "x86_64")]

use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;

use fixtures::{Ca, KeyType, eventually};
use toml::{Table, Value};

use crate::harness::{
    Client, Haystack, Http, Origin, Phoenix, Request, Setup, assert_contains, canary, files_under,
    run, site,
};

struct Image {
    setup: Setup,
    /// Its own loopback address, on which the fixed ports are free.
    ip: Ipv4Addr,
    time: String,
    _timeserver: Phoenix,
}

impl Image {
    fn new() -> Self {
        let (setup, [a, b]) = (Setup::new(), secret::random());
        let command = setup.command(&["timeserver", "--listen", "127.0.0.1:0", "--state", "time"]);
        let timeserver = Phoenix::start(&setup, command);
        let key = timeserver.line_after("key = ");
        let (address, key) = (timeserver.address, key.split(' ').next().unwrap());
        let time = format!("[time]\nservers = {{ address = '{address}', key = {key} }}\n");
        setup.write("phoenix.toml", &time).write("lacking.c", include_str!("lacking.c"));
        run(setup.program("cc").args(["lacking.c", "-o", "lacking"])).success();
        setup.run(&["image", "gramine", "phoenix.toml", "--out", "image"]).success();
        Self { setup, ip: Ipv4Addr::new(127, 1 + a % 254, b, 255), time, _timeserver: timeserver }
    }

    fn configure(&self, edge: &str, provisioner: &str) {
        let Self { ip, time, .. } = self;
        let text = format!(
            "[edge]\nplatform = 'sim'\nlisten = '127.0.0.1:0'\nworkers = 2\n\
             provisioners = '{ip}:7443'\norigin_networks = '127.0.0.0/8'\n{edge}\n\
             [provisioner]\nplatform = 'sim'\nlisten = '{ip}:7443'\n{provisioner}\n{time}"
        );
        self.setup.write("image/host/phoenix.toml", text);
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.setup.path("image").join(name)).unwrap()
    }

    /// What the manifest has Gramine start, but with `program`.
    fn command_of(&self, program: &str, name: &str) -> Command {
        let text = self.read(&format!("{name}.manifest.template"));
        let manifest: Table = text.replace("{{ edge }}", &"ed".repeat(32)).parse().unwrap();
        let words = manifest["loader"]["argv"].as_array().unwrap().iter().filter_map(Value::as_str);
        let mut command = self.setup.program(self.setup.path("lacking"));
        command.arg(program).args(words.skip(1)).current_dir(self.setup.path("image")).env_clear();
        command.env("PHOENIX_LINK", format!("{}:7444", self.ip));
        command
    }

    fn command(&self, name: &str) -> Command {
        self.command_of("phoenix", name)
    }

    fn start(&self, name: &str) -> Phoenix {
        Phoenix::start(&self.setup, self.command(name))
    }

    fn run(&self, line: &str) -> String {
        let words: Vec<_> = line.split(' ').chain(["--state", "owner"]).collect();
        self.setup.run(&words).success().trim().into()
    }
}

#[test]
fn three_enclaves_serve_a_site_with_nothing_that_gramine_lacks() {
    let (image, word) = (Image::new(), canary());
    let (setup, page) = (&image.setup, word.repeat(20_000));
    let origin = Origin::start({
        let page = page.clone();
        move |x| x.reply(200, &["cache-control: max-age=600"], &page)
    });
    // The filter is at work: a conclave with an init cannot start under it.
    let up = ["image/phoenix", "up", "--listen", "127.0.0.1:0", "--state", "up"];
    run(setup.program(setup.path("lacking")).args(up)).failure(1);

    image.configure("", "");
    run(&mut image.command("selftest")).success();
    assert_contains(&run(&mut image.command("provisioner")).failure(2), "operator_key");
    assert_contains(&run(&mut image.command("keyserver")).failure(2), "join_token");
    let entries =
        ["provisioner", "keyserver"].map(|it| image.read(&format!("state/{it}/policy.toml")));
    setup.write("policy.toml", entries.concat());
    let id = image.run(&format!("owner init --policy policy.toml --provisioner {}:7443", image.ip));
    let operator = format!("operator_key = '{id}'");
    image.configure("", &operator);
    let mut provisioner = image.start("provisioner");
    let token = image.run("fleet token");
    let cache = "cache = { memory = '0B', disk = '64MiB' }\nevidence = true";
    image.configure(&format!("join_token = '{token}'\n{cache}"), &operator);
    let (mut keyserver, mut edge) = (image.start("keyserver"), image.start("edge"));

    let ca = Ca::generate();
    let files = setup.write_leaf("site", &ca.issue(&["localhost"], KeyType::P256));
    setup.write("site.toml", site("localhost", &origin) + &files);
    image.run(&format!("fleet admit {id} --domain localhost"));
    image.run("site push site.toml");
    let visitor = Client::new(edge.address, "localhost").trusting(&ca.pem());
    eventually("the site", || visitor.try_get("/").ok());
    eventually("a hit from the disk", || {
        let reply = visitor.connect(Http::H2).send(Request::get("/"));
        assert!(reply.body == page.as_bytes());
        reply.is_hit().then_some(())
    });
    let verify = |name| {
        let policy = format!("image/state/{name}/policy.toml");
        setup.run(&["verify", &edge.url("/"), "--policy", &policy]).code
    };
    assert_eq!((verify("edge"), verify("keyserver")), (Some(0), Some(1)));

    // With no push, so the provisioner must open its seal and the edge must link again.
    provisioner.stop();
    keyserver.stop();
    let _restarted = (image.start("provisioner"), image.start("keyserver"));
    let newcomer = Client::new(edge.address, "localhost").trusting(&ca.pem());
    let reply = eventually("a new handshake", || {
        newcomer.try_get("/").ok().filter(|it| it.status() == 200)
    });
    assert!(reply.body == page.as_bytes());
    edge.stop();
    let cached = files_under(&setup.path("image/state/edge/cache"));
    assert!(!cached.is_empty() && !Haystack::files(cached).holds(&word));
}

#[test]
fn enclaves_refuse_another_build_as_peer_and_what_their_host_must_not_choose() {
    let image = Image::new();
    let token = format!("join_token = '{}'", protocol::fleet::JoinToken::generate().expose());
    image.configure(&token, "");
    image.setup.clone().copy_binary("-other");
    let other = |name| Phoenix::spawn(&image.setup, image.command_of("../phoenix-other", name));
    let await_log = |server: &Phoenix, words| {
        eventually(words, || server.stderr().contains(words).then_some(()));
    };

    let (mut keyserver, stranger) = (image.start("keyserver"), other("edge"));
    await_log(&keyserver, "identity");
    stranger.kill();
    fs::remove_file(image.setup.path("image/state/edge/policy.toml")).unwrap();
    let _edge = Phoenix::spawn(&image.setup, image.command("edge"));
    let has_met = || image.setup.path("image/state/edge/policy.toml").exists().then_some(());
    eventually("the edge to meet its keyserver", has_met);
    keyserver.stop();
    await_log(&other("keyserver"), "the peer refused us");

    for path in ["'/dev/attestation/keys/_sgx_mrenclave'", "['a.pem', 'a/../../dev/attestation']"] {
        image.configure("", &format!("[provisioner.store]\netcd = 'https://a'\nca = {path}"));
        assert_contains(&run(&mut image.command("provisioner")).failure(2), "leads out");
    }
    image.configure("tenancy = 'keyserver'", "");
    assert_contains(&run(&mut image.command("edge")).failure(2), "must be \"shared\"");
    image.configure("", "");
    let config = image.read("host/phoenix.toml") + "outage = '7d'\n";
    image.setup.write("image/host/phoenix.toml", config);
    assert_contains(&run(&mut image.command("edge")).failure(2), "other keys or limits");
}

#[test]
fn the_manifests_allow_nothing_insecure_but_exitless_calls_when_asked() {
    let setup = Setup::new();
    let make = |flags: &[&str]| setup.run(&[&["image", "gramine", "phoenix.toml"], flags].concat());
    setup.write("phoenix.toml", "");
    assert_contains(&make(&["--out", "a"]).failure(2), "[time]");
    let key = format!("/{}=", "A".repeat(42));
    setup.write("phoenix.toml", format!("time.servers = {{ address = '[::1]:1', key = '{key}' }}"));
    assert_contains(&make(&["--out", "a", "--memory", "3GiB"]).failure(2), "power of two");
    assert_contains(&make(&["--out", "."]).failure(2), "not empty");
    for (out, flags, helpers) in [("a", &[][..], 0), ("b", &["--exitless", "--threads", "20"], 20)]
    {
        let made = make(&[&["--out", out], flags].concat());
        assert_contains(&made.stderr, "never been run under Gramine");
        made.success();
        let mut products = Vec::new();
        for name in ["keyserver", "edge", "provisioner", "selftest"] {
            let path = setup.path(&format!("{out}/{name}.manifest.template"));
            let text = fs::read_to_string(path).unwrap();
            let sgx = &text.parse::<Table>().unwrap()["sgx"];
            assert_eq!(sgx["insecure__rpc_thread_num"].as_integer(), Some(helpers));
            assert_eq!(
                (text.matches("insecure").count(), sgx["debug"].as_bool()),
                (1, Some(false))
            );
            assert!(!text.contains('@'), "{text}");
            products.extend(sgx["isvprodid"].as_integer());
        }
        assert_eq!(products, [1, 2, 3, 4]);
        let libraries = files_under(&setup.path(&format!("{out}/libraries")));
        assert!(libraries.iter().any(|it| it.ends_with("libgcc_s.so.1")), "{libraries:?}");
        assert!(!libraries.iter().any(|it| it.ends_with("libc.so.6")));
    }
}
