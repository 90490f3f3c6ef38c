//! Certificates and revocation lists, one at a time. `chain` puts them together.

use std::sync::Arc;

use aws_lc_rs::signature::{self as algorithms, UnparsedPublicKey, VerificationAlgorithm};
use clock::Time;
use notation::printable;
use x509_cert::certificate::{CertificateInner, TbsCertificate};
use x509_cert::crl::CertificateList;
use x509_cert::der::asn1::{AnyRef, BitString};
use x509_cert::der::{Decode, Encode, Reader, SliceReader};
use x509_cert::ext::pkix::{BasicConstraints, KeyUsage};
use x509_cert::spki::AlgorithmIdentifierOwned;

use crate::Refusal;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Certificate(Arc<(Vec<u8>, CertificateInner)>);

#[derive(Debug)]
pub(crate) struct Crl<'a> {
    der: &'a [u8],
    parsed: CertificateList,
}

/// Basic constraints, key usage, and the alternative name by which a TPM's key is named.
const UNDERSTOOD: [&str; 3] = ["2.5.29.19", "2.5.29.15", "2.5.29.17"];

impl Certificate {
    pub(crate) fn from_der(der: &[u8]) -> Result<Self, Refusal> {
        let parsed = CertificateInner::from_der(der);
        let parsed = parsed.map_err(|_| Refusal::Malformed("a certificate is damaged".into()))?;
        Ok(Self(Arc::new((der.to_vec(), parsed))))
    }

    pub(crate) fn read_all(name: &str, pem: &[u8]) -> Result<Vec<Self>, Refusal> {
        // Intel's quoting enclave ends its chain as a C string.
        let pem = pem.strip_suffix(&[0]).unwrap_or(pem);
        let all = secret::Certificate::read_all(pem)
            .map_err(|error| Refusal::Malformed(format!("the {name}: {error}")))?;
        all.iter().map(|certificate| Self::from_der(&certificate.der())).collect()
    }

    pub(crate) fn der(&self) -> &[u8] {
        &self.0.0
    }

    /// The common name, fit for a message.
    pub(crate) fn name(&self) -> String {
        let subject = self.fields().subject().to_string();
        let name = subject.split(',').find_map(|part| part.strip_prefix("CN=")).unwrap_or(&subject);
        format!("\"{}\"", printable(&name[..name.floor_char_boundary(80)]))
    }

    /// An uncompressed point, or an `RSAPublicKey`.
    pub(crate) fn key(&self) -> &[u8] {
        self.fields().subject_public_key_info().subject_public_key.raw_bytes()
    }

    /// The DER `SubjectPublicKeyInfo`.
    pub(crate) fn key_info(&self) -> Vec<u8> {
        self.fields().subject_public_key_info().to_der().unwrap_or_default()
    }

    pub(crate) fn validity(&self) -> (Time, Time) {
        let validity = self.fields().validity();
        (time(validity.not_before), time(validity.not_after))
    }

    pub(crate) fn extension(&self, oid: &str) -> Option<&[u8]> {
        let found = self.fields().extensions()?.iter().find(|it| it.extn_id.to_string() == oid);
        found.map(|extension| extension.extn_value.as_bytes())
    }

    /// RFC 5280, section 4.2.
    pub(crate) fn has_unknown_critical_extension(&self) -> bool {
        let mut extensions = self.fields().extensions().into_iter().flatten();
        extensions.any(|it| it.critical && !UNDERSTOOD.contains(&&*it.extn_id.to_string()))
    }

    /// Whether it may sign a certificate that has this many other CAs at or below it (RFC 5280,
    /// section 6.1.4, steps k to n).
    pub(crate) fn may_issue(&self, cas_below: usize) -> bool {
        let Ok(Some((_, limits))) = self.fields().get_extension::<BasicConstraints>() else {
            return false;
        };
        let usage = self.fields().get_extension::<KeyUsage>();
        limits.ca
            && limits.path_len_constraint.is_none_or(|most| cas_below <= most.into())
            && usage.is_ok_and(|usage| usage.is_none_or(|(_, usage)| usage.key_cert_sign()))
    }

    pub(crate) fn names_as_issuer(&self, issuer: &Self) -> bool {
        self.fields().issuer() == issuer.fields().subject()
    }

    pub(crate) fn is_signed_by(&self, issuer: &Self) -> bool {
        let (der, parsed) = &*self.0;
        self.names_as_issuer(issuer)
            && parsed.signature_algorithm() == self.fields().signature()
            && issuer.signed(der, parsed.signature_algorithm(), parsed.signature())
    }

    fn signed(&self, der: &[u8], how: &AlgorithmIdentifierOwned, signature: &BitString) -> bool {
        let algorithm: &'static dyn VerificationAlgorithm =
            match (&*how.oid.to_string(), self.key().len()) {
                ("1.2.840.10045.4.3.2", 65) => &algorithms::ECDSA_P256_SHA256_ASN1,
                ("1.2.840.10045.4.3.2", 97) => &algorithms::ECDSA_P384_SHA256_ASN1,
                ("1.2.840.10045.4.3.3", 97) => &algorithms::ECDSA_P384_SHA384_ASN1,
                // AMD's parameters. A signature made with any others fails.
                ("1.2.840.113549.1.1.10", _) => &algorithms::RSA_PSS_2048_8192_SHA384,
                ("1.2.840.113549.1.1.11", _) => &algorithms::RSA_PKCS1_2048_8192_SHA256,
                ("1.2.840.113549.1.1.12", _) => &algorithms::RSA_PKCS1_2048_8192_SHA384,
                _ => return false,
            };
        // The bytes as they were signed: encoding them again could change them.
        match (elements(der).as_deref(), signature.as_bytes()) {
            (Some([signed, ..]), Some(signature)) => {
                verifies(algorithm, self.key(), signed, signature)
            }
            _ => false,
        }
    }

    fn fields(&self) -> &TbsCertificate {
        self.0.1.tbs_certificate()
    }
}

impl<'a> Crl<'a> {
    pub(crate) fn from_der(der: &'a [u8]) -> Result<Self, Refusal> {
        let damaged = |_| Refusal::Malformed("a revocation list is damaged".into());
        Ok(Self { der, parsed: CertificateList::from_der(der).map_err(damaged)? })
    }

    pub(crate) fn is_signed_by(&self, issuer: &Certificate) -> bool {
        let CertificateList { tbs_cert_list, signature_algorithm, signature } = &self.parsed;
        tbs_cert_list.issuer == *issuer.fields().subject()
            && issuer.signed(self.der, signature_algorithm, signature)
    }

    /// A critical extension makes a list a delta or a part, which proves nothing by its silence.
    pub(crate) fn is_complete(&self) -> bool {
        !self.parsed.tbs_cert_list.crl_extensions.iter().flatten().any(|it| it.critical)
    }

    pub(crate) fn validity(&self) -> Option<(Time, Time)> {
        let list = &self.parsed.tbs_cert_list;
        Some((time(list.this_update), time(list.next_update?)))
    }

    pub(crate) fn lists(&self, certificate: &Certificate) -> bool {
        let mut revoked = self.parsed.tbs_cert_list.revoked_certificates.iter().flatten();
        revoked.any(|entry| entry.serial_number == *certificate.fields().serial_number())
    }
}

pub(crate) fn verifies(
    algorithm: &'static dyn VerificationAlgorithm,
    key: &[u8],
    message: &[u8],
    signature: &[u8],
) -> bool {
    UnparsedPublicKey::new(algorithm, key).verify(message, signature).is_ok()
}

/// The encoded members of a DER sequence.
pub(crate) fn elements(sequence: &[u8]) -> Option<Vec<&[u8]>> {
    let mut reader = SliceReader::new(contents(sequence)?).ok()?;
    let mut elements = Vec::new();
    while !reader.is_finished() {
        elements.push(reader.tlv_bytes().ok()?);
    }
    Some(elements)
}

/// A DER value without its tag and length.
pub(crate) fn contents(der: &[u8]) -> Option<&[u8]> {
    AnyRef::from_der(der).ok().map(AnyRef::value)
}

fn time(time: x509_cert::time::Time) -> Time {
    Time::EPOCH + time.to_unix_duration()
}
