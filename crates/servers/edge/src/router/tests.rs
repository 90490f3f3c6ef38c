//! A router between plain sockets, so that every byte which it passes on can be seen.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::num::NonZeroU32;

use fixtures::{PATIENCE, eventually};
use notation::{List, Period};

use super::greeting::tests::client_hello;
use super::visit::Outcome;
use super::*;
use crate::tls::{INTERNAL_ERROR, UNRECOGNIZED_NAME};

struct Rig {
    router: Router,
    tls: SocketAddr,
    http: SocketAddr,
}

const LONG: Period = Period::seconds(3600);
const SHORT: Period = Period::seconds(1);

fn listener() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").unwrap()
}

fn route(domain: &str, backend: &TcpListener) -> Route {
    let to = vec![backend.local_addr().unwrap()];
    Route { domains: vec![domain.parse().unwrap()], http: to.clone(), to, ..Route::default() }
}

fn settings(routes: impl Into<Vec<Route>>) -> Settings {
    let timeouts = Timeouts { hello: LONG, connect: LONG, send: LONG, idle: LONG, drain: LONG };
    Settings { routes: routes.into(), timeouts, ..Settings::default() }
}

fn patient(socket: TcpStream) -> TcpStream {
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}

fn say(address: SocketAddr, bytes: impl AsRef<[u8]>) -> TcpStream {
    let mut socket = patient(TcpStream::connect(address).unwrap());
    // A router with no room may have closed it already.
    let _ = socket.write_all(bytes.as_ref());
    socket
}

/// The backend's next connection, which must start with `expected`.
#[track_caller]
fn arrival(backend: &TcpListener, expected: impl AsRef<[u8]>) -> TcpStream {
    backend.set_nonblocking(true).unwrap();
    let mut socket = patient(eventually("a connection", || backend.accept().ok()).0);
    let mut bytes = vec![0; expected.as_ref().len()];
    socket.read_exact(&mut bytes).unwrap();
    assert_eq!(bytes.escape_ascii().to_string(), expected.as_ref().escape_ascii().to_string());
    socket
}

/// All that comes until the peer closes or resets.
#[track_caller]
fn rest(mut socket: &TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Err(error) = socket.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    }
    bytes
}

fn get(host: &str) -> String {
    format!("GET / HTTP/1.1\r\nhost: {host}\r\n\r\n")
}

impl Rig {
    fn start(settings: Settings) -> Self {
        let [listen, plain] = [listener(), listener()];
        let (tls, http) = (listen.local_addr().unwrap(), plain.local_addr().unwrap());
        let listeners = Listeners { listen: vec![listen], http: vec![plain], admin: Vec::new() };
        Self { router: Router::start(listeners, Some(1), settings).unwrap(), tls, http }
    }

    fn count(&self, outcome: Outcome) -> u64 {
        self.router.shared.outcomes[outcome as usize].get()
    }

    fn await_open(&self, count: u32) {
        eventually("connections", || (self.router.shared.open.get() == count).then_some(()));
    }
}

#[test]
fn the_nearest_route_gets_a_split_hello_unchanged() {
    let backends = [(); 4].map(|()| listener());
    let [a, shop, address, other] = &backends;
    let rig = Rig::start(settings([
        route("a.test", a),
        route("*.shop.a.test", shop),
        route("127.0.0.1", address),
        Route { default: true, ..route("c.test", other) },
    ]));
    for (name, backend) in
        [("shop.a.test", a), ("x.y.shop.a.test", shop), ("192.0.2.1", address), ("xa.test", other)]
    {
        let (hello, mut visitor) = (client_hello(name, Some(64)), say(rig.tls, ""));
        hello.chunks(50).for_each(|piece| visitor.write_all(piece).unwrap());
        arrival(backend, &hello);
    }
}

#[test]
fn large_bodies_pass_both_ways_also_after_the_visitor_has_finished_sending() {
    let backend = listener();
    let rig = Rig::start(settings([route("a.test", &backend)]));
    let body: Vec<u8> = (0..2_000_000_u32).flat_map(u32::to_le_bytes).collect();
    let mut visitor = say(rig.http, get("a.test"));
    let mut behind = arrival(&backend, get("a.test"));
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let received = rest(&behind);
            behind.write_all(&received).unwrap();
        });
        visitor.write_all(&body).and_then(|()| visitor.shutdown(Shutdown::Write)).unwrap();
        assert!(rest(&visitor) == body);
    });
    rig.await_open(0);
}

#[test]
fn a_route_learns_the_visitors_address_and_only_a_balancer_can_name_another() {
    let backend = listener();
    let mut settings = settings([Route { send_proxy: true, ..route("a.test", &backend) }]);
    let rig = Rig::start(settings.clone());
    let header = |client: &str, visitor: &TcpStream| {
        let (from, to) = (visitor.local_addr().unwrap().port(), rig.http.port());
        format!("PROXY {client} {from} {to}\r\n{}", get("a.test"))
    };
    let visitor = say(rig.http, get("a.test"));
    arrival(&backend, header("TCP4 127.0.0.1 127.0.0.1", &visitor));
    let claim = format!("PROXY TCP6 2001:db8::7 ::1 1 80\r\n{}", get("a.test"));
    assert!(rest(&say(rig.http, &claim)).starts_with(b"HTTP/1.1 400"));

    settings.proxy_protocol = List(vec!["127.0.0.1".parse().unwrap()]);
    rig.router.reconfigure(settings);
    let visitor = say(rig.http, &claim);
    arrival(&backend, header("TCP6 2001:db8::7 ::ffff:127.0.0.1", &visitor));
    assert_eq!(rest(&say(rig.http, get("a.test"))), b"");
}

#[test]
fn a_visitor_with_nowhere_to_go_is_told_and_a_dead_address_is_passed_over() {
    let dead = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    dead.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let (dead, backend) = (dead.local_addr().unwrap().as_socket().unwrap(), listener());
    let rig = Rig::start(settings([
        Route { to: vec![dead], http: vec![dead], ..route("dead.test", &backend) },
        Route { http: vec![dead, backend.local_addr().unwrap()], ..route("a.test", &backend) },
    ]));
    for (name, alert, status) in [
        ("b.test", UNRECOGNIZED_NAME, "HTTP/1.1 421"),
        ("dead.test", INTERNAL_ERROR, "HTTP/1.1 503"),
    ] {
        assert_eq!(rest(&say(rig.tls, client_hello(name, None))), alert);
        assert!(rest(&say(rig.http, get(name))).starts_with(status.as_bytes()));
    }
    assert!(rest(&say(rig.tls, get("a.test"))).starts_with(b"HTTP/1.1 400"));
    for _ in 0..2 {
        let _visitor = say(rig.http, get("a.test"));
        arrival(&backend, get("a.test"));
    }
}

#[test]
fn a_full_route_leaves_room_for_others_up_to_the_limit_for_all() {
    let (a, b) = (listener(), listener());
    let mut settings = settings([route("a.test", &a), route("b.test", &b)]);
    settings.limits.connections = NonZeroU32::new(4).unwrap();
    let rig = Rig::start(settings.clone());
    let visit = |host, backend| (say(rig.http, get(host)), arrival(backend, get(host)));
    let _held = [(); 3].map(|()| visit("a.test", &a));
    // A reload keeps the counts.
    rig.router.reconfigure(settings);
    assert!(rest(&say(rig.http, get("a.test"))).starts_with(b"HTTP/1.1 503"));
    rig.await_open(3);
    let _other = visit("b.test", &b);
    assert_eq!(rest(&say(rig.http, get("b.test"))), b"");
    assert_eq!([Outcome::RouteConnections, Outcome::Connections].map(|it| rig.count(it)), [1, 1]);
}

#[test]
fn a_client_has_a_limit_of_its_own() {
    let backend = listener();
    let mut settings = settings([route("a.test", &backend)]);
    (settings.limits.client_connections, settings.limits.exempt) =
        (NonZeroU32::MIN, List::default());
    let rig = Rig::start(settings);
    let _held = (say(rig.http, get("a.test")), arrival(&backend, get("a.test")));
    assert_eq!(rest(&say(rig.http, get("a.test"))), b"");
    assert_eq!(rig.count(Outcome::ClientConnections), 1);
}

#[test]
fn a_visitor_who_is_silent_idle_or_does_not_read_is_closed() {
    let backend = listener();
    let mut settings = settings([route("a.test", &backend)]);
    let long = settings.timeouts;
    settings.timeouts = Timeouts { hello: SHORT, ..long };
    let rig = Rig::start(settings.clone());
    assert_eq!(rest(&say(rig.tls, &client_hello("a.test", None)[..100])), b"");

    settings.timeouts = Timeouts { idle: SHORT, ..long };
    rig.router.reconfigure(settings.clone());
    assert_eq!(rest(&say(rig.http, get("a.test"))), b"");
    arrival(&backend, get("a.test"));

    settings.timeouts = Timeouts { send: SHORT, ..long };
    rig.router.reconfigure(settings);
    let (_deaf, mut behind) = (say(rig.http, get("a.test")), arrival(&backend, get("a.test")));
    behind.set_write_timeout(Some(PATIENCE)).unwrap();
    let error = io::copy(&mut io::repeat(0).take(1 << 30), &mut behind).unwrap_err();
    assert_ne!(error.kind(), io::ErrorKind::WouldBlock);
    rig.await_open(0);
}

#[tokio::test]
async fn neither_a_reload_nor_a_stop_cuts_an_open_connection() {
    let backend = listener();
    let rig = Rig::start(settings([route("a.test", &backend)]));
    let (visitor, mut behind) = (say(rig.http, get("a.test")), arrival(&backend, get("a.test")));
    rig.router.reconfigure(settings([]));
    assert!(rest(&say(rig.http, get("a.test"))).starts_with(b"HTTP/1.1 421"));
    rig.router.close().await;
    behind.write_all(b"reply").unwrap();
    drop(behind);
    assert_eq!(rest(&visitor), b"reply");
    drop(visitor);
    assert_eq!(rig.router.drain(PATIENCE).await, 0);
}
