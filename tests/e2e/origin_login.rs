//! Origins that admit only edges with the site's client certificate.

use fixtures::{Ca, KeyType};

use crate::harness::{Haystack, Origin, Setup, site};
use crate::secrecy::traces_of;

fn admitting(ca: &Ca, clients: &str) -> Origin {
    let leaf = ca.issue(&["127.0.0.1"], KeyType::P256);
    Origin::options().mutual_tls(&leaf, clients).start(|x| x.reply(200, &[], "welcome"))
}

#[test]
fn the_printed_ca_admits_that_sites_edges_and_no_others_across_restarts() {
    let (setup, ca) = (Setup::new(), Ca::generate());
    let mut first =
        setup.write("ca.pem", ca.pem()).up("[[site]]\ndomains = ['a.test', 'www.a.test']");
    let state = setup.state();
    let printed =
        setup.run(&["site", "origin-ca", "www.a.test", "--state", state.to_str().unwrap()]);
    first.stop();
    let origin = admitting(&ca, &printed.stdout);

    let table = |domain, more| site(domain, &origin) + "origin_ca = 'ca.pem'\n" + more;
    let issued = "client_cert = true\n";
    let phoenix =
        setup.up(&(table("a.test", issued) + &table("b.test", issued) + &table("c.test", "")));
    assert_eq!(phoenix.visitor("a.test").get("/").ok(), "welcome");
    assert_eq!(phoenix.visitor("b.test").get("/").status(), 502);
    assert_eq!(phoenix.visitor("c.test").get("/").status(), 502);
    assert_eq!(origin.requests().len(), 1);
}

#[test]
fn an_owners_own_client_key_works_and_never_reaches_the_edge() {
    let (setup, ca) = (Setup::new(), Ca::generate());
    let (origin, leaf) = (admitting(&ca, &ca.pem()), ca.issue(&["edge.test"], KeyType::Rsa2048));
    setup.write("ca.pem", ca.pem()).write("c.pem", &leaf.cert_pem).write("k.pem", &leaf.key_pem);
    let keys = "origin_ca = 'ca.pem'\nclient_cert = 'c.pem'\nclient_key = 'k.pem'";
    let phoenix = setup.up(&(site("localhost", &origin) + keys));
    assert_eq!(phoenix.get("/").ok(), "welcome");

    if fixtures::root("read a member's memory") {
        let holds_key = |role| {
            let memory = Haystack::memory_of(phoenix.member(role));
            traces_of(&leaf, KeyType::Rsa2048).iter().any(|trace| memory.holds(trace))
        };
        assert!(holds_key("keyserver") && !holds_key("edge"));
    }
}
