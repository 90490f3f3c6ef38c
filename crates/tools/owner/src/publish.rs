//! An owner's changes: each is one push, which is atomic and durable. All return the revision to
//! pass to [`Link::live`](crate::Link::live).

use std::collections::{HashMap, HashSet};
use std::fs::File;

use protocol::provisioner::{Fetch, List, Listed, Push, Pushed, SUCCESSION, SiteState};
use secret::{Digest, Recipient};
use site::{Draft, Site, SiteId};

use crate::ledger::{LEDGER, Ledger};
use crate::session::not_older;
use crate::{Link, LinkError, OwnerKeys, Session, SessionError};

/// What came of a push.
#[derive(Debug)]
pub struct Published {
    pub revision: u64,
    /// Each with its name and its new version.
    pub sites: Vec<(SiteId, String, u64)>,
    /// Whether the sites that it left alone are as new as the owner knows them.
    pub others: Result<(), SessionError>,
}

/// A push that is being put together.
struct Edit<'a> {
    session: &'a Session,
    /// Whose sites it holds.
    keys: &'a OwnerKeys,
    ledger: Ledger,
    listed: Vec<Listed>,
    held_files: HashSet<Digest>,
    push: Push,
    signed: Vec<SiteId>,
    /// Two commands must not sign the same version.
    _lock: File,
}

/// Where a draft comes from.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// The file that `up` runs. Its policy changes with each build, on the owner's own machine,
    /// so that does not count as narrowing.
    Up,
    /// Another site that `up` signs again for its build.
    Kept,
    Owner,
}

impl Session {
    /// Adds or replaces these sites, under the names that [`keep_names`] gives them, and leaves all
    /// others as they are. It asks for the list of sites once, since that may be long.
    pub async fn push(&self, mut drafts: Vec<Draft>) -> Result<Published, SessionError> {
        let mut edit = Edit::start(self, &self.keys).await?;
        keep_names(&mut drafts, &edit.listed);
        let mut sites = Vec::new();
        for draft in drafts {
            edit.add(&draft, Source::Owner, None)?;
            let id = self.id(&draft);
            sites.push((id, draft.name, edit.ledger.sites[&id].version));
        }
        let named: HashSet<_> = edit.signed.iter().chain(&edit.push.remove).collect();
        let others = (edit.listed.iter())
            .filter(|site| site.state != SiteState::Removed && !named.contains(&site.id))
            .try_for_each(|site| not_older(&edit.ledger, site.id, site.version));
        Ok(Published { revision: edit.send().await?, sites, others })
    }

    /// For `up`: these sites replace those that it pushed before. Sites from `site push` are kept,
    /// and signed again if the build has changed.
    pub async fn replace_local(&self, drafts: &[Draft]) -> Result<u64, SessionError> {
        let mut edit = Edit::start(self, &self.keys).await?;
        drafts.iter().try_for_each(|draft| edit.add(draft, Source::Up, None))?;
        let named: HashSet<SiteId> = edit.signed.iter().chain(&edit.push.remove).copied().collect();
        let domains: HashSet<_> = drafts.iter().flat_map(|draft| &draft.content.domains).collect();
        for listed in edit.present().into_iter().filter(|listed| !named.contains(&listed.id)) {
            let known = edit.ledger.sites.get(&listed.id).cloned().unwrap_or_default();
            if known.local {
                edit.remove(listed.id);
                continue;
            }
            let record_key = self.keys.record_key(listed.id, listed.epoch, &self.link.provisioner);
            let fetch =
                Fetch { site: listed.id, previous: false, record_key: Some(record_key.into()) };
            // One that cannot be read stays as it is, for its owner to push again.
            let Ok(site) = self.read(fetch).await else { continue };
            if site.content.domains.iter().any(|domain| domains.contains(domain)) {
                edit.remove(listed.id);
            } else if listed.state == SiteState::Locked || site.policy != self.link.contact.policy {
                edit.add(&Draft { policy: None, ..Draft::from(&site) }, Source::Kept, None)?;
            }
        }
        edit.send().await
    }

    /// With `revoke`, its keys are never pushed again, and every site that has one is removed too.
    /// Also returns the names of the sites that it removed.
    pub async fn remove(
        &self,
        site: SiteId,
        revoke: bool,
    ) -> Result<(u64, Vec<String>), SessionError> {
        let mut edit = Edit::start(self, &self.keys).await?;
        let open =
            edit.present().into_iter().filter_map(|listed| Some((listed.id, listed.summary?)));
        let open: Vec<_> = open.collect();
        for (_, summary) in open.iter().filter(|(id, _)| revoke && *id == site) {
            edit.ledger.revoked_keys.extend(summary.certificates.iter().map(|it| it.key));
        }
        let mut names = Vec::new();
        for (id, summary) in open {
            if id == site
                || summary.certificates.iter().any(|it| edit.ledger.revoked_keys.contains(&it.key))
            {
                edit.remove(id);
                names.push(summary.name);
            }
        }
        Ok((edit.send().await?, names))
    }

    /// Signs the version before as a new one. The policy and the expiry stay as they are now, so
    /// that a rollback never widens them. Also returns the version that it went back to.
    pub async fn roll_back(&self, site: SiteId) -> Result<(u64, u64), SessionError> {
        let mut edit = Edit::start(self, &self.keys).await?;
        let now = Draft::from(&self.fetch(site).await?);
        let before = self.read(Fetch { site, previous: true, record_key: None }).await?;
        let draft = Draft { policy: now.policy, expires: now.expires, ..Draft::from(&before) };
        let local = edit.ledger.sites.get(&site).is_some_and(|known| known.local);
        edit.add(&draft, if local { Source::Up } else { Source::Owner }, None)?;
        Ok((edit.send().await?, before.version))
    }

    /// Hands the owner's admission and all their sites to a new secret, which then replaces the
    /// old one in the state folder. After a crash, [`finish_rotation`] tells which of them holds.
    pub async fn rotate(&self) -> Result<u64, SessionError> {
        let heir = OwnerKeys::heir(&self.home)?;
        let mut edit = Edit::start(self, &heir).await?;
        edit.push.successor =
            Some((heir.public_key(), heir.signer().sign(SUCCESSION, &self.keys.public_key().0)));
        let present = edit.present();
        match present.iter().filter(|listed| listed.state == SiteState::Locked).count() {
            0 => {}
            locked => return Err(SessionError::Locked(locked)),
        }
        for listed in present {
            if !edit.push.remove.contains(&listed.id) {
                edit.add(
                    &Draft::from(&self.fetch(listed.id).await?),
                    Source::Owner,
                    Some(listed.id),
                )?;
                edit.push.remove.push(listed.id);
            }
        }
        self.bequeath_deposits().await?;
        let revision = edit.send().await?;
        self.home.crown_heir()?;
        Ok(revision)
    }
}

/// A site with no `name` of its own stays the same site when its first domain changes.
pub fn keep_names(drafts: &mut [Draft], listed: &[Listed]) {
    let sites = || listed.iter().filter_map(|site| site.summary.as_ref());
    let by_domain: HashMap<_, _> =
        sites().flat_map(|it| it.domains.iter().map(move |d| (d, &it.name))).collect();
    let known: HashSet<&String> = sites().map(|site| &site.name).collect();
    let mut taken: HashSet<String> = drafts.iter().map(|draft| draft.name.clone()).collect();
    for draft in drafts {
        let unnamed =
            draft.content.domains.first().is_some_and(|first| first.as_str() == draft.name);
        let old = draft.content.domains.iter().find_map(|domain| by_domain.get(domain));
        if let Some(&old) =
            old.filter(|&&old| unnamed && !known.contains(&draft.name) && taken.insert(old.clone()))
        {
            draft.name.clone_from(old);
        }
    }
}

/// Completes a rotation whose reply was lost, and says whether there was one.
pub async fn finish_rotation(session: &Session) -> Result<bool, SessionError> {
    if !session.home.has_heir()? {
        return Ok(false);
    }
    let (heir, Link { contact, clock, .. }) = (OwnerKeys::heir(&session.home)?, &session.link);
    match Link::open(heir.signer(), contact, clock).await?.call(&List).await {
        Ok(_) => Ok(session.home.crown_heir().map(|()| true)?),
        Err(LinkError::Call(channel::CallError::Remote(_))) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

impl<'a> Edit<'a> {
    async fn start(session: &'a Session, keys: &'a OwnerKeys) -> Result<Self, SessionError> {
        let lock = session.home.lock()?;
        let (listing, mut ledger) = (session.link.call(&List).await?, session.ledger()?);
        let push = Push {
            sites: Vec::new(),
            remove: ledger.learn(&listing.sites),
            files: Vec::new(),
            successor: None,
        };
        let (listed, held_files) = (listing.sites, listing.files.into_iter().collect());
        Ok(Self {
            session,
            keys,
            ledger,
            listed,
            held_files,
            push,
            signed: Vec::new(),
            _lock: lock,
        })
    }

    fn present(&self) -> Vec<Listed> {
        self.listed.iter().filter(|listed| listed.state != SiteState::Removed).cloned().collect()
    }

    /// The site gets the highest version that the owner or the provisioner knows, plus one.
    fn add(
        &mut self,
        draft: &Draft,
        source: Source,
        heir_of: Option<SiteId>,
    ) -> Result<(), SessionError> {
        let (link, name) = (&self.session.link, draft.name.clone());
        if draft
            .content
            .all_chains()
            .any(|chain| self.ledger.revoked_keys.contains(&chain.key_id()))
        {
            return Err(SessionError::RevokedKey(name));
        }
        let policy = draft.policy.clone().unwrap_or_else(|| link.contact.policy.clone());
        let (admitted, id) = (link.admit(&policy)?, SiteId::new(&self.keys.public_key(), &name));
        let known = self.ledger.sites.entry(id).or_default();
        let narrowed = source == Source::Owner && known.is_narrowed_by(&policy);
        known.epoch = known.epoch.saturating_add(narrowed.into());
        known.version =
            known.version.checked_add(1).ok_or(SessionError::LastVersion(name.clone()))?;
        (known.policy, known.local) = (Some(policy.clone()), source == Source::Up);
        if std::mem::take(&mut known.removed) {
            self.push.remove.retain(|removed| *removed != id);
        }
        let (mut content, mut client_key) = (draft.content.clone(), draft.client_key.clone());
        if draft.issue_client_cert {
            (content.client_chain, client_key) = Some(self.keys.origin_ca(id).issue()?).unzip();
        }
        let site = Site {
            owner: self.keys.public_key(),
            name,
            version: known.version,
            expires: draft.expires,
            lease: draft.lease,
            policy,
            log_reader: Recipient::of(&self.keys.log_secret(id)),
            content,
        };
        let new_files = draft.files.iter().filter(|file| self.held_files.insert(file.digest()));
        self.push.files.extend(new_files.cloned());
        self.push.sites.push(Pushed {
            site: site.sign(self.keys.signer()),
            keys: draft.keys.iter().cloned().chain(client_key).collect(),
            epoch: known.epoch,
            record_key: self.keys.record_key(id, known.epoch, &admitted),
            acme: self.keys.acme_keys(draft, &admitted),
            file_key: self.keys.file_key(&site.policy, &admitted),
            heir_of,
        });
        self.signed.push(id);
        Ok(())
    }

    fn remove(&mut self, site: SiteId) {
        self.ledger.sites.entry(site).or_default().removed = true;
        self.push.remove.push(site);
    }

    async fn send(mut self) -> Result<u64, SessionError> {
        // Before the push, so that no crash lets one version number be signed twice.
        self.session.home.write(LEDGER, &self.ledger)?;
        let revision = self.session.link.call(&self.push).await?;
        for id in &self.signed {
            self.ledger.sites.entry(*id).and_modify(|known| known.stored = known.version);
        }
        let removed: HashSet<_> = self.push.remove.iter().collect();
        for site in self.listed.iter().filter(|site| removed.contains(&site.id)) {
            self.ledger.sites.entry(site.id).and_modify(|it| it.gone = it.gone.max(site.version));
        }
        self.session.home.write(LEDGER, &self.ledger)?;
        Ok(revision)
    }
}
