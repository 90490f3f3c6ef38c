//! What replicas ask of each other: the keys of sites, word that a change is live, and their edges.
//!
//! There is no key of the whole fleet. Each site's keys pass only between two provisioners that
//! the site's own policy accepts, which is also all that an upgrade needs.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use channel::{AttestedPeer, AttestedStream, Call, Client, Request};
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use notation::Size;
use protocol::feed::Outcome;
use protocol::fleet::{FleetStatus, Survey};
use protocol::provisioner::{Await, dial};
use serde::{Deserialize, Serialize};
use site::SiteId;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::Provisioner;
use crate::record::SiteKeys;
use crate::session::ShareDeposits;

#[derive(Debug)]
pub(crate) struct Replica {
    address: SocketAddr,
    link: Mutex<Option<Link>>,
}

#[derive(Clone, Debug)]
struct Link {
    client: Client,
    peer: AttestedPeer,
    since: Instant,
}

/// The reply has the keys of those sites that the caller may hold.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Share(pub(crate) Vec<SiteId>);

impl Call for Share {
    const METHOD: &'static str = "share";
    type Reply = Vec<(SiteId, SiteKeys)>;
}

const LIMIT: Size = Size::mib(16);
const SITES_A_CALL: usize = 2000;
const DEADLINE: Duration = Duration::from_secs(5);
/// A link lasts no longer, so that the evidence on it is always fresh.
const LINK_LIFETIME: Duration = Duration::from_secs(600);
const BRIEFLY: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

impl Replica {
    pub(crate) fn new(address: SocketAddr) -> Self {
        Self { address, link: Mutex::default() }
    }

    /// Gives nothing for the provisioner itself, so that all replicas can have one list of peers.
    pub(crate) async fn call<C: Call>(
        &self,
        from: &Provisioner,
        call: &C,
        deadline: Duration,
    ) -> Option<(C::Reply, AttestedPeer)> {
        // A kept link may have ended since it was last used.
        for _ in 0..2 {
            let Link { client, peer, .. } = self.link(from).await?;
            if peer.key() == Some(from.identity) {
                return None;
            }
            match client.call(call, deadline).await {
                Ok(reply) => return Some((reply, peer)),
                Err(_) => *self.link.lock().await = None,
            }
        }
        None
    }

    async fn link(&self, from: &Provisioner) -> Option<Link> {
        let mut link = self.link.lock().await;
        if link.as_ref().is_none_or(|link| link.since.elapsed() > LINK_LIFETIME / 2) {
            let address = [self.address];
            let (stream, peer) = dial(&address, &from.credential, None, &from.clock).await.ok()?;
            *link = Some(Link { client: Client::new(stream, LIMIT), peer, since: Instant::now() });
        }
        link.clone()
    }
}

impl Provisioner {
    /// Asks for the keys of locked sites whenever there are any.
    pub(crate) async fn keep_unlocked(self: Arc<Self>) -> Infallible {
        let (mut position, mut pause) = (self.position.clone(), FIRST_PAUSE);
        loop {
            position.mark_unchanged();
            let wait = if self.unlock().await { Duration::MAX } else { pause };
            pause = match timeout(wait, position.changed()).await {
                Ok(_) => FIRST_PAUSE,
                Err(_) => LONGEST_PAUSE.min(2 * pause),
            };
        }
    }

    /// Does not let a replica that is down hold up a caller for long.
    pub(crate) async fn unlock_briefly(self: &Arc<Self>) {
        let _ = timeout(BRIEFLY, self.unlock()).await;
    }

    /// Asks all replicas at once, and says whether no site is left that they might unlock.
    async fn unlock(self: &Arc<Self>) -> bool {
        let sites: Vec<SiteId> = self.locked.borrow().keys().copied().collect();
        let mut asked: FuturesUnordered<_> =
            self.replicas.iter().map(|it| self.ask(it, &sites)).collect();
        while !self.locked.borrow().is_empty() {
            if asked.next().await.is_none() {
                return self.replicas.is_empty();
            }
        }
        true
    }

    async fn ask(self: &Arc<Self>, replica: &Replica, sites: &[SiteId]) -> Option<()> {
        for sites in sites.chunks(SITES_A_CALL) {
            let (keys, giver) = replica.call(self, &Share(sites.to_vec()), DEADLINE).await?;
            let now = self.clock.now();
            self.with_registry(move |registry| registry.adopt(keys, &giver, now)).await.ok()?;
        }
        Some(())
    }

    /// Waits until this replica's conclaves serve the change with this number.
    pub(crate) async fn await_here(
        self: &Arc<Self>,
        Await { revision, conclaves }: Await,
        concerns: impl Fn(&secret::PublicKey) -> bool,
    ) -> Result<Outcome, String> {
        let mut position = self.position.clone();
        let reached = position.wait_for(|position| position.number >= revision);
        timeout(DEADLINE, reached).await.map(drop).or(Err("this replica is behind the others"))?;
        self.unlock_briefly().await;
        Ok(self
            .board
            .outcome_for(concerns, self.board.revision(), conclaves, Await::PATIENCE)
            .await)
    }

    /// The same for every replica that can be reached. It has only this replica's problems.
    pub(crate) async fn await_everywhere(
        self: &Arc<Self>,
        revision: u64,
    ) -> Result<Outcome, String> {
        let call = Await { revision, conclaves: 0 };
        let others =
            self.replicas.iter().map(|it| it.call(self, &call, Await::PATIENCE + DEADLINE));
        let (here, others) = tokio::join!(self.await_here(call, |_| true), join_all(others));
        let mut outcome = here?;
        for (other, _) in others.into_iter().flatten() {
            outcome.add(Outcome { problems: Vec::new(), ..other });
        }
        Ok(outcome)
    }

    /// This replica's view with the edges and the traffic of the others, and how many answered.
    pub(crate) async fn survey_all(self: &Arc<Self>) -> Result<(FleetStatus, usize), String> {
        let ask = |it| timeout(BRIEFLY, Replica::call(it, self, &Survey, DEADLINE));
        let answers = join_all(self.replicas.iter().map(ask)).await;
        // One replica may have several addresses.
        let views: HashMap<_, _> =
            answers.into_iter().flatten().flatten().map(|(view, it)| (it.key(), view)).collect();
        let count = views.len() + 1;
        Ok((views.into_values().fold(self.survey().await?, FleetStatus::merge), count))
    }

    /// Any owner's policy can vouch for a provisioner, but only the operator names the `peers`.
    pub(crate) async fn is_peer(&self, caller: &AttestedPeer) -> bool {
        let mut links: FuturesUnordered<_> = self.replicas.iter().map(|it| it.link(self)).collect();
        while let Some(link) = links.next().await {
            if link.is_some_and(|link| caller.key().is_some() && link.peer.key() == caller.key()) {
                return true;
            }
        }
        false
    }

    pub(crate) async fn serve_replica(
        self: &Arc<Self>,
        stream: AttestedStream,
        peer: AttestedPeer,
    ) {
        let share = |site: SiteId| {
            let lease = self.board.get(&site)?;
            let admitted = peer.admit(&lease.site.policy, self.clock.now()).ok()?;
            Some((site, lease.secrets.share(&admitted)))
        };
        let answer = async |request: Request| match request.method() {
            Share::METHOD => {
                request.answer_now(|Share(sites)| Ok(sites.into_iter().filter_map(share).collect()))
            }
            ShareDeposits::METHOD => {
                request.answer_now(|ShareDeposits(all)| Ok(self.share_deposits(all, &peer)))
            }
            Await::METHOD => {
                let counts = async |call| {
                    Ok(Outcome { problems: Vec::new(), ..self.await_here(call, |_| true).await? })
                };
                request.answer::<Await, _>(counts).await
            }
            Survey::METHOD => {
                let glance = async |Survey| match self.is_peer(&peer).await {
                    true => Ok(self.glance()),
                    false => Err("it is not among this replica's `peers`".to_owned()),
                };
                request.answer(glance).await
            }
            _ => request.unknown(),
        };
        let _ = timeout(LINK_LIFETIME, channel::serve(stream, LIMIT, &answer)).await;
    }
}
