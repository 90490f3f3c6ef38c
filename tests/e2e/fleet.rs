//! An operator, owners and edges, each with their own state, around one provisioner.

use std::net::TcpStream;
use std::path::Path;

use fixtures::eventually;
use serde_json::json;

use crate::harness::{
    Fleet, Http, Network, Origin, Phoenix, Request, Setup, admin, assert_contains,
};

fn origin() -> Origin {
    Origin::start(|x| x.reply(200, &["cache-control: max-age=600"], "page"))
}

#[test]
fn an_owner_pushes_compares_rolls_back_and_revokes() {
    let (fleet, origin) = (Fleet::new(1, 1), origin());
    let _provisioner = fleet.provisioner(0);
    let edge = fleet.edge(0, &fleet.token(), "");
    fleet.init("ann");
    fleet.write_site("ann", "a.test", &origin, "first", "");
    assert_contains(&fleet.push("ann").failure(1), "is not admitted here");
    fleet.admit("ann", "a.test");
    assert_contains(&fleet.push("ann").success(), "a.test: version 1 is live on 1 edge");
    assert_eq!(fleet.run("ann", "site diff ann.toml").success(), "a.test: unchanged\n");
    let first = fleet.visitor(&edge, "a.test").certificate();

    fleet.write_site("ann", "a.test", &origin, "second", "lease = '1h'");
    assert_contains(
        &fleet.run("ann", "site diff ann.toml").success(),
        "- lease = \"1d\"\n+ lease = \"1h\"",
    );
    fleet.push("ann").success();
    assert_eq!(fleet.mark(&edge, "a.test").unwrap(), "second");
    fleet.run("ann", "site rollback a.test").success();
    assert_eq!(fleet.mark(&edge, "a.test").unwrap(), "first");
    assert_eq!(fleet.visitor(&edge, "a.test").certificate(), first);

    let status = fleet.json("ann", "site status a.test");
    let pseudonym = status["edges"][0]["edge"].as_str().unwrap();
    assert!(status["version"] == 3 && !pseudonym.contains("edge0"), "{status}");
    let releases = fleet.run("ann", "site logs a.test --releases").success();
    assert_eq!(releases.matches(pseudonym).count(), 3, "{releases}");

    fleet.push("ann").success();
    let mut open = fleet.visitor(&edge, "a.test").connect(Http::H2);
    open.get("/").ok();
    fleet.run("ann", "site revoke a.test").success();
    assert!(!open.try_send(Request::get("/")).is_ok_and(|reply| reply.header("x-mark").is_some()));
    assert_eq!(fleet.mark(&edge, "a.test"), None);
    assert_contains(&fleet.push("ann").failure(1), "was revoked");
    assert_eq!(fleet.json("ann", "site list"), json!({ "sites": [] }));
}

#[test]
fn an_owner_cannot_touch_anothers_domain_and_inherits_nothing_when_granted_it() {
    let (fleet, origin) = (Fleet::new(1, 1), origin());
    let _provisioner = fleet.provisioner(0);
    let edge = fleet.edge(0, &fleet.token(), "");
    let (_, bob) = (fleet.admit("ann", "a.test"), fleet.admit("bob", "b.test"));
    for who in ["ann", "bob"] {
        fleet.write_site(who, "a.test", &origin, who, "");
    }
    fleet.push("ann").success();
    fleet.visitor(&edge, "a.test").get("/").ok();
    assert_contains(&fleet.push("bob").failure(1), "has not granted you a.test");
    for command in ["purge a.test --all", "revoke a.test", "logs a.test", "status a.test"] {
        assert_contains(
            &fleet.run("bob", &format!("site {command}")).failure(1),
            "no site of yours",
        );
    }
    assert_contains(
        &fleet.run("bob", &format!("fleet admit {bob} --domain a.test")).failure(1),
        "operator_key",
    );

    fleet.run("operator", &format!("fleet admit {bob} --domain a.test --sites 1")).success();
    assert_eq!(fleet.mark(&edge, "a.test"), None);
    assert_contains(
        &fleet.run("ann", "site status a.test").success(),
        "no longer grants you a.test",
    );
    fleet.push("bob").success();
    let reply = fleet.visitor(&edge, "a.test").get("/");
    assert!(reply.header("x-mark").unwrap() == "bob" && !reply.is_hit());
    fleet.write_site("bob", "b.test", &origin, "bob", "");
    assert_contains(&fleet.push("bob").failure(1), "allows you 1 sites");
}

#[test]
fn the_operator_places_drains_and_revokes_edges() {
    let (fleet, origin) = (Fleet::new(1, 2), origin());
    let (provisioner, ann) = (fleet.provisioner(0), fleet.init("ann"));
    let token = fleet.token();
    let edges = [fleet.edge(0, &token, "labels = 'eu'"), fleet.edge(1, &token, "labels = 'us'")];
    let serving = || edges.each_ref().map(|edge| fleet.mark(edge, "a.test").is_some());
    let order = |line: &str| fleet.run("operator", &format!("fleet {line}")).success();
    order(&format!("admit {ann} --domain a.test --label eu"));
    fleet.write_site("ann", "a.test", &origin, "1", "");
    fleet.push("ann").success();
    assert_eq!(serving(), [true, false]);
    order(&format!("admit {ann} --label eu --label us"));
    assert_eq!(serving(), [true, true]);

    order("drain edge1");
    assert_eq!(edges.each_ref().map(|edge| admin(edge, "/healthz") == "ok\n"), [true, false]);
    let identity = fleet.json("operator", "fleet status")["edges"][0]["identity"].clone();
    for (which, left) in [
        ("--label us".to_owned(), [true, false]),
        (format!("--measurement {}", identity.as_str().unwrap()), [false, true]),
        ("--below-version 1".to_owned(), [false, false]),
    ] {
        order(&format!("revoke {which}"));
        assert_eq!(serving(), left, "{which}");
        order(&format!("revoke {which} --undo"));
    }

    fleet.visitor(&edges[1], "a.test").get("/").ok();
    order("revoke --edge edge0 --compromised");
    assert!(!fleet.visitor(&edges[1], "a.test").get("/").is_hit(), "the cache has a new key");
    assert_eq!(serving(), [false, true]);
    assert_contains(&fleet.run("ann", "site status a.test").success(), "was compromised");
    fleet.write_site("ann", "a.test", &origin, "2", "");
    fleet.push("ann").success();
    assert_eq!(fleet.json("ann", "site status a.test")["problems"], json!([]));
    let page = admin(&provisioner, "/");
    for cell in ["<td>edge0<td>revoked", "<td>edge1<td>draining", "<td>a.test", "no protection"] {
        assert_contains(&page, cell);
    }
}

#[test]
fn audits_renew_a_lease_and_with_no_provisioner_it_ends() {
    let (fleet, origin) = (Fleet::new(1, 1), origin());
    let mut provisioner = fleet.provisioner(0);
    let edge = fleet.edge(0, &fleet.token(), "");
    fleet.admit("ann", "a.test");
    fleet.write_site("ann", "a.test", &origin, "1", "lease = '6s'");
    fleet.push("ann").success();
    let lease = || fleet.json("ann", "site status a.test")["edges"][0].clone();
    let first = lease();
    eventually("an audit after the first lease", || {
        (lease()["audited"].as_str() > first["lease_end"].as_str()).then_some(())
    });
    eventually("the site", || fleet.mark(&edge, "a.test"));

    provisioner.stop();
    eventually("the lease to end", || fleet.mark(&edge, "a.test").is_none().then_some(()));
    let _provisioner = fleet.provisioner(0);
    eventually("the site to return", || fleet.mark(&edge, "a.test"));
}

#[test]
fn an_owner_moves_to_a_new_machine_and_to_a_new_key() {
    let (fleet, origin) = (Fleet::new(1, 1), origin());
    let _provisioner = fleet.provisioner(0);
    let (edge, old) = (fleet.edge(0, &fleet.token(), ""), fleet.admit("ann", "a.test"));
    fleet.write_site("ann", "a.test", &origin, "1", "");
    fleet.push("ann").success();
    fleet.run("ann", "owner backup ann.backup").success();
    assert_contains(&fleet.run("ann", "owner backup ann.backup").failure(1), "File exists");
    assert_eq!(fleet.run("laptop", "owner restore ann.backup").success().trim(), old);

    assert_ne!(fleet.run("laptop", "owner rotate").success().trim(), old);
    assert_eq!(fleet.mark(&edge, "a.test").unwrap(), "1");
    assert_contains(&fleet.run("ann", "site list").failure(1), "is not admitted here");
    fleet.run("laptop", "site purge a.test --all").success();
}

#[test]
fn an_edge_needs_a_known_token_and_the_operators_word_for_origins_on_loopback() {
    let (fleet, origin) = (Fleet::new(1, 1), origin());
    let _provisioner = fleet.provisioner(0);
    fleet.admit("ann", "a.test");
    fleet.write_site("ann", "a.test", &origin, "1", "");
    assert_contains(&fleet.push("ann").success(), "no edge serves it yet");
    let edge = fleet.edge_of(&fleet.setup, 0, &fleet.token(), "");
    assert_eq!(fleet.visitor(&edge, "a.test").get("/").status(), 502);
    assert!(origin.requests().is_empty());

    let (replica, token) = (fleet.replica(0), format!("phoenix-join-1{}", "0".repeat(64)));
    let table = format!(
        "[edge]\nplatform = 'sim'\nlisten = '127.0.0.1:0'\nprovisioners = '{replica}'\njoin_token = '{token}'"
    );
    let command = fleet.setup.write("stranger.toml", table).command(&[
        "edge",
        "stranger.toml",
        "--state",
        "stranger",
    ]);
    let stranger = Phoenix::spawn(&fleet.setup, command);
    eventually("the refusal", || {
        stranger.stderr().contains("its join token is not known").then_some(())
    });
}

#[test]
fn up_keeps_a_pushed_site_through_a_reload_and_a_new_build() {
    let origin = origin();
    let mut phoenix = Phoenix::proxy(&origin);
    let setup = phoenix.setup.clone();
    setup.write("more.toml", crate::harness::site("more.test", &origin));
    setup.run(&["site", "push", "more.toml", "--state", "state"]).success();
    assert!(phoenix.reload(&crate::harness::site("localhost", &origin)));
    phoenix.visitor("more.test").get("/").ok();
    setup.run(&["site", "revoke", "localhost", "--state", "state"]).success();
    assert!(phoenix.reload(&crate::harness::site("localhost", &origin)), "with a new local key");
    phoenix.stop();
    setup.copy_binary("rebuilt").up_with(&["phoenix.toml"]).visitor("more.test").get("/").ok();
}

#[test]
fn an_edge_serves_another_fleet_within_its_domains_and_never_under_a_name_of_the_first() {
    let (first, other, origin) = (Fleet::new(1, 2), Fleet::new(1, 0), origin());
    let policy = |fleet: &Fleet| std::fs::read_to_string(fleet.setup.path("policy.toml")).unwrap();
    other.setup.write("policy.toml", policy(&other) + &policy(&first));
    let _provisioners = [first.provisioner(0), other.provisioner(0)];
    let (tokens, replica) = ([first.token(), other.token()], other.replica(0));
    let edges = [(0, ""), (1, ", domains = 'b.test'")].map(|(n, bound)| {
        let table = format!("provisioners = '{replica}', join_token = '{}'{bound}", tokens[1]);
        first.edge(n, &tokens[0], &format!("other_fleets = [{{ {table} }}]"))
    });
    eventually("both edges in both fleets", || {
        let edges =
            |fleet: &Fleet| fleet.json("operator", "fleet drain edge0 --undo")["edges"] == 2;
        let known =
            |fleet: &Fleet| fleet.run("operator", "fleet status").success().contains("edge0");
        [&first, &other].into_iter().all(|fleet| known(fleet) && edges(fleet)).then_some(())
    });
    first.admit("ann", "a.test");
    other.admit("bob", "test");
    let served = |domain| edges.each_ref().map(|edge| other.mark(edge, domain).is_some());
    let push = |domain| {
        other.write_site("bob", domain, &origin, "bob", "");
        other.push("bob")
    };
    assert_contains(&push("www.b.test").success(), "is live on 2 edges");
    assert_eq!(served("www.b.test"), [true, true]);
    assert_contains(&push("www.a.test").failure(1), "does not let this fleet serve www.a.test");
    assert_eq!(served("www.a.test"), [true, false]);

    // The first fleet's name comes first, though it came later and is only a wildcard.
    first.write_site("ann", "*.a.test", &origin, "ann", "");
    first.push("ann").success();
    assert!(edges.iter().all(|edge| first.mark(edge, "www.a.test").unwrap() == "ann"));
    push("www.a.test").failure(1);
    assert_contains(&other.run("bob", "site status www.a.test").success(), "for its own fleet");
    assert_eq!(served("www.a.test"), [false, false]);

    other.run("operator", "fleet revoke --edge edge0").success();
    assert_eq!(served("www.b.test"), [false, true]);
    assert_eq!(first.mark(&edges[0], "www.a.test").unwrap(), "ann");
}

#[test]
fn with_more_links_than_descriptors_a_provisioner_sheds_load_and_names_the_limit() {
    let fleet = Fleet::new(1, 0);
    fleet.provisioner(0).stop();
    let mut command = fleet.setup.program("sh");
    let script = r#"ulimit -n 100 && exec "$0" provisioner provisioner0.toml --state provisioner0"#;
    command.args(["-c", script, env!("CARGO_BIN_EXE_phoenix")]);
    let provisioner = Phoenix::start(&fleet.setup, command);
    let silent: Vec<_> = (0..150).map(|_| TcpStream::connect(fleet.replica(0)).unwrap()).collect();
    eventually("the log", || {
        provisioner.stderr().contains("limit of 100 open files").then_some(())
    });
    assert_eq!(admin(&provisioner, "/healthz"), "ok\n");
    drop(silent);
    fleet.insist("operator", "fleet token");
}

/// On a network of its own, since the guide uses the default ports.
#[test]
fn the_commands_of_the_first_fleet_work_as_the_guide_gives_them() {
    let (Some(_network), setup) = (Network::new(&[]), Setup::new()) else { return };
    let blocks = include_str!("../../docs/fleet.md").split("```sh\n").skip(1);
    let blocks = blocks.map(|rest| rest.split_once("```").unwrap().0).take(2).collect::<String>();
    let owner = secret::Signer::generate().public_key().to_string();
    // A reader waits for each server's ready line.
    let script = blocks
        .replace(" &\n", " > ready &\nuntil grep -qs ready ready; do sleep 0.05; done; rm ready\n")
        .replace("OWNER_ID", &owner);
    let folder = Path::new(env!("CARGO_BIN_EXE_phoenix")).parent().unwrap().display();
    let mut shell = setup.program("sh");
    shell.args(["-ec", &format!("PATH='{folder}':$PATH\n{script}echo the end.\nwait")]);
    let shell = Phoenix::spawn(&setup, shell);
    shell.line_after("the end");
    for words in ["  serving  ", &format!("{owner}  sites 0  example.com")] {
        assert_contains(&shell.stdout(), words);
    }
}
