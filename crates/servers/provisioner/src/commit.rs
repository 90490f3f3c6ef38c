//! How a change becomes durable: in the embedded store alone, or first in etcd.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::etcd::{Etcd, Head};
use crate::registry::{Change, Registry, RegistryError};
use crate::store::Batch;
use crate::{Provisioner, log};

/// How often a replica looks for the others' changes.
const POLL: Duration = Duration::from_millis(100);
/// A replica that has not read etcd for this long may have missed a revocation. It then drops its
/// keyservers, which go to another.
const STALE: Duration = Duration::from_secs(5);
const TRIES: u32 = 50;

impl Provisioner {
    /// Commits what `plan` makes of the newest state, and returns the change's number. If another
    /// replica commits first, `plan` runs again. It all goes on even if the caller hangs up.
    pub(crate) async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        plan: impl Fn(&Registry) -> Result<(Change, T), RegistryError> + Send + Sync + 'static,
    ) -> Result<(u64, T), String> {
        let (this, plan) = (self.clone(), Arc::new(plan));
        let commit = async move {
            let mut etcd = this.etcd.lock().await;
            for tried in 0..TRIES {
                let mut shared = match etcd.as_mut() {
                    Some(etcd) => Some((this.catch_up(etcd).await?, etcd)),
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

    /// Follows etcd, if there is one, and says whether this replica is current.
    pub(crate) async fn follow_store(self: Arc<Self>) -> Infallible {
        let (mut read, mut logged) = (Instant::now(), String::new());
        loop {
            let mut etcd = self.etcd.lock().await;
            let Some(shared) = etcd.as_mut() else {
                drop(etcd);
                return std::future::pending().await;
            };
            let current = match self.catch_up(shared).await {
                Ok(_) => {
                    (read, logged) = (Instant::now(), String::new());
                    true
                }
                Err(cause) => {
                    if cause != logged {
                        log(cause.clone());
                        logged = cause;
                    }
                    *self.current.borrow() && read.elapsed() < STALE
                }
            };
            drop(etcd);
            self.current.send_if_modified(|was| std::mem::replace(was, current) != current);
            tokio::time::sleep(POLL).await;
        }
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
