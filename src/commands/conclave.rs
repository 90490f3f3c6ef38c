//! `phoenix conclave push`: leaves a conclave's startup configuration with the provisioner.

use std::path::PathBuf;

use notation::ConfigFile;
use owner::OwnerKeys;
use protocol::deposit::Intent;
use startup::{Deposited, Name};

use super::run::file::ConclaveFile;
use crate::failure::Failure;
use crate::output::{log, print};
use crate::state::State;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Push a conclave.toml with its secrets, and print the id that the host starts it by
    Push {
        file: PathBuf,
        /// Let the next start take whatever copy of this volume the host has, to restore a backup
        #[arg(long, value_name = "VOLUME")]
        accept: Vec<Name>,
    },
}

pub(crate) async fn run(
    Command::Push { file, accept }: Command,
    state: &State,
) -> Result<(), Failure> {
    let (file, usual) = (ConclaveFile::read(&file)?, state.contact()?.policy);
    let mut policy = match &file.conclave.policy {
        Some(path) => ConfigFile::read(&file.description.file.resolve(path))?.parse()?,
        None => usual.clone(),
    };
    if policy.provisioner.is_empty() {
        policy.provisioner = usual.provisioner;
    }
    if policy.conclave.is_empty() {
        return Err(file.refuse(
            "its policy has no [[conclave]] entry; `phoenix run --print-policy` prints one",
        ));
    }
    let mut startup =
        file.description.startup(&OwnerKeys::open(&state.home())?.conclave_root(), true)?;
    let (name, volumes) = (&startup.plan.name, &mut startup.plan.volumes);
    let is_unknown =
        |name: &&Name| !volumes.iter().any(|it| it.name == **name && it.protection.is_encrypted());
    if let Some(unknown) = accept.iter().find(is_unknown) {
        return Err(file.refuse(format!("it has no encrypted volume named {unknown}")));
    }
    let session = state.session().await?;
    for volume in volumes.iter_mut().filter(|volume| volume.protection.is_encrypted()) {
        let intent = if accept.contains(&volume.name) { Intent::Accept } else { Intent::Store };
        let name = format!("{name}/{}", volume.name);
        let id = session.deposit_volume(&name, &policy, intent).await?;
        volume.deposit = Some(Deposited::new(id.0, &session.volume_key(&name)?));
    }
    let id = session
        .deposit(&format!("conclave {name}"), &policy, startup.encode(), Intent::Store)
        .await?;
    log(format!("pushed {}; it applies from the conclave's next start", startup.plan.name));
    print(id.0);
    Ok(())
}
