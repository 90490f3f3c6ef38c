//! `phoenix run`: unmodified programs behind the shields.

mod console;
mod examples;
mod files;
mod images;
mod lifecycle;
mod network;
mod pushed;

use std::fs;
use std::io::Write;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Stdio;

use fixtures::{Ca, KeyType};

use crate::harness::{
    Finished, Haystack, Phoenix, Setup, assert_contains, canary, files_under, run,
};

/// A folder with `ca.pem`, and a `site` and a `client` certificate from it.
fn stage() -> Option<Setup> {
    fixtures::root("make namespaces and mount FUSE").then(|| certify(Setup::new()))
}

fn certify(setup: Setup) -> Setup {
    let ca = Ca::generate();
    for name in ["site", "client", "origin"] {
        setup.write_leaf(name, &ca.issue(&["localhost"], KeyType::P256));
    }
    setup.write("ca.pem", ca.pem());
    setup
}

/// A member that runs a shell script. More of its keys can be appended.
fn script(name: &str, lines: &str) -> String {
    format!("[[member]]\nname = '{name}'\ncommand = ['sh', '-c', '''{lines}''']\n")
}

fn volume(name: &str, path: &str, protection: &str) -> String {
    format!("[[volume]]\nname = '{name}'\npath = '{path}'\nprotection = '{protection}'\n")
}

const RUN: [&str; 4] = ["run", "conclave.toml", "--state", "state"];

/// Returns once it is ready.
fn start(setup: &Setup) -> Phoenix {
    ready(Phoenix::spawn(setup, setup.command(&RUN)))
}

fn ready(conclave: Phoenix) -> Phoenix {
    conclave.line_after("phoenix: ready");
    conclave
}

/// Runs the file to its end, and gives the console and the status of its member `name`.
#[track_caller]
fn finish(setup: &Setup, file: &str, name: &str) -> Finished {
    let ran = setup.write("conclave.toml", file).run(&RUN);
    let console = setup.run(&["attach", name, "--state", "state"]);
    assert_eq!(ran.code, console.code, "{ran:?}\n{console:?}");
    console
}

/// `phoenix attach` with this input, to the program's end.
fn type_in(setup: &Setup, arguments: &[&str], input: &str) -> Finished {
    let mut command = setup.command(&[&["attach"], arguments].concat());
    let mut attached = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    attached.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = attached.wait_with_output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Finished { code: output.status.code(), stdout, stderr }
}

fn address_of(conclave: &Phoenix, port: u16) -> SocketAddr {
    conclave.line_after(&format!("phoenix: port {port} on ")).parse().unwrap()
}

fn copy_example(setup: &Setup, name: &str) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/conclaves").join(name);
    for file in files_under(&folder) {
        setup
            .write(file.strip_prefix(&folder).unwrap().to_str().unwrap(), fs::read(&file).unwrap());
    }
}

fn edit(setup: &Setup, name: &str, old: &str, new: &str) {
    let text = fs::read_to_string(setup.path(name)).unwrap();
    assert_contains(&text, old);
    setup.write(name, text.replace(old, new));
}

fn redis(setup: &Setup, port: u16, words: &[&str]) -> String {
    let mut client = setup.program("redis-cli");
    client.args(["--tls", "--cacert", "ca.pem", "-p", &port.to_string()]).args(words);
    run(&mut client).stdout.trim().to_owned()
}

/// The state folder, and all that Phoenix printed.
fn hosts_files(setup: &Setup) -> Haystack {
    Haystack::files(files_under(&setup.path("")))
}
