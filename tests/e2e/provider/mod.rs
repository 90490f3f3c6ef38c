//! The OpenSSL provider, in programs that know nothing of it.

mod command_line;
mod processes;
mod servers;

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::harness::Setup;

/// A program that loads the provider by the keyserver's own `openssl.cnf`.
fn with_provider(setup: &Setup, program: impl AsRef<Path>) -> Command {
    let mut command = setup.program(program);
    command.env("OPENSSL_CONF", setup.state().join("openssl.cnf"));
    command
}

/// Adds a line to the provider's section.
fn configure(setup: &Setup, line: &str) {
    let written = fs::read_to_string(setup.state().join("openssl.cnf")).unwrap();
    setup.write("state/openssl.cnf", format!("{written}{line}\n"));
}
