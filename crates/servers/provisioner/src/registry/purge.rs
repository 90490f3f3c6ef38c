//! Purges, and the keys that may make them.

use std::sync::Arc;

use protocol::feed::{Lease, Purges};
use protocol::provisioner::{ChangeDelegates, PurgeCache};
use secret::PublicKey;

use super::{Change, Held, Registry, RegistryError, held};
use crate::record::Annex;

const MAX_TARGETS: usize = 1000;
const MAX_TARGET_BYTES: usize = 8 << 10;
const MAX_DELEGATES: usize = 100;

impl Registry {
    pub(crate) fn purge(
        &self,
        caller: &PublicKey,
        call: &PurgeCache,
    ) -> Result<Change, RegistryError> {
        let lease = self.board.get(&call.site).filter(|lease| may_purge(lease, caller));
        let lease = lease.ok_or(RegistryError::NotYours)?;
        let oversized =
            call.targets.iter().any(|target| Purges::size_of(target) > MAX_TARGET_BYTES);
        if oversized || call.targets.len() > MAX_TARGETS {
            return Err(RegistryError::Limit("a purge has up to 1,000 targets of up to 8KiB each"));
        }
        let mut annex = held::annex(&lease);
        let purges = Arc::make_mut(&mut annex.purges);
        call.targets.iter().for_each(|target| purges.add(target.clone(), call.soft));
        purges.trim();
        Ok(replace(&lease, &annex))
    }

    /// Also returns the delegates that the site then has.
    pub(crate) fn change_delegates(
        &self,
        owner: &PublicKey,
        call: &ChangeDelegates,
    ) -> Result<(Change, Vec<PublicKey>), RegistryError> {
        let lease = self.board.get(&call.site).filter(|lease| lease.site.owner == *owner);
        let lease = lease.ok_or(RegistryError::NotYours)?;
        let mut annex = held::annex(&lease);
        if let Some(revoked) = call.revoke {
            let at = annex.delegates.iter().position(|key| *key == revoked);
            annex.delegates.remove(at.ok_or(RegistryError::NoDelegate(revoked))?);
        }
        annex.delegates.extend(call.add);
        if annex.delegates.len() > MAX_DELEGATES {
            return Err(RegistryError::Limit("a site has at most 100 purge keys; revoke one"));
        }
        let unchanged = annex.delegates == lease.secrets.annex.delegates;
        Ok((if unchanged { Change::default() } else { replace(&lease, &annex) }, annex.delegates))
    }
}

fn replace(lease: &Lease<Held>, annex: &Annex) -> Change {
    let mut change = Change::default();
    held::put_annex(lease.site.id(), &lease.secrets.keys, annex, &mut change.batch);
    change
}

pub(crate) fn may_purge(lease: &Lease<Held>, caller: &PublicKey) -> bool {
    lease.site.owner == *caller || lease.secrets.annex.delegates.contains(caller)
}
