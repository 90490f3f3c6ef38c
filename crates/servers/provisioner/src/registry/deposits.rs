//! Owners' deposits in the store. Each is two rows, under the public key of its handle: the deposit
//! itself, and its mark, which changes with every commit of a volume.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use channel::{Admitted, AttestedPeer};
use clock::Time;
use notation::{Format, Size};
use parking_lot::Mutex;
use protocol::deposit::{
    Anchored, Deposit, DepositId, Intent, MAX_MARK, MAX_SECRET, Put, StoreKeys, Swap, Terms,
};
use secret::{Digest, PublicKey, Secret};
use serde::{Deserialize, Serialize};
use tee::Policy;

use super::{Change, Registry, RegistryError};
use crate::record::Cipher;
use crate::store::{Batch, Table};

/// By handle. Clones share one map, which can be read while the registry is busy.
#[derive(Clone, Debug, Default)]
pub(crate) struct Deposits(Arc<Mutex<HashMap<PublicKey, Known>>>);

#[derive(Clone, Debug)]
pub(crate) struct Known {
    pub(crate) head: Head,
    /// Nothing while this replica lacks the keys.
    pub(crate) open: Option<Arc<Open>>,
    anchor: Versioned<Anchored>,
}

/// The part of a row that is in the clear.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Head {
    id: DepositId,
    pub(crate) owner: PublicKey,
    keys: Digest,
    version: u64,
    bytes: u64,
}

#[derive(Debug)]
pub(crate) struct Open {
    pub(crate) policy: Policy,
    deposit: Deposit,
    keys: StoreKeys,
}

/// A replica never goes back to a lower version than it has seen.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    value: T,
}

const ROW: Format = Format::new("deposit's row", 1);
const DEPOSIT: Cipher = Cipher(Format::new("deposit", 1), "phoenix deposit");
const MARK: Cipher = Cipher(Format::new("deposit's mark", 1), "phoenix deposit mark");
const KEYS: Format = Format::new("deposit's keys", 1);
const SEAL: &str = "deposit keys";
const MAX_DEPOSITS: usize = 10_000;
const MAX_BYTES: Size = Size::mib(128);

impl Deposits {
    pub(crate) fn get(&self, handle: &PublicKey) -> Option<Known> {
        self.0.lock().get(handle).cloned()
    }

    pub(crate) fn of(&self, owner: &PublicKey) -> Vec<DepositId> {
        self.0.lock().values().filter(|it| it.head.owner == *owner).map(|it| it.head.id).collect()
    }

    pub(crate) fn locked(&self) -> Vec<PublicKey> {
        self.0
            .lock()
            .iter()
            .filter(|(_, it)| it.open.is_none())
            .map(|(&handle, _)| handle)
            .collect()
    }

    /// Whether any deposit's policy accepts this provisioner.
    pub(crate) fn accept(&self, replica: &AttestedPeer, now: Time) -> bool {
        let all = self.0.lock();
        all.values().flat_map(|it| &it.open).any(|open| replica.admit(&open.policy, now).is_ok())
    }
}

impl Known {
    pub(crate) fn anchored(&self) -> Anchored {
        self.anchor.value.clone()
    }

    fn put_anchor(&self, handle: &PublicKey, keys: &StoreKeys, value: Anchored, batch: &mut Batch) {
        if value != self.anchor.value {
            let anchor = Versioned { version: self.anchor.version.saturating_add(1), value };
            batch.put(Table::Marks, &handle.0, MARK.encrypt(&keys.mark, &handle.0, &anchor));
        }
    }
}

impl Open {
    pub(crate) fn release(&self, _to: &Admitted) -> Deposit {
        self.deposit.clone()
    }

    pub(crate) fn share(&self, _with: &Admitted) -> StoreKeys {
        self.keys.clone()
    }
}

impl Registry {
    /// The first half of a [`Put`]: checks it, and keeps its keys before any commit needs them.
    pub(crate) fn unlock_deposit(
        &mut self,
        caller: &PublicKey,
        put: &Put,
    ) -> Result<(), RegistryError> {
        self.head_of(caller, put)?;
        self.keep_deposit_keys(put.id.handle().public_key(), put.keys.clone())
    }

    pub(crate) fn put_deposit(
        &self,
        caller: &PublicKey,
        put: &Put,
    ) -> Result<Change, RegistryError> {
        let (handle, head) = (put.id.handle().public_key(), self.head_of(caller, put)?);
        let fresh = || Known { head: head.clone(), open: None, anchor: Versioned::default() };
        let (known, mut change) =
            (self.deposits.get(&handle).unwrap_or_else(fresh), Change::default());
        if known.head.owner != *caller
            || known.open.as_ref().is_none_or(|it| it.deposit != put.deposit)
        {
            let record = Versioned { version: head.version, value: &put.deposit };
            let record = Bytes::from(DEPOSIT.encrypt(&put.keys.record, &handle.0, &record));
            change.batch.put(Table::Deposits, &handle.0, ROW.encode(&(head, record)));
        }
        // A locked deposit's mark is still in the store, and these keys can read it.
        let known = Known { anchor: self.newest_anchor(&handle, &put.keys)?, ..known };
        let mut anchored = known.anchored();
        if put.intent != Intent::Renew {
            anchored.accepts = put.intent == Intent::Accept;
        }
        known.put_anchor(&handle, &put.keys, anchored, &mut change.batch);
        Ok(change)
    }

    pub(crate) fn swap_mark(
        &self,
        handle: &PublicKey,
        Swap { old, new }: &Swap,
        _by: &Admitted,
    ) -> Result<(Change, bool), RegistryError> {
        let (known, mut change) = (self.deposits.get(handle), Change::default());
        let Some((known, open)) = known.as_ref().and_then(|it| Some((it, it.open.as_ref()?)))
        else {
            return Err(RegistryError::Unknown("such deposit".into()));
        };
        if new.len() > MAX_MARK {
            return Err(RegistryError::Limit("a mark has at most 256 bytes"));
        }
        let found = &known.anchor.value.mark;
        if found == old {
            let anchored = Anchored { mark: Some(new.clone()), accepts: false };
            known.put_anchor(handle, &open.keys, anchored, &mut change.batch);
        }
        Ok((change, found == old || found.as_ref() == Some(new)))
    }

    /// Takes keys from a replica that the deposit's own policy accepts.
    pub(crate) fn adopt_deposits(
        &mut self,
        offered: Vec<(PublicKey, StoreKeys)>,
        giver: &AttestedPeer,
        now: Time,
    ) -> Result<(), RegistryError> {
        for (handle, keys) in offered {
            let Some((head, record)) = self.deposit_row(&handle)? else { continue };
            let opened = open(&handle, &head, &record, &keys);
            if opened.is_some_and(|open| giver.admit(&open.policy, now).is_ok()) {
                self.keep_deposit_keys(handle, keys)?;
            }
        }
        Ok(())
    }

    /// When an owner's key is replaced.
    pub(super) fn hand_over_deposits(
        &self,
        owner: &PublicKey,
        heir: PublicKey,
        batch: &mut Batch,
    ) -> Result<(), RegistryError> {
        for handle in self.deposits.of(owner).iter().map(|id| id.handle().public_key()) {
            if let Some((head, record)) = self.deposit_row(&handle)? {
                batch.put(
                    Table::Deposits,
                    &handle.0,
                    ROW.encode(&(Head { owner: heir, ..head }, record)),
                );
            }
        }
        Ok(())
    }

    /// Reads back the rows of these tables and keys, and passes over those that are not deposits'.
    pub(super) fn read_deposits(
        &mut self,
        touched: Vec<(Table, Bytes)>,
    ) -> Result<(), RegistryError> {
        for (table, key) in touched {
            let Ok(handle) = key[..].try_into().map(PublicKey) else { continue };
            let old = self.deposits.get(&handle);
            let mut known = match table {
                Table::Deposits => self.read_deposit(&handle, old)?,
                _ => old,
            };
            if let Some(Known { open: Some(open), anchor, .. }) = &mut known {
                *anchor = self.newest_anchor(&handle, &open.keys)?;
            }
            self.deposits.0.lock().extend(known.map(|known| (handle, known)));
        }
        Ok(())
    }

    /// What was `old` stays if the row is gone or older. A newer row that does not open locks it.
    fn read_deposit(
        &mut self,
        handle: &PublicKey,
        old: Option<Known>,
    ) -> Result<Option<Known>, RegistryError> {
        let newer =
            |(head, _): &(Head, _)| old.as_ref().is_none_or(|old| head.version >= old.head.version);
        let Some((head, record)) = self.deposit_row(handle)?.filter(newer) else { return Ok(old) };
        let keys =
            self.deposit_keys.get(&head.keys).cloned().or(self.unseal_deposit_keys(&head.keys)?);
        let open = keys.and_then(|keys| open(handle, &head, &record, &keys)).map(Arc::new);
        let Some(old) = old else {
            return Ok(Some(Known { head, open, anchor: Versioned::default() }));
        };
        if old.head.keys != head.keys && open.is_some() {
            self.deposit_keys.remove(&old.head.keys);
            let mut superseded = Batch::default();
            superseded.delete(Table::Own, &old.head.keys.0);
            self.store.commit(superseded)?;
        }
        Ok(Some(Known { head, open, anchor: old.anchor }))
    }

    fn newest_anchor(
        &self,
        handle: &PublicKey,
        keys: &StoreKeys,
    ) -> Result<Versioned<Anchored>, RegistryError> {
        let seen = self.deposits.get(handle).map(|known| known.anchor).unwrap_or_default();
        let stored = self.store.get(Table::Marks, &handle.0)?;
        let stored = stored.and_then(|it| MARK.decrypt::<Versioned<_>>(&keys.mark, &handle.0, &it));
        Ok(stored.filter(|stored| stored.version > seen.version).unwrap_or(seen))
    }

    /// A damaged row is as good as none. Its owner's next put replaces it.
    fn deposit_row(&self, handle: &PublicKey) -> Result<Option<(Head, Bytes)>, RegistryError> {
        match self.store.get(Table::Deposits, &handle.0)?.map(|row| ROW.decode(&row)) {
            Some(Err(newer @ notation::FormatError::Version { .. })) => Err(newer.into()),
            row => Ok(row.and_then(Result::ok)),
        }
    }

    /// The head of the row that `put` would write, if it may.
    fn head_of(&self, caller: &PublicKey, put: &Put) -> Result<Head, RegistryError> {
        let (id, keys) = (put.id, put.keys.name());
        let signed = put.deposit.verify(&id);
        let signed = signed.filter(|(terms, _)| terms.owner == *caller && terms.keys == keys);
        let (_, secret) =
            signed.ok_or(RegistryError::Limit("the deposit is not signed for you"))?;
        let (all, bytes) = (self.deposits.0.lock(), secret.expose().len() as u64);
        let known = all.get(&id.handle().public_key());
        let others = all.values().filter(|it| it.head.owner == *caller && it.head.id != id);
        if known.is_none() && put.intent == Intent::Renew {
            return Err(RegistryError::Limit(
                "it does not know this volume; if it is yours and the provisioner's store was \
                 lost, run `phoenix volume accept`",
            ));
        } else if bytes > MAX_SECRET.0 {
            return Err(RegistryError::Limit("a deposit has at most 4MiB"));
        } else if others.clone().count() >= MAX_DEPOSITS
            || others.fold(bytes, |sum, it| sum.saturating_add(it.head.bytes)) > MAX_BYTES.0
        {
            return Err(RegistryError::Limit(
                "an owner has at most 10,000 deposits, of 128MiB in all",
            ));
        }
        let version = known.map_or(Some(1), |known| known.head.version.checked_add(1));
        let version = version.ok_or(RegistryError::Limit("the deposit's row was tampered with"))?;
        Ok(Head { id, owner: *caller, keys, version, bytes })
    }

    fn keep_deposit_keys(
        &mut self,
        handle: PublicKey,
        keys: StoreKeys,
    ) -> Result<(), RegistryError> {
        let name = keys.name();
        if let (Some(sealing_key), None) = (&self.sealing_key, self.unseal_deposit_keys(&name)?) {
            let (plain, mut batch) = (Secret::new(KEYS.encode(&keys)), Batch::default());
            batch.put(Table::Own, &name.0, tee::seal(sealing_key, SEAL, plain.expose()));
            self.store.commit(batch)?;
        }
        self.deposit_keys.insert(name, keys);
        self.read_deposits(vec![(Table::Deposits, Bytes::copy_from_slice(&handle.0))])
    }

    fn unseal_deposit_keys(&self, name: &Digest) -> Result<Option<StoreKeys>, RegistryError> {
        let sealed = self.store.get(Table::Own, &name.0)?.zip(self.sealing_key.as_ref());
        let plain = sealed.and_then(|(sealed, key)| tee::unseal(key, SEAL, &sealed).ok());
        Ok(plain.and_then(|plain| KEYS.decode(plain.expose()).ok()))
    }
}

/// The host can edit the head, so all of it that matters is checked against what is signed.
fn open(handle: &PublicKey, head: &Head, record: &[u8], keys: &StoreKeys) -> Option<Open> {
    let record: Versioned<Deposit> = DEPOSIT.decrypt(&keys.record, &handle.0, record)?;
    let (Terms { policy, keys: name, .. }, _) = record.value.verify(&head.id)?;
    let sound = (record.version, name, name) == (head.version, head.keys, keys.name())
        && head.id.handle().public_key() == *handle;
    sound.then(|| Open { policy, deposit: record.value, keys: keys.clone() })
}
