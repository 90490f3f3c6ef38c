//! An owner's sites: listing, pushing and removing them.

use std::collections::{HashMap, HashSet};

use protocol::feed::Purges;
use protocol::provisioner::{Fetch, Listed, Listing, Push, Pushed, SUCCESSION, SiteState};
use secret::{Digest, Key, PublicKey};
use site::{Files, SiteId, SiteKey, VerifiedSite};

use super::{Change, Registry, RegistryError, held};
use crate::fleet::Entry;
use crate::record::{self, Annex, RECORD, ROW, Record, Row, SiteKeys};
use crate::store::Table;

/// A push on its way to a [`Change`].
struct Plan<'a> {
    push: &'a Push,
    change: Change,
    rows: HashMap<SiteId, Row>,
    /// The names of the files that need not be written.
    stored_files: HashSet<Digest>,
}

impl Registry {
    pub(crate) fn list(&self, owner: &PublicKey) -> Listing {
        let owned = self.rows.iter().filter(|(_, row)| row.owner == *owner);
        let sites = owned.map(|(&id, row)| self.listed(id, row)).collect();
        Listing { sites, files: self.open_files(owner).into_keys().collect() }
    }

    fn open_files(&self, owner: &PublicKey) -> Files {
        let mut files = Files::new();
        self.board.look(|leases| {
            let owned = leases.values().filter(|lease| lease.site.owner == *owner);
            // An owner's sites mostly name the same files, and comparing costs less than looking up.
            let mut last = None;
            let differs = owned.filter(|lease| {
                let named = Some(&lease.site.content.files);
                std::mem::replace(&mut last, named) != named
            });
            for (digest, file) in differs.flat_map(|lease| lease.site.files()) {
                files.entry(*digest).or_insert_with(|| file.clone());
            }
        });
        files
    }

    pub(super) fn listed(&self, id: SiteId, row: &Row) -> Listed {
        let open = self.board.get(&id).map(|lease| lease.site);
        let state = match (row.keys, &open) {
            (None, _) => SiteState::Removed,
            (_, Some(_)) => SiteState::Open,
            (_, None) => SiteState::Locked,
        };
        let Row { owner, version, epoch, .. } = *row;
        Listed { id, owner, version, epoch, state, summary: open.map(|site| site.as_ref().into()) }
    }

    pub(crate) fn fetch(
        &self,
        owner: &PublicKey,
        call: &Fetch,
    ) -> Result<VerifiedSite, RegistryError> {
        let record = self.record(call.site, call.record_key.as_ref().map(|key| &key.0))?;
        let Record { site, previous, file_key, .. } = record.ok_or(RegistryError::NotYours)?;
        let site = self.verify(site, &file_key)?;
        match previous {
            _ if site.owner != *owner => Err(RegistryError::NotYours),
            _ if !call.previous => Ok(site),
            Some((previous, _)) => Ok(self.verify(previous, &file_key)?),
            None => Err(RegistryError::Unknown("earlier version of the site".into())),
        }
    }

    pub(crate) fn push(&self, caller: &PublicKey, push: &Push) -> Result<Change, RegistryError> {
        let mut plan = Plan {
            push,
            change: Change::default(),
            rows: HashMap::new(),
            stored_files: self.board.look(|open| {
                let rows = open.keys().filter_map(|id| self.rows.get(id));
                let mut lists: Vec<_> =
                    rows.filter(|row| row.owner == *caller).map(|row| &row.files).collect();
                lists.dedup();
                lists.into_iter().flatten().copied().collect()
            }),
        };
        let owner = self.succession(caller, &mut plan)?;
        for &id in &push.remove {
            let known = self.rows.get(&id).filter(|row| row.owner == *caller);
            let row = Row {
                files: Vec::new(),
                keys: None,
                ..known.ok_or(RegistryError::NotYours)?.clone()
            };
            plan.change.batch.delete(Table::Annexes, id.as_bytes());
            plan.change.batch.delete(Table::Managed, id.as_bytes());
            self.leave_group(id, None, &mut plan.change.batch);
            plan.rows.insert(id, row);
        }
        let mut files = self.open_files(caller);
        files.extend(push.files.iter().map(|file| (file.digest(), file.clone())));
        let mut sites = Vec::new();
        for pushed in &push.sites {
            let site = pushed.site.clone().verify(|digest| files.get(digest).cloned())?;
            self.check(caller, &owner, &site)?;
            if pushed
                .heir_of
                .is_some_and(|old| self.rows.get(&old).is_none_or(|row| row.owner != *caller))
            {
                return Err(RegistryError::NotYours);
            }
            let row = self.store_site(&site, pushed, &mut plan)?;
            self.leave_group(site.id(), Some(&site), &mut plan.change.batch);
            if plan.rows.insert(site.id(), row).is_some() {
                return Err(RegistryError::Repeated(site.name.clone()));
            }
            sites.push(site);
        }
        self.check_together(caller, &plan.rows, &sites)?;
        self.drop_unused_files(&mut plan);
        for (id, row) in &plan.rows {
            plan.change.batch.put(Table::Sites, id.as_bytes(), ROW.encode(row));
        }
        Ok(plan.change)
    }

    /// Returns whose sites the push holds: the caller's, or those of the key that takes their place.
    fn succession(
        &self,
        caller: &PublicKey,
        plan: &mut Plan<'_>,
    ) -> Result<PublicKey, RegistryError> {
        let Some((heir, signature)) = plan.push.successor else { return Ok(*caller) };
        let fleet = self.fleet.borrow();
        let admission = fleet.owners.get(caller).filter(|_| !fleet.owners.contains_key(&heir));
        let admission =
            admission.filter(|_| heir.verify(SUCCESSION, &caller.0, &signature).is_ok());
        let admission = admission
            .ok_or(RegistryError::Limit("only an admitted key can hand over, to a new one"))?;
        Entry::Owner(*caller, admission.clone()).delete(&mut plan.change.batch);
        Entry::Owner(heir, admission.clone()).put(&mut plan.change.batch);
        self.hand_over_deposits(caller, heir, &mut plan.change.batch)?;
        Ok(heir)
    }

    fn check(
        &self,
        caller: &PublicKey,
        owner: &PublicKey,
        site: &VerifiedSite,
    ) -> Result<(), RegistryError> {
        if site.owner != *owner {
            return Err(RegistryError::NotYours);
        }
        if let Some(row) = self.rows.get(&site.id()).filter(|row| row.version >= site.version) {
            let (name, pushed) = (site.name.clone(), site.version);
            return Err(RegistryError::Outdated { name, pushed, known: row.version });
        }
        let fleet = self.fleet.borrow();
        match site.content.domains.iter().find(|domain| fleet.grantee(domain) != Some(caller)) {
            Some(domain) if !self.residents.contains(caller) => {
                Err(RegistryError::NotGranted(domain.clone()))
            }
            _ => Ok(()),
        }
    }

    /// Carries over what the site had, under new keys if the owner's record key has changed.
    fn store_site(
        &self,
        site: &VerifiedSite,
        pushed: &Pushed,
        plan: &mut Plan<'_>,
    ) -> Result<Row, RegistryError> {
        let (id, file_key, batch) = (site.id(), &pushed.file_key, &mut plan.change.batch);
        let source = pushed.heir_of.unwrap_or(id);
        let (open, before) =
            (self.board.get(&source), self.record(source, Some(&pushed.record_key))?);
        let kept = open
            .as_ref()
            .map(|old| &old.secrets.keys)
            .filter(|old| old.record == pushed.record_key);
        let keys = kept.cloned().unwrap_or_else(|| SiteKeys {
            record: pushed.record_key.clone(),
            managed: Key::generate(),
        });
        let went_back = self.has_gone_back(site);
        if kept.is_none() || went_back {
            let mut annex = self.annex(source, &keys.record, open.as_ref())?;
            if went_back {
                annex.purges = Annex::new().purges;
            }
            // Whoever had the old owner's key could have made purge keys.
            annex.delegates.retain(|_| source == id);
            held::put_annex(id, &keys, &annex, batch);
        }
        if kept.is_none() {
            let mut managed =
                open.as_ref().map(|old| old.secrets.managed.clone()).unwrap_or_default();
            managed.replace_keys(false);
            held::put_managed(id, &keys, &managed, batch);
            plan.change.keys.push(keys.clone());
        }

        let older = before.iter().flat_map(|old| old.previous.iter().flat_map(|(_, keys)| keys));
        let known = before.iter().flat_map(|old| &old.keys).chain(older);
        let private = pair(site, pushed.keys.iter().chain(known).collect())?;
        let known = before.iter().flat_map(|old| old.acme.iter().chain(&old.previous_acme));
        let acme = pushed.acme.as_ref().map(|keys| keys.or_from(known));
        let previous_acme = before.as_ref().and_then(|old| old.acme.clone());
        let before = before.filter(|_| source == id);
        let old = before.as_ref().and_then(|old| self.verify(old.site.clone(), &old.file_key).ok());
        let mut needed = old.map(|old| old.files().clone()).unwrap_or_default();
        needed.extend(site.files().clone());
        let mut files = Vec::new();
        for (digest, file) in &needed {
            let name = record::file_name(file_key, digest);
            if plan.stored_files.insert(name) {
                batch.put(Table::Files, &name.0, record::encrypt_file(file_key, file));
            }
            files.push(name);
        }
        let previous = before.map(|old| (old.site, old.keys));
        let record = Record {
            site: site.signed().clone(),
            keys: private,
            previous,
            acme,
            previous_acme,
            file_key: file_key.clone(),
        };
        Ok(Row {
            owner: site.owner,
            version: site.version,
            epoch: pushed.epoch,
            files,
            keys: Some(keys.name()),
            record: RECORD.encrypt(&keys.record, id.as_bytes(), &record).into(),
        })
    }

    /// Whether the store may have lost purges of this site: it never saw the version before this
    /// one, or a keyserver says so. A new log then starts the cache afresh.
    fn has_gone_back(&self, site: &VerifiedSite) -> bool {
        self.rows.get(&site.id()).is_some_and(|row| site.version - row.version > 1)
            || self.board.problems(site.id()).iter().any(|cause| cause == Purges::FORGOTTEN)
    }

    /// Opens a record with the key that is held, or else with one that its owner has just given.
    pub(super) fn record(
        &self,
        id: SiteId,
        given: Option<&Key>,
    ) -> Result<Option<Record>, RegistryError> {
        let Some(row) = self.row(id)? else { return Ok(None) };
        let held = row.keys.and_then(|name| self.keys.get(&name)).map(|keys| &keys.record);
        Ok(held.or(given).and_then(|key| row.open(id, key)))
    }

    fn check_together(
        &self,
        owner: &PublicKey,
        changed: &HashMap<SiteId, Row>,
        pushed: &[VerifiedSite],
    ) -> Result<(), RegistryError> {
        let fleet = self.fleet.borrow();
        let present = |row: &Row| row.owner == *owner && row.keys.is_some();
        let kept =
            self.rows.iter().filter(|(id, row)| present(row) && !changed.contains_key(id)).count();
        let grows = pushed.iter().any(|site| !self.rows.get(&site.id()).is_some_and(present));
        match fleet.owners.get(owner).and_then(|admission| admission.sites) {
            Some(quota) if grows && kept + pushed.len() > quota => {
                return Err(RegistryError::Quota(quota));
            }
            _ => {}
        }
        let mut holders = HashMap::new();
        for site in pushed {
            for domain in &site.content.domains {
                if holders.insert(domain, site.id()).is_some_and(|holder| holder != site.id()) {
                    return Err(RegistryError::DomainTaken(domain.clone()));
                }
            }
        }
        // Another owner's site that has lost its grant is not served, and is in nobody's way.
        let rival = |other: &PublicKey| other == owner || self.residents.contains(other);
        self.board.look(|leases| {
            let kept =
                leases.iter().filter(|(id, it)| !changed.contains_key(id) && rival(&it.site.owner));
            let mut domains = kept.flat_map(|(_, lease)| &lease.site.content.domains);
            let taken = domains.find(|domain| holders.contains_key(domain));
            taken.map_or(Ok(()), |domain| Err(RegistryError::DomainTaken(domain.clone())))
        })
    }

    fn drop_unused_files(&self, plan: &mut Plan<'_>) {
        let (old, kept): (Vec<_>, Vec<_>) =
            self.rows.iter().partition(|(id, _)| plan.rows.contains_key(id));
        let mut unused: HashSet<&Digest> = old.iter().flat_map(|(_, row)| &row.files).collect();
        let kept = kept.iter().flat_map(|(_, row)| &row.files);
        for name in plan.rows.values().flat_map(|row| &row.files).chain(kept) {
            if unused.is_empty() {
                break;
            }
            unused.remove(name);
        }
        for name in unused {
            plan.change.batch.delete(Table::Files, &name.0);
        }
    }
}

/// The key of each of the site's certificates. A rollback sends none, since no call returns them.
fn pair(site: &VerifiedSite, known: Vec<&SiteKey>) -> Result<Vec<SiteKey>, RegistryError> {
    let key = |chain: &site::Chain| {
        known.iter().copied().find(|key| key.0.belongs_to(chain.leaf())).cloned()
    };
    let keys: Option<Vec<_>> = site.content.uploaded_chains().map(key).collect();
    keys.ok_or_else(|| RegistryError::Keys(site.name.clone()))
}
