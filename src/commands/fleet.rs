//! `phoenix fleet`: the operator's commands. They use the key and the provisioner that `owner init`
//! left in the state folder, and the provisioner must name that key as its `operator_key`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use notation::{ConfigFile, Domain, printable};
use owner::Link;
use protocol::fleet::{
    Admission, CheckUpgrade, EdgeStatus, FleetStatus, JoinToken, Order, Revocation, Survey, word,
};
use protocol::provisioner::Listed;
use secret::{Digest, PublicKey};
use serde_json::json;

use super::site::describe;
use crate::failure::Failure;
use crate::live;
use crate::output::{log, print, print_json};
use crate::state::State;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Show the edges, owners, sites and revocations
    Status,
    /// Admit an owner, and grant them domains with all the names below
    Admit {
        /// The id that `owner init` printed
        owner: PublicKey,
        /// A domain to grant; may be repeated. For an owner with no sites, give `--sites 0` instead
        #[arg(long, value_name = "NAME", required_unless_present_any = ["remove", "label", "sites"])]
        domain: Vec<Domain>,
        /// Place the owner's sites only on edges with one of these labels
        #[arg(long, value_name = "L", value_parser = word)]
        label: Vec<String>,
        /// The most sites that the owner may have
        #[arg(long, value_name = "N")]
        sites: Option<usize>,
        /// Take these domains away, or with none the whole admission
        #[arg(long, conflicts_with_all = ["label", "sites"])]
        remove: bool,
    },
    /// Print a new join token for edges
    Token {
        /// Give this label to every edge that joins with it
        #[arg(long, value_name = "L", value_parser = word)]
        label: Vec<String>,
    },
    /// Make an edge fail its health check, so that load balancers move visitors away
    Drain {
        edge: String,
        /// Put it back into service
        #[arg(long)]
        undo: bool,
    },
    /// Take all sites away from some edges
    Revoke(Revoke),
    /// Name the owners who would refuse a new build
    Upgrade {
        /// A policy file with an entry for each new build, as the servers write in their state folders
        #[arg(long, value_name = "FILE")]
        check: PathBuf,
    },
}

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true))]
struct Revoke {
    #[arg(long, value_name = "NAME", group = "which")]
    edge: Option<String>,
    #[arg(long, value_name = "ID", group = "which")]
    hardware: Option<String>,
    /// A build's identity
    #[arg(long, value_name = "HASH", group = "which")]
    measurement: Option<Digest>,
    #[arg(long, value_name = "L", group = "which", value_parser = word)]
    label: Option<String>,
    /// Every edge that joins with this token
    #[arg(long, value_name = "ID", group = "which")]
    token: Option<PublicKey>,
    /// Every build that is not signed as this version or a later one
    #[arg(long, value_name = "N", group = "which")]
    below_version: Option<u64>,
    /// Also replace the secrets that they may have held, and tell the owners of uploaded keys
    #[arg(long)]
    compromised: bool,
    /// Lift this revocation
    #[arg(long, conflicts_with = "compromised")]
    undo: bool,
}

pub(crate) async fn run(
    Arguments { command, json }: Arguments,
    state: &State,
) -> Result<(), Failure> {
    let session = state.session().await?;
    let link = session.link();
    let (order, done) = match command {
        Command::Status => return status(link, json).await,
        Command::Upgrade { check } => return check_upgrade(link, &check, json).await,
        Command::Token { label } => return token(link, label, json).await,
        Command::Admit { owner, domain, remove: true, .. } => {
            (Order::Withdraw(owner, domain), "withdrawn".into())
        }
        Command::Admit { owner, domain, label, sites, .. } => (
            Order::Admit(
                owner,
                Admission { domains: domain, labels: label, sites, ..Admission::default() },
            ),
            format!("admitted {owner}"),
        ),
        Command::Drain { edge, undo } => {
            let done = format!("{edge} is {}", if undo { "in service" } else { "draining" });
            (Order::Drain(edge, !undo), done)
        }
        Command::Revoke(revoke) => revoke.order()?,
    };
    let (revision, replaced) = link.call(&order).await?;
    let edges = live::wait(link, revision, |_| false).await?;
    if json {
        return print_json(&json!({ "edges": edges, "sites_with_new_secrets": replaced }));
    }
    print(format!("{done}; {} applied the change", live::edges(edges)));
    if replaced > 0 {
        print(format!(
            "sites with new secrets, whose owners see this in `site status`: {replaced}"
        ));
    }
    Ok(())
}

impl Revoke {
    fn order(self) -> Result<(Order, String), Failure> {
        let named = [
            self.edge.map(Revocation::Edge),
            self.hardware.map(Revocation::Hardware),
            self.measurement.map(Revocation::Measurement),
            self.label.map(Revocation::Label),
            self.token.map(Revocation::Token),
            self.below_version.map(Revocation::BelowVersion),
        ];
        let which =
            named.into_iter().flatten().next().ok_or(Failure::usage("name what to revoke"))?;
        Ok(match self.undo {
            true => (Order::Restore(which.clone()), format!("restored {which}")),
            false => (Order::Revoke(which.clone(), self.compromised), format!("revoked {which}")),
        })
    }
}

async fn token(link: &Link, labels: Vec<String>, json: bool) -> Result<(), Failure> {
    let token = JoinToken::generate();
    let id = token.signer().public_key();
    link.call(&Order::Token(id, labels)).await?;
    if json {
        return print_json(&json!({ "id": id, "token": token.expose() }));
    }
    log(format!("this is an edge's `join_token`; its id, for `fleet revoke --token`, is {id}"));
    print(token.expose());
    Ok(())
}

/// The exit status is 1 if any owner would refuse.
async fn check_upgrade(link: &Link, path: &Path, json: bool) -> Result<(), Failure> {
    let owners = link.call(&CheckUpgrade(ConfigFile::read(path)?.parse()?)).await?;
    if json {
        print_json(&json!({ "refused_by": owners }))?;
    } else if owners.is_empty() {
        print("every open site's policy names these builds");
    } else {
        owners.iter().for_each(|(owner, domains)| print(format!("{owner}  {}", joined(domains))));
    }
    if owners.is_empty() {
        Ok(())
    } else {
        Err(Failure::new("these owners' policies do not name the new builds"))
    }
}

async fn status(link: &Link, json: bool) -> Result<(), Failure> {
    let (links, silent) = link.roll_call().await?;
    let views = Link::call_each(&links, &Survey).await?;
    // Each replica has keys of its own, so an upgrade can leave a site locked on only some.
    let mut locked = BTreeMap::new();
    for site in views.iter().flat_map(|view| &view.sites).filter(|site| site.summary.is_none()) {
        *locked.entry((site.id, site.owner)).or_insert(0) += 1;
    }
    let (replicas, cut_off) = (views.len(), views.iter().filter(|view| !view.current).count());
    let Some(fleet) = views.into_iter().reduce(FleetStatus::merge) else { return Ok(()) };
    if json {
        let edge = |it: &EdgeStatus| {
            let mut edge = json!(it.edge);
            (edge["state"], edge["sites"]) = (it.state().into(), it.sites.into());
            edge["audited"] = it.audited.map(|time| time.to_string()).into();
            edge
        };
        let site = |it: &Listed| {
            let mut site = describe(it);
            site["traffic"] = json!(fleet.traffic.get(&it.id).copied().unwrap_or_default());
            site
        };
        let silent =
            silent.iter().map(|(at, cause)| json!({ "address": at, "cause": cause.to_string() }));
        let locked = locked
            .iter()
            .map(|((id, owner), on)| json!({ "id": id, "owner": owner, "replicas": on }));
        return print_json(&json!({
            "replicas": replicas,
            "replicas_silent": silent.collect::<Vec<_>>(),
            "locked": locked.collect::<Vec<_>>(),
            "replicas_cut_off": cut_off,
            "edges": fleet.edges.iter().map(edge).collect::<Vec<_>>(),
            "owners": fleet.owners,
            "sites": fleet.sites.iter().map(site).collect::<Vec<_>>(),
            "revocations": fleet.revocations,
        }));
    }
    let line =
        |label: &str, text: String| print(format!("{label:<10}{}", printable(text.trim_end())));
    line("replicas", format!("{replicas} answered, {cut_off} cut off from the store"));
    silent.iter().for_each(|(address, cause)| line("silent", format!("{address}: {cause}")));
    for it in &fleet.edges {
        let (edge, state) = (&it.edge, it.state());
        let (hardware, labels) = (edge.hardware.as_deref().unwrap_or("-"), edge.labels.join(","));
        line(
            "edge",
            format!(
                "{}  {state}  sites {}  {} {}  hardware {hardware}  {labels}",
                edge.name, it.sites, edge.platform, edge.identity
            ),
        );
    }
    for (owner, admission) in &fleet.owners {
        let sites = fleet.sites.iter().filter(|site| site.owner == *owner).count();
        let quota = admission.sites.map(|most| format!(" of {most}")).unwrap_or_default();
        line(
            "owner",
            format!(
                "{owner}  sites {sites}{quota}  {}  {}",
                joined(&admission.domains),
                admission.labels.join(",")
            ),
        );
    }
    for ((site, owner), on) in locked {
        let text = match on == replicas {
            true => format!("site {site} waits for a push by {owner}"),
            false => format!("site {site} of {owner}, on {on} of {replicas} replicas"),
        };
        line("locked", text);
    }
    fleet.revocations.iter().for_each(|revocation| line("revoked", revocation.to_string()));
    Ok(())
}

fn joined(domains: &[Domain]) -> String {
    domains.iter().map(Domain::as_str).collect::<Vec<_>>().join(", ")
}
