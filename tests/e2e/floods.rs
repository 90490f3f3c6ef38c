//! One site's flood leaves the others served.

use std::net::TcpStream;

use fixtures::eventually;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};

use crate::harness::{Gate, Http, Load, Origin, Phoenix, Setup, Wire, assert_contains, site};

fn two_sites(setup: &Setup, flooded: &Origin, other: &Origin) -> Phoenix {
    setup.up(&(site("flooded.test", flooded) + &site("other.test", other)))
}

/// The value of the first sample whose line starts with `name`.
fn metric(phoenix: &Phoenix, name: &str) -> u64 {
    let mut admin = Wire::connect(phoenix.line_after("admin on ").trim().parse().unwrap());
    let page = admin.send("GET /metrics HTTP/1.0\r\n\r\n").response().ok();
    page.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().parse().unwrap()
}

#[test]
fn with_5000_slow_connections_open_another_sites_visitors_are_served() {
    const SLOW: u64 = 5000;
    let most = getrlimit(Resource::Nofile).maximum;
    if most.is_some_and(|most| most < 3 * SLOW) {
        return fixtures::skip("the hard limit on open files is too low");
    }
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let (flooded, other) = (Origin::saying("flooded"), Origin::saying("other"));
    // The deadlines would end them while a busy machine is still opening the rest.
    let setup = Setup::new()
        .edge("admin = '127.0.0.1:0'")
        .edge("timeouts = { handshake = '5m', head = '5m' }");
    let phoenix = two_sites(&setup, &flooded, &other);
    let (edge, client) = (phoenix.member("edge"), phoenix.visitor("flooded.test"));
    let before = edge.status("VmRSS");

    let stall = |n| {
        let (mut wire, start): (_, &[u8]) = match n % 4 {
            0 => (Wire::connect(phoenix.address), b"\x16\x03\x01\x02\x00\x01"),
            1 => (client.wire(Http::H2), b"PRI * HTTP/2.0\r\n"),
            _ => (client.wire(Http::H1), b"GET / HTTP/1.1\r\nHost: flooded.test\r\nX-Slow: "),
        };
        wire.send(start);
        wire
    };
    let _slow: Vec<Wire> = (0..SLOW).map(stall).collect();

    let visitor = phoenix.visitor("other.test");
    let load = Load::default().on_open_connections(&visitor).on_new_connections(&visitor);
    assert_eq!(load.finish(), [""; 0]);
    assert!(metric(&phoenix, "phoenix_connections ") >= SLOW);
    let each = (edge.status("VmRSS") - before) / SLOW;
    println!("{each} KiB a connection");
    assert!(each < 64, "{each} KiB a connection");
}

#[test]
fn a_site_that_is_flooded_while_its_origin_hangs_is_shed_and_the_other_is_served() {
    let gate = Gate::default();
    let held = gate.clone();
    let flooded = Origin::start(move |x| {
        held.wait();
        x.reply(200, &[], "late");
    });
    let setup = Setup::new()
        .edge("admin = '127.0.0.1:0'")
        .edge("limits = { connections = 200, site_waiting = 50 }");
    let other = Origin::saying("other");
    let phoenix = two_sites(&setup, &flooded, &other);
    let (visitor, client) = (phoenix.visitor("other.test"), phoenix.visitor("flooded.test"));
    let load = Load::default().on_open_connections(&visitor).on_new_connections(&visitor);

    let mut flood = Vec::new();
    for n in 0..300 {
        let Ok(mut connection) = client.try_handshake(Http::H1).map(Wire::new) else { continue };
        connection.send(format!("GET /{n} HTTP/1.1\r\nHost: flooded.test\r\n\r\n"));
        flood.push(connection);
    }
    flooded.wait_for_requests(50);
    assert_eq!(load.finish(), [""; 0]);
    assert_eq!(flooded.requests().len(), 50);
    for limit in ["site_connections", "site_waiting"] {
        assert!(
            metric(&phoenix, &format!("phoenix_limited_total{{limit=\"{limit}\"}}")) > 0,
            "{limit}"
        );
    }
    gate.open();
    assert_eq!(flood[0].response().ok(), "late");
}

/// More connections than 100 descriptors can hold.
fn overfill(phoenix: &Phoenix) {
    let silent: Vec<_> = (0..150).map(|_| TcpStream::connect(phoenix.address).unwrap()).collect();
    eventually("the log", || phoenix.stderr().contains("shedding load").then_some(()));
    assert_contains(&phoenix.stderr(), "limit of 100 open files");
    eventually("service", || {
        phoenix.client().try_get("/").ok().filter(|reply| reply.status() == 200)
    });
    drop(silent);
}

#[test]
fn with_more_connections_than_descriptors_load_is_shed_and_the_log_names_the_limit() {
    let (setup, origin) = (Setup::new().edge("timeouts.handshake = '5m'"), Origin::saying("hello"));
    let mut command = setup.write_config(&site("localhost", &origin)).program("sh");
    let script = r#"ulimit -n 100 && exec "$0" up --state state phoenix.toml"#;
    command.args(["-c", script, env!("CARGO_BIN_EXE_phoenix")]);
    overfill(&Phoenix::start(&setup, command));
}

#[test]
fn descriptors_that_run_out_unforeseen_shed_load_too() {
    let origin = Origin::saying("hello");
    let phoenix = Setup::new().edge("timeouts.handshake = '5m'").up(&site("localhost", &origin));
    let edge = Pid::from_raw(phoenix.member("edge").pid);
    prlimit(edge, Resource::Nofile, Rlimit { current: Some(100), maximum: Some(100) }).unwrap();
    overfill(&phoenix);
}
