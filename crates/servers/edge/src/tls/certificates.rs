//! A site's TLS config: its certificates, each with a key that is really in the keyserver.

use std::sync::{Arc, LazyLock};

use clock::Clock;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert};
use rustls::sign::{CertifiedKey, Signer, SigningKey};
use rustls::{NamedGroup, ServerConfig, SignatureAlgorithm, SignatureScheme};
use secret::{Certificate, KeyKind};

use super::{Tickets, fibre};

/// rustls takes P-384 over X25519 whenever a client lists both. That would cost most clients a
/// round trip, and us several times the work, so only those who ask for P-384 are offered it.
#[derive(Clone, Copy)]
pub(crate) enum Groups {
    Usual,
    WithP384,
}

impl Groups {
    pub(super) fn of(hello: &ClientHello<'_>) -> Self {
        let mut listed = hello.named_groups().unwrap_or_default().iter();
        let classical = [NamedGroup::X25519, NamedGroup::secp256r1, NamedGroup::secp384r1];
        match listed.find(|group| classical.contains(group)) {
            Some(NamedGroup::secp384r1) => Self::WithP384,
            _ => Self::Usual,
        }
    }

    /// It has only AEAD suites with forward secrecy.
    fn provider(self) -> Arc<CryptoProvider> {
        static PROVIDERS: LazyLock<[Arc<CryptoProvider>; 2]> = LazyLock::new(|| {
            use aws_lc_rs::kx_group::{SECP256R1, SECP384R1, X25519, X25519MLKEM768};
            let usual = vec![X25519MLKEM768, X25519, SECP256R1];
            let mut base = aws_lc_rs::default_provider();
            // AES-128 comes first, as it does for browsers, because it costs the least.
            base.cipher_suites.sort_by_key(|suite| {
                !suite.suite().as_str().is_some_and(|name| name.contains("AES_128"))
            });
            [usual.clone(), [usual, vec![SECP384R1]].concat()]
                .map(|kx_groups| CryptoProvider { kx_groups, ..base.clone() }.into())
        });
        PROVIDERS[self as usize].clone()
    }
}

/// What a handshake needs from the keyserver.
pub(super) struct Unsigned {
    /// A place in the site's list of certificates.
    pub(super) certificate: usize,
    pub(super) scheme: SignatureScheme,
    pub(super) message: Vec<u8>,
}

pub(crate) fn server_config<'a>(
    chains: impl Iterator<Item = &'a [Certificate]>,
    groups: Groups,
    tickets: Arc<Tickets>,
    clock: &Clock,
) -> ServerConfig {
    let mut offers: Vec<_> = chains.enumerate().filter_map(Offer::new).collect();
    // RSA costs the most to sign with, so it is for clients that can take nothing else.
    offers.sort_by_key(|offer| offer.kind == KeyKind::Rsa);
    let mut config = offering(offers, groups, clock);
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec(), b"http/1.0".to_vec()];
    config.ticketer = tickets;
    // Each resumption brings a new ticket, so one is enough for a client that uses each only once.
    config.send_tls13_tickets = 1;
    config
}

/// With no resumption, and no protocols yet. `place` is as in [`Unsigned`].
pub(super) fn sole_config(
    place: usize,
    chain: &[Certificate],
    groups: Groups,
    clock: &Clock,
) -> ServerConfig {
    offering(Vec::from_iter(Offer::new((place, chain))), groups, clock)
}

fn offering(offers: Vec<Offer>, groups: Groups, clock: &Clock) -> ServerConfig {
    let mut config = ServerConfig::builder_with_details(groups.provider(), Arc::new(clock.clone()))
        .with_safe_default_protocol_versions()
        .expect("the provider has suites for TLS 1.2 and 1.3")
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(Offers { offers, clock: clock.clone() }));
    config.ignore_client_order = true;
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config
}

#[derive(Debug)]
struct Offers {
    offers: Vec<Offer>,
    clock: Clock,
}

#[derive(Debug)]
struct Offer {
    leaf: Certificate,
    kind: KeyKind,
    key: Arc<CertifiedKey>,
}

impl Offer {
    fn new((certificate, chain): (usize, &[Certificate])) -> Option<Self> {
        let leaf = chain.first()?.clone();
        let kind = leaf.key_kind()?;
        Some(Self { leaf, kind, key: with_remote_key(chain, certificate, kind) })
    }

    /// In TLS 1.2 a client's list of curves also limits the certificate (RFC 8422, 5.1).
    fn curve_suits(&self, hello: &ClientHello<'_>) -> bool {
        let curve = match self.kind {
            KeyKind::P256 => NamedGroup::secp256r1,
            KeyKind::P384 => NamedGroup::secp384r1,
            KeyKind::Ed25519 | KeyKind::Rsa => return true,
        };
        let offers_tls13 = hello.cipher_suites().iter().any(|&suite| u16::from(suite) >> 8 == 0x13);
        offers_tls13 || hello.named_groups().is_none_or(|groups| groups.contains(&curve))
    }
}

impl ResolvesServerCert for Offers {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        if let [only] = &self.offers[..] {
            return Some(only.key.clone());
        }
        let now = self.clock.now().as_secs();
        // The first with the least serious fault. If each has one, the client says which.
        let best = self.offers.iter().min_by_key(|offer| {
            let Offer { leaf, kind, .. } = offer;
            let named = |host| leaf.names().iter().any(|name| name.covers(host));
            (
                !kind.schemes().iter().any(|scheme| hello.signature_schemes().contains(scheme)),
                !hello.server_name().is_none_or(named),
                !(leaf.not_before().as_secs()..=leaf.not_after().as_secs()).contains(&now),
                !offer.curve_suits(&hello),
            )
        });
        best.map(|offer| offer.key.clone())
    }
}

pub(super) fn with_remote_key(
    chain: &[Certificate],
    certificate: usize,
    kind: KeyKind,
) -> Arc<CertifiedKey> {
    let chain = chain.iter().map(|link| link.der().into_owned()).collect();
    Arc::new(CertifiedKey::new(chain, Arc::new(RemoteKey { certificate, kind })))
}

#[derive(Debug)]
struct RemoteKey {
    certificate: usize,
    kind: KeyKind,
}

impl SigningKey for RemoteKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        let scheme = *self.kind.schemes().iter().find(|scheme| offered.contains(scheme))?;
        Some(Box::new(RemoteSigner { certificate: self.certificate, scheme }))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.kind.algorithm()
    }
}

#[derive(Debug)]
struct RemoteSigner {
    certificate: usize,
    scheme: SignatureScheme,
}

impl Signer for RemoteSigner {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let Self { certificate, scheme } = *self;
        fibre::wait_for_signature(Unsigned { certificate, scheme, message: message.to_vec() })
            .ok_or_else(|| rustls::Error::General("the keyserver did not sign".into()))
    }

    fn scheme(&self) -> SignatureScheme {
        self.scheme
    }
}
