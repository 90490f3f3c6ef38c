//! The C API for keys and sessions.

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;

use fixtures::{Ca, KeyType, eventually};

use crate::harness::{Keyserver, Library, Phoenix, Setup, assert_contains, canary, run};

fn run_case(name: &str) {
    let setup = Setup::new();
    let Some(library) = Library::install(&setup) else { return };
    let program = library.compile("tests/e2e/library/calls.c", &["libcrypto"]);
    let _keys = Keyserver::start(&setup);
    run(setup.program(program).arg(name)).success();
}

#[test]
fn key_pairs_are_made_listed_used_and_deleted_by_their_public_keys() {
    run_case("keys");
}

#[test]
fn a_wrong_call_gets_a_status_and_a_cause() {
    run_case("mistakes");
}

#[test]
fn a_session_derives_once_and_ends_at_a_replayed_record() {
    run_case("sessions");
}

#[test]
fn the_example_completes_a_handshake_with_s_client_and_echoes_its_data() {
    let (setup, ca) = (Setup::new(), Ca::generate());
    let Some(library) = Library::install(&setup) else { return };
    let example = library.compile("examples/tls12/server.c", &[]);
    let keys = Keyserver::start(&setup);
    for kind in [KeyType::P256, KeyType::Rsa2048] {
        let Some(mut client) = fixtures::tool("openssl") else { return };
        let leaf = ca.issue(&["localhost"], kind);
        setup.write("ca.pem", ca.pem()).write("site.der", &leaf.cert);
        keys.import("site", &leaf, "--for sessions");
        let mut server = setup.program(&example);
        server.args(["site.stub", "site.der", "0"]);
        let mut server = Phoenix::spawn(&setup, server);

        client.args(["s_client", "-brief", "-nocommands", "-verify_return_error", "-CAfile"]);
        client.arg(setup.path("ca.pem")).args(["-connect", &server.line_after("listening on ")]);
        let [echo, report] = ["echo", "report"].map(|name| File::create(setup.path(name)).unwrap());
        let mut client = client.stdin(Stdio::piped()).stdout(echo).stderr(report).spawn().unwrap();
        // Several records' worth.
        let words = canary().repeat(2000);
        client.stdin.as_ref().unwrap().write_all(words.as_bytes()).unwrap();
        let read = |name| fs::read_to_string(setup.path(name)).unwrap();
        eventually("the echo", || (read("echo") == words).then_some(()));
        assert!(client.wait().unwrap().success() && server.wait().success());
        assert_contains(&read("report"), "Protocol version: TLSv1.2");
        assert_contains(&read("report"), "Verification: OK");
    }
}
