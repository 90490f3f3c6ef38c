//! TLS 1.3 between raw public keys (RFC 7250) that are made for one connection. By itself it
//! authenticates nobody.

use std::fmt;
use std::io;
use std::net::Ipv4Addr;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use aws_lc_rs::signature::Ed25519KeyPair;
use clock::Clock;
use parking_lot::Mutex;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, aws_lc_rs as provider};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme,
};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::session::Session;
use crate::Stream;

/// A channel whose handshake is done. Give it to a [`Client`](crate::Client) or to
/// [`serve`](crate::serve).
pub struct AttestedStream {
    /// Shared only so that audits can reach the exporter while a link owns the stream.
    tls: Arc<Mutex<Tls>>,
    session: Session,
}

type Tls = TlsStream<Box<dyn Stream>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Dialler,
    Listener,
}

/// RFC 8446, section 7.5.
#[derive(Clone)]
pub(super) struct Exporter(Weak<Mutex<Tls>>);

/// Accepts any key whose holder signed the handshake.
#[derive(Debug)]
struct AnyKey(WebPkiSupportedAlgorithms);

const ALPN: &[u8] = b"phoenix/1";

impl AttestedStream {
    /// For audits.
    pub fn session(&self) -> &Session {
        &self.session
    }

    pub(super) async fn start(stream: impl Stream, side: Side, clock: &Clock) -> io::Result<Self> {
        let stream: Box<dyn Stream> = Box::new(stream);
        let key = throwaway_key().ok_or_else(|| io::Error::other("cannot make a TLS key"))?;
        let own_tls_key = key.cert[0].to_vec();
        let (provider, clock) = (Arc::new(provider::default_provider()), Arc::new(clock.clone()));
        let tls: Tls = match side {
            Side::Dialler => {
                let config = client_config(provider, clock, key).map_err(io::Error::other)?;
                // An address, so that no name goes out in the clear.
                let name = ServerName::from(Ipv4Addr::UNSPECIFIED);
                TlsConnector::from(Arc::new(config)).connect(name, stream).await?.into()
            }
            Side::Listener => {
                let config = server_config(provider, clock, key).map_err(io::Error::other)?;
                TlsAcceptor::from(Arc::new(config)).accept(stream).await?.into()
            }
        };
        let peer_tls_key = match tls.get_ref().1.peer_certificates() {
            Some([key]) if tls.get_ref().1.alpn_protocol() == Some(ALPN) => key.to_vec(),
            _ => return Err(io::Error::other("the peer does not speak Phoenix's protocol")),
        };
        let tls = Arc::new(Mutex::new(tls));
        let exporter = Exporter(Arc::downgrade(&tls));
        Ok(Self { tls, session: Session { exporter, side, own_tls_key, peer_tls_key } })
    }
}

fn throwaway_key() -> Option<Arc<CertifiedKey>> {
    let pkcs8 = Ed25519KeyPair::generate().ok()?.to_pkcs8().ok()?;
    let key = provider::sign::any_eddsa_type(&pkcs8.as_ref().into()).ok()?;
    let public = CertificateDer::from(key.public_key()?.to_vec());
    Some(Arc::new(CertifiedKey::new(vec![public], key)))
}

fn client_config(
    provider: Arc<CryptoProvider>,
    clock: Arc<Clock>,
    key: Arc<CertifiedKey>,
) -> Result<ClientConfig, Error> {
    let verifier = Arc::new(AnyKey(provider.signature_verification_algorithms));
    let mut config = ClientConfig::builder_with_details(provider, clock)
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key)));
    config.alpn_protocols = vec![ALPN.to_vec()];
    config.resumption = Resumption::disabled();
    Ok(config)
}

fn server_config(
    provider: Arc<CryptoProvider>,
    clock: Arc<Clock>,
    key: Arc<CertifiedKey>,
) -> Result<ServerConfig, Error> {
    let verifier = Arc::new(AnyKey(provider.signature_verification_algorithms));
    let mut config = ServerConfig::builder_with_details(provider, clock)
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
    config.alpn_protocols = vec![ALPN.to_vec()];
    config.send_tls13_tickets = 0;
    Ok(config)
}

impl Side {
    pub(super) fn other(self) -> Self {
        match self {
            Self::Dialler => Self::Listener,
            Self::Listener => Self::Dialler,
        }
    }
}

impl Exporter {
    pub(super) fn export(&self, prover: Side, context: &[u8]) -> io::Result<[u8; 32]> {
        let label: &[u8] = match prover {
            Side::Dialler => b"EXPORTER-phoenix-dialler",
            Side::Listener => b"EXPORTER-phoenix-listener",
        };
        let tls = self.0.upgrade().ok_or(io::ErrorKind::NotConnected)?;
        let exported = match &*tls.lock() {
            Tls::Client(tls) => {
                tls.get_ref().1.export_keying_material([0; 32], label, Some(context))
            }
            Tls::Server(tls) => {
                tls.get_ref().1.export_keying_material([0; 32], label, Some(context))
            }
        };
        exported.map_err(io::Error::other)
    }
}

/// What the two verifier traits have in common.
macro_rules! verify_possession {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let key = key.as_ref().into();
            rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.0)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    verify_possession!();
}

impl ClientCertVerifier for AnyKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    verify_possession!();
}

impl AsyncRead for AttestedStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.tls.lock()).poll_read(cx, buffer)
    }
}

impl AsyncWrite for AttestedStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.tls.lock()).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.tls.lock()).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.tls.lock()).poll_shutdown(cx)
    }
}

impl fmt::Debug for AttestedStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AttestedStream").field(&self.session).finish()
    }
}
