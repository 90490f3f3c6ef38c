use clock::Time;
use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use rustls::server::{WantsServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use secret::Certificate;
use tokio_rustls::TlsAcceptor;

use super::*;

pub(super) struct Identity {
    pub(super) certificate: Certificate,
    pub(super) key: KeyPair,
    params: CertificateParams,
}

/// For `origin.example`, from 2020 to 2040. With no issuer, what `openssl req -x509` makes.
pub(super) fn identity(issuer: Option<&Identity>) -> Identity {
    let mut params = CertificateParams::new(["origin.example".to_owned()]).unwrap();
    params.not_before = rcgen::date_time_ymd(2020, 1, 1);
    params.not_after = rcgen::date_time_ymd(2040, 1, 1);
    let key = KeyPair::generate().unwrap();
    let signed = match issuer {
        Some(ca) => params.signed_by(&key, &Issuer::from_params(&ca.params, &ca.key)),
        None => {
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            params.self_signed(&key)
        }
    };
    Identity { certificate: Certificate::from_der(signed.unwrap().der()).unwrap(), key, params }
}

impl Identity {
    pub(super) fn private_key(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::Pkcs8(self.key.serialize_der().into())
    }
}

pub(super) fn server_builder() -> rustls::ConfigBuilder<ServerConfig, rustls::WantsVerifier> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap()
}

async fn tls_origin(identity: &Identity) -> Origin {
    tls_origin_from(server_builder().with_no_client_auth(), identity).await
}

async fn tls_origin_from(
    builder: rustls::ConfigBuilder<ServerConfig, WantsServerCert>,
    identity: &Identity,
) -> Origin {
    let config = builder
        .with_single_cert(vec![identity.certificate.der().into_owned()], identity.private_key());
    let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
    let (plain, _) = origin(move |stream, _| {
        let accepted = acceptor.accept(stream);
        async move {
            let Ok(mut stream) = accepted.await else { return };
            while read_head(&mut stream).await.is_some() {
                stream.write_all(OK).await.unwrap();
            }
        }
    })
    .await;
    let address = Some((plain.host, plain.port));
    Origin { address, ..Origin::new(Scheme::Https, "origin.example", 443) }
}

async fn outcome(origin: &Origin, ca: &[&Identity], date: &str) -> String {
    let ca = ca.iter().map(|ca| ca.certificate.clone()).collect();
    let (clock, _) = Clock::manual(date.parse::<Time>().unwrap());
    let upstream = Upstream::new(
        std::slice::from_ref(origin),
        &Settings { ca, ..Settings::default() },
        &clock,
    )
    .unwrap();
    fetch(&upstream, "GET").await.unwrap_or_else(|error| error.to_string())
}

#[tokio::test]
async fn an_origin_needs_a_certificate_from_the_sites_ca() {
    let (ca, other) = (identity(None), identity(None));
    let origin = tls_origin(&identity(Some(&ca))).await;
    assert_eq!(outcome(&origin, &[&other, &ca], "2030-01-01").await, "ok");
    for wrong in [&[&other][..], &[]] {
        assert!(outcome(&origin, wrong, "2030-01-01").await.contains("not signed by a CA"));
    }
}

#[tokio::test]
async fn a_self_signed_certificate_is_its_own_ca() {
    let own = identity(None);
    let origin = tls_origin(&own).await;
    assert_eq!(outcome(&origin, &[&own], "2030-01-01").await, "ok");
    assert!(outcome(&origin, &[&identity(None)], "2030-01-01").await.contains("certificate"));
}

#[tokio::test]
async fn a_certificate_needs_the_origins_name_and_a_date_that_our_clock_accepts() {
    let ca = identity(None);
    for mut origin in [tls_origin(&ca).await, tls_origin(&identity(Some(&ca))).await] {
        assert!(outcome(&origin, &[&ca], "2041-01-01").await.ends_with("has expired"));
        assert!(outcome(&origin, &[&ca], "2019-01-01").await.ends_with("not valid yet"));
        origin.host = "other.example".into();
        assert!(outcome(&origin, &[&ca], "2030-01-01").await.ends_with("for another name"));
    }
}

#[tokio::test]
async fn an_origin_that_does_not_offer_http2_is_named_as_such() {
    let own = identity(None);
    let origin = Origin { http2: true, ..tls_origin(&own).await };
    assert!(outcome(&origin, &[&own], "2030-01-01").await.ends_with("does not offer HTTP/2"));
}

#[derive(Debug)]
struct LocalKey(Arc<CertifiedKey>);

impl crate::Identity for LocalKey {
    fn certificate(&self) -> Arc<CertifiedKey> {
        self.0.clone()
    }

    fn run(&self, handshake: Handshake) -> Handshake {
        handshake
    }
}

#[tokio::test]
async fn an_origin_can_admit_only_edges_with_a_client_certificate() {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let ca = identity(None);
    let mut roots = rustls::RootCertStore::empty();
    roots.add(ca.certificate.der()).unwrap();
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let builder = server_builder().with_client_cert_verifier(verifier.build().unwrap());
    let origin = tls_origin_from(builder, &identity(Some(&ca))).await;

    let mut settings = Settings { ca: vec![ca.certificate.clone()], ..Settings::default() };
    assert_eq!(fetch(&upstream_with(&origin, &settings), "GET").await.unwrap_err().status(), 502);
    let edge = identity(Some(&ca));
    let chain = vec![edge.certificate.der().into_owned()];
    let key = CertifiedKey::from_der(chain, edge.private_key(), &provider).unwrap();
    settings.identity = Some(Arc::new(LocalKey(Arc::new(key))));
    assert_eq!(fetch(&upstream_with(&origin, &settings), "GET").await.unwrap(), "ok");
}
