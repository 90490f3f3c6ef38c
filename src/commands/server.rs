//! What `phoenix edge` and `phoenix provisioner` have in common.

use std::path::PathBuf;

use crate::failure::Failure;
use crate::members::{LISTEN, Listeners};
use crate::output::print;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// A phoenix.toml
    pub(super) file: PathBuf,
    /// Print the policy entry that accepts this build on this machine, and exit
    #[arg(long)]
    pub(super) print_policy: bool,
}

pub(super) fn print_policy(policy: &tee::Policy) -> Result<(), Failure> {
    print(toml::to_string(policy)?.trim_end());
    Ok(())
}

/// The ready line comes last, and names the first address in `listen`.
pub(crate) fn announce(listeners: &Listeners) -> Result<(), Failure> {
    let (main, others): (Vec<_>, Vec<_>) = listeners.iter().partition(|(name, _)| name == LISTEN);
    for (name, socket) in others {
        print(format!("phoenix: {name} on {}", socket.local_addr()?));
    }
    match main.first() {
        Some((_, socket)) => print(format!("phoenix: ready on {}", socket.local_addr()?)),
        None => print("phoenix: ready"),
    }
    Ok(())
}
