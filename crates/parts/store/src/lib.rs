//! The edge's cache. `cache` decides what may be stored and reused; this crate keeps it.
//!
//! An edge has one [`Store`], and takes a [`SiteCache`] from it for each site. Start reading at
//! [`SiteCache::hit`], the whole way of a hit, then at `visit`, the way of all other requests.
//! A reply that may be stored is read by a `fill`, which hands it to visitors through a `flight`.
//! Both tiers are a `tier`; `disk` holds all that faces the host.
//!
//! Background work uses `tokio::task::spawn_local`, so call [`SiteCache::serve`] in a local runtime.

mod body;
mod budget;
mod delivery;
mod disk;
mod eviction;
mod exchange;
mod fill;
mod flight;
mod flights;
mod lookup;
mod purges;
mod record;
mod site;
mod stamps;
mod status;
#[cfg(test)]
mod tests;
mod tier;
mod visit;

use std::fmt;
use std::hash::RandomState;
use std::path::PathBuf;
use std::sync::Arc;

pub use body::{Body, BoxError};
use bytes::Bytes;
pub use cache::{KeyRule, Options, Purge, Query, Target, Ttl};
use http::Response;
use http::request::Parts;
use secret::{Digest, Key};
pub use site::SiteCache;
pub use status::outcome;

use crate::budget::Budget;
use crate::disk::Disk;
use crate::flights::Flights;
use crate::record::Entry;
use crate::site::Tenants;
use crate::stamps::Stamps;
use crate::tier::Tier;

/// Sizes are in bytes.
#[derive(Clone, Debug)]
pub struct Config {
    pub memory: u64,
    pub disk: Option<DiskConfig>,
}

#[derive(Clone, Debug)]
pub struct DiskConfig {
    pub folder: PathBuf,
    pub limit: u64,
}

/// Sends requests to the origin, for one visitor's request. It may be called several times, also
/// after that visitor has been answered.
pub trait Fetch<B>: 'static {
    type Body: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Unpin + 'static;
    type Error: 'static;

    /// The head has the visitor's extensions. A GET or HEAD with no body has `None`.
    fn fetch<'a>(
        &'a self,
        head: &'a Parts,
        body: Option<B>,
    ) -> impl Future<Output = Result<Response<Self::Body>, Self::Error>>;

    /// Whether a stale reply may stand in, as it may for an origin that is down or slow.
    fn allows_stale(error: &Self::Error) -> bool;
}

/// Clones share one cache.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    memory: Tier<Arc<Entry>>,
    disk: Option<Arc<Disk>>,
    budget: Arc<Budget>,
    flights: Arc<Flights>,
    /// Keyed at random, so that no visitor can aim at another's place in a table.
    hasher: RandomState,
    stamps: Stamps,
    tenants: Tenants,
}

impl Store {
    /// A disk that cannot be used is named in the log, and costs only hits. With a disk, this
    /// starts threads, and waits up to 300 ms for the folder to be listed.
    pub fn new(config: Config) -> Self {
        let disk = config.disk.filter(|disk| disk.limit > 0).and_then(|disk| {
            Disk::open(disk, config.memory)
                .inspect_err(|error| notation::log(format_args!("the disk cache is off: {error}")))
                .ok()
        });
        let budget = Budget::new(config.memory);
        Self(Arc::new(Shared {
            memory: Tier::new(config.memory),
            disk,
            flights: Flights::new(budget.clone()),
            budget,
            hasher: RandomState::new(),
            stamps: Stamps::new(),
            tenants: Tenants::default(),
        }))
    }

    /// The cache of the site `id`. Its entries are bound to `key` and to `rules`, a digest of all
    /// that shapes the origin's replies, and are found again only with both.
    pub fn site(&self, id: Digest, key: &Key, rules: Digest) -> SiteCache {
        SiteCache::new(self.0.clone(), id, key, rules)
    }

    /// The bytes that count against the memory limit.
    pub fn memory_used(&self) -> u64 {
        self.0.memory.used() + self.0.disk.as_ref().map_or(0, |disk| disk.index_memory())
    }

    /// The bytes that count against the disk limit.
    pub fn disk_used(&self) -> u64 {
        self.0.disk.as_ref().map_or(0, |disk| disk.used())
    }
}

impl Shared {
    fn largest_object(&self) -> u64 {
        self.budget.largest_object().max(self.disk.as_ref().map_or(0, |disk| disk.largest_object()))
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").finish_non_exhaustive()
    }
}
