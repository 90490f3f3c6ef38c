//! A site's certificates, and the keys that go with them.

use secret::{Certificate, Digest, KeyKind, TlsKey};
use serde::{Deserialize, Serialize};

/// A certificate for a kind of key that Phoenix supports, then its issuers in order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<Certificate>", into = "Vec<Certificate>")]
pub struct Chain {
    certificates: Vec<Certificate>,
    kind: KeyKind,
}

/// Names a private key by the hash of its public half.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct KeyId(Digest);

/// A private key on its way from an owner to a provisioner, or from there to a keyserver.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SiteKey(#[serde(with = "secret::exposed")] pub TlsKey);

const MAX_LENGTH: usize = 10;

impl Chain {
    pub fn certificates(&self) -> &[Certificate] {
        &self.certificates
    }

    pub fn leaf(&self) -> &Certificate {
        &self.certificates[0]
    }

    pub fn key_kind(&self) -> KeyKind {
        self.kind
    }

    pub fn key_id(&self) -> KeyId {
        KeyId::of(self.leaf().public_key())
    }
}

impl TryFrom<Vec<Certificate>> for Chain {
    type Error = &'static str;

    fn try_from(certificates: Vec<Certificate>) -> Result<Self, Self::Error> {
        if certificates.len() > MAX_LENGTH {
            return Err("a chain has at most 10 certificates");
        }
        let leaf = certificates.first().ok_or("a chain needs a certificate")?;
        let kind = leaf.key_kind().ok_or("the certificate is for an unsupported kind of key")?;
        Ok(Self { certificates, kind })
    }
}

impl From<Chain> for Vec<Certificate> {
    fn from(chain: Chain) -> Self {
        chain.certificates
    }
}

impl KeyId {
    /// From a DER `SubjectPublicKeyInfo`.
    pub fn of(public_key: &[u8]) -> Self {
        Self(Digest::of(public_key))
    }
}
