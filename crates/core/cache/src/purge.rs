//! Purges. Nothing is searched or deleted when one arrives: a reply carries the log's number from
//! the start of its fill, and is checked against later purges when it is next asked for.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::key::bare_host;
use crate::{Key, Options, Stored};
use notation::percent_decoded;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Purge {
    /// Its place in the site's log, from 1.
    pub number: u64,
    pub target: Target,
    /// Makes replies stale, where a hard purge makes them unusable.
    pub soft: bool,
}

/// With no host, a path stands for itself on each of the site's hosts. It may hold a query, and
/// matches with or without percent-encoding.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    Url { host: Option<String>, path: String },
    Prefix { host: Option<String>, path: String },
    Tag(String),
    All,
}

/// Ordered by severity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purged {
    No,
    Soft,
    Hard,
}

/// One site's purges, indexed by what they name.
#[derive(Default)]
pub struct PurgeLog {
    floor: u64,
    latest: u64,
    all: Latest,
    tags: HashMap<Vec<u8>, Latest>,
    /// By path, since only the request's rule says which part of the query counts.
    urls: HashMap<Vec<u8>, HashMap<Scope, Latest>>,
    prefixes: HashMap<Vec<u8>, HashMap<Scope, Latest>>,
    prefix_lengths: BTreeSet<usize>,
}

#[derive(PartialEq, Eq, Hash)]
struct Scope {
    host: Option<Vec<u8>>,
    query: Option<String>,
}

/// The highest number of each kind of purge of one target.
#[derive(Clone, Copy, Default)]
struct Latest {
    hard: u64,
    soft: u64,
}

impl PurgeLog {
    /// The number that a fill which starts now must carry.
    pub fn latest(&self) -> u64 {
        self.latest
    }

    /// Takes the whole log, or additions in their order, any number of times. A reply that carries a number
    /// below `floor` counts as purged, so purges up to `floor` are forgotten.
    pub fn extend(&mut self, floor: u64, purges: &[Purge]) {
        if floor > self.floor {
            self.floor = floor;
            self.latest = self.latest.max(floor);
            let matters = |latest: &Latest| latest.hard.max(latest.soft) > floor;
            self.tags.retain(|_, latest| matters(latest));
            for paths in [&mut self.urls, &mut self.prefixes] {
                paths.retain(|_, scopes| {
                    scopes.retain(|_, latest| matters(latest));
                    !scopes.is_empty()
                });
            }
            self.prefix_lengths = self.prefixes.keys().map(Vec::len).collect();
        }
        let seen = self.latest;
        for purge in purges.iter().filter(|purge| purge.number > seen) {
            self.latest = self.latest.max(purge.number);
            let scope = |host: &Option<String>, query: Option<&str>| Scope {
                host: host.as_ref().map(|host| bare_host(host.as_bytes()).to_ascii_lowercase()),
                query: query.map(str::to_owned),
            };
            let latest = match &purge.target {
                Target::All => &mut self.all,
                Target::Tag(tag) => self.tags.entry(tag.trim().into()).or_default(),
                Target::Url { host, path } => {
                    let (path, query) = split_query(path);
                    let path = percent_decoded(path.as_bytes()).into_owned();
                    self.urls.entry(path).or_default().entry(scope(host, query)).or_default()
                }
                Target::Prefix { host, path } => {
                    let path = percent_decoded(path.as_bytes()).into_owned();
                    self.prefix_lengths.insert(path.len());
                    self.prefixes.entry(path).or_default().entry(scope(host, None)).or_default()
                }
            };
            let number = if purge.soft { &mut latest.soft } else { &mut latest.hard };
            *number = purge.number.max(*number);
        }
    }

    /// What has become of a reply whose fill started at purge `number`.
    pub fn judge(&self, number: u64, key: &Key, stored: &Stored, options: &Options) -> Purged {
        // A number from the future belongs to a log of which this one has not seen everything.
        if number < self.floor || number > self.latest {
            return Purged::Hard;
        }
        let (host, target) = key.host_and_target();
        let target = String::from_utf8_lossy(target);
        let (path, query) = split_query(&target);
        let [target, path] = [&target, path].map(|text| percent_decoded(text.as_bytes()));
        let query = query.map(|query| percent_decoded(query.as_bytes()));
        let on_host = |scope: &Scope| scope.host.as_ref().is_none_or(|named| named == host);

        let by_url = self.urls.get(&*path).into_iter().flatten().filter(|(scope, latest)| {
            latest.since(number) != Purged::No && on_host(scope) && {
                let named = options.keyed_query(scope.query.as_deref());
                named.as_ref().map(|named| percent_decoded(named.as_bytes())) == query
            }
        });
        let by_prefix = (self.prefix_lengths.range(..=target.len()))
            .filter_map(|&length| self.prefixes.get(&target[..length]))
            .flatten()
            .filter(|(scope, _)| on_host(scope));
        let by_tag = stored.tags().filter_map(|tag| self.tags.get(tag));
        let matching = by_url.chain(by_prefix).map(|(_, latest)| latest).chain(by_tag);
        matching.map(|latest| latest.since(number)).fold(self.all.since(number), Purged::max)
    }
}

fn split_query(target: &str) -> (&str, Option<&str>) {
    target.split_once('?').map_or((target, None), |(path, query)| (path, Some(query)))
}

impl Latest {
    fn since(&self, number: u64) -> Purged {
        match (self.hard > number, self.soft > number) {
            (true, _) => Purged::Hard,
            (false, true) => Purged::Soft,
            (false, false) => Purged::No,
        }
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Url { .. } => "Url(..)",
            Self::Prefix { .. } => "Prefix(..)",
            Self::Tag(_) => "Tag(..)",
            Self::All => "All",
        })
    }
}

impl fmt::Debug for PurgeLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PurgeLog({}..={})", self.floor, self.latest)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::testing::{headers, stored};
    use crate::{KeyRule, Query};

    fn judge(log: &PurgeLog, number: u64) -> Purged {
        let rule = KeyRule { query: Query::Drop(vec!["utm".into()]), ..KeyRule::default() };
        let options = Options { key: Some(Arc::new(rule)), ..Options::default() };
        let uri = "https://a.test:8443/caf%C3%A9/menu?v=1&utm=x".parse().unwrap();
        let stored = stored("surrogate-key: one two\ncache-tag: three, four five");
        log.judge(number, &Key::new(&uri, &headers(""), &options), &stored, &options)
    }

    #[test]
    fn a_purge_catches_what_it_names_and_nothing_else() {
        let url = |host: Option<&str>, path: &str| Target::Url {
            host: host.map(Into::into),
            path: path.into(),
        };
        let prefix = |path: &str| Target::Prefix { host: None, path: path.into() };
        let cases = [
            (url(None, "/café/menu?v=1"), true),
            (url(Some("A.test"), "/caf%c3%a9/menu?utm=y&v=1"), true),
            (url(Some("b.test"), "/café/menu?v=1"), false),
            (url(None, "/café/menu?v=2"), false),
            (url(None, "/café/menu"), false),
            (prefix("/café/"), true),
            (prefix("/café/menu?"), true),
            (prefix("/cafe/"), false),
            (Target::Tag("two".into()), true),
            (Target::Tag("four five".into()), true),
            (Target::Tag("thr".into()), false),
            (Target::All, true),
        ];
        for (case, (target, caught)) in cases.into_iter().enumerate() {
            let mut log = PurgeLog::default();
            log.extend(0, &[Purge { number: 1, target, soft: false }]);
            assert_eq!(judge(&log, 0) == Purged::Hard, caught, "case {case}");
            assert_eq!(judge(&log, 1), Purged::No);
        }
    }

    #[test]
    fn a_soft_purge_does_not_lift_a_hard_one() {
        let mut log = PurgeLog::default();
        let purge = |number, soft| Purge { number, target: Target::All, soft };
        log.extend(0, &[purge(1, false), purge(2, true)]);
        assert_eq!([0, 1, 2].map(|n| judge(&log, n)), [Purged::Hard, Purged::Soft, Purged::No]);
    }

    #[test]
    fn numbers_outside_the_log_count_as_purged() {
        let mut log = PurgeLog::default();
        log.extend(0, &[Purge { number: 3, target: Target::Tag("one".into()), soft: false }]);
        log.extend(5, &[]);
        log.extend(0, &[]);
        assert!(log.tags.is_empty());
        assert_eq!([4, 5, 6].map(|n| judge(&log, n)), [Purged::Hard, Purged::No, Purged::Hard]);
    }
}
