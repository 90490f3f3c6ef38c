//! `phoenix site rollback`, `remove` and `revoke`.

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
    let (revision, names) = session.remove(session.link().find(&domain).await?, revoke).await?;
    let edges = live::wait(session.link(), revision, |_| false).await?;
    if revoke && session.list().await?.iter().any(|site| site.summary.is_none()) {
        log("your locked sites could not be checked for the same key; push or remove each of them");
    }
    if json {
        return print_json(&json!({ "removed": names, "edges": edges }));
    }
    let (names, edges) = (notation::printable(&names.join(", ")), live::edges(edges));
    print(format!(
        "removed {names}; {edges} applied the change, and any other stops when its lease ends"
    ));
    Ok(())
}
