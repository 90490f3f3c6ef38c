//! Key and certificate files, in PEM or DER: a key that is read can sign, and a certificate that is
//! read can be written back.

use fixtures::{Ca, KeyType};
use secret::{Certificate, TlsKey};

pub fn run(input: &[u8]) {
    for key in TlsKey::read_all(input).unwrap_or_default() {
        assert!(key.load().is_ok());
    }
    for certificate in Certificate::read_all(input).unwrap_or_default() {
        certificate.key_kind();
        assert_eq!(Certificate::read_all(certificate.to_pem().as_bytes()), Ok(vec![certificate]));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let ca = Ca::generate();
    let forms = |key| {
        let leaf = ca.issue(&["a.test", "*.a.test", "127.0.0.1"], key);
        let bundle = format!("Bag Attributes\r\n{}{}{}", leaf.key_pem, leaf.cert_pem, ca.pem());
        [bundle.into_bytes(), leaf.key.secret_der().to_vec(), leaf.cert.to_vec()]
    };
    [KeyType::P256, KeyType::Ed25519, KeyType::Rsa2048].into_iter().flat_map(forms).collect()
}
