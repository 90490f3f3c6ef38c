//! Encrypting to someone who is not there: X25519 between their lasting key and a throwaway one.

use std::fmt;

use aws_lc_rs::agreement::{PrivateKey, UnparsedPublicKey, X25519, agree};
use aws_lc_rs::hmac;
use serde::{Deserialize, Serialize};

use crate::{Key, NotAuthentic, Secret};

/// The public half of a [`Key`] that is used for agreement.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Recipient(#[serde(with = "serde_bytes")] pub [u8; 32]);

impl Recipient {
    pub fn of(private: &Key) -> Self {
        let public = x25519(private).compute_public_key().expect("every X25519 key has one");
        Self(public.as_ref().try_into().expect("X25519 keys have 32 bytes"))
    }

    /// A new key for this recipient, and the throwaway public key that must go with whatever it
    /// encrypts. The key also depends on `sender`, a secret that proves who wrote.
    pub fn encapsulate(&self, sender: &Key) -> Result<(Key, Recipient), NotAuthentic> {
        let private = Key::generate();
        let throwaway = Self::of(&private);
        Ok((shared(&private, self, sender, [&throwaway.0, &self.0])?, throwaway))
    }

    /// The key that [`encapsulate`](Self::encapsulate) made along with this throwaway key.
    pub fn decapsulate(&self, private: &Key, sender: &Key) -> Result<Key, NotAuthentic> {
        shared(private, self, sender, [&self.0, &Self::of(private).0])
    }
}

/// HKDF (RFC 5869) with `sender` as the salt, and both public keys in the context.
fn shared(
    own: &Key,
    peer: &Recipient,
    sender: &Key,
    both: [&[u8]; 2],
) -> Result<Key, NotAuthentic> {
    agree(&x25519(own), UnparsedPublicKey::new(&X25519, peer.0), NotAuthentic, |point| {
        let extracted = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, sender.expose()), point);
        Ok(Key::try_from(Secret::new(extracted.as_ref().to_vec()))?
            .derive("phoenix recipient", &both))
    })
}

fn x25519(private: &Key) -> PrivateKey {
    PrivateKey::from_private_key(&X25519, private.expose()).expect("any 32 bytes are an X25519 key")
}

impl fmt::Debug for Recipient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(&self.0[..4]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_needs_both_the_recipients_and_the_senders_secret() {
        let (private, sender, other) = (Key::generate(), Key::generate(), Key::generate());
        let (key, throwaway) = Recipient::of(&private).encapsulate(&sender).unwrap();
        assert_eq!(throwaway.decapsulate(&private, &sender).unwrap(), key);
        assert_ne!(throwaway.decapsulate(&other, &sender).unwrap(), key);
        assert_ne!(throwaway.decapsulate(&private, &other).unwrap(), key);
        assert_eq!(Recipient([0; 32]).encapsulate(&sender), Err(NotAuthentic));
    }
}
