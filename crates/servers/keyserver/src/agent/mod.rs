//! The provisioning agent: proves this conclave to a provisioner, and takes the leases it offers.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use channel::{Attester, CallError, Client, Credential};
use clock::Time;
use notation::{Domain, log};
use protocol::feed::{Applied, Lease, Mirror, Problem, Update, Watch};
use protocol::fleet::{Join, JoinToken};
use protocol::provisioner::{Await, DialError, Grant};
use serde::{Deserialize, Serialize};
use site::rules::Network;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::Keyserver;
use crate::keyring::Keyring;
use crate::link::Link;
use crate::names::check_bounds;

/// From the operator, and so not trusted: each site's policy judges whoever answers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub sources: Vec<Source>,
    pub join: Join,
    /// Where sites' own keyservers may be, as [`Network::admit`] reads it.
    #[serde(default)]
    pub networks: Option<Vec<Network>>,
}

/// The replicas of one provisioner.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub addresses: Vec<SocketAddr>,
    pub token: Option<JoinToken>,
    /// The names that its sites may have, each with all below it. With none, any.
    pub domains: Vec<Domain>,
}

/// Follows one [`Source`].
pub(crate) struct Agent<'a> {
    keyserver: &'a Keyserver,
    /// Its place among the sources.
    index: usize,
    credential: Credential,
    domains: Vec<Domain>,
    mirror: Mirror<Grant>,
    has_posted: bool,
    /// A link that failed may have taken an update with it, so the board may hold what the mirror
    /// has dropped.
    may_differ: bool,
}

/// How long a signature may wait for the first sites after a start.
pub(crate) const FIRST_SITES: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A quarter of the shortest lease.
const TICK: Duration = Duration::from_millis(250);
const AUDIT_EVERY: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Outage {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("the provisioner: {0}")]
    Call(#[from] CallError),
    #[error("an audit failed: {0}")]
    Audit(String),
}

impl<'a> Agent<'a> {
    pub(crate) fn new(
        keyserver: &'a Keyserver,
        index: usize,
        source: &Source,
        attester: Arc<dyn Attester>,
    ) -> Self {
        let key = source.token.as_ref().map(JoinToken::signer);
        Self {
            keyserver,
            index,
            credential: Credential::Attested { attester, key },
            domains: source.domains.clone(),
            mirror: Mirror::default(),
            has_posted: false,
            may_differ: true,
        }
    }

    /// Goes from replica to replica, starting at a random one so that edges spread out.
    pub(crate) async fn run(mut self, source: &Source, join: &Join) -> Infallible {
        let (mut pause, mut logged) = (FIRST_PAUSE, Vec::new());
        let mut turns = source.addresses.iter().cycle().skip(secret::random::<1>()[0].into());
        loop {
            let mut served = false;
            let Err(outage) =
                self.follow(turns.next().copied().as_slice(), join, &mut served).await;
            self.keyserver.upstream.send_modify(|links| drop(links.remove(&self.index)));
            if served || logged.len() > source.addresses.len() * 4 {
                logged.clear();
            }
            let outage = outage.to_string();
            if !logged.contains(&outage) {
                log(format_args!("keyserver: {outage}"));
                logged.push(outage);
            }
            pause = if served { FIRST_PAUSE } else { LONGEST_PAUSE.min(2 * pause) };
            sleep(pause).await;
        }
    }

    async fn follow(
        &mut self,
        address: &[SocketAddr],
        join: &Join,
        served: &mut bool,
    ) -> Result<Infallible, Outage> {
        let (keyserver, index) = (self.keyserver, self.index);
        self.may_differ = true;
        let link = Link::open(address, self.credential.clone(), join, &keyserver.clock).await?;
        keyserver.upstream.send_modify(|links| drop(links.insert(index, link.client.clone())));
        let audits = async {
            loop {
                sleep(TICK).await;
                let now = keyserver.clock.now();
                let due = |lease: &Lease<Keyring>| {
                    lease.secrets.source == index && link.would_renew(lease, now)
                };
                if now - link.audited() > AUDIT_EVERY
                    || keyserver.board.look(|all| all.values().any(due))
                {
                    link.audit().await?;
                }
            }
        };
        let feed = async {
            let mut reports = JoinSet::new();
            loop {
                let mut update = self.next(&link).await?;
                // The edge takes the first post for all sites: it says that it is ready, or after
                // the keyserver's restart drops those that are missing.
                while !self.has_posted && update.revision.is_none() {
                    update.merge(self.next(&link).await?);
                }
                *served = true;
                // A new site with a short lease must not go live with that lease already over.
                let now = keyserver.clock.now();
                if update.leased.iter().any(|lease| link.would_renew(lease, now)) {
                    link.audit().await?;
                    update.merge(self.next(&link).await?);
                }
                let Some((theirs, ours)) = self.post(update, now) else { continue };
                // A slow edge must not hold up the next change, which may be a removal.
                reports.abort_all();
                while reports.try_join_next().is_some() {}
                reports.spawn(report(
                    keyserver.clone(),
                    link.client.clone(),
                    theirs,
                    ours,
                    self.mirror.problems(),
                ));
            }
        };
        tokio::select! {
            outage = audits => outage,
            outage = feed => outage,
        }
    }

    async fn next(&mut self, link: &Link) -> Result<Update<Grant>, Outage> {
        let changes = link.client.call(&self.mirror.watch(), Watch::<Grant>::DEADLINE).await?;
        Ok(self.mirror.apply(changes, |site, end| {
            check_bounds(site, &self.domains).and_then(|()| link.accept(site, end))
        }))
    }

    /// Returns the provisioner's revision and the keyserver's own, once all of one has come.
    fn post(&mut self, update: Update<Grant>, now: Time) -> Option<(u64, u64)> {
        let (board, index) = (&self.keyserver.board, self.index);
        if update.revision.is_none() && update.leased.is_empty() && update.removed.is_empty() {
            return None;
        }
        let mut loaded = Vec::new();
        for lease in update.leased {
            let (site, before) = (lease.site.id(), board.get(&lease.site.id()));
            if before.as_ref().is_some_and(|old| old.site.version > lease.site.version) {
                self.mirror.refuse(site, "another provisioner has given a newer version".into());
                continue;
            }
            match Keyring::load(
                &lease.secrets,
                &lease.site,
                index,
                before.map(|old| old.secrets),
                now,
            ) {
                Ok(keyring) => loaded.push((site, lease.with(keyring))),
                Err(error) => self.mirror.refuse(site, error.to_string()),
            }
        }
        self.keyserver.sources.send_modify(|sources| sources[index] = Some(update.draining));
        // With several fleets, one site's names can decide whether another is served.
        let is_alone = self.keyserver.sources.borrow().len() == 1;
        self.has_posted = true;
        if !std::mem::take(&mut self.may_differ) && is_alone {
            let touched = loaded.iter().map(|(site, _)| site).chain(&update.removed).copied();
            let ours = board.post_about(Some(touched.collect()), |leases| {
                update.removed.iter().for_each(|site| drop(leases.remove(site)));
                leases.extend(loaded);
            });
            return Some((update.revision?, ours));
        }
        let ours = board.post(|leases| {
            // Also drops what a mirror that has since been replaced had leased.
            leases.retain(|site, lease| lease.secrets.source != index || self.mirror.holds(site));
            leases.extend(loaded);
            self.keyserver.names.note(leases);
        });
        Some((update.revision?, ours))
    }
}

/// Tells the provisioner once the edge serves a revision.
async fn report(
    keyserver: Keyserver,
    client: Client,
    theirs: u64,
    ours: u64,
    mut problems: Vec<Problem>,
) {
    let outcome = keyserver.board.outcome(ours, 1, Await::PATIENCE).await;
    if outcome.live > 0 && outcome.behind == 0 {
        problems.extend(outcome.problems);
        let _ = client.call(&Applied { revision: theirs, problems }, Applied::DEADLINE).await;
    }
}

#[cfg(test)]
mod tests;
