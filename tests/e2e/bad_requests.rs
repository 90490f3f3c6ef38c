//! Malformed, ambiguous and oversized requests.

use crate::harness::{Http, Origin, Phoenix, Request, Wire, noise};

#[test]
fn a_malformed_request_gets_4xx_and_never_reaches_the_origin() {
    let origin = Origin::saying("hello");
    let phoenix = Phoenix::proxy(&origin);
    let edge = phoenix.member("edge");
    let post = |lines: &str| format!("POST / HTTP/1.1\r\nhost: localhost\r\n{lines}\r\n\r\n");
    for request in [
        "nonsense\r\n\r\n".to_owned(),
        "GET /a b HTTP/1.1\r\nhost: localhost\r\n\r\n".into(),
        "GET /\0 HTTP/1.1\r\nhost: localhost\r\n\r\n".into(),
        "GET a HTTP/1.1\r\nhost: localhost\r\n\r\n".into(),
        "GET / HTTP/1.1\r\n\r\n".into(),
        "GET / HTTP/1.1\r\nhost:\r\n\r\n".into(),
        "GET / HTTP/1.1\r\nhost: localhost/a\r\n\r\n".into(),
        "GET / HTTP/1.1\r\nhost: user@localhost\r\n\r\n".into(),
        "GET / HTTP/1.1\r\nhost: localhost:port\r\n\r\n".into(),
        "GET https://other.invalid/ HTTP/1.1\r\nhost: localhost\r\n\r\n".into(),
        format!("CONNECT {0} HTTP/1.1\r\nhost: {0}\r\n\r\n", origin.address),
        post("host: other.invalid"),
        post("no colon"),
        post("space : before"),
        post("folded: a\r\n b"),
        post("bare: a\rb"),
        post("content-length: -1"),
        post("content-length: +1"),
        post("content-length: 99999999999999999999999"),
        post("content-length: 1\r\ncontent-length: 2"),
        post("transfer-encoding: chunked, identity"),
        post("transfer-encoding: chunked") + "zz\r\n",
        post("transfer-encoding: chunked") + "fffffffffffffffff\r\n",
    ] {
        let status = phoenix.client().wire(Http::H1).send(&request).response().status();
        assert!((400..500).contains(&status), "{status} for {request:?}");
        assert!(origin.requests().is_empty(), "{request:?}");
    }
    assert_eq!(phoenix.get("/").ok(), "hello");
    assert!(edge.is_running());
}

#[test]
fn the_origin_never_sees_a_request_with_an_ambiguous_length() {
    let origin = Origin::saying("hello");
    let phoenix = Phoenix::proxy(&origin);
    let hidden = "GET /hidden HTTP/1.1\r\nhost: localhost\r\n\r\n";
    let chunked = format!("{:x}\r\n{hidden}\r\n0\r\n\r\n", hidden.len());
    for framing in [
        "content-length: 4\r\ntransfer-encoding: chunked",
        "transfer-encoding: chunked\r\ncontent-length: 4",
        "transfer-encoding: chunked\r\nconnection: transfer-encoding",
    ] {
        for method in ["POST", "GET"] {
            let request =
                format!("{method} / HTTP/1.1\r\nhost: localhost\r\n{framing}\r\n\r\n{chunked}");
            let status = phoenix.client().wire(Http::H1).send(request).response().status();
            assert!(matches!(status, 200 | 400), "{status} for {framing:?}");
        }
    }
    phoenix.get("/last").ok();
    for seen in origin.requests().iter().filter(|seen| seen.target() != "/last") {
        assert_eq!((seen.target(), &*seen.text()), ("/", hidden));
        assert_eq!(seen.all("content-length").len() + seen.all("transfer-encoding").len(), 1);
    }
}

#[test]
fn an_oversized_head_gets_414_or_431_and_a_large_ordinary_one_is_served() {
    let origin = Origin::saying("hello");
    let phoenix = Phoenix::proxy(&origin);
    let many: String = (0..2000).map(|index| format!("x-{index}: 1\r\n")).collect();
    for (path, lines) in [
        ("a".repeat(200_000), String::new()),
        (String::new(), format!("cookie: {}\r\n", "a".repeat(200_000))),
        (String::new(), many),
    ] {
        let request = format!("GET /{path} HTTP/1.1\r\nhost: localhost\r\n{lines}\r\n");
        let status = phoenix.client().wire(Http::H1).send(request).response().status();
        assert!(matches!(status, 414 | 431), "{status}");
    }
    assert!(origin.requests().is_empty());
    for http in Http::BOTH {
        let request =
            Request::get(&format!("/?{}", "a".repeat(8000))).header("cookie", &"a".repeat(16_000));
        assert_eq!(phoenix.client().connect(http).send(request).ok(), "hello");
    }
}

#[test]
fn a_body_over_the_limit_gets_413_whether_or_not_its_length_is_declared() {
    let origin = Origin::saying("hello");
    let phoenix = Phoenix::proxy_with(&origin, "max_body = '1KiB'");
    for http in Http::BOTH {
        let post =
            |length| phoenix.client().connect(http).send(Request::post("/", vec![0; length]));
        assert_eq!((post(1024).status(), post(1025).status()), (200, 413));
    }
    let mut wire = phoenix.client().wire(Http::H1);
    wire.send("POST / HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n");
    assert_eq!(
        wire.send_chunk([0; 1000]).send_chunk([0; 25]).send_chunk("").response().status(),
        413
    );
    assert_eq!(origin.requests().len(), 2);
}

#[test]
fn what_is_not_tls_is_turned_away() {
    let phoenix = Phoenix::demo();
    let edge = phoenix.member("edge");
    let false_hello = [&b"\x16\x03\x01\x01\x00\x01\x00\x00\xfc"[..], &noise(252)].concat();
    for bytes in [&b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n"[..], &false_hello, &[0xff; 4096]] {
        let answer = Wire::connect(phoenix.address).send(bytes).rest();
        assert!(!answer.starts_with("HTTP/1.1 2"), "{answer}");
    }
    phoenix.get("/").ok();
    assert!(edge.is_running());
}
