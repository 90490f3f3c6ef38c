//! The disk tier, under a host that reads and changes its folder.

use std::path::{Path, PathBuf};
use std::{fs, thread};

use cache::{Purge, Target};
use tempfile::TempDir;

use super::collapsing::settle;
use super::*;
use crate::DiskConfig;
use crate::disk::{DiskKeys, Spool};

/// More than two chunks, so that it is read piece by piece.
const LARGE: usize = 700_000;

/// With no memory, every hit is the disk's.
fn start(folder: &Path, memory: u64, key: &Key) -> Edge {
    let disk = Some(DiskConfig { folder: folder.join("cache"), limit: 16 << 20 });
    Edge::with(Config { memory, disk }, key.clone())
}

fn fresh() -> (TempDir, Edge) {
    let folder = TempDir::new().unwrap();
    let edge = start(folder.path(), 0, &Key::generate());
    (folder, edge)
}

fn files(folder: &TempDir) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder.path().join("cache")).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

fn flip(file: &Path, at: usize) {
    let mut bytes = fs::read(file).unwrap();
    bytes[at] ^= 1;
    fs::write(file, bytes).unwrap();
}

impl Edge {
    async fn written(&self) {
        settle().await;
        self.store.0.disk.as_ref().unwrap().settle().await;
        settle().await;
    }

    async fn store(&self, path: &str, lines: &str) -> Got {
        let got = self.send("GET", path, lines).await;
        self.written().await;
        got
    }
}

#[test]
fn bodies_of_every_size_and_variant_are_there_after_a_restart() {
    run(async {
        let (folder, edge) = fresh();
        let sizes = [0, 1, 2048, 131_071, 131_072, 131_073, 262_144, 262_145, LARGE];
        for size in sizes {
            for variant in 0..2 {
                edge.replies(200, &format!("{MINUTE}\nvary: x\ny: {variant}"), pattern(size));
                edge.store(&format!("/{size}"), &format!("x: {variant}")).await;
            }
        }
        fs::write(folder.path().join("cache/unfinished-0-0"), "left by a crash").unwrap();
        let edge = start(folder.path(), 0, &edge.key);
        edge.wait(7);
        for (size, variant) in sizes.into_iter().flat_map(|size| [(size, "1"), (size, "0")]) {
            let got = edge.send("GET", &format!("/{size}"), &format!("x: {variant}")).await;
            assert!(got.outcome() == "hit" && got.body == pattern(size), "{size}");
            assert!(got.headers["y"] == variant && got.headers["age"] == "7");
        }
        assert_eq!(files(&folder).len(), 2 * sizes.len());
    });
}

#[test]
fn files_show_no_text_and_no_exact_size() {
    run(async {
        let (folder, edge) = fresh();
        for count in [1, 200] {
            edge.replies(
                200,
                &format!("{MINUTE}\nx: {}", "marker".repeat(count / 9)),
                "marker".repeat(count),
            );
            edge.store(&format!("/marker{count}"), "").await;
        }
        let contents: Vec<_> = files(&folder).iter().map(|file| fs::read(file).unwrap()).collect();
        assert_eq!(contents[0].len(), contents[1].len());
        for needle in [&b"marker"[..], b"a.test", b"max-age", &[0; 6]] {
            assert!(!contents.concat().windows(needle.len()).any(|window| window == needle));
        }
    });
}

#[test]
fn damage_anywhere_still_gives_the_right_body() {
    for (size, validator) in [(5000, ""), (LARGE, ""), (LARGE, "etag: \"a\"")] {
        run(async {
            let (folder, edge) = fresh();
            let body = pattern(size);
            edge.replies(200, &format!("{MINUTE}\n{validator}"), &body);
            for damage in 0..12 {
                edge.store("/", "").await;
                let (file, asked) = (files(&folder).remove(0), edge.asked());
                let mut bytes = fs::read(&file).unwrap();
                match damage {
                    0..4 => flip(&file, 1 + size * damage / 4),
                    4 => flip(&file, bytes.len() - 1),
                    5 => flip(&file, bytes.len() - 100),
                    6 => fs::write(&file, &bytes[..bytes.len() / 2]).unwrap(),
                    7 => fs::write(&file, "").unwrap(),
                    8 => fs::remove_dir_all(file.parent().unwrap()).unwrap(),
                    9 => {
                        // In the large file, this swaps two whole chunks.
                        let chunk = (size / 2).min((128 << 10) + 16);
                        bytes[1..1 + 2 * chunk].rotate_left(chunk);
                        fs::write(&file, bytes).unwrap();
                    }
                    10 => fs::write(&file, [&bytes[..], b"more"].concat()).unwrap(),
                    _ => {
                        fs::remove_file(&file).unwrap();
                        rustix::fs::mkfifoat(rustix::fs::CWD, &file, rustix::fs::Mode::RWXU)
                            .unwrap();
                    }
                }
                assert!(edge.store("/", "").await.body == body, "damage {damage}");
                assert_eq!(edge.asked(), asked + 1, "damage {damage}");
            }
        });
    }
}

#[test]
fn a_body_is_never_finished_with_another_one() {
    for (old, new) in [("", ""), ("etag: \"a\"", "etag: \"b\"")] {
        run(async {
            let (folder, edge) = fresh();
            edge.replies(200, &format!("{MINUTE}\n{old}"), pattern(LARGE));
            edge.store("/", "").await;
            flip(&files(&folder)[0], LARGE / 2);
            edge.replies(200, &format!("{MINUTE}\n{new}"), vec![7; LARGE]);
            assert!(edge.open("GET", "/", "").await.unwrap().collect().await.is_err());
            assert!(edge.get("").await.body == vec![7; LARGE]);
        });
    }
}

#[test]
fn a_range_reads_only_its_chunks_and_resumes_by_range() {
    run(async {
        let (folder, edge) = fresh();
        let (body, lines) = (pattern(LARGE), format!("{MINUTE}\netag: \"a\""));
        edge.replies(200, &lines, &body);
        edge.store("/", "").await;
        flip(&files(&folder)[0], 10);
        flip(&files(&folder)[0], LARGE - 10);
        assert!(edge.get("range: bytes=200000-399999").await.body == body[200_000..400_000]);
        assert_eq!(edge.asked(), 1);
        edge.replies(
            206,
            &format!("{lines}\ncontent-range: bytes 655360-699999/700000"),
            &body[655_360..],
        );
        assert!(edge.get("range: bytes=600000-").await.body == body[600_000..]);
        assert_eq!(edge.last_request()["range"], "bytes=655360-699999");
    });
}

#[test]
fn swapped_files_are_misses() {
    for other in [("/other", "x: 1"), ("/", "x: 2")] {
        run(async {
            let (folder, edge) = fresh();
            let requests = [("/", "x: 1"), other];
            for (path, lines) in requests {
                edge.replies(200, &format!("{MINUTE}\nvary: x"), format!("{path} {lines}"));
                edge.store(path, lines).await;
            }
            let files = files(&folder);
            let contents = [1, 0].map(|index| fs::read(&files[index]).unwrap());
            files.iter().zip(contents).for_each(|(file, bytes)| fs::write(file, bytes).unwrap());
            let edge = start(folder.path(), 0, &edge.key);
            edge.replies(200, "", "origin");
            for (path, lines) in requests {
                assert_eq!(edge.send("GET", path, lines).await.body, "origin");
            }
        });
    }
}

#[test]
fn an_older_file_brings_back_nothing_replaced_or_purged() {
    run(async {
        let (folder, edge) = fresh();
        edge.replies(200, MINUTE, "old");
        edge.store("/", "").await;
        let file = files(&folder).remove(0);
        let old = fs::read(&file).unwrap();
        edge.replies(200, MINUTE, "new");
        edge.store("/", "cache-control: no-cache").await;
        fs::write(&file, &old).unwrap();
        assert_eq!(edge.store("/", "").await.summary(), (200, "miss", "new"));

        let purge = [Purge { number: 1, target: Target::All, soft: false }];
        for (floor, log, body) in [(0, &[][..], "old"), (0, &purge, "new"), (1, &[], "new")] {
            fs::write(&file, &old).unwrap();
            let edge = start(folder.path(), 0, &edge.key);
            edge.cache.purge(floor, log);
            edge.replies(200, MINUTE, "new");
            assert_eq!(edge.store("/", "").await.body, body);
        }
    });
}

#[test]
fn a_304_and_a_post_last_beyond_a_restart() {
    run(async {
        let (folder, edge) = fresh();
        edge.replies(200, "cache-control: max-age=1\netag: \"a\"", pattern(LARGE));
        edge.store("/", "").await;
        edge.wait(2);
        edge.replies(304, MINUTE, "");
        assert_eq!(edge.store("/", "").await.outcome(), "revalidated");
        assert_eq!(edge.get("").await.outcome(), "hit");

        let edge = start(folder.path(), 0, &edge.key);
        edge.wait(30);
        let got = edge.get("").await;
        assert!(got.outcome() == "hit" && got.body == pattern(LARGE));
        edge.replies(204, "", "");
        edge.send("DELETE", "/", "").await;
        edge.written().await;
        assert!(files(&folder).is_empty());
    });
}

#[test]
fn a_hot_object_moves_up_to_memory() {
    for size in [100, LARGE] {
        run(async {
            let (folder, edge) = fresh();
            edge.replies(200, MINUTE, pattern(size));
            edge.store("/", "").await;
            let edge = start(folder.path(), 8 << 20, &edge.key);
            edge.get("").await;
            assert_eq!(edge.store.0.memory.count(), 0);
            edge.get("").await;
            fs::remove_file(&files(&folder)[0]).unwrap();
            assert!(edge.get("").await.body == pattern(size) && edge.asked() == 0);
        });
    }
}

#[test]
fn the_folder_stays_within_its_limit_and_a_scan_spares_what_memory_serves() {
    run(async {
        let folder = TempDir::new().unwrap();
        let edge = start(folder.path(), 4 << 20, &Key::generate());
        edge.replies(200, MINUTE, pattern(400_000));
        edge.store("/", "").await;
        edge.get("").await;
        for number in 0..100 {
            edge.store(&format!("/{number}"), "").await;
            let size: u64 = files(&folder).iter().map(|file| file.metadata().unwrap().len()).sum();
            assert!(size <= edge.store.disk_used() && edge.store.disk_used() <= 16 << 20);
        }
        assert_eq!(start(folder.path(), 0, &edge.key).get("").await.outcome(), "hit");
    });
}

#[test]
fn a_slow_reader_and_a_late_one_read_the_file_that_is_being_written() {
    run(async {
        let (_folder, edge) = fresh();
        let (body, feed) = (pattern(3 << 20), edge.streams(MINUTE));
        let slow = edge.open("GET", "/", "").await.unwrap();
        let mut fast = edge.open("GET", "/", "").await.unwrap();
        for piece in body.chunks(1 << 16) {
            feed.send(Ok(Bytes::copy_from_slice(piece))).unwrap();
            fast.frame().await.unwrap().unwrap();
            assert!(edge.store.0.budget.allows(0, 1 << 20));
        }
        let late = edge.open("GET", "/", "").await.unwrap();
        drop(feed);
        for reader in [slow, late] {
            assert!(reader.collect().await.unwrap().to_bytes() == body);
        }
        assert_eq!(edge.asked(), 1);
    });
}

#[test]
fn a_body_that_outgrows_the_disk_still_reaches_a_slow_reader() {
    run(async {
        let (folder, edge) = fresh();
        let body = pattern(6 << 20);
        edge.replies(200, MINUTE, &body);
        let slow = edge.open("GET", "/", "").await.unwrap();
        edge.written().await;
        assert!(slow.collect().await.unwrap().to_bytes() == body && edge.asked() == 1);
        assert!(files(&folder).is_empty() && edge.store.disk_used() == 0);
    });
}

#[test]
fn a_folder_that_cannot_be_made_costs_only_hits() {
    run(async {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("cache"), "in the way").unwrap();
        let edge = start(folder.path(), 0, &Key::generate());
        edge.replies(200, MINUTE, pattern(LARGE));
        for _ in 0..2 {
            assert!(edge.store("/", "").await.body == pattern(LARGE));
        }
        assert_eq!((edge.asked(), edge.store.disk_used()), (2, 0));
    });
}

#[test]
fn what_the_writer_has_written_is_freed_by_the_thread_that_gave_it() {
    struct Piece(std::sync::mpsc::Sender<thread::ThreadId>);
    impl AsRef<[u8]> for Piece {
        fn as_ref(&self) -> &[u8] {
            b"piece"
        }
    }
    impl Drop for Piece {
        fn drop(&mut self) {
            self.0.send(thread::current().id()).unwrap();
        }
    }
    run(async {
        let (_folder, edge) = fresh();
        let keys = DiskKeys::new(&edge.key, secret::Digest::of(b""), 1);
        let mut spool = Spool::new(edge.store.0.disk.as_ref().unwrap(), &keys).unwrap();
        let (sender, freed_by) = std::sync::mpsc::channel();
        spool.push(Bytes::from_owner(Piece(sender)));
        let _spool = spool.flush().await.unwrap();
        assert_eq!(freed_by.try_recv(), Ok(thread::current().id()));
    });
}
