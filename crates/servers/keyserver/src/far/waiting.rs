//! How many handshakes may wait for far keys.
//!
//! Each holds a call on the edge's link, which has room for 16,384. The limits leave part of that
//! to keys that are held here, and part to sites whose keyservers answer promptly.

use std::collections::HashMap;

use parking_lot::Mutex;
use site::SiteId;

#[derive(Debug, Default)]
pub(super) struct Waiting(Mutex<Counts>);

#[derive(Debug, Default)]
struct Counts {
    sites: HashMap<SiteId, usize>,
    all: usize,
}

pub(super) struct Place<'a>(&'a Waiting, SiteId);

const FOR_A_SITE: usize = 2048;
const CROWDED: usize = 8192;
const FOR_A_SITE_WHEN_CROWDED: usize = 16;
const FULL: usize = 12_288;

impl Waiting {
    pub(super) fn enter(&self, site: SiteId) -> Option<Place<'_>> {
        let mut counts = self.0.lock();
        let most = match counts.all {
            ..CROWDED => FOR_A_SITE,
            CROWDED..FULL => FOR_A_SITE_WHEN_CROWDED,
            _ => return None,
        };
        let own = counts.sites.entry(site).or_default();
        if *own >= most {
            return None;
        }
        *own += 1;
        counts.all += 1;
        Some(Place(self, site))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        counts.all -= 1;
        if let Some(own) = counts.sites.remove(&self.1).filter(|&own| own > 1) {
            counts.sites.insert(self.1, own - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use secret::Digest;

    use super::*;

    #[test]
    fn sites_whose_keyservers_are_silent_leave_room_for_the_others() {
        let waiting = Waiting::default();
        let fill = |n: u32| {
            let site = SiteId(Digest::of(&n.to_be_bytes()));
            std::iter::from_fn(|| waiting.enter(site)).take(FULL).collect::<Vec<_>>()
        };
        let places: Vec<_> = (0..1000).map(fill).collect();
        let counts = [0, 3, 4, 259, 260].map(|n| places[n].len());
        assert_eq!(counts, [2048, 2048, 16, 16, 0]);
        drop(places);
        assert!(waiting.0.lock().sites.is_empty());
        assert_eq!(fill(0).len(), FOR_A_SITE);
    }
}
