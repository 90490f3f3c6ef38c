//! Certificates that several owners share.
//!
//! A group's record is under a key that derives from those of all its members, so only a replica
//! that every member's policy accepts can read it. A member depends on the others only while all
//! goes well: otherwise it gets a certificate of its own.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use acme::Group;
use channel::{Admitted, AttestedPeer};
use clock::Time;
use protocol::feed::Lease;
use secret::Key;
use site::acme::Sharing;
use site::{Site, SiteId, VerifiedSite};

use super::{Held, Registry};
use crate::managed::Managed;
use crate::record::MANAGED;
use crate::store::{Batch, StoreError, Table};

/// A group whose members are all open here, with its record.
#[derive(Debug)]
pub(crate) struct Shared {
    /// Its row among the sites' managed keys.
    pub(crate) id: SiteId,
    pub(crate) group: Group,
    pub(crate) record: Managed,
    key: Key,
}

/// What one site has to do with shared certificates.
#[derive(Clone, Debug, Default)]
pub(crate) struct Share {
    pub(crate) group: Option<Arc<Shared>>,
    /// The certificate that it serves, if not its own.
    pub(super) offer: Option<Offer>,
}

/// It may be that of a group which has come apart, until the site has another certificate.
#[derive(Clone, Debug)]
pub(super) struct Offer {
    pub(super) from: Arc<Shared>,
    /// The last version that was seen of each site on the certificate.
    signers: Vec<Arc<VerifiedSite>>,
}

type Leases = HashMap<SiteId, Lease<Held>>;

impl Registry {
    /// `leases` are about to replace those of the `touched` sites. Adds each site whose share
    /// changes with that.
    pub(super) fn regroup(
        &self,
        touched: &HashSet<SiteId>,
        leases: &mut Leases,
    ) -> Result<(), StoreError> {
        let involved = self.board.look(|old| {
            let kept = old.iter().filter(|(id, _)| !touched.contains(id));
            let had_offer = |id| old.get(id).is_some_and(|it| it.secrets.share.offer.is_some());
            let all = kept.chain(leases.iter());
            let involved = all.filter(|(id, it)| group_of(&it.site).is_some() || had_offer(*id));
            involved.map(|(_, lease)| lease.clone()).collect::<Vec<_>>()
        });
        let mut lists = HashMap::<SiteId, Vec<&Lease<Held>>>::new();
        for lease in &involved {
            group_of(&lease.site)
                .into_iter()
                .for_each(|id| lists.entry(id).or_default().push(lease));
        }
        let mut groups = HashMap::new();
        for (id, mut members) in lists {
            members.sort_by_key(|member| member.site.id());
            groups.extend(self.open_group(id, &members, touched)?.map(|group| (id, group)));
        }
        let now = self.clock.now();
        for lease in &involved {
            let (site, held) = (&lease.site, &lease.secrets);
            let group = group_of(site).and_then(|id| groups.get(&id).cloned());
            let offer = match group.as_ref().filter(|it| it.record.chain().is_some()) {
                Some(it) => Some(Offer { from: it.clone(), signers: it.members() }),
                None => self.last_offer(site.id(), leases),
            };
            let is_first_choice = |it: &Offer| {
                group.as_ref().is_some_and(|own| Arc::ptr_eq(own, &it.from) && own.is_sound(now))
            };
            let is_needed = site.content.acme.is_some() && !held.managed.is_fresh(site, now);
            let share = Share { offer: offer.filter(|it| is_needed || is_first_choice(it)), group };
            if !share.is(&held.share) {
                leases.insert(site.id(), lease.with(Arc::new(held.with_share(site, share))));
            }
        }
        Ok(())
    }

    fn open_group(
        &self,
        id: SiteId,
        members: &[&Lease<Held>],
        touched: &HashSet<SiteId>,
    ) -> Result<Option<Arc<Shared>>, StoreError> {
        let known = members.iter().find_map(|member| {
            let Share { group, offer } = self.board.get(&member.site.id())?.secrets.share.clone();
            group.into_iter().chain(offer.map(|it| it.from)).find(|it| it.id == id)
        });
        let parts: Vec<_> = members.iter().map(|it| it.secrets.keys.managed.expose()).collect();
        let key = members[0].secrets.keys.managed.derive("phoenix group", &parts);
        let sites: Vec<_> = members.iter().map(|member| member.site.clone()).collect();
        let is_same = |it: &Arc<Shared>| it.key == key && same(&it.members(), &sites);
        if !touched.contains(&id) && known.as_ref().is_some_and(is_same) {
            return Ok(known);
        }
        let signed = |it: &&Lease<Held>| Some((it.site.clone(), it.secrets.acme_keys()?.clone()));
        let Some(group) = Group::of(members.iter().filter_map(signed).collect()) else {
            return Ok(None);
        };
        let stored = self.store.get(Table::Managed, id.as_bytes())?;
        let stored = stored.and_then(|stored| MANAGED.decrypt(&key, id.as_bytes(), &stored));
        let record = stored.unwrap_or_else(|| {
            // A member has narrowed their policy. The old key serves until it is replaced.
            let mut record = known.map(|known| known.record.clone()).unwrap_or_default();
            record.replace_keys(false);
            record
        });
        Ok(Some(Arc::new(Shared { id, group, record, key })))
    }

    fn last_offer(&self, site: SiteId, leases: &Leases) -> Option<Offer> {
        let mut offer = self.board.get(&site)?.secrets.share.offer.clone()?;
        for signer in &mut offer.signers {
            if let Some(newer) = leases.get(&signer.id()) {
                *signer = newer.site.clone();
            }
        }
        Some(offer)
    }

    /// Deletes the record of the group that a site leaves, for `next` or for good.
    pub(super) fn leave_group(&self, site: SiteId, next: Option<&Site>, batch: &mut Batch) {
        let old = self.board.get(&site).and_then(|old| group_of(&old.site));
        if let Some(old) = old.filter(|&old| next.and_then(group_of) != Some(old)) {
            batch.delete(Table::Managed, old.as_bytes());
        }
    }
}

impl crate::Provisioner {
    /// For the site's owner.
    pub(crate) fn sharing(&self, lease: &Lease<Held>) -> Option<Sharing> {
        let (content, share) = (&lease.site.content, &lease.secrets.share);
        let acme = content.acme.as_ref().filter(|acme| !acme.shared.is_empty())?;
        let Some(id) = group_of(&lease.site) else {
            let served = share.offer.is_some();
            return Some(Sharing { unsigned: content.domains.clone(), certificate: None, served });
        };
        let unsigned = self.board.look(|all| {
            acme.unsigned(all.values().map(|it| &**it.site).filter(|it| group_of(it) == Some(id)))
        });
        let status = |it: &Arc<Shared>| it.record.status(it.group.site(), self.clock.now());
        let certificate = share.group.as_ref().and_then(status);
        Some(Sharing { unsigned, certificate, served: share.offer.is_some() })
    }
}

impl Shared {
    /// Whether its members can do without certificates of their own.
    pub(super) fn is_sound(&self, now: Time) -> bool {
        !self.record.has_failed() && !self.group.has_expired(now)
    }

    pub(crate) fn put(&self, record: &Managed, batch: &mut Batch) {
        let place = self.id.as_bytes();
        batch.put(Table::Managed, place, MANAGED.encrypt(&self.key, place, record));
    }

    fn members(&self) -> Vec<Arc<VerifiedSite>> {
        self.group.members().cloned().collect()
    }
}

impl Share {
    fn is(&self, other: &Self) -> bool {
        let same_offer = match (&self.offer, &other.offer) {
            (Some(a), Some(b)) => Arc::ptr_eq(&a.from, &b.from) && same(&a.signers, &b.signers),
            (a, b) => a.is_none() && b.is_none(),
        };
        same_offer && same(self.group.as_slice(), other.group.as_slice())
    }
}

impl Offer {
    /// The key speaks for every name on the certificate, so every signer's policy has a say.
    pub(super) fn admit(&self, peer: &AttestedPeer, now: Time) -> Option<Admitted> {
        self.signers.iter().try_fold(None, |_, it| peer.admit(&it.policy, now).ok().map(Some))?
    }
}

/// Anyone can copy a list. It makes a member only of a site whose names it gives to that site's
/// owner, and so not of whoever is granted one of them later.
fn group_of(site: &Site) -> Option<SiteId> {
    let acme = site.content.acme.as_ref()?;
    let listed = acme.shared.get(&site.owner)?;
    let is_listed = site.content.domains.iter().all(|domain| listed.contains(domain));
    is_listed.then(|| acme.group().map(SiteId))?
}

fn same<T>(a: &[Arc<T>], b: &[Arc<T>]) -> bool {
    a.iter().map(Arc::as_ptr).eq(b.iter().map(Arc::as_ptr))
}
