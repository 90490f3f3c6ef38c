//! The store, opened: sites on the board, and the operator's decisions.
//!
//! Every change takes the same two steps. A function in [`push`], [`purge`] or [`orders`] reads the
//! registry and returns a [`Change`]. Once that is committed, here or by another replica,
//! [`Registry::apply`] stores it and reads back what it touched.

mod compromise;
mod deposits;
mod held;
mod orders;
mod purge;
mod push;
mod sharing;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use channel::AttestedPeer;
use clock::{Clock, Time};
pub(crate) use deposits::{Deposits, Open};
pub(crate) use held::Held;
use notation::{Domain, FormatError};
use protocol::feed::{Board, Lease};
pub(crate) use purge::may_purge;
use secret::{Digest, Key, PublicKey, Signer};
pub(crate) use sharing::Shared;
use site::{File, Files, SignedSite, SiteError, SiteId, VerifiedSite};
use tokio::sync::watch;

use crate::etcd::EtcdError;
use crate::fleet::{ENTRY, Fleet};
use crate::record::{self, ANNEX, Annex, MANAGED, ROW, Row, SiteKeys};
use crate::store::{Batch, Position, Store, StoreError, Table};

#[derive(Debug)]
pub(crate) struct Registry {
    store: Store,
    clock: Clock,
    sealing_key: Option<Key>,
    /// The owners whose machine this is. They need no admission, and have every domain.
    residents: Vec<PublicKey>,
    /// Without their ciphertext.
    rows: HashMap<SiteId, Row>,
    keys: HashMap<Digest, SiteKeys>,
    /// Decrypted, by the name under which each is stored.
    files: std::cell::RefCell<Files>,
    board: Arc<Board<Held>>,
    pub(crate) deposits: Deposits,
    deposit_keys: HashMap<Digest, protocol::deposit::StoreKeys>,
    pub(crate) fleet: watch::Sender<Arc<Fleet>>,
    /// The one under which the board's readers have looked at every site.
    posted_fleet: Arc<Fleet>,
    /// The sites whose keys this replica lacks, with their owners.
    pub(crate) locked: watch::Sender<HashMap<SiteId, PublicKey>>,
    /// The sites that their owners have removed, each with its last version.
    pub(crate) retracted: watch::Sender<HashMap<SiteId, u64>>,
    pub(crate) position: watch::Sender<Position>,
}

/// Writes for all replicas, and the keys that this one must keep to read them.
#[derive(Default)]
pub(crate) struct Change {
    pub(crate) batch: Batch,
    pub(crate) keys: Vec<SiteKeys>,
}

#[derive(Debug, thiserror::Error)]
pub enum RegistryError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Etcd(#[from] EtcdError),
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error(transparent)]
    Site(#[from] SiteError),
    #[error("the site belongs to another owner, or is not known")]
    NotYours,
    #[error("version {pushed} of {name:?} is not newer than version {known}")]
    Outdated { name: String, pushed: u64, known: u64 },
    #[error("the site {0:?} is in the push twice")]
    Repeated(String),
    #[error("the keys pushed with {0:?} are not those of its certificates")]
    Keys(String),
    #[error("the domain {0} belongs to another site")]
    DomainTaken(Domain),
    #[error("the operator has not granted you {0}")]
    NotGranted(Domain),
    #[error("the operator allows you {0} sites")]
    Quota(usize),
    #[error("{0} is not a purge key of this site")]
    NoDelegate(PublicKey),
    #[error("there is no {0}")]
    Unknown(String),
    #[error("{0}")]
    Limit(&'static str),
}

const IDENTITY: &str = "identity key";

impl Registry {
    /// Opens each record whose seal still works. The others wait for a replica or their owner.
    pub(crate) fn open(
        folder: &Path,
        sealing_key: Option<Key>,
        residents: Vec<PublicKey>,
        clock: Clock,
    ) -> Result<Self, RegistryError> {
        let store = Store::open(&folder.join("store.redb"))?;
        let mut keys = HashMap::new();
        store.scan(Table::Seals, &[], |_, sealed| {
            let opened = sealing_key.as_ref().and_then(|key| SiteKeys::unseal(key, sealed));
            keys.extend(opened.map(|keys| (keys.name(), keys)));
            true
        })?;
        let sites = store.keys(Table::Sites)?.iter().filter_map(|key| site_id(key)).collect();
        let mut registry = Self {
            position: watch::Sender::new(store.position()??),
            store,
            clock,
            sealing_key,
            residents,
            rows: HashMap::new(),
            keys,
            files: Default::default(),
            board: Board::new(),
            deposits: Deposits::default(),
            deposit_keys: HashMap::new(),
            fleet: watch::Sender::default(),
            posted_fleet: Arc::default(),
            locked: watch::Sender::default(),
            retracted: watch::Sender::default(),
        };
        registry.read_fleet()?;
        registry.read_sites(sites)?;
        let deposits = registry.store.keys(Table::Deposits)?;
        registry.read_deposits(deposits.into_iter().map(|key| (Table::Deposits, key)).collect())?;
        Ok(registry)
    }

    pub(crate) fn board(&self) -> &Arc<Board<Held>> {
        &self.board
    }

    pub(crate) fn position(&self) -> Position {
        *self.position.borrow()
    }

    /// The key that a policy can pin. It lasts as long as its seal.
    pub(crate) fn identity(&self) -> Result<Signer, StoreError> {
        let Some(sealing_key) = &self.sealing_key else { return Ok(Signer::generate()) };
        let sealed = self.store.get(Table::Own, IDENTITY.as_bytes())?;
        let unsealed = sealed.and_then(|sealed| tee::unseal(sealing_key, IDENTITY, &sealed).ok());
        if let Some(seed) = unsealed.and_then(|seed| Key::try_from(seed).ok()) {
            return Ok(Signer::from_seed(&seed));
        }
        let (seed, mut batch) = (Key::generate(), Batch::default());
        batch.put(Table::Own, IDENTITY.as_bytes(), tee::seal(sealing_key, IDENTITY, seed.expose()));
        self.store.commit(batch)?;
        Ok(Signer::from_seed(&seed))
    }

    /// Stores a committed batch, and posts what it changes. Another replica's batch came through
    /// the operator's hands, so it can neither write local tables nor lower a site's version.
    pub(crate) fn apply(
        &mut self,
        mut batch: Batch,
        position: Position,
    ) -> Result<(), RegistryError> {
        self.store.complete(&mut batch)?;
        let lowers = |table, key: &[u8], value: Option<&[u8]>| {
            let known =
                site_id(key).and_then(|id| self.rows.get(&id)).filter(|_| table == Table::Sites);
            let version =
                || value.and_then(|row| ROW.decode::<Row>(row).ok()).map(|row| row.version);
            known.is_some_and(|known| version() < Some(known.version))
        };
        batch.retain(|table, key, value| table.is_shared() && !lowers(table, key, value));
        let (mut sites, mut fleet, mut deposits) = (HashSet::new(), false, Vec::new());
        for (table, key) in batch.keys() {
            match (table, site_id(key)) {
                (Table::Fleet, _) => fleet = true,
                (Table::Deposits | Table::Marks, _) => deposits.push((table, key.to_vec().into())),
                (Table::Files, Some(name)) => drop(self.files.get_mut().remove(&name.0)),
                (_, site) => sites.extend(site),
            }
        }
        // A volume's commit must not wake every keyserver.
        let only_deposits = !deposits.is_empty() && deposits.len() == batch.keys().count();
        batch.set_position(position);
        self.store.commit(batch)?;
        if fleet {
            self.read_fleet()?;
        }
        let read = if only_deposits { Ok(()) } else { self.read_sites(sites) };
        let read = read.and(self.read_deposits(deposits));
        self.position.send_replace(position);
        read
    }

    pub(crate) fn snapshot(&self) -> Result<Batch, RegistryError> {
        Ok(self.store.snapshot()?)
    }

    /// Keeps keys, sealed where the platform can seal.
    pub(crate) fn remember(&mut self, keys: Vec<SiteKeys>) -> Result<(), RegistryError> {
        let mut batch = Batch::default();
        for (keys, sealing_key) in keys.iter().zip(self.sealing_key.iter().cycle()) {
            batch.put(Table::Seals, &keys.name().0, keys.seal(sealing_key));
        }
        self.store.commit(batch)?;
        self.keys.extend(keys.into_iter().map(|keys| (keys.name(), keys)));
        Ok(())
    }

    /// Takes keys from a replica that the site's own policy accepts. Any other could have made up
    /// both the record and its keys.
    pub(crate) fn adopt(
        &mut self,
        offered: Vec<(SiteId, SiteKeys)>,
        giver: &AttestedPeer,
        now: Time,
    ) -> Result<(), RegistryError> {
        let (mut sites, mut taken) = (HashSet::new(), Vec::new());
        for (id, keys) in
            offered.into_iter().filter(|(_, keys)| !self.keys.contains_key(&keys.name()))
        {
            let row = self.row(id)?.filter(|row| row.keys == Some(keys.name()));
            let lease = row.map(|row| self.lease(id, &row, &keys)).transpose()?.flatten();
            if lease.is_some_and(|lease| giver.admit(&lease.site.policy, now).is_ok()) {
                sites.insert(id);
                taken.push(keys);
            }
        }
        if sites.is_empty() {
            return Ok(());
        }
        self.remember(taken)?;
        self.read_sites(sites)
    }

    fn read_fleet(&mut self) -> Result<(), RegistryError> {
        let (mut fleet, mut read) = (Fleet::default(), Ok(()));
        // Skipping a row that cannot be read could undo a revocation.
        self.store.scan(Table::Fleet, &[], |_, entry| {
            read = ENTRY.decode(entry).map(|entry| fleet.add(entry));
            read.is_ok()
        })?;
        read?;
        self.fleet.send_replace(Arc::new(fleet));
        Ok(())
    }

    /// Posts even if no site changed, since readers must also look at the fleet again.
    fn read_sites(&mut self, sites: HashSet<SiteId>) -> Result<(), RegistryError> {
        let (mut leases, mut superseded) = (HashMap::new(), Batch::default());
        for &id in &sites {
            let Some(row) = self.row(id)? else { continue };
            if let Some(keys) = row.keys.and_then(|name| self.keys.get(&name)) {
                leases.extend(self.lease(id, &row, keys)?.map(|lease| (id, lease)));
            }
            let name = row.keys;
            self.retracted.send_modify(|all| match name {
                Some(_) => drop(all.remove(&id)),
                None => drop(all.insert(id, row.version)),
            });
            let old = self.rows.insert(id, Row { record: Default::default(), ..row });
            if let Some(old) = old.and_then(|old| old.keys).filter(|&old| Some(old) != name) {
                self.keys.remove(&old);
                superseded.delete(Table::Seals, &old.0);
            }
        }
        self.regroup(&sites, &mut leases)?;
        let lacks = |row: &Row| row.keys.is_some_and(|name| !self.keys.contains_key(&name));
        let fleet = self.fleet.borrow().clone();
        let same_fleet =
            Arc::ptr_eq(&std::mem::replace(&mut self.posted_fleet, fleet.clone()), &fleet);
        let touched = same_fleet.then(|| sites.iter().chain(leases.keys()).copied().collect());
        self.board.post_about(touched, |posted| {
            self.locked.send_replace(
                self.rows
                    .iter()
                    .filter(|(_, row)| lacks(row))
                    .map(|(&id, row)| (id, row.owner))
                    .collect(),
            );
            sites.iter().for_each(|id| drop(posted.remove(id)));
            posted.extend(leases);
        });
        Ok(self.store.commit(superseded)?)
    }

    /// A damaged row must not stop the other sites. Its owner's push replaces it.
    fn row(&self, id: SiteId) -> Result<Option<Row>, RegistryError> {
        match self.store.get(Table::Sites, id.as_bytes())?.map(|row| ROW.decode(&row)) {
            Some(Err(newer @ FormatError::Version { .. })) => Err(newer.into()),
            row => Ok(row.and_then(Result::ok)),
        }
    }

    /// Whatever has not changed keeps its `Arc`, so that it is not sent to keyservers again.
    fn lease(
        &self,
        id: SiteId,
        row: &Row,
        keys: &SiteKeys,
    ) -> Result<Option<Lease<Held>>, RegistryError> {
        let Some(record) = row.open(id, &keys.record) else { return Ok(None) };
        let old = self.board.get(&id);
        let site = match &old {
            Some(old) if *old.site.signed() == record.site => Some(old.site.clone()),
            _ => self.verify(record.site.clone(), &record.file_key).ok().map(Arc::new),
        };
        // The host can edit the row's clear part, and the version there guards against replays.
        let sound = |site: &Arc<VerifiedSite>| {
            (site.id(), site.owner, site.version) == (id, row.owner, row.version)
        };
        let Some(site) = site.filter(sound) else { return Ok(None) };
        let annex = self.annex(id, &keys.record, old.as_ref())?;
        let managed = self.store.get(Table::Managed, id.as_bytes())?;
        let managed =
            managed.and_then(|stored| MANAGED.decrypt(&keys.managed, id.as_bytes(), &stored));
        let held =
            Held::new(&site, record.keys, record.acme, keys, annex, managed.unwrap_or_default());
        let purges = held.annex.purges.clone();
        let same =
            old.filter(|old| Arc::ptr_eq(&old.site, &site) && old.secrets.grants_the_same(&held));
        let secrets = same.map_or_else(|| Arc::new(held), |old| old.secrets);
        Ok(Some(Lease {
            end: site.expires.unwrap_or(Time::from_millis(u64::MAX)),
            site,
            secrets,
            purges,
        }))
    }

    /// The stored one, unless it is gone or has forgotten a purge that `old` knows.
    fn annex(
        &self,
        id: SiteId,
        record_key: &Key,
        old: Option<&Lease<Held>>,
    ) -> Result<Annex, StoreError> {
        let stored = self.store.get(Table::Annexes, id.as_bytes())?;
        let stored: Option<Annex> =
            stored.and_then(|it| ANNEX.decrypt(record_key, id.as_bytes(), &it));
        Ok(match (stored, old.map(held::annex)) {
            (Some(stored), Some(old)) if stored.purges.forgets(&old.purges) => old,
            (stored, old) => stored.or(old).unwrap_or_else(Annex::new),
        })
    }

    fn verify(&self, site: SignedSite, file_key: &Key) -> Result<VerifiedSite, SiteError> {
        site.verify(|digest| self.file(file_key, digest))
    }

    fn file(&self, file_key: &Key, digest: &Digest) -> Option<File> {
        let name = record::file_name(file_key, digest);
        if let Some(file) = self.files.borrow().get(&name) {
            return Some(file.clone());
        }
        let file =
            record::decrypt_file(file_key, digest, &self.store.get(Table::Files, &name.0).ok()??)?;
        Some(self.files.borrow_mut().entry(name).or_insert(file).clone())
    }
}

fn site_id(key: &[u8]) -> Option<SiteId> {
    Some(SiteId(Digest(key.try_into().ok()?)))
}
