//! The processes of a conclave. Each module joins one server crate to what init gives it.

mod edge;
pub(crate) mod fsclient;
pub(crate) mod fsserver;
mod keyserver;
mod lone_keyserver;
mod memserver;
pub(crate) mod programs;
mod provisioner;
mod time;

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use conclave::{Member, Setup};
use manifest::Role;
use notation::Format;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::commands::accelerator;
use crate::failure::Failure;
use crate::output::log;

#[derive(Clone, Debug, clap::Subcommand)]
pub(crate) enum Process {
    Init,
    Member { role: Role },
    Enclave(crate::enclave::Arguments),
    Reaper,
    Program,
    Accelerator(accelerator::DriverArguments),
}

/// Sockets by the name of the key that gave their address.
pub(crate) type Listeners = Vec<(String, Arc<TcpListener>)>;

pub(crate) const LISTEN: &str = "listen";
pub(crate) const HTTP: &str = "http";
pub(crate) const ADMIN: &str = "admin";
pub(crate) const CALLERS: &str = "callers";
pub(crate) const OWNER: &str = "owner";
pub(crate) const DRIVER: &str = "driver";
const SETTINGS: Format = Format::new("member's settings", 1);

pub(crate) fn run(process: Process) -> ExitCode {
    match process {
        Process::Accelerator(arguments) => crate::exit_status(accelerator::drive(arguments)),
        Process::Enclave(arguments) => {
            crate::exit_status(crate::block_on(crate::enclave::run(arguments)))
        }
        Process::Init => conclave::run_init(),
        Process::Reaper => shield::run_reaper(),
        Process::Program => shield::run_program(),
        Process::Member { role: Role::Shield } => {
            let namespaces = shield::gain_namespaces();
            conclave::run_member(Role::Shield, |member| {
                crate::block_on(programs::run(member, namespaces))
            })
        }
        Process::Member { role } => conclave::run_member(role, |member| match role {
            _ if member.manifest().files().is_some() => {
                crate::block_on(programs::run(member, Ok(())))
            }
            Role::Edge => crate::block_on(edge::run(member)),
            // By the manifest, or a host could have an edge's keyserver sign for anyone.
            Role::Keyserver if member.manifest().members().len() == 1 => {
                crate::block_on(lone_keyserver::run(member))
            }
            Role::Keyserver => crate::block_on(keyserver::run(member)),
            Role::Provisioner => crate::block_on(provisioner::run(member)),
            Role::Fsserver => crate::block_on(fsserver::run(member)),
            Role::Fsclient => crate::block_on(fsclient::run(member)),
            Role::Memserver => crate::block_on(memserver::run(member)),
            Role::Shield => Err(Failure::new("a shield needs a manifest with files")),
        }),
    }
}

/// What the parent hands to init for one member.
pub(crate) fn setup(
    settings: &impl Serialize,
    listeners: Listeners,
    folders: Vec<PathBuf>,
) -> Setup {
    Setup { settings: SETTINGS.encode(settings), listeners, folders, ..Setup::default() }
}

/// A member's settings, now and after each reload.
fn settings<T>(member: &Member) -> Result<watch::Receiver<T>, Failure>
where
    T: DeserializeOwned + Send + Sync + 'static,
{
    part_of_settings(member, |whole| whole)
}

fn part_of_settings<W, T>(member: &Member, part: fn(W) -> T) -> Result<watch::Receiver<T>, Failure>
where
    W: DeserializeOwned + 'static,
    T: Send + Sync + 'static,
{
    let mut setups = member.setups();
    let (sender, settings) =
        watch::channel(part(SETTINGS.decode(&setups.borrow_and_update().settings)?));
    tokio::spawn(async move {
        while setups.changed().await.is_ok() {
            match SETTINGS.decode(&setups.borrow_and_update().settings) {
                Ok(new) => drop(sender.send_replace(part(new))),
                Err(error) => log(error),
            }
        }
    });
    Ok(settings)
}
