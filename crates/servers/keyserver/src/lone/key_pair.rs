//! A private key inside AWS-LC. It signs hashes, in each way that a TLS library may ask for.

use aws_lc_rs::digest::{self, Digest, SHA256, SHA384, SHA512};
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{
    self, ECDSA_P256_SHA256_ASN1_SIGNING, ECDSA_P384_SHA384_ASN1_SIGNING, EcdsaKeyPair,
    Ed25519KeyPair, KeyPair as _, RsaEncoding, RsaKeyPair,
};
use protocol::keys::{Input, KeyType, Refusal};
use secret::{KeyError, KeyKind, Secret, TlsKey};

#[derive(Debug)]
pub(crate) struct KeyPair {
    /// A DER `SubjectPublicKeyInfo`.
    pub(crate) public_key: Vec<u8>,
    pub(crate) kind: KeyKind,
    pub(crate) der: TlsKey,
    private: Private,
}

#[derive(Debug)]
enum Private {
    Rsa(RsaKeyPair),
    /// With the hash that is as long as the curve's order.
    Ecdsa(EcdsaKeyPair, &'static digest::Algorithm),
    Ed25519(Ed25519KeyPair),
}

const ED25519: u16 = 0x0807;

impl KeyPair {
    pub(crate) fn load(key: &TlsKey) -> Result<Self, KeyError> {
        vault::within(|| {
            let der = key.as_ref().expose();
            let ecdsa = |algorithm, hash| {
                EcdsaKeyPair::from_private_key_der(algorithm, der)
                    .map(|it| Private::Ecdsa(it, hash))
            };
            let private = ecdsa(&ECDSA_P256_SHA256_ASN1_SIGNING, &SHA256)
                .or_else(|_| ecdsa(&ECDSA_P384_SHA384_ASN1_SIGNING, &SHA384))
                .or_else(|_| RsaKeyPair::from_pkcs8(der).map(Private::Rsa))
                .or_else(|_| RsaKeyPair::from_der(der).map(Private::Rsa))
                .or_else(|_| Ed25519KeyPair::from_pkcs8_maybe_unchecked(der).map(Private::Ed25519))
                .map_err(|_| KeyError::Unsupported)?;
            let public_key = match &private {
                Private::Rsa(key) => key.public_key().as_der(),
                Private::Ecdsa(key, _) => key.public_key().as_der(),
                Private::Ed25519(key) => key.public_key().as_der(),
            };
            let public_key = public_key.map_err(|_| KeyError::Unsupported)?.as_ref().to_vec();
            let kind = KeyKind::of(&public_key).ok_or(KeyError::Unsupported)?;
            Ok(Self { public_key, kind, der: key.clone(), private })
        })
    }

    pub(crate) fn generate(kind: KeyType) -> Result<TlsKey, Unspecified> {
        let ecdsa = |curve| Ok(EcdsaKeyPair::generate(curve)?.to_pkcs8v1()?.as_ref().to_vec());
        let rsa = |size| Ok(RsaKeyPair::generate(size)?.as_der()?.as_ref().to_vec());
        let der: Result<_, Unspecified> = vault::within(|| match kind {
            KeyType::P256 => ecdsa(&ECDSA_P256_SHA256_ASN1_SIGNING),
            KeyType::P384 => ecdsa(&ECDSA_P384_SHA384_ASN1_SIGNING),
            KeyType::Ed25519 => Ok(Ed25519KeyPair::generate()?.to_pkcs8v1()?.as_ref().to_vec()),
            KeyType::Rsa2048 => rsa(KeySize::Rsa2048),
            KeyType::Rsa3072 => rsa(KeySize::Rsa3072),
            KeyType::Rsa4096 => rsa(KeySize::Rsa4096),
        });
        Ok(Secret::new(der?).into())
    }

    /// The public key without the name of its algorithm.
    pub(crate) fn bare_public_key(&self) -> &[u8] {
        match &self.private {
            Private::Rsa(key) => key.public_key().as_ref(),
            Private::Ecdsa(key, _) => key.public_key().as_ref(),
            Private::Ed25519(key) => key.public_key().as_ref(),
        }
    }

    pub(crate) fn sign(&self, scheme: u16, input: &Input) -> Result<Vec<u8>, Refusal> {
        let signed = match (&self.private, input) {
            (Private::Rsa(key), _) => {
                let (padding, algorithm) = rsa_scheme(scheme).ok_or(Refusal::Scheme)?;
                let (hash, mut bytes) =
                    (hash(algorithm, input)?, vec![0; key.public_modulus_len()]);
                vault::within(|| key.sign_digest(padding, &hash, &mut bytes)).map(|()| bytes)
            }
            (Private::Ecdsa(key, own), _) => {
                let hash = hash(ecdsa_scheme(scheme).ok_or(Refusal::Scheme)?, input)?;
                vault::within(|| Ok(key.sign_digest(&fitted(&hash, own)?)?.as_ref().to_vec()))
            }
            (Private::Ed25519(key), Input::Message(message)) if scheme == ED25519 => {
                vault::within(|| Ok(key.try_sign(message)?.as_ref().to_vec()))
            }
            (Private::Ed25519(_), _) => return Err(Refusal::Scheme),
        };
        signed.map_err(|Unspecified| Refusal::Unavailable("signing failed".into()))
    }
}

/// RFC 8446, 4.2.3.
fn rsa_scheme(scheme: u16) -> Option<(&'static dyn RsaEncoding, &'static digest::Algorithm)> {
    Some(match scheme {
        0x0401 => (&signature::RSA_PKCS1_SHA256, &SHA256),
        0x0501 => (&signature::RSA_PKCS1_SHA384, &SHA384),
        0x0601 => (&signature::RSA_PKCS1_SHA512, &SHA512),
        0x0804 => (&signature::RSA_PSS_SHA256, &SHA256),
        0x0805 => (&signature::RSA_PSS_SHA384, &SHA384),
        0x0806 => (&signature::RSA_PSS_SHA512, &SHA512),
        _ => return None,
    })
}

fn ecdsa_scheme(scheme: u16) -> Option<&'static digest::Algorithm> {
    match scheme {
        0x0403 => Some(&SHA256),
        0x0503 => Some(&SHA384),
        0x0603 => Some(&SHA512),
        _ => None,
    }
}

fn hash(algorithm: &'static digest::Algorithm, input: &Input) -> Result<Digest, Refusal> {
    match input {
        Input::Message(message) => Ok(digest::digest(algorithm, message)),
        Input::Digest(hash) => Digest::import_less_safe(hash, algorithm)
            .map_err(|_| Refusal::Invalid("the digest is not as long as the scheme's hash".into())),
    }
}

/// TLS 1.2 pairs any hash with any curve, and aws-lc-rs only one. ECDSA reads a hash's leading bits
/// as a number (FIPS 186-5, 6.4.1), so this is the same number at the length that it wants.
fn fitted(hash: &Digest, own: &'static digest::Algorithm) -> Result<Digest, Unspecified> {
    let (hash, mut bytes) = (hash.as_ref(), [0; digest::MAX_OUTPUT_LEN]);
    let (length, kept) = (own.output_len(), own.output_len().min(hash.len()));
    bytes[length - kept..length].copy_from_slice(&hash[..kept]);
    Digest::import_less_safe(&bytes[..length], own)
}
