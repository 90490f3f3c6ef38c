//! What only a keyserver's owner may ask, on the attested channel. [`List`](super::List),
//! [`Generate`](super::Generate) and [`Delete`](super::Delete) work there too.

use secret::{Key, PublicKey};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use site::SiteKey;

use super::{KeyId, Rules, Stub};

/// The state of the store.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// There is no store yet.
    New,
    /// This build cannot open the seal.
    Locked(Wrapped),
    Open {
        identity: PublicKey,
        sealing: Sealing,
    },
}

/// The store's key, encrypted to the owner.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Wrapped(pub ByteBuf);

/// Which builds can open the store without its owner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sealing {
    /// Only this one.
    #[default]
    Measurement,
    /// Any from the same signer.
    Signer,
}

/// Makes the store or opens it, and seals its key anew.
#[derive(Debug, Serialize, Deserialize)]
pub struct Unlock {
    #[serde(with = "secret::exposed")]
    pub key: Key,
    /// `key`, in the form that the store keeps for the owner.
    pub wrapped: Wrapped,
    pub sealing: Sealing,
}

/// Seals an open store's key in another way.
#[derive(Debug, Serialize, Deserialize)]
pub struct Reseal(pub Sealing);

/// Stores a key, or gives new rules to one that is stored already.
#[derive(Debug, Serialize, Deserialize)]
pub struct Import {
    pub key: SiteKey,
    pub rules: Rules,
}

/// Replaces a stored key's rules.
#[derive(Debug, Serialize, Deserialize)]
pub struct Allow {
    pub key: KeyId,
    pub rules: Rules,
}

/// A PKCS#10 request for these DNS names and IP addresses, as PEM. The keyserver writes all of it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Csr {
    pub key: KeyId,
    pub names: Vec<String>,
}

crate::calls! {
    Status = "keys.status" -> Standing,
    Unlock = "keys.unlock" -> (),
    Reseal = "keys.reseal" -> (),
    Import = "keys.import" -> Stub,
    Allow = "keys.allow" -> (),
    Csr = "keys.csr" -> String,
}
