//! The guides in docs/replicas.md: moving to etcd, upgrading, backup and recovery.

use std::fs;

use fixtures::eventually;

use crate::harness::{Fleet, Load, Origin, Phoenix, admin, assert_contains, run};

fn origin() -> Origin {
    Origin::start(|x| x.reply(200, &[], "page"))
}

#[test]
fn a_fleet_rolls_to_a_new_build_and_back_with_one_owner_absent() {
    let (mut fleet, origin) = (Fleet::new(2, 2), origin());
    let Some(_etcd) = fleet.start_etcd(1) else { return };
    let (old, new) = (fleet.setup.clone(), fleet.setup.clone().copy_binary("new"));
    let (old_policy, new_policy) =
        (fs::read_to_string(old.path("policy.toml")).unwrap(), fleet.policy(&new, 2));
    let mut replicas = Vec::from([0, 1].map(|n| fleet.provisioner(n)));
    fleet.await_healthy(&replicas[0]);
    let (token, bob) = (fleet.token(), fleet.admit("bob", "b.test"));
    fleet.write_site("bob", "b.test", &origin, "bob", "");
    fleet.insist("bob", "site push bob.toml");

    // Bob's policy names the old build only, and he is not heard from again.
    old.write("new.toml", &new_policy).write("policy.toml", old_policy + &new_policy);
    let ann = fleet.admit("ann", "a.test");
    fleet.write_site("ann", "a.test", &origin, "ann", "");
    fleet.insist("ann", "site push ann.toml");
    fleet.init("operator");
    let check = old
        .command(&["fleet", "upgrade", "--check", "new.toml", "--state", "operator"])
        .output()
        .unwrap();
    let named = String::from_utf8(check.stdout).unwrap();
    assert!(!check.status.success() && named.contains(&bob) && !named.contains(&ann), "{named}");

    let steady = [fleet.edge(0, &token, "")];
    let visitors = ["a.test", "b.test"].map(|domain| fleet.visitor(&steady[0], domain));
    fleet.await_mark(&steady, "a.test", "ann");
    fleet.await_mark(&steady, "b.test", "bob");
    let load = visitors.iter().fold(Load::gentle(), |load, visitor| {
        load.on_open_connections(visitor).on_new_connections(visitor)
    });
    let mut rolled = fleet.edge(1, &token, "");
    fleet.await_mark([&rolled], "a.test", "ann");
    for (build, open) in [(&new, 1), (&old, 2)] {
        let there = Load::gentle().on_new_connections(&fleet.visitor(&rolled, "a.test"));
        for n in 0..2 {
            replicas.remove(0).stop();
            replicas.push(fleet.provisioner_of(build, n));
            fleet.await_healthy(&replicas[1]);
            fleet.await_open(n, open);
            // Whichever replica the operator dials.
            eventually("bob's site to show as locked on each new build", || {
                let locked = &fleet.json("operator", "fleet status")["locked"];
                let on_new = if open == 1 { n + 1 } else { 1 - n };
                let is_shown = locked[0]["owner"] == bob && locked[0]["replicas"] == on_new;
                (is_shown || on_new == 0).then_some(())
            });
        }
        assert_eq!(there.finish(), [""; 0]);
        rolled.stop();
        rolled = fleet.edge_of(build, 1, &token, "origin_networks = '127.0.0.0/8'");
        fleet.await_mark([&rolled], "a.test", "ann");
        let has_bobs = fleet.mark(&rolled, "b.test").is_some();
        assert_eq!(has_bobs, open == 2, "bob's key is for the old build");
    }
    assert_eq!(load.finish(), [""; 0]);
}

#[test]
fn a_store_that_is_put_back_is_refused_by_the_owner_and_the_edge_that_saw_the_newer_one() {
    let (fleet, origin) = (Fleet::new(1, 1), origin());
    let mut provisioner = fleet.provisioner(0);
    let edges = [fleet.edge(0, &fleet.token(), "")];
    fleet.admit("ann", "a.test");
    let (save, put_back) =
        (["provisioner0/provisioner/.", "copy"], ["copy/.", "provisioner0/provisioner"]);
    let mut restart_after = |copy: [&str; 2]| {
        provisioner.stop();
        run(fleet.setup.program("cp").arg("-a").args(copy)).success();
        provisioner = fleet.provisioner(0);
        // This counts the edge once it has dealt with all that the provisioner offers.
        eventually("the edge to join", || {
            (fleet.json("operator", "fleet drain edge0 --undo")["edges"] == 1).then_some(())
        });
    };
    let push = |mark| {
        fleet.write_site("ann", "a.test", &origin, mark, "");
        fleet.push("ann").success()
    };
    push("old");
    restart_after(save);
    push("new");
    restart_after(put_back);
    assert_contains(&fleet.run("ann", "site list").failure(1), "put back to an older state");
    assert_eq!(fleet.mark(&edges[0], "a.test").unwrap(), "new");
    assert_contains(&push("mended"), "version 3 is live");

    // A removal makes no new version, and is refused all the same.
    restart_after(save);
    fleet.run("ann", "site revoke a.test").success();
    restart_after(put_back);
    assert_eq!(fleet.mark(&edges[0], "a.test"), None);
    assert_contains(&fleet.run("ann", "site list").failure(1), "a site that you removed");
    assert_contains(&push("again"), "version 4 is live");
    assert_eq!(fleet.mark(&edges[0], "a.test").unwrap(), "again");
}

#[test]
fn a_move_to_etcd_keeps_everything_and_so_does_the_loss_of_a_replica_or_of_etcd() {
    let (mut fleet, origin) = (Fleet::new(2, 1), origin());
    let mut embedded = fleet.provisioner(0);
    let (token, ann) = (fleet.token(), fleet.admit("ann", "a.test"));
    let edge = fleet.edge(0, &token, "");
    fleet.write_site("ann", "a.test", &origin, "1", "");
    fleet.push("ann").success();
    fleet.run("operator", "fleet revoke --label retired").success();
    let decided = |fleet: &Fleet| {
        let status = fleet.json("operator", "fleet status");
        (status["owners"][&ann]["domains"].clone(), status["revocations"].clone())
    };
    let (before, visitor) = (decided(&fleet), fleet.visitor(&edge, "a.test"));
    let load = Load::gentle().on_new_connections(&visitor);

    embedded.stop();
    let Some(etcd) = fleet.start_etcd(1) else { return };
    let first = fleet.provisioner(0);
    fleet.await_healthy(&first);
    let second = fleet.provisioner(1);
    fleet.await_open(1, 1);

    // A push to a replica that has lost everything, while the other lives, makes no second state.
    second.kill();
    let silent = format!("silent    {}: ", fleet.replica(1));
    assert_contains(&fleet.run("operator", "fleet status").success(), &silent);
    fleet.destroy("provisioner1/provisioner");
    let second = fleet.provisioner(1);
    let only = format!("owner init --policy policy.toml --provisioner {}", fleet.replica(1));
    fleet.run("ann", &only).success();
    fleet.insist("ann", "site push ann.toml");
    let versions = |n| {
        let sites = fleet.await_open(n, 1);
        sites.iter().map(|site| site["version"].clone()).collect::<Vec<_>>()
    };
    eventually("one state", || (versions(0) == versions(1) && versions(0) != [1]).then_some(()));
    let stored = versions(0);

    etcd.into_iter().chain([first, second]).for_each(Phoenix::kill);
    ["etcd0", "provisioner0/provisioner"].into_iter().for_each(|lost| fleet.destroy(lost));
    let (_etcd, last) = (fleet.etcd_node(0), fleet.provisioner(1));
    fleet.await_healthy(&last);
    let _first = fleet.provisioner(0);
    assert_eq!((versions(0), decided(&fleet)), (stored, before));
    assert_eq!(load.finish(), [""; 0]);
    edge.kill();
    fleet.await_mark([&fleet.edge(0, &token, "")], "a.test", "1");
}

#[test]
fn a_snapshot_of_etcd_is_refused_by_a_replica_that_saw_more_and_restores_an_empty_one() {
    let (mut fleet, origin) = (Fleet::new(1, 1), origin());
    let Some(etcd) = fleet.start_etcd(1) else { return };
    let replica = fleet.provisioner(0);
    fleet.await_healthy(&replica);
    let token = fleet.token();
    fleet.admit("ann", "a.test");
    fleet.write_site("ann", "a.test", &origin, "1", "");
    fleet.insist("ann", "site push ann.toml");
    fleet.etcdctl(&["snapshot", "save", "backup"]);
    fleet.insist("ann", "site purge a.test --all");
    let edge = fleet.edge(0, &token, "");

    etcd.into_iter().for_each(Phoenix::kill);
    fleet.restore_etcd(0, "backup");
    let _etcd = fleet.etcd_node(0);
    eventually("the refusal", || replica.stderr().contains("to an older state").then_some(()));
    fleet.run("ann", "site list").failure(1);
    // A replica that cannot follow etcd may miss a revocation, so it renews no lease.
    eventually("the edge to be sent away", || {
        edge.stderr().contains("cut off from its store").then_some(())
    });
    assert_eq!(admin(&replica, "/healthz"), "cut off from the store\n");
    assert_eq!(fleet.mark(&edge, "a.test").unwrap(), "1");

    replica.kill();
    edge.kill();
    fleet.destroy("provisioner0/provisioner");
    let replica = fleet.provisioner(0);
    fleet.await_healthy(&replica);
    assert_contains(&fleet.run("ann", "site list").success(), "locked");
    fleet.insist("ann", "site push ann.toml");
    fleet.await_mark([&fleet.edge(0, &token, "")], "a.test", "1");
}

#[test]
fn a_copy_of_the_store_restores_a_provisioner_with_no_owner_at_hand() {
    let (fleet, origin) = (Fleet::new(1, 1), origin());
    let (mut provisioner, token) = (fleet.provisioner(0), fleet.token());
    fleet.admit("ann", "a.test");
    fleet.write_site("ann", "a.test", &origin, "1", "");
    fleet.push("ann").success();
    provisioner.stop();
    let store = "provisioner0/provisioner/store.redb";
    let backup = fs::read(fleet.setup.path(store)).unwrap();
    fleet.destroy("provisioner0/provisioner");
    fleet.setup.write(store, backup);
    let _provisioner = fleet.provisioner(0);
    assert_eq!(fleet.mark(&fleet.edge(0, &token, ""), "a.test").unwrap(), "1");
}
