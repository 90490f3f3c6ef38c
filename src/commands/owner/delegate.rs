//! `phoenix owner delegate`.

use notation::Domain;
use owner::PurgeKey;
use protocol::provisioner::ChangeDelegates;
use secret::PublicKey;
use serde_json::json;

use crate::failure::Failure;
use crate::output::{log, print, print_json};
use crate::state::State;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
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

pub(super) async fn run(arguments: Arguments, state: &State) -> Result<(), Failure> {
    let Arguments { purge: domain, revoke, list, json } = arguments;
    let session = state.session().await?;
    let site = session.link().find(&domain).await?;
    if list || revoke.is_some() {
        let ids = session.link().call(&ChangeDelegates { site, add: None, revoke }).await?;
        match revoke {
            _ if json => return print_json(&json!({ "ids": ids })),
            Some(id) => print(format!("revoked {id}")),
            None => ids.iter().for_each(print),
        }
        return Ok(());
    }
    let key = PurgeKey::generate(state.contact()?);
    let id = key.signer().public_key();
    session.link().call(&ChangeDelegates { site, add: Some(id), revoke: None }).await?;
    if json {
        return print_json(&json!({ "id": id, "key": key.expose() }));
    }
    log(format!("keep this key in a file for `site purge --key`; its id, for --revoke, is {id}"));
    print(key.expose());
    Ok(())
}
