//! Ed25519 identities: owners, provisioners, release keys and the `sim` root.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use crate::{Digest, Key, NotAuthentic};

/// The private half of an identity.
#[derive(Clone)]
pub struct Signer(Arc<Ed25519KeyPair>);

/// Written as `ed25519:` and 64 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PublicKey(pub [u8; 32]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature(#[serde(with = "serde_bytes")] pub [u8; 64]);

#[derive(Debug, thiserror::Error)]
#[error("a public key is \"ed25519:\" and 64 hexadecimal digits")]
pub struct PublicKeyError;

impl Signer {
    pub fn from_seed(seed: &Key) -> Self {
        let pair = Ed25519KeyPair::from_seed_unchecked(seed.expose());
        Self(Arc::new(pair.expect("any 32 bytes are a seed")))
    }

    pub fn generate() -> Self {
        Self::from_seed(&Key::generate())
    }

    pub fn public_key(&self) -> PublicKey {
        PublicKey(self.0.public_key().as_ref().try_into().expect("Ed25519 keys have 32 bytes"))
    }

    /// `label` names the purpose, so that a signature made for one is worthless for another.
    pub fn sign(&self, label: &str, message: &[u8]) -> Signature {
        let signature = self.0.sign(&Digest::of_parts(label, &[message]).0);
        Signature(signature.as_ref().try_into().expect("Ed25519 signatures have 64 bytes"))
    }
}

impl fmt::Debug for Signer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Signer").field(&self.public_key()).finish()
    }
}

impl PublicKey {
    pub fn verify(
        &self,
        label: &str,
        message: &[u8],
        signature: &Signature,
    ) -> Result<(), NotAuthentic> {
        UnparsedPublicKey::new(&ED25519, self.0)
            .verify(&Digest::of_parts(label, &[message]).0, &signature.0)
            .map_err(|_| NotAuthentic)
    }
}

impl FromStr for PublicKey {
    type Err = PublicKeyError;

    fn from_str(text: &str) -> Result<Self, PublicKeyError> {
        let digits = text.trim().strip_prefix("ed25519:").ok_or(PublicKeyError)?;
        hex::FromHex::from_hex(digits).map(Self).map_err(|_| PublicKeyError)
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ed25519:{}", hex::encode(self.0))
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

notation::serde_as_text!(PublicKey);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_holds_for_one_key_label_and_message() {
        let signer = Signer::generate();
        let key: PublicKey = signer.public_key().to_string().parse().unwrap();
        let signature = signer.sign("site", b"text");
        assert_eq!(key.verify("site", b"text", &signature), Ok(()));
        assert_eq!(key.verify("purge", b"text", &signature), Err(NotAuthentic));
        assert_eq!(key.verify("site", b"texT", &signature), Err(NotAuthentic));
        let stranger = Signer::generate().public_key();
        assert_eq!(stranger.verify("site", b"text", &signature), Err(NotAuthentic));
    }
}
