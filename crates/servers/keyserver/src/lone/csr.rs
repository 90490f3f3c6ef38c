//! Certificate requests (RFC 2986).

use protocol::keys::{Input, Refusal};
use rcgen::{CertificateParams, DistinguishedName, DnType, SignatureAlgorithm};
use secret::KeyKind;

use super::keys::Held;

struct Subject<'a>(&'a Held);

const MOST_NAMES: usize = 1000;
/// RFC 5280, A.1.
const LONGEST_COMMON_NAME: usize = 64;

/// The first name that fits is also the common name, which some CAs still ask for.
pub(super) fn write(held: &Held, names: Vec<String>) -> Result<String, Refusal> {
    if !(1..=MOST_NAMES).contains(&names.len()) {
        return Err(Refusal::Invalid(format!("a request has 1 to {MOST_NAMES} names")));
    }
    let mut subject = DistinguishedName::new();
    if let Some(name) = names.iter().find(|name| name.len() <= LONGEST_COMMON_NAME) {
        subject.push(DnType::CommonName, name.as_str());
    }
    let request = CertificateParams::new(names).and_then(|mut parameters| {
        parameters.distinguished_name = subject;
        parameters.serialize_request(&Subject(held))?.pem()
    });
    request.map_err(|error| Refusal::Invalid(format!("no request could be written: {error}")))
}

impl Subject<'_> {
    fn scheme(&self) -> (u16, &'static SignatureAlgorithm) {
        match self.0.key.kind {
            KeyKind::P256 => (0x0403, &rcgen::PKCS_ECDSA_P256_SHA256),
            KeyKind::P384 => (0x0503, &rcgen::PKCS_ECDSA_P384_SHA384),
            KeyKind::Ed25519 => (0x0807, &rcgen::PKCS_ED25519),
            KeyKind::Rsa => (0x0401, &rcgen::PKCS_RSA_SHA256),
        }
    }
}

impl rcgen::PublicKeyData for Subject<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0.key.bare_public_key()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.scheme().1
    }
}

impl rcgen::SigningKey for Subject<'_> {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        // Never on a device, which is out of reach while no keyserver runs.
        let input = Input::Message(message.to_vec().into());
        self.0.key.sign(self.scheme().0, &input).map_err(|_| rcgen::Error::RemoteKeyError)
    }
}
