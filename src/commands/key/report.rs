//! What `phoenix key` prints.

use std::io::{self, Write};

use protocol::keys::{Listed, Principal, Stub};
use secret::KeyKind;
use serde::Serialize;

use super::id_of;
use crate::failure::Failure;
use crate::output::{log, print, print_json};

#[derive(Serialize)]
struct Row {
    id: String,
    #[serde(rename = "type")]
    kind: Option<KeyKind>,
    users: Vec<u32>,
    groups: Vec<u32>,
    #[serde(rename = "for")]
    purposes: Vec<String>,
    heirs: bool,
    leased_for: Option<String>,
    device: Option<secret::Digest>,
    edges: Option<protocol::keys::Edges>,
    stub: String,
}

pub(super) fn stub(stub: &Stub) -> Result<(), Failure> {
    pem(&stub.to_pem())
}

/// It usually goes to a file, so a full disk must not pass in silence.
pub(super) fn pem(text: &str) -> Result<(), Failure> {
    let written = io::stdout().write_all(text.as_bytes());
    written.map_err(|error| Failure::new(format!("cannot write to standard output: {error}")))
}

pub(super) fn list(keys: &[Listed], json: bool) -> Result<(), Failure> {
    let rows: Vec<Row> = keys.iter().map(Row::of).collect();
    if json {
        return print_json(&serde_json::json!({ "keys": rows }));
    } else if rows.is_empty() {
        log("there are no keys");
    }
    for Row { id, kind, users, groups, purposes, heirs, leased_for, device, edges, .. } in rows {
        let device = device.map(|it| format!(", on the device {it:.16}")).unwrap_or_default();
        let owners = edges.iter().flat_map(|edges| &edges.owners);
        let edges: String = owners.map(|owner| format!(", edges of {owner}")).collect();
        let users = users.iter().map(|id| format!("user {id}"));
        let callers: Vec<_> = users.chain(groups.iter().map(|id| format!("group {id}"))).collect();
        let (kind, purposes) =
            (kind.map(|it| it.to_string()).unwrap_or_default(), purposes.join(","));
        let heirs = if heirs { " and heirs" } else { "" };
        let lease = leased_for.map(|domain| format!(", leased for {domain}")).unwrap_or_default();
        print(format!(
            "{id:.16}  {kind:7}  {purposes}  {}{heirs}{edges}{device}{lease}",
            callers.join(", ")
        ));
    }
    Ok(())
}

impl Row {
    fn of(Listed { stub, rules, leased_for }: &Listed) -> Self {
        let (mut users, mut groups) = (Vec::new(), Vec::new());
        for caller in &rules.callers {
            match *caller {
                Principal::User(id) => users.push(id),
                Principal::Group(id) => groups.push(id),
            }
        }
        Self {
            id: id_of(stub),
            kind: KeyKind::of(&stub.public_key),
            users,
            groups,
            purposes: rules.purposes.iter().map(ToString::to_string).collect(),
            heirs: rules.heirs,
            leased_for: leased_for.clone(),
            device: rules.device,
            edges: rules.edges.clone(),
            stub: stub.to_pem(),
        }
    }
}
