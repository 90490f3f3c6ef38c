use std::io::Write;

use bytes::Bytes;
use http::{HeaderMap, Request};

use super::client::http2;
use super::origin::pattern;
use super::{Client, Rig};

const UPGRADE: &str = "Connection: keep-alive, Upgrade\r\nUpgrade: websocket\r\n";

fn websocket(rig: &Rig) -> Client {
    let mut client = rig.connect("a.test");
    // Bytes that come with either head must not be lost.
    let head =
        client.send(format!("GET /socket HTTP/1.1\r\nHost: a.test\r\n{UPGRADE}\r\nearly")).head();
    let fields = ["connection", "upgrade", "cache-status"].map(|name| head.field(name));
    assert_eq!((head.status, fields), (101, ["upgrade", "websocket", "phoenix; fwd=bypass"]));
    assert_eq!(client.take(10), b"helloearly");
    client
}

#[test]
fn a_websocket_carries_bytes_both_ways_through_a_change_and_past_the_idle_timeout() {
    let rig = Rig::with("timeouts.idle = '500ms'");
    let mut client = websocket(&rig);
    rig.publish("a", &["a.test", "new.test"], |_| {});
    let mut ordinary = rig.connect("a.test");
    ordinary.get("/");
    ordinary.await_close();
    let message = pattern(60_000);
    assert!((0..20).all(|_| client.send(&message).take(message.len()) == message));

    client.stream.get_mut().conn.send_close_notify();
    client.stream.get_mut().flush().unwrap();
    assert_eq!(client.await_close(), 0);
}

#[test]
fn a_websocket_ends_with_its_site_or_after_the_sites_idle_timeout() {
    let rig = Rig::start();
    let mut revoked = websocket(&rig);
    rig.set_rules("[[rule]]\ntimeouts.idle = '500ms'");
    assert_eq!(websocket(&rig).await_close(), 0);
    assert_eq!(revoked.send("x").take(1), b"x");
    rig.keyserver.remove(site::SiteId::new(&super::OWNER.public_key(), "a"));
    assert_eq!(revoked.await_close(), 0);
}

#[test]
fn an_upgrade_that_is_refused_or_is_not_a_websocket_opens_no_tunnel() {
    let rig = Rig::start();
    rig.set_rules("[[rule]]\nmatch.path = '/secret'\ndeny = true");
    let mut client = rig.connect("a.test");
    let h2c = client.ask("GET /socket", "Connection: Upgrade\r\nUpgrade: h2c\r\n").reply();
    assert!(h2c.status == 200 && !h2c.text().contains("upgrade"));
    assert_eq!(client.ask("GET /status/426", UPGRADE).reply().status, 426);
    assert_eq!(client.get("/secret").status, 403);
}

#[test]
fn events_arrive_as_they_are_sent_and_quiet_streams_do_not_hold_up_a_stop() {
    let mut rig = Rig::with("timeouts.drain = '1h'");
    rig.set_rules("[[rule]]\ncompress = true");
    let (mut events, mut socket) = (rig.connect("a.test"), websocket(&rig));
    events.ask("GET /pieces/event-stream", "Accept-Encoding: gzip\r\n").head();
    assert_eq!(events.chunk(), b"first");
    rig.stop.take();
    assert_eq!((events.await_close(), socket.await_close()), (0, 0));
    rig.runtime.block_on(&mut rig.served).unwrap().unwrap();
}

#[test]
fn trailers_pass_both_ways_but_for_those_that_only_a_proxy_may_set() {
    let rig = Rig::start();
    let mut client = rig.connect("a.test");
    let fields = "Transfer-Encoding: chunked\r\nTE: trailers\r\nConnection: TE\r\nTrailer: x-sum, x-real-ip\r\n";
    let old = client
        .ask("POST /mirror", fields)
        .send("2\r\nhi\r\n0\r\nx-sum: 7\r\nx-real-ip: forged\r\n\r\n")
        .reply();
    assert_eq!((old.text(), old.field("x-sum"), old.field("x-real-ip")), ("hi", "7", ""));

    rig.block_on(async {
        let request = Request::post("https://a.test/mirror")
            .header("te", "trailers")
            .header("trailer", "x-sum");
        let mut sender = http2(&rig, "a.test").await;
        let (response, mut upload) = sender.send_request(request.body(()).unwrap(), false).unwrap();
        let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), 7.into())]);
        upload.send_data(Bytes::from("hi"), false).unwrap();
        upload.send_trailers(trailers.clone()).unwrap();
        let mut download = response.await.unwrap().into_body();
        while download.data().await.is_some() {}
        assert_eq!(download.trailers().await.unwrap(), Some(trailers));
    });
}

#[test]
fn a_visitor_who_expects_100_gets_it_only_if_the_body_is_wanted() {
    let rig = Rig::start();
    rig.set_rules("[[rule]]\nmatch.path = '/secret'\ndeny = true");
    let fields = "Content-Length: 2\r\nExpect: 100-Continue\r\n";
    let mut client = rig.connect("a.test");
    assert_eq!(client.ask("PUT /echo", fields).head().status, 100);
    let seen = client.send("hi").reply();
    assert!(seen.text().ends_with("\n\nhi") && !seen.text().contains("expect"));
    assert_eq!(client.ask("PUT /secret", fields).reply().status, 403);
    // What came next could be the body or another request.
    assert_eq!(client.await_close(), 0);
}
