//! What an owner remembers of their sites, so that no provisioner can take them back in time.

use std::collections::{BTreeMap, HashSet};

use notation::Format;
use protocol::provisioner::{Listed, SiteState};
use serde::{Deserialize, Serialize};
use site::{KeyId, SiteId};
use tee::{Policy, Rule};

use crate::home::Entry;

pub(crate) const LEDGER: Entry = ("versions", Format::new("list of versions", 1));

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Ledger {
    pub(crate) sites: BTreeMap<SiteId, Known>,
    /// These are never pushed again.
    pub(crate) revoked_keys: HashSet<KeyId>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Known {
    /// The highest that was signed or seen.
    pub(crate) version: u64,
    /// The highest that a provisioner has acknowledged.
    pub(crate) stored: u64,
    pub(crate) epoch: u64,
    /// Of the last push from this folder.
    pub(crate) policy: Option<Policy>,
    /// The owner removed or revoked `version`.
    pub(crate) removed: bool,
    /// The highest version whose removal a provisioner has acknowledged.
    #[serde(default)]
    pub(crate) gone: u64,
    /// It came from the file that `up` runs.
    pub(crate) local: bool,
}

impl Ledger {
    /// Takes in what another machine of the same owner has pushed. Returns the sites that the owner
    /// removed and that the provisioner still has, or has again.
    pub(crate) fn learn(&mut self, listed: &[Listed]) -> Vec<SiteId> {
        let mut undead = Vec::new();
        for site in listed {
            let known = self.sites.entry(site.id).or_default();
            known.epoch = known.epoch.max(site.epoch);
            if site.version > known.version {
                *known = Known { version: site.version, epoch: known.epoch, ..Known::default() };
            }
            if known.removed && site.state != SiteState::Removed {
                undead.push(site.id);
            }
        }
        undead
    }
}

impl Known {
    /// Whether someone who may hold the site's keys today may not under `new`.
    pub(crate) fn is_narrowed_by(&self, new: &Policy) -> bool {
        let Some(old) = &self.policy else { return self.version > 0 };
        !keeps(&old.provisioner, &new.provisioner) || !keeps(&old.conclave, &new.conclave)
    }
}

/// It errs on the side of narrowing: only added entries and added identities count as widening.
fn keeps(old: &[Rule], new: &[Rule]) -> bool {
    let widens = |old: &Rule, new: &Rule| {
        let mut same = new.clone();
        same.identity.clone_from(&old.identity);
        same == *old && old.identity.iter().all(|identity| new.identity.contains(identity))
    };
    old.iter().all(|old| new.iter().any(|new| widens(old, new)))
}

#[cfg(test)]
mod tests {
    use secret::{Digest, PublicKey};

    use super::*;

    #[test]
    fn dropping_a_build_narrows_a_policy_and_adding_one_does_not() {
        let [a, b] = [b"a", b"b"].map(|build| Digest::of(build));
        let one = Policy::sim(PublicKey([1; 32]), a, a);
        let mut both = one.clone();
        both.conclave[0].identity.0.push(b);
        let known = |policy: &Policy| Known { policy: Some(policy.clone()), ..Known::default() };
        assert!(!known(&one).is_narrowed_by(&both));
        assert!(known(&both).is_narrowed_by(&one));
        assert!(known(&one).is_narrowed_by(&Policy::sim(PublicKey([2; 32]), a, a)));
    }

    #[test]
    fn a_removal_is_sent_again_unless_a_newer_version_has_replaced_it() {
        let (id, owner) = (SiteId(Digest::of(b"")), PublicKey([1; 32]));
        let listed = |version| {
            [Listed { id, owner, version, epoch: 0, state: SiteState::Locked, summary: None }]
        };
        let mut ledger = Ledger::default();
        ledger.sites.insert(id, Known { version: 2, removed: true, ..Known::default() });
        assert_eq!(ledger.learn(&listed(2)), [id]);
        assert_eq!(ledger.learn(&listed(3)), []);
    }
}
