//! Which origins' certificates are accepted.

use std::sync::{Arc, LazyLock};

use clock::Clock;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};
use secret::Certificate;

use crate::{Error, SetupError};

static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(aws_lc_rs::default_provider()));

static BUILT_IN_ROOTS: LazyLock<Arc<RootCertStore>> =
    LazyLock::new(|| Arc::new(RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.to_vec() }));

#[derive(Debug)]
pub(crate) struct Trust {
    roots: Arc<RootCertStore>,
    named: Vec<Certificate>,
    clock: Clock,
}

impl Trust {
    pub(crate) fn new(ca: &[Certificate], clock: &Clock) -> Result<Arc<Self>, SetupError> {
        let mut own = RootCertStore::empty();
        for certificate in ca {
            own.add(certificate.der()).or(Err(SetupError::Ca))?;
        }
        let roots = if ca.is_empty() { BUILT_IN_ROOTS.clone() } else { Arc::new(own) };
        Ok(Arc::new(Self { roots, named: ca.to_vec(), clock: clock.clone() }))
    }

    /// Each origin of each site has its own, so no TLS session passes from one to another.
    pub(crate) fn client_config(self: &Arc<Self>) -> Result<Arc<ClientConfig>, SetupError> {
        let clock = Arc::new(self.clock.clone());
        let mut config = ClientConfig::builder_with_details(PROVIDER.clone(), clock)
            .with_safe_default_protocol_versions()
            .or(Err(SetupError::Ca))?
            .dangerous()
            .with_custom_certificate_verifier(self.clone())
            .with_no_client_auth();
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        config.resumption = Resumption::in_memory_sessions(16);
        Ok(Arc::new(config))
    }
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let parsed = ParsedCertificate::try_from(leaf)?;
        // `openssl req -x509` marks a self-signed certificate as a CA, and WebPKI refuses a CA as
        // a leaf. The owner named these very bytes, so there is no chain to check.
        match self.named.iter().find(|named| named.der() == *leaf) {
            Some(own) if now.as_secs() < own.not_before().as_secs() => {
                return Err(CertificateError::NotValidYet.into());
            }
            Some(own) if now.as_secs() > own.not_after().as_secs() => {
                return Err(CertificateError::Expired.into());
            }
            Some(_) => {}
            None => verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                intermediates,
                now,
                PROVIDER.signature_verification_algorithms.all,
            )?,
        }
        verify_server_name(&parsed, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, leaf, signed, &PROVIDER.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, leaf, signed, &PROVIDER.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}

/// rustls's own words would name the origin.
pub(crate) fn explain(error: &std::io::Error) -> Error {
    use CertificateError as C;
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    let Some(rustls::Error::InvalidCertificate(cause)) = cause else { return Error::Handshake };
    Error::Certificate(match cause {
        C::Expired | C::ExpiredContext { .. } => "has expired",
        C::NotValidYet | C::NotValidYetContext { .. } => "is not valid yet",
        C::NotValidForName | C::NotValidForNameContext { .. } => "is for another name",
        C::UnknownIssuer | C::BadSignature => "is not signed by a CA that the site trusts",
        _ => "is not one that a trusted CA issued for a server",
    })
}
