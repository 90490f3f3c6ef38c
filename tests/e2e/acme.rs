//! Managed certificates, from Pebble with real validation.

use std::fs;

use fixtures::{Ca, KeyType, eventually};
use serde_json::json;

use crate::harness::{
    Client, Fleet, Haystack, Http, Load, Origin, Pebble, Phoenix, Request, Wire, assert_contains,
    canary, files_under, site,
};

/// 32 bytes each, in base64.
const KEY: &str = "YSBrZXkgZm9yIHRlc3RzLCBhbmQgbm90aGluZyBlbHM=";
const WRONG_KEY: &str = "YW5vdGhlciBrZXksIHdoaWNoIGlzIG5vdCB0aGUgb24=";

fn site_command(phoenix: &Phoenix, arguments: &[&str]) -> String {
    phoenix.setup.run(&[&["site"], arguments, &["--state", "state"]].concat()).success()
}

#[track_caller]
fn await_status(phoenix: &Phoenix, words: &str) -> String {
    let mut status = String::new();
    eventually(&format!("a status with {words:?}"), || {
        let before = std::mem::replace(&mut status, site_command(phoenix, &["status", "a.test"]));
        if status != before {
            eprintln!("{status}");
        }
        status.contains(words).then_some(())
    });
    status
}

fn wildcard_site() -> &'static str {
    "[[site]]\ndomains = ['a.test', '*.a.test']\n"
}

#[test]
fn edges_answer_each_kind_of_challenge_and_a_restart_orders_nothing() {
    let (Some(pebble), origin) = (Pebble::start(), Origin::saying("hello")) else { return };
    let with = |domain, kind| {
        format!("{}{}challenges = '{kind}'\n", site(domain, &origin), pebble.table())
    };
    let sites = with("a.test", "http-01") + &with("b.test", "tls-alpn-01");
    let mut phoenix = pebble.up(&sites);
    let visitors = ["a.test", "b.test"].map(|domain| pebble.visitor(domain));
    let first = visitors.each_ref().map(|visitor| visitor.new_certificate(None));
    assert!(origin.requests().is_empty());
    assert_eq!(visitors[1].get("/").ok(), "hello");

    phoenix.stop();
    let phoenix = pebble.up(&sites);
    assert_eq!(visitors.each_ref().map(Client::certificate), first.each_ref().map(|it| it.der()));
    await_status(&phoenix, "to be renewed");
    assert_eq!(pebble.issued(), 2);
}

#[test]
fn when_one_kind_of_challenge_fails_the_next_is_tried_at_once() {
    let Some(pebble) = Pebble::start() else { return };
    let webhook = Origin::options().address(&format!("{}:0", pebble.ip)).tls(&pebble.server_leaf());
    let webhook = webhook.start(|exchange| exchange.reply(200, &[], "I did nothing"));
    pebble.setup.write("token", "t");
    let _phoenix = pebble.up(&format!(
        "[[site]]\ndomains = 'a.test'\n{}challenges = ['dns-01', 'http-01']\n\
         dns = {{ webhook = 'https://{}', key_file = 'token', wait = '0s' }}",
        pebble.table(),
        webhook.address
    ));
    pebble.visitor("a.test").new_certificate(None);
    assert_eq!(webhook.requests().len(), 2);
}

#[test]
fn a_wildcard_is_proved_through_a_webhook_whose_token_stays_in_the_provisioner() {
    let Some(pebble) = Pebble::start() else { return };
    let (token, webhook) = (canary(), pebble.webhook());
    pebble.setup.write("token", format!("{token}\n"));
    let phoenix = pebble.up(&format!(
        "{}{}dns = {{ webhook = 'https://{}/dns', key_file = 'token', wait = '0s' }}",
        wildcard_site(),
        pebble.table(),
        webhook.address
    ));
    pebble.visitor("any.a.test").new_certificate(None);

    let calls = webhook.requests();
    let paths: Vec<_> = calls.iter().map(|call| call.target()).collect();
    assert_eq!(paths, ["/dns/present", "/dns/present", "/dns/cleanup", "/dns/cleanup"]);
    assert_eq!(calls[0].header("authorization"), Some(&*format!("Bearer {token}")));
    assert!(!Haystack::files(files_under(&pebble.setup.state())).holds(&token));
    if fixtures::root("reading a member's memory") {
        let holds = |role| Haystack::memory_of(phoenix.member(role)).holds(&token);
        assert_eq!(["provisioner", "keyserver", "edge"].map(holds), [true, false, false]);
    }
}

#[test]
fn a_wildcard_is_proved_by_a_signed_dns_update_once_the_key_is_right() {
    let Some(pebble) = Pebble::start_with_knot(KEY) else { return };
    let sites = format!(
        "{}{}[site.acme.dns]\nserver = '{}'\nzone = 'a.test'\nkey_name = 'Update.'\n\
         algorithm = 'hmac-sha512'\nkey_file = 'tsig'\nwait = '0s'\n",
        wildcard_site(),
        pebble.table(),
        pebble.dns_address()
    );
    pebble.setup.write("tsig", WRONG_KEY);
    let phoenix = pebble.up(&sites);
    await_status(&phoenix, "the key is wrong (BADSIG)");
    pebble.setup.write("tsig", KEY);
    assert!(phoenix.reload(&sites));
    pebble.visitor("any.a.test").new_certificate(None);
    // Knot raises the zone's serial for each update that changes it: two records, in and out.
    eventually("the records to be gone", || {
        let zone = fs::read_to_string(pebble.setup.path("knot/a.test.zone")).ok()?;
        (zone.contains(" 5 60 60 600 1") && !zone.contains("TXT")).then_some(())
    });
}

#[test]
fn an_upload_serves_without_a_gap_until_the_ca_accepts_the_account() {
    let binding = json!({
        "externalAccountBindingRequired": true,
        "externalAccountMACKeys": { "me": KEY.trim_end_matches('=') },
    });
    let (Some(pebble), old_ca) = (Pebble::start_with(binding), Ca::generate()) else { return };
    let origin = Origin::saying("hello");
    let upload = pebble.setup.write_leaf("old", &old_ca.issue(&["a.test"], KeyType::P256));
    let sites = format!(
        "{}{upload}{}contact = 'me@a.test'\neab = {{ id = 'me', key_file = 'eab' }}\n",
        site("a.test", &origin),
        pebble.table()
    );
    pebble.setup.write("eab", WRONG_KEY);
    let phoenix = pebble.up(&sites);
    await_status(&phoenix, "attempt 1 failed");
    assert!(!phoenix.stderr().contains("unauthorized"), "the cause is not for the host");

    let either = pebble.visitor("a.test").trusting(&old_ca.pem());
    assert_eq!(either.get("/").ok(), "hello");
    let load = Load::default().on_new_connections(&either);
    pebble.setup.write("eab", KEY);
    assert!(phoenix.reload(&sites));
    pebble.visitor("a.test").new_certificate(None);
    load.advance();
    assert_eq!(load.finish(), [""; 0]);
    assert!(!site_command(&phoenix, &["status", "a.test"]).contains("failed"));
}

#[test]
fn the_cas_advice_renews_one_certificate_and_leaves_the_other() {
    let (Some(pebble), origin) = (Pebble::start(), Origin::saying("")) else { return };
    let sites = ["a.test", "b.test"].map(|name| site(name, &origin) + &pebble.table()).concat();
    let phoenix = pebble.up(&sites);
    let [a, b] = ["a.test", "b.test"].map(|domain| pebble.visitor(domain));
    let (old, other) = (a.new_certificate(None), b.new_certificate(None));

    let window = json!({ "start": "2020-01-01T00:00:00Z", "end": "2020-01-02T00:00:00Z" });
    let advice = json!({ "suggestedWindow": window }).to_string();
    let body = json!({ "Certificate": old.to_pem(), "ARIResponse": advice }).to_string();
    pebble.manage(Request::post("/set-renewal-info/", body)).ok();
    // The CA is asked again after a push, or else in six hours.
    assert!(phoenix.reload(&sites));
    assert_ne!(a.new_certificate(Some(&old)).public_key(), old.public_key());
    assert_eq!(b.certificate(), other.der());
    assert_eq!(pebble.issued(), 3);
    assert_contains(&pebble.log(), "is a replacement of");
}

#[test]
fn a_failed_order_keeps_the_old_certificate_and_shows_in_the_status() {
    let Some(mut pebble) = Pebble::start() else { return };
    let sites = |domains| format!("[[site]]\ndomains = {domains}\n{}", pebble.table());
    let (one, two) = (sites("'a.test'"), sites("['a.test', 'b.test']"));
    let (phoenix, visitor) = (pebble.up(&one), pebble.visitor("a.test"));
    let old = visitor.new_certificate(None);
    pebble.stop_ca();
    assert!(phoenix.reload(&two));
    assert_contains(&await_status(&phoenix, "attempt 1 failed"), "could not connect");
    assert_eq!(visitor.certificate(), old.der());

    let revoked = phoenix.setup.run(&["site", "revoke", "a.test", "--state", "state"]);
    assert_contains(&revoked.failure(1), "is removed, but its CA has not revoked it");
    assert!(visitor.try_handshake(Http::H1).is_err());
}

#[test]
fn a_ca_whose_server_the_owners_roots_do_not_cover_is_told_nothing() {
    let Some(pebble) = Pebble::start() else { return };
    pebble.setup.write("acme-ca.pem", Ca::generate().pem());
    let phoenix = pebble.up(&format!("[[site]]\ndomains = 'a.test'\n{}", pebble.table()));
    await_status(&phoenix, "the server's certificate");
    assert!(!pebble.log().contains("GET /dir"));
}

#[test]
fn the_account_in_the_caa_record_outlasts_the_provisioners_state() {
    let Some(pebble) = Pebble::start() else { return };
    let sites = format!("[[site]]\ndomains = ['a.test', 'www.a.test']\n{}", pebble.table());
    let (mut phoenix, visitor) = (pebble.up(&sites), pebble.visitor("www.a.test"));
    let records = site_command(&phoenix, &["caa", "a.test"]);
    let start = format!("\nwww.a.test. IN CAA 0 issue \"ca.test; accounturi=https://{}", pebble.ip);
    assert_contains(&records, &start);
    let old = visitor.new_certificate(None);

    phoenix.stop();
    fs::remove_dir_all(pebble.setup.state().join("provisioner")).unwrap();
    let phoenix = pebble.up(&sites);
    visitor.new_certificate(Some(&old));
    assert_eq!(site_command(&phoenix, &["caa", "a.test"]), records);

    assert!(phoenix.reload(&format!("{sites}account = 'second'")));
    assert_ne!(site_command(&phoenix, &["caa", "a.test"]), records);
}

#[test]
fn an_unknown_challenge_passes_to_the_origin_and_nothing_else_is_served_in_the_clear() {
    let Some(pebble) = Pebble::start() else { return };
    let origin = Origin::start(|exchange| match exchange.request.target() {
        "/.well-known/acme-challenge/theirs" => exchange.reply(200, &[], "theirs.thumb-print\n"),
        _ => exchange.reply(200, &[], "a private page"),
    });
    let _phoenix = pebble.up(&(site("a.test", &origin) + &pebble.table()));
    let get = |rest: &str| {
        let head = "HTTP/1.1\r\nHost: a.test\r\nCookie: c=1\r\n\r\n";
        let request = format!("GET /.well-known/acme-challenge/{rest} {head}");
        Wire::connect(pebble.edge_http()).send(request).response()
    };
    assert_eq!(get("theirs?q").ok(), "theirs.thumb-print\n");
    assert_eq!(origin.last().header("cookie"), None);
    assert_eq!(get("other").status(), 301);
    assert_eq!(get("../../private").status(), 301);
    assert_eq!(origin.requests().len(), 2);
}

#[test]
fn replicas_order_once_and_a_compromised_edge_costs_the_key_and_the_certificate() {
    let (Some(pebble), mut fleet) = (Pebble::start(), Fleet::new(2, 2)) else { return };
    let Some(_etcd) = fleet.start_etcd(1) else { return };
    fleet.store += "\nacme_networks = '127.0.0.0/8'";
    let provisioners = [0, 1].map(|n| fleet.provisioner(n));
    provisioners.iter().for_each(|replica| fleet.await_healthy(replica));
    fleet.admit("ann", "a.test");
    let http = format!("http = '{}'", pebble.edge_http());
    let edges = [fleet.edge(0, &fleet.token(), &http), fleet.edge(1, &fleet.token(), "")];
    let sites = format!("[[site]]\ndomains = 'a.test'\n{}challenges = 'http-01'", pebble.table());
    fleet.setup.write("acme-ca.pem", pebble.server_ca.pem()).write("ann.toml", sites);
    fleet.push("ann").success();
    let [kept, broken] =
        edges.each_ref().map(|edge| Client::new(edge.address, "a.test").trusting(&pebble.root()));
    let old = kept.new_certificate(None);
    assert_eq!((broken.new_certificate(None), pebble.issued()), (old.clone(), 1));

    let load = Load::default().on_new_connections(&kept);
    fleet.run("operator", "fleet revoke --edge edge1 --compromised").success();
    assert_ne!(kept.new_certificate(Some(&old)).public_key(), old.public_key());
    eventually("the revocation", || (pebble.states() == ["Revoked", "Valid"]).then_some(()));
    assert_eq!(load.finish(), [""; 0]);
    assert!(broken.try_get("/").is_err());

    assert_contains(&fleet.run("ann", "site revoke a.test").success(), "the CA has revoked");
    assert_eq!(pebble.states(), ["Revoked"; 2]);
}

#[test]
fn in_a_fleet_an_owner_cannot_make_the_provisioner_call_its_own_machine() {
    let (fleet, ca) = (Fleet::new(1, 1), Origin::saying("not a CA"));
    let _provisioner = fleet.provisioner(0);
    fleet.admit("ann", "a.test");
    let acme = format!("acme = {{ directory = 'https://{}/dir' }}", ca.address);
    fleet.setup.write("ann.toml", format!("[[site]]\ndomains = 'a.test'\n{acme}"));
    fleet.push("ann").success();
    assert_contains(&fleet.run("ann", "site caa a.test").failure(1), "`acme_networks`");
    assert_eq!(fleet.json("ann", "site status a.test")["acme"]["failure"]["attempts"], 1);
    assert_eq!(ca.connections(), 0);
}
