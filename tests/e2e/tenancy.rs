//! Promise 6 under each kind of `tenancy`, and owners and workers that come and go under traffic.

use std::fs;
use std::net::SocketAddr;

use fixtures::{KeyType, Leaf, eventually};
use rustix::process::Signal;

use crate::harness::{
    Client, Fleet, Haystack, Http, Load, Origin, Pebble, Phoenix, Process, Request, Wire, admin,
    assert_contains, canary, files_under, site,
};
use crate::secrecy::traces_of;

/// An edge with the owners `ann` and `bob`, each of whom has the site `NAME.test`.
struct Stage {
    edge: Phoenix,
    _provisioner: Phoenix,
    fleet: Fleet,
    origin: Origin,
}

struct Owner {
    id: String,
    leaf: Leaf,
    visitor: Client,
    /// Those that the admission started.
    processes: Vec<Process>,
}

impl Stage {
    fn start(kind: &str) -> (Self, Owner, Owner) {
        let fleet = Fleet::new(1, 1);
        let origin = Origin::start(|x| x.reply(200, &["cache-control: max-age=600"], "page"));
        let provisioner = fleet.provisioner(0);
        let lines = format!("tenancy = '{kind}'\nhttp = '127.0.0.1:0'\ncache.disk = '64MiB'");
        let edge = fleet.edge(0, &fleet.token(), &lines);
        let stage = Self { edge, _provisioner: provisioner, fleet, origin };
        let (ann, bob) = (stage.admit("ann"), stage.admit("bob"));
        (stage, ann, bob)
    }

    /// Nothing here waits: when each command returns, its change must be in effect.
    fn admit(&self, who: &str) -> Owner {
        let (before, domain) = (self.processes(), format!("{who}.test"));
        let id = self.fleet.admit(who, &domain);
        let leaf = self.fleet.write_site(who, &domain, &self.origin, who, "");
        assert_contains(&self.fleet.push(who).success(), "is live on 1 edge\n");
        assert_eq!(self.fleet.mark(&self.edge, &domain).as_deref(), Some(who));
        let processes = self.processes().into_iter().filter(|it| !before.contains(it)).collect();
        Owner { id, leaf, visitor: self.fleet.visitor(&self.edge, &domain), processes }
    }

    fn processes(&self) -> Vec<Process> {
        self.edge.process().descendants()
    }

    /// Changes the edge's file, and says whether SIGHUP took it.
    fn reload(&self, old: &str, new: &str) -> bool {
        let text = fs::read_to_string(self.fleet.setup.path("edge0.toml")).unwrap();
        self.fleet.setup.write("edge0.toml", text.replace(old, new));
        self.edge.hang_up()
    }

    fn await_metric(&self, line: &str) {
        let line = format!("\nphoenix_{line}\n");
        eventually(&line, || admin(&self.edge, "/metrics").contains(&line).then_some(()));
    }

    fn cache_of(&self, owner: &Owner) -> std::path::PathBuf {
        self.fleet.setup.path(&format!("edge0/cache/{}", owner.id.replace("ed25519:", "owner-")))
    }
}

impl Owner {
    fn roles(&self) -> Vec<String> {
        let mut roles: Vec<_> = self.processes.iter().filter_map(|it| it.role()).collect();
        roles.sort();
        roles
    }

    fn process(&self, role: &str) -> Process {
        *self.processes.iter().find(|it| it.role().is_some_and(|it| it == role)).unwrap()
    }
}

/// What holds whatever the kind: `edges` is how many edge processes there are with two owners.
fn sites_stay_apart_while_owners_and_workers_change(kind: &str, roles: &[&str], edges: usize) {
    let (mut stage, ann, bob) = Stage::start(kind);
    assert_eq!(ann.roles(), roles);
    let open = Load::default().on_open_connections(&ann.visitor);
    let load = Load::default().on_new_connections(&ann.visitor);

    for owner in [&ann, &bob] {
        assert!(!owner.visitor.get("/same").is_hit() && owner.visitor.get("/same").is_hit());
    }
    stage.fleet.run("bob", "site purge bob.test --all").success();
    assert!(ann.visitor.get("/same").is_hit() && !bob.visitor.get("/same").is_hit());
    let misdirected = ann.visitor.connect(Http::H2).send(Request::get("/").host("bob.test"));
    assert_eq!(misdirected.status(), 421);
    assert_eq!(stage.fleet.mark(&stage.edge, "nobody.test"), None);
    let http: SocketAddr = stage.edge.line_after("phoenix: http on ").parse().unwrap();
    let moved = Wire::connect(http).send("GET /a HTTP/1.1\r\nhost: bob.test\r\n\r\n").response();
    let location = format!("https://bob.test:{}/a", stage.edge.address.port());
    assert_eq!(moved.header("location"), Some(location.as_str()));
    stage.await_metric("sites 2");
    assert_eq!(stage.fleet.json("operator", "fleet status")["edges"][0]["sites"], 2);

    assert!(stage.reload("workers = 1", "workers = 2"));
    stage.await_metric(&format!("workers {}", 2 * edges));
    let cat = stage.admit("cat");
    stage.fleet.run("operator", &format!("fleet admit {} --remove", bob.id)).success();
    assert_eq!(stage.fleet.mark(&stage.edge, "bob.test"), None);
    let is_gone = || !bob.processes.iter().any(|it| it.is_running());
    eventually("bob's processes to end", || is_gone().then_some(()));
    stage.fleet.run("operator", &format!("fleet admit {} --domain bob.test", cat.id)).success();
    stage.fleet.write_site("cat", "bob.test", &stage.origin, "cat", "");
    stage.fleet.push("cat").success();
    let inherited = bob.visitor.get("/same");
    assert!(inherited.header("x-mark") == Some("cat") && !inherited.is_hit());
    assert_eq!(load.finish(), [""; 0]);
    // A worker that retires closes its idle connections, so only the first worker's stay for this.
    assert!(stage.reload("workers = 2", "workers = 1"));
    stage.await_metric(&format!("workers {edges}"));
    assert_eq!(open.finish(), [""; 0]);

    assert_eq!(admin(&stage.edge, "/healthz"), "ok\n");
    stage.fleet.run("operator", "fleet drain edge0").success();
    assert_eq!(admin(&stage.edge, "/healthz"), "draining\n");
    let other = if kind == "shared" { "conclave" } else { "shared" };
    assert!(!stage.reload(&format!("'{kind}'"), &format!("'{other}'")));
    assert_contains(&stage.edge.stderr(), "`tenancy` changes only with a restart");
    let all = stage.processes();
    stage.edge.stop();
    assert!(!all.iter().any(|it| it.is_running()));

    let edge = stage.fleet.edge(0, &stage.fleet.token(), &format!("tenancy = '{kind}'"));
    eventually("ann's site", || stage.fleet.mark(&edge, "ann.test"));
}

#[test]
fn with_all_shared_sites_stay_apart_while_owners_and_workers_change() {
    sites_stay_apart_while_owners_and_workers_change("shared", &[], 1);
}

#[test]
fn with_a_keyserver_each_sites_stay_apart_while_owners_and_workers_change() {
    sites_stay_apart_while_owners_and_workers_change("keyserver", &["keyserver"], 1);
}

#[test]
fn with_a_conclave_each_sites_stay_apart_while_owners_and_workers_change() {
    sites_stay_apart_while_owners_and_workers_change("conclave", &["edge", "init", "keyserver"], 3);
}

#[test]
fn an_owners_key_is_in_their_own_keyserver_alone_and_a_conclave_keeps_their_plaintext_too() {
    if !fixtures::root("read a member's memory") {
        return;
    }
    for kind in ["keyserver", "conclave"] {
        let ((stage, ann, _bob), path) = (Stage::start(kind), canary());
        ann.visitor.get(&format!("/{path}")).ok();
        let (traces, mut with_key, mut with_path) =
            (traces_of(&ann.leaf, KeyType::P256), vec![], vec![]);
        for process in stage.processes().into_iter().chain([stage.edge.process()]) {
            let memory = Haystack::memory_of(process);
            with_key.extend(traces.iter().any(|trace| memory.holds(trace)).then_some(process));
            with_path.extend(memory.holds(&path).then_some(process));
        }
        assert_eq!(with_key, [ann.process("keyserver")], "{kind}");
        let edge = if kind == "conclave" { ann.process("edge") } else { stage.edge.member("edge") };
        assert_eq!(with_path, [edge], "{kind}");
    }
}

#[test]
fn freezing_or_killing_one_owners_processes_harms_no_other() {
    for kind in ["keyserver", "conclave"] {
        let (stage, ann, bob) = Stage::start(kind);
        let load =
            Load::default().on_open_connections(&ann.visitor).on_new_connections(&ann.visitor);
        bob.processes.iter().for_each(|process| process.freeze());
        std::thread::scope(|scope| {
            scope.spawn(|| bob.visitor.try_get("/"));
            stage.fleet.write_site("ann", "ann.test", &stage.origin, "second", "");
            stage.fleet.push("ann").success();
            assert_eq!(stage.fleet.mark(&stage.edge, "ann.test").unwrap(), "second");
            load.advance();
            bob.processes.iter().for_each(|process| process.signal(Signal::KILL));
        });
        eventually("bob's site to return", || stage.fleet.mark(&stage.edge, "bob.test"));
        assert_eq!(load.finish(), [""; 0], "{kind}");
        assert_eq!(admin(&stage.edge, "/healthz"), "ok\n");

        for owner in [&ann, &bob] {
            let has_files = || {
                stage.cache_of(owner).exists() && !files_under(&stage.cache_of(owner)).is_empty()
            };
            owner.visitor.get("/stored").ok();
            eventually("a file in the owner's own store", || has_files().then_some(()));
        }
        assert!(stage.reload("workers = 1", "workers = 1\nlimits.owners = 2"));
        let before = stage.processes().len();
        stage.fleet.admit("cat", "cat.test");
        assert_contains(&stage.edge.stderr(), "limits.owners is 2, so 1 more");
        assert!(stage.processes().len() <= before);
        stage.fleet.run("operator", &format!("fleet admit {} --remove", ann.id)).success();
        // A file that was still being written can keep the folder until the next change.
        eventually("ann's store to go", || {
            (stage.edge.hang_up() && !stage.cache_of(&ann).exists()).then_some(())
        });
        assert!(stage.cache_of(&bob).exists());
    }
}

#[test]
fn through_a_router_challenges_are_answered_and_the_origin_learns_the_visitor() {
    let (Some(pebble), origin) = (Pebble::start(), Origin::saying("hello")) else { return };
    let with = |domain, kind| {
        format!("{}{}challenges = '{kind}'\n", site(domain, &origin), pebble.table())
    };
    // The edge has fixed ports on the CA's address too, so that the router can be there first.
    let (ip, setup) = (pebble.ip, &pebble.setup);
    let table = |domains| {
        format!(
            "[router]\nlisten = '{ip}:24443'\nhttp = '{}'\nadmin = '127.0.0.1:0'\nworkers = 1\n\
             [[router.route]]\ndomains = {domains}\nto = '{ip}:25443'\nhttp = '{ip}:25080'\n",
            pebble.edge_http()
        )
    };
    setup.write("router.toml", table("['a.test', 'b.test']"));
    let mut router = Phoenix::start(setup, setup.command(&["router", "router.toml"]));
    let edge = format!(
        "[edge]\nlisten = '{ip}:25443'\nhttp = '{ip}:25080'\nworkers = 1\nproxy_protocol = '127.0.0.0/8'\n"
    );
    let sites = with("a.test", "http-01") + &with("b.test", "tls-alpn-01");
    let _edge = setup.write("phoenix.toml", edge + &sites).up_with(&["phoenix.toml"]);
    let [a, b] = ["a.test", "b.test"].map(|domain| pebble.visitor(domain));
    for visitor in [&a, &b] {
        assert_eq!(eventually("a certificate", || visitor.try_get("/").ok()).ok(), "hello");
    }

    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 77], 0)).into()).unwrap();
    socket.connect(&pebble.edge_http().into()).unwrap();
    let ask = "GET /.well-known/acme-challenge/theirs HTTP/1.1\r\nhost: a.test\r\n\r\n";
    assert_eq!(Wire::new(std::net::TcpStream::from(socket)).send(ask).response().status(), 301);
    assert_eq!(origin.last().header("x-forwarded-for"), Some("127.0.0.77"));

    let mut open = b.connect(Http::H2);
    setup.write("router.toml", table("[]"));
    assert!(!router.hang_up());
    assert_contains(&router.stderr(), "router.toml:8: this route needs `domains`");
    setup.write("router.toml", table("'a.test'"));
    assert!(router.hang_up());
    assert_contains(&format!("{:?}", b.try_get("/").err()), "UnrecognisedName");
    assert_eq!((a.get("/").ok(), open.get("/").ok()), ("hello".into(), "hello".into()));
    assert_contains(&admin(&router, "/metrics"), "{outcome=\"no_route\"} 1\n");
    drop(open);
    router.stop();
}

#[test]
fn a_routers_file_that_cannot_work_is_refused_with_its_line() {
    let setup = crate::harness::Setup::new();
    let route = "[[router.route]]\ndefault = true\ndomains = 'a.test'\nto = '127.0.0.1:1'\n";
    for (text, cause) in [
        (String::new(), "it has no [router] table"),
        ("[router]".into(), "needs a [[router.route]]"),
        (route.replace("to =", "too ="), "r.toml:4: unknown key `too`; did you mean `to`?"),
        (route.replace(":1'", "'"), "r.toml:4: \"127.0.0.1\" is not a known HOST:PORT"),
        (route.replace(":1'", ":8443'"), "r.toml:4: 127.0.0.1:8443 is the router itself"),
        (route.repeat(2), "r.toml:8: only one route can be the default"),
        (route.replace("true", "false").repeat(2), "r.toml:8: a.test is in an earlier route too"),
    ] {
        assert_contains(&setup.write("r.toml", text).run(&["router", "r.toml"]).failure(2), cause);
    }
}
