//! `phoenix site list` and `phoenix site status`.

use notation::printable;
use protocol::provisioner::{Listed, Status};
use serde_json::{Value, json};
use site::acme::Sharing;

use super::OneSite;
use crate::failure::Failure;
use crate::output::{print, print_json};
use crate::state::State;

pub(super) async fn list(json: bool, state: &State) -> Result<(), Failure> {
    let sites = state.session().await?.list().await?;
    if json {
        return print_json(&json!({ "sites": sites.iter().map(describe).collect::<Vec<_>>() }));
    }
    for Listed { id, version, summary, .. } in sites {
        let domains = summary
            .map(|it| it.domains.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "));
        let domains =
            domains.unwrap_or("locked: the provisioner has lost its key; push it again".into());
        print(format!("{id}  version {version:<4} {domains}"));
    }
    Ok(())
}

pub(super) async fn status(
    OneSite { domain, json }: OneSite,
    state: &State,
) -> Result<(), Failure> {
    let session = state.session().await?;
    let id = session.link().find(&domain).await?;
    let listed = session.list().await?.into_iter().find(|site| site.id == id);
    let listed = listed.ok_or_else(|| Failure::new(format!("{domain} was just removed")))?;
    let (mut holders, mut problems, mut acme) = (Vec::new(), Vec::new(), None);
    let (mut shared, mut keyserver) = (None::<Sharing>, None);
    for status in session.link().call_all(&Status(id)).await? {
        keyserver = keyserver.or(status.keyserver);
        // A replica that lacks another owner's site knows less of the group.
        shared = shared.into_iter().chain(status.shared).min_by_key(|it| it.unsigned.len());
        acme = acme.or(status.acme);
        holders.extend(status.holders);
        problems.extend(status.problems);
    }
    problems.extend(acme.as_ref().and_then(|it| it.failure.as_ref()).map(ToString::to_string));
    let of_group = shared.as_ref().and_then(|it| it.certificate.as_ref()?.failure.as_ref());
    problems.extend(of_group.map(|failure| format!("for the shared certificate, {failure}")));
    holders.sort_by(|a, b| a.edge.cmp(&b.edge));
    problems.sort();
    problems.dedup();
    if json {
        let mut report = describe(&listed);
        let holder = |it: &protocol::provisioner::Holder| {
            json!({
                "edge": it.edge, "platform": it.platform, "identity": it.identity,
                "audited": it.audited.to_string(), "lease_end": it.lease_end.to_string(),
            })
        };
        (report["edges"], report["problems"]) =
            (holders.iter().map(holder).collect(), problems.into());
        report["acme"] = acme.as_ref().map(managed).into();
        let sharing = |it: &Sharing| {
            let certificate = it.certificate.as_ref().map(managed);
            json!({ "unsigned": it.unsigned, "served": it.served, "acme": certificate })
        };
        report["shared"] = shared.as_ref().map(sharing).into();
        report["keyserver"] = serde_json::to_value(&keyserver)?;
        return print_json(&report);
    }
    let line = |label: &str, text: String| print(format!("{label:<13}{}", printable(&text)));
    line("version", listed.version.to_string());
    for summary in listed.summary.iter() {
        line("site", format!("{} ({id})", summary.name));
        summary.domains.iter().for_each(|domain| line("domain", domain.to_string()));
        summary.expires.iter().for_each(|time| line("expires", time.to_string()));
        summary
            .certificates
            .iter()
            .for_each(|it| line("certificate", format!("{} until {}", it.kind, it.expires)));
    }
    acme.iter().for_each(|it| line("certificate", it.to_string()));
    shared.iter().for_each(|it| line("shared", it.to_string()));
    keyserver.iter().for_each(|it| line("keyserver", it.place()));
    for it in &holders {
        line(
            "edge",
            format!(
                "{} on {}, build {:.16}, audited {}",
                it.edge, it.platform, it.identity, it.audited
            ),
        );
    }
    if holders.is_empty() {
        line("edge", "none that is connected has it".into());
    }
    problems.into_iter().for_each(|problem| line("problem", problem));
    Ok(())
}

fn managed(status: &site::acme::Status) -> Value {
    let failure = status.failure.as_ref().map(
        |it| json!({ "attempts": it.attempts, "cause": it.cause, "retry": it.retry.to_string() }),
    );
    let [expires, renews] = [status.expires, status.renews].map(|it| Some(it?.to_string()));
    json!({
        "directory": status.directory, "account": status.account, "expires": expires,
        "renews": renews, "revoking": status.revoking, "failure": failure,
    })
}

/// A site in JSON, also for the operator, whose copy has no name.
pub(crate) fn describe(Listed { id, owner, version, state, summary, .. }: &Listed) -> Value {
    let mut site =
        json!({ "id": id.to_string(), "owner": owner, "version": version, "state": state });
    if let Some(summary) = summary {
        let issued = summary
            .certificates
            .iter()
            .map(|it| json!({ "key": it.kind.to_string(), "expires": it.expires.to_string() }));
        site["name"] = Some(summary.name.clone()).filter(|name| !name.is_empty()).into();
        site["domains"] = json!(summary.domains);
        site["expires"] = summary.expires.map(|time| time.to_string()).into();
        site["certificates"] = issued.collect();
    }
    site
}
