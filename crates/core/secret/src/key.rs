//! Symmetric keys: derivation and authenticated encryption.

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hkdf::{HKDF_SHA256, Prk};

use crate::{Digest, Secret, fill_random, random};

/// 32 uniformly random bytes. Use each key for one purpose, and [`derive`](Self::derive) the rest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key(Secret);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("it was changed, or made with another key")]
pub struct NotAuthentic;

const LENGTH: usize = 32;
/// PKCS#8 for a P-256 key, up to its 32 bytes, with the optional public half left out (RFC 5915).
const PKCS8_START: &[u8] = b"\x30\x41\x02\x01\x00\
    \x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07\
    \x04\x27\x30\x25\x02\x01\x01\x04\x20";

impl Key {
    pub fn generate() -> Self {
        let mut bytes = vec![0; LENGTH];
        fill_random(&mut bytes);
        Self(Secret::new(bytes))
    }

    /// HKDF-Expand with SHA-256. Stored data depends on each `label`, so none may ever change.
    pub fn derive(&self, label: &str, context: &[&[u8]]) -> Self {
        let mut bytes = vec![0; LENGTH];
        Prk::new_less_safe(HKDF_SHA256, self.expose())
            .expand(&[&Digest::of_parts(label, context).0], HKDF_SHA256)
            .and_then(|output| output.fill(&mut bytes))
            .expect("one block is within HKDF's limit");
        Self(Secret::new(bytes))
    }

    /// Returns a random nonce, the ciphertext and its tag. AES-256-GCM-SIV stays authentic even
    /// if a cloned machine repeats a nonce.
    pub fn encrypt(&self, context: &[u8], plaintext: &[u8]) -> Vec<u8> {
        let nonce: [u8; NONCE_LEN] = random();
        let mut body = Vec::with_capacity(plaintext.len() + AES_256_GCM_SIV.tag_len());
        body.extend_from_slice(plaintext);
        self.cipher()
            .seal_in_place_append_tag(Nonce::from(&nonce), Aad::from(context), &mut body)
            .expect("what fits in memory is within the cipher's limit");
        [&nonce[..], &body].concat()
    }

    pub fn decrypt(&self, context: &[u8], ciphertext: &[u8]) -> Result<Secret, NotAuthentic> {
        let (nonce, body) = ciphertext.split_first_chunk::<NONCE_LEN>().ok_or(NotAuthentic)?;
        let mut body = body.to_vec();
        let opened = self.cipher().open_in_place(Nonce::from(nonce), Aad::from(context), &mut body);
        let length = opened.map_err(|_| NotAuthentic)?.len();
        body.truncate(length);
        Ok(Secret::new(body))
    }

    /// This key as a P-256 private key. AWS-LC refuses the one in 2^32 that is out of range.
    pub fn to_p256_pkcs8(&self) -> Secret {
        Secret::new([PKCS8_START, self.expose()].concat())
    }

    pub fn expose(&self) -> &[u8] {
        self.0.expose()
    }

    fn cipher(&self) -> LessSafeKey {
        let key = UnboundKey::new(&AES_256_GCM_SIV, self.expose());
        LessSafeKey::new(key.expect("a key has 32 bytes"))
    }
}

impl TryFrom<Secret> for Key {
    type Error = NotAuthentic;

    fn try_from(secret: Secret) -> Result<Self, NotAuthentic> {
        if secret.expose().len() == LENGTH { Ok(Self(secret)) } else { Err(NotAuthentic) }
    }
}

impl AsRef<Secret> for Key {
    fn as_ref(&self) -> &Secret {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_key_context_and_bytes_decrypt() {
        let key = Key::generate();
        let sealed = key.encrypt(b"here", b"text");
        assert_eq!(key.decrypt(b"here", &sealed).unwrap().expose(), b"text");
        assert_eq!(key.decrypt(b"there", &sealed), Err(NotAuthentic));
        assert_eq!(key.derive("other", &[]).decrypt(b"here", &sealed), Err(NotAuthentic));
        for at in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[at] ^= 1;
            assert_eq!(key.decrypt(b"here", &changed), Err(NotAuthentic));
            assert_eq!(key.decrypt(b"here", &sealed[..at]), Err(NotAuthentic));
        }
    }

    #[test]
    fn debug_shows_no_key() {
        assert_eq!(format!("{:?}", Key::generate()), "Key(Secret(..))");
    }
}
