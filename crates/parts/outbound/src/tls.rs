//! Which origins' certificates are accepted, and how the edge shows its own.

use std::sync::{Arc, LazyLock};
use std::{fmt, io};

use clock::Clock;
use futures_util::future::BoxFuture;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};
use secret::Certificate;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::socket::Socket;
use crate::{Error, SetupError};

static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(aws_lc_rs::default_provider()));

static BUILT_IN_ROOTS: LazyLock<Arc<RootCertStore>> =
    LazyLock::new(|| Arc::new(RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.to_vec() }));

/// A client certificate whose key may be in another process.
pub trait Identity: fmt::Debug + Send + Sync {
    fn certificate(&self) -> Arc<CertifiedKey>;

    /// Runs `handshake` to its end. rustls signs in the middle of one of its polls, so a key that
    /// has to wait for its signature must have them made where they can be suspended.
    fn run(&self, handshake: Handshake) -> Handshake;
}

pub type Handshake = BoxFuture<'static, io::Result<TlsStream<Socket>>>;

/// Starts TLS to one origin, for one version of HTTP.
pub(crate) struct Connector {
    config: Arc<ClientConfig>,
    name: ServerName<'static>,
    identity: Option<Arc<dyn Identity>>,
}

/// Starts TLS to a server of any protocol, with the checks that an origin gets.
pub struct Dialler(Connector);

impl Dialler {
    /// With no `ca`, the roots that are built in.
    pub fn new(
        name: ServerName<'static>,
        ca: &[Certificate],
        identity: Option<Arc<dyn Identity>>,
        clock: &Clock,
    ) -> Result<Self, SetupError> {
        Ok(Self(Trust::new(ca, &identity, clock)?.connector(&name, b"")))
    }

    pub async fn connect(&self, tcp: tokio::net::TcpStream) -> Result<TlsStream<Socket>, Error> {
        self.0.connect(Socket(tcp)).await
    }
}

impl fmt::Debug for Dialler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dialler").finish_non_exhaustive()
    }
}

impl Connector {
    pub(crate) async fn connect(&self, tcp: Socket) -> Result<TlsStream<Socket>, Error> {
        let handshake = TlsConnector::from(self.config.clone()).connect(self.name.clone(), tcp);
        let done = match &self.identity {
            Some(identity) => identity.run(Box::pin(handshake)).await,
            None => handshake.await,
        };
        done.map_err(|error| explain(&error))
    }
}

#[derive(Debug)]
pub(crate) struct Trust {
    identity: Option<Arc<dyn Identity>>,
    roots: Arc<RootCertStore>,
    named: Vec<Certificate>,
    clock: Clock,
}

impl Trust {
    pub(crate) fn new(
        ca: &[Certificate],
        identity: &Option<Arc<dyn Identity>>,
        clock: &Clock,
    ) -> Result<Arc<Self>, SetupError> {
        let mut own = RootCertStore::empty();
        for certificate in ca {
            own.add(certificate.der()).or(Err(SetupError::Ca))?;
        }
        let roots = if ca.is_empty() { BUILT_IN_ROOTS.clone() } else { Arc::new(own) };
        Ok(Arc::new(Self {
            identity: identity.clone(),
            roots,
            named: ca.to_vec(),
            clock: clock.clone(),
        }))
    }

    /// Each origin of each site has its own, so no TLS session passes from one to another.
    pub(crate) fn connector(
        self: &Arc<Self>,
        name: &ServerName<'static>,
        protocol: &[u8],
    ) -> Connector {
        // In TLS 1.2 a client signs the whole transcript, most of which the peer chooses. A
        // keyserver signs only the fixed form of TLS 1.3.
        let versions = match self.identity {
            Some(_) => &[&rustls::version::TLS13],
            None => rustls::DEFAULT_VERSIONS,
        };
        let clock = Arc::new(self.clock.clone());
        let builder = ClientConfig::builder_with_details(PROVIDER.clone(), clock)
            .with_protocol_versions(versions)
            .expect("the provider has suites for TLS 1.2 and 1.3")
            .dangerous()
            .with_custom_certificate_verifier(self.clone());
        let mut config = match &self.identity {
            Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(
                identity.certificate(),
            ))),
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = Vec::from_iter((!protocol.is_empty()).then(|| protocol.to_vec()));
        config.resumption = Resumption::in_memory_sessions(16);
        Connector { config: Arc::new(config), name: name.clone(), identity: self.identity.clone() }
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
fn explain(error: &io::Error) -> Error {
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
