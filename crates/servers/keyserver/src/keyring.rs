//! One site's keys, and the decision to sign with one.

use std::sync::Arc;
use std::time::Duration;

use clock::Time;
use protocol::feed::Lease;
use protocol::keyserver::{EdgeSecrets, Sign};
use protocol::provisioner::Grant;
use rustls::sign::SigningKey;
use secret::KeyError;
use site::{Chain, KeyId, Site};

use crate::far::Route;
use crate::handshake;

#[derive(Debug)]
pub(crate) struct Keyring {
    /// Which of the keyserver's sources leased it.
    pub(crate) source: usize,
    grant: Arc<Grant>,
    edge: Arc<EdgeSecrets>,
    keys: Vec<Loaded>,
}

#[derive(Clone, Debug)]
struct Loaded {
    id: KeyId,
    key: Place,
    signs_as_server: bool,
    signs_as_client: bool,
    /// Set once the site has another certificate.
    retires: Option<Time>,
}

#[derive(Clone, Debug)]
enum Place {
    Here(Arc<dyn SigningKey>),
    Far(Arc<Route>),
}

/// What becomes of a call that is allowed.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Signing {
    Done(Vec<u8>),
    Far(Arc<Route>),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the site's lease has ended")]
    LeaseEnded,
    #[error("the keyserver signs only TLS handshake messages")]
    NotHandshake,
    #[error("the site has no such key")]
    UnknownKey,
    #[error("the key does not sign with that scheme")]
    Scheme,
    #[error("signing failed")]
    Failed,
    #[error("the site's own keyserver did not answer in time")]
    FarSilent,
    #[error("the site's own keyserver refused")]
    FarRefused,
    #[error("too many handshakes are waiting for the site's own keyserver")]
    FarCrowded,
}

/// A replaced key still signs for this long, because handshakes that began with its certificate
/// are under way and the edge learns of the change after the keyserver.
const OVERLAP: Duration = Duration::from_secs(15);

impl Keyring {
    /// Returns `before` itself if the grant is the same, as it is in a renewal.
    pub(crate) fn load(
        grant: &Arc<Grant>,
        site: &Site,
        source: usize,
        before: Option<Arc<Self>>,
        now: Time,
    ) -> Result<Arc<Self>, KeyError> {
        let (mut keys, content) = (Vec::new(), &site.content);
        if let Some(same) = before.as_ref().filter(|before| Arc::ptr_eq(&before.grant, grant)) {
            return Ok(same.clone());
        }
        for key in &grant.keys {
            let key = key.0.load()?;
            let id = KeyId::of(&key.public_key().ok_or(KeyError::Unsupported)?);
            let is_its = |chain: &Chain| chain.key_id() == id;
            let signs_as_server =
                content.chains.iter().chain(grant.edge.managed.chains()).any(is_its);
            let signs_as_client = content.client_chain.iter().any(is_its);
            let key = Place::Here(key);
            keys.push(Loaded { id, key, signs_as_server, signs_as_client, retires: None });
        }
        if let Some(keyserver) = content.keyserver.clone() {
            let route = Arc::new(Route { owner: site.owner, keyserver });
            keys.extend(content.chains.iter().map(|chain| Loaded {
                id: chain.key_id(),
                key: Place::Far(route.clone()),
                signs_as_server: true,
                signs_as_client: false,
                retires: None,
            }));
        }
        for old in before.iter().flat_map(|before| &before.keys) {
            if old.is_usable(now) && keys.iter().all(|new| new.id != old.id) {
                keys.push(Loaded { retires: old.retires.or(Some(now + OVERLAP)), ..old.clone() });
            }
        }
        Ok(Arc::new(Self {
            source,
            grant: grant.clone(),
            edge: Arc::new(grant.edge.clone()),
            keys,
        }))
    }

    pub(crate) fn grant(&self) -> &Grant {
        &self.grant
    }

    pub(crate) fn edge(&self) -> Arc<EdgeSecrets> {
        self.edge.clone()
    }

    /// The route to each far key, and its name unless it is about to retire.
    pub(crate) fn far_keys(&self, now: Time) -> impl Iterator<Item = (&Arc<Route>, Option<KeyId>)> {
        self.keys.iter().filter(move |it| it.is_usable(now)).filter_map(|it| match &it.key {
            Place::Far(route) => Some((route, it.retires.is_none().then_some(it.id))),
            Place::Here(_) => None,
        })
    }
}

impl Loaded {
    fn is_usable(&self, now: Time) -> bool {
        self.retires.is_none_or(|retires| now < retires)
    }
}

pub(crate) fn sign(lease: &Lease<Keyring>, call: &Sign, now: Time) -> Result<Signing, Refusal> {
    if lease.end <= now {
        return Err(Refusal::LeaseEnded);
    }
    let loaded = lease.secrets.keys.iter().find(|key| key.id == call.key && key.is_usable(now));
    let loaded = loaded.ok_or(Refusal::UnknownKey)?;
    let as_server = loaded.signs_as_server && handshake::is_server_message(&call.message);
    let as_client = loaded.signs_as_client && handshake::is_client_message(&call.message);
    if !as_server && !as_client {
        return Err(Refusal::NotHandshake);
    }
    let signer = match &loaded.key {
        Place::Here(key) => key.choose_scheme(&[call.scheme.into()]).ok_or(Refusal::Scheme)?,
        Place::Far(route) => return Ok(Signing::Far(route.clone())),
    };
    signer.sign(&call.message).map(Signing::Done).map_err(|_| Refusal::Failed)
}

#[cfg(test)]
mod tests {
    use secret::{Key, Signer};
    use site::Content;

    use super::*;

    const NOW: Time = Time::from_secs(1000);

    /// A lease, and a call that it allows.
    fn leased(domain: &str, before: Option<Arc<Keyring>>) -> (Lease<Keyring>, Sign) {
        let owner = Signer::generate();
        let (site, key) = Site::sample(&owner, domain, tee::Policy::default());
        let chain = &site.content.chains[0];
        let call = Sign {
            site: site.id(),
            key: chain.key_id(),
            scheme: chain.key_kind().schemes()[0].into(),
            message: handshake::tests::certificate_verify().into(),
        };
        let edge =
            EdgeSecrets { key: Key::generate(), log_key: Key::generate(), managed: Arc::default() };
        let grant = Arc::new(Grant { keys: vec![key], edge });
        let secrets = Keyring::load(&grant, &site, 0, before, NOW).unwrap();
        let site = Arc::new(site.sign(&owner).verify(|_| None).unwrap());
        (Lease { end: site.lease_end(NOW), site, secrets, purges: Arc::default() }, call)
    }

    #[test]
    fn only_handshake_messages_are_signed() {
        let (lease, call) = leased("a.test", None);
        assert!(sign(&lease, &call, NOW).is_ok());
        let other = Sign { message: b"a certificate request".to_vec().into(), ..call };
        assert_eq!(sign(&lease, &other, NOW), Err(Refusal::NotHandshake));
    }

    #[test]
    fn a_key_signs_only_for_the_side_that_its_certificate_is_for() {
        let (server, as_server) = leased("a.test", None);
        let message = handshake::tests::client_certificate_verify().into();
        let as_client = Sign { message, ..as_server };
        assert_eq!(sign(&server, &as_client, NOW), Err(Refusal::NotHandshake));

        let client_chain = server.site.content.chains.first().cloned();
        let content = Content { client_chain, ..Content::default() };
        let site = Site { content, ..Site::clone(&server.site) };
        let secrets = Keyring::load(&server.secrets.grant, &site, 0, None, NOW).unwrap();
        let client = Lease { secrets, ..server };
        assert!(sign(&client, &as_client, NOW).is_ok());
        assert_eq!(sign(&client, &as_server, NOW), Err(Refusal::NotHandshake));
    }

    #[test]
    fn nothing_is_signed_once_the_lease_has_ended() {
        let (lease, call) = leased("a.test", None);
        assert_eq!(sign(&lease, &call, lease.end), Err(Refusal::LeaseEnded));
    }

    #[test]
    fn one_sites_lease_does_not_reach_anothers_key() {
        let ((lease, _), (_, call)) = (leased("a.test", None), leased("b.test", None));
        assert_eq!(sign(&lease, &call, NOW), Err(Refusal::UnknownKey));
    }

    #[test]
    fn a_replaced_key_finishes_its_handshakes_and_then_retires() {
        let (old, call) = leased("a.test", None);
        let (new, _) = leased("a.test", Some(old.secrets));
        assert!(sign(&new, &call, NOW).is_ok());
        assert_eq!(sign(&new, &call, NOW + OVERLAP), Err(Refusal::UnknownKey));
    }
}
