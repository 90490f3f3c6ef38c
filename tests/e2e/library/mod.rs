//! libphoenix as a C programmer gets it.

mod header;
mod keys;

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use crate::harness::{Library, Setup, checkout, run};

#[test]
fn a_c_program_builds_with_pkg_config_and_runs() {
    let setup = Setup::new();
    let Some(library) = Library::install(&setup) else { return };
    let program = library.compile("tests/e2e/library/version.c", &[]);
    assert_eq!(run(&mut setup.program(program)).success(), env!("CARGO_PKG_VERSION"));
}

/// AWS-LC's functions have OpenSSL's names, and must not stand in for them in the host's process.
#[test]
fn the_library_exports_what_the_header_declares_and_nothing_else() {
    let mut nm = Command::new("nm");
    let symbols = run(nm.args(["--dynamic", "--defined-only"]).arg(Library::built())).success();
    let mut exported: BTreeSet<_> = symbols.lines().flat_map(|l| l.rsplit(' ').next()).collect();
    exported.remove("OSSL_provider_init");
    let header = fs::read_to_string(checkout("lib/include/phoenix.h")).unwrap();
    let code = header.lines().filter(|line| line.starts_with(char::is_alphabetic));
    let declared = code.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next());
    assert_eq!(exported, declared.collect());
}
