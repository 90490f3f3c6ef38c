//! `phoenix site rollback`, `remove` and `revoke`.

use protocol::provisioner::{RevokeCertificates, Status};
use serde_json::json;

use super::OneSite;
use crate::failure::Failure;
use crate::live;
use crate::output::{log, print, print_json};
use crate::state::State;

pub(super) async fn roll_back(
    OneSite { domain, json }: OneSite,
    state: &State,
) -> Result<(), Failure> {
    let session = state.session().await?;
    let id = session.link().find(&domain).await?;
    let (revision, version) = session.roll_back(id).await?;
    let edges = live::wait(session.link(), revision, |site| site == id).await?;
    if json {
        return print_json(&json!({ "restored": version, "edges": edges }));
    }
    print(format!(
        "{domain} is as it was in version {version}; {} applied the change",
        live::edges(edges)
    ));
    Ok(())
}

pub(super) async fn remove(
    OneSite { domain, json }: OneSite,
    revoke: bool,
    state: &State,
) -> Result<(), Failure> {
    let session = state.session().await?;
    let (link, id) = (session.link(), session.link().find(&domain).await?);
    // Nobody but the provisioner can revoke a certificate whose key only it has.
    let is_managed = revoke && link.call(&Status(id)).await?.acme.is_some();
    let at_ca = async {
        let revoked = if is_managed { link.call(&RevokeCertificates(id)).await } else { Ok(0) };
        Ok::<_, Failure>(revoked)
    };
    let removal = async { Ok(session.remove(id, revoke).await?) };
    let (revoked, (revision, names)) = tokio::try_join!(biased; at_ca, removal)?;
    let edges = live::wait(link, revision, |_| false).await?;
    let revoked = revoked.map_err(|error| {
        Failure::new(format!("the site is removed, but its CA has not revoked it: {error}"))
    })?;
    if revoke && session.list().await?.iter().any(|site| site.summary.is_none()) {
        log("your locked sites could not be checked for the same key; push or remove each of them");
    }
    if json {
        return print_json(&json!({ "removed": names, "edges": edges, "revoked_at_ca": revoked }));
    }
    let (names, edges) = (notation::printable(&names.join(", ")), live::edges(edges));
    print(format!(
        "removed {names}; {edges} applied the change, and any other stops when its lease ends"
    ));
    if revoked > 0 {
        print(format!("managed certificates that the CA has revoked: {revoked}"));
    }
    Ok(())
}
