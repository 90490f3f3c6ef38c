//! The receiving end of a feed, which takes nothing on trust.

use std::collections::{HashMap, HashSet};
use std::marker::PhantomData;
use std::sync::{Arc, Weak};

use clock::Time;
use secret::Digest;
use site::{Files, SiteId, VerifiedSite};

use super::{Changes, Lease, Problem, Purges, Terms, Watch};

/// What a client has accepted. It outlives connections, and so does its memory of versions.
#[derive(Debug)]
pub struct Mirror<S> {
    sequence: u64,
    leases: HashMap<SiteId, Lease<S>>,
    files: Files,
    /// For each list of files, by its hash, the last site that came with it.
    alike: HashMap<Digest, Weak<VerifiedSite>>,
    highest: HashMap<SiteId, u64>,
    /// The version that each site had when its owner removed it.
    retracted: HashMap<SiteId, u64>,
    /// The server means another version than the one held, so its renewals do not count.
    refused: HashMap<SiteId, Problem>,
}

/// What changed in a mirror.
#[derive(Debug)]
pub struct Update<S> {
    /// New, changed or renewed. A site that did not change keeps its `Arc`.
    pub leased: Vec<Lease<S>>,
    pub removed: Vec<SiteId>,
    /// Set once the mirror has all of a revision.
    pub revision: Option<u64>,
    pub draining: bool,
}

impl<S> Update<S> {
    /// Adds the update that came next.
    pub fn merge(&mut self, next: Self) {
        let leased = next.leased.iter().map(|lease| lease.site.id());
        let named: HashSet<SiteId> = leased.chain(next.removed.iter().copied()).collect();
        let replaced = |site: &SiteId| named.contains(site);
        self.leased.retain(|lease| !replaced(&lease.site.id()));
        self.removed.retain(|site| !replaced(site));
        self.leased.extend(next.leased);
        self.removed.extend(next.removed);
        (self.revision, self.draining) = (next.revision, next.draining);
    }
}

impl<S> Default for Mirror<S> {
    fn default() -> Self {
        Self {
            sequence: 0,
            leases: HashMap::new(),
            files: Files::new(),
            alike: HashMap::new(),
            highest: HashMap::new(),
            retracted: HashMap::new(),
            refused: HashMap::new(),
        }
    }
}

impl<S> Mirror<S> {
    pub fn watch(&self) -> Watch<S> {
        Watch { after: self.sequence, secrets: PhantomData }
    }

    /// `accept` says whether the server may lease a site until a time, and may shorten that.
    pub fn apply(
        &mut self,
        changes: Changes<S>,
        accept: impl Fn(&VerifiedSite, Time) -> Result<Time, String>,
    ) -> Update<S> {
        self.sequence = changes.sequence;
        let known = changes.retracted.into_iter().filter(|it| self.highest.contains_key(&it.0));
        self.retracted.extend(known);
        let mut removed = changes.removed;
        if let Some(present) = changes.present {
            let present: HashSet<SiteId> = present.into_iter().collect();
            removed.extend(self.leases.keys().filter(|site| !present.contains(site)));
            self.files.clear();
            self.refused.clear();
        }
        for site in &removed {
            self.leases.remove(site);
            self.refused.remove(site);
        }
        self.files.extend(changes.files.into_iter().map(|file| (file.digest(), file)));

        let mut offered = Vec::new();
        for Terms { site, end, purges } in changes.renewed {
            let held = self.leases.get(&site).filter(|_| !self.refused.contains_key(&site));
            let renew = |held: &Lease<S>| match purges.latest() > held.purges.latest() {
                true => Lease { end, purges: Arc::new(held.purges.with(purges)), ..held.clone() },
                false => Lease { end, ..held.clone() },
            };
            offered.extend(held.map(renew));
        }
        for (Terms { site, end, purges }, signed, secrets) in changes.sites {
            let held = self.leases.get(&site).filter(|held| *held.site.signed() == signed);
            let verified = match held {
                Some(held) => Ok(held.site.clone()),
                None => {
                    signed.verify(|digest| self.files.get(digest).cloned()).map(|it| self.keep(it))
                }
            };
            match verified {
                Ok(verified) if verified.id() == site => {
                    offered.push(Lease { site: verified, secrets, end, purges: Arc::new(purges) });
                }
                Ok(_) => self.refuse(site, "it was sent under another site's id".into()),
                Err(error) => self.refuse(site, error.to_string()),
            }
        }
        for digest in &changes.dropped_files {
            self.files.remove(digest);
        }
        self.alike.retain(|_, site| site.strong_count() > 0);
        let leased = offered.into_iter().filter_map(|lease| self.take(lease, &accept)).collect();
        Update { leased, removed, revision: changes.revision, draining: changes.draining }
    }

    /// Records that the offered version of a site cannot be served. An older one that is being
    /// served goes on until its lease ends.
    pub fn refuse(&mut self, site: SiteId, cause: String) {
        self.refused.insert(site, Problem { site, cause });
    }

    pub fn holds(&self, site: &SiteId) -> bool {
        self.leases.contains_key(site)
    }

    pub fn problems(&self) -> Vec<Problem> {
        self.refused.values().cloned().collect()
    }

    fn keep(&mut self, mut site: VerifiedSite) -> Arc<VerifiedSite> {
        let digests: Vec<&[u8]> = site.files().keys().map(|digest| &digest.0[..]).collect();
        let last = self.alike.entry(Digest::of_parts("files", &digests)).or_default();
        if let Some(last) = last.upgrade() {
            site.share_with(&last);
        }
        let site = Arc::new(site);
        *last = Arc::downgrade(&site);
        site
    }

    fn take(
        &mut self,
        lease: Lease<S>,
        accept: impl Fn(&VerifiedSite, Time) -> Result<Time, String>,
    ) -> Option<Lease<S>> {
        let (site, version) = (lease.site.id(), lease.site.version);
        let forgets = |held: &Lease<S>| lease.purges.forgets(&held.purges);
        let end = match self.highest.get(&site) {
            Some(&seen) if version < seen => Err(format!(
                "version {version} is older than version {seen}, which was seen before"
            )),
            _ if self.retracted.get(&site).is_some_and(|&last| version <= last) => {
                Err(format!("version {version} is back after its owner removed the site"))
            }
            _ if self.leases.get(&site).is_some_and(forgets) => Err(Purges::FORGOTTEN.to_owned()),
            _ => accept(&lease.site, lease.end),
        };
        let lease = Lease { end: end.map_err(|cause| self.refuse(site, cause)).ok()?, ..lease };
        self.highest.insert(site, version);
        self.refused.remove(&site);
        self.leases.insert(site, lease.clone());
        Some(lease)
    }
}
