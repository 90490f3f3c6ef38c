//! `phoenix image`: a conclave, packed for a host that is not trusted.

mod config;
mod gramine;
mod oci;
mod vm;

use crate::failure::Failure;
use crate::state::State;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Write a container image of a conclave.toml, in the OCI layout
    Oci(oci::Arguments),
    /// Write a bootable image with its measurements, for TDX, SEV-SNP or a TPM
    Vm(vm::Arguments),
    /// Write the disk from which a VM takes its operator's settings
    Config(config::Arguments),
    /// Write Gramine's manifests for a keyserver, an edge and a provisioner on SGX
    Gramine(gramine::Arguments),
}

pub(crate) fn run(command: Command, state: &State) -> Result<(), Failure> {
    match command {
        Command::Oci(arguments) => oci::run(&arguments, state),
        Command::Vm(arguments) => vm::run(&arguments, state),
        Command::Config(arguments) => config::run(arguments),
        Command::Gramine(arguments) => gramine::run(&arguments),
    }
}
