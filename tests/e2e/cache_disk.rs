//! Promise 4 for the cache: the test is the host, and does what it likes to the folder.

use std::fs;
use std::path::PathBuf;

use fixtures::eventually;

use crate::harness::{
    Haystack, Http, Origin, Phoenix, Request, Setup, assert_contains, canary, files_under, noise,
    run, site,
};

/// Some fit one chunk and some need many; every other one has a validator.
const SIZES: [usize; 6] = [10, 5000, 200_000, 200_000, 900_000, 900_000];

/// An origin with one object for each of [`SIZES`], behind an edge with no memory tier.
struct Stage {
    setup: Setup,
    origin: Origin,
    word: String,
    bodies: Vec<Vec<u8>>,
}

impl Stage {
    fn new() -> Self {
        let word = canary();
        let bodies = SIZES.map(|size| [word.as_bytes(), &noise(size), word.as_bytes()].concat());
        let origin = Origin::start({
            let (word, bodies) = (word.clone(), bodies.clone());
            move |x| {
                let number: usize = x.request.target().rsplit('=').next().unwrap().parse().unwrap();
                let validator = if number.is_multiple_of(2) { "etag" } else { "x-other" };
                let own = [
                    format!("{validator}: \"{number}\""),
                    format!("cache-tag: {word}"),
                    format!("x-{word}: {word}"),
                ];
                let shared = ["cache-control: max-age=3600", "vary: x-asked"];
                x.reply(
                    200,
                    &[&own.each_ref().map(String::as_str)[..], &shared].concat(),
                    &bodies[number],
                );
            }
        });
        let setup = Setup::new().edge("cache = { memory = '0B', disk = '64MiB' }");
        setup.write_config(&site("localhost", &origin));
        Self { setup, origin, word, bodies: bodies.into() }
    }

    fn up(&self) -> Phoenix {
        self.setup.up_with(&["phoenix.toml"])
    }

    /// Checks every object, and returns how many requests that took at the origin.
    fn visit(&self, phoenix: &Phoenix) -> usize {
        let before = self.origin.requests().len();
        let mut connection = phoenix.client().connect(Http::H2);
        for (number, body) in self.bodies.iter().enumerate() {
            // The port is part of the key, and changes with each start.
            let request = Request::get(&format!("/{0}?{0}={number}", self.word)).host("localhost");
            let response = connection.send(request.header("x-asked", &self.word));
            assert!(response.status() == 200 && response.body == *body, "object {number}");
            assert_eq!(response.header(&format!("x-{}", self.word)), Some(&*self.word));
        }
        self.origin.requests().len() - before
    }

    /// Visits until every object has a sound file, and returns those by size.
    fn warm(&self, phoenix: &Phoenix) -> Vec<(PathBuf, Vec<u8>)> {
        eventually("every object to be on disk", || {
            let all_hits = self.visit(phoenix) == 0;
            let named =
                self.files().into_iter().filter(|file| file.file_name().unwrap().len() == 64);
            let mut files: Vec<_> =
                named.filter_map(|file| Some((file.clone(), fs::read(file).ok()?))).collect();
            files.sort_by_key(|(_, bytes)| bytes.len());
            (all_hits && files.len() == SIZES.len()).then_some(files)
        })
    }

    fn files(&self) -> Vec<PathBuf> {
        files_under(&self.setup.state().join("cache"))
    }
}

#[test]
fn the_host_finds_no_url_header_or_body_and_the_cache_is_warm_after_a_kill() {
    let stage = Stage::new();
    let mut phoenix = stage.up();
    stage.warm(&phoenix);
    phoenix.process().kill_tree();
    phoenix.wait();

    let seen = Haystack::files(files_under(&stage.setup.path("")));
    assert!(seen.holds("phoenix: ready"), "the search covers the output");
    assert!(!seen.holds(&stage.word) && !seen.holds("max-age"));
    assert!(stage.bodies.iter().all(|body| !seen.holds(&body[body.len() / 2..][..16])));
    assert_eq!(stage.visit(&stage.up()), 0);
}

#[test]
fn whatever_the_host_does_to_the_files_every_response_is_right() {
    type Damage = fn(own: &[u8], neighbour: &[u8]) -> Option<Vec<u8>>;
    fn flipped(bytes: &[u8], at: usize) -> Option<Vec<u8>> {
        Some([&bytes[..at], &[!bytes[at]], &bytes[at + 1..]].concat())
    }
    let damages: [(&str, Damage); 7] = [
        ("flip the start", |own, _| flipped(own, 1)),
        ("flip the middle", |own, _| flipped(own, own.len() / 2)),
        ("flip the end", |own, _| flipped(own, own.len() - 9)),
        ("swap", |_, neighbour| Some(neighbour.to_vec())),
        ("splice", |own, neighbour| Some([&neighbour[..1000], &own[1000..]].concat())),
        ("cut", |own, _| Some(own[..own.len() * 2 / 3].to_vec())),
        ("delete", |_, _| None),
    ];
    let stage = Stage::new();
    let mut phoenix = stage.up();
    let first = stage.warm(&phoenix);
    for stopped in [false, true] {
        for (name, damage) in damages {
            let files = stage.warm(&phoenix);
            if stopped {
                phoenix.stop();
            }
            for (index, (path, own)) in files.iter().enumerate() {
                match damage(own, &files[index ^ 1].1) {
                    Some(bytes) => fs::write(path, bytes).unwrap(),
                    None => fs::remove_file(path).unwrap(),
                }
            }
            if stopped {
                phoenix = stage.up();
            }
            assert_eq!(stage.visit(&phoenix), SIZES.len(), "{name}, stopped: {stopped}");
        }

        // A running edge knows that it wrote newer files. After a restart these are as good.
        stage.warm(&phoenix);
        if stopped {
            phoenix.stop();
        }
        first.iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
        if stopped {
            phoenix = stage.up();
        }
        assert_eq!(stage.visit(&phoenix), if stopped { 0 } else { SIZES.len() });
    }
}

#[test]
fn a_fill_that_a_kill_cut_short_leaves_nothing() {
    let body = noise(2 << 20);
    let origin = Origin::start({
        let body = body.clone();
        move |x| {
            x.head(
                200,
                &["cache-control: max-age=3600", &format!("content-length: {}", body.len())],
            );
            x.wire.send(
                &body[..if x.request.header("x-half").is_some() { 1 << 20 } else { body.len() }],
            );
        }
    });
    let setup = Setup::new().edge("cache.disk = '64MiB'");
    let mut phoenix = setup.up(&site("localhost", &origin));
    let request = Request::get("/").host("localhost");
    let mut connection = phoenix.client().connect(Http::H1);
    let _download = connection.try_start(request.clone().header("x-half", "1")).unwrap();
    let partial = eventually("a file", || files_under(&setup.state().join("cache")).pop());
    phoenix.process().kill_tree();
    phoenix.wait();

    let phoenix = setup.up_with(&["phoenix.toml"]);
    assert!(phoenix.client().connect(Http::H1).send(request).body == body);
    eventually("the unfinished file to go", || (!partial.exists()).then_some(()));
}

#[test]
fn a_full_or_read_only_disk_costs_only_hits() {
    let Some(mut unshare) = fixtures::tool("unshare") else { return };
    if run(unshare.args(["-Urm", "mount", "-t", "tmpfs", "none", "/tmp"])).code != Some(0) {
        return fixtures::skip("it takes a user namespace to mount a small disk");
    }
    for (options, cause) in [("size=300k", "No space left"), ("ro", "Read-only file system")] {
        let stage = Stage::new();
        fs::create_dir_all(stage.setup.state().join("cache")).unwrap();
        let script =
            r#"mount -t tmpfs -o "$1" none state/cache && exec "$0" up --state state phoenix.toml"#;
        let mut command = stage.setup.program("unshare");
        command.args(["-Urm", "sh", "-c", script, env!("CARGO_BIN_EXE_phoenix"), options]);
        let phoenix = Phoenix::start(&stage.setup, command);
        assert_eq!(stage.visit(&phoenix), SIZES.len());
        eventually("a complaint", || phoenix.stderr().contains("the disk cache").then_some(()));
        assert_contains(&phoenix.stderr(), cause);
        stage.visit(&phoenix);
    }
}
