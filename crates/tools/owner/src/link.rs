//! A channel to a provisioner that a policy accepts, for an owner, a purge key or the operator.

use std::net::SocketAddr;
use std::time::Duration;

use channel::{Admitted, Call, CallError, Client, Credential};
use clock::Clock;
use futures_util::future::join_all;
use notation::Domain;
use protocol::FRAME_LIMIT;
use protocol::feed::Outcome;
use protocol::provisioner::{self, Await, DialError, Find, Peers};
use secret::{PublicKey, Signer};
use site::SiteId;
use tee::{Policy, Refusal};

use crate::Contact;

#[derive(Clone, Debug)]
pub struct Link {
    key: Signer,
    pub(crate) contact: Contact,
    pub(crate) clock: Clock,
    pub(crate) provisioner: Admitted,
    client: Client,
}

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("the policy refuses the provisioner: {0}")]
    Refused(#[from] Refusal),
    #[error("the provisioner did not do it: {0}")]
    Call(#[from] CallError),
}

/// An address that gave no link, and why.
type Silent = (SocketAddr, LinkError);

/// Enough to check and store ten thousand sites on a slow disk.
const DEADLINE: Duration = Duration::from_secs(120);
const MAX_REPLICAS: usize = 16;

impl Link {
    /// Opens a channel to the first replica that gives one.
    pub async fn open(key: &Signer, contact: &Contact, clock: &Clock) -> Result<Self, LinkError> {
        let (credential, Contact { addresses, policy }) = (Credential::Owner(key.clone()), contact);
        let (link, peer) = provisioner::dial(addresses, &credential, Some(policy), clock).await?;
        Ok(Self {
            key: key.clone(),
            contact: contact.clone(),
            clock: clock.clone(),
            provisioner: peer.admit(policy, clock.now())?,
            client: Client::new(link, FRAME_LIMIT),
        })
    }

    pub async fn call<C: Call>(&self, call: &C) -> Result<C::Reply, LinkError> {
        Ok(self.client.call(call, DEADLINE).await?)
    }

    /// Tells replicas apart.
    pub fn identity(&self) -> Option<PublicKey> {
        self.provisioner.peer().key()
    }

    pub async fn find(&self, domain: &Domain) -> Result<SiteId, LinkError> {
        self.call(&Find(domain.clone())).await
    }

    /// A link to each replica that can be reached, this one first. Each knows only its own edges.
    pub async fn replicas(&self) -> Result<Vec<Self>, LinkError> {
        Ok(self.roll_call().await?.0)
    }

    /// The same, and why each other address gave no link.
    pub async fn roll_call(&self) -> Result<(Vec<Self>, Vec<Silent>), LinkError> {
        let mut addresses = [self.call(&Peers).await?, self.contact.addresses.clone()].concat();
        addresses.sort();
        addresses.dedup();
        let (mut all, mut silent) = (vec![self.clone()], Vec::new());
        if addresses.len() > 1 {
            let open = async |&address: &_| {
                let contact = Contact { addresses: vec![address], ..self.contact.clone() };
                Self::open(&self.key, &contact, &self.clock).await.map_err(|cause| (address, cause))
            };
            for opened in join_all(addresses.iter().take(MAX_REPLICAS).map(&open)).await {
                match opened {
                    Ok(link) if all.iter().any(|known| known.identity() == link.identity()) => {}
                    Ok(link) => all.push(link),
                    Err(failure) => silent.push(failure),
                }
            }
        }
        Ok((all, silent))
    }

    /// The replies of all replicas that give one. It fails only if this one's call does.
    pub async fn call_all<C: Call>(&self, call: &C) -> Result<Vec<C::Reply>, LinkError> {
        Self::call_each(&self.replicas().await?, call).await
    }

    /// The replies of those of `replicas` that give one. It fails only if the first one's call does.
    pub async fn call_each<C: Call>(
        replicas: &[Self],
        call: &C,
    ) -> Result<Vec<C::Reply>, LinkError> {
        let mut replies = join_all(replicas.iter().map(|link| link.call(call))).await.into_iter();
        let own = replies.next().transpose()?;
        Ok(own.into_iter().chain(replies.flatten()).collect())
    }

    /// Waits until every connected edge serves `revision`, or for a minute. Each replica waits
    /// for at least `conclaves` of them.
    pub async fn live(&self, revision: u64, conclaves: usize) -> Result<Outcome, LinkError> {
        let mut all = Outcome::default();
        self.call_all(&Await { revision, conclaves })
            .await?
            .into_iter()
            .for_each(|one| all.add(one));
        Ok(all)
    }

    /// A site with a policy of its own may go only to a provisioner that this policy accepts too.
    pub(crate) fn admit(&self, policy: &Policy) -> Result<Admitted, LinkError> {
        Ok(self.provisioner.peer().admit(policy, self.clock.now())?)
    }
}
