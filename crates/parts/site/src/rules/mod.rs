//! The owner's ordered rules, and what they decide for one request.
//!
//! Every rule that matches applies, from the first to the last, and a later setting replaces an
//! earlier one. A rule that denies, redirects or says `last` ends the walk. Start at [`Plan`].

mod action;
mod condition;
mod path;
mod pattern;
mod plan;
mod template;

use std::collections::BTreeMap;

pub use action::{
    CacheKey, CacheMode, Compress, Encoding, HeaderEdits, Name, Page, PageKind, Rate, RateKey,
    Statuses, TimeoutChanges,
};
pub use condition::{Match, Visit};
use notation::{List, Period, Size};
pub use pattern::Network;
pub use plan::{Answer, Edits, Plan, error_page};
use serde::{Deserialize, Serialize};
pub use template::Template;

use crate::{Origin, Timeouts};

/// One `[[site.rule]]`. `P` names an error page: by path in a file, by hash once signed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, bound(deserialize = "P: Deserialize<'de>"))]
pub struct Rule<P = Page> {
    /// For `site explain`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(default, rename = "match")]
    pub condition: Match,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub last: bool,

    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deny: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub redirect: Option<Template>,
    /// Of the denial or the redirect, if not 403 or 302.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rate: Option<Rate>,

    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache: Option<CacheMode>,
    /// Replaces the lifetime that the origin gave.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ttl: Option<Period>,
    /// For replies to which the origin gave no lifetime.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default_ttl: Option<Period>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache_key: Option<CacheKey>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compress: Option<Compress>,

    #[serde(default, skip_serializing_if = "List::is_empty")]
    pub origin: List<Origin>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_body: Option<Size>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeouts: Option<TimeoutChanges>,

    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_headers: Option<HeaderEdits>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub response_headers: Option<HeaderEdits>,
    /// By status, such as `404`, or by class, such as `5xx`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub error_pages: BTreeMap<Statuses, P>,
}

/// Rules and the values that they match, for one site. It bounds the work for each request.
pub(crate) const MAX_SIZE: usize = 10_000;

impl<P> Rule<P> {
    /// Whether a reply fetched under this rule may differ, or be kept differently, from one
    /// fetched without it.
    pub(crate) fn shapes_cached_reply(&self) -> bool {
        !self.origin.is_empty()
            || self.request_headers.is_some()
            || self.ttl.is_some()
            || self.default_ttl.is_some()
            || self.cache_key.is_some()
    }

    /// What the types cannot say: which settings go together.
    pub(crate) fn check(&self) -> Result<(), &'static str> {
        let mut timeouts = Timeouts::default();
        self.timeouts.iter().for_each(|changes| changes.apply(&mut timeouts));
        let lifetimes = usize::from(self.ttl.is_some()) + usize::from(self.default_ttl.is_some());
        let key = self.cache_key.as_ref();
        Err(match (self.deny, &self.redirect, self.status) {
            (true, Some(_), _) => "a rule cannot both deny and redirect",
            (true, _, Some(..400 | 600..)) => "the `status` of a denial is from 400 to 599",
            (_, Some(_), Some(status)) if ![301, 302, 303, 307, 308].contains(&status) => {
                "the `status` of a redirect is 301, 302, 303, 307 or 308"
            }
            (_, Some(to), _) if !to.is_location() => {
                "`redirect` is a path, or an https:// URL with no variable but {host} in its host"
            }
            (false, None, Some(_)) => "`status` goes with `deny` or `redirect`",
            _ if lifetimes > 1 => "a rule has `ttl` or `default_ttl`, not both",
            _ if lifetimes > 0 && self.cache == Some(CacheMode::Bypass) => {
                "a rule that bypasses the cache cannot set a lifetime"
            }
            _ if key.is_some_and(|key| key.query.is_some() && !key.ignore_query.is_empty()) => {
                "`cache_key` has `query` or `ignore_query`, not both"
            }
            _ if self.rate.is_some_and(|rate| rate.per.0.is_zero()) => "`per` is longer than 0s",
            _ => return timeouts.check(),
        })
    }

    pub(crate) fn with_pages<New>(self, error_pages: BTreeMap<Statuses, New>) -> Rule<New> {
        Rule {
            name: self.name,
            condition: self.condition,
            last: self.last,
            deny: self.deny,
            redirect: self.redirect,
            status: self.status,
            rate: self.rate,
            cache: self.cache,
            ttl: self.ttl,
            default_ttl: self.default_ttl,
            cache_key: self.cache_key,
            compress: self.compress,
            origin: self.origin,
            max_body: self.max_body,
            timeouts: self.timeouts,
            request_headers: self.request_headers,
            response_headers: self.response_headers,
            error_pages,
        }
    }
}
