//! The serving end of a feed.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use secret::Digest;
use serde::{Deserialize, Serialize};
use site::SiteId;
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;

use super::{Applied, Changes, Lease, Problem, Purges, Terms, Watch};

/// The sites that a server holds, with `H` beside each.
#[derive(Debug)]
pub struct Board<H> {
    posted: watch::Sender<Posted<H>>,
    readers: watch::Sender<HashMap<u64, Progress>>,
    next_reader: AtomicU64,
}

#[derive(Debug)]
struct Posted<H> {
    /// Zero until the first post. Readers wait for that, so that a server which has just restarted
    /// does not tell them that every site is gone.
    revision: u64,
    leases: HashMap<SiteId, Lease<H>>,
}

#[derive(Debug, Default)]
struct Progress {
    revision: u64,
    withheld: Vec<Problem>,
    reported: Vec<Problem>,
}

/// How far a revision got.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// The readers that serve it.
    pub live: usize,
    /// The readers that had not said so in time.
    pub behind: usize,
    pub problems: Vec<Problem>,
}

/// One client's place in a feed.
#[derive(Debug)]
pub struct Reader<H> {
    board: Arc<Board<H>>,
    id: u64,
    sent: Mutex<Sent<H>>,
}

#[derive(Debug)]
struct Sent<H> {
    sequence: u64,
    revision: u64,
    leases: HashMap<SiteId, Lease<H>>,
    files: HashSet<Digest>,
}

/// A reply ends with the site that takes it past this, which keeps it within a link's frame limit.
const PAGE_BYTES: usize = 8 << 20;
const MAX_PROBLEMS: usize = 10_000;

impl<H> Board<H> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            posted: watch::Sender::new(Posted { revision: 0, leases: HashMap::new() }),
            readers: watch::Sender::default(),
            next_reader: AtomicU64::new(0),
        })
    }

    /// Makes one change that readers see whole, and returns its revision.
    pub fn post(&self, change: impl FnOnce(&mut HashMap<SiteId, Lease<H>>)) -> u64 {
        let mut revision = 0;
        self.posted.send_modify(|posted| {
            change(&mut posted.leases);
            posted.revision += 1;
            revision = posted.revision;
        });
        revision
    }

    pub fn look<T>(&self, at: impl FnOnce(&HashMap<SiteId, Lease<H>>) -> T) -> T {
        at(&self.posted.borrow().leases)
    }

    /// Waits for the first post.
    pub async fn opened(&self) {
        let _ = self.posted.subscribe().wait_for(|posted| posted.revision > 0).await;
    }

    pub fn get(&self, site: &SiteId) -> Option<Lease<H>> {
        self.look(|leases| leases.get(site).cloned())
    }

    /// Waits until there are `least` readers and every reader serves `revision`.
    pub async fn outcome(&self, revision: u64, least: usize, patience: Duration) -> Outcome {
        let mut readers = self.readers.subscribe();
        let done = |all: &HashMap<u64, Progress>| {
            all.len() >= least && all.values().all(|reader| reader.revision >= revision)
        };
        let _ = timeout(patience, readers.wait_for(done)).await;
        let mut outcome = Outcome::default();
        for reader in readers.borrow().values() {
            if reader.revision < revision {
                outcome.behind += 1;
                continue;
            }
            outcome.live += 1;
            outcome.problems.extend(reader.withheld.iter().chain(&reader.reported).cloned());
        }
        outcome.problems.sort_by(|a, b| (a.site, &a.cause).cmp(&(b.site, &b.cause)));
        outcome.problems.dedup();
        outcome
    }

    /// It counts as a reader from its first [`Reader::next`].
    pub fn reader(self: &Arc<Self>) -> Reader<H> {
        let id = self.next_reader.fetch_add(1, Ordering::Relaxed);
        Reader { board: self.clone(), id, sent: Mutex::new(Sent::nothing(0)) }
    }
}

impl<H> Reader<H> {
    /// Answers a [`Watch`]. `release` gives the secrets that this client may have, or the reason
    /// why it may not have the site; it is asked again before every renewal.
    pub async fn next<S>(
        &self,
        watch: Watch<S>,
        release: impl Fn(&Lease<H>) -> Result<Arc<S>, String>,
    ) -> Changes<S> {
        let mut sent = self.sent.lock().await;
        self.progress(|_| {});
        let starting = watch.after != sent.sequence || sent.sequence == 0;
        if starting {
            *sent = Sent::nothing(watch.after);
        }
        let mut posted = self.board.posted.subscribe();
        let news = posted.wait_for(|posted| posted.revision > sent.revision);
        let news = timeout(Watch::<S>::PATIENCE, news).await;
        let mut changes = Changes {
            sequence: sent.sequence,
            revision: None,
            present: None,
            files: Vec::new(),
            dropped_files: Vec::new(),
            sites: Vec::new(),
            renewed: Vec::new(),
            removed: Vec::new(),
        };
        let Ok(Ok(posted)) = news else {
            if starting {
                sent.sequence = 0;
            }
            return changes;
        };
        let (mut released, mut withheld) = (HashMap::new(), Vec::new());
        for (&site, lease) in &posted.leases {
            match release(lease) {
                Ok(secrets) => drop(released.insert(site, (lease, secrets))),
                Err(cause) => withheld.push(Problem { site, cause }),
            }
        }
        if starting {
            changes.present = Some(released.keys().copied().collect());
        }
        if sent.catch_up(released, &mut changes) {
            sent.revision = posted.revision;
            changes.revision = Some(posted.revision);
        }
        drop(posted);
        sent.sequence = sent.sequence.wrapping_add(1);
        changes.sequence = sent.sequence;
        self.progress(|progress| progress.withheld = withheld);
        changes
    }

    pub fn applied(&self, mut applied: Applied) {
        applied.problems.truncate(MAX_PROBLEMS);
        self.progress(|progress| {
            if applied.revision >= progress.revision {
                (progress.revision, progress.reported) = (applied.revision, applied.problems);
            }
        });
    }

    fn progress(&self, change: impl FnOnce(&mut Progress)) {
        self.board.readers.send_modify(|readers| change(readers.entry(self.id).or_default()));
    }
}

impl<H> Drop for Reader<H> {
    fn drop(&mut self) {
        self.board.readers.send_if_modified(|readers| readers.remove(&self.id).is_some());
    }
}

impl<H> Sent<H> {
    fn nothing(sequence: u64) -> Self {
        Self { sequence, revision: 0, leases: HashMap::new(), files: HashSet::new() }
    }

    /// Writes down what the client lacks, and returns whether all of it fitted.
    fn catch_up<S>(
        &mut self,
        released: HashMap<SiteId, (&Lease<H>, Arc<S>)>,
        changes: &mut Changes<S>,
    ) -> bool {
        let gone = self.leases.extract_if(|site, _| !released.contains_key(site));
        changes.removed.extend(gone.map(|(site, _)| site));
        let (mut bytes, mut whole) = (0, true);
        for (site, (lease, secrets)) in released {
            let held = self.leases.get(&site).filter(|held| {
                Arc::ptr_eq(&held.site, &lease.site) && Arc::ptr_eq(&held.secrets, &lease.secrets)
            });
            let terms = |purges| Terms { site, end: lease.end, purges };
            match held {
                Some(held) if held.end == lease.end && Arc::ptr_eq(&held.purges, &lease.purges) => {
                    continue;
                }
                _ if bytes > PAGE_BYTES => {
                    whole = false;
                    continue;
                }
                Some(held) => {
                    let news = lease.purges.since(&held.purges);
                    bytes += news.size();
                    changes.renewed.push(terms(news));
                }
                None => {
                    let files = lease.site.files().values();
                    for file in files.filter(|file| self.files.insert(file.digest())) {
                        bytes += file.bytes().len();
                        changes.files.push(file.clone());
                    }
                    // Keys are smaller than the certificates in the document.
                    bytes += 2 * lease.site.signed().size() + lease.purges.size();
                    let terms = terms(Purges::clone(&lease.purges));
                    changes.sites.push((terms, lease.site.signed().clone(), secrets));
                }
            }
            self.leases.insert(site, lease.clone());
        }
        if !changes.sites.is_empty() || !changes.removed.is_empty() {
            let named: HashSet<&Digest> =
                self.leases.values().flat_map(|lease| lease.site.files().keys()).collect();
            changes.dropped_files.extend(self.files.extract_if(|file| !named.contains(file)));
        }
        whole
    }
}
