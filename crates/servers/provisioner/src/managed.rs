//! Managed certificates: finds the sites that have business with their CA, and keeps their records
//! under a key that only provisioners have. The `acme` crate does the rest.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use acme::Outcome;
/// If its key is lost, it starts again from the default.
pub(crate) use acme::Record as Managed;
use notation::log;
use protocol::feed::Lease;
use secret::PublicKey;
use site::{Site, SiteId};
use tokio::task::{Id, JoinSet};
use tokio::time::{Instant, sleep, timeout};

use crate::Provisioner;
use crate::registry::{Change, Held, RegistryError, Shared};

/// One record, as all replicas share it.
struct Kept {
    provisioner: Arc<Provisioner>,
    site: SiteId,
    /// If it is not the site's own record, but that of this group.
    group: Option<SiteId>,
}

const ROUND: Duration = Duration::from_millis(500);
const SITES_AT_ONCE: usize = 16;
/// So that one owner's slow CA does not hold up the others.
const SITES_OF_AN_OWNER: usize = 4;
/// How long a challenge waits for a first edge.
const EDGE_PATIENCE: Duration = Duration::from_secs(60);
const REMOVAL_PATIENCE: Duration = Duration::from_secs(60);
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
            for (lease, shared) in self.due() {
                let record = shared.as_ref().map_or(lease.site.id(), |shared| shared.id);
                let owner = lease.site.owner;
                if busy.len() < SITES_AT_ONCE
                    && busy.values().all(|job| job.0 != record)
                    && busy.values().filter(|job| job.1 == owner).count() < SITES_OF_AN_OWNER
                {
                    busy.insert(jobs.spawn(self.clone().tend(lease, shared)).id(), (record, owner));
                }
            }
        }
    }

    /// Each site that has business of its own, and each with the group that has some. No edge
    /// answers for a site that has lost its grant, so its orders would only use up the CA's limits.
    pub(crate) fn due(&self) -> Vec<(Lease<Held>, Option<Arc<Shared>>)> {
        let (now, fleet, mut due) = (self.clock.now(), self.fleet.borrow().clone(), Vec::new());
        self.board.look(|all| {
            for lease in all.values().filter(|lease| now < lease.end) {
                let held = &lease.secrets;
                let may_call = |record: &Managed| {
                    self.ungranted(&fleet, &lease.site).is_none() || record.is_revoking(now)
                };
                if held.managed.is_due_for(&held.applicant(&lease.site, now), now)
                    && may_call(&held.managed)
                {
                    due.push((lease.clone(), None));
                }
                let shared = held.share.group.iter().filter(|it| {
                    !it.group.has_expired(now)
                        && it.record.is_due(it.group.site(), now)
                        && may_call(&it.record)
                });
                due.extend(shared.map(|shared| (lease.clone(), Some(shared.clone()))));
            }
        });
        due
    }

    /// A slow CA must not hold up the end of service, so the removal comes first.
    pub(crate) async fn revoke_once_gone(&self, mut lease: Lease<Held>) -> Result<usize, String> {
        if !lease.secrets.managed.has_valid(self.clock.now()) {
            return Ok(0);
        }
        let removal = async {
            loop {
                let revision = self.board.revision();
                let Some(newer) = self.board.get(&lease.site.id()) else { return };
                lease = newer;
                self.board.changed_since(revision).await;
            }
        };
        timeout(REMOVAL_PATIENCE, removal).await.or(Err("the site was not removed in time"))?;
        acme::revoke_all(&lease.secrets.managed, &self.outside()).await
    }

    fn outside(&self) -> acme::Outside {
        acme::Outside { clock: self.clock.clone(), networks: self.settings.acme_networks.clone() }
    }

    async fn tend(self: Arc<Self>, lease: Lease<Held>, shared: Option<Arc<Shared>>) {
        let (site, outside) = (lease.site.id(), self.outside());
        let (applicant, who) = match &shared {
            Some(shared) => (shared.group.applicant(), format!("the group of site {site}")),
            None => {
                (lease.secrets.applicant(&lease.site, self.clock.now()), format!("site {site}"))
            }
        };
        let kept = Kept { provisioner: self, site, group: shared.as_ref().map(|it| it.id) };
        let say = |what: &str| log(format!("provisioner: {who}: {what}"));
        match acme::tend(&kept, applicant, &outside).await {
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
        let (id, group) = (self.site, self.group);
        let changed = self.provisioner.change(move |registry| {
            let lease = registry.board().get(&id).ok_or(RegistryError::NotYours)?;
            let held = &lease.secrets;
            let shared = held.share.group.as_ref().filter(|shared| Some(shared.id) == group);
            let (site, old) = match shared {
                Some(shared) => (shared.group.site(), &shared.record),
                None if group.is_none() => (&**lease.site, &held.managed),
                None => return Err(RegistryError::Unknown("such group any more".into())),
            };
            let (mut record, mut planned) = (old.clone(), Change::default());
            let result = change(site, &mut record);
            match shared {
                _ if record == *old => {}
                Some(shared) => shared.put(&record, &mut planned.batch),
                None => held.put_managed(id, &record, &mut planned.batch),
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
