use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use notation::{Period, Size};

use super::origin::pattern;
use super::{Rig, origin_at};

#[test]
fn bodies_around_each_buffers_size_arrive_whole_as_misses_and_as_hits() {
    let rig = Rig::start();
    let mut client = rig.connect("a.test");
    let lengths = [0, 1, 16_200, 16_384, 16_385, 102_400, 131_072, 700_001];
    for length in lengths {
        let [miss, hit] = [(); 2].map(|()| client.get(&format!("/bytes/{length}")));
        assert!(!miss.is_hit() && hit.is_hit(), "{length}: {:?}", hit.headers);
        assert!(miss.body == pattern(length) && hit.body == miss.body, "{length}");
    }
    assert_eq!(rig.origin.requests(), lengths.len());
}

#[test]
fn pipelined_requests_are_answered_in_order() {
    let rig = Rig::start();
    let lengths = || (0..200).map(|n| n % 7 * 5000);
    let request = |length| format!("GET /bytes/{length} HTTP/1.1\r\nHost: a.test\r\n\r\n");
    let mut client = rig.connect("a.test");
    client.send(lengths().map(request).collect::<String>());
    assert!(lengths().all(|length| client.reply().body == pattern(length)));
}

#[test]
fn head_gets_the_real_length_and_no_body() {
    let rig = Rig::start();
    let mut client = rig.connect("a.test");
    for _ in ["miss", "hit"] {
        assert_eq!(client.ask("HEAD /bytes/99", "").head().field("content-length"), "99");
        assert_eq!(client.get("/bytes/99").body, pattern(99));
    }
}

#[test]
fn a_range_and_then_a_plain_request_get_a_part_and_the_whole() {
    let rig = Rig::start();
    let mut client = rig.connect("a.test");
    client.ask("GET /bytes/99", "Range: bytes=1-2\r\n").reply();
    assert_eq!(client.get("/bytes/99").body, pattern(99));
    let part = client.ask("GET /bytes/99", "Range: bytes=1-2\r\n").reply();
    assert_eq!((part.status, part.body), (206, vec![1, 2]));
}

#[test]
fn no_visitor_gets_anothers_cookie() {
    let rig = Rig::start();
    assert_eq!(rig.get("/cookie").field("set-cookie"), "n=1");
    assert_ne!(rig.get("/cookie").field("set-cookie"), "n=1");
}

#[test]
fn what_a_visitor_claims_about_itself_is_replaced() {
    let rig = Rig::start();
    let claims = "X-Forwarded-For: forged\r\nX-Forwarded-For: forged\r\nx_forwarded_for: forged\r\n\
        X-Forwarded-Host: forged\r\nX-Forwarded-Port: forged\r\nForwarded: for=forged\r\n\
        X-Real-IP: forged\r\nTrue-Client-IP: forged\r\nProxy: forged\r\nX-Original-URL: forged\r\n\
        Connection: X-Private, X-Forwarded-Proto\r\nX-Private: forged\r\nKeep-Alive: forged\r\n\
        Proxy-Authorization: forged\r\nUpgrade: forged\r\nVia: 1.1 theirs\r\n";
    let reply = rig.connect("a.test").ask("GET /echo?q=1", claims).reply();
    let mut seen: Vec<_> =
        reply.text().lines().filter(|line| !line.starts_with("cdn-loop")).collect();
    seen.sort_unstable();
    let expected = [
        "",
        "GET /echo?q=1",
        "forwarded: for=127.0.0.1;host=\"a.test\";proto=https",
        "host: a.test",
        "via: 1.1 phoenix",
        "via: 1.1 theirs",
        "x-forwarded-for: 127.0.0.1",
        "x-forwarded-host: a.test",
        "x-forwarded-proto: https",
        "x-real-ip: 127.0.0.1",
    ];
    assert_eq!(seen, expected);
}

#[test]
fn a_field_that_the_origin_never_saw_does_not_choose_a_variant() {
    let rig = Rig::start();
    let mut client = rig.connect("a.test");
    assert_eq!(client.ask("GET /varies/x", "X: 1\r\nConnection: x\r\n").reply().text(), "[]");
    assert_eq!(client.ask("GET /varies/x", "X: 1\r\n").reply().text(), r#"["1"]"#);
    assert_eq!(client.ask("GET /varies/x", "X: 1\r\nX: 2\r\n").reply().text(), r#"["1", "2"]"#);
}

#[test]
fn the_origins_hop_by_hop_fields_stop_here() {
    let reply = Rig::start().get("/hop");
    assert_eq!(["connection", "x-hop", "keep-alive"].map(|name| reply.field(name)), [""; 3]);
}

#[test]
fn a_request_with_two_framings_reaches_the_origin_with_one_and_ends_the_connection() {
    let rig = Rig::start();
    let mut client = rig.connect("a.test");
    client.ask("POST /echo", "Content-Length: 4\r\nTransfer-Encoding: chunked\r\n");
    let reply =
        client.send("2\r\nhi\r\n0\r\n\r\nGET /smuggled HTTP/1.1\r\nHost: a.test\r\n\r\n").reply();
    let framings =
        ["content-length", "transfer-encoding"].map(|name| reply.text().matches(name).count());
    assert!(
        framings.iter().sum::<usize>() == 1 && reply.text().ends_with("\n\nhi"),
        "{}",
        reply.text()
    );
    assert_eq!((client.await_close(), rig.origin.requests()), (0, 1));
}

#[test]
fn a_bad_request_gets_its_status_and_a_page_and_never_reaches_the_origin() {
    let rig = Rig::start();
    rig.publish("a", &["a.test"], |site| site.limits.max_body = Size(10));
    let with =
        |line: &str, fields: &str| format!("{line} HTTP/1.1\r\nHost: a.test\r\n{fields}\r\n");
    for (request, status) in [
        ("\x01\x02 nonsense\r\n\r\n".into(), 400),
        ("GET / HTTP/1.1\r\n\r\n".into(), 400),
        (with("GET /", "Host: a.test\r\n"), 400),
        (with("GET /", "Bad Name: 1\r\n"), 400),
        (with("GET /", "X: 1\r\n folded\r\n"), 400),
        (with("GET *", ""), 400),
        (with("GET a.test", ""), 400),
        (with("POST /", "Content-Length: 1\r\nContent-Length: 2\r\n"), 400),
        (with("POST /", "Content-Length: -1\r\n"), 400),
        (with("POST /", "Transfer-Encoding: gzip, chunked\r\n"), 400),
        (with("POST /", "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n"), 400),
        (with("CONNECT a.test:443", ""), 405),
        (with("POST /", "Content-Length: 11\r\nExpect: 100-continue\r\n"), 413),
        (with(&format!("GET /{}", "a".repeat(40_000)), ""), 414),
        (with("POST /", "Expect: miracles\r\n"), 417),
        ("GET / HTTP/1.1\r\nHost: b.test\r\n\r\n".into(), 421),
        (with("GET /", &format!("X: {}\r\n", "a".repeat(300_000))), 431),
        (with("GET /", &"X: 1\r\n".repeat(200)), 431),
    ] {
        let mut client = rig.connect("a.test");
        let reply = client.send(&request).reply();
        assert_eq!(reply.status, status, "{request:.80}");
        assert!(
            reply.field("cache-status").starts_with("phoenix") && reply.text().contains("<h1>")
        );
        assert_eq!(client.await_close(), 0);
    }
    assert_eq!(rig.origin.requests(), 0);
}

#[test]
fn a_chunked_body_that_grows_too_large_or_breaks_is_refused() {
    let rig = Rig::start();
    rig.publish("a", &["a.test"], |site| site.limits.max_body = Size(10));
    for (body, status) in [
        ("a\r\n0123456789\r\n0\r\n\r\n", 200),
        ("b\r\n0123456789a\r\n0\r\n\r\n", 413),
        ("zz\r\n", 400),
    ] {
        let mut client = rig.connect("a.test");
        assert_eq!(
            client.ask("POST /echo", "Transfer-Encoding: chunked\r\n").send(body).reply().status,
            status
        );
    }
}

#[test]
fn plain_http_on_the_tls_port_is_told_what_to_do() {
    let rig = Rig::start();
    let reply = super::client::plain(rig.address, "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n");
    assert!(reply.starts_with("HTTP/1.1 400") && reply.contains("https://"), "{reply}");
}

#[test]
fn http_1_0_needs_no_host() {
    let rig = Rig::start();
    let mut client = rig.connect("a.test");
    assert!(client.send("GET /echo HTTP/1.0\r\n\r\n").reply().text().contains("\nhost: a.test\n"));
    assert_eq!(client.await_close(), 0);
}

#[test]
fn bodies_stream_both_ways_at_once() {
    let rig = Rig::start();
    let mut client = rig.connect("a.test");
    client.ask("POST /mirror", "Transfer-Encoding: chunked\r\n").send("1\r\na\r\n").head();
    assert_eq!(client.chunk(), b"a");
    assert_eq!(client.send("1\r\nb\r\n").chunk(), b"b");
    assert_eq!(client.send("0\r\n\r\n").chunk(), b"");
}

#[test]
fn a_large_upload_arrives_whole() {
    let rig = Rig::start();
    let upload = "0123456789a".repeat(300_000);
    let mut client = rig.connect("a.test");
    client.ask("PUT /echo", &format!("Content-Length: {}\r\n", upload.len()));
    assert!(client.send(&upload).reply().text().split_once("\n\n").unwrap().1 == upload);
}

#[test]
fn a_response_that_the_origin_cuts_short_is_cut_short_and_not_cached() {
    let rig = Rig::start();
    let mut client = rig.connect("a.test");
    client.ask("GET /broken", "").head();
    assert_eq!(client.chunk(), b"half");
    rig.origin.release();
    assert_eq!(client.await_close(), 0);
    rig.connect("a.test").ask("GET /broken", "Connection: close\r\n").await_close();
    assert!(rig.origin.requests() >= 2);
}

#[test]
fn a_visitor_who_does_not_read_holds_the_origin_back_and_is_cut_off() {
    let rig = Rig::with("timeouts.send = '500ms'\nlimits.connections = 9");
    let mut client = rig.connect("a.test");
    client.ask("GET /endless", "").head();
    // Once the edge has closed, the second of two writes fails.
    let socket = &mut client.stream.get_mut().sock;
    fixtures::eventually("the cut", || socket.write(&[23]).err());
    assert!(rig.origin.poured() < 32 << 20, "{}", rig.origin.poured());
}

#[test]
fn a_dead_origin_is_a_502_and_a_slow_one_a_504() {
    let rig = Rig::start();
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    rig.publish("dead", &["dead.test"], |site| site.origins = vec![origin_at(closed)]);
    rig.publish("a", &["a.test"], |site| {
        site.limits.timeouts.response = Period(Duration::from_millis(100))
    });
    for (reply, status) in [(rig.connect("dead.test").get("/"), 502), (rig.get("/held"), 504)] {
        assert_eq!(reply.status, status);
        assert!(
            reply.field("cache-status").starts_with("phoenix") && !reply.field("date").is_empty()
        );
    }
}

#[test]
fn an_origin_that_leads_back_to_the_edge_is_a_508() {
    let rig = Rig::start();
    rig.publish("a", &["a.test"], |site| {
        site.origins[0].url = "https://a.test".parse().unwrap();
        site.origins[0].address.0 = vec![rig.address.to_string().parse().unwrap()];
        site.origin_ca = secret::Certificate::read_all(&super::CA.der()).unwrap();
    });
    assert_eq!(rig.get("/").status, 508);
}

#[test]
fn slow_and_idle_visitors_are_let_go() {
    let rig = Rig::with("timeouts = { handshake = '1s', head = '1s', body = '1s', idle = '1s' }");
    let mut silent = TcpStream::connect(rig.address).unwrap();
    silent.set_read_timeout(Some(fixtures::PATIENCE)).unwrap();
    let [mut head, mut body, mut idle] = [(); 3].map(|()| rig.connect("a.test"));
    head.send("GET / HTTP/1.1\r\nHo");
    body.ask("POST /echo", "Content-Length: 9\r\n").send("abc");
    idle.get("/echo");
    assert_eq!((head.reply().status, body.reply().status), (408, 408));
    assert_eq!((idle.await_close(), silent.read(&mut [0]).unwrap()), (0, 0));
}

#[test]
fn a_site_with_no_origin_has_the_demo_page_which_says_what_sim_is() {
    let rig = Rig::start();
    rig.publish("a", &["a.test"], |site| site.origins.clear());
    let [first, second] = [(); 2].map(|()| rig.get("/"));
    assert!(first.text().contains("<code>sim</code>, which gives no protection"));
    assert!(!first.is_hit() && second.is_hit() && first.body == second.body);
    assert_eq!(rig.get("/other").status, 404);
}
