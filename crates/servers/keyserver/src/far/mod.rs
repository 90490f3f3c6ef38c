//! Keyless mode at the edge: signatures by keys that stay on their owners' premises.
//!
//! Each [`Route`] that a leased site names has one [`line`](mod@line), which is opened ahead of the first
//! handshake and carries all of them at once.

mod line;
mod waiting;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use channel::{Attester, CallError, Client, Credential};
use futures_util::future::{BoxFuture, join_all};
use line::Line;
#[cfg(test)]
pub(crate) use line::attest_again;
use protocol::feed::{Applied, Problem, Warn};
use protocol::keyless::SignHandshake;
use protocol::keyserver::Sign;
use secret::{Digest, PublicKey};
use site::rules::Network;
use site::{FarKeyserver, KeyId, SiteId};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use waiting::Waiting;

use crate::Keyserver;
use crate::keyring::Refusal;

/// Owners never share a line, so none can use up or break another's.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Route {
    pub(crate) owner: PublicKey,
    pub(crate) keyserver: FarKeyserver,
}

#[derive(Debug, Default)]
pub(crate) struct FarKeys {
    /// The lines that are up.
    open: watch::Sender<HashMap<Arc<Route>, Client>>,
    warnings: watch::Sender<HashMap<Arc<Route>, Vec<Problem>>>,
    waiting: Waiting,
}

/// Hardware makes evidence slowly, and owners decide how many lines there are. Their requests queue
/// here, so that they do not stand before the audits that renew everyone's leases.
#[derive(Debug)]
struct Rationed(Arc<dyn Attester>, Semaphore);

/// The keys that sites expect at the end of a route, in a stable order.
type Expected = Vec<(SiteId, KeyId)>;

/// Before a line that has just failed is used again, so that it is first taken off the list.
const RETRY_PAUSE: Duration = Duration::from_millis(10);

impl FarKeys {
    /// The refusal reaches the host's log, so it says nothing of the route.
    pub(crate) async fn sign(&self, route: &Route, call: Sign) -> Result<Vec<u8>, Refusal> {
        let Sign { site, key, scheme, message } = call;
        let _place = self.waiting.enter(site).ok_or(Refusal::FarCrowded)?;
        let call = SignHandshake { owner: route.owner, key, scheme, message };
        let (patience, mut open) = (route.keyserver.timeout.0, self.open.subscribe());
        let signed = async {
            loop {
                let found = open.wait_for(|open| open.contains_key(route)).await;
                let line = found.map(|open| open[route].clone()).or(Err(Refusal::FarSilent))?;
                match line.call(&call, patience).await {
                    Ok(signature) => return Ok(signature.into_vec()),
                    Err(CallError::Lost | CallError::Unreachable(_)) => sleep(RETRY_PAUSE).await,
                    Err(CallError::Remote(_)) => return Err(Refusal::FarRefused),
                    Err(_) => return Err(Refusal::FarSilent),
                }
            }
        };
        timeout(patience, signed).await.unwrap_or(Err(Refusal::FarSilent))
    }
}

impl Attester for Rationed {
    fn attest(&self, binding: Digest) -> BoxFuture<'_, Result<tee::Evidence, String>> {
        Box::pin(async move {
            let _turn = self.1.acquire().await;
            self.0.attest(binding).await
        })
    }
}

impl Keyserver {
    /// Keeps a line for each route in use. `networks` are those that the operator allows.
    pub(crate) async fn keep_lines(
        &self,
        attester: Arc<dyn Attester>,
        networks: Option<Arc<[Network]>>,
    ) -> Infallible {
        // With no join token, which is a matter between the operator and the provisioner.
        let credential = Credential::attested(Rationed(attester, Semaphore::new(2)), None);
        self.far.open.send_replace(HashMap::new());
        self.far.warnings.send_replace(HashMap::new());
        let mut tasks = JoinSet::new();
        let mut lines = HashMap::<Arc<Route>, (watch::Sender<Expected>, _)>::new();
        loop {
            let (revision, mut routes) = (self.board.revision(), self.routes());
            for (route, (_, task)) in lines.extract_if(|route, _| !routes.contains_key(route)) {
                tokio::task::AbortHandle::abort(&task);
                self.far.open.send_modify(|open| drop(open.remove(&route)));
                self.far.warnings.send_modify(|all| drop(all.remove(&route)));
            }
            while tasks.try_join_next().is_some() {}
            for (route, mut keys) in routes.drain() {
                keys.sort_by_key(|&(site, _)| site);
                if let Some((expected, _)) = lines.get(&route) {
                    if *expected.borrow() != keys {
                        expected.send_replace(keys);
                    }
                    continue;
                }
                let (sender, expected) = watch::channel(keys);
                let line = Line {
                    far: self.far.clone(),
                    route: route.clone(),
                    expected,
                    credential: credential.clone(),
                    networks: networks.clone(),
                    clock: self.clock.clone(),
                };
                lines.insert(route, (sender, tasks.spawn(line.keep())));
            }
            self.board.changed_since(revision).await;
        }
    }

    fn routes(&self) -> HashMap<Arc<Route>, Expected> {
        let (mut routes, now) = (HashMap::<_, Expected>::new(), self.clock.now());
        self.board.look(|leases| {
            for (&site, lease) in leases {
                for (route, key) in lease.secrets.far_keys(now) {
                    routes.entry(route.clone()).or_default().extend(key.map(|key| (site, key)));
                }
            }
        });
        routes
    }

    /// Tells each provisioner which of its sites' keys are out of reach, for their owners to read.
    pub(crate) async fn pass_on_warnings(&self) -> Infallible {
        let (mut warnings, mut upstream) =
            (self.far.warnings.subscribe(), self.upstream.subscribe());
        let mut has_warned = false;
        loop {
            let all: Vec<_> = warnings.borrow_and_update().values().flatten().cloned().collect();
            let links = upstream.borrow_and_update().clone();
            has_warned |= !all.is_empty();
            let tell = async |(source, link): (usize, Client)| {
                let is_its = |problem: &&Problem| {
                    self.board.get(&problem.site).is_some_and(|it| it.secrets.source == source)
                };
                let warn = Warn(all.iter().filter(is_its).cloned().collect());
                // If this is lost, so is the link, and the next one is told.
                let _ = link.call(&warn, Applied::DEADLINE).await;
            };
            if has_warned {
                join_all(links.into_iter().map(tell)).await;
            }
            tokio::select! {
                _ = warnings.changed() => {}
                _ = upstream.changed() => {}
            }
        }
    }
}
