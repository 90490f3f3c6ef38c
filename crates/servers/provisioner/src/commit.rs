//! How a change becomes durable: in the embedded store alone, or first in etcd.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use notation::log;

use crate::Provisioner;
use crate::etcd::{Etcd, Head};
use crate::registry::{Change, Registry, RegistryError};
use crate::store::Batch;

/// How often a replica looks for the others' changes.
const POLL: Duration = Duration::from_millis(100);
/// A replica that has not read etcd for this long may have missed a revocation. It then drops its
/// keyservers, which go to another.
const STALE: Duration = Duration::from_secs(5);
const TRIES: u32 = 50;

/// A replica's way to etcd, and how its reads have fared.
#[derive(Debug)]
pub(crate) struct Follower {
    etcd: Etcd,
    /// When one last worked.
    read: Instant,
    /// The failure that the log has.
    logged: String,
}

impl Follower {
    pub(crate) fn new(etcd: Etcd) -> Self {
        Self { etcd, read: Instant::now(), logged: String::new() }
    }
}

impl Provisioner {
    /// Commits what `plan` makes of the newest state, and returns the change's number. If another
    /// replica commits first, `plan` runs again.
    ///
    /// Once it has its turn, it goes on even if the caller hangs up. Before that it does not, so no
    /// more changes wait than calls do, and none takes effect long after its command has failed.
    pub(crate) async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        plan: impl Fn(&Registry) -> Result<(Change, T), RegistryError> + Send + Sync + 'static,
    ) -> Result<(u64, T), String> {
        let (this, plan) = (self.clone(), Arc::new(plan));
        let mut turn = self.follower.clone().lock_owned().await;
        let commit = async move {
            for tried in 0..TRIES {
                let mut shared = match turn.as_mut() {
                    Some(follower) => Some((this.follow(follower).await?, &mut follower.etcd)),
                    None => None,
                };
                let (plan, whole) =
                    (plan.clone(), shared.as_ref().is_some_and(|it| it.0.is_empty()));
                let (batch, result, position) = this
                    .with_registry(move |registry| {
                        let (Change { batch, keys }, result) = plan(registry)?;
                        // Before the commit, whose outcome may never be known.
                        registry.remember(keys)?;
                        Ok((batch, result, registry.position()))
                    })
                    .await?;
                if batch.is_empty() {
                    return Ok((position.number, result));
                }
                let (batch, position) =
                    (if whole { batch.into_whole() } else { batch }, position.next());
                if let Some((head, etcd)) = &mut shared
                    && !etcd.append(head, position, &batch).await.map_err(|e| e.to_string())?
                {
                    let pause = u64::from(secret::random::<1>()[0]) * u64::from(tried) / 32;
                    tokio::time::sleep(Duration::from_millis(pause)).await;
                    continue;
                }
                this.with_registry(move |registry| registry.apply(batch, position)).await?;
                return Ok((position.number, result));
            }
            Err("other replicas are changing the store too fast; try again".to_owned())
        };
        tokio::spawn(commit).await.map_err(|_| "the provisioner failed")?
    }

    /// Follows etcd, if there is one.
    pub(crate) async fn follow_store(self: Arc<Self>) -> Infallible {
        loop {
            let mut turn = self.follower.lock().await;
            let Some(follower) = turn.as_mut() else {
                drop(turn);
                return std::future::pending().await;
            };
            let _ = self.follow(follower).await;
            drop(turn);
            tokio::time::sleep(POLL).await;
        }
    }

    /// Catches up, and notes whether this replica is current. A change's read counts too: while
    /// etcd hangs, a queue of them keeps the poll from its turn for as long as the callers like.
    async fn follow(self: &Arc<Self>, follower: &mut Follower) -> Result<Head, String> {
        let head = self.catch_up(&mut follower.etcd).await;
        let current = match &head {
            Ok(_) => {
                (follower.read, follower.logged) = (Instant::now(), String::new());
                true
            }
            Err(cause) => {
                if *cause != follower.logged {
                    log(format!("provisioner: {cause}"));
                    follower.logged.clone_from(cause);
                }
                *self.current.borrow() && follower.read.elapsed() < STALE
            }
        };
        self.current.send_if_modified(|was| std::mem::replace(was, current) != current);
        head
    }

    /// Applies what the others wrote, and returns a head that ends where this replica then is.
    ///
    /// An empty etcd gets a snapshot of this replica's store. That is how a fleet moves from the
    /// embedded store to etcd, and how it outlives the loss of etcd.
    async fn catch_up(self: &Arc<Self>, etcd: &mut Etcd) -> Result<Head, String> {
        let mut snapshots = 0;
        loop {
            let head = etcd.head().await.map_err(|error| error.to_string())?;
            let own = *self.position.borrow();
            for &entry in head.after(own).map_err(|error| error.to_string())? {
                let batch = etcd.read(&entry).await.map_err(|error| error.to_string())?;
                self.with_registry(move |registry| registry.apply(batch, entry.position)).await?;
            }
            if !(head.is_long() || head.is_empty() && own.number > 0) {
                return Ok(head);
            }
            snapshots += 1;
            if snapshots > TRIES {
                return Err("etcd does not keep the snapshots that it is given".into());
            }
            let position = self.position.borrow().next();
            let snapshot = self.with_registry(|registry| registry.snapshot()).await?;
            if etcd.append(&head, position, &snapshot).await.map_err(|error| error.to_string())? {
                self.with_registry(move |registry| registry.apply(Batch::default(), position))
                    .await?;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use futures_util::FutureExt;
    use secret::{Digest, Key};
    use tokio::net::TcpSocket;

    use super::*;
    use crate::{EtcdSettings, Settings};

    fn open(folder: &tempfile::TempDir, etcd: Option<EtcdSettings>) -> Arc<Provisioner> {
        let sim = Arc::new(tee::Sim::new(Key::generate(), Digest::of(b"")));
        let attester = channel::PlatformAttester::new(sim, manifest::Role::Provisioner);
        let settings = Settings { etcd, ..Settings::default() };
        Provisioner::open(settings, folder.path(), attester, None, clock::Clock::host()).unwrap()
    }

    #[tokio::test]
    async fn a_replica_that_etcd_does_not_answer_is_cut_off_even_if_its_poll_never_gets_a_turn() {
        // It is bound and does not listen, so every connection is refused.
        let deaf = TcpSocket::new_v4().unwrap();
        deaf.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let endpoints = vec![format!("http://{}", deaf.local_addr().unwrap()).parse().unwrap()];
        let (prefix, ca, chain, key) = Default::default();
        let folder = tempfile::tempdir().unwrap();
        let replica = open(&folder, Some(EtcdSettings { endpoints, prefix, ca, chain, key }));
        replica.current.send_replace(true);
        replica.follower.lock().await.as_mut().unwrap().read -= STALE;
        assert!(replica.settle().await.unwrap_err().contains("cannot reach etcd"));
        assert!(!*replica.current.borrow());
    }

    #[tokio::test]
    async fn a_change_whose_caller_leaves_before_its_turn_is_dropped() {
        let folder = tempfile::tempdir().unwrap();
        let (provisioner, planned) = (open(&folder, None), Arc::new(AtomicBool::new(false)));
        let (turn, flag) = (provisioner.follower.lock().await, planned.clone());
        let plan = move |_: &Registry| Ok((Change::default(), flag.swap(true, Ordering::SeqCst)));
        assert!(provisioner.change(plan).now_or_never().is_none());
        drop(turn);
        provisioner.settle().await.unwrap();
        assert!(!planned.load(Ordering::SeqCst));
    }
}
