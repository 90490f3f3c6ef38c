//! `phoenix site purge`, by the owner and by a delegate.

use std::fs;

use fixtures::eventually;

use crate::harness::{
    Finished, Gate, Http, Message, Origin, Phoenix, Request, Setup, assert_contains, files_under,
    site,
};

const PATHS: [&str; 5] = ["/a", "/a?x=1", "/blog/caf%C3%A9", "/blog/two", "/shop"];
const FRESH: &str = "cache-control: max-age=3600";

fn origin() -> Origin {
    Origin::start(|x| {
        let tags = match x.request.target() {
            "/blog/two" => "surrogate-key: news front",
            "/shop" => "cache-tag: goods, front",
            _ => "x-other: front",
        };
        let status = if x.request.header("if-none-match").is_some() { 304 } else { 200 };
        x.reply(status, &[FRESH, "etag: \"1\"", tags], "page");
    })
}

/// With no port in `Host`, the key is the same after a restart.
fn get(phoenix: &Phoenix, path: &str) -> Message {
    phoenix.client().connect(Http::H1).send(Request::get(path).host("localhost"))
}

fn misses(phoenix: &Phoenix) -> Vec<&'static str> {
    PATHS.into_iter().filter(|path| !get(phoenix, path).is_hit()).collect()
}

fn command(setup: &Setup, line: &str) -> Finished {
    setup.run(&line.split(' ').chain(["--state", "state"]).collect::<Vec<_>>())
}

fn purge(phoenix: &Phoenix, flags: &str) {
    let printed = command(&phoenix.setup, &format!("site purge localhost {flags}")).success();
    assert_contains(&printed, "purged on 1 edge");
}

#[test]
fn each_kind_of_purge_removes_what_it_names_and_nothing_else() {
    let origin = origin();
    let phoenix = Setup::new().up(&(site("localhost", &origin) + &site("other.test", &origin)));
    assert_eq!(misses(&phoenix), PATHS);
    phoenix.visitor("other.test").get("/a").ok();
    for (flags, purged) in [
        ("--url /a", &PATHS[..1]),
        ("--url https://localhost/a?x=1", &PATHS[1..2]),
        ("--url /blog/café", &PATHS[2..3]),
        ("--prefix /blog/", &PATHS[2..4]),
        ("--tag front", &PATHS[3..]),
        ("--tag goods --tag unused", &PATHS[4..]),
        ("--all", &PATHS[..]),
    ] {
        purge(&phoenix, flags);
        assert_eq!(misses(&phoenix), purged, "{flags}");
        assert_eq!(origin.last().header("if-none-match"), None);
    }
    assert!(phoenix.visitor("other.test").get("/a").is_hit());
    assert_eq!(get(&phoenix, "/shop").header("cache-tag"), None);
}

#[test]
fn a_soft_purge_has_the_reply_validated() {
    let origin = origin();
    let phoenix = Phoenix::proxy(&origin);
    get(&phoenix, "/a").ok();
    purge(&phoenix, "--url /a --soft");
    assert_eq!(get(&phoenix, "/a").ok(), "page");
    assert_eq!(origin.last().header("if-none-match"), Some("\"1\""));
    assert!(get(&phoenix, "/a").is_hit());
}

#[test]
fn a_purge_catches_a_fill_in_flight() {
    let gate = Gate::default();
    let origin = Origin::start({
        let gate = gate.clone();
        move |x| {
            x.head(200, &[FRESH, "content-length: 3"]);
            let is_first = x.request.header("x-first").is_some();
            if is_first {
                gate.wait();
            }
            x.wire.send(if is_first { "old" } else { "new" });
        }
    });
    let phoenix = Phoenix::proxy(&origin);
    let mut connection = phoenix.client().connect(Http::H2);
    let filling = connection.try_start(Request::get("/").header("x-first", "1")).unwrap();
    purge(&phoenix, "--url /");
    gate.open();
    assert_eq!(filling.try_finish().unwrap().ok(), "old");
    assert_eq!(phoenix.get("/").ok(), "new");
}

#[test]
fn a_purged_object_does_not_come_back_with_an_older_cache_folder() {
    let origin = origin();
    let setup = Setup::new().edge("cache.disk = '16MiB'");
    let mut phoenix = setup.up(&site("localhost", &origin));
    misses(&phoenix);
    let files = eventually("a finished file for each path", || {
        let mut files = files_under(&setup.state().join("cache"));
        files.retain(|file| file.file_name().unwrap().len() == 64);
        (files.len() == PATHS.len()).then_some(files)
    });
    let older: Vec<_> = files.iter().map(|file| fs::read(file).unwrap()).collect();
    purge(&phoenix, "--prefix /blog/");

    for lose_log in [false, true] {
        phoenix.stop();
        files.iter().zip(&older).for_each(|(file, bytes)| fs::write(file, bytes).unwrap());
        if lose_log {
            fs::remove_dir_all(setup.state().join("provisioner")).unwrap();
        }
        phoenix = setup.up_with(&["phoenix.toml"]);
        // With its log a site loses its cache key too, and so all that was stored.
        assert_eq!(misses(&phoenix), if lose_log { &PATHS[..] } else { &PATHS[2..4] });
    }
}

#[test]
fn a_delegate_purges_its_one_site_until_it_is_revoked() {
    let origin = origin();
    let phoenix = Setup::new().up(&(site("localhost", &origin) + &site("other.test", &origin)));
    let made = command(&phoenix.setup, "owner delegate --purge localhost --json").success();
    let made: serde_json::Value = serde_json::from_str(&made).unwrap();
    // Another machine, which has the key and nothing else.
    let job = Setup::new();
    job.write("purge.key", format!("{}\r\n", made["key"].as_str().unwrap()));
    let by_delegate = |domain| command(&job, &format!("site purge {domain} --all --key purge.key"));

    misses(&phoenix);
    phoenix.visitor("other.test").get("/a").ok();
    by_delegate("localhost").success();
    assert_eq!(misses(&phoenix), PATHS);
    by_delegate("other.test").failure(1);
    assert!(phoenix.visitor("other.test").get("/a").is_hit());

    let revoke =
        format!("owner delegate --purge localhost --revoke {}", made["id"].as_str().unwrap());
    command(&phoenix.setup, &revoke).success();
    by_delegate("localhost").failure(1);
    assert_eq!(misses(&phoenix), [""; 0]);
}
