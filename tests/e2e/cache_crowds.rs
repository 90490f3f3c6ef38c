//! Many visitors, or very large objects, at the cache.

use crate::harness::{Gate, Http, Origin, Request, Setup, noise, site};

#[test]
fn a_thousand_concurrent_misses_make_one_origin_request() {
    let (head, rest, body) = (Gate::default(), Gate::default(), noise(20_000));
    let origin = Origin::start({
        let (head, rest, body) = (head.clone(), rest.clone(), body.clone());
        move |x| {
            head.wait();
            x.head(200, &["cache-control: max-age=600", "transfer-encoding: chunked"]);
            x.wire.send_chunk(&body[..100]);
            rest.wait();
            x.wire.send_chunk(&body[100..]).send_chunk("");
        }
    });
    // A busy machine may take longer than the default to open all the connections.
    let phoenix = Setup::new().edge("timeouts.head = '5m'").up(&site("localhost", &origin));
    // Both ends of each connection are open at once, which is more than a default limit allows.
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let files = rustix::process::Rlimit { current: files.maximum, ..files };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, files).unwrap();

    let client = phoenix.client();
    let mut visitors: Vec<_> = (0..1000).map(|_| client.wire(Http::H1)).collect();
    for visitor in &mut visitors {
        visitor.send("GET / HTTP/1.1\r\nhost: localhost\r\n\r\n");
    }
    origin.wait_for_requests(1);
    head.open();
    // Every visitor is being answered while the origin has not finished.
    let heads: Vec<_> = visitors.iter_mut().map(|visitor| visitor.try_head().unwrap()).collect();
    rest.open();
    for (visitor, mut response) in visitors.iter_mut().zip(heads) {
        visitor.try_body(&mut response).unwrap();
        assert!(response.status() == 200 && !response.is_hit() && response.body == body);
    }
    assert_eq!(origin.requests().len(), 1);
}

/// bench/capacity does the same with 2 GiB.
#[test]
fn a_large_object_with_a_stalled_reader_adds_little_memory() {
    const PIECES: usize = 160;
    for disk in ["0B", "1GiB"] {
        let piece = noise(1 << 20);
        let origin = Origin::start({
            let piece = piece.clone();
            move |x| {
                x.head(
                    200,
                    &["cache-control: max-age=600", "etag: \"1\"", "transfer-encoding: chunked"],
                );
                for _ in 0..PIECES {
                    x.wire.send_chunk(&piece);
                }
                x.wire.send_chunk("");
            }
        });
        let setup = Setup::new().edge(&format!("cache.disk = '{disk}'"));
        let phoenix = setup.up(&site("localhost", &origin));
        let edge = phoenix.member("edge");
        let mut connections = [Http::H1, Http::H2].map(|http| phoenix.client().connect(http));
        let before = edge.status("VmRSS");

        let downloads = connections.each_mut().map(|one| one.try_start(Request::get("/")).unwrap());
        // The second is not read until the first has ended.
        for mut download in downloads {
            let (twice, mut offset) = (piece.repeat(2), 0);
            while let Some(got) = download.try_piece().unwrap() {
                assert!(twice[offset % piece.len()..].starts_with(&got));
                offset += got.len();
            }
            assert_eq!(offset, PIECES * piece.len());
        }
        let added = edge.status("VmHWM") - before;
        assert!(added < 64 << 10, "it added {added} KiB");
        assert!(disk == "0B" || origin.requests().len() == 1);
    }
}
