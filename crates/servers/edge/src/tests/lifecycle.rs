use std::io::Read;
use std::net::TcpStream;
use std::thread;

use fixtures::eventually;
use site::SiteId;

use super::client::{fetch, http2};
use super::{CA, Client, LEASE, OWNER, Rig, settings};

#[test]
fn a_change_applies_to_the_next_request_of_an_open_connection() {
    let rig = Rig::start();
    let mut client = rig.connect("a.test");
    assert!(client.get("/page").text().starts_with("GET /page\n"));
    rig.publish("a", &["a.test"], |site| site.origins[0].url.path = "/new".into());
    assert!(client.get("/page").text().starts_with("GET /new/page\n"));
    rig.publish("a", &["renamed.test"], |_| {});
    assert_eq!(client.get("/page").status, 421);
}

#[test]
fn removing_a_site_ends_its_connections_even_in_a_response_and_no_others() {
    let rig = Rig::start();
    let site = rig.publish("b", &["b.test"], |_| {});
    let [mut idle, mut busy, mut other] =
        ["b.test", "b.test", "a.test"].map(|name| rig.connect(name));
    busy.ask("GET /held", "");
    rig.origin.await_requests(1);
    rig.keyserver.remove(site);
    assert_eq!((idle.await_close(), busy.await_close()), (0, 0));
    assert!(Client::connect(rig.address, "b.test", CA.client_config().into()).is_err());
    assert_eq!(other.get("/").status, 200);
}

#[test]
fn the_end_of_a_lease_stops_even_hits_and_a_renewal_puts_it_off() {
    let rig = Rig::start();
    let [mut client, mut idle] = [(); 2].map(|()| rig.connect("a.test"));
    client.get("/bytes/1");
    rig.keyserver
        .renew(SiteId::new(&OWNER.public_key(), "a"), rig.clock.now() + LEASE + LEASE / 1000);
    (rig.advance)(LEASE);
    assert_eq!(client.get("/bytes/1").status, 200);

    (rig.advance)(LEASE / 1000);
    // The worker's round may cut the connection before the request is read.
    let mut rest = String::new();
    let _ = client.ask("GET /bytes/1", "Connection: close\r\n").stream.read_to_string(&mut rest);
    assert!(rest.is_empty() || rest.starts_with("HTTP/1.1 503"), "{rest}");
    assert_eq!(idle.await_close(), 0);
}

#[test]
fn a_handshake_that_waits_for_its_signature_holds_up_no_other_visitor() {
    let rig = Rig::start();
    let mut open = rig.connect("a.test");
    let pause = rig.keyserver.pause();
    thread::scope(|scope| {
        let waiting = scope.spawn(|| rig.get("/").status);
        eventually("the second signature", || (rig.keyserver.signatures() == 2).then_some(()));
        assert_eq!(open.get("/").status, 200);
        assert!(!waiting.is_finished());
        drop(pause);
        assert_eq!(waiting.join().unwrap(), 200);
    });
}

#[test]
fn without_the_keyserver_open_connections_go_on_and_new_ones_wait_for_it() {
    let rig = Rig::start();
    let mut open = rig.connect("a.test");
    rig.keyserver.set_running(false);
    assert!(!open.get("/bytes/1").is_hit() && open.get("/bytes/1").is_hit());
    thread::scope(|scope| {
        let refused = rig.keyserver.refused_links();
        let waiting = scope.spawn(|| rig.get("/bytes/1").is_hit());
        eventually("more tries", || (rig.keyserver.refused_links() > refused + 2).then_some(()));
        rig.keyserver.set_running(true);
        assert!(waiting.join().unwrap());
    });
    rig.publish("b", &["b.test"], |_| {});
    assert_eq!((rig.connect("b.test").get("/").status, open.get("/").status), (200, 200));
}

#[test]
fn stopping_answers_all_that_was_asked_and_then_ends() {
    let mut rig = Rig::with("workers = 2");
    let [mut busy, mut idle] = [(); 2].map(|()| rig.connect("a.test"));
    idle.get("/");
    busy.ask("GET /held", "");
    let sender = rig.block_on(http2(&rig, "a.test"));
    let stream = rig.runtime.spawn(async move { fetch(&sender, "https://a.test/held?2").await });
    rig.origin.await_requests(3);
    let just_connected = TcpStream::connect(rig.address).unwrap();

    rig.stop.take();
    eventually("the listener to close", || TcpStream::connect(rig.address).err());
    let mut late = Client::over(just_connected, "a.test", CA.client_config().into()).unwrap();
    assert_eq!(late.get("/").status, 200);
    assert_eq!(idle.await_close(), 0);
    assert!(!rig.served.is_finished());

    rig.origin.release();
    let reply = busy.reply();
    assert_eq!((reply.text(), reply.field("connection")), ("released", "close"));
    assert_eq!(rig.block_on(stream).unwrap().text(), "released");
    rig.runtime.block_on(&mut rig.served).unwrap().unwrap();
}

#[test]
fn stopping_does_not_wait_for_ever() {
    let mut rig = Rig::with("timeouts.drain = '500ms'");
    let mut busy = rig.connect("a.test");
    busy.ask("GET /held", "");
    rig.origin.await_requests(1);
    rig.stop.take();
    rig.runtime.block_on(&mut rig.served).unwrap().unwrap();
    assert_eq!(busy.await_close(), 0);
}

#[test]
fn workers_come_and_go_without_losing_a_request() {
    let rig = Rig::start();
    rig.settings.send_replace(settings("workers = 3"));
    // Each worker has a link, and so has the feed.
    eventually("three workers", || (rig.keyserver.links() == 4).then_some(()));
    let mut clients = [(); 6].map(|()| rig.connect("a.test"));
    for (n, client) in clients.iter_mut().enumerate() {
        client.ask(&format!("GET /held?{n}"), "");
    }
    rig.origin.await_requests(clients.len());
    rig.settings.send_replace(settings("workers = 1"));
    assert_eq!(rig.get("/").status, 200);
    rig.origin.release();
    assert!(clients.iter_mut().all(|client| client.reply().status == 200));
}

#[test]
fn at_the_limit_an_idle_connection_makes_room_and_a_busy_one_does_not() {
    let rig = Rig::with("limits.connections = 2");
    let [mut busy, mut idle] = [(); 2].map(|()| rig.connect("a.test"));
    busy.ask("GET /held", "");
    let newcomer = || Client::connect(rig.address, "a.test", CA.client_config().into());
    let mut second = eventually("room", || newcomer().ok());
    assert_eq!(idle.await_close(), 0);

    second.ask("GET /held?2", "");
    rig.origin.await_requests(2);
    assert!(newcomer().is_err());
    rig.origin.release();
    assert_eq!((busy.reply().status, second.reply().status), (200, 200));
}
