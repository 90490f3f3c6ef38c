//! The document that an owner signs.
//!
//! Unknown fields are refused, so that an older edge never serves a site while ignoring part of
//! it. A field at its default is left out, so that a site which uses no new feature stays readable.

use std::collections::BTreeSet;
use std::fmt;

use clock::Time;
use notation::{Domain, Period};
use secret::{Certificate, Digest, PublicKey, Recipient};
use serde::{Deserialize, Serialize};
use tee::Policy;

use crate::acme::Acme;
use crate::firewall::Waf;
use crate::rules::Rule;
use crate::{Chain, FarKeyserver, Limits, Origin};

/// One version of a site.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Site {
    pub owner: PublicKey,
    /// Tells the owner's sites apart, and stays the same when the domains change.
    pub name: String,
    pub version: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires: Option<Time>,
    /// How long a conclave may serve the site without hearing from a provisioner.
    pub lease: Period,
    /// Which provisioners and conclaves may hold the site.
    pub policy: Policy,
    /// The owner's key, to which the site's log is encrypted.
    pub log_reader: Recipient,
    pub content: Content,
}

/// What is served, and how.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Content {
    pub domains: Vec<Domain>,
    /// Each covers all the domains. With `acme` there may be none.
    pub chains: Vec<Chain>,
    /// Where the keys of `chains` stay. With none, the owner gives them to the provisioner.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keyserver: Option<FarKeyserver>,
    /// Where provisioners get a certificate, which then comes before `chains`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub acme: Option<Acme>,
    /// With none, the edge serves its demo page.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub origins: Vec<Origin>,
    /// With none, origins are checked against the roots built into the binary.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub origin_ca: Vec<Certificate>,
    /// What edges show to origins. Its key signs only as a client, and no other key does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_chain: Option<Chain>,
    pub limits: Limits,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<Rule>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waf: Option<Waf>,
    /// Whether each request goes to the owner's encrypted log.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub access_log: bool,
    /// The hashes of the [`File`](crate::File)s that travel beside the document.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub files: BTreeSet<Digest>,
}

/// The index of all state that belongs to a site. It is a hash of the owner's key and the site's
/// name, so a domain that passes to another owner inherits nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SiteId(pub Digest);

impl Site {
    pub const DEFAULT_LEASE: Period = Period::seconds(24 * 3600);

    pub fn id(&self) -> SiteId {
        SiteId::new(&self.owner, &self.name)
    }

    /// Whether moving a lease's end is worth doing: it adds one `part` of a lease, or reaches the
    /// site's expiry.
    pub fn is_renewal(&self, from: Time, to: Time, part: u32) -> bool {
        to - from > self.lease.0 / part || (to > from && Some(to) == self.expires)
    }

    /// The end of a lease that starts at `now`.
    pub fn lease_end(&self, now: Time) -> Time {
        let end = now + self.lease.0;
        self.expires.map_or(end, |expires| end.min(expires))
    }
}

impl Content {
    /// Every chain whose key the owner gives to the provisioner.
    pub fn uploaded_chains(&self) -> impl Iterator<Item = &Chain> {
        self.chains.iter().filter(|_| self.keyserver.is_none()).chain(&self.client_chain)
    }

    /// Every chain that the owner brings.
    pub fn all_chains(&self) -> impl Iterator<Item = &Chain> {
        self.chains.iter().chain(&self.client_chain)
    }

    /// Whether `host`, an ASCII name with no port, is one of the site's.
    pub fn covers(&self, host: &str) -> bool {
        self.domains.iter().any(|domain| domain.covers(host))
    }

    /// Changes whenever a reply that was cached under the old content could be wrong under this.
    pub fn cache_digest(&self) -> Digest {
        let sources: Vec<_> =
            self.origins.iter().map(|origin| (&origin.url, &origin.host)).collect();
        let shaping = self.rules.iter().enumerate().filter(|(_, rule)| rule.shapes_cached_reply());
        let rules: Vec<_> = shaping.collect();
        let digest =
            Digest::of(&crate::signed::DOCUMENT.encode(&(sources, &self.origin_ca, rules)));
        // Responses are inspected before they are stored.
        self.waf.as_ref().map_or(digest, |waf| {
            Digest::of_parts("phoenix firewalled cache", &[&digest.0, &waf.digest().0])
        })
    }

    /// The site's origins, then its rules'.
    pub fn all_origins(&self) -> impl Iterator<Item = &Origin> {
        self.origins.iter().chain(self.rules.iter().flat_map(|rule| rule.origin.iter()))
    }
}

/// A site holds what the operator must not learn, such as its origins.
impl fmt::Debug for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = f.debug_struct("Site");
        shown.field("id", &self.id()).field("version", &self.version).finish_non_exhaustive()
    }
}

impl fmt::Debug for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Content").field("domains", &self.domains).finish_non_exhaustive()
    }
}

impl SiteId {
    pub fn new(owner: &PublicKey, name: &str) -> Self {
        Self(Digest::of_parts("phoenix site id", &[&owner.0, name.as_bytes()]))
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0.0
    }
}

/// The first 16 digits, which is how logs and metrics name a site.
impl fmt::Display for SiteId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.16}", self.0)
    }
}
