//! One site's part of the store, and the way of a hit.

use std::collections::HashMap;
use std::fmt;
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use cache::{Handling, Key, Options, Purge, Purged, Reuse, Vary};
use clock::Time;
use futures_util::future::Either;
use http::{HeaderMap, Request, Response};
use parking_lot::Mutex;
use secret::Digest;
use tokio::sync::Semaphore;

use crate::disk::{Disk, DiskKeys};
use crate::purges::Purges;
use crate::record::{Entry, Record};
use crate::stamps::Stamp;
use crate::status::Status;
use crate::tier::{Id, MAX_HEAT};
use crate::visit::Visit;
use crate::{Body, Fetch, Shared};

/// How many origin requests of one site may go on with no visitor waiting for them.
const MAX_UNATTENDED: usize = 64;

/// Clones share one cache.
#[derive(Clone)]
pub struct SiteCache(Arc<Site>);

pub(crate) struct Site {
    pub(crate) store: Arc<Shared>,
    pub(crate) tenant: Arc<Tenant>,
    /// Whose share of a tier its objects count against. It is the same under every key.
    pub(crate) owner: u64,
    /// A digest of the site's id, key and rules.
    pub(crate) space: Digest,
    /// Of the id and key alone, so that an invalidation reaches entries made under other rules.
    seed: u64,
    disk_keys: Option<DiskKeys>,
}

/// What all handles with one id and key share.
pub(crate) struct Tenant {
    pub(crate) purges: Purges,
    pub(crate) unattended: Arc<Semaphore>,
}

#[derive(Default)]
pub(crate) struct Tenants(Mutex<HashMap<Digest, Weak<Tenant>>>);

impl SiteCache {
    pub(crate) fn new(store: Arc<Shared>, id: Digest, key: &secret::Key, rules: Digest) -> Self {
        let key = key.derive("phoenix cache site", &[&id.0]);
        let name = Digest::of_parts("phoenix cache tenant", &[key.expose()]);
        let owner = leading(&Digest::of_parts("phoenix cache owner", &[&id.0]).0);
        let space = Digest::of_parts("phoenix cache space", &[&name.0, &rules.0]);
        Self(Arc::new(Site {
            tenant: store.tenants.get(name),
            owner,
            space,
            disk_keys: store.disk.as_ref().map(|_| DiskKeys::new(&key, space, owner)),
            seed: leading(&name.0),
            store,
        }))
    }

    /// Answers a request with no body, if a fresh reply is in memory. [`serve`](Self::serve) does
    /// that too; this only saves making its arguments and its future.
    pub fn hit<B>(
        &self,
        request: &Request<B>,
        options: &Options,
        now: Time,
    ) -> Option<Response<Bytes>> {
        let (site, headers) = (&*self.0, request.headers());
        let Handling::Lookup(demand) = Handling::of(request.method(), headers, options) else {
            return None;
        };
        let key = Key::new(request.uri(), headers, options);
        let entry = site.in_memory(site.id(&key), &key, headers)?;
        let (stored, freshness) = (&entry.record.stored, entry.record.stored.freshness());
        let usable = freshness.admits(&demand)
            && freshness.reuse(&demand, false, now) == Reuse::Fresh
            && site.tenant.purges.judge(&entry.record, options) == Purged::No;
        usable.then(|| {
            let answer = stored.answer(headers, &demand, now);
            let mut response = Response::new(slice(&entry.body, answer.body));
            *response.status_mut() = answer.status;
            *response.headers_mut() = answer.headers;
            Status::Hit.add_to(response.headers_mut());
            response
        })
    }

    /// Answers any request, from the cache or through `fetch`, and adds `Cache-Status`. The host is
    /// the URI's, else the `Host` header's. A response from the origin keeps its extensions.
    pub fn serve<B: http_body::Body + 'static, F: Fetch<B>>(
        &self,
        request: Request<B>,
        options: &Options,
        now: Time,
        fetch: F,
    ) -> impl Future<Output = Result<Response<Body<F::Body>>, F::Error>> + use<B, F> {
        // The request goes to the heap at once, since each future that held it would copy it.
        let (site, (head, body)) = (self.0.clone(), request.into_parts());
        let (status, outdates) = match Handling::of(&head.method, &head.headers, options) {
            Handling::Lookup(demand) if body.is_end_stream() => {
                return Either::Left(Visit::new(site, head, demand, options, now, fetch).serve());
            }
            // The origin may act on a GET's body, which is no part of the key.
            Handling::Lookup(_) | Handling::Bypass => (Status::Bypass, None),
            Handling::Unsafe => (
                Status::Method,
                Some((Key::new(&head.uri, &head.headers, options), options.clone())),
            ),
        };
        Either::Right(Box::pin(async move {
            let response = fetch.fetch(&head, Some(body)).await?;
            if let Some((key, options)) = outdates
                && (response.status().is_success() || response.status().is_redirection())
            {
                for url in cache::invalidated_urls(&key, &head.uri, response.headers(), &options) {
                    site.invalidate(&url);
                }
            }
            Ok(passed(response, status))
        }))
    }

    /// Takes the site's whole purge log, or additions to it in order, for every handle with this id
    /// and key. An entry from before purge number `floor` counts as purged. The log lasts as long as
    /// one such handle does, and must be given before the first request.
    pub fn purge(&self, floor: u64, purges: &[Purge]) {
        self.0.tenant.purges.extend(floor, purges);
    }
}

impl Site {
    /// The id in memory of a reply that does not vary.
    pub(crate) fn id(&self, key: &Key) -> Id {
        let form = self.store.hasher.hash_one((leading(&self.space.0), key.form()));
        Id { url: self.url_hash(key.url()), form: half(form), vary: 0, variant: 0 }
    }

    pub(crate) fn variant(&self, id: Id, vary: &Vary, selector: &[u8]) -> Id {
        if vary.names().is_empty() {
            return id;
        }
        let hasher = &self.store.hasher;
        Id {
            vary: half(hasher.hash_one(vary.names())) | 1,
            variant: hasher.hash_one(selector),
            ..id
        }
    }

    pub(crate) fn id_of(&self, record: &Record) -> Id {
        self.variant(self.id(&record.key), record.stored.vary(), &record.selector)
    }

    fn url_hash(&self, url: &[u8]) -> u64 {
        self.store.hasher.hash_one((self.seed, url))
    }

    pub(crate) fn in_memory(&self, id: Id, key: &Key, request: &HeaderMap) -> Option<Arc<Entry>> {
        let memory = &self.store.memory;
        let (entry, heat) = memory.get(id).or_else(|| {
            let (_, sibling) = memory.sibling(id)?;
            let vary = sibling.record.stored.vary();
            memory.get(self.variant(id, vary, &vary.select(request)))
        })?;
        if let (true, Some(disk), Some(id)) = (heat < MAX_HEAT, &self.store.disk, entry.on_disk) {
            disk.touch(id);
        }
        entry.record.matches(&self.space, key, request).then_some(entry)
    }

    pub(crate) fn disk(&self) -> Option<(&Arc<Disk>, &DiskKeys)> {
        self.store.disk.as_ref().zip(self.disk_keys.as_ref())
    }

    /// Makes a body that counts against the memory limit for as long as anyone reads it.
    pub(crate) fn hold(&self, record: &Record, body: Vec<u8>) -> Bytes {
        let weight = record.weight(body.len());
        self.store.budget.hold(body, weight)
    }

    /// Keeps a validated reply, whose body came from either tier.
    pub(crate) fn renew(&self, record: Arc<Record>, body: &Bytes, stamp: Stamp) {
        let length = body.len() as u64;
        match self.store.memory.peek(self.id_of(&record)) {
            Some(entry) if entry.record.serial == record.serial => {
                self.keep(record, entry.body.clone(), stamp)
            }
            None if length <= self.store.budget.largest_object() && self.can_buffer(length) => {
                let body = self.hold(&record, body.to_vec());
                self.keep(record, body, stamp);
            }
            // Another fill has brought a newer reply, or memory is short.
            _ => {}
        }
    }

    /// Whether memory that the tier does not count may grow by `more`.
    pub(crate) fn can_buffer(&self, more: u64) -> bool {
        self.store.budget.allows(more, self.store.memory.used())
    }

    /// Puts an object in memory, unless its URL was invalidated since `stamp`.
    pub(crate) fn keep(&self, record: Arc<Record>, body: Bytes, stamp: Stamp) {
        let (id, weight) = (self.id_of(&record), record.weight(body.len()));
        if self.store.stamps.holds(stamp) {
            let on_disk = self.disk().map(|(disk, keys)| {
                self.store.memory.set_limit(self.store.budget.beside(disk.index_memory()));
                keys.id(&record)
            });
            self.store.memory.insert(
                id,
                self.owner,
                weight,
                Arc::new(Entry { record, body, on_disk }),
            );
            // An invalidation on another worker may have just missed it.
            if !self.store.stamps.holds(stamp) {
                self.store.memory.remove(id);
            }
        }
    }

    /// Drops whatever is stored in this record's place.
    pub(crate) fn discard(&self, record: &Record) {
        self.store.memory.remove(self.id_of(record));
        if let Some((disk, keys)) = self.disk() {
            disk.remove(keys, record);
        }
    }

    fn invalidate(&self, url: &[u8]) {
        let hash = self.url_hash(url);
        self.store.stamps.invalidate(hash);
        if let Some((disk, keys)) = self.disk() {
            disk.remove_url(keys, url);
        }
        self.store.memory.remove_url(hash);
    }
}

impl Tenants {
    fn get(&self, name: Digest) -> Arc<Tenant> {
        let mut tenants = self.0.lock();
        if let Some(tenant) = tenants.get(&name).and_then(Weak::upgrade) {
            return tenant;
        }
        if tenants.len() == tenants.capacity() {
            tenants.retain(|_, tenant| tenant.strong_count() > 0);
        }
        let unattended = Arc::new(Semaphore::new(MAX_UNATTENDED));
        let tenant = Arc::new(Tenant { purges: Purges::new(), unattended });
        tenants.insert(name, Arc::downgrade(&tenant));
        tenant
    }
}

impl fmt::Debug for SiteCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SiteCache").finish_non_exhaustive()
    }
}

pub(crate) fn passed<O>(mut response: Response<O>, status: Status) -> Response<Body<O>> {
    cache::remove_tags(response.headers_mut());
    status.add_to(response.headers_mut());
    response.map(Body::passed)
}

/// As much of `range` as `bytes` holds.
pub(crate) fn slice(bytes: &Bytes, range: Range<u64>) -> Bytes {
    let within = |offset| usize::try_from(offset).map_or(bytes.len(), |at| at.min(bytes.len()));
    bytes.slice(within(range.start)..within(range.end))
}

pub(crate) fn leading(bytes: &[u8]) -> u64 {
    bytes.iter().take(8).fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

pub(crate) fn half(hash: u64) -> u32 {
    (hash >> 32) as u32
}
