//! `phoenix volume`: file systems in a folder of an untrusted host. Each command starts a conclave,
//! and its fsserver does the work.

mod anchor;
mod create;
mod files;
mod mount;
mod progress;
mod server;
mod upkeep;

use std::path::PathBuf;

use disk::Io;
use notation::Size;
use secret::Digest;

use crate::failure::Failure;
use crate::state::State;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Make a volume, empty or from a folder
    Create(create::Arguments),
    /// Serve a volume on a folder, through FUSE, until it is stopped or unmounted
    Mount(mount::Arguments),
    /// Read all of a volume, and say whether it is sound and the newest copy
    Check {
        #[command(flatten)]
        volume: Place,
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
    /// Take an older copy of a volume on purpose, to restore a backup
    Accept(Place),
    /// Make a volume larger or smaller
    Resize {
        #[command(flatten)]
        volume: Place,
        /// The new size, such as 10GiB
        #[arg(long, value_parser = blocks, value_name = "SIZE")]
        size: u64,
    },
    #[command(flatten)]
    Files(files::Command),
}

/// Which volume, and how to reach it.
#[derive(Debug, clap::Args)]
pub(crate) struct Place {
    /// The volume's folder on the host
    path: PathBuf,
    /// The root that `create --read-only` printed [default: the one in the state folder]
    #[arg(long, value_name = "HASH")]
    root: Option<Digest>,
    /// How to call the host: sync, uring or uring-poll
    #[arg(long, default_value = "sync", value_name = "KIND")]
    io: Io,
}

pub(crate) async fn run(command: Command, state: &State) -> Result<(), Failure> {
    match command {
        Command::Create(arguments) => create::run(arguments, state).await,
        Command::Mount(arguments) => mount::run(&arguments, state).await,
        Command::Check { volume, json } => upkeep::check(&volume, json, state).await,
        Command::Accept(volume) => upkeep::accept(&volume, state).await,
        Command::Resize { volume, size } => upkeep::resize(&volume, size, state).await,
        Command::Files(command) => files::run(command, state).await,
    }
}

/// A size, rounded up to whole blocks.
fn blocks(text: &str) -> Result<u64, String> {
    blocks_in(text.parse().map_err(|error| format!("{error}"))?)
}

pub(crate) fn blocks_in(size: Size) -> Result<u64, String> {
    let (least, most) = (fsserver::SMALLEST, size_of_blocks(disk::MAX_BLOCKS));
    if !(least..=most).contains(&size) {
        return Err(format!("a volume has from {least} to {most}"));
    }
    Ok(size.0.div_ceil(disk::BLOCK as u64))
}

fn size_of_blocks(blocks: u64) -> Size {
    Size(blocks * disk::BLOCK as u64)
}
