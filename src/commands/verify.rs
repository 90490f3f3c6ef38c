//! `phoenix verify`: whether a connection to a site ends inside code that a policy accepts.

use std::path::PathBuf;

use clock::Clock;
use notation::{ConfigError, ConfigFile};
use owner::{Target, Verified};
use secret::{Digest, PublicKey};
use serde::Serialize;
use tee::{PlatformKind, Policy, TcbStatus};

use crate::failure::Failure;
use crate::output::{log, print, print_json};

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// The site, as an HTTPS URL
    url: String,
    /// A policy.toml that must accept the edge's conclave
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    /// The key of the owner who must have signed the site
    #[arg(long, value_name = "ID")]
    owner: Option<PublicKey>,
    /// Connect to this edge, whatever the site's name resolves to
    #[arg(long, value_name = "ADDR")]
    connect: Option<site::Address>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    url: String,
    address: String,
    platform: PlatformKind,
    identity: Digest,
    debug: bool,
    tcb_status: Option<TcbStatus>,
    owner: PublicKey,
    owner_checked: bool,
    site: Digest,
}

pub(crate) async fn run(arguments: Arguments) -> Result<(), Failure> {
    // Parsed here, because clap would repeat a bad URL with any password in it.
    let target = Target::new(&arguments.url, arguments.connect).map_err(Failure::usage)?;
    let policy: Policy = ConfigFile::read(&arguments.policy)?.parse()?;
    if policy.conclave.is_empty() {
        let cause = "it has no [[conclave]] entry, so it accepts no edge";
        return Err(ConfigError::in_file(&arguments.policy, cause).into());
    }
    // Whoever verifies trusts their own machine, and so its clock.
    let verified = owner::verify(&target, &policy, arguments.owner, &Clock::host()).await;
    let Verified { address, claims, owner, site } =
        verified.map_err(|error| Failure::new(format!("{target} is not verified: {error}")))?;

    claims.platform.warning().into_iter().for_each(log);
    claims.warnings().into_iter().for_each(log);
    if arguments.owner.is_none() {
        log("any owner's site can have this name; --owner says whose it must be");
    }
    let report = Report {
        url: target.to_string(),
        address: address.to_string(),
        platform: claims.platform,
        identity: claims.identity,
        debug: claims.debug,
        tcb_status: claims.tcb,
        owner,
        owner_checked: arguments.owner.is_some(),
        site,
    };
    if arguments.json {
        return print_json(&report);
    }
    let Report { platform, identity, .. } = report;
    print(format!(
        "verified: this connection to {target} ends in an edge that the policy accepts\n\
         address   {address}\nplatform  {platform}\nidentity  {identity}\n\
         owner     {owner}\nsite      {site}"
    ));
    Ok(())
}
