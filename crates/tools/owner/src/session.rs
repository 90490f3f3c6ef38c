//! An owner's channel to a provisioner that their policy accepts.

use std::collections::HashSet;
use std::time::Duration;

use cache::Target;
use channel::{Admitted, Call, CallError, Client, Credential};
use clock::Clock;
use notation::Domain;
use protocol::FRAME_LIMIT;
use protocol::feed::Outcome;
use protocol::provisioner::{
    self, Await, ChangeDelegates, DialError, Fetch, Find, List, Listing, LogPage, PurgeCache, Push,
    Pushed, ReadLog, SiteState,
};
use secret::{Digest, PublicKey, Recipient, Signer};
use site::{Draft, Site, SiteError, SiteId, VerifiedSite};
use tee::{Policy, Refusal};

use crate::home::{LEDGER, Ledger};
use crate::{Contact, Home, HomeError, OriginCaError, OwnerKeys};

/// All that an owner can do.
#[derive(Debug)]
pub struct Session {
    home: Home,
    keys: OwnerKeys,
    policy: Policy,
    link: Link,
}

/// The part that a purge key can do too.
#[derive(Debug)]
pub struct Link {
    provisioner: Admitted,
    client: Client,
}

#[derive(Debug, thiserror::Error)]
pub enum SessionError {
    #[error(transparent)]
    Home(#[from] HomeError),
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    ClientCert(#[from] OriginCaError),
    #[error("the policy refuses the provisioner: {0}")]
    Refused(#[from] Refusal),
    #[error("the provisioner sent a bad site: {0}")]
    Site(#[from] SiteError),
    #[error("the provisioner did not do it: {0}")]
    Call(#[from] CallError),
    #[error("the provisioner claims that {0:?} has reached the highest version there is")]
    LastVersion(String),
}

/// Enough to check and store ten thousand sites on a slow disk.
const DEADLINE: Duration = Duration::from_secs(120);

impl Link {
    pub async fn open(
        key: &Signer,
        contact: &Contact,
        clock: &Clock,
    ) -> Result<Self, SessionError> {
        let (credential, Contact { addresses, policy }) = (Credential::Owner(key.clone()), contact);
        let (link, peer) = provisioner::dial(addresses, &credential, Some(policy), clock).await?;
        Ok(Self {
            provisioner: peer.admit(policy, clock.now())?,
            client: Client::new(link, FRAME_LIMIT),
        })
    }

    pub async fn find(&self, domain: &Domain) -> Result<SiteId, SessionError> {
        self.call(&Find(domain.clone())).await
    }

    /// Returns the revision to pass to [`live`](Self::live), once the purge is durable.
    pub async fn purge(
        &self,
        site: SiteId,
        targets: Vec<Target>,
        soft: bool,
    ) -> Result<u64, SessionError> {
        self.call(&PurgeCache { site, targets, soft }).await
    }

    /// Waits until at least `conclaves` are connected and all serve `revision`, or for a minute.
    pub async fn live(&self, revision: u64, conclaves: usize) -> Result<Outcome, SessionError> {
        self.call(&Await { revision, conclaves }).await
    }

    async fn call<C: Call>(&self, call: &C) -> Result<C::Reply, SessionError> {
        Ok(self.client.call(call, DEADLINE).await?)
    }
}

impl Session {
    pub async fn open(home: &Home, contact: &Contact, clock: &Clock) -> Result<Self, SessionError> {
        let keys = OwnerKeys::open(home)?;
        let link = Link::open(keys.signer(), contact, clock).await?;
        Ok(Self { home: home.clone(), keys, policy: contact.policy.clone(), link })
    }

    pub fn link(&self) -> &Link {
        &self.link
    }

    /// Signs and pushes `drafts` under the session's policy, and removes the owner's other sites,
    /// all in one durable step. Returns the revision to pass to [`Link::live`].
    pub async fn replace_sites(&self, drafts: &[Draft]) -> Result<u64, SessionError> {
        let listing = self.link.call(&List).await?;
        let mut push = self.sign(drafts, &listing)?;
        let kept: HashSet<SiteId> = drafts.iter().map(|draft| self.id(draft)).collect();
        let present = listing.sites.iter().filter(|site| site.state != SiteState::Removed);
        push.remove.extend(present.map(|site| site.id).filter(|id| !kept.contains(id)));
        self.link.call(&push).await
    }

    /// The site as the provisioner has it.
    pub async fn fetch(&self, id: SiteId) -> Result<VerifiedSite, SessionError> {
        let (site, files) = self.link.call(&Fetch(id)).await?;
        let site =
            site.verify(|digest| files.iter().find(|file| file.digest() == *digest).cloned())?;
        if site.id() == id { Ok(site) } else { Err(SiteError::Signature.into()) }
    }

    /// Returns the keys that may then purge the site.
    pub async fn change_delegates(
        &self,
        site: SiteId,
        add: Option<PublicKey>,
        revoke: Option<PublicKey>,
    ) -> Result<Vec<PublicKey>, SessionError> {
        self.link.call(&ChangeDelegates { site, add, revoke }).await
    }

    /// See [`ReadLog`]. A [`log_reader`](Self::log_reader) opens the blocks.
    pub async fn read_log(
        &self,
        site: SiteId,
        from: u64,
        wait: bool,
    ) -> Result<LogPage, SessionError> {
        self.link.call(&ReadLog { site, from, wait }).await
    }

    pub fn log_reader(&self, site: SiteId) -> journal::Reader {
        let record_key = self.keys.record_key(site, &self.link.provisioner);
        journal::Reader::new(self.keys.log_secret(site), provisioner::log_key(&record_key))
    }

    pub fn id(&self, draft: &Draft) -> SiteId {
        SiteId::new(&self.keys.public_key(), &draft.name)
    }

    /// Each site gets the highest version that the owner or the provisioner knows, plus one.
    fn sign(&self, drafts: &[Draft], listing: &Listing) -> Result<Push, SessionError> {
        let mut ledger: Ledger = self.home.read(LEDGER)?.unwrap_or_default();
        for listed in &listing.sites {
            let known = ledger.versions.entry(listed.id).or_default();
            *known = listed.version.max(*known);
        }
        let mut held: HashSet<Digest> = listing.files.iter().copied().collect();
        let file_key = self.keys.file_key(&self.link.provisioner);
        let mut push = Push { sites: Vec::new(), remove: Vec::new(), files: Vec::new(), file_key };
        for draft in drafts {
            let (id, name) = (self.id(draft), draft.name.clone());
            let version = ledger.versions.entry(id).or_default();
            *version = version.checked_add(1).ok_or(SessionError::LastVersion(name.clone()))?;
            let (mut content, mut client_key) = (draft.content.clone(), draft.client_key.clone());
            if draft.issue_client_cert {
                (content.client_chain, client_key) = Some(self.keys.origin_ca(id).issue()?).unzip();
            }
            let site = Site {
                owner: self.keys.public_key(),
                name,
                version: *version,
                expires: None,
                lease: draft.lease,
                policy: self.policy.clone(),
                log_reader: Recipient::of(&self.keys.log_secret(id)),
                content,
            };
            push.files
                .extend(draft.files.iter().filter(|file| held.insert(file.digest())).cloned());
            push.sites.push(Pushed {
                site: site.sign(self.keys.signer()),
                keys: draft.keys.iter().cloned().chain(client_key).collect(),
                record_key: self.keys.record_key(id, &self.link.provisioner),
            });
        }
        // Before the push, so that no crash lets one version number be signed twice.
        self.home.write(LEDGER, &ledger)?;
        Ok(push)
    }
}
