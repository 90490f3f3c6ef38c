//! What a server has sent one client, from which it works out the differences.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use clock::Time;
use secret::Digest;
use site::SiteId;

use super::{Changes, Lease, Purges, Terms};

#[derive(Debug)]
pub(super) struct Sent<H> {
    pub(super) sequence: u64,
    pub(super) revision: u64,
    pub(super) audited: Option<Time>,
    /// Why the client lacks a site that is meant for it.
    pub(super) withheld: HashMap<SiteId, String>,
    leases: HashMap<SiteId, Lease<H>>,
    /// With how many of those leases name each.
    files: HashMap<Digest, usize>,
    /// Neither offered nor removed, so the client may still have them.
    kept: HashSet<SiteId>,
}

/// A reply ends with the site that takes it past this, which keeps it within a link's frame limit.
const PAGE_BYTES: usize = 8 << 20;

impl<H> Sent<H> {
    pub(super) fn nothing(sequence: u64) -> Self {
        Self {
            sequence,
            revision: 0,
            audited: None,
            withheld: HashMap::new(),
            leases: HashMap::new(),
            files: HashMap::new(),
            kept: HashSet::new(),
        }
    }

    /// One site's short lease makes audits frequent, and need not renew all the others each time.
    fn is_news(&self, held: &Lease<H>, lease: &Lease<H>) -> bool {
        let worth = self.audited.is_none() || lease.site.is_renewal(held.end, lease.end, 6);
        held.end > lease.end
            || (held.end < lease.end && worth)
            || held.purges.latest() != lease.purges.latest()
    }

    /// Writes down what the client lacks, and returns whether all of it fitted. With `among`,
    /// `released` speaks only of those sites.
    pub(super) fn catch_up<S>(
        &mut self,
        among: Option<&HashSet<SiteId>>,
        released: HashMap<SiteId, (Lease<H>, Arc<S>)>,
        kept: HashSet<SiteId>,
        changes: &mut Changes<S>,
    ) -> bool {
        let mut ended: Vec<_> = match among {
            Some(sites) => {
                let gone = sites.iter().filter(|site| !released.contains_key(site));
                gone.filter_map(|site| self.leases.remove_entry(site)).collect()
            }
            None => self.leases.extract_if(|site, _| !released.contains_key(site)).collect(),
        };
        let gone = ended.iter().map(|(site, _)| *site).chain(self.kept.drain());
        changes
            .removed
            .extend(gone.filter(|site| !released.contains_key(site) && !kept.contains(site)));
        self.kept = kept;
        let (mut bytes, mut whole) = (0, true);
        for (site, (lease, secrets)) in released {
            let held = self.leases.get(&site).filter(|held| {
                Arc::ptr_eq(&held.site, &lease.site) && Arc::ptr_eq(&held.secrets, &lease.secrets)
            });
            let terms = |purges| Terms { site, end: lease.end, purges };
            match held {
                Some(held) if !self.is_news(held, &lease) => {
                    continue;
                }
                _ if bytes > PAGE_BYTES => {
                    whole = false;
                    continue;
                }
                Some(held) => {
                    let news = lease.purges.since(&held.purges);
                    bytes += news.size();
                    changes.renewed.push(terms(news));
                }
                None => {
                    ended.extend(self.leases.remove_entry(&site));
                    for (digest, file) in lease.site.files() {
                        *self.files.entry(*digest).or_insert_with(|| {
                            bytes += file.bytes().len();
                            changes.files.push(file.clone());
                            0
                        }) += 1;
                    }
                    // Keys are smaller than the certificates in the document.
                    bytes += 2 * lease.site.signed().size() + lease.purges.size();
                    let terms = terms(Purges::clone(&lease.purges));
                    changes.sites.push((terms, lease.site.signed().clone(), secrets));
                }
            }
            self.leases.insert(site, lease);
        }
        // Last, so that a file which passes from one site to another is not sent again.
        for digest in ended.iter().flat_map(|(_, lease)| lease.site.files().keys()) {
            match self.files.get_mut(digest) {
                Some(users) if *users > 1 => *users -= 1,
                _ => changes.dropped_files.extend(self.files.remove(digest).map(|_| *digest)),
            }
        }
        whole
    }
}
