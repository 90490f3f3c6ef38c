//! Who is at the other end. Only a [`Session`](crate::Session) makes these values.

use std::sync::Arc;

use clock::Time;
use manifest::Role;
use secret::PublicKey;
use tee::{Claims, Policy, Refusal};

#[derive(Clone, Debug)]
pub enum Peer {
    Owner(OwnerPeer),
    /// From [`accept`](crate::accept), a keyserver or another provisioner.
    Attested(AttestedPeer),
}

/// The peer holds this key. Whether the key is that of an admitted owner is another question.
#[derive(Clone, Debug)]
pub struct OwnerPeer(pub(super) PublicKey);

/// The peer gave fresh and genuine evidence, bound to this channel. It may still run any code at
/// all: nothing may go to it until a policy has [admitted](Self::admit) it.
#[derive(Clone, Debug)]
pub struct AttestedPeer {
    pub(super) role: Role,
    pub(super) claims: Arc<Claims>,
    pub(super) key: Option<PublicKey>,
}

/// A policy accepted this peer. Every function that releases a secret takes one.
#[derive(Clone, Debug)]
pub struct Admitted(AttestedPeer);

impl OwnerPeer {
    pub fn key(&self) -> PublicKey {
        self.0
    }
}

impl AttestedPeer {
    /// Applies the policy's `[[provisioner]]` entries to a provisioner, and its `[[conclave]]`
    /// entries to a keyserver.
    pub fn admit(&self, policy: &Policy, now: Time) -> Result<Admitted, Refusal> {
        match self.role {
            Role::Provisioner => policy.check_provisioner(&self.claims, self.key, now)?,
            Role::Keyserver => policy.check_conclave(&self.claims, now)?,
            _ => return Err(wrong_role(self.role, "keyserver or provisioner")),
        }
        Ok(Admitted(self.clone()))
    }

    /// Applies the policy's `[[conclave]]` entries to a member that may draw an owner's deposit.
    pub fn admit_to_deposit(&self, policy: &Policy, now: Time) -> Result<Admitted, Refusal> {
        match self.role {
            Role::Keyserver | Role::Fsserver => policy.check_conclave(&self.claims, now)?,
            _ => return Err(wrong_role(self.role, "keyserver or fsserver")),
        }
        Ok(Admitted(self.clone()))
    }

    pub fn role(&self) -> Role {
        self.role
    }

    pub fn claims(&self) -> &Claims {
        &self.claims
    }

    /// The identity key that it proved, if any.
    pub fn key(&self) -> Option<PublicKey> {
        self.key
    }
}

impl Admitted {
    pub fn peer(&self) -> &AttestedPeer {
        &self.0
    }
}

pub(super) fn wrong_role(found: impl ToString, wanted: impl ToString) -> Refusal {
    Refusal::Role { found: found.to_string(), wanted: wanted.to_string() }
}
