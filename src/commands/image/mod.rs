//! `phoenix image`: a conclave, packed for a host that is not trusted.

mod config;
mod gramine;
mod programs;
mod vm;

use std::path::PathBuf;

use image::Cargo;

use crate::failure::Failure;
use crate::output::print;
use crate::state::State;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Write a container image of a conclave.toml, in the OCI layout
    Oci {
        file: PathBuf,
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        /// Leave the files readable, so that the image can take more layers before it is encrypted
        #[arg(long)]
        sign_only: bool,
    },
    /// Write a bootable image with its measurements, for TDX, SEV-SNP or a TPM
    Vm(vm::Arguments),
    /// Write the disk from which a VM takes its operator's settings
    Config(config::Arguments),
    /// Write Gramine's manifests for a keyserver, an edge and a provisioner on SGX
    Gramine(gramine::Arguments),
}

pub(crate) fn run(command: Command, state: &State) -> Result<(), Failure> {
    let (file, out, sign_only) = match command {
        Command::Oci { file, out, sign_only } => (file, out, sign_only),
        Command::Vm(arguments) => return vm::run(&arguments, state),
        Command::Config(arguments) => return config::run(arguments),
        Command::Gramine(arguments) => return gramine::run(&arguments),
    };
    let cargo = programs::cargo(&file, state, !sign_only)?;
    let entry_point = [Cargo::PROGRAM, "run", Cargo::CONFIG, "--state", "/state"];
    let written = image::oci::write(&cargo.0, &entry_point, &out);
    print(
        written
            .map_err(|error| Failure::new(format!("cannot write {}: {error}", out.display())))?,
    );
    Ok(())
}
