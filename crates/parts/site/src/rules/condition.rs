//! A rule's `match`.

use std::borrow::Cow;
use std::fmt;
use std::net::IpAddr;

use http::HeaderMap;
use http::header::COOKIE;
use notation::{Domain, List, percent_decoded};
use serde::{Deserialize, Serialize};

use super::pattern::{HeaderPattern, Method, Network, PairPattern, PathPattern};

/// Every key that is given must match, and a key matches if any value in its list does.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Match {
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<List<Domain>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<List<PathPattern>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    method: Option<List<Method>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    query: Option<List<PairPattern>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    header: Option<List<HeaderPattern>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cookie: Option<List<PairPattern>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    client: Option<List<Network>>,
    /// Exceptions: none of these may match.
    #[serde(skip_serializing_if = "List::is_empty")]
    not: List<Match>,
}

/// A request, as far as rules look at it.
#[derive(Clone, Copy)]
pub struct Visit<'a> {
    /// With no port.
    pub host: &'a str,
    /// As it was sent.
    pub path: &'a str,
    pub query: Option<&'a str>,
    pub method: &'a http::Method,
    pub headers: &'a HeaderMap,
    pub client: IpAddr,
}

impl Match {
    /// `path` is the visit's, normalized. Returns what the last `*` of the path's pattern stood for.
    pub(super) fn matches<'a>(&self, visit: &Visit<'_>, path: &'a [u8]) -> Option<&'a [u8]> {
        let rest = match &self.path {
            Some(patterns) => patterns.iter().find_map(|pattern| pattern.matches(path))?,
            None => path.get(1..).unwrap_or_default(),
        };
        let matched = any(&self.host, |host| host.covers(visit.host))
            && any(&self.method, |method| method.matches(visit.method))
            && any(&self.client, |network| network.contains(visit.client))
            && any(&self.header, |header| header.matches(visit.headers))
            && any_pair(&self.query, || visit.arguments())
            && any_pair(&self.cookie, || visit.cookies())
            && !self.not.iter().any(|exception| exception.matches(visit, path).is_some());
        matched.then_some(rest)
    }

    pub(super) fn reads_path(&self) -> bool {
        self.path.is_some() || self.not.iter().any(Self::reads_path)
    }

    pub(crate) fn hosts(&self) -> &[Domain] {
        self.host.as_deref().unwrap_or_default()
    }

    /// How many values it tests, which is what it costs.
    pub(crate) fn size(&self) -> usize {
        fn count<T>(list: &Option<List<T>>) -> usize {
            list.as_ref().map_or(0, |list| list.len())
        }
        let texts = count(&self.host) + count(&self.path) + count(&self.method);
        let fields = count(&self.query) + count(&self.header) + count(&self.cookie);
        // A network is a comparison of two numbers, and block lists are long.
        let exceptions: usize = self.not.iter().map(Self::size).sum();
        1 + texts + fields + count(&self.client) / 16 + exceptions
    }
}

fn any<T>(values: &Option<List<T>>, test: impl Fn(&T) -> bool) -> bool {
    values.as_ref().is_none_or(|values| values.iter().any(test))
}

type Pair<'a> = (Cow<'a, [u8]>, Cow<'a, [u8]>);

fn any_pair<'a, I: Iterator<Item = Pair<'a>>>(
    patterns: &Option<List<PairPattern>>,
    pairs: impl FnOnce() -> I,
) -> bool {
    let Some(patterns) = patterns else { return true };
    pairs().any(|(name, value)| {
        let is_listed = |name: &[u8]| patterns.iter().any(|pattern| pattern.matches(name, &value));
        is_listed(&name) || matches!(cache::php_name(&name), Cow::Owned(other) if is_listed(&other))
    })
}

impl<'a> Visit<'a> {
    fn arguments(&self) -> impl Iterator<Item = Pair<'a>> {
        let decode = |text: &'a [u8]| -> Cow<'a, [u8]> {
            if !text.contains(&b'+') {
                return percent_decoded(text);
            }
            let spaced: Vec<u8> = text.iter().map(|&b| if b == b'+' { b' ' } else { b }).collect();
            percent_decoded(&spaced).into_owned().into()
        };
        let arguments = self.query.unwrap_or_default().split('&').filter(|text| !text.is_empty());
        arguments.map(str::as_bytes).map(split_pair).map(move |(n, v)| (decode(n), decode(v)))
    }

    fn cookies(&self) -> impl Iterator<Item = Pair<'a>> {
        let lines = self.headers.get_all(COOKIE).iter();
        let cookies = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
        let pairs = cookies.filter(|cookie| !cookie.trim_ascii().is_empty()).map(split_pair);
        // PHP decodes a cookie's name, so an encoded one must not get past a rule that bypasses.
        pairs.map(|(name, value)| (percent_decoded(name.trim_ascii()), value.trim_ascii().into()))
    }
}

fn split_pair(pair: &[u8]) -> (&[u8], &[u8]) {
    memchr::memchr(b'=', pair).map_or((pair, &[]), |at| (&pair[..at], &pair[at + 1..]))
}

impl fmt::Debug for Visit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Visit(..)")
    }
}
