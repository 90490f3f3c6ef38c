//! The memory cache is right for what it stores.

use crate::harness::{Http, Origin, Phoenix, Request, Setup, noise, site};

const FRESH: &str = "cache-control: max-age=600";

#[test]
fn a_fresh_reply_is_served_again_to_any_visitor_without_the_origin() {
    let body = noise(100 << 10);
    let page = body.clone();
    let origin = Origin::start(move |x| x.reply(200, &[FRESH], &page));
    let phoenix = Phoenix::proxy(&origin);
    assert!(!phoenix.get("/a").is_hit());
    for http in [Http::BOTH; 3].concat() {
        let response = phoenix.client().connect(http).get("/a");
        assert!(response.is_hit() && response.body == body && response.header("age").is_some());
    }
    assert!(!phoenix.get("/a?b").is_hit());
    assert_eq!(origin.requests().len(), 2);
}

#[test]
fn a_reply_that_is_private_or_authorized_is_not_shared() {
    let origin = Origin::start(|x| {
        x.reply(200, &[&format!("cache-control: {}", &x.request.target()[1..])], "mine");
    });
    let phoenix = Phoenix::proxy(&origin);
    let authorized = Request::get("/max-age=600").header("authorization", "Bearer 1");
    for request in [Request::get("/private,max-age=600"), Request::get("/no-store"), authorized] {
        phoenix.client().connect(Http::H1).send(request).ok();
    }
    for path in ["/private,max-age=600", "/no-store", "/max-age=600"] {
        assert!(!phoenix.get(path).is_hit(), "{path}");
    }
    assert_eq!(origin.requests().len(), 6);
}

#[test]
fn no_other_visitor_gets_the_cookie_of_a_cacheable_page() {
    let origin = Origin::start(|x| match x.request.header("x-user") {
        Some(user) => x.reply(200, &[FRESH, &format!("set-cookie: session={user}")], "page"),
        None => x.reply(200, &[FRESH], "page"),
    });
    let phoenix = Phoenix::proxy(&origin);
    let first = phoenix.client().connect(Http::H1).send(Request::get("/").header("x-user", "1"));
    assert_eq!(first.header("set-cookie"), Some("session=1"));
    assert_eq!(phoenix.get("/").header("set-cookie"), None);
}

#[test]
fn head_has_the_real_length_on_a_miss_and_on_a_hit_and_spoils_no_get() {
    let origin = Origin::start(|x| x.reply(200, &[FRESH], [b'x'; 1234]));
    let phoenix = Phoenix::proxy(&origin);
    for http in Http::BOTH {
        let (mut connection, path) = (phoenix.client().connect(http), format!("/{http:?}"));
        for _ in 0..2 {
            let head = connection.send(Request::new("HEAD", &path));
            assert_eq!((head.header("content-length"), head.body.len()), (Some("1234"), 0));
            assert_eq!(connection.get(&path).ok().len(), 1234);
        }
        assert!(connection.send(Request::new("HEAD", &path)).is_hit());
    }
}

#[test]
fn both_lines_of_a_header_that_vary_names_count() {
    let origin = Origin::start(|x| {
        x.reply(200, &[FRESH, "vary: X-Team"], x.request.all("x-team").join(", "))
    });
    let phoenix = Phoenix::proxy(&origin);
    let mut connection = phoenix.client().connect(Http::H1);
    for hit in [false, true] {
        for lines in [&["a", "b"][..], &["a", "c"], &["c", "b"], &["a"], &[]] {
            let request =
                lines.iter().fold(Request::get("/"), |so_far, line| so_far.header("x-team", line));
            let response = connection.send(request);
            assert_eq!((response.ok(), response.is_hit()), (lines.join(", "), hit));
        }
    }
}

#[test]
fn a_304_keeps_the_stored_length_and_encoding_of_a_chunked_compressed_reply() {
    // "hello", by gzip.
    const GZIP: &[u8] =
        b"\x1f\x8b\x08\0\0\0\0\0\0\x03\xcb\x48\xcd\xc9\xc9\x07\0\x86\xa6\x10\x36\x05\0\0\0";
    let origin = Origin::start(|x| {
        if x.request.header("if-none-match") == Some("\"1\"") {
            return x.head(
                304,
                &[FRESH, "etag: \"1\"", "content-length: 0", "content-encoding: identity"],
            );
        }
        let stale = "cache-control: max-age=0";
        x.head(
            200,
            &[stale, "etag: \"1\"", "content-encoding: gzip", "transfer-encoding: chunked"],
        );
        x.wire.send_chunk(&GZIP[..10]).send_chunk(&GZIP[10..]).send_chunk("");
    });
    let phoenix = Phoenix::proxy(&origin);
    for http in [Http::H1, Http::H1, Http::H1, Http::H2] {
        let request = Request::get("/").header("accept-encoding", "gzip");
        let response = phoenix.client().connect(http).send(request);
        assert_eq!((response.status(), &*response.body), (200, GZIP));
        assert_eq!(response.header("content-encoding"), Some("gzip"));
        assert!(response.header("content-length").is_none_or(|length| length == "25"));
    }
    assert_eq!(origin.requests().len(), 2);
    assert_eq!(origin.last().header("if-none-match"), Some("\"1\""));
}

#[test]
fn a_plain_request_after_a_range_request_gets_the_whole_body() {
    let origin = Origin::start(|x| match x.request.header("range") {
        Some(_) => x.reply(206, &[FRESH, "content-range: bytes 2-4/10"], "234"),
        None => x.reply(200, &[FRESH], "0123456789"),
    });
    let phoenix = Phoenix::proxy(&origin);
    let mut connection = phoenix.client().connect(Http::H2);
    for _ in 0..2 {
        let part = connection.send(Request::get("/").header("range", "bytes=2-4"));
        assert_eq!((part.status(), &*part.text()), (206, "234"));
        assert_eq!(connection.get("/").ok(), "0123456789");
    }
}

#[test]
fn a_post_or_a_new_origin_makes_the_stored_reply_miss() {
    let [old, new] =
        ["old", "new"].map(|body| Origin::start(move |x| x.reply(200, &[FRESH], body)));
    let phoenix = Phoenix::proxy(&old);
    phoenix.get("/").ok();
    phoenix.client().connect(Http::H1).send(Request::post("/", "change")).ok();
    assert_eq!([phoenix.get("/").is_hit(), phoenix.get("/").is_hit()], [false, true]);
    assert!(phoenix.reload(&site("localhost", &new)));
    assert_eq!(phoenix.get("/").ok(), "new");
}

#[test]
fn the_cache_keeps_no_more_than_its_memory() {
    const OBJECTS: usize = 128;
    let origin = Origin::start(|x| x.reply(200, &[FRESH], vec![0; 64 << 10]));
    let setup = Setup::new().edge("cache = { memory = '4MiB' }");
    let phoenix = setup.up(&site("localhost", &origin));
    let mut connection = phoenix.client().connect(Http::H1);
    for index in 0..OBJECTS {
        connection.get(&format!("/{index}")).ok();
    }
    // HEAD stores nothing, so it counts what is there without changing it.
    let stored = (0..OBJECTS)
        .filter(|index| connection.send(Request::new("HEAD", &format!("/{index}"))).is_hit());
    let stored = stored.count();
    assert!((1..=OBJECTS / 2).contains(&stored), "{stored}");
}
