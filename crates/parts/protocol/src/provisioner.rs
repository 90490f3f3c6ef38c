//! Calls to a provisioner. Owners make the ones here; keyservers read a feed of [`Grant`]s.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use cache::Target;
use channel::{AttestedPeer, AttestedStream, Call, Credential, HandshakeError};
use clock::Clock;
use journal::Block;
use notation::Domain;
use secret::{Digest, Key, PublicKey};
use serde::{Deserialize, Serialize};
use site::{File, SignedSite, SiteId, SiteKey};
use tee::Policy;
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

#[derive(Debug, Serialize, Deserialize)]
pub struct Listed {
    pub id: SiteId,
    pub version: u64,
    pub state: SiteState,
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
    /// Encrypts the owner's files in the store, where all their sites share them.
    #[serde(with = "secret::exposed")]
    pub file_key: Key,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Pushed {
    pub site: SignedSite,
    pub keys: Vec<SiteKey>,
    /// Encrypts the site's record in the store.
    #[serde(with = "secret::exposed")]
    pub record_key: Key,
}

/// Waits until at least `conclaves` are connected and all serve a revision.
#[derive(Debug, Serialize, Deserialize)]
pub struct Await {
    pub revision: u64,
    pub conclaves: usize,
}

/// Finds the site that serves a domain, among those that the caller owns or may purge.
#[derive(Debug, Serialize, Deserialize)]
pub struct Find(pub Domain);

/// Asks for one of the caller's sites as they signed it, with its files.
#[derive(Debug, Serialize, Deserialize)]
pub struct Fetch(pub SiteId);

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

impl Call for List {
    const METHOD: &'static str = "list";
    type Reply = Listing;
}

impl Call for Push {
    const METHOD: &'static str = "push";
    type Reply = u64;
}

impl Call for Await {
    const METHOD: &'static str = "await";
    type Reply = Outcome;
}

impl Call for Find {
    const METHOD: &'static str = "find";
    type Reply = SiteId;
}

impl Call for Fetch {
    const METHOD: &'static str = "fetch";
    type Reply = (SignedSite, Vec<File>);
}

impl Call for PurgeCache {
    const METHOD: &'static str = "purge";
    type Reply = u64;
}

impl Call for ChangeDelegates {
    const METHOD: &'static str = "delegates";
    type Reply = Vec<PublicKey>;
}

impl Call for ReadLog {
    const METHOD: &'static str = "read log";
    type Reply = LogPage;
}

/// Both ends derive it, so that the owner can check a log without asking anyone for a key.
pub fn log_key(record_key: &Key) -> Key {
    record_key.derive("phoenix log", &[])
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
        last = match connected.and_then(|stream| stream.set_nodelay(true).map(|()| stream)) {
            Ok(stream) => match channel::dial(stream, own, policy, clock).await {
                Ok(channel) => return Ok(channel),
                Err(error) => DialError::Handshake(address, error),
            },
            Err(error) => DialError::Unreachable(address, error),
        };
    }
    Err(last)
}
