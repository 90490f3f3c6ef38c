//! The sites' firewalls: compiling their rules, and keeping their costs from each other.
//!
//! A worker gives a phase only a brief try. What takes longer, and all compiling, runs on other
//! threads, of which one site may have only a share. `inspection` takes a request through it.

mod ahead;
mod inspection;

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};

pub(crate) use inspection::{Blocked, Inspection};
use parking_lot::Mutex;
use secret::Digest;
use site::VerifiedSite;
use site::firewall::Waf;
use tokio::sync::{Semaphore, SetOnce};
use waf::{Firewall, RuleSet};

use crate::refusal::Refusal;

/// Bytes of bodies that wait to be inspected or passed on.
const HELD_BY_SITE: usize = 256 << 20;
const HELD_BY_EDGE: usize = 1 << 30;
/// So much of each body is not counted, so that large uploads cannot shut out small forms.
const HELD_FREELY: usize = 32 << 10;

/// `None` inside if the rules do not compile.
type Compiled = SetOnce<Option<Arc<RuleSet>>>;

/// What all sites' firewalls share.
pub(crate) struct Firewalls {
    compiled: Mutex<HashMap<Digest, Weak<Compiled>>>,
    compilers: Arc<Semaphore>,
    cores: usize,
    /// More than there are cores: the kernel then shares them out, and no site queues behind
    /// another's long job.
    threads: Arc<Semaphore>,
    held: Arc<AtomicUsize>,
}

/// One version of one site's firewall.
pub(crate) struct SiteFirewall {
    compiled: Arc<Compiled>,
    ready: OnceLock<Arc<Firewall>>,
    share: Arc<Share>,
}

/// What a site is using. It lasts from one version to the next.
struct Share {
    own_threads: Arc<Semaphore>,
    all_threads: Arc<Semaphore>,
    own_held: AtomicUsize,
    all_held: Arc<AtomicUsize>,
}

impl Firewalls {
    pub(crate) fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(2, NonZero::get);
        Self {
            compiled: Mutex::default(),
            compilers: Semaphore::new(cores.max(2)).into(),
            cores,
            threads: Semaphore::new(8 * cores).into(),
            held: Arc::default(),
        }
    }

    /// Returns at once, so that no other site's change waits for a compiler. Until the rules are
    /// ready, this site's requests do.
    pub(crate) fn of(
        &self,
        site: &Arc<VerifiedSite>,
        before: Option<&SiteFirewall>,
    ) -> Option<SiteFirewall> {
        let bundle = &site.content.waf.as_ref()?.bundle;
        // A site that names a file which it lacks must neither use another's nor spoil their set.
        let compiled = if bundle.digests().all(|digest| site.files().contains_key(&digest)) {
            self.compiled(site, bundle.fingerprint())
        } else {
            Arc::new(Compiled::new_with(Some(None)))
        };
        let share = before.map(|before| before.share.clone()).unwrap_or_else(|| {
            Arc::new(Share {
                own_threads: Semaphore::new(self.cores.div_ceil(2)).into(),
                all_threads: self.threads.clone(),
                own_held: AtomicUsize::new(0),
                all_held: self.held.clone(),
            })
        });
        Some(SiteFirewall { compiled, ready: OnceLock::new(), share })
    }

    fn compiled(&self, site: &Arc<VerifiedSite>, fingerprint: Digest) -> Arc<Compiled> {
        let mut known = self.compiled.lock();
        known.get(&fingerprint).and_then(Weak::upgrade).unwrap_or_else(|| {
            let compiled = Arc::new(Compiled::new());
            known.retain(|_, compiled| compiled.strong_count() > 0);
            known.insert(fingerprint, Arc::downgrade(&compiled));
            tokio::spawn(compile(site.clone(), Arc::downgrade(&compiled), self.compilers.clone()));
            compiled
        })
    }
}

async fn compile(site: Arc<VerifiedSite>, compiled: Weak<Compiled>, compilers: Arc<Semaphore>) {
    let _turn = compilers.acquire().await;
    // A newer version may have replaced these rules while they waited.
    if compiled.strong_count() == 0 {
        return;
    }
    let work = move || Some(site.content.waf.as_ref()?.compile(site.files()).ok()?.0);
    let rules = tokio::task::spawn_blocking(work).await.ok().flatten();
    if let Some(compiled) = compiled.upgrade() {
        let _ = compiled.set(rules);
    }
}

impl SiteFirewall {
    /// `None` while the rules are being compiled, and if they could not be.
    fn ready(&self, waf: &Waf) -> Option<&Arc<Firewall>> {
        let rules = self.compiled.get()?.as_ref()?;
        Some(
            self.ready.get_or_init(|| {
                Firewall::new(rules.clone(), waf.bundle.clone(), waf.modes()).into()
            }),
        )
    }

    pub(crate) async fn wait_for_rules(&self) {
        self.compiled.wait().await;
    }
}

impl Share {
    /// The turn ends when the work does, even if the visitor has left by then.
    async fn off_the_worker<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Refusal> {
        let turns = (
            self.own_threads.clone().acquire_owned().await,
            self.all_threads.clone().acquire_owned().await,
        );
        let job = tokio::task::spawn_blocking(move || {
            let _turns = turns;
            work()
        });
        job.await.map_err(|_| Refusal::Busy)
    }
}

/// Counts one body against its site's limit and the edge's, until it is dropped.
struct Held {
    share: Arc<Share>,
    counted: usize,
}

impl Held {
    fn grow_to(&mut self, bytes: usize) -> Result<(), Refusal> {
        let more = bytes.saturating_sub(HELD_FREELY + self.counted);
        if more == 0 {
            return Ok(());
        }
        self.counted += more;
        let own = self.share.own_held.fetch_add(more, Ordering::Relaxed) + more;
        let all = self.share.all_held.fetch_add(more, Ordering::Relaxed) + more;
        if own > HELD_BY_SITE || all > HELD_BY_EDGE { Err(Refusal::Busy) } else { Ok(()) }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.share.own_held.fetch_sub(self.counted, Ordering::Relaxed);
        self.share.all_held.fetch_sub(self.counted, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use notation::List;
    use secret::Signer;
    use site::Site;
    use site::firewall::{WafLoader, WafTable};

    use super::*;

    /// Each has a new owner, and its rule file in a new folder.
    fn site(rules: &str, with_files: bool) -> Arc<VerifiedSite> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("rules.conf");
        std::fs::write(&path, rules).unwrap();
        let table = WafTable { rules: Some(List(vec![path])), ..WafTable::default() };
        let loaded = WafLoader::default().load(&table, Path::to_owned, "").unwrap();
        let owner = Signer::generate();
        let (mut site, _) = Site::sample(&owner, "a.test", Default::default());
        site.content.files = loaded.files.keys().copied().filter(|_| with_files).collect();
        site.content.waf = Some(loaded.waf);
        site.sign(&owner).verify(|digest| loaded.files.get(digest).cloned()).unwrap().into()
    }

    #[tokio::test]
    async fn sites_share_a_compiled_set_if_they_bring_the_same_rules() {
        let firewalls = Firewalls::new();
        let sites = [("id:1", false), ("id:1", true), ("id:1", true), ("id:2", true)]
            .map(|(id, with_files)| site(&format!("SecAction {id}"), with_files));
        let [lacking, first, same, other] = sites.map(|site| firewalls.of(&site, None).unwrap());
        let rules = async |firewall: &SiteFirewall| firewall.compiled.wait().await.clone();
        let shared = rules(&first).await.unwrap();
        assert!(Arc::ptr_eq(&shared, &rules(&same).await.unwrap()));
        assert!(!Arc::ptr_eq(&shared, &rules(&other).await.unwrap()));
        assert!(rules(&lacking).await.is_none());
    }

    #[tokio::test]
    async fn a_site_that_holds_its_fill_of_bodies_stops_only_its_own_large_ones() {
        let (firewalls, site) = (Firewalls::new(), site("SecAction id:1", true));
        let [full, other] = [(); 2].map(|()| firewalls.of(&site, None).unwrap().share);
        let hold = |share: &Arc<Share>, bytes| {
            let mut held = Held { share: share.clone(), counted: 0 };
            held.grow_to(bytes).ok().map(|()| held)
        };
        let largest = hold(&full, HELD_BY_SITE).unwrap();
        assert!(hold(&full, 1 << 20).is_none());
        assert!(hold(&full, HELD_FREELY).is_some() && hold(&other, 1 << 20).is_some());
        drop(largest);
        assert!(hold(&full, 1 << 20).is_some());
    }
}
