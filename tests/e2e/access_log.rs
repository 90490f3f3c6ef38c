//! What the edge writes to a site's log, as its owner reads it.

use std::fs::{self, File};

use fixtures::eventually;
use serde_json::{Value, json};

use crate::harness::{Gate, Http, Origin, Phoenix, Request, Setup, canary, files_under, site};

const LOGS: [&str; 5] = ["site", "logs", "localhost", "--state", "state"];

fn entries(text: &str) -> Vec<Value> {
    let whole_lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole_lines.map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn await_entries(setup: &Setup, count: usize) -> Vec<Value> {
    let read = || entries(&setup.run(&LOGS).success());
    eventually("the log's entries", || Some(read()).filter(|entries| entries.len() >= count))
}

#[test]
fn the_owner_reads_every_kind_of_request_also_after_a_restart_and_the_host_reads_none() {
    let gate = Gate::default();
    let held = gate.clone();
    let origin = Origin::start(move |x| {
        if x.request.target() == "/held" {
            held.wait();
        }
        x.reply(200, &["cache-control: max-age=60"], "hello");
    });
    let rule = "access_log = true\n[[site.rule]]\nmatch.path = '/secret'\ndeny = true\n";
    let (setup, sites) =
        (Setup::new(), site("localhost", &origin) + rule + &site("quiet.test", &origin));
    let mut phoenix = setup.up(&sites);
    phoenix.visitor("quiet.test").get("/").ok();
    let mut leaving = phoenix.client().wire(Http::H1);
    leaving.send("GET /held HTTP/1.1\r\nHost: localhost\r\n\r\n");
    origin.wait_for_requests(2);
    drop(leaving);
    await_entries(&setup, 1);
    gate.open();

    let (path, agent) = (format!("/{}?a=1", canary()), format!("\"}}\t{}", canary()));
    let mut connection = phoenix.client().connect(Http::H2);
    connection.send(Request::get(&path).header("user-agent", &agent));
    connection.get(&path);
    connection.get("/secret");
    // These are written by the stop, if not before.
    phoenix.stop();
    let mut seen = phoenix.stdout() + &phoenix.stderr();
    for file in files_under(&setup.state()) {
        seen += &String::from_utf8_lossy(&fs::read(file).unwrap());
    }
    assert!(!seen.contains(&path[1..17]) && !seen.contains(&agent[3..]));

    let _phoenix = setup.up(&sites);
    let entries = await_entries(&setup, 4);
    let column = |name: &str| Value::from_iter(entries.iter().map(|entry| entry[name].clone()));
    assert_eq!(column("target"), json!(["/held", path, path, "/secret"]));
    assert_eq!(column("status"), json!([null, 200, 200, 403]));
    assert_eq!(column("cache"), json!([null, "miss", "hit", "none"]));
    let fields = ["client", "protocol", "method", "host", "bytes", "user_agent"];
    let second = Value::from_iter(fields.map(|name| entries[1][name].clone()));
    assert_eq!(second, json!(["127.0.0.1", "HTTP/2.0", "GET", "localhost", 5, agent]));
    assert!(setup.run(&["site", "logs", "quiet.test", "--state", "state"]).success().is_empty());
}

#[test]
fn follow_prints_requests_as_they_come() {
    let origin = Origin::saying("hello");
    let phoenix = Phoenix::proxy_with(&origin, "access_log = true\n");
    let output = phoenix.setup.path("followed");
    let mut command = phoenix.setup.command(&LOGS);
    let _follower =
        Follower(command.arg("--follow").stdout(File::create(&output).unwrap()).spawn().unwrap());
    for (n, path) in ["/first", "/second"].into_iter().enumerate() {
        phoenix.get(path).ok();
        let printed = || entries(&fs::read_to_string(&output).unwrap()).get(n).cloned();
        assert_eq!(eventually("the next line", printed)["target"], path);
    }
}

struct Follower(std::process::Child);

impl Drop for Follower {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}
