//! `phoenix owner`: an owner's keys.

use notation::Domain;
use owner::PurgeKey;
use secret::PublicKey;
use serde_json::json;

use crate::failure::Failure;
use crate::output::{log, print, print_json};
use crate::state::State;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Print a new key that can only purge one site, for a CMS or a deploy job
    Delegate(Delegate),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Delegate {
    /// The site
    #[arg(long, value_name = "DOMAIN")]
    purge: Domain,
    /// Revoke the key with this id, and make none
    #[arg(long, value_name = "ID")]
    revoke: Option<PublicKey>,
    /// List the ids of the site's keys, and make none
    #[arg(long, conflicts_with = "revoke")]
    list: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) async fn run(command: Command, state: &State) -> Result<(), Failure> {
    match command {
        Command::Delegate(arguments) => delegate(arguments, state).await,
    }
}

async fn delegate(arguments: Delegate, state: &State) -> Result<(), Failure> {
    let Delegate { purge: domain, revoke, list, json } = arguments;
    let session = state.session().await?;
    let site = session.link().find(&domain).await?;
    if list || revoke.is_some() {
        let ids = session.change_delegates(site, None, revoke).await?;
        match revoke {
            _ if json => return print_json(&json!({ "ids": ids })),
            Some(id) => print(format!("revoked {id}")),
            None => ids.iter().for_each(print),
        }
        return Ok(());
    }
    let key = PurgeKey::generate(state.contact()?);
    let id = key.signer().public_key();
    session.change_delegates(site, Some(id), None).await?;
    if json {
        return print_json(&json!({ "id": id, "key": key.expose() }));
    }
    log(format!("keep this key in a file for `site purge --key`; its id, for --revoke, is {id}"));
    print(key.expose());
    Ok(())
}
