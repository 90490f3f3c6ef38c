//! `phoenix volume mount`.

use std::path::{Path, PathBuf};
use std::pin::pin;

use fsserver::{Mount, MountOptions};
use tokio::task::spawn_blocking;

use super::Place;
use super::server::Server;
use crate::failure::Failure;
use crate::host::GRACE;
use crate::members::fsserver::orders::{AwaitUnmount, Purpose};
use crate::output::{print, shell_path};
use crate::signals::{self, Stop};
use crate::state::State;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    volume: Place,
    /// An empty folder, which is made if it is missing
    dir: PathBuf,
    /// Refuse all writes
    #[arg(long)]
    read_only: bool,
    /// Start from the volume's state, and throw all changes away at the end
    #[arg(long, conflicts_with = "read_only")]
    ephemeral: bool,
    /// Let other users in, as each file's permissions allow
    #[arg(long)]
    allow_other: bool,
}

pub(super) async fn run(arguments: &Arguments, state: &State) -> Result<(), Failure> {
    // There is nothing to reload, but SIGHUP must not end it.
    let (mut stop, _hangup) = signals::listen()?;
    let purpose = match arguments {
        Arguments { ephemeral: true, .. } => Purpose::Ephemeral,
        Arguments { read_only: true, .. } => Purpose::Read,
        _ => Purpose::Write,
    };
    let Some(server) = stop.unless_asked(Server::start(&arguments.volume, purpose, state)).await
    else {
        return Ok(());
    };
    let server = server?;
    server.warn(state);
    let options =
        MountOptions { read_only: server.opened.is_read_only, allow_other: arguments.allow_other };
    let served = serve(&server, &arguments.dir, options, &mut stop).await;
    stop.finish(server.finish(served)).await
}

async fn serve(
    server: &Server,
    folder: &Path,
    options: MountOptions,
    stop: &mut Stop,
) -> Result<(), Failure> {
    let name = shell_path(folder);
    // If this matters, the mount says so.
    _ = std::fs::create_dir_all(folder);
    let (mount, device) = Mount::new(folder, options)
        .map_err(|error| Failure::new(format!("cannot mount on {name}: {error}")))?;
    server.serve_fuse(device).await?;
    mount.tune();
    print(format!("phoenix: ready on {name}"));
    let mut unmounted = pin!(server.order(&AwaitUnmount));
    if let Some(ended) = stop.unless_asked(&mut unmounted).await {
        return ended;
    }
    let unmount = async {
        // A write that fails here is reported to the program that made it.
        _ = spawn_blocking(move || mount.flush()).await;
        // The kernel does not let go while a file is open.
        tokio::time::timeout(GRACE, unmounted).await.unwrap_or(Ok(()))
    };
    stop.unless_asked(unmount).await.unwrap_or(Ok(()))
}
