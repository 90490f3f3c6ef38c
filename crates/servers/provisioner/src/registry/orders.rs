//! The operator's changes, and what they may see.

use protocol::fleet::{Admission, Edge, Order, Revocation};
use protocol::provisioner::Listed;
use secret::PublicKey;

use super::{Change, Registry, RegistryError};
use crate::fleet::{Entry, Fleet};
use crate::store::Batch;

const MAX_EDGES: usize = 100_000;

impl Registry {
    /// Also returns how many sites a compromise touched.
    pub(crate) fn order(&self, order: &Order) -> Result<(Change, usize), RegistryError> {
        let (fleet, mut change, mut touched) = (self.fleet.borrow(), Change::default(), 0);
        let batch = &mut change.batch;
        let unknown = |what: String| Err(RegistryError::Unknown(what));
        match order {
            Order::Admit(owner, granted) => {
                let has_sites = self.rows.values().any(|row| row.owner == *owner);
                admit(&fleet, owner, granted, has_sites, batch);
            }
            Order::Withdraw(owner, domains) => {
                let Some(mut admission) = fleet.owners.get(owner).cloned() else {
                    return unknown(format!("owner {owner}"));
                };
                if let Some(domain) = domains.iter().find(|it| !admission.domains.contains(it)) {
                    return unknown(format!("grant of {domain} to this owner"));
                }
                admission.domains.retain(|domain| !domains.contains(domain));
                let entry = Entry::Owner(*owner, admission);
                if domains.is_empty() { entry.delete(batch) } else { entry.put(batch) }
            }
            Order::Token(key, labels) => Entry::Token(*key, labels.clone()).put(batch),
            Order::Drain(name, _) | Order::Revoke(Revocation::Edge(name), _)
                if !fleet.edges.contains_key(name) =>
            {
                return unknown(format!("edge {name:?}; `fleet status` lists them"));
            }
            Order::Drain(name, true) => Entry::Drained(name.clone()).put(batch),
            Order::Drain(name, false) => Entry::Drained(name.clone()).delete(batch),
            Order::Revoke(revocation, compromised) => {
                Entry::Revoked(revocation.clone()).put(batch);
                if *compromised {
                    touched = self.compromise(&fleet, revocation, batch)?;
                }
            }
            Order::Restore(revocation) if !fleet.revocations.contains(revocation) => {
                return unknown(format!("revocation of {revocation}"));
            }
            Order::Restore(revocation) => Entry::Revoked(revocation.clone()).delete(batch),
        }
        Ok((change, touched))
    }

    /// Notes an edge before it gets anything, so that a later compromise can be traced to sites.
    pub(crate) fn enrol(&self, edge: &Edge) -> Result<Change, RegistryError> {
        let (fleet, mut change) = (self.fleet.borrow(), Change::default());
        match fleet.edges.get(&edge.name) {
            Some(known) if known == edge => {}
            _ if fleet.edges.len() + fleet.former.len() >= MAX_EDGES => {
                return Err(RegistryError::Limit(
                    "a fleet has records of at most 100,000 edges and their earlier builds",
                ));
            }
            known => {
                known.into_iter().for_each(|old| Entry::Former(old.clone()).put(&mut change.batch));
                Entry::Edge(edge.clone()).put(&mut change.batch);
            }
        }
        Ok(change)
    }

    /// With the managed certificate that each serves, in place of the uploads behind it.
    pub(crate) fn list_all(&self) -> Vec<Listed> {
        let present = self.rows.iter().filter(|(_, row)| row.keys.is_some());
        let listed = present.map(|(&id, row)| {
            let (mut listed, lease) = (self.listed(id, row), self.board.get(&id));
            let managed = lease.as_ref().and_then(|lease| lease.secrets.managed_chain());
            if let Some((summary, chain)) = listed.summary.as_mut().zip(managed) {
                summary.certificates = vec![chain.into()];
            }
            listed
        });
        listed.collect()
    }
}

/// Domains add to the owner's, and leave whoever had them. Labels and a quota replace the old ones.
fn admit(
    fleet: &Fleet,
    owner: &PublicKey,
    granted: &Admission,
    has_sites: bool,
    batch: &mut Batch,
) {
    for (other, admission) in fleet.owners.iter().filter(|(other, _)| *other != owner) {
        let mut kept = admission.clone();
        kept.domains.retain(|domain| !granted.domains.contains(domain));
        if kept != *admission {
            Entry::Owner(*other, kept).put(batch);
        }
    }
    let mut admission = fleet.owners.get(owner).cloned().unwrap_or_default();
    admission.domains.extend(granted.domains.iter().cloned());
    admission.domains.sort();
    admission.domains.dedup();
    admission.sites = granted.sites.or(admission.sites);
    if !granted.labels.is_empty() && granted.labels != admission.labels {
        let earlier = std::mem::replace(&mut admission.labels, granted.labels.clone());
        if has_sites && !admission.earlier_labels.contains(&earlier) {
            admission.earlier_labels.push(earlier);
        }
    }
    Entry::Owner(*owner, admission).put(batch);
}
