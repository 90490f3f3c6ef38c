//! `phoenix site`: an owner's sites.

mod caa;
mod explain;
mod logs;
mod origin_ca;
mod purge;
mod push;
mod retract;
mod status;

use notation::Domain;
pub(crate) use status::describe;

use crate::failure::Failure;
use crate::state::State;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Sign the sites in a file, send them to the provisioner, and wait until they are live
    Push(push::Arguments),
    /// Show what a push of a file would change
    Diff(push::Arguments),
    /// List your sites
    List {
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
    /// Show a site's version, certificates and problems, and the edges that hold its key
    Status(OneSite),
    /// Go back to the version before
    Rollback(OneSite),
    /// Stop serving a site
    Remove(OneSite),
    /// Stop serving a site and all others with its key, and never push that key again
    Revoke(OneSite),
    /// Drop cached replies from every edge
    Purge(purge::Arguments),
    /// Show which rules apply to a request, and what they decide
    Explain(explain::Arguments),
    /// Decrypt a site's log, and print it as lines of JSON
    Logs(logs::Arguments),
    /// Print the DNS records that let only your ACME account get a site's certificates
    Caa(caa::Arguments),
    /// Print the CA that an origin trusts in order to admit only the site's edges
    OriginCa(origin_ca::Arguments),
}

#[derive(Debug, clap::Args)]
pub(crate) struct OneSite {
    /// Any domain of the site
    domain: Domain,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) async fn run(command: Command, state: &State) -> Result<(), Failure> {
    match command {
        Command::Push(arguments) => push::push(arguments, state).await,
        Command::Diff(arguments) => push::diff(arguments, state).await,
        Command::List { json } => status::list(json, state).await,
        Command::Status(site) => status::status(site, state).await,
        Command::Rollback(site) => retract::roll_back(site, state).await,
        Command::Remove(site) => retract::remove(site, false, state).await,
        Command::Revoke(site) => retract::remove(site, true, state).await,
        Command::Purge(arguments) => purge::run(arguments, state).await,
        Command::Explain(arguments) => explain::run(arguments, state).await,
        Command::Caa(arguments) => caa::run(arguments, state).await,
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
