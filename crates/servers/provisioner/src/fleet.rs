//! What the operator has decided: who may use the fleet, and which edges may serve. None of it can
//! release a secret that a site's own policy would not.

use std::collections::{BTreeMap, HashMap};

use notation::{Domain, Format};
use protocol::fleet::{Admission, Edge, Revocation};
use secret::{Digest, PublicKey};
use serde::{Deserialize, Serialize};
use site::Site;

use crate::store::{Batch, Table};

#[derive(Debug, Default)]
pub(crate) struct Fleet {
    pub(crate) owners: BTreeMap<PublicKey, Admission>,
    /// By public key, with the labels that each gives.
    pub(crate) tokens: HashMap<PublicKey, Vec<String>>,
    /// Every edge that has joined, by name.
    pub(crate) edges: BTreeMap<String, Edge>,
    /// What those edges were before they joined as something else.
    pub(crate) former: Vec<Edge>,
    pub(crate) drained: Vec<String>,
    pub(crate) revocations: Vec<Revocation>,
    grants: HashMap<Domain, PublicKey>,
}

/// One row.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Entry {
    Owner(PublicKey, Admission),
    Token(PublicKey, Vec<String>),
    Edge(Edge),
    Former(Edge),
    Drained(String),
    Revoked(Revocation),
}

pub(crate) const ENTRY: Format = Format::new("operator's record", 1);

impl Fleet {
    pub(crate) fn add(&mut self, entry: Entry) {
        match entry {
            Entry::Owner(owner, admission) => {
                self.grants.extend(admission.domains.iter().map(|domain| (domain.clone(), owner)));
                self.owners.insert(owner, admission);
            }
            Entry::Token(key, labels) => drop(self.tokens.insert(key, labels)),
            Entry::Edge(edge) => drop(self.edges.insert(edge.name.clone(), edge)),
            Entry::Former(edge) => self.former.push(edge),
            Entry::Drained(name) => self.drained.push(name),
            Entry::Revoked(revocation) => self.revocations.push(revocation),
        }
    }

    pub(crate) fn grantee(&self, domain: &Domain) -> Option<&PublicKey> {
        protocol::tenancy::nearest_grant(&self.grants, domain.as_str())
    }

    /// The first domain of the site that is not its owner's.
    pub(crate) fn ungranted<'a>(&self, site: &'a Site) -> Option<&'a Domain> {
        site.content.domains.iter().find(|domain| self.grantee(domain) != Some(&site.owner))
    }

    /// An owner with no labels is placed on every edge.
    pub(crate) fn places(&self, owner: &PublicKey, labels: &[String]) -> bool {
        let wanted = self.owners.get(owner).map_or(&[][..], |admission| &admission.labels);
        matches(wanted, labels)
    }

    /// Whether an edge with these labels may ever have had the owner's sites. The placement of an
    /// owner who is no longer admitted is not known.
    pub(crate) fn ever_placed(&self, owner: &PublicKey, labels: &[String]) -> bool {
        self.owners.get(owner).is_none_or(|it| {
            it.earlier_labels.iter().chain([&it.labels]).any(|wanted| matches(wanted, labels))
        })
    }

    pub(crate) fn revocation_of(&self, edge: &Edge) -> Option<&Revocation> {
        self.revocations.iter().find(|revocation| revocation.covers(edge))
    }
}

fn matches(wanted: &[String], labels: &[String]) -> bool {
    wanted.is_empty() || wanted.iter().any(|label| labels.contains(label))
}

impl Entry {
    pub(crate) fn put(&self, batch: &mut Batch) {
        batch.put(Table::Fleet, &self.key().0, ENTRY.encode(self));
    }

    pub(crate) fn delete(&self, batch: &mut Batch) {
        batch.delete(Table::Fleet, &self.key().0);
    }

    fn key(&self) -> Digest {
        match self {
            Self::Owner(owner, _) => Digest::of_parts("owner", &[&owner.0]),
            Self::Token(key, _) => Digest::of_parts("token", &[&key.0]),
            Self::Edge(edge) => Digest::of_parts("edge", &[edge.name.as_bytes()]),
            Self::Former(_) => Digest::of_parts("former", &[&ENTRY.encode(self)]),
            Self::Drained(name) => Digest::of_parts("drained", &[name.as_bytes()]),
            Self::Revoked(what) => Digest::of_parts("revoked", &[what.to_string().as_bytes()]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `sim` names no hardware, so no test of the binary can reach this.
    #[test]
    fn a_revoked_machine_stays_revoked_under_any_name() {
        let mut fleet = Fleet::default();
        fleet.add(Entry::Revoked(Revocation::Hardware("AB12".into())));
        let is_revoked = |hardware: Option<&str>| {
            let edge = Edge {
                name: "new".into(),
                labels: Vec::new(),
                token: None,
                platform: tee::PlatformKind::Snp,
                identity: Digest::of(b""),
                hardware: hardware.map(Into::into),
                version: None,
            };
            fleet.revocation_of(&edge).is_some()
        };
        assert_eq!([Some("ab12"), Some("ab13"), None].map(is_revoked), [true, false, false]);
    }

    #[test]
    fn the_nearest_grant_above_a_domain_names_its_owner() {
        let mut fleet = Fleet::default();
        for (owner, domain) in [(1, "a.test"), (2, "shop.a.test"), (3, "*.b.test")] {
            let admission =
                Admission { domains: vec![domain.parse().unwrap()], ..Admission::default() };
            fleet.add(Entry::Owner(PublicKey([owner; 32]), admission));
        }
        for (domain, owner) in [
            ("a.test", Some(1)),
            ("*.x.a.test", Some(1)),
            ("www.shop.a.test", Some(2)),
            ("*.b.test", Some(3)),
            ("x.y.b.test", Some(3)),
            ("b.test", None),
            ("xa.test", None),
        ] {
            assert_eq!(
                fleet.grantee(&domain.parse().unwrap()).map(|key| key.0[0]),
                owner,
                "{domain}"
            );
        }
    }
}
