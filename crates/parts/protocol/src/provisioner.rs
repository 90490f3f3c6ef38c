//! Calls to a provisioner. Owners make the ones here; keyservers read a feed of [`Grant`]s.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use cache::Target;
use channel::{AttestedPeer, AttestedStream, Credential, HandshakeError};
use clock::{Clock, Time};
use journal::Block;
use notation::Domain;
use secret::{Digest, Key, KeyKind, PublicKey, Signature};
use serde::{Deserialize, Serialize};
use site::{Chain, File, KeyId, SignedSite, SiteId, SiteKey, VerifiedSite};
use tee::{PlatformKind, Policy};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::feed::Outcome;
use crate::keyserver::EdgeSecrets;

/// What a keyserver gets with a site.
#[derive(Debug, Serialize, Deserialize)]
pub struct Grant {
    pub keys: Vec<SiteKey>,
    pub edge: EdgeSecrets,
}

/// Asks what the provisioner has of the caller's.
#[derive(Debug, Serialize, Deserialize)]
pub struct List;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Listing {
    pub sites: Vec<Listed>,
    /// These need not be sent again.
    pub files: Vec<Digest>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listed {
    pub id: SiteId,
    pub owner: PublicKey,
    pub version: u64,
    /// Of the record key.
    pub epoch: u64,
    pub state: SiteState,
    /// Of an open site.
    pub summary: Option<Summary>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    pub name: String,
    pub domains: Vec<Domain>,
    pub expires: Option<Time>,
    pub certificates: Vec<Issued>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Issued {
    pub key: KeyId,
    pub kind: KeyKind,
    pub expires: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SiteState {
    Open,
    /// The provisioner has lost the record's key. The owner's next push brings it back.
    Locked,
    /// Only the version is remembered.
    Removed,
}

/// Stores and removes sites, all or none. The reply comes once the change is durable, and holds
/// the revision to pass to [`Await`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Push {
    pub sites: Vec<Pushed>,
    pub remove: Vec<SiteId>,
    pub files: Vec<File>,
    /// A key that takes over the caller's admission, and its signature of the caller's key under
    /// [`SUCCESSION`]. The sites are then the new key's.
    pub successor: Option<(PublicKey, Signature)>,
}

pub const SUCCESSION: &str = "phoenix succession";

#[derive(Debug, Serialize, Deserialize)]
pub struct Pushed {
    pub site: SignedSite,
    /// Those that the last two versions had may be left out.
    pub keys: Vec<SiteKey>,
    #[serde(default)]
    pub acme: Option<site::acme::Keys>,
    /// With a successor, the caller's site whose keys and purges this one takes over.
    pub heir_of: Option<SiteId>,
    /// Of the record key.
    pub epoch: u64,
    /// Encrypts the site's record in the store.
    #[serde(with = "secret::exposed")]
    pub record_key: Key,
    /// Encrypts its files in the store, where the owner's sites with the same policy share them.
    #[serde(with = "secret::exposed")]
    pub file_key: Key,
}

/// Waits until at least `conclaves` are connected and all serve a revision.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Await {
    pub revision: u64,
    pub conclaves: usize,
}

/// Finds the site that serves a domain, among those that the caller owns or may purge.
#[derive(Debug, Serialize, Deserialize)]
pub struct Find(pub Domain);

/// Asks for one of the caller's sites as they signed it, with its files.
#[derive(Debug, Serialize, Deserialize)]
pub struct Fetch {
    pub site: SiteId,
    /// The version before the present one.
    pub previous: bool,
    /// Needed for a locked site.
    pub record_key: Option<RecordKey>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RecordKey(#[serde(with = "secret::exposed")] pub Key);

/// Goes just ahead of the [`Push`] that removes a site, which also deletes its record. Once the
/// site is gone, its managed certificates are revoked at their CA. The reply is their number.
#[derive(Debug, Serialize, Deserialize)]
pub struct RevokeCertificates(pub SiteId);

/// Asks for the addresses of all replicas.
#[derive(Debug, Serialize, Deserialize)]
pub struct Peers;

/// Asks one replica about its own edges.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status(pub SiteId);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SiteStatus {
    pub holders: Vec<Holder>,
    pub problems: Vec<String>,
    #[serde(default)]
    pub acme: Option<site::acme::Status>,
    #[serde(default)]
    pub shared: Option<site::acme::Sharing>,
    #[serde(default)]
    pub keyserver: Option<site::FarKeyserver>,
}

/// An edge that has a site's key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holder {
    /// A pseudonym.
    pub edge: String,
    pub platform: PlatformKind,
    pub identity: Digest,
    pub audited: Time,
    pub lease_end: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogKind {
    /// Written by edges.
    Requests,
    /// Written by provisioners, each time that the site's keys go to a keyserver.
    Releases,
}

/// From the owner or a delegate. The reply is as for [`Push`].
#[derive(Debug, Serialize, Deserialize)]
pub struct PurgeCache {
    pub site: SiteId,
    pub targets: Vec<Target>,
    pub soft: bool,
}

/// Changes which keys, beside the owner's, may purge a site. The reply lists them.
#[derive(Debug, Serialize, Deserialize)]
pub struct ChangeDelegates {
    pub site: SiteId,
    pub add: Option<PublicKey>,
    pub revoke: Option<PublicKey>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ReadLog {
    pub site: SiteId,
    pub kind: LogKind,
    /// Zero, or the `next` of the page before.
    pub from: u64,
    /// With no block to give, wait for one for up to [`ReadLog::PATIENCE`].
    pub wait: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LogPage {
    pub blocks: Vec<Block>,
    /// Older blocks than these were asked for, and have made room for newer ones.
    pub trimmed: bool,
    pub next: u64,
}

impl ReadLog {
    pub const PATIENCE: Duration = Duration::from_secs(20);
}

impl Await {
    /// After this the reply counts the slow ones as behind.
    pub const PATIENCE: Duration = Duration::from_secs(60);
}

crate::calls! {
    List = "list" -> Listing,
    Push = "push" -> u64,
    Await = "await" -> Outcome,
    Peers = "peers" -> Vec<SocketAddr>,
    Find = "find" -> SiteId,
    Fetch = "fetch" -> (SignedSite, Vec<File>),
    Status = "status" -> SiteStatus,
    RevokeCertificates = "revoke certificates" -> usize,
    PurgeCache = "purge" -> u64,
    ChangeDelegates = "delegates" -> Vec<PublicKey>,
    ReadLog = "read log" -> LogPage,
}

impl LogKind {
    /// Both ends derive it, so that the owner can check a log without asking anyone for a key.
    pub fn key(self, record_key: &Key) -> Key {
        match self {
            Self::Requests => record_key.derive("phoenix log", &[]),
            Self::Releases => record_key.derive("phoenix release log", &[]),
        }
    }
}

impl From<&VerifiedSite> for Summary {
    fn from(site: &VerifiedSite) -> Self {
        let (name, domains) = (site.name.clone(), site.content.domains.clone());
        let certificates = site.content.chains.iter().map(Issued::from).collect();
        Self { name, domains, expires: site.expires, certificates }
    }
}

impl From<&Chain> for Issued {
    fn from(chain: &Chain) -> Self {
        Self {
            key: chain.key_id(),
            kind: chain.key_kind(),
            expires: Time::EPOCH + chain.leaf().not_after(),
        }
    }
}

impl From<Key> for RecordKey {
    fn from(key: Key) -> Self {
        Self(key)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("no provisioner is named")]
    NoAddress,
    #[error("cannot reach the provisioner at {0}: {1}")]
    Unreachable(SocketAddr, io::Error),
    #[error("no attested channel to the provisioner at {0}: {1}")]
    Handshake(SocketAddr, HandshakeError),
}

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_secs(10);

/// For both ends of a link, which mostly waits: has the kernel end it within about ten seconds if
/// the peer is cut off. An edge then goes to another replica, and no longer counts as behind.
pub fn keep_watch(stream: &TcpStream) -> io::Result<()> {
    let socket = socket2::SockRef::from(stream);
    let probes = socket2::TcpKeepalive::new().with_time(SILENCE / 2).with_interval(SILENCE / 10);
    // Where these are missing, the calls' deadlines end a dead link.
    let _ = socket.set_tcp_keepalive(&probes).and(socket.set_tcp_user_timeout(Some(SILENCE)));
    stream.set_nodelay(true)
}

/// Opens an attested channel to the first of `addresses` that gives one; see [`channel::dial`].
pub async fn dial(
    addresses: &[SocketAddr],
    own: &Credential,
    policy: Option<&Policy>,
    clock: &Clock,
) -> Result<(AttestedStream, AttestedPeer), DialError> {
    let mut last = DialError::NoAddress;
    for &address in addresses {
        let connected = timeout(CONNECT_DEADLINE, TcpStream::connect(address)).await;
        let connected = connected.unwrap_or_else(|elapsed| Err(elapsed.into()));
        last = match connected.and_then(|stream| keep_watch(&stream).map(|()| stream)) {
            Ok(stream) => match channel::dial(stream, own, policy, clock).await {
                Ok(channel) => return Ok(channel),
                Err(error) => DialError::Handshake(address, error),
            },
            Err(error) => DialError::Unreachable(address, error),
        };
    }
    Err(last)
}
