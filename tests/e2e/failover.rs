//! Sites with several origins, and origins that speak HTTP/2.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fixtures::eventually;

use crate::harness::{Http, Load, Origin, Phoenix, Request, Setup, closed_port};

fn with_origin(value: &str) -> Phoenix {
    Setup::new().up(&format!("[[site]]\ndomains = 'localhost'\norigin = {value}"))
}

#[test]
fn a_list_of_origins_or_of_addresses_is_balanced() {
    let (one, two, three) = (Origin::saying("1"), Origin::saying("2"), Origin::saying("3"));
    let addresses = format!("['{}', '{}']", two.address, three.address);
    let phoenix = with_origin(&format!(
        "['{}', {{ url = 'http://o.invalid', address = {addresses} }}]",
        one.url()
    ));
    let mut connection = phoenix.client().connect(Http::H1);
    let seen: String = (0..6).map(|_| connection.get("/").ok()).collect();
    assert_eq!(seen, "123123");
}

#[test]
fn no_request_fails_when_an_origin_dies_under_load() {
    let (main, spare) = (Origin::saying("hello"), Origin::saying("hello"));
    let phoenix =
        with_origin(&format!("['{}', {{ url = '{}', backup = true }}]", main.url(), spare.url()));
    let load = Load::default().on_open_connections(&phoenix.client());
    main.wait_for_requests(50);
    assert_eq!(spare.connections(), 0);
    drop(main);
    spare.wait_for_requests(50);
    assert_eq!(load.finish(), [""; 0]);
}

#[test]
fn an_upload_goes_to_the_backup_whole_when_the_origin_refuses_connections() {
    let ((dead, _held), spare) = (closed_port(), Origin::saying("thanks"));
    let phoenix =
        with_origin(&format!("['http://{dead}', {{ url = '{}', backup = true }}]", spare.url()));
    let upload = "x".repeat(1 << 20);
    let response = phoenix.client().connect(Http::H2).send(Request::post("/", &upload));
    assert_eq!((response.ok().as_str(), spare.requests().len()), ("thanks", 1));
    assert!(spare.last().text() == upload);
}

#[test]
fn an_origin_is_out_for_as_long_as_it_fails_its_health_check() {
    let is_well = Arc::new(AtomicBool::new(true));
    let state = is_well.clone();
    let main = Origin::start(move |x| {
        let fails = x.request.target() == "/well" && !state.load(Ordering::SeqCst);
        x.reply(if fails { 500 } else { 200 }, &["cache-control: no-store"], "main");
    });
    let spare = Origin::saying("spare");
    let phoenix = with_origin(&format!(
        "[{{ url = '{}', health = {{ path = '/well', interval = '100ms' }} }}, {{ url = '{}', backup = true }}]",
        main.url(),
        spare.url()
    ));
    let mut connection = phoenix.client().connect(Http::H1);
    for (well, expected) in [(true, "main"), (false, "spare"), (true, "main")] {
        is_well.store(well, Ordering::SeqCst);
        eventually(expected, || (connection.get("/").ok() == expected).then_some(()));
    }
    let check = main.requests().into_iter().find(|request| request.target() == "/well").unwrap();
    assert_eq!(check.header("host"), Some("localhost"));
}

#[test]
fn an_origin_is_spoken_to_in_http2_over_tls() {
    let source = Origin::start(|x| x.reply(200, &["cache-control: no-store"], x.request.text()));
    let inner = Phoenix::proxy(&source);
    let outer = Setup::new().up(&format!(
        "[[site]]\ndomains = 'localhost'\norigin = {{ url = '{}', http2 = true }}\norigin_ca = '{}'",
        inner.url("/"),
        inner.ca().display()
    ));
    let upload = "x".repeat(2 << 20);
    for http in Http::BOTH {
        assert!(outer.client().connect(http).send(Request::post("/", &upload)).ok() == upload);
        // The last hop says how the request came to it.
        let via = source.last().all("via").join(", ");
        assert!(via.rsplit(", ").next().unwrap().starts_with('2'), "{via}");
    }
}
