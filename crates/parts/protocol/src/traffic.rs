//! How much each site is asked for: the counters that the operator may see.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use site::SiteId;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    pub requests: u64,
    /// Answered from the cache, with no wait for the origin.
    pub hits: u64,
    /// Answered with a status from 500.
    pub errors: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

/// What came since the last report. An edge sends it to its keyserver, and that to the provisioner.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report(pub Vec<(SiteId, Traffic)>);

impl Report {
    pub const DEADLINE: Duration = Duration::from_secs(5);
}

crate::calls! {
    Report = "traffic" -> (),
}

impl Traffic {
    pub fn add(&mut self, more: Self) {
        *self = self.with(more, u64::saturating_add);
    }

    pub fn since(self, earlier: Self) -> Self {
        self.with(earlier, u64::saturating_sub)
    }

    fn with(self, other: Self, each: fn(u64, u64) -> u64) -> Self {
        Self {
            requests: each(self.requests, other.requests),
            hits: each(self.hits, other.hits),
            errors: each(self.errors, other.errors),
            sent_bytes: each(self.sent_bytes, other.sent_bytes),
            received_bytes: each(self.received_bytes, other.received_bytes),
        }
    }
}
