//! The order of eviction: S3-FIFO within a site, and the largest site first.
//!
//! A new object waits in a site's probation queue, and moves to its main queue only if it was used
//! meanwhile, or was evicted not long ago. So a scan passes through probation and flushes nothing.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::tier::Id;

/// Tickets of the main queue have this bit, so that one ordered map holds both queues.
const MAIN: u64 = 1 << 63;
const GHOSTS: usize = 1 << 16;

#[derive(Default)]
pub(crate) struct Queues {
    sites: HashMap<u64, Share>,
    by_size: BTreeSet<(u64, u64)>,
    last_ticket: u64,
    /// Fingerprints of objects that left probation unused.
    ghosts: Vec<u64>,
}

#[derive(Default)]
struct Share {
    queued: BTreeMap<u64, Id>,
    /// Includes what is reserved and not yet queued.
    bytes: u64,
    on_probation: u64,
}

/// Where an object stands, and what it weighs.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) site: u64,
    pub(crate) weight: u64,
    ticket: u64,
}

impl Place {
    pub(crate) fn is_proven(&self) -> bool {
        self.ticket & MAIN != 0
    }
}

impl Queues {
    pub(crate) fn push(&mut self, id: Id, site: u64, weight: u64, proven: bool) -> Place {
        let (index, fingerprint) = ghost(id);
        let proven = proven || self.ghosts.get(index) == Some(&fingerprint);
        self.last_ticket += 1;
        let ticket = self.last_ticket | if proven { MAIN } else { 0 };
        self.change(site, |share| {
            share.queued.insert(ticket, id);
            share.bytes += weight;
            share.on_probation += if proven { 0 } else { weight };
        });
        Place { site, weight, ticket }
    }

    pub(crate) fn remove(&mut self, place: Place) {
        self.change(place.site, |share| {
            share.queued.remove(&place.ticket);
            share.bytes -= place.weight;
            share.on_probation -= if place.is_proven() { 0 } else { place.weight };
        });
    }

    pub(crate) fn reserve(&mut self, site: u64, bytes: u64) {
        self.change(site, |share| share.bytes += bytes);
    }

    pub(crate) fn release(&mut self, site: u64, bytes: u64) {
        self.change(site, |share| share.bytes -= bytes);
    }

    pub(crate) fn remember(&mut self, id: Id) {
        let (index, fingerprint) = ghost(id);
        self.ghosts.resize(GHOSTS, 0);
        self.ghosts[index] = fingerprint;
    }

    /// The next object to consider, to make room for `site`. It is never one of a smaller site.
    pub(crate) fn candidate(&self, site: u64) -> Option<Id> {
        let own = self.sites.get(&site).map_or(0, |share| share.bytes);
        self.by_size.range((own, 0)..).rev().find_map(|(_, site)| {
            let share = self.sites.get(site)?;
            let from = if share.on_probation > share.bytes / 10 { 0 } else { MAIN };
            let next = share.queued.range(from..).next().or_else(|| share.queued.first_key_value());
            next.map(|(_, id)| *id)
        })
    }

    fn change(&mut self, site: u64, change: impl FnOnce(&mut Share)) {
        let share = self.sites.entry(site).or_default();
        self.by_size.remove(&(share.bytes, site));
        change(share);
        if share.bytes == 0 {
            self.sites.remove(&site);
        } else {
            self.by_size.insert((share.bytes, site));
        }
    }
}

fn ghost(id: Id) -> (usize, u64) {
    (crate::tier::index(id.fingerprint(), GHOSTS), id.fingerprint())
}
