//! Which fleet may serve which name, on an edge that takes sites from several. Each fleet grants
//! domains by itself, so without this one could take over another's visitors.

use std::collections::{HashMap, HashSet};

use notation::Domain;
use parking_lot::Mutex;
use protocol::feed::{Lease, Withheld};
use site::{Site, SiteId};

use crate::keyring::Keyring;

/// The domains of the sites from the first fleet, which come before all others.
#[derive(Debug, Default)]
pub(crate) struct Names(Mutex<HashSet<Domain>>);

impl Names {
    pub(crate) fn note(&self, leases: &HashMap<SiteId, Lease<Keyring>>) {
        let mut names = self.0.lock();
        names.clear();
        if leases.values().any(|lease| lease.secrets.source > 0) {
            let first = leases.values().filter(|lease| lease.secrets.source == 0);
            names.extend(first.flat_map(|lease| lease.site.content.domains.iter().cloned()));
        }
    }

    pub(crate) fn check(&self, lease: &Lease<Keyring>) -> Result<(), Withheld> {
        if lease.secrets.source == 0 {
            return Ok(());
        }
        // An exact name would come before the first fleet's wildcard.
        let names = self.0.lock();
        let is_taken = |domain: &&Domain| {
            let wildcard = domain.as_str().split_once('.').map(|(_, parent)| format!("*.{parent}"));
            names.contains(*domain) || wildcard.is_some_and(|it| names.contains(it.as_str()))
        };
        match lease.site.content.domains.iter().find(is_taken) {
            Some(domain) => {
                Err(Withheld::Because(format!("an edge serves {domain} for its own fleet")))
            }
            None => Ok(()),
        }
    }
}

/// Each of `bounds` covers its name and all below it, a wildcard only those below. With none,
/// any name passes.
pub(crate) fn check_bounds(site: &Site, bounds: &[Domain]) -> Result<(), String> {
    let is_outside =
        |domain: &&Domain| !bounds.is_empty() && !bounds.iter().any(|it| is_within(domain, it));
    match site.content.domains.iter().find(is_outside) {
        Some(domain) => Err(format!("an edge's operator does not let this fleet serve {domain}")),
        None => Ok(()),
    }
}

/// Whether a grant of `bound` would cover all that `domain` names.
pub fn is_within(domain: &Domain, bound: &Domain) -> bool {
    let below = domain.as_str().strip_suffix(bound.wildcard_parent().unwrap_or(bound.as_str()));
    domain == bound || (domain.ip().is_none() && below.is_some_and(|rest| rest.ends_with('.')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_covers_what_a_grant_of_the_same_name_would() {
        for (domain, bound, within) in [
            ("a.test", "a.test", true),
            ("*.x.a.test", "a.test", true),
            ("*.a.test", "*.a.test", true),
            ("x.y.a.test", "*.a.test", true),
            ("a.test", "*.a.test", false),
            ("xa.test", "a.test", false),
            ("*.test", "a.test", false),
        ] {
            let found = is_within(&domain.parse().unwrap(), &bound.parse().unwrap());
            assert_eq!(found, within, "{domain} in {bound}");
        }
    }
}
