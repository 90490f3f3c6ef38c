//! An edge's processes, by its `tenancy`: one conclave for all owners, a keyserver for each inside
//! it, or a conclave for each behind a router.
//!
//! The edge's own conclave always runs. It is what the fleet sees, also while it holds no site.
//! `roster` learns which owners are placed here, and `conclaves` runs theirs.

mod conclaves;
mod roster;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use conclaves::Conclaves;
use edge::Tenancy;
use manifest::Role;
use protocol::tenancy::Scope;
use roster::{Placement, Rosters};
use secret::PublicKey;
use tokio::time::{Instant, timeout_at};

use crate::failure::Failure;
use crate::front::Front;
use crate::host::{GRACE, Host, failure_of};
use crate::members::{self, Listeners};
use crate::output::log;
use crate::state::State;

pub(crate) struct Tenants {
    host: Arc<Host>,
    state: State,
    /// The edge's own conclave.
    front: Front,
    settings: edge::Settings,
    keyserver: keyserver::Settings,
    rosters: Rosters,
    owners: BTreeMap<PublicKey, Placement>,
    conclaves: Option<Conclaves>,
}

/// How long an owner's processes may take to start before the others go on without them. A
/// provisioner waits a little longer.
const SLOWEST_START: Duration = Duration::from_secs(15);

impl Tenants {
    /// Returns once the owners that a provisioner names are served.
    pub(crate) async fn start(
        host: Arc<Host>,
        state: &State,
        listeners: Listeners,
        settings: edge::Settings,
        keyserver: keyserver::Settings,
    ) -> Result<Self, Failure> {
        let mut rosters = Rosters::follow(&keyserver, &host.timing.clock);
        rosters.first().await;
        let owners = rosters.placements(&BTreeMap::new(), settings.limits.owners);
        let (front, conclaves) = if settings.tenancy == Tenancy::Conclave {
            let (conclaves, inner) = Conclaves::new(listeners)?;
            let own = conclaves.inner_settings(&settings);
            (Front::launch(&host, None, inner, own, Vec::new(), &keyserver).await?, Some(conclaves))
        } else {
            let (folder, named) = (state.cache_folder(&settings), owners.keys().copied().collect());
            (
                Front::launch(&host, folder, listeners, settings.clone(), named, &keyserver)
                    .await?,
                None,
            )
        };
        let (state, none) = (state.clone(), BTreeMap::new());
        let mut this =
            Self { host, state, front, settings, keyserver, rosters, owners: none, conclaves };
        let started = this.place(owners).await?;
        this.front.conclave.ready().await?;
        this.settle(&started).await;
        if let Some(conclaves) = &mut this.conclaves {
            conclaves.open(&this.settings)?;
        }
        Ok(this)
    }

    /// Those that visitors and the operator come to.
    pub(crate) fn listeners(&self) -> &Listeners {
        self.conclaves.as_ref().map_or(&self.front.listeners, Conclaves::listeners)
    }

    /// Waits for a change in who is placed here, for [`Self::follow`] to apply. It may be dropped.
    pub(crate) async fn news(&mut self) -> Result<(), Failure> {
        tokio::select! {
            () = self.rosters.news() => Ok(()),
            failure = failure_of(&self.front.conclave) => Err(failure),
        }
    }

    pub(crate) async fn follow(&mut self) -> Result<(), Failure> {
        let owners = self.rosters.placements(&self.owners, self.settings.limits.owners);
        let started = self.place(owners).await;
        // Also after a failure, which must not keep every change in the fleet waiting.
        self.settle(started.as_deref().unwrap_or_default()).await;
        started.map(drop)
    }

    pub(crate) async fn reload(
        &mut self,
        mut settings: edge::Settings,
        keyserver: keyserver::Settings,
    ) -> Result<(), Failure> {
        if settings.tenancy != self.settings.tenancy {
            return Err(Failure::new("`tenancy` changes only with a restart"));
        }
        Front::keep_addresses(&mut settings, &self.settings);
        if keyserver != self.keyserver {
            self.rosters.replace(&keyserver, &self.host.timing.clock);
        }
        (self.settings, self.keyserver) = (settings, keyserver);
        self.follow().await
    }

    pub(crate) async fn stop(self) -> Result<(), Failure> {
        drop(self.rosters);
        match self.conclaves {
            Some(conclaves) => conclaves.stop(self.front).await,
            None => self.front.stop().await,
        }
    }

    /// Starts, sets up and stops owners' processes, and returns the owners who are new.
    async fn place(
        &mut self,
        owners: BTreeMap<PublicKey, Placement>,
    ) -> Result<Vec<PublicKey>, Failure> {
        let before = std::mem::replace(&mut self.owners, owners);
        let gone = before.keys().filter(|owner| !self.owners.contains_key(owner));
        let keyservers = self.owners.iter().map(|(&owner, placement)| {
            let join =
                protocol::fleet::Join { scope: Scope::Owner(owner), ..self.keyserver.join.clone() };
            let sources = placement.sources.clone();
            let networks = self.settings.origin_networks.as_deref().map(<[_]>::to_vec);
            (owner, placement, keyserver::Settings { sources, join, networks })
        });
        let (host, front) = (&self.host, &mut self.front);
        if let Some(conclaves) = &mut self.conclaves {
            let own = conclaves.inner_settings(&self.settings);
            gone.for_each(|owner| conclaves.dismiss(owner));
            for (owner, placement, keyserver) in keyservers {
                let folder =
                    self.state.cache_folder(&own).map(|it| edge::owner_folder(&it, &owner));
                let settings = edge::Settings { tenancy: Tenancy::Shared, ..own.clone() };
                let order = conclaves::Order { settings, keyserver, folder };
                let set = conclaves.set(host, owner, placement.grants.clone(), order);
                set.unwrap_or_else(|failure| log(format!("{owner} gets no conclave: {failure}")));
            }
            conclaves.route(&self.settings);
            front.reload(host, own, &self.keyserver).await?;
        } else {
            for (owner, _, keyserver) in keyservers {
                let setup = host.timing.add_to(members::setup(&keyserver, Vec::new(), Vec::new()));
                front.conclave.set_extra(Role::Keyserver, owner.to_string(), setup).await?;
            }
            front.owners = self.owners.keys().copied().collect();
            front.reload(host, self.settings.clone(), &self.keyserver).await?;
            for owner in gone {
                front.conclave.dismiss(Role::Keyserver, owner.to_string(), GRACE).await?;
            }
        }
        self.clear_old_caches();
        Ok(self.owners.keys().filter(|owner| !before.contains_key(owner)).copied().collect())
    }

    /// Waits for these owners' processes, and then lets the provisioners know.
    async fn settle(&mut self, started: &[PublicKey]) {
        let deadline = Instant::now() + SLOWEST_START;
        for owner in started {
            let ready = async {
                match &self.conclaves {
                    Some(conclaves) => conclaves.ready(owner).await,
                    None => {
                        self.front.conclave.extra_ready(Role::Keyserver, owner.to_string()).await
                    }
                }
            };
            if timeout_at(deadline, ready).await.is_err() {
                log(format!("the processes of {owner} are not ready yet; the others do not wait"));
            }
        }
        self.rosters.acknowledge();
    }

    /// Only once every provisioner has been heard, since a silent one's owners may come back.
    fn clear_old_caches(&self) {
        let folder =
            self.state.cache_folder(&self.settings).filter(|_| self.rosters.are_all_heard());
        let entries = folder.and_then(|folder| std::fs::read_dir(folder).ok());
        for entry in entries.into_iter().flatten().flatten() {
            let owner = entry.file_name().to_str().and_then(edge::folder_owner);
            if owner.is_some_and(|owner| !self.owners.contains_key(&owner)) {
                tokio::task::spawn_blocking(move || std::fs::remove_dir_all(entry.path()));
            }
        }
    }
}
