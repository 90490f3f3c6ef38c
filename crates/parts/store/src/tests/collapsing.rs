//! Many visitors at once.

use cache::{Purge, Target};
use tokio::task::{JoinHandle, spawn_local, yield_now};

use super::*;

impl Edge {
    /// The origin answers nothing until [`Self::release`].
    pub(super) fn hold(&self) {
        self.origin.gate.forget_permits(usize::MAX);
    }

    pub(super) fn release(&self) {
        self.origin.gate.add_permits(1 << 20);
    }

    /// Returns once these visitors can get no further.
    pub(super) async fn crowd(
        &self,
        count: usize,
        lines: impl Fn(usize) -> String,
    ) -> Vec<JoinHandle<Got>> {
        let visit = |number| {
            let (edge, lines) = (self.clone(), lines(number));
            spawn_local(async move { edge.get(&lines).await })
        };
        let crowd = (0..count).map(visit).collect();
        settle().await;
        crowd
    }

    /// The next request gets a body that the test writes.
    pub(super) fn streams(&self, lines: &str) -> Feed {
        let (response, feed) = piped(200, lines);
        let mut response = Some(response);
        self.origin(move |_| response.take());
        feed
    }
}

/// Lets every task on this thread run until it waits.
pub(super) async fn settle() {
    for _ in 0..200 {
        yield_now().await;
    }
}

fn plain(_: usize) -> String {
    String::new()
}

#[test]
fn concurrent_misses_make_one_request_and_stream_to_all() {
    run(async {
        let edge = Edge::new();
        let feed = edge.streams(MINUTE);
        edge.hold();
        let crowd = edge.crowd(1000, plain).await;
        edge.release();
        feed.send(Ok("first ".into())).unwrap();
        let mut late = edge.open("GET", "/", "").await.unwrap();
        assert_eq!(late.headers()["cache-status"], "phoenix; fwd=miss; collapsed");
        assert_eq!(late.frame().await.unwrap().unwrap().into_data().unwrap(), "first ");
        feed.send(Ok("second".into())).unwrap();
        drop(feed);
        for visitor in crowd {
            assert_eq!(visitor.await.unwrap().body, "first second");
        }
        assert_eq!(edge.asked(), 1);
    });
}

#[test]
fn a_reply_for_one_visitor_reaches_no_other() {
    for (request, lines) in [
        ("", "cache-control: private, max-age=60"),
        ("", "cache-control: no-cache\netag: \"a\""),
        ("", "cache-control: max-age=60\nset-cookie: id=1"),
        ("", "cache-control: max-age=60\nvary: who"),
        ("authorization: x", MINUTE),
    ] {
        run(async {
            let edge = Edge::new();
            edge.origin(move |request| reply(200, lines, &request.headers()["who"]));
            edge.hold();
            let crowd = edge.crowd(20, |who| format!("who: {who}\n{request}")).await;
            assert_eq!(edge.asked(), 1);
            edge.release();
            for (who, visitor) in crowd.into_iter().enumerate() {
                assert_eq!(visitor.await.unwrap().body, who.to_string(), "{lines}");
            }
        });
    }
}

#[test]
fn each_variant_collapses_by_itself() {
    run(async {
        let edge = Edge::new();
        edge.origin(|request| reply(200, &format!("{MINUTE}\nvary: x"), &request.headers()["x"]));
        edge.hold();
        let crowd = edge.crowd(120, |number| format!("x: {}", number % 12)).await;
        edge.origin.gate.add_permits(1);
        settle().await;
        assert_eq!(edge.asked(), 12);
        edge.release();
        for (number, visitor) in crowd.into_iter().enumerate() {
            assert_eq!(visitor.await.unwrap().body, (number % 12).to_string());
        }
        assert_eq!(edge.asked(), 12);
    });
}

#[test]
fn requests_for_an_uncacheable_url_do_not_wait_for_each_other() {
    run(async {
        let edge = Edge::new();
        edge.replies(200, "cache-control: no-store", "");
        edge.get("").await;
        edge.hold();
        edge.crowd(10, |_| "if-none-match: \"mine\"".into()).await;
        assert_eq!(edge.asked(), 11);
        assert_eq!(edge.last_request()["if-none-match"], "\"mine\"");

        edge.replies(200, MINUTE, "");
        edge.release();
        settle().await;
        edge.wait(61);
        edge.hold();
        edge.crowd(10, plain).await;
        assert_eq!(edge.asked(), 12);
    });
}

#[test]
fn when_the_leader_vanishes_one_follower_takes_over() {
    run(async {
        let edge = Edge::new();
        edge.replies(200, MINUTE, "page");
        edge.hold();
        let mut crowd = edge.crowd(10, plain).await;
        crowd.remove(0).abort();
        settle().await;
        edge.release();
        for visitor in crowd {
            assert_eq!(visitor.await.unwrap().body, "page");
        }
        assert_eq!(edge.asked(), 2);
    });
}

#[test]
fn one_request_validates_or_fails_for_all() {
    for (status, age) in [(304, "0"), (503, "61")] {
        run(async {
            let edge = Edge::new();
            edge.replies(200, "cache-control: max-age=60, stale-if-error=9\netag: \"a\"", "page");
            edge.get("").await;
            edge.wait(61);
            edge.replies(status, "age: 0", "");
            edge.hold();
            let crowd = edge.crowd(10, plain).await;
            edge.release();
            for visitor in crowd {
                let got = visitor.await.unwrap();
                assert!(got.body == "page" && got.headers["age"] == age);
            }
            assert_eq!(edge.asked(), 2);
        });
    }
}

#[test]
fn stale_is_served_at_once_while_one_request_revalidates() {
    run(async {
        let edge = Edge::new();
        edge.replies(200, "cache-control: max-age=1, stale-while-revalidate=9", "old");
        edge.get("").await;
        edge.wait(5);
        edge.replies(200, MINUTE, "new");
        edge.hold();
        assert_eq!(edge.get("range: bytes=0-0").await.summary(), (206, "stale", "o"));
        assert_eq!(edge.get("").await.summary(), (200, "stale", "old"));
        edge.release();
        settle().await;
        assert_eq!(edge.get("").await.summary(), (200, "hit", "new"));
        assert!(edge.asked() == 2 && !edge.last_request().contains_key("range"));
    });
}

#[test]
fn a_purge_or_a_post_catches_a_fill_in_flight() {
    for by_purge in [true, false] {
        run(async {
            let edge = Edge::new();
            let feed = edge.streams(&format!("{MINUTE}\nsurrogate-key: t"));
            let first = edge.open("GET", "/", "").await.unwrap();
            edge.replies(200, "", "new");
            if by_purge {
                edge.cache
                    .purge(0, &[Purge { number: 1, target: Target::Tag("t".into()), soft: false }]);
            } else {
                edge.send("POST", "/", "").await;
            }
            let during = edge.crowd(1, plain).await.remove(0);
            feed.send(Ok("old".into())).unwrap();
            drop(feed);
            assert_eq!(first.collect().await.unwrap().to_bytes(), "old");
            assert_eq!(during.await.unwrap().body, "new");
            assert_eq!(edge.get("").await.body, "new");
        });
    }
}

#[test]
fn a_range_miss_fetches_the_whole_once() {
    run(async {
        let edge = Edge::new();
        edge.origin(|request| match request.headers().get("range").map(|range| range.as_bytes()) {
            Some(b"bytes=0-") => {
                reply(206, &format!("{MINUTE}\ncontent-range: bytes 0-4/5"), "whole")
            }
            Some(_) => reply(206, &format!("{MINUTE}\ncontent-range: bytes 1-2/5"), "ho"),
            None => reply(200, &format!("{MINUTE}\ncontent-length: 5"), "whole"),
        });
        edge.hold();
        let crowd = edge.crowd(10, |_| "range: bytes=1-2".into()).await;
        edge.release();
        for visitor in crowd {
            assert_eq!(visitor.await.unwrap().body, "ho");
        }
        assert_eq!((edge.get("").await.summary(), edge.asked()), ((200, "hit", "whole"), 2));

        assert_eq!(edge.send("GET", "/video", "range: bytes=0-").await.status, 206);
        let whole = edge.send("GET", "/video", "").await;
        assert_eq!((whole.summary(), edge.asked()), ((200, "hit", "whole"), 3));
        assert!(!whole.headers.contains_key("content-range"));
    });
}

#[test]
fn a_stalled_reader_neither_holds_up_others_nor_piles_up_memory() {
    run(async {
        let edge = Edge::new();
        let large = pattern(20 << 20);
        edge.replies(200, &format!("{MINUTE}\netag: \"a\""), &large);
        let stalled = edge.open("GET", "/", "").await.unwrap();
        let mut fast = edge.open("GET", "/", "").await.unwrap().into_body();
        let mut got = Vec::new();
        while let Some(frame) = fast.frame().await {
            got.extend_from_slice(&frame.unwrap().into_data().unwrap());
            assert!(edge.store.0.budget.allows(0, 1 << 20));
        }
        assert!(got == large && edge.asked() == 1);
        assert!(stalled.collect().await.unwrap().to_bytes() == large && edge.asked() == 2);
    });
}

#[test]
fn a_fill_outlives_its_visitor() {
    run(async {
        let edge = Edge::new();
        let feed = edge.streams(MINUTE);
        drop(edge.open("GET", "/", "").await);
        settle().await;
        feed.send(Ok("page".into())).unwrap();
        drop(feed);
        settle().await;
        assert_eq!(edge.get("").await.summary(), (200, "hit", "page"));
    });
}
