//! How an edge keeps its owners apart: which sites each of its keyservers takes, and how its host
//! learns which owners to start one for.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use notation::Domain;
use secret::PublicKey;
use serde::{Deserialize, Serialize};

use crate::fleet::Join;

/// Whose sites a keyserver takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    #[default]
    All,
    Owner(PublicKey),
    /// It stands for an edge whose owners have keyservers of their own.
    Nobody,
}

/// The owners who are placed on an edge, with their grants. The operator made all of it.
pub type Roster = BTreeMap<PublicKey, Vec<Domain>>;

/// From an edge's host, which has proved the join token. It says that the last roster on this link
/// is in effect, and waits for another, or for `PATIENCE`.
#[derive(Debug, Serialize, Deserialize)]
pub struct NextRoster(pub Join);

impl Scope {
    pub fn covers(self, owner: &PublicKey) -> bool {
        self == Self::All || self == Self::Owner(*owner)
    }
}

impl NextRoster {
    pub const PATIENCE: Duration = Duration::from_secs(20);
    pub const DEADLINE: Duration = Duration::from_secs(40);
}

/// A grant covers its name and all below it, a wildcard only those below. The nearest counts.
///
/// No domain ends in a number, so nothing is above an IP address.
pub fn nearest_grant<'a, T>(grants: &'a HashMap<Domain, T>, mut name: &str) -> Option<&'a T> {
    loop {
        if let Some(found) = grants.get(name) {
            return Some(found);
        }
        name = name.split_once('.')?.1;
        if let Some(found) = grants.get(format!("*.{name}").as_str()) {
            return Some(found);
        }
    }
}

crate::calls! {
    NextRoster = "next roster" -> Roster,
}
