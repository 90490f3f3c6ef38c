//! `phoenix site origin-ca`.

use notation::Domain;
use owner::OwnerKeys;

use crate::failure::Failure;
use crate::output::{log, print};
use crate::state::State;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Any domain of the site
    domain: Domain,
}

pub(super) async fn run(arguments: Arguments, state: &State) -> Result<(), Failure> {
    let session = state.session().await?;
    let id = session.link().find(&arguments.domain).await?;
    let ca = OwnerKeys::open(&state.home())?.origin_ca(id).certificate()?;
    let site = session.fetch(id).await?;
    if !site.content.client_chain.as_ref().is_some_and(|chain| chain.leaf().names_as_issuer(&ca)) {
        log("edges show no certificate from this CA until the site has `client_cert = true`");
    }
    print(ca.to_pem().trim_end());
    Ok(())
}
