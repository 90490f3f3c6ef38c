//! An owner's channel to a provisioner that their policy accepts.

use std::collections::HashSet;
use std::time::Duration;

use channel::{Admitted, CallError, Client, Credential};
use clock::Clock;
use protocol::FRAME_LIMIT;
use protocol::feed::Outcome;
use protocol::provisioner::{self, Await, DialError, List, Listing, Push, Pushed, SiteState};
use secret::Digest;
use site::{Draft, Site, SiteId};
use tee::{Policy, Refusal};

use crate::home::{LEDGER, Ledger};
use crate::{Contact, Home, HomeError, OwnerKeys};

#[derive(Debug)]
pub struct Session {
    home: Home,
    keys: OwnerKeys,
    policy: Policy,
    provisioner: Admitted,
    client: Client,
}

#[derive(Debug, thiserror::Error)]
pub enum SessionError {
    #[error(transparent)]
    Home(#[from] HomeError),
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("the policy refuses the provisioner: {0}")]
    Refused(#[from] Refusal),
    #[error("the provisioner did not do it: {0}")]
    Call(#[from] CallError),
    #[error("the provisioner claims that {0:?} has reached the highest version there is")]
    LastVersion(String),
}

/// Enough to check and store ten thousand sites on a slow disk.
const DEADLINE: Duration = Duration::from_secs(120);

impl Session {
    pub async fn open(home: &Home, contact: &Contact, clock: &Clock) -> Result<Self, SessionError> {
        let (keys, policy) = (OwnerKeys::open(home)?, contact.policy.clone());
        let credential = Credential::Owner(keys.signer().clone());
        let (link, peer) =
            provisioner::dial(&contact.addresses, &credential, Some(&policy), clock).await?;
        let provisioner = peer.admit(&policy, clock.now())?;
        Ok(Self {
            home: home.clone(),
            keys,
            policy,
            provisioner,
            client: Client::new(link, FRAME_LIMIT),
        })
    }

    /// Signs and pushes `drafts` under the session's policy, and removes the owner's other sites,
    /// all in one durable step. Returns the revision to pass to [`live`](Self::live).
    pub async fn replace_sites(&self, drafts: &[Draft]) -> Result<u64, SessionError> {
        let listing = self.client.call(&List, DEADLINE).await?;
        let mut push = self.sign(drafts, &listing)?;
        let kept: HashSet<SiteId> = drafts.iter().map(|draft| self.id(draft)).collect();
        let present = listing.sites.iter().filter(|site| site.state != SiteState::Removed);
        push.remove.extend(present.map(|site| site.id).filter(|id| !kept.contains(id)));
        Ok(self.client.call(&push, DEADLINE).await?)
    }

    /// Waits until at least `conclaves` are connected and all serve `revision`, or for a minute.
    pub async fn live(&self, revision: u64, conclaves: usize) -> Result<Outcome, SessionError> {
        Ok(self.client.call(&Await { revision, conclaves }, 2 * Await::PATIENCE).await?)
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
        let file_key = self.keys.file_key(&self.provisioner);
        let mut push = Push { sites: Vec::new(), remove: Vec::new(), files: Vec::new(), file_key };
        for draft in drafts {
            let (id, name) = (self.id(draft), draft.name.clone());
            let version = ledger.versions.entry(id).or_default();
            *version = version.checked_add(1).ok_or(SessionError::LastVersion(name.clone()))?;
            let site = Site {
                owner: self.keys.public_key(),
                name,
                version: *version,
                expires: None,
                lease: draft.lease,
                policy: self.policy.clone(),
                content: draft.content.clone(),
            };
            push.files
                .extend(draft.files.iter().filter(|file| held.insert(file.digest())).cloned());
            push.sites.push(Pushed {
                site: site.sign(self.keys.signer()),
                keys: draft.keys.clone(),
                record_key: self.keys.record_key(id, &self.provisioner),
            });
        }
        // Before the push, so that no crash lets one version number be signed twice.
        self.home.write(LEDGER, &ledger)?;
        Ok(push)
    }
}
