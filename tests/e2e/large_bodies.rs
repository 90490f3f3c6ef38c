//! Bodies stream, so their size does not show in the edge's memory.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use fixtures::eventually;

use crate::harness::{Http, Origin, Phoenix, Request, run};

const SIZE: usize = 2 << 30;
const PIECE: usize = 1 << 20;
const ALLOWED_KIB: u64 = 64 << 10;

/// Runs `traffic`, and checks what it added to the edge's peak memory.
fn adds_little_memory(origin: &Origin, traffic: impl FnOnce(&Phoenix)) {
    let phoenix = Phoenix::proxy(origin);
    let edge = phoenix.member("edge");
    let before = edge.status("VmRSS");
    traffic(&phoenix);
    let added = edge.status("VmHWM") - before;
    println!("added {added} KiB");
    assert!(added < ALLOWED_KIB, "{added} KiB");
}

/// Offers a cacheable body of [`SIZE`] as fast as it is taken.
fn large_origin(sent: Arc<AtomicUsize>) -> Origin {
    Origin::start(move |x| {
        x.head(200, &["cache-control: max-age=600", &format!("content-length: {SIZE}")]);
        let piece = vec![7; PIECE];
        for _ in 0..SIZE / PIECE {
            x.wire.send(&piece);
            sent.fetch_add(PIECE, Ordering::Relaxed);
        }
    })
}

#[test]
fn a_download_of_2_gib_adds_under_64_mib() {
    let Some(mut curl) = fixtures::tool("curl") else { return };
    adds_little_memory(&large_origin(Arc::default()), |phoenix| {
        curl.args(["-q", "-fsS", "--noproxy", "*", "-o", "/dev/null", "-w", "%{size_download}"]);
        curl.arg("--cacert").arg(phoenix.ca()).arg(phoenix.url("/"));
        assert_eq!(run(&mut curl).success(), SIZE.to_string());
    });
}

#[test]
fn an_upload_of_2_gib_adds_under_64_mib() {
    let Some(mut curl) = fixtures::tool("curl") else { return };
    let origin = Origin::options().streaming().start(|x| {
        let received: usize =
            (0..SIZE / PIECE).map(|_| x.wire.try_bytes(PIECE).unwrap().len()).sum();
        x.reply(200, &[], received.to_string());
    });
    let folder = tempfile::tempdir().unwrap();
    let sparse = folder.path().join("upload");
    File::create(&sparse).unwrap().set_len(SIZE as u64).unwrap();
    adds_little_memory(&origin, |phoenix| {
        curl.args(["-q", "-fsS", "--noproxy", "*", "-T"]).arg(&sparse);
        curl.arg("--cacert").arg(phoenix.ca()).arg(phoenix.url("/upload"));
        assert_eq!(run(&mut curl).success(), SIZE.to_string());
    });
}

#[test]
fn a_slow_reader_holds_a_fast_origin_back_and_adds_under_64_mib() {
    for http in Http::BOTH {
        let sent = Arc::new(AtomicUsize::new(0));
        adds_little_memory(&large_origin(sent.clone()), |phoenix| {
            let mut connection = phoenix.client().connect(http);
            let mut download = connection.try_start(Request::get("/")).unwrap();
            for _ in 0..3 {
                assert!(download.try_piece().unwrap().is_some());
                let mut last = (0, Instant::now());
                eventually("the origin to be held back", || {
                    let now = sent.load(Ordering::Relaxed);
                    last = if now == last.0 { last } else { (now, Instant::now()) };
                    (last.1.elapsed() > Duration::from_millis(200)).then_some(())
                });
            }
            assert!(sent.load(Ordering::Relaxed) < 64 << 20);
        });
    }
}
