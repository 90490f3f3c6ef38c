//! Managed certificates: finds the sites that have business with their CA, and keeps their records
//! under a key that only provisioners have. The `acme` crate does the rest.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use acme::Outcome;
/// If its key is lost, it starts again from the default.
pub(crate) use acme::Record as Managed;
use protocol::feed::Lease;
use secret::PublicKey;
use site::{Site, SiteId};
use tokio::task::{Id, JoinSet};
use tokio::time::{Instant, sleep};

use crate::registry::{Change, Held, RegistryError};
use crate::{Provisioner, log};

/// One site's record, as all replicas share it.
struct Kept {
    provisioner: Arc<Provisioner>,
    site: SiteId,
}

const ROUND: Duration = Duration::from_millis(500);
const SITES_AT_ONCE: usize = 16;
/// So that one owner's slow CA does not hold up the others.
const SITES_OF_AN_OWNER: usize = 4;
/// How long a challenge waits for a first edge.
const EDGE_PATIENCE: Duration = Duration::from_secs(60);
const STORE_PAUSE: Duration = Duration::from_secs(5);

impl Provisioner {
    pub(crate) async fn keep_certified(self: Arc<Self>) -> Infallible {
        let mut jobs = JoinSet::new();
        let mut busy: HashMap<Id, (SiteId, PublicKey)> = HashMap::new();
        loop {
            tokio::select! {
                () = sleep(ROUND) => {}
                Some(ended) = jobs.join_next_with_id() => {
                    busy.remove(&ended.map_or_else(|failed| failed.id(), |(id, ())| id));
                }
            }
            if !*self.current.borrow() {
                continue;
            }
            let now = self.clock.now();
            let is_due = |lease: &&Lease<Held>| {
                now < lease.end && lease.secrets.managed.is_due(&lease.site, now)
            };
            let due: Vec<_> = self.board.look(|all| all.values().filter(is_due).cloned().collect());
            for lease in due {
                let (site, owner) = (lease.site.id(), lease.site.owner);
                if busy.len() < SITES_AT_ONCE
                    && busy.values().all(|job| job.0 != site)
                    && busy.values().filter(|job| job.1 == owner).count() < SITES_OF_AN_OWNER
                {
                    busy.insert(jobs.spawn(self.clone().tend(lease)).id(), (site, owner));
                }
            }
        }
    }

    async fn tend(self: Arc<Self>, lease: Lease<Held>) {
        let (site, networks) = (lease.site.id(), self.settings.acme_networks.clone());
        let outside = acme::Outside { clock: self.clock.clone(), networks };
        let kept = Kept { provisioner: self, site };
        let say = |what: &str| log(format!("site {site}: {what}"));
        match acme::tend(&kept, &lease.site, lease.secrets.acme_keys(), &outside).await {
            Ok(Outcome::Unchanged) => {}
            Ok(Outcome::Obtained) => say("has a new certificate"),
            Ok(Outcome::Revoked) => say("an old certificate was revoked"),
            Ok(Outcome::Failed) => {
                say("an attempt at its CA failed; `phoenix site status` says why")
            }
            Err(cause) => {
                say(&format!("its certificate's record was not saved: {cause}"));
                sleep(STORE_PAUSE).await;
            }
        }
    }
}

impl acme::Keeper for Kept {
    async fn change<T: Send + 'static>(
        &self,
        change: impl Fn(&Site, &mut Managed) -> T + Send + Sync + 'static,
    ) -> Result<(T, u64), String> {
        let site = self.site;
        let changed = self.provisioner.change(move |registry| {
            let lease = registry.board().get(&site).ok_or(RegistryError::NotYours)?;
            let (mut managed, mut planned) = (lease.secrets.managed.clone(), Change::default());
            let result = change(&lease.site, &mut managed);
            if managed != lease.secrets.managed {
                lease.secrets.put_managed(site, &managed, &mut planned.batch);
            }
            Ok((planned, result))
        });
        changed.await.map(|(number, result)| (result, number))
    }

    /// An edge that stays behind does not stop the order, since the CA may well reach another.
    async fn await_edges(&self, change: u64) -> Result<(), String> {
        let give_up = Instant::now() + EDGE_PATIENCE;
        while self.provisioner.await_everywhere(change).await?.live == 0 {
            if Instant::now() > give_up {
                return Err("no edge is there to answer the challenge".into());
            }
            sleep(ROUND).await;
        }
        Ok(())
    }
}
