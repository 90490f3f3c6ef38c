//! What edges must show while the CA validates, and the keys that go with an order.

use instant_acme::KeyAuthorization;
use notation::Domain;
use rcgen::{CertificateParams, CustomExtension, DistinguishedName, KeyPair};
use secret::{Certificate, Secret, TlsKey};
use serde::{Deserialize, Serialize};
use site::acme::HttpChallenge;
use site::{Chain, SiteKey};

use crate::error::Error;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Proofs {
    pub(crate) http: Vec<HttpChallenge>,
    /// Each key is made for its one challenge, and goes only to keyservers.
    pub(crate) tls_alpn: Vec<(Chain, SiteKey)>,
}

const MAX_TOKEN: usize = 256;

impl Proofs {
    pub(crate) fn add_http(
        &mut self,
        domain: &Domain,
        token: &str,
        answer: &KeyAuthorization,
    ) -> Result<(), Error> {
        if token.len() > MAX_TOKEN {
            return Err("the CA's token is too long".into());
        }
        let (token, answer) = (token.to_owned(), answer.as_str().to_owned());
        self.http.push(HttpChallenge { domain: domain.clone(), token, answer });
        Ok(())
    }

    /// RFC 8737, 3.
    pub(crate) fn add_tls_alpn(
        &mut self,
        domain: &Domain,
        answer: &KeyAuthorization,
    ) -> Result<(), Error> {
        let mut params = CertificateParams::new([domain.to_string()])?;
        params
            .custom_extensions
            .push(CustomExtension::new_acme_identifier(answer.digest().as_ref()));
        let (pair, key) = new_key()?;
        let leaf = Certificate::from_der(params.self_signed(&pair)?.der());
        self.tls_alpn.push((Chain::try_from(Vec::from_iter(leaf))?, key));
        Ok(())
    }
}

/// A new key, and a certificate request for it in DER.
pub(crate) fn request(domains: &[Domain]) -> Result<(Vec<u8>, SiteKey), Error> {
    let mut params = CertificateParams::new(Vec::from_iter(domains.iter().map(Domain::to_string)))?;
    params.distinguished_name = DistinguishedName::new();
    let (pair, key) = new_key()?;
    Ok((params.serialize_request(&pair)?.der().to_vec(), key))
}

fn new_key() -> Result<(KeyPair, SiteKey), Error> {
    let pair = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let key = SiteKey(TlsKey::from(Secret::new(pair.serialize_der())));
    Ok((pair, key))
}
