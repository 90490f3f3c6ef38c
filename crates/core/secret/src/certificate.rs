//! X.509 certificates, and the few facts about them that Phoenix checks.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use notation::Domain;
use rustls_pki_types::CertificateDer;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use crate::KeyKind;
use crate::pem::{self, Content};

/// A certificate that parses. Clones share its bytes.
#[derive(Clone, PartialEq, Eq)]
pub struct Certificate(Arc<Parsed>);

#[derive(PartialEq, Eq)]
struct Parsed {
    der: Vec<u8>,
    public_key: Vec<u8>,
    subject: Vec<u8>,
    issuer: Vec<u8>,
    names: Vec<Domain>,
    validity: (Duration, Duration),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CertificateError {
    #[error("it holds no certificate, in PEM or DER")]
    Missing,
    #[error("certificate {0} in it is damaged or cut short")]
    Damaged(usize),
}

impl Certificate {
    /// The certificates in a PEM or DER file, which may hold other blocks too.
    pub fn read_all(file: &[u8]) -> Result<Vec<Self>, CertificateError> {
        let parse = |(index, block): (usize, pem::Block)| match block.content {
            Content::Der(der) => Self::from_der(der.expose()).ok_or(index),
            Content::Encrypted | Content::Damaged => Err(index),
        };
        let blocks = pem::blocks(file).into_iter().filter(|b| b.label.ends_with("CERTIFICATE"));
        match blocks.enumerate().map(parse).collect::<Result<Vec<_>, _>>() {
            Ok(all) if !all.is_empty() => Ok(all),
            Ok(_) => Self::from_der(file).map(|one| vec![one]).ok_or(CertificateError::Missing),
            Err(index) => Err(CertificateError::Damaged(index + 1)),
        }
    }

    pub fn from_der(der: &[u8]) -> Option<Self> {
        let certificate = x509_cert::Certificate::from_der(der).ok()?;
        let fields = certificate.tbs_certificate();
        let names = fields.get_extension::<SubjectAltName>().ok()?;
        let validity = fields.validity();
        Some(Self(Arc::new(Parsed {
            der: der.to_vec(),
            public_key: fields.subject_public_key_info().to_der().ok()?,
            subject: fields.subject().to_der().ok()?,
            issuer: fields.issuer().to_der().ok()?,
            names: names.iter().flat_map(|(_, names)| &names.0).filter_map(host_name).collect(),
            validity: (
                validity.not_before.to_unix_duration(),
                validity.not_after.to_unix_duration(),
            ),
        })))
    }

    pub fn der(&self) -> CertificateDer<'_> {
        CertificateDer::from(&self.0.der[..])
    }

    pub fn to_pem(&self) -> String {
        pem::encode("CERTIFICATE", &self.0.der)
    }

    /// The DER `SubjectPublicKeyInfo`.
    pub fn public_key(&self) -> &[u8] {
        &self.0.public_key
    }

    pub fn key_kind(&self) -> Option<KeyKind> {
        KeyKind::of(self.public_key())
    }

    /// The subject's alternative names. Browsers ignore the common name, and so does Phoenix.
    pub fn names(&self) -> &[Domain] {
        &self.0.names
    }

    /// Whether it is valid for every host that `domain` covers.
    pub fn covers(&self, domain: &Domain) -> bool {
        self.names().iter().any(|name| name.covers(domain.as_str()))
    }

    /// Since the Unix epoch.
    pub fn not_before(&self) -> Duration {
        self.0.validity.0
    }

    /// Since the Unix epoch.
    pub fn not_after(&self) -> Duration {
        self.0.validity.1
    }

    /// Compares names only. It puts a chain in order and proves nothing.
    pub fn names_as_issuer(&self, issuer: &Self) -> bool {
        self.0.issuer == issuer.0.subject
    }
}

fn host_name(name: &GeneralName) -> Option<Domain> {
    match name {
        GeneralName::DnsName(name) => name.as_str().parse().ok(),
        GeneralName::IpAddress(octets) => {
            let v4 = <[u8; 4]>::try_from(octets.as_bytes()).map(IpAddr::from);
            let v6 = <[u8; 16]>::try_from(octets.as_bytes()).map(IpAddr::from);
            v4.or(v6).ok()?.to_string().parse().ok()
        }
        _ => None,
    }
}

impl fmt::Debug for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Certificate").field(&self.0.names).finish()
    }
}

impl Serialize for Certificate {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(&self.0.der)
    }
}

impl<'de> Deserialize<'de> for Certificate {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let der: Vec<u8> = serde_bytes::deserialize(from)?;
        Self::from_der(&der).ok_or_else(|| D::Error::custom("a malformed certificate"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_covers_its_names_and_no_more() {
        let names = ["*.a.test", "b.test", "127.0.0.1"].map(String::from);
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let made = rcgen::CertificateParams::new(names).unwrap().self_signed(&key).unwrap();
        let certificate = Certificate::read_all(made.der()).unwrap().remove(0);
        let covers = |name: &str| certificate.covers(&name.parse().unwrap());
        assert!(["*.a.test", "www.a.test", "B.test", "127.0.0.1"].into_iter().all(covers));
        assert!(!["a.test", "*.b.test", "*.www.a.test", "127.0.0.2"].into_iter().any(covers));
        assert_eq!(certificate.key_kind(), Some(KeyKind::P256));
        assert_eq!(certificate.to_pem(), made.pem());
    }

    #[test]
    fn a_cut_chain_names_the_damaged_certificate() {
        let pem = rcgen::generate_simple_self_signed(["a.test".to_owned()]).unwrap().cert.pem();
        let cut = format!("{pem}{}", &pem[..200]);
        assert_eq!(Certificate::read_all(cut.as_bytes()), Err(CertificateError::Damaged(2)));
        assert_eq!(Certificate::read_all(b"hello"), Err(CertificateError::Missing));
    }
}
