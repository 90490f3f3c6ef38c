//! What an origin sees of a request, and a visitor of a response.

use crate::harness::{Gate, Http, Origin, Phoenix, Request, noise};

#[test]
fn methods_targets_statuses_and_headers_pass_unchanged() {
    let origin = Origin::start(|x| x.reply(418, &["set-cookie: a=1", "set-cookie: b=2"], "teapot"));
    let phoenix = Phoenix::proxy(&origin);
    for http in Http::BOTH {
        let mut connection = phoenix.client().connect(http);
        for method in ["GET", "PUT", "DELETE", "OPTIONS", "PROPFIND"] {
            let target = "/a%2Fb//c;d?e=%20&e=+&f";
            let response = connection.send(Request::new(method, target).header("x-name", "Zoë"));
            assert_eq!((response.status(), &*response.text()), (418, "teapot"));
            assert_eq!(response.all("set-cookie"), ["a=1", "b=2"]);
            assert!(!response.is_hit());
            let seen = origin.last();
            assert_eq!((seen.method(), seen.target()), (method, target));
            assert_eq!(seen.header("x-name"), Some("Zoë"));
            assert_eq!(seen.header("transfer-encoding"), None);
        }
    }
}

#[test]
fn the_origin_gets_the_visitors_host_and_forwarding_headers_that_the_visitor_cannot_set() {
    let origin = Origin::saying("hello");
    let phoenix = Phoenix::proxy(&origin);
    for http in Http::BOTH {
        let mut request = Request::get("/").header("forwarded", "for=forged");
        for name in ["for", "for", "proto", "host"] {
            request = request.header(&format!("x-forwarded-{name}"), "forged");
        }
        phoenix.client().connect(http).send(request.header("x-real-ip", "forged")).ok();
        let seen = origin.last();
        assert_eq!(seen.header("host"), Some(&*format!("localhost:{}", phoenix.address.port())));
        assert_eq!(seen.header("x-forwarded-for"), Some("127.0.0.1"));
        assert_eq!(seen.header("x-forwarded-proto"), Some("https"));
        assert!(!seen.headers.iter().any(|(_, value)| value.contains("forged")), "{seen:?}");
    }
}

#[test]
fn headers_named_in_connection_are_dropped_both_ways_but_never_the_edges_own() {
    let origin = Origin::start(|x| {
        x.reply(200, &["connection: x-inner", "x-inner: 1", "keep-alive: timeout=5"], "hello");
    });
    let phoenix = Phoenix::proxy(&origin);
    let request = Request::get("/")
        .header("connection", "X-Hop, x-forwarded-for")
        .header("x-hop", "1")
        .header("proxy-connection", "keep-alive");
    let response = phoenix.client().connect(Http::H1).send(request);
    let seen = origin.last();
    assert_eq!((seen.header("x-hop"), seen.header("proxy-connection")), (None, None));
    assert_eq!(seen.header("x-forwarded-for"), Some("127.0.0.1"));
    for response in [response, phoenix.client().connect(Http::H2).get("/")] {
        assert_eq!(response.ok(), "hello");
        assert_eq!((response.header("x-inner"), response.header("keep-alive")), (None, None));
    }
}

#[test]
fn several_http2_cookie_fields_reach_the_origin_as_one() {
    let origin = Origin::saying("hello");
    let phoenix = Phoenix::proxy(&origin);
    let request = Request::get("/").header("cookie", "a=1").header("cookie", "b=2");
    phoenix.client().connect(Http::H2).send(request).ok();
    assert_eq!(origin.last().all("cookie"), ["a=1; b=2"]);
}

#[test]
fn large_bodies_arrive_whole_in_both_directions() {
    let origin = Origin::start(|x| x.reply(200, &[], x.request.body.clone()));
    let phoenix = Phoenix::proxy(&origin);
    for http in Http::BOTH {
        let mut connection = phoenix.client().connect(http);
        for body in [0, 1, 16_385, 8 << 20].map(noise) {
            assert!(connection.send(Request::post("/", &body)).body == body, "{}", body.len());
        }
    }
}

#[test]
fn a_response_streams_before_the_origin_has_finished() {
    for (http, caching) in [(Http::H1, "max-age=60"), (Http::H2, "no-store")] {
        let gate = Gate::default();
        let held_back = gate.clone();
        let origin = Origin::start(move |x| {
            x.head(200, &["transfer-encoding: chunked", &format!("cache-control: {caching}")]);
            x.wire.send_chunk("1");
            held_back.wait();
            x.wire.send_chunk("2").send_chunk("");
        });
        let phoenix = Phoenix::proxy(&origin);
        let mut connection = phoenix.client().connect(http);
        let mut download = connection.try_start(Request::get("/")).unwrap();
        assert_eq!(download.try_piece().unwrap().unwrap(), "1");
        gate.open();
        assert_eq!(download.try_finish().unwrap().ok(), "2");
    }
}

#[test]
fn an_upload_streams_before_the_visitor_has_finished() {
    let gate = Gate::default();
    let first_arrived = gate.clone();
    let origin = Origin::options().streaming().start(move |x| {
        x.request.body = x.wire.try_chunk().unwrap().unwrap();
        first_arrived.open();
        x.wire.try_body(&mut x.request).unwrap();
        x.reply(200, &[], x.request.body.clone());
    });
    let phoenix = Phoenix::proxy(&origin);
    let mut wire = phoenix.client().wire(Http::H1);
    wire.send("POST / HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n")
        .send_chunk("1");
    gate.wait();
    assert_eq!(wire.send_chunk("2").send_chunk("").response().ok(), "12");
}

#[test]
fn pipelined_requests_are_answered_in_order() {
    let origin = Origin::start(|x| x.reply(200, &[], x.request.line.clone()));
    let phoenix = Phoenix::proxy(&origin);
    let mut wire = phoenix.client().wire(Http::H1);
    let paths = ["/1", "/2", "/3"];
    wire.send(paths.map(|path| format!("GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n")).concat());
    assert_eq!(
        paths.map(|_| wire.response().ok()),
        paths.map(|path| format!("GET {path} HTTP/1.1"))
    );
}
