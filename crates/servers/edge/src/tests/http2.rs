use bytes::Bytes;
use futures_util::future::join_all;
use http::Request;

use super::Rig;
use super::client::{exchange, fetch, http2};
use super::origin::pattern;

#[test]
fn many_streams_at_once_each_get_their_own_body() {
    let rig = Rig::start();
    rig.block_on(async {
        let sender = &http2(&rig, "a.test").await;
        for _ in ["misses", "hits"] {
            let check = async |length| {
                let reply = fetch(sender, &format!("https://a.test/bytes/{length}")).await;
                assert!(reply.body == pattern(length), "{length}");
            };
            join_all((0..40).map(|n| n * n * 100).map(check)).await;
        }
    });
    assert_eq!(rig.origin.requests(), 40);
}

#[test]
fn a_connection_serves_its_own_sites_names_and_no_others() {
    let rig = Rig::start();
    rig.publish("a", &["a.test", "*.a.test"], |_| {});
    rig.publish("b", &["b.test", "taken.a.test"], |_| {});
    rig.block_on(async {
        let sender = http2(&rig, "a.test").await;
        for (host, status) in [
            ("b.test", 421),
            ("taken.a.test", 421),
            ("deep.www.a.test", 421),
            ("127.0.0.1", 421),
            ("www.a.test", 200),
            ("WWW.A.test.:8443", 200),
        ] {
            assert_eq!(fetch(&sender, &format!("https://{host}/")).await.status, status, "{host}");
        }
    });
}

#[test]
fn the_origin_gets_one_cookie_field_and_the_authority_as_host() {
    let rig = Rig::start();
    let request =
        Request::get("https://a.test/echo").header("cookie", "a=1").header("cookie", "b=2");
    let request = request.body(Bytes::new()).unwrap();
    let reply =
        rig.block_on(async { exchange(&http2(&rig, "a.test").await, request).await.unwrap() });
    for line in ["GET /echo", "cookie: a=1; b=2", "host: a.test", "via: 2 phoenix"] {
        assert!(reply.text().lines().any(|seen| seen == line), "{line} in {}", reply.text());
    }
}

#[test]
fn head_an_upload_and_bad_heads_each_get_their_answer_on_one_connection() {
    let rig = Rig::start();
    rig.block_on(async {
        let sender = http2(&rig, "a.test").await;
        let send = async |request: http::request::Builder, body| {
            exchange(&sender, request.body(body).unwrap()).await.unwrap()
        };
        let other_host = Request::get("https://a.test/").header("host", "b.test");
        assert_eq!(send(other_host, Bytes::new()).await.status, 400);
        let large = Request::get("https://a.test/").header("x", "a".repeat(70_000));
        let refused = send(large, Bytes::new()).await;
        assert_eq!(
            (refused.status, refused.field("cache-status")),
            (431, "phoenix; detail=too-large")
        );

        let head = send(Request::head("https://a.test/bytes/99"), Bytes::new()).await;
        assert_eq!((head.field("content-length"), head.body.len()), ("99", 0));
        let upload = pattern(3_000_000);
        assert!(send(Request::post("https://a.test/mirror"), upload.clone()).await.body == upload);
    });
}

#[test]
fn a_visitor_who_opens_no_window_is_cut_off() {
    let rig = Rig::with("timeouts.send = '500ms'");
    rig.block_on(async {
        let mut sender = http2(&rig, "a.test").await;
        let request = Request::get("https://a.test/endless").body(()).unwrap();
        let mut body = sender.send_request(request, true).unwrap().0.await.unwrap().into_body();
        while body.data().await.unwrap().is_ok() {}
    });
    assert!(rig.origin.poured() < 32 << 20, "{}", rig.origin.poured());
}
