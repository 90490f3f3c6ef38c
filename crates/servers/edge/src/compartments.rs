//! Each keyserver's sites have a cache store of their own. There is one keyserver for all owners,
//! or one for each, which come and go with them.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{abortable, join_all};
use futures_util::stream::FuturesUnordered;
use protocol::logs::Courier;
use protocol::tenancy::Scope;
use secret::PublicKey;
use store::{DiskConfig, Store};
use tokio::sync::{SetOnce, watch};

use crate::{CacheSizes, Edge, Tenancy, sites};

/// How long a start waits for owners' keyservers. One that is down must not keep the others from
/// being served.
const SLOWEST_KEYSERVER: Duration = Duration::from_secs(5);
const OWNER_FOLDER: &str = "owner-";

pub(crate) struct Compartment {
    pub(crate) scope: Scope,
    pub(crate) store: Store,
    courier: Courier,
    /// Set once its first sites are served.
    pub(crate) loaded: SetOnce<()>,
}

/// What each compartment's store is made from. It is as it was at the start.
pub(crate) struct Plan {
    pub(crate) tenancy: Tenancy,
    pub(crate) sizes: CacheSizes,
    pub(crate) folder: Option<PathBuf>,
}

/// Where an owner's disk tier is, inside the cache's folder.
pub fn owner_folder(cache: &Path, owner: &PublicKey) -> PathBuf {
    cache.join(format!("{OWNER_FOLDER}{}", secret::Digest(owner.0)))
}

/// The owner whose disk tier is in a folder of this name.
pub fn folder_owner(name: &str) -> Option<PublicKey> {
    Some(PublicKey(name.strip_prefix(OWNER_FOLDER)?.parse::<secret::Digest>().ok()?.0))
}

/// Keeps one compartment open for the edge's own keyserver, and one for each of `owners`.
pub(crate) async fn follow(
    edge: &Edge,
    plan: Plan,
    mut owners: watch::Receiver<Vec<PublicKey>>,
) -> Infallible {
    let (mut following, mut handles) = (FuturesUnordered::new(), HashMap::new());
    loop {
        let mut wanted: HashSet<Scope> =
            owners.borrow_and_update().iter().copied().map(Scope::Owner).collect();
        wanted.insert(plan.tenancy.own_scope());
        for (scope, handle) in handles.extract_if(|scope, _| !wanted.contains(scope)) {
            futures_util::future::AbortHandle::abort(&handle);
            edge.compartments.lock().remove(&scope);
            sites::forget(edge, scope);
        }
        for scope in wanted {
            handles.entry(scope).or_insert_with(|| {
                let feed = (edge.link)(scope).sites();
                let (store, courier) = (plan.store(scope), feed.courier());
                let compartment =
                    Arc::new(Compartment { scope, store, courier, loaded: SetOnce::new() });
                edge.compartments.lock().insert(scope, compartment.clone());
                let (follower, handle) = abortable(sites::follow(edge, compartment, feed));
                following.push(follower);
                handle
            });
        }
        tokio::select! {
            Ok(()) = owners.changed() => {}
            _ = following.next() => {}
        }
    }
}

impl Plan {
    fn store(&self, scope: Scope) -> Store {
        let folder = self.folder.as_ref().and_then(|folder| match scope {
            Scope::All => Some(folder.clone()),
            Scope::Owner(owner) => Some(owner_folder(folder, &owner)),
            Scope::Nobody => None,
        });
        let disk = folder.map(|folder| DiskConfig { folder, limit: self.sizes.disk.0 });
        Store::new(store::Config { memory: self.sizes.memory.0, disk })
    }
}

impl Edge {
    pub(crate) fn all_compartments(&self) -> Vec<Arc<Compartment>> {
        self.compartments.lock().values().cloned().collect()
    }

    /// Waits for the first sites of the compartments that are open now.
    pub(crate) async fn loaded(&self) {
        let (owners, own): (Vec<_>, Vec<_>) =
            self.all_compartments().into_iter().partition(|it| matches!(it.scope, Scope::Owner(_)));
        join_all(own.iter().map(|it| it.loaded.wait())).await;
        let owners = join_all(owners.iter().map(|it| it.loaded.wait()));
        drop(tokio::time::timeout(SLOWEST_KEYSERVER, owners).await);
    }

    /// Says whether all that sites' logs hold was delivered.
    pub(crate) async fn flush_logs(&self) -> bool {
        let all = self.all_compartments();
        !join_all(all.iter().map(|it| it.courier.flush())).await.contains(&false)
    }
}
