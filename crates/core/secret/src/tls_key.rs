//! A site's private key.

use std::fmt;
use std::sync::Arc;

use rustls::sign::SigningKey;
use rustls::{SignatureAlgorithm, SignatureScheme};
use rustls_pki_types::PrivateKeyDer;
use serde::{Deserialize, Serialize};
use x509_cert::der::Decode;
use x509_cert::der::asn1::{ObjectIdentifier, UintRef};
use x509_cert::spki::SubjectPublicKeyInfoRef;

use crate::pem::{self, Content};
use crate::{Certificate, Secret};

/// A private key in PKCS#8, PKCS#1 or SEC1 DER.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsKey(Secret);

/// The kinds of key that a site may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KeyKind {
    P256,
    P384,
    Ed25519,
    Rsa,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error("it holds no private key, in PEM or DER")]
    Missing,
    #[error("the key is encrypted and there is no passphrase; decrypt it with `openssl pkey`")]
    Encrypted,
    #[error("its PEM block is damaged or cut short")]
    Damaged,
    #[error("the key is not RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519")]
    Unsupported,
}

impl TlsKey {
    /// The keys in a PEM or DER file, which may hold other blocks too.
    pub fn read_all(file: &[u8]) -> Result<Vec<Self>, KeyError> {
        let blocks = pem::blocks(file);
        let mut keys = Vec::new();
        if blocks.is_empty() && is_encrypted_pkcs8(file) {
            return Err(KeyError::Encrypted);
        } else if blocks.is_empty() && PrivateKeyDer::try_from(file).is_ok() {
            keys.push(Self::from(Secret::new(file.to_vec())));
        }
        for block in blocks.into_iter().filter(|block| block.label.ends_with("PRIVATE KEY")) {
            match block.content {
                Content::Der(der) if !block.label.starts_with("ENCRYPTED") => keys.push(Self(der)),
                Content::Der(_) | Content::Encrypted => return Err(KeyError::Encrypted),
                Content::Damaged => return Err(KeyError::Damaged),
            }
        }
        keys.iter().try_for_each(|key| key.load().map(drop))?;
        if keys.is_empty() { Err(KeyError::Missing) } else { Ok(keys) }
    }

    /// Hands the key to AWS-LC, ready to sign.
    pub fn load(&self) -> Result<Arc<dyn SigningKey>, KeyError> {
        let der = PrivateKeyDer::try_from(self.0.expose()).map_err(|_| KeyError::Unsupported)?;
        let key = rustls::crypto::aws_lc_rs::sign::any_supported_type(&der)
            .map_err(|_| KeyError::Unsupported)?;
        match key.public_key().and_then(|spki| KeyKind::of(&spki)) {
            Some(_) => Ok(key),
            None => Err(KeyError::Unsupported),
        }
    }

    pub fn belongs_to(&self, certificate: &Certificate) -> bool {
        let same = |key: Arc<dyn SigningKey>| {
            key.public_key().is_some_and(|spki| *spki == *certificate.public_key())
        };
        self.load().is_ok_and(same)
    }
}

/// `EncryptedPrivateKeyInfo` opens with an algorithm from PKCS#5 or PKCS#12 (RFC 5958, 3).
fn is_encrypted_pkcs8(der: &[u8]) -> bool {
    const PKCS: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01";
    let scheme = |oid: &[u8]| oid.starts_with(PKCS) && matches!(oid.last(), Some(5 | 12));
    der.windows(PKCS.len() + 1).take(12).any(scheme)
}

impl From<Secret> for TlsKey {
    fn from(der: Secret) -> Self {
        Self(der)
    }
}

impl AsRef<Secret> for TlsKey {
    fn as_ref(&self) -> &Secret {
        &self.0
    }
}

const RSA: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.1.1");
const ED25519: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.101.112");
const P256: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.10045.3.1.7");
const P384: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.132.0.34");

impl KeyKind {
    /// The kind of a DER `SubjectPublicKeyInfo`, if Phoenix supports it.
    pub fn of(spki: &[u8]) -> Option<Self> {
        let info = SubjectPublicKeyInfoRef::from_der(spki).ok()?;
        match (info.algorithm.oid, info.algorithm.parameters_oid()) {
            (RSA, _) => {
                let numbers = Vec::<UintRef<'_>>::from_der(info.subject_public_key.as_bytes()?);
                let modulus = numbers.ok()?.first()?.as_bytes().len();
                (2048..=4096).contains(&(modulus * 8)).then_some(Self::Rsa)
            }
            (ED25519, _) => Some(Self::Ed25519),
            (_, Ok(P256)) => Some(Self::P256),
            (_, Ok(P384)) => Some(Self::P384),
            _ => None,
        }
    }

    /// The TLS signature schemes that such a key signs with, best first.
    pub fn schemes(self) -> &'static [SignatureScheme] {
        match self {
            Self::P256 => &[SignatureScheme::ECDSA_NISTP256_SHA256],
            Self::P384 => &[SignatureScheme::ECDSA_NISTP384_SHA384],
            Self::Ed25519 => &[SignatureScheme::ED25519],
            Self::Rsa => &[
                SignatureScheme::RSA_PSS_SHA256,
                SignatureScheme::RSA_PSS_SHA384,
                SignatureScheme::RSA_PSS_SHA512,
                SignatureScheme::RSA_PKCS1_SHA256,
                SignatureScheme::RSA_PKCS1_SHA384,
                SignatureScheme::RSA_PKCS1_SHA512,
            ],
        }
    }

    pub fn algorithm(self) -> SignatureAlgorithm {
        match self {
            Self::P256 | Self::P384 => SignatureAlgorithm::ECDSA,
            Self::Ed25519 => SignatureAlgorithm::ED25519,
            Self::Rsa => SignatureAlgorithm::RSA,
        }
    }
}

impl fmt::Display for KeyKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::P256 => "P-256",
            Self::P384 => "P-384",
            Self::Ed25519 => "Ed25519",
            Self::Rsa => "RSA",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_loads_however_its_file_was_saved() {
        let made = rcgen::generate_simple_self_signed(["a.test".to_owned()]).unwrap();
        let (key, certificate) = (made.signing_key.serialize_pem(), made.cert.pem());
        let files: [Vec<u8>; 6] = [
            made.signing_key.serialize_der(),
            format!("\u{feff}{}", key.replace('\n', "\r\n")).into(),
            format!("Bag Attributes\n  {}\nthe end", key.replace('\n', "\n  ")).into(),
            format!("{}{key}", certificate.trim_end()).into(),
            (pem::encode("EC PARAMETERS", b"\x06\x01\x00") + &key).into(),
            format!("\u{feff}{key}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ];
        let certificate = Certificate::read_all(certificate.as_bytes()).unwrap().remove(0);
        for file in files {
            assert!(TlsKey::read_all(&file).unwrap()[0].belongs_to(&certificate));
        }
    }

    #[test]
    fn a_file_with_no_usable_key_says_why() {
        let p521 = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P521_SHA512).unwrap();
        let legacy = "-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\n-----END RSA";
        for (file, error) in [
            (String::new(), KeyError::Missing),
            (pem::encode("ENCRYPTED PRIVATE KEY", b"x"), KeyError::Encrypted),
            (legacy.to_owned(), KeyError::Encrypted),
            (p521.serialize_pem()[..100].to_owned(), KeyError::Damaged),
            (p521.serialize_pem(), KeyError::Unsupported),
        ] {
            assert_eq!(TlsKey::read_all(file.as_bytes()), Err(error));
        }
    }
}
