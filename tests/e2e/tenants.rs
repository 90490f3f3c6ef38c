//! Promise 6: sites share an edge and nothing else.

use std::thread;

use fixtures::{Ca, KeyType};

use crate::harness::{Gate, Http, Origin, Request, Setup, assert_contains, closed_port, site};
use crate::tls::s_client;

fn cacheable(body: &'static str) -> Origin {
    Origin::start(move |x| x.reply(200, &["cache-control: max-age=600"], body))
}

#[test]
fn each_site_has_its_own_key_origin_and_cache_entries() {
    let (a, b) = (cacheable("a"), cacheable("b"));
    let phoenix = Setup::new().up(&(site("a.test", &a) + &site("b.test", &b)));
    for _ in 0..2 {
        assert_eq!(phoenix.visitor("a.test").get("/same").ok(), "a");
        assert_eq!(phoenix.visitor("b.test").get("/same").ok(), "b");
    }
    assert_eq!((a.requests().len(), b.requests().len()), (1, 1));
    let key = |domain| {
        let certificate = phoenix.visitor(domain).certificate();
        secret::Certificate::from_der(&certificate).unwrap().public_key().to_vec()
    };
    assert_ne!(key("a.test"), key("b.test"));
}

#[test]
fn a_connection_serves_the_other_hosts_of_its_site_and_answers_421_for_the_rest() {
    let (setup, ca, a, b) = (Setup::new(), Ca::generate(), cacheable("a"), cacheable("b"));
    // One certificate for both sites is what makes a browser reuse the connection.
    let shared =
        setup.write_leaf("both", &ca.issue(&["a.test", "*.a.test", "b.test"], KeyType::P256));
    let phoenix = setup.up(&format!(
        "[[site]]\ndomains = ['a.test', '*.a.test']\norigin = '{}'\n{shared}{}{shared}{}{shared}",
        a.url(),
        site("b.test", &b),
        site("own.a.test", &b),
    ));
    let visitor = |domain| phoenix.visitor(domain).trusting(&ca.pem());
    assert_eq!(visitor("b.test").get("/").ok(), "b");
    assert_eq!(visitor("own.a.test").get("/").ok(), "b");
    for http in Http::BOTH {
        let ask = |host| visitor("a.test").connect(http).send(Request::get("/").host(host));
        assert_eq!(ask("www.a.test").ok(), "a");
        assert_eq!(ask("WWW.A.test.:443").ok(), "a");
        // The wildcard covers own.a.test, but an exact name belongs to the site that lists it.
        for host in ["b.test", "own.a.test", "x.y.a.test", "nobody.test"] {
            assert_eq!(ask(host).status(), 421, "{host} over {http:?}");
        }
    }
}

#[test]
fn a_ticket_from_one_site_gets_a_full_handshake_at_another() {
    let (setup, ca, origin) = (Setup::new(), Ca::generate(), Origin::saying("hello"));
    let shared = setup.write_leaf("both", &ca.issue(&["a.test", "b.test"], KeyType::P256));
    setup.write("ca.pem", ca.pem());
    let phoenix =
        setup.up(&[site("a.test", &origin), site("b.test", &origin), String::new()].join(&shared));
    for version in ["-tls1_2", "-tls1_3"] {
        let visit = |domain, session| {
            s_client(&phoenix, domain, &format!("-CAfile ca.pem {version} {session} session.pem"))
        };
        let Some(_) = visit("a.test", "-sess_out") else { return };
        assert_contains(&visit("b.test", "-sess_in").unwrap(), "\nNew, ");
        assert_contains(&visit("a.test", "-sess_in").unwrap(), "\nReused, ");
    }
}

#[test]
fn a_domain_that_passes_to_another_site_inherits_no_cache_entry_and_no_ticket() {
    let origin = cacheable("page");
    let named = |name: &str| format!("{}name = '{name}'", site("localhost", &origin));
    let phoenix = Setup::new().up(&named("first"));
    phoenix.get("/").ok();
    assert!(phoenix.get("/").is_hit());
    let ticket = s_client(&phoenix, "localhost", "-CAfile state/ca.pem -sess_out session.pem");

    assert!(phoenix.reload(&named("second")));
    assert!(!phoenix.get("/").is_hit());
    if ticket.is_some() {
        let again = s_client(&phoenix, "localhost", "-CAfile state/ca.pem -sess_in session.pem");
        assert_contains(&again.unwrap(), "\nNew, ");
    }
}

#[test]
fn a_dead_or_hanging_origin_harms_no_other_site() {
    const WAITING: usize = 40;
    let (gate, (dead, _held), healthy) = (Gate::default(), closed_port(), Origin::saying("well"));
    let held_back = gate.clone();
    let hanging = Origin::start(move |x| {
        held_back.wait();
        x.reply(200, &[], "late");
    });
    let phoenix = Setup::new().up(&format!(
        "{}{}[[site]]\ndomains = 'dead.test'\norigin = 'http://{dead}'",
        site("healthy.test", &healthy),
        site("hanging.test", &hanging),
    ));
    thread::scope(|scope| {
        for index in 0..WAITING {
            let visitor = phoenix.visitor("hanging.test");
            scope.spawn(move || assert_eq!(visitor.get(&format!("/{index}")).ok(), "late"));
        }
        hanging.wait_for_requests(WAITING);
        for _ in 0..10 {
            assert_eq!(phoenix.visitor("dead.test").get("/").status(), 502);
            assert_eq!(phoenix.visitor("healthy.test").get("/").ok(), "well");
        }
        gate.open();
    });
}

#[test]
fn one_sites_limits_do_not_bind_another() {
    let origin = Origin::saying("taken");
    let sites = site("large.test", &origin) + &site("small.test", &origin) + "max_body = '1KiB'";
    let phoenix = Setup::new().up(&sites);
    let post =
        |domain| phoenix.visitor(domain).connect(Http::H2).send(Request::post("/", [0; 2048]));
    assert_eq!((post("small.test").status(), post("large.test").status()), (413, 200));
}
