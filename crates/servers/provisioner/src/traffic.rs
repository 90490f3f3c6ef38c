//! What this replica's edges have reported of each site's traffic. It is kept only in memory.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use protocol::traffic::Traffic;
use site::SiteId;

#[derive(Debug, Default)]
pub(crate) struct Meter(Mutex<BTreeMap<SiteId, Traffic>>);

impl Meter {
    pub(crate) fn add(&self, counts: Vec<(SiteId, Traffic)>) {
        let mut totals = self.0.lock();
        counts.into_iter().for_each(|(site, more)| totals.entry(site).or_default().add(more));
    }

    /// Forgets the sites that are no longer `open`.
    pub(crate) fn totals(&self, open: impl Fn(&SiteId) -> bool) -> BTreeMap<SiteId, Traffic> {
        let mut totals = self.0.lock();
        totals.retain(|site, _| open(site));
        totals.clone()
    }
}
