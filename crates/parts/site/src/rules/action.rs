//! The values of a rule's settings.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use http::HeaderName;
use notation::{List, Period};
use secret::Digest;
use serde::{Deserialize, Serialize};

use super::Template;
use crate::Timeouts;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CacheMode {
    /// Neither answered from the cache nor stored.
    Bypass,
    /// As the origin's headers say, undoing what earlier rules set.
    Origin,
}

/// What tells two cached objects apart, beside host and path.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct CacheKey {
    /// Only these arguments count; with `[]`, none does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub query: Option<List<String>>,
    /// These arguments do not count.
    #[serde(skip_serializing_if = "List::is_empty")]
    pub ignore_query: List<String>,
    #[serde(skip_serializing_if = "List::is_empty")]
    pub headers: List<Name>,
    #[serde(skip_serializing_if = "List::is_empty")]
    pub cookies: List<String>,
}

/// `true`, `false`, or the encodings to offer with the preferred first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "write true, false, or a list of \"zstd\", \"br\" and \"gzip\"")]
pub enum Compress {
    Switch(bool),
    Only(List<Encoding>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    Zstd,
    #[serde(alias = "brotli")]
    Br,
    Gzip,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rate {
    pub requests: NonZeroU32,
    #[serde(default = "one_second")]
    pub per: Period,
    /// How many may come at once. If not given, `requests`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub burst: Option<NonZeroU32>,
    #[serde(default)]
    pub by: RateKey,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RateKey {
    #[default]
    Client,
    Site,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct TimeoutChanges {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connect: Option<Period>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response: Option<Period>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle: Option<Period>,
}

/// Applied as `remove`, then `set`, then `add`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct HeaderEdits {
    #[serde(skip_serializing_if = "List::is_empty")]
    pub remove: List<Name>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub set: BTreeMap<Name, Template>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub add: BTreeMap<Name, Template>,
}

/// The name of a header that has no part in how a message is framed or routed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name(pub HeaderName);

/// One error status such as `404`, or a class such as `5xx`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Statuses {
    One(u16),
    Class(u16),
}

/// An error page, among the site's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Page {
    pub file: Digest,
    pub kind: PageKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PageKind {
    Html,
    Json,
    Text,
}

fn one_second() -> Period {
    Period::seconds(1)
}

impl CacheKey {
    pub fn to_rule(&self) -> cache::KeyRule {
        let query = match (self.query.as_deref(), &*self.ignore_query) {
            (Some([]), _) => cache::Query::Ignore,
            (Some(kept), _) => cache::Query::Keep(kept.to_vec()),
            (None, []) => cache::Query::All,
            (None, dropped) => cache::Query::Drop(dropped.to_vec()),
        };
        let headers = self.headers.iter().map(|name| name.0.clone()).collect();
        cache::KeyRule { query, headers, cookies: self.cookies.to_vec() }
    }
}

impl Compress {
    pub(super) fn encodings(&self) -> &[Encoding] {
        match self {
            Self::Switch(true) => &[Encoding::Zstd, Encoding::Br, Encoding::Gzip],
            Self::Switch(false) => &[],
            Self::Only(encodings) => encodings,
        }
    }
}

impl Encoding {
    /// As in `Content-Encoding`.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Zstd => "zstd",
            Self::Br => "br",
            Self::Gzip => "gzip",
        }
    }
}

impl TimeoutChanges {
    pub(crate) fn apply(&self, timeouts: &mut Timeouts) {
        timeouts.connect = self.connect.unwrap_or(timeouts.connect);
        timeouts.response = self.response.unwrap_or(timeouts.response);
        timeouts.idle = self.idle.unwrap_or(timeouts.idle);
    }
}

impl PageKind {
    pub const fn content_type(self) -> &'static str {
        match self {
            Self::Html => "text/html; charset=utf-8",
            Self::Json => "application/json",
            Self::Text => "text/plain; charset=utf-8",
        }
    }
}

const FRAMING: [&str; 10] = [
    "connection",
    "content-encoding",
    "content-length",
    "content-range",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().parse::<HeaderName>() {
            Ok(name) if name == http::header::HOST => {
                Err("a rule cannot use the header host; the origin's `host` key sets it".into())
            }
            Ok(name) if FRAMING.contains(&name.as_str()) => {
                Err(format!("a rule cannot use the header {name}, which frames the message"))
            }
            Ok(name) => Ok(Self(name)),
            Err(_) => Err(format!("{text:?} is not a header's name")),
        }
    }
}

impl Ord for Name {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.0.as_str().cmp(other.0.as_str())
    }
}

impl PartialOrd for Name {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Statuses {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text.to_ascii_lowercase().as_str(), text.parse()) {
            ("4xx", _) => Ok(Self::Class(4)),
            ("5xx", _) => Ok(Self::Class(5)),
            (_, Ok(status @ 400..600)) => Ok(Self::One(status)),
            _ => Err(format!("{text:?} is not a status from 400 to 599, 4xx or 5xx")),
        }
    }
}

impl fmt::Display for Statuses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(status) => write!(f, "{status}"),
            Self::Class(class) => write!(f, "{class}xx"),
        }
    }
}

notation::serde_as_text!(Name);
notation::serde_as_text!(Statuses);
