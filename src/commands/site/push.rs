//! `phoenix site push` and `phoenix site diff`.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use clock::Time;
use notation::{ConfigError, printable};
use owner::{Published, Session, keep_names};
use protocol::provisioner::Status;
use serde_json::{Value, json};
use site::{Draft, SiteId};
use tee::Policy;

use crate::config::Config;
use crate::failure::Failure;
use crate::live;
use crate::output::{log, print, print_json};
use crate::state::State;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// A file with [[site]] tables
    file: PathBuf,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

/// Past this many sites, a push prints only its totals.
const LISTED: usize = 50;

pub(super) async fn push(arguments: Arguments, state: &State) -> Result<(), Failure> {
    let (policy, now) = (state.contact()?.policy, state.clock()?.now());
    let mut drafts = read(&arguments.file, &policy, now)?;
    let session = state.session().await?;
    if drafts.iter().any(Draft::needs_local_certificate) {
        let ca = state.local_ca(now)?;
        for draft in drafts.iter_mut().filter(|draft| draft.needs_local_certificate()) {
            let (chain, key) = ca.issue(&draft.content.domains, now)?;
            (draft.content.chains, draft.keys) = (vec![chain], vec![key]);
        }
        log(format!(
            "sites with no `cert` get one for 90 days from the CA in {}",
            state.ca_file().display()
        ));
    }
    let pinned = |draft: &Draft| {
        draft.policy.as_ref().unwrap_or(&policy).provisioner.iter().all(|it| it.key.is_some())
    };
    if drafts.iter().any(|draft| draft.expires.is_none() && !pinned(draft)) {
        log(
            "with neither `expires` nor a pinned provisioner `key`, an operator can keep an old version alive",
        );
    }
    let Published { revision, sites, others } = session.push(drafts).await?;
    let ids: HashSet<SiteId> = sites.iter().map(|site| site.0).collect();
    let edges = live::wait(session.link(), revision, |site| ids.contains(&site)).await?;
    others?;
    report(&session, sites, edges, arguments.json).await
}

async fn report(
    session: &Session,
    mut sites: Vec<(SiteId, String, u64)>,
    edges: usize,
    json: bool,
) -> Result<(), Failure> {
    sites.sort_by(|a, b| a.1.cmp(&b.1));
    if json {
        let sites: Vec<_> = sites
            .iter()
            .map(|(_, name, version)| json!({ "name": name, "version": version }))
            .collect();
        return print_json(&json!({ "sites": sites, "edges": edges }));
    }
    if sites.len() > LISTED {
        print(format!(
            "{} sites are stored, and {} applied the change",
            sites.len(),
            live::edges(edges)
        ));
        return Ok(());
    }
    let replicas = session.link().replicas().await?;
    for (id, name, version) in sites {
        let mut holders = 0;
        for replica in &replicas {
            holders += replica.call(&Status(id)).await.map_or(0, |status| status.holders.len());
        }
        match holders {
            0 => print(format!("{name}: version {version} is stored; no edge serves it yet")),
            _ => print(format!("{name}: version {version} is live on {}", live::edges(holders))),
        }
    }
    Ok(())
}

pub(super) async fn diff(arguments: Arguments, state: &State) -> Result<(), Failure> {
    let policy = state.contact()?.policy;
    let mut drafts = read(&arguments.file, &policy, state.clock()?.now())?;
    let session = state.session().await?;
    let listed = session.list().await?;
    keep_names(&mut drafts, &listed);
    let open: HashSet<SiteId> =
        listed.iter().filter(|it| it.summary.is_some()).map(|it| it.id).collect();
    let mut sites = Vec::new();
    for mut draft in drafts {
        let id = session.id(&draft);
        let live =
            if open.contains(&id) { Some(Draft::from(&session.fetch(id).await?)) } else { None };
        // A push makes these anew, so they would always differ.
        if let Some(live) = &live {
            if draft.needs_local_certificate() {
                draft.content.chains.clone_from(&live.content.chains);
            }
            if draft.issue_client_cert {
                draft.content.client_chain.clone_from(&live.content.client_chain);
            }
        }
        let (old, new) = (
            live.as_ref().map_or(Ok(Value::Null), |it| view(it, &policy))?,
            view(&draft, &policy)?,
        );
        let keys: BTreeSet<_> = [&old, &new]
            .into_iter()
            .filter_map(Value::as_object)
            .flat_map(|it| it.keys())
            .collect();
        let changed = keys.into_iter().filter(|&key| old[key] != new[key]);
        let changes: Vec<_> =
            changed.map(|key| json!({ "key": key, "old": old[key], "new": new[key] })).collect();
        sites.push((draft.name, live.is_none(), changes));
    }
    if arguments.json {
        let site = |(name, new, changes)| json!({ "name": name, "new": new, "changes": changes });
        return print_json(&json!({ "sites": sites.into_iter().map(site).collect::<Vec<_>>() }));
    }
    for (name, new, changes) in sites {
        print(format!(
            "{name}: {}",
            if new {
                "new"
            } else if changes.is_empty() {
                "unchanged"
            } else {
                "changed"
            }
        ));
        for (change, (sign, side)) in
            changes.iter().flat_map(|it| [(it, ('-', "old")), (it, ('+', "new"))])
        {
            if let (Some(key), false) = (change["key"].as_str(), change[side].is_null()) {
                print(format!("{sign} {key} = {}", printable(&change[side].to_string())));
            }
        }
    }
    Ok(())
}

fn read(path: &Path, policy: &Policy, now: Time) -> Result<Vec<Draft>, ConfigError> {
    let drafts = Config::read_sites(path, policy, now)?;
    if drafts.is_empty() {
        Err(ConfigError::in_file(path, "it has no [[site]]"))
    } else {
        Ok(drafts)
    }
}

/// Each setting by its key, with certificates by their hashes.
fn view(draft: &Draft, usual: &Policy) -> Result<Value, Failure> {
    let mut view = serde_json::to_value(&draft.content)?;
    let hash = |certificate: &secret::Certificate| {
        format!("{:.16}", secret::Digest::of(&certificate.der()))
    };
    let chain = |chain: &site::Chain| {
        format!(
            "{} {} until {}",
            chain.key_kind(),
            hash(chain.leaf()),
            Time::EPOCH + chain.leaf().not_after()
        )
    };
    let content = &draft.content;
    view["chains"] = content.chains.iter().map(chain).collect();
    view["client_chain"] = content.client_chain.as_ref().map(chain).into();
    view["origin_ca"] = Some(content.origin_ca.iter().map(hash).collect::<Vec<_>>())
        .filter(|it| !it.is_empty())
        .into();
    if let Some(acme) = &content.acme {
        view["acme"]["ca"] = acme.ca.iter().map(hash).collect();
    }
    view["lease"] = draft.lease.to_string().into();
    view["expires"] = draft.expires.map(|time| time.to_string()).into();
    view["policy"] = serde_json::to_value(draft.policy.as_ref().unwrap_or(usual))?;
    Ok(view)
}
