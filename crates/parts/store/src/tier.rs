//! A bounded map of objects. A lookup takes one of many read locks; only a change takes the lock
//! on the eviction queues, and always before a shard's.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use parking_lot::{Mutex, RwLock};

use crate::eviction::{Place, Queues};

const SHARDS: usize = 256;
pub(crate) const MAX_HEAT: u8 = 3;

/// Keyed hashes, ordered so that all of a URL's objects are neighbours. Whoever finds an object
/// compares its real key, so a collision costs only a hit.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Id {
    pub(crate) url: u64,
    pub(crate) form: u32,
    /// Of the names in `Vary`; zero if there are none.
    pub(crate) vary: u32,
    /// Of those headers' values in the request.
    pub(crate) variant: u64,
}

pub(crate) struct Tier<V> {
    shards: Box<[Shard<V>]>,
    queues: Mutex<Queues>,
    used: AtomicU64,
    count: AtomicU64,
    limit: AtomicU64,
}

/// Aligned so that two locks share no cache line.
#[repr(align(64))]
struct Shard<V>(RwLock<BTreeMap<Id, Slot<V>>>);

struct Slot<V> {
    value: V,
    place: Place,
    heat: AtomicU8,
}

impl Id {
    pub(crate) fn fingerprint(self) -> u64 {
        self.url ^ self.variant ^ u64::from(self.form)
    }

    fn same_form(self) -> RangeInclusive<Self> {
        Self { vary: 0, variant: 0, ..self }..=Self { vary: u32::MAX, variant: u64::MAX, ..self }
    }

    fn of_url(url: u64) -> RangeInclusive<Self> {
        Self { url, form: 0, vary: 0, variant: 0 }..=Self {
            url,
            form: u32::MAX,
            vary: u32::MAX,
            variant: u64::MAX,
        }
    }
}

/// A place in a table of `size` for a hash.
pub(crate) fn index(hash: u64, size: usize) -> usize {
    usize::try_from(hash % size as u64).expect("it is below a usize")
}

impl<V: Clone> Tier<V> {
    pub(crate) fn new(limit: u64) -> Self {
        let shards = (0..SHARDS).map(|_| Shard(RwLock::default())).collect();
        Self {
            shards,
            queues: Mutex::default(),
            used: 0.into(),
            count: 0.into(),
            limit: limit.into(),
        }
    }

    pub(crate) fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    pub(crate) fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }

    /// Takes effect at the next insertion.
    pub(crate) fn set_limit(&self, limit: u64) {
        self.limit.store(limit, Relaxed);
    }

    pub(crate) fn has_url(&self, url: u64) -> bool {
        self.shard(url).read().range(Id::of_url(url)).next().is_some()
    }

    /// Does not count as a use.
    pub(crate) fn peek(&self, id: Id) -> Option<V> {
        self.shard(id.url).read().get(&id).map(|slot| slot.value.clone())
    }

    /// Any object with the URL and form of `id`. They all have the same `vary`.
    pub(crate) fn sibling(&self, id: Id) -> Option<(Id, V)> {
        let shard = self.shard(id.url).read();
        shard.range(id.same_form()).next().map(|(id, slot)| (*id, slot.value.clone()))
    }

    /// Counts as a use. Also returns the object's heat before it.
    pub(crate) fn get(&self, id: Id) -> Option<(V, u8)> {
        let shard = self.shard(id.url).read();
        let slot = shard.get(&id)?;
        let heat = slot.heat.load(Relaxed);
        if heat < MAX_HEAT {
            slot.heat.store(heat + 1, Relaxed);
        }
        Some((slot.value.clone(), heat))
    }

    /// Replaces the object with this id, and its siblings with another `vary`. Returns all that
    /// is gone, with this object if there was no room.
    pub(crate) fn insert(&self, id: Id, site: u64, weight: u64, value: V) -> Vec<(Id, V)> {
        let mut queues = self.queues.lock();
        let mut gone = Vec::new();
        while let Some((other, _)) = self.sibling(id).filter(|(other, _)| other.vary != id.vary) {
            gone.extend(self.take(&mut queues, other).map(|slot| (other, slot.value)));
        }
        // The old object stays until the new one takes its slot, so that no lookup finds a gap.
        let old_weight = || self.shard(id.url).read().get(&id).map_or(0, |old| old.place.weight);
        if !self.make_room(&mut queues, site, || weight.saturating_sub(old_weight()), &mut gone) {
            self.take(&mut queues, id);
            gone.push((id, value));
            return gone;
        }
        gone.retain(|(other, _)| *other != id);
        let mut shard = self.shard(id.url).write();
        let old = shard.remove(&id).inspect(|old| self.forget(&mut queues, old.place));
        let (proven, heat) =
            old.map_or((false, 0), |old| (old.place.is_proven(), old.heat.into_inner()));
        let place = queues.push(id, site, weight, proven);
        self.used.fetch_add(weight, Relaxed);
        self.count.fetch_add(1, Relaxed);
        shard.insert(id, Slot { value, place, heat: heat.into() });
        gone
    }

    /// `None` if there is no such object.
    pub(crate) fn update(&self, id: Id, change: impl FnOnce(&mut V)) -> Option<()> {
        self.shard(id.url).write().get_mut(&id).map(|slot| change(&mut slot.value))
    }

    /// Sets room aside for an object that is not whole yet. Returns whether there was any, and
    /// what was evicted.
    pub(crate) fn reserve(&self, site: u64, bytes: u64) -> (bool, Vec<(Id, V)>) {
        let (mut queues, mut gone) = (self.queues.lock(), Vec::new());
        let granted = self.make_room(&mut queues, site, || bytes, &mut gone);
        if granted {
            queues.reserve(site, bytes);
            self.used.fetch_add(bytes, Relaxed);
        }
        (granted, gone)
    }

    pub(crate) fn release(&self, site: u64, bytes: u64) {
        let mut queues = self.queues.lock();
        queues.release(site, bytes);
        self.used.fetch_sub(bytes, Relaxed);
    }

    pub(crate) fn contains(&self, id: Id) -> bool {
        self.shard(id.url).read().contains_key(&id)
    }

    pub(crate) fn remove(&self, id: Id) -> Option<V> {
        if !self.contains(id) {
            return None;
        }
        self.take(&mut self.queues.lock(), id).map(|slot| slot.value)
    }

    /// Removes a URL in all its forms and variants.
    pub(crate) fn remove_url(&self, url: u64) -> Vec<(Id, V)> {
        let ids: Vec<Id> =
            self.shard(url).read().range(Id::of_url(url)).map(|(id, _)| *id).collect();
        ids.into_iter().filter_map(|id| Some((id, self.remove(id)?))).collect()
    }

    fn make_room(
        &self,
        queues: &mut Queues,
        site: u64,
        needed: impl Fn() -> u64,
        gone: &mut Vec<(Id, V)>,
    ) -> bool {
        // Bounds the work under the lock when every object is hot.
        let mut reprieves = 1024;
        let limit = self.limit.load(Relaxed);
        if needed() > limit {
            return false;
        }
        while self.used() + needed() > limit {
            let Some(id) = queues.candidate(site) else { return false };
            let mut shard = self.shard(id.url).write();
            let Some(slot) = shard.get_mut(&id) else { return false };
            let (place, heat) = (slot.place, slot.heat.get_mut());
            if *heat > 0 && reprieves > 0 {
                (*heat, reprieves) = (*heat - 1, reprieves - 1);
                queues.remove(place);
                slot.place = queues.push(id, place.site, place.weight, true);
            } else {
                self.forget(queues, place);
                if !place.is_proven() {
                    queues.remember(id);
                }
                gone.extend(shard.remove(&id).map(|slot| (id, slot.value)));
            }
        }
        true
    }

    fn take(&self, queues: &mut Queues, id: Id) -> Option<Slot<V>> {
        self.shard(id.url).write().remove(&id).inspect(|slot| self.forget(queues, slot.place))
    }

    fn forget(&self, queues: &mut Queues, place: Place) {
        queues.remove(place);
        self.used.fetch_sub(place.weight, Relaxed);
        self.count.fetch_sub(1, Relaxed);
    }

    fn shard(&self, url: u64) -> &RwLock<BTreeMap<Id, Slot<V>>> {
        &self.shards[index(url, SHARDS)].0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(url: u64) -> Id {
        Id { url, form: 0, vary: 0, variant: 0 }
    }

    fn fill(tier: &Tier<()>, site: u64, urls: std::ops::Range<u64>) {
        for url in urls {
            tier.insert(id(url), site, 1, ());
            assert!(tier.used() <= 100);
        }
    }

    fn held(tier: &Tier<()>, urls: std::ops::Range<u64>) -> usize {
        urls.filter(|&url| tier.get(id(url)).is_some()).count()
    }

    #[test]
    fn a_scan_does_not_flush_what_is_in_use() {
        let tier = Tier::new(100);
        fill(&tier, 1, 0..80);
        assert_eq!(held(&tier, 0..80), 80);
        fill(&tier, 1, 1000..9000);
        assert_eq!(held(&tier, 0..80), 80);
    }

    #[test]
    fn a_busy_site_cannot_take_the_share_of_a_quiet_one() {
        let tier = Tier::new(100);
        fill(&tier, 1, 1000..1100);
        fill(&tier, 2, 0..40);
        for url in 2000..9000 {
            fill(&tier, 1, url..url + 1);
            tier.get(id(url));
        }
        assert_eq!(held(&tier, 0..40), 40);
        assert_eq!(held(&tier, 1000..9000), 60);
    }

    #[test]
    fn a_new_vary_replaces_the_siblings_and_a_url_goes_whole() {
        let tier = Tier::new(100);
        let variant = |form, vary, variant| Id { url: 7, form, vary, variant };
        for id in [variant(1, 1, 1), variant(1, 1, 2), variant(2, 1, 1), id(8), id(8)] {
            assert!(tier.insert(id, 1, 1, ()).is_empty());
        }
        assert_eq!(tier.insert(variant(1, 2, 1), 1, 1, ()).len(), 2);
        assert_eq!(tier.remove_url(7).len(), 2);
        assert_eq!(tier.used(), 1);
    }
}
