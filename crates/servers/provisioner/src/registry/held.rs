//! The secrets of an open site, and the only ways in which they leave.

use std::sync::Arc;

use channel::Admitted;
use protocol::feed::Lease;
use protocol::keyserver::EdgeSecrets;
use protocol::provisioner::{Grant, LogKind};
use secret::{Digest, Key};
use site::{SiteId, SiteKey, VerifiedSite};

use crate::managed::Managed;
use crate::record::{ANNEX, Annex, MANAGED, SiteKeys};
use crate::store::{Batch, Table};

#[derive(Debug)]
pub(crate) struct Held {
    grant: Arc<Grant>,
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
        let key = keys.record.derive("phoenix edge", &[&annex.purges.epoch.to_be_bytes()]);
        let (shown, managed_keys) = managed.shown(site);
        let edge = EdgeSecrets {
            key,
            log_key: LogKind::Requests.key(&keys.record),
            managed: shown.into(),
        };
        let grant = Grant { keys: [uploaded, managed_keys].concat(), edge };
        Self { grant: Arc::new(grant), keys: keys.clone(), annex, managed, acme }
    }

    /// For this provisioner's own dealings with the site's CA.
    pub(crate) fn acme_keys(&self) -> Option<&site::acme::Keys> {
        self.acme.as_ref()
    }

    /// For a keyserver. It takes the value that the site's policy check returns.
    pub(crate) fn release(&self, _to: &Admitted) -> Arc<Grant> {
        self.grant.clone()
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
