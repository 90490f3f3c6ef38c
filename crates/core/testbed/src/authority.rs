//! Keys, their certificates and revocation lists.

use std::sync::Arc;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{self, EcdsaKeyPair, KeyPair, RsaKeyPair};
use base64::Engine;
use clock::Time;

use crate::der::{bits, integer, octets, oid, sequence, time, value};
use crate::{DAY, LIFETIME, NOW};

/// A key with its certificate.
#[derive(Clone, Debug)]
pub struct Authority {
    pub key: Key,
    pub der: Vec<u8>,
    pub serial: u8,
    name: Vec<u8>,
}

#[derive(Clone, Debug)]
pub enum Key {
    /// On P-256 or P-384.
    Ecdsa(Arc<EcdsaKeyPair>),
    /// Signs with PSS and SHA-384, as AMD does.
    Rsa(Arc<RsaKeyPair>),
}

impl Authority {
    pub fn root(name: &str, key: Key) -> Self {
        let unsigned =
            Self { key: key.clone(), der: Vec::new(), serial: 0, name: distinguished(name) };
        unsigned.issue_ca(name, 1, key)
    }

    pub fn issue_ca(&self, name: &str, serial: u8, key: Key) -> Self {
        self.issue(name, serial, key, &[("2.5.29.19", sequence(&[value(0x01, &[0xff])]))])
    }

    /// Valid from ten years before [`NOW`] until twenty years after.
    pub fn issue(&self, name: &str, serial: u8, key: Key, extensions: &[(&str, Vec<u8>)]) -> Self {
        let extensions: Vec<_> =
            extensions.iter().map(|(id, value)| sequence(&[oid(id), octets(value)])).collect();
        let name = distinguished(name);
        let der = self.sign(&[
            value(0xa0, &integer(2)),
            integer(serial),
            self.key.algorithm(),
            self.name.clone(),
            sequence(&[time(NOW - DAY * 3650), time(NOW + DAY * 7300)]),
            name.clone(),
            key.info(),
            if extensions.is_empty() { Vec::new() } else { value(0xa3, &sequence(&extensions)) },
        ]);
        Self { key, der, serial, name }
    }

    /// A list that lasts [`LIFETIME`].
    pub fn crl(&self, issued: Time, revoked: &[u8]) -> Vec<u8> {
        let entries: Vec<_> =
            revoked.iter().map(|&serial| sequence(&[integer(serial), time(issued)])).collect();
        self.sign(&[
            integer(1),
            self.key.algorithm(),
            self.name.clone(),
            time(issued),
            time(issued + LIFETIME),
            if entries.is_empty() { Vec::new() } else { sequence(&entries) },
        ])
    }

    pub fn pem(&self) -> String {
        let digits = base64::engine::general_purpose::STANDARD.encode(&self.der);
        format!("-----BEGIN CERTIFICATE-----\n{digits}\n-----END CERTIFICATE-----\n")
    }

    fn sign(&self, fields: &[Vec<u8>]) -> Vec<u8> {
        let signed = sequence(fields);
        let mut signature = self.key.sign(&signed);
        if let Key::Ecdsa(_) = self.key {
            let number = |half: &[u8]| {
                let digits = &half[half.iter().position(|&byte| byte != 0).unwrap()..];
                value(0x02, &[&[0][usize::from(digits[0] < 0x80)..], digits].concat())
            };
            let halves: Vec<_> = signature.chunks(signature.len() / 2).map(number).collect();
            signature = sequence(&halves);
        }
        sequence(&[signed, self.key.algorithm(), bits(&signature)])
    }
}

impl Key {
    pub fn p256() -> Self {
        let pair = EcdsaKeyPair::generate(&signature::ECDSA_P256_SHA256_FIXED_SIGNING);
        Self::Ecdsa(pair.unwrap().into())
    }

    pub fn p384() -> Self {
        let pair = EcdsaKeyPair::generate(&signature::ECDSA_P384_SHA384_FIXED_SIGNING);
        Self::Ecdsa(pair.unwrap().into())
    }

    pub fn rsa() -> Self {
        Self::Rsa(RsaKeyPair::generate(KeySize::Rsa2048).unwrap().into())
    }

    /// An ECDSA signature is its two numbers, each big-endian and of fixed length.
    pub fn sign(&self, message: &[u8]) -> Vec<u8> {
        let random = SystemRandom::new();
        match self {
            Self::Ecdsa(pair) => pair.sign(&random, message).unwrap().as_ref().to_vec(),
            Self::Rsa(pair) => {
                let mut signed = vec![0; pair.public_modulus_len()];
                pair.sign(&signature::RSA_PSS_SHA384, &random, message, &mut signed).unwrap();
                signed
            }
        }
    }

    /// The DER `SubjectPublicKeyInfo`.
    pub fn info(&self) -> Vec<u8> {
        match self {
            Self::Ecdsa(pair) => pair.public_key().as_der().unwrap().as_ref().to_vec(),
            Self::Rsa(pair) => pair.public_key().as_der().unwrap().as_ref().to_vec(),
        }
    }

    /// Only P-256 and RSA keys issue certificates here.
    fn algorithm(&self) -> Vec<u8> {
        sequence(&[oid(match self {
            Self::Ecdsa(_) => "1.2.840.10045.4.3.2",
            Self::Rsa(_) => "1.2.840.113549.1.1.10",
        })])
    }
}

fn distinguished(name: &str) -> Vec<u8> {
    sequence(&[value(0x31, &sequence(&[oid("2.5.4.3"), value(0x0c, name.as_bytes())]))])
}
