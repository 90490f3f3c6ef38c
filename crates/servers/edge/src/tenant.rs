//! One version of a site, with all that the edge keeps for it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use clock::{Clock, Time};
use http::HeaderValue;
use protocol::keyserver::LeasedSite;
use rustls::ServerConfig;
use secret::Key;
use site::{Chain, KeyId, SiteId, VerifiedSite};
use store::SiteCache;
use tokio::sync::Semaphore;

use crate::Edge;
use crate::origins::Origins;
use crate::tls::{self, Groups, Tickets};

/// Handshake steps at a time, over all workers.
const HANDSHAKES: usize = 256;

pub(crate) struct Tenant {
    pub(crate) id: SiteId,
    pub(crate) site: Arc<VerifiedSite>,
    key: Key,
    /// All that a renewal changes.
    lease_end: AtomicU64,
    clock: Clock,
    /// One for each of [`Groups`], made for the first visitor who needs it.
    tls: [OnceLock<Arc<ServerConfig>>; 2],
    pub(crate) tickets: Arc<Tickets>,
    pub(crate) handshakes: Semaphore,
    pub(crate) cache: SiteCache,
    pub(crate) origins: Origins,
    /// The site's name in `CDN-Loop`.
    pub(crate) mark: HeaderValue,
}

impl Tenant {
    /// The error is for the site's owner.
    pub(crate) fn new(
        edge: &Edge,
        lease: LeasedSite,
        before: Option<&Self>,
    ) -> Result<Self, String> {
        let LeasedSite { site, lease_end, key, purges, .. } = lease;
        let id = site.id();
        let origins =
            match before.filter(|before| Origins::same(&before.site.content, &site.content)) {
                Some(before) => before.origins.clone(),
                None => Origins::new(id, &site.content, &edge.clock)
                    .map_err(|error| error.to_string())?,
            };
        // A new key is how an owner or a revocation cuts off what went before.
        let tickets = match before.filter(|before| before.key == key) {
            Some(before) => before.tickets.clone(),
            None => Arc::new(Tickets::new(edge.clock.clone())),
        };
        let cache = edge.store.site(id.0, &key, site.content.cache_digest());
        cache.purge(purges.floor, &purges.list);
        Ok(Self {
            id,
            lease_end: AtomicU64::new(lease_end.as_millis()),
            clock: edge.clock.clone(),
            tls: Default::default(),
            tickets,
            handshakes: Semaphore::new(HANDSHAKES),
            cache,
            origins,
            mark: HeaderValue::try_from(format!("phoenix; site={id}")).expect("it is printable"),
            site,
            key,
        })
    }

    /// Takes over the lease's end and its purges, if nothing else has changed.
    pub(crate) fn renew(&self, lease: &LeasedSite) -> bool {
        let same = Arc::ptr_eq(&self.site, &lease.site) && self.key == lease.key;
        if same {
            self.cache.purge(lease.purges.floor, &lease.purges.list);
            self.lease_end.store(lease.lease_end.as_millis(), Ordering::Relaxed);
        }
        same
    }

    pub(crate) fn is_leased(&self, now: Time) -> bool {
        now.as_millis() < self.lease_end.load(Ordering::Relaxed)
    }

    pub(crate) fn tls(&self, groups: Groups) -> Arc<ServerConfig> {
        let config = self.tls[groups as usize].get_or_init(|| {
            let chains = self.site.content.chains.iter().map(Chain::certificates);
            tls::server_config(chains, groups, self.tickets.clone(), &self.clock).into()
        });
        config.clone()
    }

    pub(crate) fn key_id(&self, certificate: usize) -> Option<KeyId> {
        self.site.content.chains.get(certificate).map(Chain::key_id)
    }
}
