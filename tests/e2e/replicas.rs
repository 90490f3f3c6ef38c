//! Provisioners on a real etcd with TLS, which are killed, destroyed and upgraded under traffic.

use std::fs;

use fixtures::eventually;
use serde_json::Value;

use crate::harness::{Fleet, Load, Origin, Phoenix, assert_contains, canary, run};

fn origin() -> Origin {
    Origin::start(|x| x.reply(200, &[], "page"))
}

/// A push may fail while etcd elects a leader. Once one is acknowledged, it must stay.
fn push(fleet: &Fleet, who: &str) {
    eventually("a push", || {
        fleet
            .setup
            .command(&["site", "push", &format!("{who}.toml"), "--state", who])
            .output()
            .unwrap()
            .status
            .success()
            .then_some(())
    });
}

fn await_mark(fleet: &Fleet, edges: &[Phoenix], domain: &str, mark: &str) {
    for edge in edges {
        eventually(mark, || fleet.mark(edge, domain).filter(|served| served == mark));
    }
}

fn await_open(fleet: &Fleet, n: u16, sites: usize) {
    let replica = fleet.replica(n);
    fleet
        .run("operator", &format!("owner init --policy policy.toml --provisioner {replica}"))
        .success();
    eventually("the replica's keys", || {
        let status = fleet
            .setup
            .command(&["fleet", "status", "--json", "--state", "operator"])
            .output()
            .unwrap();
        let status: Value = serde_json::from_slice(&status.stdout).ok()?;
        (status["sites"].as_array()?.iter().filter(|site| site["state"] == "open").count() == sites)
            .then_some(())
    });
}

#[test]
fn no_acknowledged_change_and_no_request_is_lost_while_each_part_is_killed_in_turn() {
    let (mut fleet, origin, secret) = (Fleet::new(3, 3), origin(), canary());
    let mut embedded = fleet.provisioner(0);
    let token = fleet.token();
    let edges = [0, 1, 2].map(|n| fleet.edge(n, &token, ""));
    let ids = [fleet.admit("ann", "a.test"), fleet.admit("bob", "b.test")];
    fleet.write_site("ann", "a.test", &origin, "start", "");
    let leaf = fleet.write_site("bob", "b.test", &origin, &secret, "");
    ["ann", "bob"].into_iter().for_each(|who| push(&fleet, who));
    let load = edges.iter().fold(Load::default(), |load, edge| {
        load.on_open_connections(&fleet.visitor(edge, "a.test"))
    });

    // The move from the embedded store keeps everything.
    embedded.stop();
    let Some(mut etcd) = fleet.start_etcd() else { return };
    let mut replicas = Vec::from([0, 1, 2].map(|n| fleet.provisioner(n)));
    replicas.iter().for_each(|replica| fleet.await_healthy(replica));
    (0..3).for_each(|n| await_open(&fleet, n, 2));

    for n in 0..3 {
        drop((replicas.remove(0), etcd.remove(0)));
        let mark = format!("without-{n}");
        fleet.write_site("ann", "a.test", &origin, &mark, "");
        push(&fleet, "ann");
        await_mark(&fleet, &edges, "a.test", &mark);
        etcd.extend(fleet.etcd_node(n));
        replicas.push(fleet.provisioner(n));
        fleet.await_healthy(&replicas[2]);
    }
    await_mark(&fleet, &edges, "b.test", &secret);

    let stored = fleet.etcdctl(&["get", "--prefix", "phoenix/"]);
    let holds = |text: &[u8]| stored.windows(text.len()).any(|bytes| bytes == text);
    let key = secret::TlsKey::read_all(leaf.key_pem.as_bytes()).unwrap().remove(0);
    assert!(holds(ids[1].as_bytes()), "the search works");
    assert!(
        !holds(secret.as_bytes())
            && !holds(origin.url().as_bytes())
            && !holds(&key.as_ref().expose()[40..60])
    );
    assert_eq!(load.finish(), [""; 0]);

    // With all state destroyed, admission and a push by each owner restore service.
    drop((replicas, edges));
    fleet.etcdctl(&["del", "--prefix", "phoenix/"]);
    fleet.destroy("provisioner2/provisioner");
    let replica = fleet.provisioner(2);
    fleet.await_healthy(&replica);
    for (who, domain) in [("ann", "a.test"), ("bob", "b.test")] {
        fleet.admit(who, domain);
        push(&fleet, who);
    }
    let edges = [fleet.edge(0, &fleet.token(), "")];
    await_mark(&fleet, &edges, "a.test", "without-2");
    await_mark(&fleet, &edges, "b.test", &secret);
}

#[test]
fn a_fleet_rolls_to_a_new_build_and_back_with_one_owner_absent() {
    let (mut fleet, origin) = (Fleet::new(2, 2), origin());
    let Some(_etcd) = fleet.start_etcd() else { return };
    let (old, new) = (fleet.setup.clone(), fleet.setup.clone().copy_binary("new"));
    let (old_policy, new_policy) =
        (fs::read_to_string(old.path("policy.toml")).unwrap(), fleet.policy(&new, 2));
    let mut replicas = Vec::from([0, 1].map(|n| fleet.provisioner(n)));
    fleet.await_healthy(&replicas[0]);
    let (token, bob) = (fleet.token(), fleet.admit("bob", "b.test"));
    fleet.write_site("bob", "b.test", &origin, "bob", "");
    push(&fleet, "bob");

    // Bob's policy names the old build only, and he is not heard from again.
    old.write("new.toml", &new_policy).write("policy.toml", old_policy + &new_policy);
    let ann = fleet.admit("ann", "a.test");
    fleet.write_site("ann", "a.test", &origin, "ann", "");
    push(&fleet, "ann");
    fleet.init("operator");
    let check = old
        .command(&["fleet", "upgrade", "--check", "new.toml", "--state", "operator"])
        .output()
        .unwrap();
    let named = String::from_utf8(check.stdout).unwrap();
    assert!(!check.status.success() && named.contains(&bob) && !named.contains(&ann), "{named}");

    let steady = [fleet.edge(0, &token, "")];
    let visitors = ["a.test", "b.test"].map(|domain| fleet.visitor(&steady[0], domain));
    await_mark(&fleet, &steady, "a.test", "ann");
    await_mark(&fleet, &steady, "b.test", "bob");
    let load = visitors.iter().fold(Load::default(), Load::on_open_connections);
    for (build, open) in [(&new, 1), (&old, 2)] {
        for n in 0..2 {
            replicas.remove(0).stop();
            replicas.push(fleet.provisioner_of(build, n));
            fleet.await_healthy(&replicas[1]);
            await_open(&fleet, n, open);
        }
        let upgraded = [fleet.edge_of(build, 1, &token, "origin_networks = '127.0.0.0/8'")];
        await_mark(&fleet, &upgraded, "a.test", "ann");
        assert_eq!(
            fleet.mark(&upgraded[0], "b.test").is_some(),
            open == 2,
            "bob's key is for the old build"
        );
    }
    assert_eq!(load.finish(), [""; 0]);
}

#[test]
fn a_store_that_is_put_back_is_refused_by_the_owner_and_the_edge_that_saw_the_newer_one() {
    let (fleet, origin) = (Fleet::new(1, 1), origin());
    let mut provisioner = fleet.provisioner(0);
    let edges = [fleet.edge(0, &fleet.token(), "")];
    fleet.admit("ann", "a.test");
    for (mark, copy) in [
        ("old", ["provisioner0/provisioner/.", "copy"]),
        ("new", ["copy/.", "provisioner0/provisioner"]),
    ] {
        fleet.write_site("ann", "a.test", &origin, mark, "");
        push(&fleet, "ann");
        await_mark(&fleet, &edges, "a.test", mark);
        provisioner.stop();
        run(fleet.setup.program("cp").arg("-a").args(copy)).success();
        provisioner = fleet.provisioner(0);
    }
    assert_contains(&fleet.run("ann", "site list").failure(1), "put back to an older state");
    eventually("the edge to join", || {
        (fleet.json("operator", "fleet status")["edges"][0]["state"] == "serving").then_some(())
    });
    // This returns once the edge has dealt with all that the provisioner offers.
    fleet.run("operator", "fleet drain edge0 --undo").success();
    assert_eq!(fleet.mark(&edges[0], "a.test").unwrap(), "new");
    fleet.write_site("ann", "a.test", &origin, "mended", "");
    assert_contains(&fleet.push("ann").success(), "version 3 is live");
}
