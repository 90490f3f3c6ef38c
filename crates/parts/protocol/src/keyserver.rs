//! Calls to a keyserver: a feed of sites with [`EdgeSecrets`], and signatures. No call returns a
//! private key.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use channel::{Call, CallError, Client, Stream};
use clock::Time;
use rustls::SignatureScheme;
use secret::Key;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use site::acme::Shown;
use site::{KeyId, SiteId, VerifiedSite};

use crate::FRAME_LIMIT;
use crate::feed::{Applied, Lease, Mirror, Problem, Purges, Watch};
use crate::logs::{Courier, Log};
use crate::traffic::Report;

/// An edge's link to its keyserver. Clones share it, and it reconnects by itself.
#[derive(Clone, Debug)]
pub struct Keyserver(Client);

/// Follows the sites that the keyserver holds.
#[derive(Debug)]
pub struct SiteWatch {
    client: Client,
    mirror: Mirror<EdgeSecrets>,
    unacknowledged: Option<u64>,
    problems: HashMap<SiteId, Problem>,
    courier: Courier,
    logs: HashMap<SiteId, Log>,
}

#[derive(Debug, Default)]
pub struct SiteChanges {
    /// New, changed or renewed. A site that did not change keeps its `Arc`.
    pub leased: Vec<LeasedSite>,
    pub removed: HashSet<SiteId>,
    /// The operator wants this edge out of service.
    pub draining: bool,
}

#[derive(Clone, Debug)]
pub struct LeasedSite {
    pub site: Arc<VerifiedSite>,
    pub lease_end: Time,
    /// The site's own symmetric key, from which the edge derives those that it needs.
    pub key: Key,
    /// The whole log. Apply it before serving.
    pub purges: Arc<Purges>,
    /// Encrypted to the owner. It stays the same from version to version.
    pub log: Log,
    pub managed: Arc<Shown>,
}

/// What an edge gets with a site.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EdgeSecrets {
    #[serde(with = "secret::exposed")]
    pub key: Key,
    /// Proves to the owner who wrote the site's log. It cannot read it.
    #[serde(with = "secret::exposed")]
    pub log_key: Key,
    /// The managed certificate and the open challenges, whose keys stay in the keyserver.
    #[serde(default)]
    pub managed: Arc<Shown>,
}

/// Signs one message of a TLS handshake.
#[derive(Serialize, Deserialize)]
pub struct Sign {
    pub site: SiteId,
    pub key: KeyId,
    /// TLS's number for the signature scheme.
    pub scheme: u16,
    pub message: ByteBuf,
}

impl Call for Sign {
    const METHOD: &'static str = "sign";
    const REPEATABLE: bool = true;
    type Reply = ByteBuf;
}

/// Long enough for a keyserver to restart and get its keys again.
const SIGN_DEADLINE: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

impl Keyserver {
    /// The link runs on the current runtime. `connect` must bound its own time.
    pub fn new<S, E, F>(connect: impl FnMut() -> F + Send + 'static) -> Self
    where
        S: Stream,
        E: fmt::Display,
        F: Future<Output = Result<S, E>> + Send,
    {
        Self(Client::reconnecting(FRAME_LIMIT, connect))
    }

    pub async fn sign(
        &self,
        site: SiteId,
        key: KeyId,
        scheme: SignatureScheme,
        message: &[u8],
    ) -> Result<Vec<u8>, CallError> {
        self.sign_far(site, key, scheme, message, Duration::ZERO).await
    }

    /// For a key that the keyserver may have to wait for, for up to `patience`.
    pub async fn sign_far(
        &self,
        site: SiteId,
        key: KeyId,
        scheme: SignatureScheme,
        message: &[u8],
        patience: Duration,
    ) -> Result<Vec<u8>, CallError> {
        let call = Sign { site, key, scheme: scheme.into(), message: ByteBuf::from(message) };
        Ok(self.0.call(&call, SIGN_DEADLINE + patience).await?.into_vec())
    }

    /// The keyserver has a deadline of its own for the next hop.
    pub async fn report(&self, traffic: &Report) -> Result<(), CallError> {
        self.0.call(traffic, 2 * Report::DEADLINE).await
    }

    /// A link carries at most one watch.
    pub fn sites(&self) -> SiteWatch {
        SiteWatch {
            client: self.0.clone(),
            mirror: Mirror::default(),
            unacknowledged: None,
            problems: HashMap::new(),
            courier: Courier::new(self.0.clone()),
            logs: HashMap::new(),
        }
    }
}

impl SiteWatch {
    /// Says that the last changes are live, and waits for the next, through any restart of the
    /// keyserver. The first call returns every site. Do not drop the future and call again.
    pub async fn next(&mut self) -> SiteChanges {
        if let Some(revision) = self.unacknowledged.take() {
            let mut problems = self.mirror.problems();
            problems.extend(self.problems.values().cloned());
            // If this is lost, so is the link, and the feed starts over.
            let _ = self.client.call(&Applied { revision, problems }, Applied::DEADLINE).await;
        }
        let mut all = SiteChanges::default();
        while self.unacknowledged.is_none() {
            let watch = self.mirror.watch();
            let Ok(changes) = self.client.call(&watch, Watch::<EdgeSecrets>::DEADLINE).await else {
                tokio::time::sleep(RETRY_PAUSE).await;
                continue;
            };
            let update = self.mirror.apply(changes, |_, end| Ok(end));
            (self.unacknowledged, all.draining) = (update.revision, update.draining);
            for site in update.removed {
                all.removed.insert(site);
                self.problems.remove(&site);
                self.logs.remove(&site);
            }
            for lease in update.leased {
                let (log, managed) = (self.log(&lease), lease.secrets.managed.clone());
                let (site, key, purges) = (lease.site, lease.secrets.key.clone(), lease.purges);
                all.removed.remove(&site.id());
                self.problems.remove(&site.id());
                all.leased.push(LeasedSite {
                    site,
                    lease_end: lease.end,
                    key,
                    purges,
                    log,
                    managed,
                });
            }
        }
        all.leased.retain(|leased| !all.removed.contains(&leased.site.id()));
        all
    }

    /// The keyserver that it follows.
    pub fn keyserver(&self) -> Keyserver {
        Keyserver(self.client.clone())
    }

    /// Whoever writes to the sites' logs must also run this.
    pub fn courier(&self) -> Courier {
        self.courier.clone()
    }

    fn log(&mut self, lease: &Lease<EdgeSecrets>) -> Log {
        let (site, owner, key) = (lease.site.id(), lease.site.log_reader, &lease.secrets.log_key);
        let kept = self.logs.remove(&site).filter(|log| log.is_for(&owner, key));
        let log = kept.unwrap_or_else(|| self.courier.log(site, owner, key.clone()));
        self.logs.entry(site).or_insert(log).clone()
    }

    /// Tells the owner, and not the host, why a site from the last changes cannot be served.
    pub fn report(&mut self, site: SiteId, cause: impl fmt::Display) {
        self.problems.insert(site, Problem { site, cause: cause.to_string() });
    }
}

impl fmt::Debug for Sign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sign").field("site", &self.site).finish_non_exhaustive()
    }
}
