//! `phoenix site`: an owner's sites.

mod explain;
mod logs;
mod origin_ca;
mod purge;

use crate::failure::Failure;
use crate::state::State;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Drop cached replies from every edge
    Purge(purge::Arguments),
    /// Show which rules apply to a request, and what they decide
    Explain(explain::Arguments),
    /// Decrypt a site's log, and print it as lines of JSON
    Logs(logs::Arguments),
    /// Print the CA that an origin trusts in order to admit only the site's edges
    OriginCa(origin_ca::Arguments),
}

pub(crate) async fn run(command: Command, state: &State) -> Result<(), Failure> {
    match command {
        Command::Purge(arguments) => purge::run(arguments, state).await,
        Command::Explain(arguments) => explain::run(arguments, state).await,
        Command::Logs(arguments) => logs::run(arguments, state).await,
        Command::OriginCa(arguments) => origin_ca::run(arguments, state).await,
    }
}

/// Splits `https://host/path?query#fragment`. The target is `/` if the URL has none.
fn split_url(url: &str) -> Result<(site::Address, String), String> {
    let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
    let rest = rest.split('#').next().unwrap_or_default();
    let (authority, target) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let slash = if target.starts_with('/') { "" } else { "/" };
    Ok((authority.parse()?, format!("{slash}{target}")))
}
