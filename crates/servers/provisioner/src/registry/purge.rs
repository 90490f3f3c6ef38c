//! Purges, and the keys that may make them.

use std::sync::Arc;

use protocol::feed::{Lease, Purges};
use protocol::provisioner::{ChangeDelegates, PurgeCache};
use secret::{Key, PublicKey};
use site::SiteId;

use super::{Held, Registry, RegistryError};
use crate::record::PurgeRecord;
use crate::store::{Batch, Table};

const MAX_TARGETS: usize = 1000;
const MAX_TARGET_BYTES: usize = 8 << 10;
const MAX_DELEGATES: usize = 100;

impl Registry {
    /// Returns the revision that holds the purge.
    pub(crate) fn purge(
        &mut self,
        caller: &PublicKey,
        call: PurgeCache,
    ) -> Result<u64, RegistryError> {
        let lease = self.board.get(&call.site).filter(|lease| may_purge(lease, caller));
        let lease = lease.ok_or(RegistryError::NotYours)?;
        let oversized =
            call.targets.iter().any(|target| Purges::size_of(target) > MAX_TARGET_BYTES);
        if oversized || call.targets.len() > MAX_TARGETS {
            return Err(RegistryError::Limit("a purge has up to 1,000 targets of up to 8KiB each"));
        }
        let mut purges = Purges::clone(&lease.purges);
        call.targets.into_iter().for_each(|target| purges.add(target, call.soft));
        purges.trim();
        self.save_purges(Lease { purges: Arc::new(purges), ..lease })
    }

    /// Returns the delegates that the site then has.
    pub(crate) fn change_delegates(
        &mut self,
        owner: &PublicKey,
        call: ChangeDelegates,
    ) -> Result<Vec<PublicKey>, RegistryError> {
        let lease = self.board.get(&call.site).filter(|lease| lease.site.owner == *owner);
        let lease = lease.ok_or(RegistryError::NotYours)?;
        let mut delegates = lease.secrets.delegates.clone();
        if let Some(revoked) = call.revoke {
            let at = delegates.iter().position(|key| *key == revoked);
            delegates.remove(at.ok_or(RegistryError::NoDelegate(revoked))?);
        }
        delegates.extend(call.add);
        if delegates.len() > MAX_DELEGATES {
            return Err(RegistryError::Limit("a site has at most 100 purge keys; revoke one"));
        }
        if delegates != lease.secrets.delegates {
            let held = Held { delegates: delegates.clone(), ..Held::clone(&lease.secrets) };
            self.save_purges(Lease { secrets: Arc::new(held), ..lease })?;
        }
        Ok(delegates)
    }

    /// If the stored log is gone or damaged, a new one goes into `batch`. Its new epoch changes the
    /// cache's key, so that nothing which the lost log had purged can be read again.
    pub(super) fn load_purges(
        &self,
        id: SiteId,
        record_key: &Key,
        batch: &mut Batch,
    ) -> Result<PurgeRecord, RegistryError> {
        let stored = self.store.get(Table::Purges, id.as_bytes())?;
        if let Some(record) =
            stored.and_then(|stored| PurgeRecord::decrypt(id, record_key, &stored))
        {
            return Ok(record);
        }
        let purges =
            Arc::new(Purges { epoch: u64::from_be_bytes(secret::random()), ..Purges::default() });
        let record = PurgeRecord { purges, delegates: Vec::new() };
        batch.put(Table::Purges, id.as_bytes(), record.encrypt(id, record_key));
        Ok(record)
    }

    fn save_purges(&mut self, lease: Lease<Held>) -> Result<u64, RegistryError> {
        let (id, mut batch) = (lease.site.id(), Batch::default());
        let record =
            PurgeRecord { purges: lease.purges, delegates: lease.secrets.delegates.clone() };
        batch.put(Table::Purges, id.as_bytes(), record.encrypt(id, &lease.secrets.record_key));
        self.store.commit(batch)?;
        Ok(self.board.post(|posted| {
            if let Some(posted) = posted.get_mut(&id) {
                (posted.purges, posted.secrets) = (record.purges, lease.secrets);
            }
        }))
    }
}

pub(crate) fn may_purge(lease: &Lease<Held>, caller: &PublicKey) -> bool {
    lease.site.owner == *caller || lease.secrets.delegates.contains(caller)
}
