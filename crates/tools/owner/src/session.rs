//! What an owner reads from their provisioner. `publish` has what they change.

use clock::Clock;
use protocol::provisioner::{Fetch, List, Listed, Listing, LogKind, SiteState};
use site::{Draft, SiteError, SiteId, VerifiedSite};

use crate::ledger::{LEDGER, Ledger};
use crate::{Contact, Home, HomeError, Link, LinkError, OriginCaError, OwnerKeys};

#[derive(Debug)]
pub struct Session {
    pub(crate) home: Home,
    pub(crate) keys: OwnerKeys,
    pub(crate) link: Link,
}

#[derive(Debug, thiserror::Error)]
pub enum SessionError {
    #[error(transparent)]
    Home(#[from] HomeError),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    ClientCert(#[from] OriginCaError),
    #[error("the site is not sound: {0}")]
    Site(#[from] SiteError),
    #[error("the provisioner claims that {0:?} has reached the highest version there is")]
    LastVersion(String),
    #[error(
        "the provisioner has version {found} of a site, but it had stored version {stored}: its \
         store was put back to an older state; push the site again"
    )]
    Older { found: u64, stored: u64 },
    #[error(
        "the provisioner has a site that you removed: its store was put back to an older state; \
         any push removes the site again, and so does `site remove`"
    )]
    Undead,
    #[error("a key of {0:?} was revoked with `site revoke`; give the site a new one")]
    RevokedKey(String),
    #[error("{0} of your sites are locked; push them again first")]
    Locked(usize),
}

/// How many earlier record keys a log is tried with.
const LOG_EPOCHS: u64 = 64;

impl Session {
    pub async fn open(home: &Home, contact: &Contact, clock: &Clock) -> Result<Self, SessionError> {
        let keys = OwnerKeys::open(home)?;
        let link = Link::open(keys.signer(), contact, clock).await?;
        Ok(Self { home: home.clone(), keys, link })
    }

    pub fn link(&self) -> &Link {
        &self.link
    }

    pub fn id(&self, draft: &Draft) -> SiteId {
        SiteId::new(&self.keys.public_key(), &draft.name)
    }

    /// The sites that are not removed, by name. It refuses a store older than one that it has seen.
    pub async fn list(&self) -> Result<Vec<Listed>, SessionError> {
        let (Listing { mut sites, .. }, ledger) = (self.link.call(&List).await?, self.ledger()?);
        sites.retain(|site| site.state != SiteState::Removed);
        sites.iter().try_for_each(|site| not_older(&ledger, site.id, site.version))?;
        sites.sort_by_key(|site| site.summary.as_ref().map(|summary| summary.name.clone()));
        Ok(sites)
    }

    /// The site as the provisioner has it.
    pub async fn fetch(&self, site: SiteId) -> Result<VerifiedSite, SessionError> {
        let site = self.read(Fetch { site, previous: false, record_key: None }).await?;
        not_older(&self.ledger()?, site.id(), site.version)?;
        Ok(site)
    }

    pub(crate) async fn read(&self, call: Fetch) -> Result<VerifiedSite, SessionError> {
        let (site, files) = self.link.call(&call).await?;
        let site =
            site.verify(|digest| files.iter().find(|file| file.digest() == *digest).cloned())?;
        if site.id() == call.site { Ok(site) } else { Err(SiteError::Signature.into()) }
    }

    /// Opens the blocks that [`ReadLog`](protocol::provisioner::ReadLog) gives.
    pub async fn log_reader(
        &self,
        site: SiteId,
        kind: LogKind,
    ) -> Result<journal::Reader, SessionError> {
        let listed = self.link.call(&List).await?.sites;
        let last = listed.iter().find(|listed| listed.id == site).map_or(0, |listed| listed.epoch);
        let key = |epoch| kind.key(&self.keys.record_key(site, epoch, &self.link.provisioner));
        let earlier = (last.saturating_sub(LOG_EPOCHS)..last).rev().map(key).collect();
        Ok(journal::Reader::new(self.keys.log_secret(site), key(last)).with_earlier(earlier))
    }

    pub(crate) fn ledger(&self) -> Result<Ledger, HomeError> {
        Ok(self.home.read(LEDGER)?.unwrap_or_default())
    }
}

pub(crate) fn not_older(ledger: &Ledger, site: SiteId, found: u64) -> Result<(), SessionError> {
    match ledger.sites.get(&site) {
        Some(known) if found <= known.gone => Err(SessionError::Undead),
        Some(known) if found < known.stored => {
            Err(SessionError::Older { found, stored: known.stored })
        }
        _ => Ok(()),
    }
}
