//! Which owners the provisioners place on this edge.
//!
//! The host asks for itself, with the join token. A false answer can only start processes that get
//! no site, or leave a site unserved, so nobody's evidence is judged here.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use channel::{Client, Credential};
use clock::Clock;
use keyserver::Source;
use notation::Domain;
use protocol::fleet::Join;
use protocol::tenancy::{NextRoster, Roster, Scope};
use protocol::{FRAME_LIMIT, provisioner};
use secret::PublicKey;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::failure::Failure;
use crate::output::log;

pub(super) struct Rosters {
    /// In the config's order, with the last roster of each.
    sources: Vec<(Source, Option<Roster>)>,
    inbox: mpsc::Receiver<Letter>,
    unacknowledged: Vec<oneshot::Sender<()>>,
    _followers: JoinSet<Infallible>,
}

/// A source's place and its new roster. It asks for the next once the sender is dropped.
type Letter = (usize, Roster, oneshot::Sender<()>);

#[derive(Debug, Default)]
pub(super) struct Placement {
    /// Those that name the owner.
    pub(super) sources: Vec<Source>,
    pub(super) grants: Vec<Domain>,
}

/// How long a start waits for the other fleets, once one has answered.
const SLOWEST_SOURCE: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

impl Rosters {
    /// An edge whose own keyserver takes every site asks nobody.
    pub(super) fn follow(keyserver: &keyserver::Settings, clock: &Clock) -> Self {
        let ((outbox, inbox), mut followers) = (mpsc::channel(1), JoinSet::new());
        let asked = keyserver.sources.iter().filter(|_| keyserver.join.scope != Scope::All);
        let sources: Vec<_> = asked.map(|source| (source.clone(), None)).collect();
        for (place, (source, _)) in sources.iter().enumerate() {
            let (source, join, clock) = (source.clone(), keyserver.join.clone(), clock.clone());
            followers.spawn(Follower { place, source, join, clock, outbox: outbox.clone() }.run());
        }
        Self { sources, inbox, unacknowledged: Vec::new(), _followers: followers }
    }

    /// Until a source is heard from, the owners of the one that had its place stay.
    pub(super) fn replace(&mut self, keyserver: &keyserver::Settings, clock: &Clock) {
        let old = std::mem::replace(self, Self::follow(keyserver, clock));
        self.sources.iter_mut().zip(old.sources).for_each(|(new, old)| new.1 = old.1);
    }

    pub(super) async fn first(&mut self) {
        if self.sources.is_empty() {
            return;
        }
        self.news().await;
        let others = async {
            while !self.are_all_heard() {
                self.news().await;
            }
        };
        let _ = timeout(SLOWEST_SOURCE, others).await;
    }

    pub(super) async fn news(&mut self) {
        let Some((place, roster, done)) = self.inbox.recv().await else {
            return std::future::pending().await;
        };
        self.sources[place].1 = Some(roster);
        self.unacknowledged.push(done);
    }

    /// Says that all the news is in effect.
    pub(super) fn acknowledge(&mut self) {
        self.unacknowledged.clear();
    }

    pub(super) fn are_all_heard(&self) -> bool {
        !self.sources.is_empty() && self.sources.iter().all(|(_, roster)| roster.is_some())
    }

    /// Past `most`, those who are `served` stay.
    pub(super) fn placements(
        &self,
        served: &BTreeMap<PublicKey, Placement>,
        most: NonZeroU32,
    ) -> BTreeMap<PublicKey, Placement> {
        let heard =
            self.sources.iter().filter_map(|(source, roster)| Some((source, roster.as_ref()?)));
        let mut placed: Vec<_> = combine(heard).into_iter().collect();
        placed.sort_by_key(|(owner, _)| !served.contains_key(owner));
        if let Some(left_out @ [(first, _), ..]) = placed.get(most.get() as usize..) {
            let count = left_out.len();
            log(format!(
                "limits.owners is {most}, so {count} more are not served here, such as {first}"
            ));
        }
        placed.into_iter().take(most.get() as usize).collect()
    }
}

/// A later fleet gives nobody a name above or below one that an earlier fleet gave to another. Each
/// owner's keyserver sees only that owner's sites, so it is told which names they may have.
fn combine<'a>(
    rosters: impl Iterator<Item = (&'a Source, &'a Roster)>,
) -> BTreeMap<PublicKey, Placement> {
    let mut placements = BTreeMap::<PublicKey, Placement>::new();
    let mut earlier = Vec::<(Domain, PublicKey)>::new();
    for (source, roster) in rosters {
        let mut given = Vec::new();
        for (owner, grants) in roster {
            let mut grants = bounded(grants, &source.domains);
            let others = || earlier.iter().filter(|(_, holder)| holder != owner);
            grants.retain(|grant| others().all(|(taken, _)| narrower(grant, taken).is_none()));
            if grants.is_empty() {
                continue;
            }
            given.extend(grants.iter().map(|grant| (grant.clone(), *owner)));
            // A keyserver whose settings change connects anew, which the first fleet's can be spared.
            let domains = if earlier.is_empty() { &source.domains } else { &grants }.clone();
            let placement = placements.entry(*owner).or_default();
            placement.sources.push(Source { domains, ..source.clone() });
            placement.grants.extend(grants);
        }
        earlier.extend(given);
    }
    placements
}

/// What is left of `grants` within `bounds`. No bounds leave all.
fn bounded(grants: &[Domain], bounds: &[Domain]) -> Vec<Domain> {
    if bounds.is_empty() {
        return grants.to_vec();
    }
    let pairs = grants.iter().flat_map(|grant| bounds.iter().map(move |bound| (grant, bound)));
    pairs.filter_map(|(grant, bound)| narrower(grant, bound)).cloned().collect()
}

/// The one that is within the other, if they overlap.
fn narrower<'a>(one: &'a Domain, other: &'a Domain) -> Option<&'a Domain> {
    let mut pairs = [(one, other), (other, one)].into_iter();
    pairs.find(|(inner, outer)| keyserver::is_within(inner, outer)).map(|(inner, _)| inner)
}

struct Follower {
    place: usize,
    source: Source,
    join: Join,
    clock: Clock,
    outbox: mpsc::Sender<Letter>,
}

impl Follower {
    /// Goes from replica to replica. Through an outage, the last roster stays in effect.
    async fn run(self) -> Infallible {
        let (mut pause, mut logged, mut last) = (FIRST_PAUSE, Vec::new(), None);
        let mut turns = self.source.addresses.iter().cycle().skip(secret::random::<1>()[0].into());
        loop {
            let mut answered = false;
            let Err(outage) = self.ask(turns.next().copied(), &mut last, &mut answered).await;
            if answered || logged.len() > 4 * self.source.addresses.len() {
                logged.clear();
            }
            if !logged.contains(&outage.to_string()) {
                log(format!("cannot learn which owners are placed here: {outage}"));
                logged.push(outage.to_string());
            }
            pause = if answered { FIRST_PAUSE } else { LONGEST_PAUSE.min(2 * pause) };
            sleep(pause).await;
        }
    }

    async fn ask(
        &self,
        address: Option<SocketAddr>,
        last: &mut Option<Roster>,
        answered: &mut bool,
    ) -> Result<Infallible, Failure> {
        let token = self.source.token.as_ref().ok_or(Failure::new("there is no join token"))?;
        let own = Credential::Owner(token.signer());
        let (stream, _) = provisioner::dial(address.as_slice(), &own, None, &self.clock).await?;
        let client = Client::new(stream, FRAME_LIMIT);
        loop {
            let roster = client.call(&NextRoster(self.join.clone()), NextRoster::DEADLINE).await?;
            *answered = true;
            if last.replace(roster.clone()).as_ref() != Some(&roster) {
                let (done, applied) = oneshot::channel();
                let _ = self.outbox.send((self.place, roster, done)).await;
                let _ = applied.await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_fleet_cannot_take_a_name_from_the_first() {
        let source = Source { addresses: Vec::new(), token: None, domains: Vec::new() };
        let [ann, bob] = [1, 2].map(|n| PublicKey([n; 32]));
        let names = |text: &str| text.split(' ').map(|it| it.parse().unwrap()).collect::<Vec<_>>();
        let first = Roster::from([(ann, names("shop.a.test"))]);
        let second = Roster::from([
            (ann, names("www.shop.a.test")),
            (bob, names("shop.a.test x.shop.a.test *.shop.a.test a.test *.a.test b.a.test")),
        ]);
        let placed = combine([(&source, &first), (&source, &second)].into_iter());
        assert_eq!(placed[&ann].grants, names("shop.a.test www.shop.a.test"));
        assert_eq!(placed[&bob].grants, names("b.a.test"));
        assert_eq!(placed[&bob].sources[0].domains, names("b.a.test"));

        let bounded = Source { domains: names("x.b.a.test c.test"), ..source.clone() };
        let placed = combine([(&source, &first), (&bounded, &second)].into_iter());
        assert_eq!((placed[&ann].sources.len(), &placed[&bob].grants[0]), (1, &bounded.domains[0]));
        assert!(placed[&bob].grants.iter().all(|grant| *grant == bounded.domains[0]));
    }
}
