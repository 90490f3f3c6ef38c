//! Proofs that hold for one TLS connection and one challenge only.

use std::fmt;
use std::io;

use clock::Time;
use manifest::Role;
use secret::{Digest, PublicKey, Signature, Signer};
use serde::{Deserialize, Serialize};
use tee::{Evidence, Refusal};

use super::credential::Credential;
use super::handshake::HandshakeError;
use super::peer::{AttestedPeer, OwnerPeer, Peer, wrong_role};
use super::tls::{Exporter, Side};

/// Makes and checks proofs for one connection, without keeping it open.
///
/// The handshake does so once in each direction. An audit does it again on the open channel, with
/// a new [`Nonce`] and [`Proof`] carried in calls.
#[derive(Clone)]
pub struct Session {
    pub(super) exporter: Exporter,
    pub(super) side: Side,
    pub(super) own_tls_key: Vec<u8>,
    pub(super) peer_tls_key: Vec<u8>,
}

/// The verifier's challenge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nonce(#[serde(with = "serde_bytes")] [u8; 32]);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Proof {
    /// An owner has none.
    pub(super) evidence: Option<Evidence>,
    pub(super) key: Option<(PublicKey, Signature)>,
}

const BINDING: &str = "phoenix attested channel 1";
const OWNER_KEY: &str = "phoenix channel owner key 1";
const IDENTITY_KEY: &str = "phoenix channel identity key 1";

impl Session {
    /// Answers the peer's challenge.
    pub async fn prove(&self, own: &Credential, nonce: &Nonce) -> Result<Proof, HandshakeError> {
        let (attester, signer, label) = match own {
            Credential::Attested { attester, key } => (Some(attester), key.as_ref(), IDENTITY_KEY),
            Credential::Owner(signer) => (None, Some(signer), OWNER_KEY),
        };
        let binding = self.binding(self.side, nonce, signer.map(Signer::public_key))?;
        let evidence = match attester {
            Some(attester) => {
                Some(attester.attest(binding).await.map_err(HandshakeError::Attester)?)
            }
            None => None,
        };
        let key = signer.map(|signer| (signer.public_key(), signer.sign(label, &binding.0)));
        Ok(Proof { evidence, key })
    }

    /// Checks the answer to our own challenge. Evidence must name one of `roles`.
    pub fn verify(
        &self,
        proof: &Proof,
        nonce: &Nonce,
        roles: &[Role],
        now: Time,
    ) -> Result<Peer, Refusal> {
        let key = proof.key.map(|(key, _)| key);
        let binding = self.binding(self.side.other(), nonce, key).map_err(|_| Refusal::Unbound)?;
        let check_key = |label, whose| match &proof.key {
            Some((key, signature)) if key.verify(label, &binding.0, signature).is_ok() => Ok(*key),
            _ => Err(Refusal::KeyNotProved(whose)),
        };
        let Some(evidence) = &proof.evidence else {
            return Ok(Peer::Owner(OwnerPeer(check_key(OWNER_KEY, "owner")?)));
        };
        let claims = evidence.verify(now)?;
        if !claims.report_data.has_binding(&binding) {
            return Err(Refusal::Unbound);
        }
        let named = |role: &Role| claims.report_data.has_role(role.as_str());
        let Some(role) = roles.iter().copied().find(named) else {
            let found = Role::ALL.into_iter().find(named).map_or("unknown", Role::as_str);
            let wanted: Vec<_> = roles.iter().map(|role| role.as_str()).collect();
            return Err(wrong_role(found, wanted.join(" or ")));
        };
        let key = key.map(|_| check_key(IDENTITY_KEY, "identity")).transpose()?;
        Ok(Peer::Attested(AttestedPeer { role, claims: claims.into(), key }))
    }

    /// The exporter ties a proof to this connection, the nonce to this challenge, and the side and
    /// its TLS key keep it from being reflected.
    fn binding(&self, prover: Side, nonce: &Nonce, key: Option<PublicKey>) -> io::Result<Digest> {
        let tls_key = if prover == self.side { &self.own_tls_key } else { &self.peer_tls_key };
        let exported = self.exporter.export(prover, &nonce.0)?;
        let key = key.as_ref().map_or(&[][..], |key| &key.0);
        Ok(Digest::of_parts(BINDING, &[tls_key, &exported, key]))
    }
}

impl Nonce {
    pub fn generate() -> Self {
        Self(secret::random())
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("side", &self.side).finish_non_exhaustive()
    }
}
