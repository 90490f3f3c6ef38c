//! The operator's changes, and what they may see.

use protocol::fleet::{Admission, Edge, Order, Revocation};
use protocol::provisioner::Listed;
use secret::PublicKey;
use site::Chain;

use super::{Change, Registry, RegistryError, held};
use crate::fleet::{Entry, Fleet};
use crate::record::Annex;
use crate::store::Batch;

const MAX_EDGES: usize = 100_000;

impl Registry {
    /// Also returns how many sites a compromise touched.
    pub(crate) fn order(&self, order: &Order) -> Result<(Change, usize), RegistryError> {
        let (fleet, mut change, mut touched) = (self.fleet.borrow(), Change::default(), 0);
        let batch = &mut change.batch;
        let unknown = |what: String| Err(RegistryError::Unknown(what));
        match order {
            Order::Admit(owner, granted) => admit(&fleet, owner, granted, batch),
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
                    touched = self.replace_secrets(&fleet, revocation, batch);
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

    pub(crate) fn list_all(&self) -> Vec<Listed> {
        let present = self.rows.iter().filter(|(_, row)| row.keys.is_some());
        present.map(|(&id, row)| self.listed(id, row)).collect()
    }

    /// For each site that is placed on a revoked edge: new managed keys, a new key for the edges,
    /// which also ends their tickets, and a notice for the owner of an uploaded key.
    fn replace_secrets(&self, fleet: &Fleet, what: &Revocation, batch: &mut Batch) -> usize {
        let edges: Vec<&Edge> =
            fleet.edges.values().chain(&fleet.former).filter(|edge| what.covers(edge)).collect();
        let mut touched = 0;
        for (&id, row) in self.rows.iter().filter(|(_, row)| row.keys.is_some()) {
            let placed = edges.iter().any(|edge| fleet.places(&row.owner, &edge.labels));
            // A locked site is served nowhere, and gets new keys with its owner's next push.
            let Some(lease) = self.board.get(&id).filter(|_| placed) else { continue };
            let mut annex = held::annex(&lease);
            annex.purges = Annex::new().purges;
            annex.exposed = lease.site.content.uploaded_chains().map(Chain::key_id).collect();
            held::put_annex(id, &lease.secrets.keys, &annex, batch);
            let mut managed = lease.secrets.managed.clone();
            managed.replace_keys(true);
            lease.secrets.put_managed(id, &managed, batch);
            touched += 1;
        }
        touched
    }
}

/// Domains add to the owner's, and leave whoever had them. Labels and a quota replace the old ones.
fn admit(fleet: &Fleet, owner: &PublicKey, granted: &Admission, batch: &mut Batch) {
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
    if !granted.labels.is_empty() {
        admission.labels.clone_from(&granted.labels);
    }
    Entry::Owner(*owner, admission).put(batch);
}
