//! Sites flow downstream as differences, and word that they are live flows back.
//!
//! A server posts its sites on a [`Board`] and keeps a [`Reader`] for each client. The client
//! keeps a [`Mirror`], which checks every site for itself. `S` is the secrets that travel with a
//! site, which are fewer at each step.

mod board;
mod mirror;
mod purges;
mod sent;

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

pub use board::{Board, Outcome, Reader, Stake, Withheld};
use channel::Call;
use clock::Time;
pub use mirror::{Mirror, Update};
pub use purges::Purges;
use secret::Digest;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use site::{File, SignedSite, SiteId, VerifiedSite};

/// A site, what is held with it, and until when it may be served.
#[derive(Debug)]
pub struct Lease<S> {
    pub site: Arc<VerifiedSite>,
    pub secrets: Arc<S>,
    pub end: Time,
    pub purges: Arc<Purges>,
}

/// Waits for differences, or for `PATIENCE` if there are none.
#[derive(Debug, Serialize, Deserialize)]
pub struct Watch<S> {
    /// The last reply that was applied. If it is not the last that was sent, the feed starts over.
    after: u64,
    #[serde(skip)]
    secrets: PhantomData<fn() -> S>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Changes<S> {
    sequence: u64,
    /// The board's revision, unless more of it is still to come.
    revision: Option<u64>,
    /// Set when the feed starts over: all the sites on offer, so that the client can drop the rest.
    present: Option<Vec<SiteId>>,
    files: Vec<File>,
    dropped_files: Vec<Digest>,
    sites: Vec<(Terms, SignedSite, Arc<S>)>,
    /// For sites that the client has, with only the purges that it lacks.
    renewed: Vec<Terms>,
    removed: Vec<SiteId>,
    /// Those of `removed` that their owners took away, each with its last version.
    #[serde(default)]
    retracted: Vec<(SiteId, u64)>,
    /// The operator wants this edge out of service.
    pub draining: bool,
}

/// What changes far more often than a site does.
#[derive(Debug, Serialize, Deserialize)]
struct Terms {
    site: SiteId,
    end: Time,
    purges: Purges,
}

/// Says that all of a revision is being served, but for these sites.
#[derive(Debug, Serialize, Deserialize)]
pub struct Applied {
    pub revision: u64,
    pub problems: Vec<Problem>,
}

/// All that is wrong for now with sites that are served. It replaces what was said before.
#[derive(Debug, Serialize, Deserialize)]
pub struct Warn(pub Vec<Problem>);

crate::calls! {
    Warn = "warn" -> (),
}

/// Why a site is not served. It may quote the site, so it goes to the owner and never to a log.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub site: SiteId,
    pub cause: String,
}

impl<S> Changes<S> {
    /// The sites whose secrets it carries.
    pub fn released(&self) -> impl Iterator<Item = SiteId> {
        self.sites.iter().map(|(terms, ..)| terms.site)
    }

    /// A site that is only withheld may come back as it was. One for which `last_version` gives a
    /// number was removed by its owner, and the client then takes only a later version.
    pub fn note_retracted(&mut self, last_version: impl Fn(&SiteId) -> Option<u64>) {
        let retracted = self.removed.iter().filter_map(|site| Some((*site, last_version(site)?)));
        self.retracted = retracted.collect();
    }
}

impl<S> Watch<S> {
    const PATIENCE: Duration = Duration::from_secs(20);
    /// A peer that has not answered by now is gone.
    pub const DEADLINE: Duration = Duration::from_secs(40);
}

impl<S: Serialize + DeserializeOwned + Send + Sync + 'static> Call for Watch<S> {
    const METHOD: &'static str = "watch";
    type Reply = Changes<S>;
}

impl Applied {
    pub const DEADLINE: Duration = Duration::from_secs(5);
}

impl Call for Applied {
    const METHOD: &'static str = "applied";
    type Reply = ();
}

impl<S> Lease<S> {
    /// The same lease with other secrets, for the next hop.
    pub fn with<T>(&self, secrets: Arc<T>) -> Lease<T> {
        Lease { site: self.site.clone(), secrets, end: self.end, purges: self.purges.clone() }
    }
}

impl<S> Clone for Lease<S> {
    fn clone(&self) -> Self {
        self.with(self.secrets.clone())
    }
}

impl std::fmt::Debug for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Problem").field("site", &self.site).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
