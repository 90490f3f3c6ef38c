//! Calls about the fleet: how a keyserver joins and is audited, and what the operator may ask.

use std::collections::BTreeMap;
use std::fmt;

use channel::{Nonce, Proof};
use clock::Time;
use notation::Domain;
use secret::{Digest, Key, PublicKey, Secret, Signer};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use site::SiteId;
use tee::{PlatformKind, Policy};

use crate::provisioner::Listed;
use crate::tenancy::Scope;
use crate::traffic::Traffic;

/// A keyserver's first call. Its join token is the identity key that it proved on the channel.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Join {
    pub name: String,
    pub labels: Vec<String>,
    /// The keyservers of one edge share its name, and differ in this.
    #[serde(default)]
    pub scope: Scope,
}

/// The seed of the key with which an edge shows that the operator sent it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JoinToken(Key);

/// Asks for the nonce of the next [`Audit`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Challenge;

/// Fresh evidence, and a challenge in return. Passing it renews all the leases on the link.
#[derive(Debug, Serialize, Deserialize)]
pub struct Audit {
    pub proof: Proof,
    pub nonce: Nonce,
}

/// The operator's changes. The reply has the revision, and how many sites got new secrets.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Admit(PublicKey, Admission),
    /// With no domain, the whole admission.
    Withdraw(PublicKey, Vec<Domain>),
    /// A join token's public key, and the labels that it gives.
    Token(PublicKey, Vec<String>),
    Drain(String, bool),
    /// With `true`, the edges were compromised.
    Revoke(Revocation, bool),
    Restore(Revocation),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Admission {
    pub domains: Vec<Domain>,
    /// The owner's sites go to edges with any of these, or with none to all edges.
    pub labels: Vec<String>,
    /// The most sites that the owner may have.
    pub sites: Option<usize>,
    /// What `labels` were before, while the owner had sites. Those edges have held their keys.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_labels: Vec<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Revocation {
    Edge(String),
    Hardware(String),
    Measurement(Digest),
    Label(String),
    Token(PublicKey),
    /// Every build that no release key signed as this version or a later one.
    BelowVersion(u64),
}

/// An edge as it last joined.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edge {
    pub name: String,
    pub labels: Vec<String>,
    pub token: Option<PublicKey>,
    pub platform: PlatformKind,
    pub identity: Digest,
    pub hardware: Option<String>,
    pub version: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Survey;

#[derive(Debug, Serialize, Deserialize)]
pub struct FleetStatus {
    /// The number of the last change that the replica has applied.
    pub change: u64,
    /// Whether the replica is in touch with its store.
    pub current: bool,
    pub edges: Vec<EdgeStatus>,
    pub owners: BTreeMap<PublicKey, Admission>,
    pub revocations: Vec<Revocation>,
    pub sites: Vec<Listed>,
    /// What edges have reported to the replica since it started.
    #[serde(default)]
    pub traffic: BTreeMap<SiteId, Traffic>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EdgeStatus {
    pub edge: Edge,
    /// Set while it is connected.
    pub audited: Option<Time>,
    pub sites: usize,
    pub first_lease_end: Option<Time>,
    pub drained: bool,
    pub revoked: bool,
}

/// Asks which owners' policies do not name these builds, with a domain of each such site.
#[derive(Debug, Serialize, Deserialize)]
pub struct CheckUpgrade(pub Policy);

const MAX_LABELS: usize = 64;

impl Join {
    pub fn check(&self) -> Result<(), String> {
        if self.labels.len() > MAX_LABELS {
            return Err(format!("an edge has at most {MAX_LABELS} labels"));
        }
        [&self.name].into_iter().chain(&self.labels).try_for_each(|text| word(text).map(drop))
    }
}

/// Checks an edge's name or a label.
pub fn word(text: &str) -> Result<String, String> {
    let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.=:/".contains(&byte));
    if plain && (1..=253).contains(&text.len()) {
        return Ok(text.to_owned());
    }
    Err(format!("{text:.40?} is not a name or a label: 1 to 253 letters, digits and - _ . = : /"))
}

impl JoinToken {
    /// Ends in the version of the token's format.
    const PREFIX: &str = "phoenix-join-1";

    pub fn generate() -> Self {
        Self(Key::generate())
    }

    pub fn signer(&self) -> Signer {
        Signer::from_seed(&self.0)
    }

    pub fn expose(&self) -> String {
        format!("{}{}", Self::PREFIX, hex::encode(self.0.expose()))
    }
}

impl Serialize for JoinToken {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&self.expose())
    }
}

impl<'de> Deserialize<'de> for JoinToken {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let text = String::deserialize(from)?;
        let seed =
            text.trim().strip_prefix(Self::PREFIX).and_then(|digits| hex::decode(digits).ok());
        let seed = seed.and_then(|seed| Key::try_from(Secret::new(seed)).ok());
        seed.map(Self).ok_or_else(|| {
            D::Error::custom("this is not a whole token, as `phoenix fleet token` prints one")
        })
    }
}

impl FleetStatus {
    /// Adds the edges that are connected to another replica, and their traffic. All else stays
    /// this one's view.
    pub fn merge(mut self, other: Self) -> Self {
        for (site, traffic) in other.traffic {
            self.traffic.entry(site).or_default().add(traffic);
        }
        for there in other.edges {
            match self.edges.iter_mut().find(|here| here.edge.name == there.edge.name) {
                Some(here) if here.audited < there.audited => *here = there,
                Some(_) => {}
                None => self.edges.push(there),
            }
        }
        self
    }
}

impl EdgeStatus {
    pub fn state(&self) -> &'static str {
        match self {
            Self { revoked: true, .. } => "revoked",
            Self { audited: None, .. } => "away",
            Self { drained: true, .. } => "draining",
            _ => "serving",
        }
    }
}

impl Revocation {
    pub fn covers(&self, edge: &Edge) -> bool {
        match self {
            Self::Edge(name) => edge.name == *name,
            Self::Hardware(id) => {
                edge.hardware.as_ref().is_some_and(|it| it.eq_ignore_ascii_case(id))
            }
            Self::Measurement(identity) => edge.identity == *identity,
            Self::Label(label) => edge.labels.contains(label),
            Self::Token(key) => edge.token == Some(*key),
            Self::BelowVersion(least) => edge.version < Some(*least),
        }
    }
}

impl fmt::Display for Revocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Edge(name) => write!(f, "edge {name}"),
            Self::Hardware(id) => write!(f, "hardware {id}"),
            Self::Measurement(identity) => write!(f, "measurement {identity}"),
            Self::Label(label) => write!(f, "label {label}"),
            Self::Token(key) => write!(f, "token {key}"),
            Self::BelowVersion(least) => write!(f, "versions below {least}"),
        }
    }
}

crate::calls! {
    Join = "join" -> (),
    Challenge = "challenge" -> Nonce,
    Audit = "audit" -> Proof,
    Order = "order" -> (u64, usize),
    Survey = "survey" -> FleetStatus,
    CheckUpgrade = "check upgrade" -> BTreeMap<PublicKey, Vec<Domain>>,
}
