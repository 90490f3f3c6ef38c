//! The secrets of an open site, and the only ways in which they leave.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use acme::Applicant;
use channel::{Admitted, AttestedPeer};
use clock::Time;
use protocol::feed::Lease;
use protocol::keyserver::EdgeSecrets;
use protocol::provisioner::{Grant, LogKind};
use secret::{Digest, Key};
use site::{Chain, Site, SiteId, SiteKey, VerifiedSite};

use super::sharing::Share;
use crate::managed::Managed;
use crate::record::{ANNEX, Annex, MANAGED, SiteKeys};
use crate::store::{Batch, Table};

#[derive(Debug)]
pub(crate) struct Held {
    grant: Arc<Grant>,
    /// The same with the certificate that `share` offers, for keyservers that may have its key.
    shared_grant: Option<Arc<Grant>>,
    pub(crate) share: Share,
    /// A keyserver here may have the site and not the shared key.
    needs_own: AtomicBool,
    uploaded: Vec<SiteKey>,
    pub(super) keys: SiteKeys,
    /// Its purges may be older than the lease's; see [`annex`].
    pub(crate) annex: Annex,
    pub(crate) managed: Managed,
    acme: Option<site::acme::Keys>,
}

impl Held {
    pub(super) fn new(
        site: &VerifiedSite,
        uploaded: Vec<SiteKey>,
        acme: Option<site::acme::Keys>,
        keys: &SiteKeys,
        annex: Annex,
        managed: Managed,
    ) -> Self {
        Self::sharing(site, uploaded, acme, keys, annex, managed, Share::default())
    }

    pub(super) fn with_share(&self, site: &VerifiedSite, share: Share) -> Self {
        let (annex, managed) = (self.annex.clone(), self.managed.clone());
        let (uploaded, acme) = (self.uploaded.clone(), self.acme.clone());
        Self::sharing(site, uploaded, acme, &self.keys, annex, managed, share)
    }

    fn sharing(
        site: &VerifiedSite,
        uploaded: Vec<SiteKey>,
        acme: Option<site::acme::Keys>,
        keys: &SiteKeys,
        annex: Annex,
        managed: Managed,
        share: Share,
    ) -> Self {
        // A CA may come to any edge that serves a name, whichever certificate that edge has.
        let orders: Vec<_> = share.group.iter().map(|it| &it.record).chain([&managed]).collect();
        let grant = |record: &Managed| {
            let (shown, managed_keys) = record.shown(site, &orders);
            let edge = EdgeSecrets {
                key: keys.record.derive("phoenix edge", &[&annex.purges.epoch.to_be_bytes()]),
                log_key: LogKind::Requests.key(&keys.record),
                managed: shown.into(),
            };
            Arc::new(Grant { keys: [&uploaded[..], &managed_keys].concat(), edge })
        };
        let shared_grant = share.offer.as_ref().map(|offer| grant(&offer.from.record));
        let (grant, keys, needs_own) = (grant(&managed), keys.clone(), AtomicBool::new(false));
        Self { grant, shared_grant, share, needs_own, uploaded, keys, annex, managed, acme }
    }

    /// The site in its own dealings with its CA.
    pub(crate) fn applicant<'a>(&'a self, site: &'a Site, now: Time) -> Applicant<'a> {
        let in_reserve = self.share.group.as_ref().is_some_and(|shared| shared.is_sound(now))
            && !self.needs_own.load(Ordering::Relaxed);
        Applicant { site, keys: self.acme_keys(), group: None, in_reserve }
    }

    pub(super) fn managed_chain(&self) -> Option<&Chain> {
        self.shared_grant.as_ref().unwrap_or(&self.grant).edge.managed.chain.as_ref()
    }

    /// For this provisioner's own dealings with the site's CA.
    pub(super) fn acme_keys(&self) -> Option<&site::acme::Keys> {
        self.acme.as_ref()
    }

    /// For a keyserver. It takes the value that the site's policy check returns.
    pub(crate) fn release(&self, to: &Admitted, now: Time) -> Arc<Grant> {
        match &self.shared_grant {
            Some(grant) if self.shares_with(to.peer(), now) => return grant.clone(),
            Some(_) => self.needs_own.store(true, Ordering::Relaxed),
            None => {}
        }
        self.grant.clone()
    }

    /// Whether the site has a shared key that this keyserver may hold.
    pub(crate) fn shares_with(&self, keyserver: &AttestedPeer, now: Time) -> bool {
        self.share.offer.as_ref().and_then(|offer| offer.admit(keyserver, now)).is_some()
    }

    /// For another provisioner, likewise.
    pub(crate) fn share(&self, _to: &Admitted) -> SiteKeys {
        self.keys.clone()
    }

    pub(crate) fn release_log_key(&self) -> Key {
        LogKind::Releases.key(&self.keys.record)
    }

    /// How the site's owner knows an edge. No two sites know one by the same name.
    pub(crate) fn pseudonym(&self, edge: &str) -> String {
        let key = self.keys.record.derive("phoenix pseudonym", &[edge.as_bytes()]);
        format!("{:.12}", Digest::of(key.expose()))
    }

    pub(crate) fn put_managed(&self, id: SiteId, managed: &Managed, batch: &mut Batch) {
        put_managed(id, &self.keys, managed, batch);
    }

    /// Whether nothing but purges tells the two apart, given the same site.
    pub(super) fn grants_the_same(&self, other: &Self) -> bool {
        let (a, b) = (&self.annex, &other.annex);
        (&self.keys, &self.managed) == (&other.keys, &other.managed)
            && (a.purges.epoch, &a.delegates, &a.exposed)
                == (b.purges.epoch, &b.delegates, &b.exposed)
    }
}

/// The site's annex as it is now.
pub(super) fn annex(lease: &Lease<Held>) -> Annex {
    Annex { purges: lease.purges.clone(), ..lease.secrets.annex.clone() }
}

pub(super) fn put_annex(id: SiteId, keys: &SiteKeys, annex: &Annex, batch: &mut Batch) {
    batch.put(Table::Annexes, id.as_bytes(), ANNEX.encrypt(&keys.record, id.as_bytes(), annex));
}

pub(super) fn put_managed(id: SiteId, keys: &SiteKeys, managed: &Managed, batch: &mut Batch) {
    batch.put(
        Table::Managed,
        id.as_bytes(),
        MANAGED.encrypt(&keys.managed, id.as_bytes(), managed),
    );
}
