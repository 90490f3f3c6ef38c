//! Checks that a TLS connection to a site ends inside a measured edge. It needs no secret.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;
use clock::Clock;
use http::header::{CONTENT_TYPE, HOST};
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use manifest::Role;
use protocol::visitor::{Exporter, MEDIA_TYPE, PATH, Proof};
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};
use secret::{Digest, PublicKey};
use site::Address;
use tee::{Claims, Policy, Refusal};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

/// A site, and where to reach it.
#[derive(Clone, Debug)]
pub struct Target {
    site: Address,
    connect: Address,
}

/// What held for one connection.
#[derive(Debug)]
pub struct Verified {
    pub address: SocketAddr,
    pub claims: Claims,
    pub owner: PublicKey,
    /// The hash of the document that the owner signed.
    pub site: Digest,
}

#[derive(Debug, thiserror::Error)]
pub enum VerifyError {
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    #[error("the TLS 1.3 handshake failed: {0}")]
    Tls(io::Error),
    #[error("the request for evidence failed: {0}")]
    Http(Box<dyn std::error::Error + Send + Sync>),
    #[error("there was no answer within {DEADLINE:?}")]
    Deadline,
    #[error(
        "it answered {0} with no evidence; it is not Phoenix, or its operator has not set \
         `evidence = true` in [edge]"
    )]
    NotOffered(StatusCode),
    #[error("it cannot give evidence at present ({0}); try again later")]
    Busy(StatusCode),
    #[error(transparent)]
    Format(#[from] notation::FormatError),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the evidence does not come from an edge")]
    NotEdge,
    #[error(
        "the evidence is not bound to this connection: something in front of the edge ends TLS, \
         and can read the traffic"
    )]
    Unbound,
    #[error("the site's owner is {found}, but {wanted} is wanted")]
    Owner { found: PublicKey, wanted: PublicKey },
}

const DEADLINE: Duration = Duration::from_secs(30);
/// An edge counts requests for evidence by the second.
const RETRIES: u32 = 3;
const RETRY: Duration = Duration::from_secs(1);

/// With no `owner`, it shows only that some owner signed a site of this name.
pub async fn verify(
    target: &Target,
    policy: &Policy,
    owner: Option<PublicKey>,
    clock: &Clock,
) -> Result<Verified, VerifyError> {
    let mut retries = 0..RETRIES;
    let (address, exporter, proof) = loop {
        match timeout(DEADLINE, target.ask()).await.or(Err(VerifyError::Deadline))? {
            Err(VerifyError::Busy(_)) if retries.next().is_some() => sleep(RETRY).await,
            answer => break answer?,
        }
    };
    let claims = proof.evidence.verify(clock.now())?;
    policy.check_conclave(&claims, clock.now())?;
    if !claims.report_data.has_role(Role::Edge.as_str()) {
        return Err(VerifyError::NotEdge);
    }
    if !claims.report_data.has_binding(&exporter.binding(&proof.owner, &proof.site)) {
        return Err(VerifyError::Unbound);
    }
    if let Some(wanted) = owner.filter(|&wanted| wanted != proof.owner) {
        return Err(VerifyError::Owner { found: proof.owner, wanted });
    }
    Ok(Verified { address, claims, owner: proof.owner, site: proof.site })
}

impl Target {
    /// Takes any page's URL, or a bare name. The error does not repeat it.
    pub fn new(url: &str, connect: Option<Address>) -> Result<Self, String> {
        let rest = match url.trim().split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => rest,
            Some(_) => return Err("only an https:// URL can be verified".into()),
            None => url.trim(),
        };
        let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
        if authority.contains('@') {
            return Err("leave the user and the password out of the URL".into());
        }
        let site: Address = authority.parse()?;
        let connect = connect.unwrap_or_else(|| site.clone());
        Ok(Self { connect: Address { port: connect.port.or(site.port), ..connect }, site })
    }

    async fn ask(&self) -> Result<(SocketAddr, Exporter, Proof), VerifyError> {
        let Address { host, port } = &self.connect;
        let socket = TcpStream::connect((host.as_str(), port.unwrap_or(443))).await;
        let socket = socket.map_err(VerifyError::Connect)?;
        let address = socket.peer_addr().map_err(VerifyError::Connect)?;
        let nonce = Digest(secret::random());
        let handshake = async {
            let name =
                ServerName::try_from(self.site.host.to_string()).map_err(io::Error::other)?;
            let tls = connector().map_err(io::Error::other)?.connect(name, socket).await?;
            let exporter = Exporter::of(tls.get_ref().1, &nonce);
            Ok((exporter.ok_or(io::ErrorKind::Unsupported)?, tls))
        };
        let (exporter, tls) = handshake.await.map_err(VerifyError::Tls)?;

        let exchange = async {
            let (mut sender, driver) =
                hyper::client::conn::http1::handshake(TokioIo::new(tls)).await?;
            tokio::spawn(driver);
            let request = Request::get(format!("{PATH}?nonce={nonce}"));
            let request = request.header(HOST, self.site.to_string()).body(Empty::<Bytes>::new())?;
            Ok(sender.send_request(request).await?)
        };
        let (head, body) = exchange.await.map_err(VerifyError::Http)?.into_parts();
        match head.status {
            StatusCode::OK if head.headers.get(CONTENT_TYPE).is_some_and(|it| it == MEDIA_TYPE) => {
            }
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                return Err(VerifyError::Busy(head.status));
            }
            status => return Err(VerifyError::NotOffered(status)),
        }
        let body = Limited::new(body, Proof::LIMIT.as_usize()).collect().await;
        Ok((address, exporter, Proof::decode(&body.map_err(VerifyError::Http)?.to_bytes())?))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "https://{}", self.site)
    }
}

fn connector() -> Result<TlsConnector, rustls::Error> {
    let provider = aws_lc_rs::default_provider();
    let verifier = AnyIssuer(provider.signature_verification_algorithms);
    let mut config = ClientConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config).into())
}

/// The evidence says who is at the other end. A certificate could not: whoever carries a site's
/// traffic can get one for it.
#[derive(Debug)]
struct AnyIssuer(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyIssuer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, leaf, signed, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_pages_url_names_its_site_and_a_password_is_never_repeated() {
        for url in ["HTTPS://Example.COM./a?b#c", "example.com", " https://example.com?x=a@b"] {
            assert_eq!(Target::new(url, None).unwrap().to_string(), "https://example.com");
        }
        let target = Target::new("https://[::1]:8443/", "192.0.2.1".parse().ok()).unwrap();
        assert_eq!(target.connect.to_string(), "192.0.2.1:8443");
        for url in ["http://example.com", "https://me:hunter2@example.com", "https://"] {
            assert!(!Target::new(url, None).unwrap_err().contains("hunter2"));
        }
    }
}
