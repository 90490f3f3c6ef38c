//! The serving end of a feed.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use clock::Time;
use secret::PublicKey;
use serde::{Deserialize, Serialize};
use site::SiteId;
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;

use super::sent::Sent;
use super::{Applied, Changes, Lease, Problem, Warn, Watch};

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
    /// The sites that each of the last revisions was about, the newest first. A reader that
    /// is further behind looks at all sites.
    recent: VecDeque<Vec<SiteId>>,
}

#[derive(Debug, Default)]
struct Progress {
    stake: Stake,
    revision: u64,
    withheld: Vec<Problem>,
    reported: Vec<Problem>,
    warned: Vec<Problem>,
}

/// What a reader's progress means to someone who waits for a change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stake {
    /// It counts as one edge.
    #[default]
    Edge,
    /// It is a part of an edge that another reader stands for, so it counts only while behind.
    Host,
    /// The same, and only for changes that concern this owner.
    Owner(PublicKey),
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
    stake: OnceLock<Stake>,
    sent: Mutex<Sent<H>>,
    /// If set, leases run from this time, and may end before the board's.
    audited: watch::Sender<Option<Time>>,
}

/// Why a client does not get a site.
#[derive(Debug)]
pub enum Withheld {
    /// It is not meant to have it.
    Elsewhere,
    /// The site's owner is told.
    Because(String),
}

const MAX_PROBLEMS: usize = 10_000;
/// How many revisions are remembered, and of how many sites each may be.
const RECENT: usize = 256;

impl Outcome {
    /// Adds that of another board.
    pub fn add(&mut self, other: Self) {
        self.live = self.live.saturating_add(other.live);
        self.behind = self.behind.saturating_add(other.behind);
        self.problems.extend(other.problems);
        self.problems.sort_by(|a, b| (a.site, &a.cause).cmp(&(b.site, &b.cause)));
        self.problems.dedup();
    }
}

impl<H> Board<H> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            posted: watch::Sender::new(Posted {
                revision: 0,
                leases: HashMap::new(),
                recent: VecDeque::new(),
            }),
            readers: watch::Sender::default(),
            next_reader: AtomicU64::new(0),
        })
    }

    /// Makes one change that readers see whole, and returns its revision.
    pub fn post(&self, change: impl FnOnce(&mut HashMap<SiteId, Lease<H>>)) -> u64 {
        self.post_about(None, change)
    }

    /// Naming `sites` spares readers a look at all the others. It promises that those have not
    /// changed, and that neither has anything else by which they are released.
    pub fn post_about(
        &self,
        sites: Option<Vec<SiteId>>,
        change: impl FnOnce(&mut HashMap<SiteId, Lease<H>>),
    ) -> u64 {
        let mut revision = 0;
        self.posted.send_modify(|posted| {
            change(&mut posted.leases);
            match sites.filter(|sites| sites.len() <= RECENT) {
                Some(sites) => {
                    posted.recent.truncate(RECENT - 1);
                    posted.recent.push_front(sites);
                }
                None => posted.recent.clear(),
            }
            posted.revision += 1;
            revision = posted.revision;
        });
        revision
    }

    pub fn look<T>(&self, at: impl FnOnce(&HashMap<SiteId, Lease<H>>) -> T) -> T {
        at(&self.posted.borrow().leases)
    }

    pub fn revision(&self) -> u64 {
        self.posted.borrow().revision
    }

    /// With zero, it waits for the first post.
    pub async fn changed_since(&self, revision: u64) {
        let _ = self.posted.subscribe().wait_for(|posted| posted.revision != revision).await;
    }

    /// Why readers do not serve a site.
    pub fn problems(&self, site: SiteId) -> Vec<String> {
        let readers = self.readers.borrow();
        let all =
            readers.values().flat_map(|it| [&it.withheld, &it.reported, &it.warned]).flatten();
        all.filter(|problem| problem.site == site).map(|problem| problem.cause.clone()).collect()
    }

    pub fn get(&self, site: &SiteId) -> Option<Lease<H>> {
        self.look(|leases| leases.get(site).cloned())
    }

    /// Waits until there are `least` readers and every reader serves `revision`.
    pub async fn outcome(&self, revision: u64, least: usize, patience: Duration) -> Outcome {
        self.outcome_for(|_| true, revision, least, patience).await
    }

    /// The same, but one owner's stalled keyserver keeps no change waiting that `concerns` only others.
    pub async fn outcome_for(
        &self,
        concerns: impl Fn(&PublicKey) -> bool,
        revision: u64,
        least: usize,
        patience: Duration,
    ) -> Outcome {
        let mut readers = self.readers.subscribe();
        let matters = |reader: &&Progress| match &reader.stake {
            Stake::Owner(owner) => concerns(owner),
            Stake::Edge | Stake::Host => true,
        };
        let done = |all: &HashMap<u64, Progress>| {
            all.values().filter(|reader| reader.stake == Stake::Edge).count() >= least
                && all.values().filter(matters).all(|reader| reader.revision >= revision)
        };
        let _ = timeout(patience, readers.wait_for(done)).await;
        let mut outcome = Outcome::default();
        for reader in readers.borrow().values().filter(matters) {
            outcome.add(if reader.revision < revision {
                Outcome { behind: 1, ..Outcome::default() }
            } else {
                Outcome {
                    live: (reader.stake == Stake::Edge).into(),
                    behind: 0,
                    problems: [&reader.withheld[..], &reader.reported].concat(),
                }
            });
        }
        outcome
    }

    /// It counts as a reader from its first [`Reader::next`].
    pub fn reader(self: &Arc<Self>) -> Reader<H> {
        let id = self.next_reader.fetch_add(1, Ordering::Relaxed);
        Reader {
            board: self.clone(),
            id,
            stake: OnceLock::new(),
            sent: Mutex::new(Sent::nothing(0)),
            audited: watch::Sender::new(None),
        }
    }
}

impl<H> Posted<H> {
    /// `None` if it could be any.
    fn touched_since(&self, revision: u64) -> Option<HashSet<SiteId>> {
        let behind = usize::try_from(self.revision - revision).ok()?;
        let known = revision > 0 && behind <= self.recent.len();
        known.then(|| self.recent.iter().take(behind).flatten().copied().collect())
    }
}

impl<H> Reader<H> {
    /// Answers a [`Watch`]. `release` gives the secrets that this client may have, or the reason
    /// why it may not have the site; it is asked again before every renewal.
    pub async fn next<S>(
        &self,
        watch: Watch<S>,
        release: impl Fn(&Lease<H>) -> Result<Arc<S>, Withheld>,
    ) -> Changes<S> {
        self.next_keeping(watch, release, HashSet::new).await
    }

    /// The client is left the sites that `keep` names, until their leases end. A server that is
    /// waiting for a site's keys can neither offer it nor say that it is gone.
    pub async fn next_keeping<S>(
        &self,
        watch: Watch<S>,
        release: impl Fn(&Lease<H>) -> Result<Arc<S>, Withheld>,
        keep: impl FnOnce() -> HashSet<SiteId>,
    ) -> Changes<S> {
        let mut sent = self.sent.lock().await;
        self.progress(|_| {});
        let starting = watch.after != sent.sequence || sent.sequence == 0;
        if starting {
            *sent = Sent::nothing(watch.after);
        }
        let mut changes = Changes {
            sequence: sent.sequence,
            revision: None,
            present: None,
            files: Vec::new(),
            dropped_files: Vec::new(),
            sites: Vec::new(),
            renewed: Vec::new(),
            removed: Vec::new(),
            retracted: Vec::new(),
            draining: false,
        };
        if timeout(Watch::<S>::PATIENCE, self.news(sent.revision, sent.audited)).await.is_err() {
            if starting {
                sent.sequence = 0;
            }
            return changes;
        }
        let (posted, audited) = (self.board.posted.borrow(), *self.audited.borrow());
        // An audit can change the answer for any site, and renews them all.
        let among = posted.touched_since(sent.revision).filter(|_| audited == sent.audited);
        let looked_at: Vec<_> = match &among {
            Some(sites) => {
                sites.iter().filter_map(|site| posted.leases.get_key_value(site)).collect()
            }
            None => posted.leases.iter().collect(),
        };
        sent.withheld.retain(|site, _| among.as_ref().is_some_and(|sites| !sites.contains(site)));
        let mut released = HashMap::new();
        for (&site, lease) in looked_at {
            let end =
                audited.map_or(lease.end, |audited| lease.end.min(lease.site.lease_end(audited)));
            match release(lease) {
                Ok(secrets) => {
                    drop(released.insert(site, (Lease { end, ..lease.clone() }, secrets)))
                }
                Err(Withheld::Because(cause)) => drop(sent.withheld.insert(site, cause)),
                Err(Withheld::Elsewhere) => {}
            }
        }
        let mut kept = keep();
        kept.retain(|site| !posted.leases.contains_key(site));
        let cause = "a replica lacks the site's keys, so its edges get no change to it";
        let refused = sent.withheld.iter().map(|(site, cause)| (site, cause.as_str()));
        let withheld = refused.chain(kept.iter().map(|site| (site, cause)));
        let withheld =
            withheld.map(|(&site, cause)| Problem { site, cause: cause.into() }).collect();
        if starting {
            changes.present = Some(released.keys().chain(&kept).copied().collect());
        }
        if sent.catch_up(among.as_ref(), released, kept, &mut changes) {
            (sent.revision, sent.audited) = (posted.revision, audited);
            changes.revision = Some(posted.revision);
        }
        drop(posted);
        sent.sequence = sent.sequence.wrapping_add(1);
        changes.sequence = sent.sequence;
        self.progress(|progress| progress.withheld = withheld);
        changes
    }

    /// Only the first call counts. Without one, the reader is an edge.
    pub fn declare(&self, stake: Stake) {
        let _ = self.stake.set(stake);
    }

    /// The client has given fresh evidence, and its leases run from then.
    pub fn audited(&self, at: Time) {
        self.audited.send_replace(Some(at));
    }

    /// Whether the client has said that it serves `revision`.
    pub fn has_applied(&self, revision: u64) -> bool {
        self.board.readers.borrow().get(&self.id).is_none_or(|it| it.revision >= revision)
    }

    async fn news(&self, revision: u64, audited: Option<Time>) {
        let mut audits = self.audited.subscribe();
        self.board.changed_since(0).await;
        tokio::select! {
            () = self.board.changed_since(revision) => {}
            _ = audits.wait_for(|last| *last != audited) => {}
        }
    }

    pub fn applied(&self, mut applied: Applied) {
        applied.problems.truncate(MAX_PROBLEMS);
        self.progress(|progress| {
            if applied.revision >= progress.revision {
                (progress.revision, progress.reported) = (applied.revision, applied.problems);
            }
        });
    }

    /// Owners see these in a site's status. They fail no push.
    pub fn warn(&self, Warn(mut problems): Warn) {
        problems.truncate(MAX_PROBLEMS);
        self.progress(|progress| progress.warned = problems);
    }

    fn progress(&self, change: impl FnOnce(&mut Progress)) {
        self.board.readers.send_modify(|readers| {
            let progress = readers.entry(self.id).or_default();
            progress.stake = self.stake.get().copied().unwrap_or_default();
            change(progress);
        });
    }
}

impl<H> Drop for Reader<H> {
    fn drop(&mut self) {
        self.board.readers.send_if_modified(|readers| readers.remove(&self.id).is_some());
    }
}
