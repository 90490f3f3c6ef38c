//! Promise 7, and what a compromised edge costs.

use fixtures::eventually;
use serde_json::json;

use crate::harness::{Fleet, Http, Origin, Request, assert_contains};

fn origin() -> Origin {
    Origin::start(|x| x.reply(200, &["cache-control: max-age=600"], "page"))
}

fn order(fleet: &Fleet, line: &str) -> String {
    fleet.run("operator", &format!("fleet {line}")).success()
}

fn is_told(fleet: &Fleet, who: &str, domain: &str) -> bool {
    fleet.run(who, &format!("site status {domain}")).success().contains("was compromised")
}

#[test]
fn a_revocation_ends_open_connections_and_resumed_sessions() {
    let (fleet, origin) = (Fleet::new(1, 1), origin());
    let _provisioner = fleet.provisioner(0);
    let token = fleet.json("operator", "fleet token");
    let edge = fleet.edge(0, token["token"].as_str().unwrap(), "");
    fleet.admit("ann", "a.test");
    fleet.write_site("ann", "a.test", &origin, "1", "");
    fleet.push("ann").success();
    let by_token = format!("fleet revoke --token {}", token["id"].as_str().unwrap());
    for (who, line) in [
        ("operator", "fleet revoke --edge edge0"),
        ("operator", &by_token),
        ("ann", "site revoke a.test"),
    ] {
        let visitor = fleet.visitor(&edge, "a.test");
        let (visit, open) = (visitor.returning(), Http::BOTH.map(|http| visitor.connect(http)));
        assert_eq!([visit(), visit()], [Some(false), Some(true)]);
        fleet.run(who, line).success();
        assert_eq!(visit(), None, "{line}");
        for mut open in open {
            assert!(!open.try_send(Request::get("/")).is_ok_and(|it| it.status() == 200), "{line}");
        }
        if who == "operator" {
            fleet.run(who, &format!("{line} --undo")).success();
        }
    }
}

#[test]
fn a_revoked_edge_that_stalls_holds_up_nobody() {
    let (fleet, origin) = (Fleet::new(1, 2), origin());
    let (_provisioner, token) = (fleet.provisioner(0), fleet.token());
    let edges = [0, 1].map(|n| fleet.edge(n, &token, ""));
    fleet.admit("ann", "a.test");
    edges[0].member("keyserver").freeze();
    assert_contains(&order(&fleet, "revoke --edge edge0"), "1 edge applied the change");
    fleet.write_site("ann", "a.test", &origin, "1", "");
    assert_contains(&fleet.push("ann").success(), "is live on 1 edge");
}

#[test]
fn a_compromise_ends_the_tickets_of_each_site_that_the_edge_ever_had_and_of_no_other() {
    let (fleet, origin) = (Fleet::new(1, 2), origin());
    let (_provisioner, token) = (fleet.provisioner(0), fleet.token());
    let kept = fleet.edge(0, &token, "labels = 'safe'");
    let mut broken = fleet.edge(1, &token, "labels = ['old', 'left']");
    // Ann's went there under a label that the edge has dropped, and Bob's under one that he has.
    let owners = [("ann", "a.test", "old"), ("bob", "b.test", "left"), ("cat", "c.test", "safe")];
    let ids = owners.map(|(who, domain, label)| {
        let id = fleet.init(who);
        order(&fleet, &format!("admit {id} --domain {domain} --label safe --label {label}"));
        fleet.write_site(who, domain, &origin, who, "");
        fleet.push(who).success();
        id
    });
    order(&fleet, &format!("admit {} --label safe", ids[1]));
    broken.stop();
    let _broken = fleet.edge(1, &token, "labels = 'new'");
    let visits = owners.map(|(_, domain, _)| fleet.visitor(&kept, domain).returning());
    let visit_all = || visits.each_ref().map(|visit| visit().unwrap());
    assert_eq!([visit_all(), visit_all()], [[false; 3], [true; 3]]);

    let done = fleet.json("operator", "fleet revoke --label new --compromised");
    assert_eq!(done["sites_with_new_secrets"], 2);
    assert_eq!(visit_all(), [false, false, true]);
    assert_eq!(owners.map(|(who, domain, _)| is_told(&fleet, who, domain)), [true, true, false]);
}

#[test]
fn a_locked_site_is_served_on_and_a_compromise_reaches_it_once_it_is_open() {
    let (fleet, origin) = (Fleet::new(1, 2), origin());
    let rebuilt = fleet.setup.clone().copy_binary("new");
    let old_policy = std::fs::read_to_string(fleet.setup.path("policy.toml")).unwrap();
    fleet.setup.write("policy.toml", old_policy + &fleet.policy(&rebuilt, 0));
    fleet.init("operator");
    let (mut provisioner, token) = (fleet.provisioner(0), fleet.token());
    let edges = [0, 1].map(|n| fleet.edge(n, &token, ""));
    fleet.admit("ann", "a.test");
    fleet.write_site("ann", "a.test", &origin, "1", "");
    fleet.push("ann").success();
    let visit = fleet.visitor(&edges[0], "a.test").returning();
    assert_eq!(visit(), Some(false));

    // Another build has another sealing key.
    provisioner.stop();
    let _provisioner = fleet.provisioner_of(&rebuilt, 0);
    eventually("both edges", || {
        let edges = fleet.json("operator", "fleet status")["edges"].clone();
        edges.as_array()?.iter().all(|edge| edge["state"] == "serving").then_some(())
    });
    assert_contains(&order(&fleet, "status"), "waits for a push");
    order(&fleet, "revoke --edge edge1 --compromised");
    assert_eq!(visit(), Some(true));
    eventually("the revocation", || fleet.mark(&edges[1], "a.test").is_none().then_some(()));

    fleet.push("ann").success();
    eventually("the notice", || is_told(&fleet, "ann", "a.test").then_some(()));
    eventually("new tickets", || (visit() == Some(false)).then_some(()));
    fleet.write_site("ann", "a.test", &origin, "2", "");
    fleet.push("ann").success();
    assert_eq!(fleet.json("ann", "site status a.test")["problems"], json!([]));
}
