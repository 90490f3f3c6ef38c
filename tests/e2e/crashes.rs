//! Each process is killed in turn.

use std::time::{Duration, Instant};

use fixtures::eventually;
use rustix::process::Signal;

use crate::harness::{Http, Load, Origin, Phoenix, Process, Setup, site};

fn kill(process: Process) {
    process.signal(Signal::KILL);
    wait_for_end(&[process]);
}

fn wait_for_end(processes: &[Process]) {
    eventually("processes to end", || processes.iter().all(|p| !p.is_running()).then_some(()));
}

fn wait_for_service(phoenix: &Phoenix) -> String {
    let served = || phoenix.client().try_get("/").ok().filter(|response| response.status() == 200);
    eventually("a new connection to be served", served).text()
}

#[test]
fn when_the_keyserver_is_killed_under_load_open_connections_go_on_and_new_ones_work_in_two_seconds()
{
    let outage = || {
        let origin = Origin::saying("hello");
        let phoenix = Phoenix::proxy(&origin);
        let open = Load::default().on_open_connections(&phoenix.client());
        let new = Load::default().on_new_connections(&phoenix.client());
        new.advance();
        let (edge, keyserver) = (phoenix.member("edge"), phoenix.member("keyserver"));

        let start = Instant::now();
        kill(keyserver);
        wait_for_service(&phoenix);
        let outage = start.elapsed();
        assert_eq!(open.finish(), [""; 0]);
        assert!(edge.is_running());
        outage
    };
    // Other tests share the cores, so a slow attempt proves nothing and a quick one does.
    assert!((0..3).any(|_| outage() < Duration::from_secs(2)));
}

#[test]
fn a_keyserver_that_hangs_blocks_no_worker() {
    let origin = Origin::saying("hello");
    let phoenix = Phoenix::proxy(&origin);
    let (client, keyserver) = (phoenix.client(), phoenix.member("keyserver"));
    let open = Load::default().on_open_connections(&client).on_open_connections(&client);
    let attempt = || {
        keyserver.freeze();
        std::thread::scope(|scope| {
            // More handshakes than workers wait for a signature.
            let waiting: Vec<_> = (0..8).map(|_| scope.spawn(|| client.try_get("/"))).collect();
            (0..5).for_each(|_| open.advance());
            let still_waiting = !waiting.iter().any(|visitor| visitor.is_finished());
            keyserver.signal(Signal::CONT);
            still_waiting && waiting.into_iter().all(|visitor| visitor.join().unwrap().is_ok())
        })
    };
    // On a busy machine the handshakes may reach their deadline first.
    assert!((0..3).any(|_| attempt()));
    assert_eq!(open.finish(), [""; 0]);
}

#[test]
fn a_killed_edge_comes_back_on_the_same_port_with_the_latest_sites() {
    let (old, new) = (Origin::saying("old"), Origin::saying("new"));
    let phoenix = Phoenix::proxy(&old);
    assert!(phoenix.reload(&site("localhost", &new)));
    for _ in 0..2 {
        kill(phoenix.member("edge"));
        assert_eq!(wait_for_service(&phoenix), "new");
    }
}

#[test]
fn a_killed_provisioner_costs_no_request_and_comes_back_with_its_store() {
    let (old, new) = (Origin::saying("old"), Origin::saying("new"));
    let phoenix = Phoenix::proxy(&old);
    let client = phoenix.client();
    let load = Load::default().on_open_connections(&client).on_new_connections(&client);
    kill(phoenix.member("provisioner"));
    assert_eq!(load.finish(), [""; 0]);

    // A new keyserver can get the key from nowhere else.
    kill(phoenix.member("keyserver"));
    assert_eq!(wait_for_service(&phoenix), "old");
    assert!(phoenix.reload(&site("localhost", &new)));
    assert_eq!(phoenix.get("/").ok(), "new");
}

#[test]
fn no_member_outlives_its_init_and_up_then_fails() {
    for role in ["edge", "provisioner"] {
        let mut phoenix = Phoenix::demo();
        let all = phoenix.process().descendants();
        kill(phoenix.member(role).parent());
        assert_eq!(phoenix.wait().code(), Some(1));
        wait_for_end(&all);
    }
}

#[test]
fn nothing_outlives_a_killed_up_and_its_state_opens_again() {
    let (setup, origin) = (Setup::new(), Origin::saying("hello"));
    let phoenix = setup.up(&site("localhost", &origin));
    let (all, _open) = (phoenix.process().descendants(), phoenix.client().connect(Http::H2));
    let ca = std::fs::read(phoenix.ca()).unwrap();
    kill(phoenix.process());
    wait_for_end(&all);

    let phoenix = setup.up(&site("localhost", &origin));
    assert_eq!(std::fs::read(phoenix.ca()).unwrap(), ca);
    assert_eq!(phoenix.get("/").ok(), "hello");
}
