//! The certificate authority for sites that bring no certificate.

use std::time::{Duration, SystemTime};

use clock::Time;
use notation::{Domain, Format};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};
use secret::{Certificate, Digest, Secret, TlsKey};
use serde::{Deserialize, Serialize};
use site::{Chain, SiteKey};

use crate::home::Entry;
use crate::{Home, HomeError};

#[derive(Debug, Serialize, Deserialize)]
pub struct LocalCa {
    /// The subject's common name.
    name: String,
    certificate: Certificate,
    #[serde(with = "secret::exposed")]
    key: Secret,
}

#[derive(Debug, thiserror::Error)]
pub enum LocalCaError {
    #[error(transparent)]
    Home(#[from] HomeError),
    #[error("the local CA cannot make a certificate: {0}")]
    Issue(#[from] rcgen::Error),
}

const FILE: Entry = ("ca.key", Format::new("local CA", 1));
const DAY: Duration = Duration::from_secs(86_400);
const CA_LIFETIME: Duration = DAY.saturating_mul(20 * 365);

impl LocalCa {
    pub const LEAF_LIFETIME: Duration = DAY.saturating_mul(90);

    /// The CA in `home`, if one was made.
    pub fn find(home: &Home) -> Result<Option<Self>, HomeError> {
        home.read(FILE)
    }

    /// Makes the CA on first use. It then stays the same, because browsers have been told of it.
    pub fn open(home: &Home, now: Time) -> Result<Self, LocalCaError> {
        if let Some(ca) = Self::find(home)? {
            return Ok(ca);
        }
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        // Trust stores tell CAs apart by name, and one machine may have several state folders.
        let name = format!("Phoenix local CA {:.8}", Digest(secret::random()));
        let mut params = ca_params(&name);
        set_validity(&mut params, now, CA_LIFETIME);
        let certificate = parsed(&params.self_signed(&key)?)?;
        let ca = Self { name, certificate, key: Secret::new(key.serialize_der()) };
        home.write(FILE, &ca)?;
        Ok(ca)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn certificate(&self) -> &Certificate {
        &self.certificate
    }

    /// A new P-256 key, and a certificate for it.
    pub fn issue(&self, domains: &[Domain], now: Time) -> Result<(Chain, SiteKey), LocalCaError> {
        let names: Vec<String> = domains.iter().map(Domain::to_string).collect();
        // A common name has at most 64 characters (RFC 5280, appendix A).
        let subject =
            names.iter().find(|name| name.len() <= 64).map_or("Phoenix site", |name| name);
        let mut params = CertificateParams::new(names.clone())?;
        params.distinguished_name = common_name(subject);
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        set_validity(&mut params, now, Self::LEAF_LIFETIME);
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let issuer = Issuer::new(ca_params(&self.name), KeyPair::try_from(self.key.expose())?);
        let chain = Chain::try_from(vec![parsed(&params.signed_by(&key, &issuer)?)?]);
        let chain = chain.map_err(|_| rcgen::Error::CouldNotParseCertificate)?;
        Ok((chain, SiteKey(TlsKey::from(Secret::new(key.serialize_der())))))
    }
}

pub(crate) fn ca_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = common_name(name);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

pub(crate) fn common_name(name: &str) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::CommonName, name);
    subject
}

/// It starts a day early, for clients whose clocks are behind.
fn set_validity(params: &mut CertificateParams, now: Time, lifetime: Duration) {
    params.not_before = SystemTime::from(now - DAY).into();
    params.not_after = SystemTime::from(now + lifetime).into();
}

pub(crate) fn parsed(made: &rcgen::Certificate) -> Result<Certificate, rcgen::Error> {
    Certificate::from_der(made.der()).ok_or(rcgen::Error::CouldNotParseCertificate)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ca_stays_the_same_and_issues_for_every_kind_of_name() {
        let (state, now) = (tempfile::tempdir().unwrap(), Time::from_secs(1_800_000_000));
        let home = Home::in_state(state.path());
        let first = LocalCa::open(&home, now).unwrap();
        let again = LocalCa::open(&home, now + DAY).unwrap();
        assert_eq!(first.certificate(), again.certificate());
        let domains = ["*.bücher.test", "::1", "localhost"].map(|name| name.parse().unwrap());
        let (chain, key) = again.issue(&domains, now).unwrap();
        assert_eq!(chain.leaf().names(), domains);
        assert!(chain.leaf().names_as_issuer(first.certificate()));
        assert!(key.0.belongs_to(chain.leaf()));
    }
}
