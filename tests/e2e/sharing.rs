//! One certificate for several owners, from Pebble with real validation.

use fixtures::eventually;
use secret::Certificate;
use serde_json::json;

use crate::harness::{Client, Fleet, Haystack, Load, Pebble, Phoenix, assert_contains};

/// Ann proves her name over HTTP, and Bob his wildcard through his own webhook.
#[test]
fn owners_share_a_certificate_once_all_have_signed_and_only_where_all_their_policies_agree() {
    let (Some(pebble), mut fleet) = (Pebble::start(), Fleet::new(2, 2)) else { return };
    let Some(_etcd) = fleet.start_etcd(1) else { return };
    fleet.store += "\nacme_networks = '127.0.0.0/8'";
    let (provisioner, webhook) = (fleet.provisioner(0), pebble.webhook());
    fleet.await_healthy(&provisioner);
    let (token, http) = (fleet.token(), format!("http = '{}'", pebble.edge_http()));
    let edges = [fleet.edge(0, &token, &http), fleet.edge(1, &token, "")];
    let visitor = |n: usize, name| Client::new(edges[n].address, name).trusting(&pebble.root());
    let (ann, bob) = (fleet.admit("ann", "a.test"), fleet.admit("bob", "b.test"));
    let acme = format!("{}shared = {{ '{ann}' = 'a.test', '{bob}' = '*.b.test' }}", pebble.table());
    let dns =
        format!("webhook = 'https://{}/dns', key_file = 'token', wait = '0s'", webhook.address);
    let bobs =
        |lines| format!("[[site]]\ndomains = '*.b.test'\n{lines}\n{acme}\ndns = {{ {dns} }}");
    let anns = format!("[[site]]\ndomains = 'a.test'\n{acme}\nchallenges = 'http-01'");
    fleet.setup.write("acme-ca.pem", pebble.server_ca.pem()).write("token", "t");
    fleet.setup.write("ann.toml", anns).write("bob.toml", bobs(""));

    fleet.push("ann").success();
    let own = visitor(0, "a.test").new_certificate(None);
    assert_eq!(names(&own), ["a.test"]);
    assert_eq!(fleet.json("ann", "site status a.test")["shared"]["unsigned"], json!(["*.b.test"]));
    let load = Load::gentle().on_new_connections(&visitor(0, "a.test"));

    fleet.push("bob").success();
    let shared = visitor(0, "www.b.test").new_certificate(None);
    assert_eq!(names(&shared), ["*.b.test", "a.test"]);
    assert_eq!(visitor(1, "a.test").new_certificate(Some(&own)), shared);
    assert_contains(&fleet.run("ann", "site status a.test").success(), "in place of its own");
    let [anns, bobs_caa] = [("ann", "a.test"), ("bob", "x.b.test")]
        .map(|(who, domain)| fleet.json(who, &format!("site caa {domain}")));
    assert!(anns["group_account"].is_string() && anns["account"] != bobs_caa["account"]);
    assert_eq!(anns["group_account"], bobs_caa["group_account"]);
    assert_ne!(anns["group_account"], anns["account"]);
    assert_eq!((anns["records"].as_array().unwrap().len(), pebble.issued()), (2, 2));

    // Bob stops trusting the second edge and the second replica. Ann does not.
    let policy =
        |host| std::fs::read_to_string(fleet.setup.path(host).join("policy.toml")).unwrap();
    fleet.setup.write("narrow.toml", policy("provisioner0") + &policy("edge0"));
    fleet.setup.write("bob.toml", bobs("policy = 'narrow.toml'"));
    let load = load.on_new_connections(&visitor(0, "www.b.test"));
    assert_contains(&fleet.push("bob").failure(1), "policy refuses a conclave");
    assert_eq!(visitor(1, "a.test").certificate(), own.der());
    let narrow = visitor(0, "a.test").new_certificate(Some(&shared));
    assert!(narrow.public_key() != shared.public_key() && names(&narrow) == names(&shared));
    assert_eq!(visitor(1, "a.test").certificate(), own.der());
    let second = fleet.provisioner(1);
    fleet.await_open(1, 1);
    if fixtures::root("read a member's memory") {
        // A private key is stored with its public half.
        let has =
            |it: &Phoenix, role| Haystack::memory_of(it.member(role)).holds(narrow.public_key());
        assert_eq!([&provisioner, &second].map(|it| has(it, "provisioner")), [true, false]);
        assert_eq!(edges.each_ref().map(|it| has(it, "keyserver")), [true, false]);
    }
    second.kill();

    provisioner.kill();
    let provisioner = fleet.provisioner(0);
    fleet.await_healthy(&provisioner);
    eventually("both edges", || {
        let status = fleet.json("ann", "site status a.test");
        (status["edges"].as_array()?.len() == 2).then_some(())
    });
    assert_eq!(fleet.json("bob", "site status x.b.test")["shared"]["served"], true);
    assert_eq!(pebble.issued(), 3);

    fleet.run("operator", "fleet revoke --edge edge1 --compromised").success();
    let replaced = visitor(0, "a.test").new_certificate(Some(&narrow));
    let states = ["Revoked", "Revoked", "Revoked", "Valid", "Valid"];
    eventually("the revocations", || (pebble.states() == states).then_some(()));

    // Bob has no certificate of his own, so the shared one serves until he has.
    let load = {
        assert_eq!(load.finish(), [""; 0]);
        Load::gentle().on_new_connections(&visitor(0, "www.b.test"))
    };
    fleet.run("ann", "site remove a.test").success();
    assert_eq!(names(&visitor(0, "www.b.test").new_certificate(Some(&replaced))), ["*.b.test"]);
    assert_eq!(load.finish(), [""; 0]);
}

#[test]
fn a_list_counts_only_if_each_name_is_signed_by_the_owner_that_it_names() {
    let (Some(pebble), mut fleet) = (Pebble::start(), Fleet::new(1, 1)) else { return };
    fleet.store += "acme_networks = '127.0.0.0/8'";
    let _provisioner = fleet.provisioner(0);
    let edge = fleet.edge(0, &fleet.token(), &format!("http = '{}'", pebble.edge_http()));
    let [ann, bob, eve] = ["ann", "bob", "eve"].map(|who| fleet.init(who));
    fleet.setup.write("acme-ca.pem", pebble.server_ca.pem());
    let list = format!("shared = {{ '{ann}' = 'a.test', '{bob}' = 'b.test' }}");
    let visitor = |domain| Client::new(edge.address, domain).trusting(&pebble.root());
    let grant_and_push = |who: &str, id: &str, domain: &str| {
        fleet.run("operator", &format!("fleet admit {id} --domain {domain}")).success();
        let acme = format!("{}challenges = 'http-01'\n{list}", pebble.table());
        fleet
            .setup
            .write(&format!("{who}.toml"), format!("[[site]]\ndomains = '{domain}'\n{acme}"));
        fleet.push(who).success();
    };
    grant_and_push("ann", &ann, "a.test");
    grant_and_push("eve", &eve, "b.test");
    let [anns, eves] = ["a.test", "b.test"].map(|domain| visitor(domain).new_certificate(None));
    assert_eq!([names(&anns), names(&eves)], [["a.test"], ["b.test"]]);
    assert_contains(&fleet.run("eve", "site status b.test").success(), "owners push b.test with");

    // Eve's site stays in the store while the listed owners make their group.
    grant_and_push("bob", &bob, "b.test");
    let shared = visitor("a.test").new_certificate(Some(&anns));
    assert_eq!(names(&shared), ["a.test", "b.test"]);
    grant_and_push("eve", &eve, "b.test");
    assert_eq!(visitor("b.test").certificate(), eves.der());
    fleet.run("eve", "site remove b.test").success();
    let status = fleet.json("ann", "site status a.test");
    assert!(status["shared"]["acme"]["expires"].is_string(), "{status}");
    assert_eq!((visitor("a.test").certificate(), pebble.issued()), (shared.der(), 3));
}

fn names(certificate: &Certificate) -> Vec<&str> {
    let mut names: Vec<_> = certificate.names().iter().map(|name| name.as_str()).collect();
    names.sort_unstable();
    names
}
