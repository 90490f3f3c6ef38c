//! Replaces what a compromised edge may have held.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use notation::Format;
use protocol::feed::Lease;
use protocol::fleet::{Edge, Revocation};
use site::{Chain, SiteId};

use super::{Change, Held, Registry, RegistryError, held};
use crate::Provisioner;
use crate::fleet::Fleet;
use crate::record::Annex;
use crate::store::{Batch, Table};

/// Sites that were locked at the replica which took the order, each with the version that it had.
/// The first replica at which one is open does the rest.
type Overdue = BTreeMap<SiteId, u64>;

const OVERDUE: Format = Format::new("list of exposed sites", 1);
/// It is shorter than a site's id, so it is no site's annex.
const OVERDUE_KEY: &[u8] = b"exposed";
const STORE_PAUSE: Duration = Duration::from_secs(1);

impl Registry {
    /// Acts on each site that was ever placed on a revoked edge, and returns their number.
    pub(super) fn compromise(
        &self,
        fleet: &Fleet,
        what: &Revocation,
        batch: &mut Batch,
    ) -> Result<usize, RegistryError> {
        // An edge that came back under other labels may still have what it got before.
        let all = || fleet.edges.values().chain(&fleet.former);
        let named: Vec<&String> = all().filter(|it| what.covers(it)).map(|it| &it.name).collect();
        let edges: Vec<&Edge> = all().filter(|edge| named.contains(&&edge.name)).collect();
        let present = self.rows.iter().filter(|(_, row)| row.keys.is_some());
        let exposed: Overdue = present
            .filter(|(_, row)| edges.iter().any(|edge| fleet.ever_placed(&row.owner, &edge.labels)))
            .map(|(&id, row)| (id, row.version))
            .collect();
        let (count, mut all) = (exposed.len(), self.overdue()?);
        all.extend(exposed);
        self.replace_secrets(all, batch).map(|()| count)
    }

    /// Those that are still locked here are left for later.
    fn replace_secrets(&self, exposed: Overdue, batch: &mut Batch) -> Result<(), RegistryError> {
        let mut locked = Overdue::new();
        for (id, version) in exposed {
            match self.board.get(&id) {
                Some(lease) => self.replace(&lease, version, batch)?,
                None if self.is_present(&id) => drop(locked.insert(id, version)),
                None => {}
            }
        }
        match locked.is_empty() {
            true => batch.delete(Table::Annexes, OVERDUE_KEY),
            false => batch.put(Table::Annexes, OVERDUE_KEY, OVERDUE.encode(&locked)),
        }
        Ok(())
    }

    /// New managed keys, a new key for the edges, which also ends their tickets, and a notice for
    /// the owner of each key that was uploaded with a version up to `version`.
    fn replace(
        &self,
        lease: &Lease<Held>,
        version: u64,
        batch: &mut Batch,
    ) -> Result<(), RegistryError> {
        let (id, held, mut annex) = (lease.site.id(), &lease.secrets, held::annex(lease));
        // A rollback would bring back the keys of the version before.
        let before = self.record(id, None)?.and_then(|record| {
            let (site, _) = record.previous?;
            self.verify(site, &record.file_key).ok()
        });
        let versions = before.iter().chain([&*lease.site]).filter(|site| site.version <= version);
        let keys = versions.flat_map(|site| site.content.uploaded_chains()).map(Chain::key_id);
        (annex.purges, annex.exposed) = (Annex::new().purges, keys.collect());
        held::put_annex(id, &held.keys, &annex, batch);
        let replaced = |mut record: crate::managed::Managed| {
            record.replace_keys(true);
            record
        };
        held.put_managed(id, &replaced(held.managed.clone()), batch);
        if let Some(shared) = &held.share.group {
            shared.put(&replaced(shared.record.clone()), batch);
        }
        Ok(())
    }

    fn overdue(&self) -> Result<Overdue, RegistryError> {
        let stored = self.store.get(Table::Annexes, OVERDUE_KEY)?;
        Ok(stored.map(|stored| OVERDUE.decode(&stored)).transpose()?.unwrap_or_default())
    }

    fn is_present(&self, site: &SiteId) -> bool {
        self.rows.get(site).is_some_and(|row| row.keys.is_some())
    }

    /// It is empty unless an overdue site has been opened or removed.
    fn replace_overdue(&self) -> Result<Change, RegistryError> {
        let (overdue, mut change) = (self.overdue()?, Change::default());
        if overdue.keys().any(|id| self.board.get(id).is_some() || !self.is_present(id)) {
            self.replace_secrets(overdue, &mut change.batch)?;
        }
        Ok(change)
    }
}

impl Provisioner {
    pub(crate) async fn keep_replacing(self: Arc<Self>) -> Infallible {
        loop {
            let revision = self.board.revision();
            let replace = async {
                if self.with_registry(|it| Ok(!it.replace_overdue()?.batch.is_empty())).await? {
                    self.change(|registry| Ok((registry.replace_overdue()?, ()))).await?;
                }
                Ok::<(), String>(())
            };
            match replace.await {
                Ok(()) => self.board.changed_since(revision).await,
                Err(_) => tokio::time::sleep(STORE_PAUSE).await,
            }
        }
    }
}
