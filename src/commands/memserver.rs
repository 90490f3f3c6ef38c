//! `phoenix memserver`: named locks and shared memory for the programs on this machine.

use std::fs::{self, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use conclave::Conclave;
use manifest::{Manifest, Role};
use memserver::Settings;
use notation::Size;
use platform::Choice;
use protocol::keys::Principal;

use super::keyserver::{make_folder, user};
use crate::failure::Failure;
use crate::host::{GRACE, failure_of};
use crate::members::{self, LISTEN, Listeners};
use crate::output::print;
use crate::signals;
use crate::state::State;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// A user who may open any segment, as you may, by name or number; may be repeated
    #[arg(long, value_name = "USER", value_parser = user)]
    user: Vec<Principal>,
    /// The most that the sizes of all segments may add up to
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    memory: Size,
}

pub(crate) async fn run(arguments: Arguments, state: State) -> Result<(), Failure> {
    // There is nothing to reload, but SIGHUP must not end it.
    let (mut stop, _hangup) = signals::listen()?;
    let mut users = vec![rustix::process::geteuid().as_raw()];
    users.extend(arguments.user.iter().filter_map(|named| match named {
        Principal::User(user) => Some(user),
        Principal::Group(_) => None,
    }));
    make_folder(&state)?;
    let _lock = state.lock()?;
    let socket = state.path().join(segment::SOCKET);
    let listeners = listen(&socket, users.len() > 1).map_err(|error| state.unusable(error))?;
    let setup = members::setup(&Settings { users, memory: arguments.memory }, listeners, vec![]);

    // It shows no evidence and judges no date, so it needs no policy and no time server.
    let wanted = platform::Settings::default();
    let platform = Choice::new(wanted.for_one_machine(), &wanted, state.home().sim_root()?, None);
    let setups = [(Role::Memserver, setup)];
    let conclave = Conclave::start(&Manifest::memserver(), &platform, setups).await?;
    let serve = async {
        conclave.ready().await?;
        print(format!("phoenix: ready on {}", socket.display()));
        Err(failure_of(&conclave).await)
    };
    let failed = stop.unless_asked(serve).await;
    _ = fs::remove_file(&socket);
    match failed {
        Some(failed) => failed,
        None => stop.finish(async { Ok(conclave.stop(GRACE).await?) }).await,
    }
}

/// The member asks the kernel who each caller is, so the mode only spares it strangers.
fn listen(socket: &Path, is_shared: bool) -> std::io::Result<Listeners> {
    let listener = channel::unix::listen(socket)?;
    fs::set_permissions(socket, Permissions::from_mode(if is_shared { 0o666 } else { 0o600 }))?;
    Ok(vec![(LISTEN.into(), Arc::new(OwnedFd::from(listener).into()))])
}
