//! Starting, reloading, stopping and upgrading.

use std::os::unix::fs::MetadataExt;
use std::{fs, thread};

use fixtures::{Ca, KeyType, eventually};
use rustix::process::Signal;

use crate::harness::{
    Gate, Http, Load, Origin, Phoenix, Request, Setup, assert_contains, files_under, site,
};

#[test]
fn up_serves_the_demo_from_separate_processes_and_says_that_sim_protects_nothing() {
    let phoenix = Phoenix::demo();
    for http in Http::BOTH {
        assert_contains(&phoenix.client().connect(http).get("/").ok(), "<code>sim</code>");
    }
    let [edge, keyserver, provisioner] =
        ["edge", "keyserver", "provisioner"].map(|r| phoenix.member(r));
    assert_eq!(edge.parent(), keyserver.parent());
    assert_ne!(edge.parent(), provisioner.parent());
    assert_eq!(edge.parent().role().unwrap(), "init");
    assert_contains(&(phoenix.stdout() + &phoenix.stderr()), "no protection");
}

#[test]
fn with_no_state_flag_the_state_follows_xdg() {
    let setup = Setup::new();
    let home = setup.path("xdg");
    let setup = setup.env("XDG_STATE_HOME", home.display());
    let _phoenix = Phoenix::start(&setup, setup.command(&["up", "--listen", "127.0.0.1:0"]));
    assert!(files_under(&home).iter().any(|path| path.ends_with("ca.pem")));
}

#[test]
fn an_ordinary_user_can_run_it_and_does_not_own_its_members_memory() {
    const NOBODY: u32 = 65534;
    let setup = match rustix::process::geteuid().is_root() {
        true => Setup::new().user(NOBODY),
        false => Setup::new(),
    };
    let origin = Origin::saying("hello");
    let mut phoenix = setup.up(&site("localhost", &origin));
    assert_eq!(phoenix.get("/").ok(), "hello");
    for member in ["keyserver", "edge", "provisioner"].map(|role| phoenix.member(role)) {
        assert_ne!(member.status("Uid"), 0);
        // The kernel gives this file to root when a process is not dumpable.
        assert_eq!(fs::metadata(format!("/proc/{}/mem", member.pid)).unwrap().uid(), 0);
    }
    phoenix.stop();
}

#[test]
fn reloads_under_load_lose_no_request_and_no_connection() {
    let origins = [Origin::saying("0"), Origin::saying("1")];
    let phoenix = Phoenix::proxy(&origins[0]);
    let client = phoenix.client();
    let mut open = client.connect(Http::H2);
    let load = Load::default().on_open_connections(&client).on_new_connections(&client);
    for round in 1..=6 {
        load.advance();
        assert!(phoenix.reload(&site("localhost", &origins[round % 2])));
        assert_eq!(client.get("/").ok(), (round % 2).to_string());
        assert_eq!(open.get("/").ok(), (round % 2).to_string());
    }
    assert_eq!(load.finish(), [""; 0]);
}

#[test]
fn a_reload_adds_and_removes_sites() {
    let origin = Origin::saying("hello");
    let phoenix = Setup::new().up(&(site("stays.test", &origin) + &site("goes.test", &origin)));
    let kept = phoenix.visitor("stays.test").certificate();
    let mut open = phoenix.visitor("goes.test").connect(Http::H2);
    open.get("/").ok();

    assert!(phoenix.reload(&(site("stays.test", &origin) + &site("comes.test", &origin))));
    phoenix.visitor("comes.test").get("/").ok();
    assert_eq!(phoenix.visitor("stays.test").certificate(), kept);
    assert!(phoenix.visitor("goes.test").try_get("/").is_err());
    assert!(!open.try_send(Request::get("/")).is_ok_and(|response| response.status() == 200));
}

#[test]
fn renewing_a_certificate_under_load_fails_no_handshake() {
    let (setup, ca, origin) = (Setup::new(), Ca::generate(), Origin::saying("hello"));
    let sites =
        site("a.test", &origin) + &setup.write_leaf("a", &ca.issue(&["a.test"], KeyType::P256));
    let phoenix = setup.up(&sites);
    let visitor = phoenix.visitor("a.test").trusting(&ca.pem());
    let load = Load::default().on_open_connections(&visitor).on_new_connections(&visitor);
    for _ in 0..6 {
        load.advance();
        let renewed = ca.issue(&["a.test"], KeyType::P256);
        setup.write_leaf("a", &renewed);
        assert!(phoenix.reload(&sites));
        assert_eq!(visitor.certificate(), renewed.cert);
    }
    assert_eq!(load.finish(), [""; 0]);
}

#[test]
fn a_bad_file_at_a_reload_leaves_the_old_sites_running() {
    let (old, new) = (Origin::saying("old"), Origin::saying("new"));
    let phoenix = Phoenix::proxy(&old);
    assert!(!phoenix.reload(&(site("localhost", &new) + "[[site]]\ndomians = 'b.test'")));
    assert_contains(&phoenix.stderr(), "phoenix.toml:8: unknown key `domians`");
    assert!(!phoenix.reload(""), "a half-saved file replaced the sites with the demo");
    assert_eq!(phoenix.get("/").ok(), "old");
    assert!(phoenix.reload(&site("localhost", &new)));
    assert_eq!(phoenix.get("/").ok(), "new");
}

#[test]
fn a_stop_finishes_the_requests_in_flight_and_leaves_no_process() {
    // A terminal and systemd signal every process, and not only the first.
    for (signal, to_all) in [(Signal::TERM, false), (Signal::TERM, true), (Signal::INT, true)] {
        let gate = Gate::default();
        let held_back = gate.clone();
        let origin = Origin::start(move |x| {
            held_back.wait();
            x.reply(200, &[], "late");
        });
        let mut phoenix = Phoenix::proxy(&origin);
        let (client, descendants) = (phoenix.client(), phoenix.process().descendants());
        let _idle = Http::BOTH.map(|http| client.connect(http));
        let waiting = Http::BOTH.map(|http| {
            let mut connection = client.connect(http);
            thread::spawn(move || connection.send(Request::post("/", "order")))
        });
        origin.wait_for_requests(2);

        phoenix.process().signal(signal);
        descendants.iter().filter(|_| to_all).for_each(|process| process.signal(signal));
        eventually("the edge to stop accepting", || client.try_handshake(Http::H1).err());
        gate.open();
        for request in waiting {
            assert_eq!(request.join().unwrap().ok(), "late");
        }
        assert_eq!(phoenix.wait().code(), Some(0), "{signal:?}");
        assert!(!descendants.iter().any(|process| process.is_running()));
    }
}

#[test]
fn a_restart_and_a_rebuilt_binary_open_the_old_state_whole() {
    let (setup, origin) = (Setup::new(), Origin::saying("hello"));
    let sites = site("localhost", &origin);
    let mut first = setup.up(&sites);
    // Raises the stored version, which the later runs must pass.
    assert!(first.reload(&(sites.clone() + "max_body = '1MiB'")));
    let ca = fs::read(first.ca()).unwrap();
    first.stop();
    let files = files_under(&setup.state().join("owner"));

    for build in [setup.clone(), setup.clone().copy_binary("-rebuilt"), setup.clone()] {
        let mut phoenix = build.up(&sites);
        assert_eq!(fs::read(phoenix.ca()).unwrap(), ca);
        assert_eq!(phoenix.get("/").ok(), "hello");
        assert_eq!(files_under(&setup.state().join("owner")), files);
        phoenix.stop();
    }
}

#[test]
fn a_site_that_left_the_file_while_phoenix_was_stopped_is_not_served() {
    let (setup, origin) = (Setup::new(), Origin::saying("hello"));
    setup.up(&site("old.test", &origin)).stop();
    let phoenix = setup.up(&site("new.test", &origin));
    phoenix.visitor("new.test").get("/").ok();
    assert!(phoenix.visitor("old.test").try_get("/").is_err());
}
