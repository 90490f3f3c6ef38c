//! The tests. Each is also named in `main.rs`.

use std::fs;
use std::os::unix::net::UnixListener;
use std::process::Stdio;
use std::time::Duration;

use manifest::Role::{Edge, Keyserver};
use manifest::{Manifest, Sandbox};
use rustix::process::Signal;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};

use crate::puppet::Do;
use crate::stage::{LONG, Stage, about, freeze, is_gone, setup, signal, until};

const MARKER: &str = "a visitor's password";

pub(crate) async fn init_connects_only_those_that_the_manifest_names() {
    let stage = Stage::edge().await;
    let keyserver = stage.pid(Keyserver).await;
    assert_eq!(stage.ask(Edge, Do::Call(Keyserver)).await, Ok(format!("{keyserver} edge")));

    let mut members = Manifest::edge().members().to_vec();
    members[1].calls.clear();
    let stage = Stage::ready(&Manifest::new(members).unwrap(), "").await;
    let refusal = stage.ask(Edge, Do::Call(Keyserver)).await.unwrap_err();
    assert_eq!(refusal, "init: the manifest does not let the edge call the keyserver");
}

pub(crate) async fn init_stamps_the_role_and_measures_the_manifest() {
    let (stage, identity) =
        (Stage::edge().await, phoenix_conclave::identity(&Manifest::edge()).unwrap());
    assert_ne!(identity, phoenix_conclave::identity(&Manifest::provisioner()).unwrap());
    for role in [Keyserver, Edge] {
        assert_eq!(stage.ask(role, Do::Attest).await, Ok(format!("{identity} {role}")));
    }
    let key = stage.ask(Keyserver, Do::SealingKey).await.unwrap();
    assert_ne!(key, stage.ask(Edge, Do::SealingKey).await.unwrap());
}

pub(crate) async fn a_member_has_no_environment_and_cannot_be_dumped() {
    let (stage, cores) = (Stage::edge().await, std::thread::available_parallelism().unwrap());
    assert_eq!(
        stage.ask(Edge, Do::Hardening).await.unwrap(),
        format!("0 variables, NotDumpable, core Some(0), all files true, {cores} cores")
    );
    let pid = stage.pid(Keyserver).await;
    assert_eq!(about(pid, "cmdline"), "phoenix\0internal\0member\0keyserver\0");
    assert_eq!(about(pid, "comm"), "phoenix-keyserv\n");
    assert!(about(pid, "status").contains("NoNewPrivs:\t1"));
}

pub(crate) async fn a_member_reaches_only_its_own_folders() {
    if landlock_is_missing() {
        return fixtures::skip("the kernel has no Landlock");
    }
    let stage = Stage::edge().await;
    stage.ask(Keyserver, Do::Write(stage.path("keyserver/file"))).await.unwrap();
    let read = stage.ask(Keyserver, Do::Read(stage.path("keyserver/file"))).await;
    assert_eq!(read.unwrap(), "written");
    fs::write(stage.path("key.pem"), "key").unwrap();
    for task in [
        Do::Read(stage.path("keyserver/file")),
        Do::Read(stage.path("key.pem")),
        Do::Write(stage.path("new")),
        Do::Read(format!("/proc/{}/maps", stage.pid(Keyserver).await)),
    ] {
        let error = stage.ask(Edge, task).await.unwrap_err();
        assert!(error.contains("Permission denied"), "{error}");
    }
}

fn landlock_is_missing() -> bool {
    use landlock::{AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr};
    let required = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    required.handle_access(AccessFs::ReadFile).is_err()
}

pub(crate) async fn a_member_cannot_run_programs_or_touch_other_processes() {
    let stage = Stage::edge().await;
    let _service = UnixListener::bind(stage.path("service")).unwrap();
    let keyserver = stage.pid(Keyserver).await;
    for task in [Do::Run, Do::Signal(keyserver), Do::DialUnix(stage.path("service"))] {
        let error = stage.ask(Edge, task).await.unwrap_err();
        assert!(error.contains("not implemented"), "{error}");
    }
}

pub(crate) async fn only_a_networked_member_dials_out() {
    let mut members = Manifest::edge().members().to_vec();
    members[0].sandbox = Sandbox::Isolated;
    let stage = Stage::ready(&Manifest::new(members).unwrap(), "").await;
    let origin = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = origin.local_addr().unwrap().port();
    stage.ask(Edge, Do::Dial(format!("localhost:{port}"))).await.unwrap();
    stage.ask(Keyserver, Do::Dial(format!("127.0.0.1:{port}"))).await.unwrap_err();
}

pub(crate) async fn a_killed_member_comes_back_and_loses_no_queued_connection() {
    let stage = Stage::edge().await;
    let key = stage.ask(Keyserver, Do::SealingKey).await;
    for _ in 0..5 {
        let old = stage.pid(Keyserver).await;
        freeze(old).await;
        let queued = stage.client(Keyserver).await;
        signal(old, Signal::KILL);
        until(async || about(old, "status").is_empty()).await;
        let reached = stage.ask(Edge, Do::Call(Keyserver)).await.unwrap();
        let new = queued.call(&Do::Pid, LONG).await.unwrap();
        assert_ne!(new, old.to_string());
        assert_eq!(reached, format!("{new} edge"));
    }
    assert_eq!(stage.ask(Keyserver, Do::SealingKey).await, key);
}

pub(crate) async fn a_reload_reaches_the_member_and_its_successor() {
    let (mut stage, (new, address)) = (Stage::edge().await, setup("new"));
    stage.conclave.reload(Edge, new).await.unwrap();
    until(async || stage.ask(Edge, Do::Settings).await.unwrap() == "new").await;
    signal(stage.pid(Edge).await, Signal::KILL);
    let old_address = stage.addresses.insert(Edge, address).unwrap();
    assert_eq!(stage.ask(Edge, Do::Settings).await.unwrap(), "new");
    TcpStream::connect(old_address).await.unwrap_err();
}

pub(crate) async fn a_member_that_fails_before_it_is_ready_fails_the_start() {
    let stage = Stage::start(&Manifest::edge(), "fail").await;
    let error = stage.conclave.ready().await.unwrap_err();
    assert_eq!(error.to_string(), "the edge could not start: told to fail");
    TcpStream::connect(stage.addresses[&Keyserver]).await.unwrap_err();
}

pub(crate) async fn the_edge_stops_before_the_keyserver() {
    let stage = Stage::ready(&Manifest::edge(), "linger").await;
    let (pids, edge) = (stage.pids().await, stage.client(Edge).await);
    edge.call(&Do::Pid, LONG).await.unwrap();
    let draining = async {
        assert_eq!(edge.call(&Do::AwaitStop, LONG).await.unwrap(), "30s");
        until(async || TcpStream::connect(stage.addresses[&Edge]).await.is_err()).await;
        let reached = edge.call(&Do::Call(Keyserver), LONG).await;
        assert_eq!(reached, Ok(format!("{} edge", pids[1])));
        edge.call(&Do::Exit, LONG).await.unwrap_err();
    };
    assert_eq!(tokio::join!(stage.conclave.stop(LONG), draining).0, Ok(()));
    assert!(pids.into_iter().all(is_gone));
}

pub(crate) async fn a_member_that_does_not_stop_is_killed() {
    let stage = Stage::ready(&Manifest::edge(), "linger").await;
    let pids = stage.pids().await;
    stage.conclave.stop(Duration::from_millis(50)).await.unwrap();
    assert!(pids.into_iter().all(is_gone));
}

pub(crate) async fn signals_are_left_to_the_parent() {
    let stage = Stage::edge().await;
    let pids = stage.pids().await;
    for pid in pids {
        [Signal::INT, Signal::HUP, Signal::TERM].into_iter().for_each(|it| signal(pid, it));
    }
    assert_eq!(stage.pids().await, pids);
}

pub(crate) async fn no_member_outlives_init() {
    let stage = Stage::edge().await;
    let pids = stage.pids().await;
    // A stopped member cannot notice anything by itself.
    freeze(pids[1]).await;
    signal(pids[0], Signal::KILL);
    let error = stage.conclave.exited().await.unwrap_err();
    assert!(error.to_string().starts_with("init ended (signal: 9"), "{error}");
    until(async || pids.into_iter().all(is_gone)).await;
}

pub(crate) async fn init_does_not_outlive_its_parent() {
    let (mut parent, pids) = start_a_parent().await;
    parent.kill().await.unwrap();
    until(async || pids.iter().copied().all(is_gone)).await;
}

pub(crate) async fn a_panic_prints_no_payload() {
    let (mut parent, _) = start_a_parent().await;
    let (mut stderr, mut log) = (parent.stderr.take().unwrap(), String::new());
    parent.kill().await.unwrap();
    stderr.read_to_string(&mut log).await.unwrap();
    assert!(log.contains("phoenix: edge panicked at ") && !log.contains(MARKER), "{log}");
    assert!(log.starts_with("phoenix: platform sim gives no protection from the host"), "{log}");
}

async fn start_a_parent() -> (Child, Vec<i32>) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["internal", "parent"]).stdout(Stdio::piped()).stderr(Stdio::piped());
    // The parent is killed, so it cannot remove its own files.
    let scratch = tempfile::tempdir().unwrap();
    let mut parent = command.env("TMPDIR", scratch.path()).kill_on_drop(true).spawn().unwrap();
    let mut lines = BufReader::new(parent.stdout.take().unwrap()).lines();
    let line = lines.next_line().await.unwrap().unwrap();
    (parent, line.split(' ').map(|pid| pid.parse().unwrap()).collect())
}

/// Starts a conclave, has its edge panic, prints the process ids and waits to be killed.
pub(crate) async fn be_a_parent() {
    let stage = Stage::ready(&Manifest::edge(), "linger").await;
    assert_eq!(stage.ask(Edge, Do::Panic(MARKER.into())).await.unwrap(), "true");
    let [init, keyserver, edge] = stage.pids().await;
    println!("{init} {keyserver} {edge}");
    std::future::pending().await
}
