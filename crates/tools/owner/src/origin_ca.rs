//! The authority that an origin trusts in order to admit only one site's edges.
//!
//! Its key derives from the owner's secret and the site's id, so there is nothing to store, and an
//! origin that was set up once stays right.

use rcgen::{
    CertificateParams, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    PKCS_ECDSA_P256_SHA256, date_time_ymd,
};
use secret::{Certificate, Key, Secret, TlsKey};
use site::{Chain, SiteId, SiteKey};

use crate::local_ca::{ca_params, common_name, parsed};

#[derive(Debug)]
pub struct OriginCa {
    site: SiteId,
    scalar: Key,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot make the site's client certificate: {0}")]
pub struct OriginCaError(#[from] rcgen::Error);

impl OriginCa {
    pub(crate) fn new(owner_secret: &Key, site: SiteId) -> Self {
        Self { site, scalar: owner_secret.derive("phoenix origin CA", &[site.as_bytes()]) }
    }

    /// The signature differs from call to call. The name and the key, which are all that an origin
    /// goes by, do not.
    pub fn certificate(&self) -> Result<Certificate, OriginCaError> {
        Ok(parsed(&self.params().self_signed(&self.key()?)?)?)
    }

    /// A new key for the site's keyservers, and a client certificate for it.
    pub(crate) fn issue(&self) -> Result<(Chain, SiteKey), OriginCaError> {
        let mut params = CertificateParams::default();
        params.distinguished_name = common_name(&format!("Phoenix edge for site {}", self.site));
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let leaf = lasting(params).signed_by(&key, &Issuer::new(self.params(), self.key()?))?;
        let chain = Chain::try_from(vec![parsed(&leaf)?]);
        let chain = chain.or(Err(rcgen::Error::CouldNotParseCertificate))?;
        Ok((chain, SiteKey(TlsKey::from(Secret::new(key.serialize_der())))))
    }

    fn params(&self) -> CertificateParams {
        lasting(ca_params(&format!("Phoenix origin CA for site {}", self.site)))
    }

    fn key(&self) -> Result<KeyPair, rcgen::Error> {
        KeyPair::try_from(self.scalar.to_p256_pkcs8().expose())
    }
}

/// Only a push renews a client certificate, so an end date would cut off the site of an owner who
/// has nothing to change. It is the lease that bounds the key's use.
fn lasting(mut params: CertificateParams) -> CertificateParams {
    (params.not_before, params.not_after) = (date_time_ymd(2020, 1, 1), date_time_ymd(9999, 1, 1));
    params
}

#[cfg(test)]
mod tests {
    use secret::Digest;

    use super::*;

    #[test]
    fn each_site_of_each_owner_has_its_own_ca_which_never_changes() {
        let (owner, stranger) = (Key::generate(), Key::generate());
        let ca = |owner, site| OriginCa::new(owner, SiteId(Digest([site; 32])));
        let key = |owner, site| ca(owner, site).certificate().unwrap().public_key().to_vec();
        assert_eq!(key(&owner, 1), key(&owner, 1));
        assert_ne!(key(&owner, 1), key(&owner, 2));
        assert_ne!(key(&owner, 1), key(&stranger, 1));

        let (chain, key) = ca(&owner, 1).issue().unwrap();
        assert!(chain.leaf().names_as_issuer(&ca(&owner, 1).certificate().unwrap()));
        assert!(key.0.belongs_to(chain.leaf()));
    }
}
