//! `phoenix owner`: an owner's keys.

mod delegate;

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use notation::{ConfigError, ConfigFile, Size, file};
use owner::{Contact, OwnerKeys};
use secret::Secret;
use serde_json::json;
use tee::Policy;

use crate::failure::Failure;
use crate::live;
use crate::output::{log, print, print_json};
use crate::state::{Keeper, State};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Make an owner's key, name the provisioner and the trust policy, and print the owner's id
    Init {
        /// HOST:PORT; repeat it for each replica
        #[arg(long, value_name = "ADDR", required = true)]
        provisioner: Vec<String>,
        /// Which provisioners and conclaves may hold your sites
        #[arg(long, value_name = "FILE")]
        policy: PathBuf,
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
    /// Write the owner's secrets, in the clear, to a new file
    Backup { file: PathBuf },
    /// Become the owner that a backup holds
    Restore { file: PathBuf },
    /// Replace the owner's key, and hand every site and grant to the new one
    Rotate,
    /// Print a new key that can only purge one site, for a CMS or a deploy job
    Delegate(delegate::Arguments),
}

impl Command {
    pub(crate) fn keeper(&self) -> Keeper {
        match self {
            Self::Init { .. } | Self::Restore { .. } => Keeper::NewOwner,
            _ => Keeper::Owner,
        }
    }
}

pub(crate) async fn run(command: Command, state: &State) -> Result<(), Failure> {
    match command {
        Command::Init { provisioner, policy, json } => init(&provisioner, &policy, json, state),
        Command::Backup { file } => backup(&file, state),
        Command::Restore { file } => restore(&file, state),
        Command::Rotate => rotate(state).await,
        Command::Delegate(arguments) => delegate::run(arguments, state).await,
    }
}

/// It calls nobody, since the operator has yet to admit the owner. Run again, it keeps the key.
fn init(provisioners: &[String], policy: &Path, json: bool, state: &State) -> Result<(), Failure> {
    let addresses = crate::listen::resolve(provisioners)
        .map_err(|e| Failure::usage(format!("--provisioner: {e}")))?;
    let (path, policy) = (policy, ConfigFile::read(policy)?.parse::<Policy>()?);
    if policy.provisioner.is_empty() {
        return Err(
            ConfigError::in_file(path, "it has no [[provisioner]], so it accepts none").into()
        );
    }
    let home = state.home();
    let id = OwnerKeys::open(&home)?.public_key();
    home.set_contact(&Contact { addresses, policy })?;
    if json {
        return print_json(&json!({ "id": id }));
    }
    log("give this id to the operator, for `phoenix fleet admit`, and run `phoenix owner backup`");
    print(id);
    Ok(())
}

fn backup(path: &Path, state: &State) -> Result<(), Failure> {
    let backup = state.contact().and_then(|_| Ok(state.home().backup()?))?;
    let created = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
    created
        .and_then(|mut file| file.write_all(backup.expose()).and_then(|()| file.sync_all()))
        .map_err(|error| Failure::new(format!("cannot write {}: {error}", path.display())))?;
    print(format!("wrote {}; whoever has it is the owner of your sites", path.display()));
    Ok(())
}

fn restore(path: &Path, state: &State) -> Result<(), Failure> {
    let refuse = |cause: String| Failure::new(format!("{}: {cause}", path.display()));
    let backup =
        file::read(path, Size::mib(256)).map(Secret::new).map_err(|e| refuse(e.to_string()))?;
    state.home().restore(backup.expose()).map_err(|error| refuse(error.to_string()))?;
    print(OwnerKeys::open(&state.home())?.public_key());
    Ok(())
}

async fn rotate(state: &State) -> Result<(), Failure> {
    let session = state.session().await?;
    if !owner::finish_rotation(&session).await? {
        let revision = session.rotate().await?;
        live::wait(state.session().await?.link(), revision, |_| true)
            .await
            .map(drop)
            .unwrap_or_else(log);
    }
    log("earlier backups, purge keys and logs are now of no use; run `phoenix owner backup`");
    print(OwnerKeys::open(&state.home())?.public_key());
    Ok(())
}
