//! The provisioning agent: proves this conclave to a provisioner, and takes the leases it offers.

use std::convert::Infallible;
use std::io::Write;
use std::net::SocketAddr;
use std::time::Duration;

use channel::{AttestedPeer, CallError, Client, Credential};
use clock::Time;
use protocol::FRAME_LIMIT;
use protocol::feed::{Applied, Changes, Mirror, Problem, Watch};
use protocol::provisioner::{self, Await, DialError, Grant};
use serde::{Deserialize, Serialize};
use site::VerifiedSite;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::Keyserver;
use crate::keyring::Keyring;

/// From the operator, and so not trusted: each site's policy judges whoever answers there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    pub provisioners: Vec<SocketAddr>,
}

pub(crate) struct Agent<'a> {
    keyserver: &'a Keyserver,
    credential: Credential,
    mirror: Mirror<Grant>,
}

/// How long a signature may wait for the first sites after a start.
pub(crate) const FIRST_SITES: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
enum Outage {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("lost the provisioner: {0}")]
    Call(#[from] CallError),
}

impl<'a> Agent<'a> {
    pub(crate) fn new(keyserver: &'a Keyserver, credential: Credential) -> Self {
        Self { keyserver, credential, mirror: Mirror::default() }
    }

    pub(crate) async fn run(mut self, settings: watch::Receiver<Settings>) -> ! {
        let (mut pause, mut logged) = (FIRST_PAUSE, String::new());
        loop {
            let addresses = settings.borrow().provisioners.clone();
            let Err(outage) = self.follow(&addresses, &mut pause).await;
            self.keyserver.upstream.send_replace(None);
            let outage = outage.to_string();
            if outage != logged {
                let _ = writeln!(std::io::stderr(), "phoenix: keyserver: {outage}");
                logged = outage;
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    async fn follow(
        &mut self,
        addresses: &[SocketAddr],
        pause: &mut Duration,
    ) -> Result<Infallible, Outage> {
        let clock = &self.keyserver.clock;
        let (link, peer) = provisioner::dial(addresses, &self.credential, None, clock).await?;
        let client = Client::new(link, FRAME_LIMIT);
        self.keyserver.upstream.send_replace(Some(client.clone()));
        let mut reports = JoinSet::new();
        loop {
            let changes = client.call(&self.mirror.watch(), Watch::<Grant>::DEADLINE).await?;
            *pause = FIRST_PAUSE;
            let Some((theirs, ours)) = self.apply(changes, &peer) else { continue };
            // A slow edge must not hold up the next change, which may be a removal.
            reports.abort_all();
            while reports.try_join_next().is_some() {}
            let problems = self.mirror.problems();
            reports.spawn(report(self.keyserver.clone(), client.clone(), theirs, ours, problems));
        }
    }

    /// Returns the provisioner's revision and the keyserver's own, once all of one has come.
    fn apply(&mut self, changes: Changes<Grant>, peer: &AttestedPeer) -> Option<(u64, u64)> {
        let (board, now) = (&self.keyserver.board, self.keyserver.clock.now());
        let update = self.mirror.apply(changes, |site, end| accept(site, end, peer, now));
        if update.revision.is_none() && update.leased.is_empty() && update.removed.is_empty() {
            return None;
        }
        let mut loaded = Vec::new();
        for lease in update.leased {
            let site = lease.site.id();
            let before = board.get(&site).map(|old| old.secrets);
            match Keyring::load(&lease.secrets, &lease.site.content, before, now) {
                Ok(keyring) => loaded.push((site, lease.with(keyring))),
                Err(error) => self.mirror.refuse(site, error.to_string()),
            }
        }
        let ours = board.post(|leases| {
            for site in &update.removed {
                leases.remove(site);
            }
            leases.extend(loaded);
        });
        Some((update.revision?, ours))
    }
}

/// A lease counts only from a provisioner that the site's policy accepts, and for no longer than
/// the owner allowed.
fn accept(site: &VerifiedSite, end: Time, peer: &AttestedPeer, now: Time) -> Result<Time, String> {
    match peer.admit(&site.policy, now) {
        Ok(_) => Ok(end.min(site.lease_end(now))),
        Err(refusal) => Err(format!("the keyserver refuses this provisioner: {refusal}")),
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
