//! What is stored, and what later requests get.

use cache::{Purge, Target, Ttl};

use super::*;

#[test]
fn a_reply_is_reused_until_its_lifetime_ends() {
    run(async {
        let edge = Edge::new();
        edge.replies(200, MINUTE, "one");
        assert_eq!(edge.get("").await.headers["cache-status"], "phoenix; fwd=miss; stored");
        edge.replies(200, MINUTE, "two");
        edge.wait(59);
        let hit = edge.get("").await;
        assert_eq!(hit.summary(), (200, "hit", "one"));
        assert_eq!(hit.headers["age"], "59");
        edge.wait(1);
        assert_eq!(edge.get("").await.summary(), (200, "miss", "two"));
    });
}

#[test]
fn no_other_visitor_gets_a_cookie() {
    run(async {
        for (ttl, second) in [(Ttl::Origin, "miss"), (Ttl::Forced(Duration::from_secs(9)), "hit")] {
            let mut edge = Edge::new();
            edge.options.ttl = ttl;
            edge.replies(200, &format!("{MINUTE}\nset-cookie: id=1"), "page");
            assert_eq!(edge.get("").await.headers["set-cookie"], "id=1");
            edge.replies(200, MINUTE, "page");
            let other = edge.get("").await;
            assert_eq!((other.outcome(), other.headers.get("set-cookie")), (second, None));
        }
    });
}

#[test]
fn head_has_the_real_length_and_never_stores_an_empty_body() {
    run(async {
        let edge = Edge::new();
        edge.replies(200, &format!("{MINUTE}\ncontent-length: 5"), "");
        assert_eq!(edge.send("HEAD", "/", "").await.headers["content-length"], "5");
        edge.replies(200, MINUTE, "whole");
        assert_eq!(edge.get("").await.body, "whole");
        let head = edge.send("HEAD", "/", "").await;
        assert_eq!(head.summary(), (200, "hit", ""));
        assert_eq!(head.headers["content-length"], "5");
    });
}

#[test]
fn each_variant_gets_its_own_reply() {
    run(async {
        let edge = Edge::new();
        edge.origin(|request| {
            let last = request.headers().get_all("x").iter().next_back().unwrap();
            reply(200, &format!("{MINUTE}\nvary: x"), last)
        });
        for outcome in ["miss", "hit"] {
            assert_eq!(edge.get("x: a\nx: b").await.summary(), (200, outcome, "b"));
            assert_eq!(edge.get("x: a\nx: c").await.summary(), (200, outcome, "c"));
        }
    });
}

#[test]
fn a_304_keeps_the_stored_length_and_encoding_and_shares_no_cookie() {
    run(async {
        let edge = Edge::new();
        edge.replies(
            200,
            &format!("{MINUTE}\netag: \"a\"\ncontent-encoding: gzip\nx: 1"),
            "packed",
        );
        edge.get("").await;
        edge.wait(61);
        edge.replies(304, "content-length: 0\nx: 2\nset-cookie: id=1", "");
        for outcome in ["revalidated", "hit"] {
            let got = edge.get("").await;
            assert_eq!(got.summary(), (200, outcome, "packed"));
            let values = ["content-length", "content-encoding", "x"].map(|name| &got.headers[name]);
            assert_eq!(values, ["6", "gzip", "2"]);
            assert_eq!(got.headers.contains_key("set-cookie"), outcome == "revalidated");
        }
        assert_eq!(edge.last_request()["if-none-match"], "\"a\"");
    });
}

#[test]
fn a_304_that_turns_private_ends_the_sharing() {
    run(async {
        let edge = Edge::new();
        edge.replies(200, &format!("{MINUTE}\netag: \"a\""), "one");
        edge.get("").await;
        edge.wait(61);
        edge.replies(304, "cache-control: private, max-age=60", "");
        assert_eq!(edge.get("").await.body, "one");
        edge.replies(200, "", "two");
        assert_eq!(edge.get("").await.body, "two");
        assert!(!edge.last_request().contains_key("if-none-match"));
    });
}

#[test]
fn a_plain_request_after_a_range_gets_the_whole_body() {
    run(async {
        let edge = Edge::new();
        edge.origin(|request| match request.headers().get("range") {
            Some(_) => reply(206, &format!("{MINUTE}\ncontent-range: bytes 1-2/5"), "ho"),
            None => reply(200, MINUTE, "whole"),
        });
        assert_eq!(edge.get("range: bytes=1-2").await.summary(), (206, "miss", "ho"));
        assert_eq!(edge.get("").await.body, "whole");
        assert_eq!(edge.get("range: bytes=-2").await.summary(), (206, "hit", "le"));
    });
}

#[test]
fn a_body_that_breaks_off_is_an_error_and_is_not_stored() {
    run(async {
        for length in ["", "content-length: 9", "content-length: 2"] {
            let edge = Edge::new();
            edge.origin(move |_| {
                let (response, feed) = piped(200, &format!("{MINUTE}\n{length}"));
                feed.send(Ok("half".into())).unwrap();
                if length.is_empty() {
                    feed.send(Err("reset".into())).unwrap();
                }
                Some(response)
            });
            assert!(edge.open("GET", "/", "").await.unwrap().collect().await.is_err());
            edge.replies(200, MINUTE, "whole");
            assert_eq!(edge.get("").await.body, "whole");
        }
    });
}

#[test]
fn an_unsafe_method_outdates_every_variant_and_a_fill_in_flight() {
    run(async {
        let edge = Edge::new();
        edge.replies(200, &format!("{MINUTE}\nvary: x"), "old");
        edge.get("x: 1").await;
        let (response, feed) = piped(200, &format!("{MINUTE}\nvary: x"));
        let mut response = Some(response);
        edge.origin(move |_| response.take());
        let filling = edge.open("GET", "/", "x: 2").await.unwrap();

        edge.replies(500, "", "");
        edge.send("POST", "/", "").await;
        assert_eq!(edge.get("x: 1").await.outcome(), "hit");
        edge.replies(200, &format!("{MINUTE}\nvary: x"), "new");
        edge.send("POST", "/", "").await;
        drop(feed);
        filling.collect().await.unwrap();
        assert_eq!(edge.get("x: 1").await.body, "new");
        assert_eq!(edge.get("x: 2").await.body, "new");
    });
}

#[test]
fn an_authorized_request_shares_only_what_is_public() {
    run(async {
        let edge = Edge::new();
        edge.replies(200, MINUTE, "anonymous");
        edge.get("").await;
        edge.replies(200, MINUTE, "account");
        assert_eq!(edge.get("authorization: x").await.body, "account");
        assert_eq!(edge.get("").await.summary(), (200, "hit", "anonymous"));
    });
}

#[test]
fn another_site_key_or_rule_set_finds_nothing() {
    run(async {
        let mut edge = Edge::new();
        edge.replies(200, MINUTE, "page");
        edge.get("").await;
        for (id, key, rules, outcome) in [
            ("site", edge.key.clone(), "rules", "hit"),
            ("other", edge.key.clone(), "rules", "miss"),
            ("site", Key::generate(), "rules", "miss"),
            ("site", edge.key.clone(), "other", "miss"),
        ] {
            edge.cache =
                edge.store.site(Digest::of(id.as_bytes()), &key, Digest::of(rules.as_bytes()));
            assert_eq!(edge.get("").await.outcome(), outcome);
        }
    });
}

#[test]
fn memory_stays_bounded_and_large_bodies_pass_whole() {
    run(async {
        let edge = Edge::new();
        edge.replies(200, MINUTE, pattern(100_000));
        for number in 0..200 {
            edge.send("GET", &format!("/{number}"), "").await;
        }
        assert!((7 << 20..=8 << 20).contains(&edge.store.0.memory.used()));
        let large = pattern(3 << 20);
        edge.replies(200, MINUTE, &large);
        for _ in 0..2 {
            let got = edge.get("").await;
            assert!(got.outcome() == "miss" && got.body == large);
        }
    });
}

#[test]
fn a_stale_reply_stands_in_for_a_failing_origin() {
    run(async {
        let edge = Edge::new();
        edge.replies(200, "cache-control: max-age=1, stale-if-error=100", "old");
        edge.get("").await;
        edge.wait(100);
        edge.replies(503, "", "down");
        assert_eq!(edge.get("").await.summary(), (200, "stale", "old"));
        edge.origin(|_| None);
        assert_eq!(edge.get("").await.summary(), (200, "stale", "old"));
        edge.wait(1);
        assert!(edge.open("GET", "/", "").await.is_err());
        assert_eq!(edge.asked(), 4);
    });
}

#[test]
fn a_soft_purge_validates_and_a_hard_one_fetches() {
    run(async {
        let edge = Edge::new();
        edge.origin(|request| match request.headers().get("if-none-match") {
            Some(_) => reply(304, "", ""),
            None => reply(200, &format!("{MINUTE}\netag: \"a\"\ncache-tag: t"), "page"),
        });
        edge.get("").await;
        let other_handle = edge.store.site(Digest::of(b"site"), &edge.key, Digest::of(b"new"));
        for (number, tag, soft, outcome) in
            [(1, "u", false, "hit"), (2, "t", true, "revalidated"), (3, "t", false, "miss")]
        {
            other_handle.purge(0, &[Purge { number, target: Target::Tag(tag.into()), soft }]);
            assert_eq!(edge.get("").await.outcome(), outcome);
            assert_eq!(edge.get("").await.outcome(), "hit");
        }
    });
}
