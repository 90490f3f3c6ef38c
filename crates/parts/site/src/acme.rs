//! A certificate that the provisioner obtains: what the owner asks for, what edges get, and what
//! the owner hears back.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use clock::Time;
use notation::{Domain, Period};
use secret::{Certificate, Digest, Key, PublicKey, Secret};
use serde::{Deserialize, Serialize};

use crate::{Address, Chain, OriginUrl, Site};

/// Part of the signed site, which edges read too. Its secrets are therefore in [`Keys`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Acme {
    /// An HTTPS URL, exactly as the CA gives it.
    pub directory: String,
    /// What vouches for the CA's and the webhook's servers. With none, the built-in roots do.
    pub ca: Vec<Certificate>,
    /// Tells apart several accounts of one owner at one CA.
    pub account: String,
    /// `mailto:` URLs.
    pub contact: Vec<String>,
    /// The CA's name for [`Secrets::binding`].
    pub binding_id: Option<String>,
    pub profile: Option<String>,
    /// In the order in which they are tried.
    pub challenges: Vec<ChallengeKind>,
    pub dns: Option<Dns>,
    /// The owners who share one certificate, each with their names on it, in order.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub shared: BTreeMap<PublicKey, Vec<Domain>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ChallengeKind {
    #[serde(rename = "http-01")]
    Http,
    #[serde(rename = "tls-alpn-01")]
    TlsAlpn,
    #[serde(rename = "dns-01")]
    Dns,
}

/// How to publish the TXT records of DNS-01.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Dns {
    pub provider: DnsProvider,
    /// Where the records go, if each `_acme-challenge` name is a CNAME.
    pub alias: Option<String>,
    /// For the zone's other servers to catch up.
    pub wait: Period,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "lowercase")]
pub enum DnsProvider {
    Webhook(OriginUrl),
    /// RFC 2136, signed with TSIG.
    Update {
        server: Address,
        zones: Vec<String>,
        key_name: String,
        algorithm: TsigAlgorithm,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TsigAlgorithm {
    #[default]
    HmacSha256,
    HmacSha384,
    HmacSha512,
}

/// What the owner's files hold. Each is empty if the site has no use for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secrets {
    /// The MAC key for external account binding.
    #[serde(with = "secret::exposed")]
    pub binding: Secret,
    /// The webhook's token, or the TSIG key.
    #[serde(with = "secret::exposed")]
    pub dns: Secret,
}

/// Goes from the owner to provisioners, and no further.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keys {
    /// The account's P-256 scalar.
    #[serde(with = "secret::exposed")]
    pub account: Key,
    pub secrets: Secrets,
    /// The hash of the [`Acme`] that the secrets are for.
    settings: Digest,
}

/// What edges show on the provisioner's behalf. It holds no private key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Shown {
    pub chain: Option<Chain>,
    pub http: Vec<HttpChallenge>,
    /// For TLS-ALPN-01: a certificate for each name that is being validated.
    pub tls_alpn: Vec<Chain>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HttpChallenge {
    pub domain: Domain,
    pub token: String,
    pub answer: String,
}

/// How a site's managed certificate is doing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub directory: String,
    /// The account's URL, once the CA has given one.
    pub account: Option<String>,
    /// The CA's names for itself in CAA records.
    pub caa_identities: Vec<String>,
    pub expires: Option<Time>,
    pub renews: Option<Time>,
    /// Whether a provisioner is talking to the CA, or is about to.
    pub working: bool,
    /// Certificates that are still to be revoked.
    pub revoking: usize,
    pub failure: Option<Failure>,
}

/// How the certificate that a site is to share is doing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sharing {
    /// The names whose owners have yet to sign the list.
    pub unsigned: Vec<Domain>,
    /// Set once all have.
    pub certificate: Option<Status>,
    /// Whether the site serves a shared certificate, at the edges that all its owners accept.
    pub served: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// How many attempts in a row have failed.
    pub attempts: u32,
    /// It may quote the CA, so it goes to the owner and never to a log.
    pub cause: String,
    pub retry: Time,
}

const MAX_DNS_WAIT: Period = Period::seconds(3600);
/// The most that public CAs put in one certificate.
const MAX_NAMES: usize = 100;

impl Acme {
    pub(crate) fn check(&self, domains: &[Domain]) -> Result<(), String> {
        let uri = self.directory.parse::<http::Uri>().ok();
        let is_https = |uri: http::Uri| {
            uri.scheme_str() == Some("https")
                && uri.authority().is_some_and(|at| at.as_str().parse::<Address>().is_ok())
        };
        if !uri.is_some_and(is_https) {
            return Err("`directory` is the https:// URL of the CA's ACME directory".into());
        }
        if domains.len() > MAX_NAMES {
            return Err(format!("a site with `acme` has at most {MAX_NAMES} domains"));
        }
        if !(1..=3).contains(&self.challenges.len()) {
            return Err("`challenges` lists 1 to 3 of http-01, tls-alpn-01 and dns-01".into());
        }
        match (&self.dns, self.challenges.contains(&ChallengeKind::Dns)) {
            (None, true) => return Err("dns-01 needs `dns`, with a `webhook` or a `server`".into()),
            (Some(_), false) => return Err("`dns` is set, but `challenges` lacks dns-01".into()),
            _ => {}
        }
        for domain in domains {
            if self.challenges_for(domain).next().is_none() {
                return Err(match (domain.wildcard_parent(), domain.ip(), &self.dns) {
                    (_, Some(_), _) => format!("the address {domain} needs http-01"),
                    (Some(_), _, None) => format!("the wildcard {domain} needs dns-01; set `dns`"),
                    _ => format!("no `zone` holds the challenge record for {domain}"),
                });
            }
        }
        self.check_shared(domains)?;
        self.dns.as_ref().map_or(Ok(()), Dns::check)
    }

    fn check_shared(&self, domains: &[Domain]) -> Result<(), String> {
        let (listed, mut seen) = (self.shared.values().flatten(), HashSet::new());
        if listed.clone().count() > MAX_NAMES || self.shared.values().any(Vec::is_empty) {
            return Err(format!("`shared` gives each owner a name, and has at most {MAX_NAMES}"));
        }
        if let Some(domain) = listed.clone().find(|domain| !seen.insert(*domain)) {
            return Err(format!("{domain} is in `shared` twice"));
        }
        let has_all = |names: &Vec<Domain>| domains.iter().all(|domain| names.contains(domain));
        if !self.shared.is_empty() && !self.shared.values().any(has_all) {
            return Err("`shared` must list all of this site's domains under your id".into());
        }
        Ok(())
    }

    /// The same for all sites that agree on one shared certificate.
    pub fn group(&self) -> Option<Digest> {
        let terms = (&self.directory, &self.ca, &self.profile, &self.shared);
        let encoded = || crate::signed::DOCUMENT.encode(&terms);
        (!self.shared.is_empty()).then(|| Digest::of_parts("phoenix group", &[&encoded()]))
    }

    /// The names in `shared` that none of the group's `members` has on behalf of the listed owner.
    pub fn unsigned<'a>(&self, members: impl Iterator<Item = &'a Site>) -> Vec<Domain> {
        let signed: HashSet<_> = members
            .flat_map(|site| site.content.domains.iter().map(|domain| (site.owner, domain)))
            .collect();
        let mut unsigned = Vec::new();
        for (&owner, names) in &self.shared {
            unsigned.extend(names.iter().filter(|it| !signed.contains(&(owner, *it))).cloned());
        }
        unsigned
    }

    /// The owner's kinds that can prove control of `domain`.
    pub fn challenges_for(&self, domain: &Domain) -> impl Iterator<Item = ChallengeKind> {
        let (wildcard, address) = (domain.wildcard_parent().is_some(), domain.ip().is_some());
        self.challenges.iter().copied().filter(move |kind| match kind {
            ChallengeKind::Http => !wildcard,
            ChallengeKind::TlsAlpn => !wildcard && !address,
            ChallengeKind::Dns => {
                !address && self.dns.as_ref().is_some_and(|it| it.reaches(domain))
            }
        })
    }
}

impl Dns {
    /// The name of the TXT record for `domain`, with no final dot.
    pub fn record_name(&self, domain: &Domain) -> String {
        let parent = domain.wildcard_parent().unwrap_or(domain.as_str());
        self.alias.clone().unwrap_or_else(|| format!("_acme-challenge.{parent}"))
    }

    /// The innermost of `zones` that holds `name`.
    pub fn zone_of<'a>(zones: &'a [String], name: &str) -> Option<&'a str> {
        let holds = |zone: &&str| {
            name.strip_suffix(zone).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        zones.iter().map(String::as_str).filter(holds).max_by_key(|zone| zone.len())
    }

    fn reaches(&self, domain: &Domain) -> bool {
        match &self.provider {
            DnsProvider::Webhook(_) => true,
            DnsProvider::Update { zones, .. } => {
                Self::zone_of(zones, &self.record_name(domain)).is_some()
            }
        }
    }

    fn check(&self) -> Result<(), String> {
        if self.wait > MAX_DNS_WAIT {
            return Err(format!("`wait` is at most {MAX_DNS_WAIT}"));
        }
        let mut names: Vec<&String> = self.alias.iter().collect();
        match &self.provider {
            DnsProvider::Webhook(url) if !url.tls => {
                return Err("`webhook` starts with https://".into());
            }
            DnsProvider::Webhook(_) => {}
            DnsProvider::Update { zones, key_name, .. } => {
                names.extend(zones.iter().chain([key_name]));
            }
        }
        let is_label = |label: &str| {
            let plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
            (1..=63).contains(&label.len()) && label.bytes().all(plain)
        };
        match names.iter().find(|name| name.len() > 253 || !name.split('.').all(is_label)) {
            Some(name) => Err(format!("{name:?} is not a DNS name")),
            None => Ok(()),
        }
    }
}

impl Keys {
    pub fn new(acme: &Acme, account: Key, secrets: Secrets) -> Self {
        Self { account, secrets, settings: Digest::of(&crate::signed::DOCUMENT.encode(acme)) }
    }

    /// A rollback has none of the owner's files at hand. It gets the secrets that were pushed with
    /// the very same settings, so that none goes to a server that it was not meant for.
    pub fn or_from<'a>(&self, mut known: impl Iterator<Item = &'a Self>) -> Self {
        let lacking = self.secrets == Secrets::default();
        let same = known.find(|old| lacking && old.settings == self.settings).unwrap_or(self);
        Self { secrets: same.secrets.clone(), ..self.clone() }
    }
}

impl Default for Secrets {
    fn default() -> Self {
        Self { binding: Secret::new(Vec::new()), dns: Secret::new(Vec::new()) }
    }
}

impl Shown {
    /// The managed certificate, then those of the challenges.
    pub fn chains(&self) -> impl Iterator<Item = &Chain> {
        self.chain.iter().chain(&self.tls_alpn)
    }
}

impl fmt::Display for ChallengeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Http => "http-01",
            Self::TlsAlpn => "tls-alpn-01",
            Self::Dns => "dns-01",
        })
    }
}

/// Without the failure.
impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "from {}", self.directory)?;
        match self.expires.zip(self.renews) {
            Some((expires, renews)) => write!(f, ", until {expires}, to be renewed {renews}")?,
            None => f.write_str(", none yet")?,
        }
        if self.revoking > 0 {
            write!(f, "; {} still to be revoked", self.revoking)?;
        }
        Ok(())
    }
}

impl fmt::Display for Sharing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.certificate {
            Some(status) if self.served => write!(f, "{status}; served in place of its own"),
            Some(status) => write!(f, "{status}; not served"),
            None => {
                let names: Vec<_> = self.unsigned.iter().map(Domain::as_str).collect();
                let same = "the same `shared`, `directory`, `ca` and `profile`";
                write!(f, "waits until the listed owners push {} with {same}", names.join(", "))
            }
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { attempts, cause, retry } = self;
        write!(f, "attempt {attempts} failed at the CA, and the next is at {retry}: {cause}")
    }
}
