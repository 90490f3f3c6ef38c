//! An attested link to one provisioner, and the audits that keep its evidence fresh.

use std::net::SocketAddr;
use std::time::Duration;

use channel::{AttestedPeer, Client, Credential, Nonce, Peer, Session};
use clock::{Clock, Time};
use manifest::Role;
use parking_lot::Mutex;
use protocol::FRAME_LIMIT;
use protocol::feed::Lease;
use protocol::fleet::{Audit, Challenge, Join};
use protocol::provisioner;
use protocol::tenancy::Scope;
use site::VerifiedSite;

use crate::agent::Outage;

pub(crate) struct Link {
    pub(crate) client: Client,
    session: Session,
    credential: Credential,
    clock: Clock,
    scope: Scope,
    /// The provisioner as its last evidence showed it, and when that was asked for.
    standing: Mutex<(AttestedPeer, Time)>,
    /// The provisioner keeps one challenge at a time.
    auditing: tokio::sync::Mutex<()>,
}

const DEADLINE: Duration = Duration::from_secs(10);

impl Link {
    pub(crate) async fn open(
        address: &[SocketAddr],
        credential: Credential,
        join: &Join,
        clock: &Clock,
    ) -> Result<Self, Outage> {
        let asked = clock.now();
        let (stream, peer) = provisioner::dial(address, &credential, None, clock).await?;
        let (session, client) = (stream.session().clone(), Client::new(stream, FRAME_LIMIT));
        client.call(join, DEADLINE).await?;
        let (standing, auditing) = (Mutex::new((peer, asked)), Default::default());
        let (clock, scope) = (clock.clone(), join.scope);
        Ok(Self { client, session, credential, clock, scope, standing, auditing })
    }

    pub(crate) fn audited(&self) -> Time {
        self.standing.lock().1
    }

    /// Whether an audit would now add a third to a lease, so that an outage has two thirds to end in.
    pub(crate) fn would_renew<S>(&self, lease: &Lease<S>, now: Time) -> bool {
        lease.site.is_renewal(lease.site.lease_end(self.audited()), lease.site.lease_end(now), 3)
    }

    /// A lease counts only from a provisioner that the site's policy accepts, and for no longer
    /// than the owner allowed.
    pub(crate) fn accept(&self, site: &VerifiedSite, end: Time) -> Result<Time, String> {
        let now = self.clock.now();
        match self.standing.lock().0.admit(&site.policy, now) {
            Ok(_) if !self.scope.covers(&site.owner) => {
                Err("it was sent to a keyserver that is not its owner's".into())
            }
            Ok(_) => Ok(end.min(site.lease_end(now))),
            Err(refusal) => Err(format!("the keyserver refuses this provisioner: {refusal}")),
        }
    }

    pub(crate) async fn audit(&self) -> Result<(), Outage> {
        fn failed(cause: impl ToString) -> Outage {
            Outage::Audit(cause.to_string())
        }
        let _one = self.auditing.lock().await;
        let (asked, nonce) = (self.clock.spend().map_err(failed)?, Nonce::generate());
        let theirs = self.client.call(&Challenge, DEADLINE).await?;
        let proof = self.session.prove(&self.credential, &theirs).await.map_err(failed)?;
        let proof = self.client.call(&Audit { proof, nonce }, DEADLINE).await?;
        match self.session.verify(&proof, &nonce, &[Role::Provisioner], asked).map_err(failed)? {
            Peer::Attested(peer) => *self.standing.lock() = (peer, asked),
            Peer::Owner(_) => return Err(failed("the provisioner gave no evidence")),
        }
        Ok(())
    }
}
