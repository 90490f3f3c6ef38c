//! The sites that this provisioner holds. Each change goes to the store first, then to the board.

mod purge;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use channel::Admitted;
use clock::Time;
use notation::{Domain, FormatError};
use protocol::feed::{Board, Lease};
use protocol::keyserver::EdgeSecrets;
use protocol::provisioner::{Grant, Listed, Listing, Push, Pushed, SiteState, log_key};
pub(crate) use purge::may_purge;
use secret::{Digest, Key, PublicKey, Signer};
use site::{Files, SiteError, SiteId, SiteKey, VerifiedSite};

use crate::record::{self, PurgeRecord, Record, Row};
use crate::store::{Batch, Store, StoreError, Table};

#[derive(Debug)]
pub(crate) struct Registry {
    store: Store,
    sealing_key: Option<Key>,
    rows: HashMap<SiteId, Summary>,
    board: Arc<Board<Held>>,
}

/// A [`Row`] without its ciphertext.
#[derive(Debug)]
struct Summary {
    owner: PublicKey,
    version: u64,
    files: Vec<Digest>,
    removed: bool,
}

/// The secrets of an open site.
#[derive(Clone, Debug)]
pub(crate) struct Held {
    grant: Arc<Grant>,
    record_key: Key,
    delegates: Vec<PublicKey>,
}

#[derive(Debug, thiserror::Error)]
pub enum RegistryError {
    #[error(transparent)]
    Store(#[from] StoreError),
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
    #[error("{0} is not a purge key of this site")]
    NoDelegate(PublicKey),
    #[error("{0}")]
    Limit(&'static str),
}

const IDENTITY: &str = "identity key";

impl Registry {
    /// Opens each record whose seal still works. The others wait for their owners.
    pub(crate) fn open(
        folder: &Path,
        sealing_key: Option<Key>,
        now: Time,
    ) -> Result<Self, RegistryError> {
        let store = Store::open(&folder.join("store.redb"))?;
        let mut stored = Vec::new();
        store.scan(Table::Sites, &[], |id, row| {
            stored.push((id.try_into(), Row::decode(row)));
            true
        })?;
        let mut registry = Self { store, sealing_key, rows: HashMap::new(), board: Board::new() };
        let (mut leases, mut files, mut batch) = (HashMap::new(), Files::new(), Batch::default());
        for (id, row) in stored {
            let (id, row) = match (id, row) {
                (_, Err(newer @ FormatError::Version { .. })) => return Err(newer.into()),
                (Ok(id), Ok(row)) => (SiteId(Digest(id)), row),
                // One damaged row must not stop the other sites. Its owner's push replaces it.
                _ => continue,
            };
            if let Some((site, keys, record_key)) = registry.reopen(id, &row, &mut files) {
                let purges = registry.load_purges(id, &record_key, &mut batch)?;
                leases.insert(id, lease(site, keys, record_key, purges, now));
            }
            registry.rows.insert(id, Summary::of(&row));
        }
        registry.store.commit(batch)?;
        registry.board.post(|posted| *posted = leases);
        Ok(registry)
    }

    pub(crate) fn board(&self) -> &Arc<Board<Held>> {
        &self.board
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

    pub(crate) fn list(&self, owner: &PublicKey) -> Listing {
        let listed = |(&id, row): (&SiteId, &Summary)| {
            let state = match (row.removed, self.board.get(&id)) {
                (true, _) => SiteState::Removed,
                (false, Some(_)) => SiteState::Open,
                (false, None) => SiteState::Locked,
            };
            Listed { id, version: row.version, state }
        };
        let sites = self.rows.iter().filter(|(_, row)| row.owner == *owner).map(listed).collect();
        Listing { sites, files: self.open_files(owner).into_keys().collect() }
    }

    /// Returns the revision that holds the change.
    pub(crate) fn push(
        &mut self,
        owner: &PublicKey,
        push: Push,
        now: Time,
    ) -> Result<u64, RegistryError> {
        let mut files = self.open_files(owner);
        let mut stored: HashSet<Digest> = files.keys().copied().collect();
        files.extend(push.files.into_iter().map(|file| (file.digest(), file)));
        let mut batch = Batch::default();
        let (mut rows, mut leases) = (HashMap::new(), HashMap::new());
        for &id in &push.remove {
            let known = self.rows.get(&id).filter(|row| row.owner == *owner);
            let version = known.ok_or(RegistryError::NotYours)?.version;
            let files = Vec::new();
            batch.delete(Table::Purges, id.as_bytes());
            rows.insert(id, Row { owner: *owner, version, files, record: None, seal: None });
        }
        for Pushed { site, keys, record_key } in push.sites {
            let site = site.verify(|digest| files.get(digest).cloned())?;
            self.check(owner, &site, &keys)?;
            let (id, file_key) = (site.id(), &push.file_key);
            let mut names = Vec::new();
            for (digest, file) in site.files() {
                let name = record::file_name(file_key, digest);
                if stored.insert(*digest) {
                    batch.put(Table::Files, &name.0, record::encrypt_file(file_key, file));
                }
                names.push(name);
            }
            let record = Record { site: site.signed().clone(), keys, file_key: file_key.clone() };
            let row = Row {
                owner: *owner,
                version: site.version,
                files: names,
                record: Some(record.encrypt(id, &record_key)),
                seal: self.sealing_key.as_ref().map(|key| record::seal(id, &record_key, key)),
            };
            if rows.insert(id, row).is_some() {
                return Err(RegistryError::Repeated(site.name.clone()));
            }
            let purges = self.load_purges(id, &record_key, &mut batch)?;
            leases.insert(id, lease(site, record.keys, record_key, purges, now));
        }
        self.check_domains(&rows, &leases)?;
        self.drop_unused_files(&rows, &mut batch);
        for (id, row) in &rows {
            batch.put(Table::Sites, id.as_bytes(), row.encode());
        }
        self.store.commit(batch)?;
        self.rows.extend(rows.iter().map(|(&id, row)| (id, Summary::of(row))));
        Ok(self.board.post(|posted| {
            posted.retain(|id, _| !rows.contains_key(id));
            posted.extend(leases);
        }))
    }

    fn reopen(
        &self,
        id: SiteId,
        row: &Row,
        files: &mut Files,
    ) -> Option<(VerifiedSite, Vec<SiteKey>, Key)> {
        let (record, record_key) = row.unseal(id, self.sealing_key.as_ref()?)?;
        let find = |digest: &Digest| {
            let name = record::file_name(&record.file_key, digest);
            if let Some(file) = files.get(&name) {
                return Some(file.clone());
            }
            let stored = self.store.get(Table::Files, &name.0).ok()??;
            let file = record::decrypt_file(&record.file_key, digest, &stored)?;
            Some(files.entry(name).or_insert(file).clone())
        };
        let site = record.site.verify(find).ok()?;
        // The host can edit the row's clear part, and the version there guards against replays.
        let sound = (site.id(), site.owner, site.version) == (id, row.owner, row.version);
        sound.then_some((site, record.keys, record_key))
    }

    fn open_files(&self, owner: &PublicKey) -> Files {
        self.board.look(|leases| {
            let owned = leases.values().filter(|lease| lease.site.owner == *owner);
            owned.flat_map(|lease| lease.site.files().clone()).collect()
        })
    }

    fn check(
        &self,
        owner: &PublicKey,
        site: &VerifiedSite,
        keys: &[SiteKey],
    ) -> Result<(), RegistryError> {
        if site.owner != *owner {
            return Err(RegistryError::NotYours);
        }
        if let Some(row) = self.rows.get(&site.id()).filter(|row| row.version >= site.version) {
            let (name, pushed) = (site.name.clone(), site.version);
            return Err(RegistryError::Outdated { name, pushed, known: row.version });
        }
        let chains: Vec<_> = site.content.chains.iter().chain(&site.content.client_chain).collect();
        let paired = chains.iter().zip(keys).all(|(chain, key)| key.0.belongs_to(chain.leaf()));
        if !paired || chains.len() != keys.len() {
            return Err(RegistryError::Keys(site.name.clone()));
        }
        Ok(())
    }

    fn check_domains(
        &self,
        changed: &HashMap<SiteId, Row>,
        pushed: &HashMap<SiteId, Lease<Held>>,
    ) -> Result<(), RegistryError> {
        self.board.look(|leases| {
            let kept = leases.iter().filter(|(id, _)| !changed.contains_key(id));
            let mut holders = HashMap::new();
            for (id, lease) in kept.chain(pushed) {
                for domain in &lease.site.content.domains {
                    let other = holders.insert(domain, id).is_some_and(|holder| holder != id);
                    if other && pushed.contains_key(id) {
                        return Err(RegistryError::DomainTaken(domain.clone()));
                    }
                }
            }
            Ok(())
        })
    }

    fn drop_unused_files(&self, changed: &HashMap<SiteId, Row>, batch: &mut Batch) {
        let (old, kept): (Vec<_>, Vec<_>) =
            self.rows.iter().partition(|(id, _)| changed.contains_key(id));
        let mut unused: HashSet<&Digest> = old.iter().flat_map(|(_, row)| &row.files).collect();
        let kept = kept.iter().flat_map(|(_, row)| &row.files);
        for name in kept.chain(changed.values().flat_map(|row| &row.files)) {
            unused.remove(name);
        }
        for name in unused {
            batch.delete(Table::Files, &name.0);
        }
    }
}

fn lease(
    site: VerifiedSite,
    keys: Vec<SiteKey>,
    record_key: Key,
    PurgeRecord { purges, delegates }: PurgeRecord,
    now: Time,
) -> Lease<Held> {
    let key = record_key.derive("phoenix edge", &[&purges.epoch.to_be_bytes()]);
    let grant = Arc::new(Grant { keys, edge: EdgeSecrets { key, log_key: log_key(&record_key) } });
    let secrets = Arc::new(Held { grant, record_key, delegates });
    Lease { end: site.lease_end(now), site: Arc::new(site), secrets, purges }
}

impl Held {
    /// The only way to a site's keys. It takes the value that the site's policy check returns.
    pub(crate) fn release(&self, _to: &Admitted) -> Arc<Grant> {
        self.grant.clone()
    }
}

impl Summary {
    fn of(row: &Row) -> Self {
        let Row { owner, version, .. } = *row;
        Self { owner, version, files: row.files.clone(), removed: row.record.is_none() }
    }
}
