use std::io::Write;
use std::net::TcpStream;

use fixtures::eventually;

use super::client::plain;
use super::{CA, Client, LEASE, Rig, settings};

fn health(rig: &Rig) -> String {
    plain(rig.admin, "GET /healthz HTTP/1.0\r\n\r\n")
}

#[test]
fn plain_http_is_redirected_for_a_site_and_never_served() {
    let rig = Rig::start();
    let ask = |line: &str, host: &str| {
        plain(rig.http, format!("{line} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n"))
    };
    let port = rig.address.port();
    let moved = ask("GET //other.test/%20?a=b", "A.test:8080");
    assert!(moved.starts_with("HTTP/1.1 301"), "{moved}");
    assert!(
        moved.contains(&format!("location: https://a.test:{port}//other.test/%20?a=b\r\n")),
        "{moved}"
    );
    assert!(ask("POST /", "a.test").starts_with("HTTP/1.1 308"));
    assert!(ask("GET /", "other.test").starts_with("HTTP/1.1 421"));

    rig.settings.send_replace(settings("public_port = 443"));
    eventually("the new port", || {
        ask("GET /", "a.test").contains("location: https://a.test/\r\n").then_some(())
    });
    assert_eq!(rig.origin.requests(), 0);
}

#[test]
fn a_listed_balancer_names_the_visitor_and_must_do_so() {
    let rig = Rig::with("proxy_protocol = '127.0.0.1'");
    let through = |header: &[u8]| {
        let mut socket = TcpStream::connect(rig.address).unwrap();
        socket.set_nodelay(true).unwrap();
        header.chunks(7).for_each(|piece| socket.write_all(piece).unwrap());
        Client::over(socket, "a.test", CA.client_config().into())
    };
    for (header, client) in [
        (&b"PROXY TCP6 2001:db8::7 ::1 1 443\r\n"[..], "2001:db8::7"),
        (
            b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x07\x7f\0\0\x01\0\x01\x01\xbb",
            "192.0.2.7",
        ),
        (b"PROXY UNKNOWN\r\n", "127.0.0.1"),
    ] {
        let seen = through(header).unwrap().get("/echo");
        assert!(seen.text().contains(&format!("x-forwarded-for: {client}\n")), "{}", seen.text());
    }
    assert!(through(b"").is_err());
    let together = "PROXY TCP4 192.0.2.7 192.0.2.1 1 80\r\nGET / HTTP/1.0\r\nHost: a.test\r\n\r\n";
    assert!(plain(rig.http, together).contains(" 301 "));
}

#[test]
fn nobody_else_can_name_the_visitor() {
    let rig = Rig::with("proxy_protocol = '192.0.2.0/24'");
    assert!(
        plain(rig.address, "PROXY TCP4 192.0.2.7 192.0.2.1 1 443\r\n").starts_with("HTTP/1.1 400")
    );
    assert!(rig.get("/echo").text().contains("x-forwarded-for: 127.0.0.1\n"));
}

#[test]
fn metrics_count_by_site_through_a_change_and_hold_nothing_of_a_request() {
    let rig = Rig::with("workers = 2");
    let [mut first, mut second] = [(); 2].map(|()| rig.connect("a.test"));
    first.get("/bytes/5000?canary");
    rig.publish("a", &["a.test", "new.test"], |_| {});
    second.get("/bytes/5000?canary");
    second.get("/status/404");
    for (name, label, value) in [
        ("connections", "", 2.0),
        ("site_connections", "", 2.0),
        ("site_info", "domain=\"a.test\"", 1.0),
        ("handshakes_total", "full", 2.0),
        ("requests_total", "2xx", 2.0),
        ("requests_total", "4xx", 1.0),
        ("cache_requests_total", "hit", 1.0),
        ("origin_response_seconds_bucket", "+Inf", 2.0),
        ("origin_errors_total", "", 0.0),
    ] {
        assert_eq!(rig.metric(name, label), value, "{name}");
    }
    assert!((10_000.0..11_000.0).contains(&rig.metric("sent_bytes_total", "")));
    let page = plain(rig.admin, "GET /metrics HTTP/1.0\r\n\r\n");
    assert!(!page.contains("canary") && !page.contains(&rig.origin.address.to_string()));
    assert!(plain(rig.admin, "GET /other HTTP/1.0\r\n\r\n").contains(" 404 "));
}

#[test]
fn health_fails_when_no_site_may_be_served_and_while_draining() {
    let mut rig = Rig::start();
    assert!(health(&rig).contains(" 200 "));
    (rig.advance)(LEASE);
    assert!(health(&rig).contains(" 503 ") && health(&rig).ends_with("every lease has ended\n"));
    rig.publish("a", &["a.test"], |_| {});
    assert!(health(&rig).ends_with("ok\n"));

    let mut busy = rig.connect("a.test");
    busy.ask("GET /held", "");
    rig.origin.await_requests(1);
    rig.stop.take();
    eventually("the drain", || health(&rig).ends_with("stopping\n").then_some(()));
}
