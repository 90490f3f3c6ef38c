//! The keyserver: the only member of a conclave that holds private keys.
//!
//! [`Keyserver::follow`] leases sites from a provisioner, and [`Keyserver::serve`] answers one
//! member's link with sites and signatures. Keys reach no disk, and no call returns one.
//!
//! [`lone`] is the keyserver for programs other than the edge.

mod agent;
mod far;
mod handshake;
mod keyring;
mod link;
pub mod lone;
mod names;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

pub use agent::{Settings, Source};
use channel::{Attester, Call, Client, LinkError, Request, Stream};
use clock::Clock;
use futures_util::future::join_all;
use keyring::{Keyring, Signing};
pub use names::is_within;
use protocol::FRAME_LIMIT;
use protocol::feed::{Applied, Board, Changes, Reader, Watch};
use protocol::keyserver::{EdgeSecrets, Sign};
use protocol::logs::Append;
use protocol::traffic::Report;
use site::SiteId;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

/// Clones share the keys, and may be used on any thread.
#[derive(Clone, Debug)]
pub struct Keyserver {
    board: Arc<Board<Keyring>>,
    names: Arc<names::Names>,
    clock: Clock,
    started: Instant,
    far: Arc<far::FarKeys>,
    /// For each source, its agent's link while it has one.
    upstream: watch::Sender<HashMap<usize, Client>>,
    /// For each source, once it was heard from: whether it wants this edge drained.
    sources: watch::Sender<Vec<Option<bool>>>,
}

/// How long after a start the edge waits for the slower sources, before it is told that their
/// sites are gone.
const SLOWEST_SOURCE: Duration = Duration::from_secs(2);

impl Keyserver {
    pub fn new(clock: Clock) -> Self {
        let (names, far, upstream, sources) = Default::default();
        Self { board: Board::new(), names, clock, started: Instant::now(), far, upstream, sources }
    }

    /// Keeps the sites and their leases current, through any outage of the provisioners.
    pub async fn follow(
        &self,
        mut settings: watch::Receiver<Settings>,
        attester: Arc<dyn Attester>,
    ) -> ! {
        loop {
            let present = settings.borrow_and_update().clone();
            let Settings { sources, join, networks } = &present;
            self.upstream.send_replace(HashMap::new());
            if self.sources.send_replace(vec![None; sources.len()]).len() > sources.len() {
                self.board
                    .post(|leases| leases.retain(|_, lease| lease.secrets.source < sources.len()));
            }
            let agents = sources.iter().enumerate().map(|(index, source)| {
                agent::Agent::new(self, index, source, attester.clone()).run(source, join)
            });
            let changed = async {
                if settings.wait_for(|new| *new != present).await.is_err() {
                    std::future::pending().await
                }
            };
            tokio::select! {
                _ = join_all(agents), if !sources.is_empty() => {}
                _ = self.keep_lines(attester.clone(), networks.clone().map(Arc::from)) => {}
                _ = self.pass_on_warnings() => {}
                () = changed => {}
            }
        }
    }

    /// Waits until an edge serves the first sites.
    pub async fn served(&self) {
        self.board.outcome(1, 1, Duration::MAX).await;
    }

    /// Answers a member that init connected, until it hangs up.
    ///
    /// Signing takes place on the calling thread. A thread for each link therefore gives each edge
    /// worker a signer of its own, with no hand-over between threads.
    pub async fn serve(&self, link: impl Stream) -> Result<(), LinkError> {
        let reader = self.board.reader();
        channel::serve(link, FRAME_LIMIT, |request| self.answer(request, &reader)).await
    }

    async fn answer(&self, request: Request, reader: &Reader<Keyring>) -> channel::Response {
        match request.method() {
            Sign::METHOD => request.answer(|call| self.sign(call)).await,
            Watch::<EdgeSecrets>::METHOD => request.answer(|call| self.watch(call, reader)).await,
            Applied::METHOD => request.answer_now(|applied| {
                reader.applied(applied);
                Ok(())
            }),
            Append::METHOD => {
                request
                    .answer(|Append(blocks)| self.forward(blocks, Append, Append::DEADLINE))
                    .await
            }
            Report::METHOD => request.answer(|report| self.report(report)).await,
            _ => request.unknown(),
        }
    }

    async fn watch(
        &self,
        call: Watch<EdgeSecrets>,
        reader: &Reader<Keyring>,
    ) -> Result<Changes<EdgeSecrets>, String> {
        let mut sources = self.sources.subscribe();
        let all_heard = sources.wait_for(|all| !all.is_empty() && all.iter().all(Option::is_some));
        drop(timeout_at(self.started + SLOWEST_SOURCE, all_heard).await);
        let mut changes =
            reader.next(call, |held| self.names.check(held).map(|()| held.secrets.edge())).await;
        changes.draining = self.sources.borrow().contains(&Some(true));
        Ok(changes)
    }

    /// Each item goes to the provisioner that leased its site. One that cannot be reached does not
    /// keep the others from getting theirs.
    async fn forward<T, C: Call<Reply = ()>>(
        &self,
        items: Vec<(SiteId, T)>,
        call: fn(Vec<(SiteId, T)>) -> C,
        deadline: Duration,
    ) -> Result<(), String> {
        let mut by_source = HashMap::<usize, Vec<_>>::new();
        for (site, item) in items {
            if let Some(lease) = self.board.get(&site) {
                by_source.entry(lease.secrets.source).or_default().push((site, item));
            }
        }
        let send = |(source, items)| async move {
            let link = self.upstream.borrow().get(&source).cloned();
            let link = link.ok_or("there is no provisioner")?;
            link.call(&call(items), deadline).await.map_err(|error| error.to_string())
        };
        join_all(by_source.into_iter().map(send)).await.into_iter().collect()
    }

    /// The edge sends again what fails. With several fleets that would count some of it twice, so
    /// there one that cannot be reached goes without.
    async fn report(&self, Report(counts): Report) -> Result<(), String> {
        let sent = self.forward(counts, Report, Report::DEADLINE).await;
        if self.sources.borrow().len() > 1 { Ok(()) } else { sent }
    }

    async fn sign(&self, call: Sign) -> Result<serde_bytes::ByteBuf, String> {
        let lease = match self.board.get(&call.site) {
            Some(lease) => lease,
            None => {
                // Just after a restart the keys are still on their way.
                let _ = timeout(agent::FIRST_SITES, self.board.changed_since(0)).await;
                self.board.get(&call.site).ok_or("the keyserver holds no such site")?
            }
        };
        let now = self.clock.spend().map_err(|stale| stale.to_string())?;
        let signature = match keyring::sign(&lease, &call, now) {
            Ok(Signing::Done(signature)) => Ok(signature),
            Ok(Signing::Far(route)) => self.far.sign(&route, call).await,
            Err(refusal) => Err(refusal),
        };
        Ok(signature.map_err(|refusal| refusal.to_string())?.into())
    }
}
