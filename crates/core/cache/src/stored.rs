//! The head of a stored reply (RFC 9111 section 3.1), and its validation (4.3).

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use clock::Time;
use http::header::{
    AGE, CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, DATE, ETAG,
    IF_MODIFIED_SINCE, IF_NONE_MATCH, LAST_MODIFIED, VARY,
};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use crate::directives::{date, members};
use crate::{Demand, Freshness, Options, Vary};

static SURROGATE_KEY: HeaderName = HeaderName::from_static("surrogate-key");
static CACHE_TAG: HeaderName = HeaderName::from_static("cache-tag");

/// These belong to one connection or one visitor, or are made anew for each answer.
const NEVER_STORED: [&str; 13] = [
    "age",
    "connection",
    "content-length",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authentication-info",
    "proxy-authorization",
    "proxy-connection",
    "set-cookie",
    "set-cookie2",
    "te",
    "transfer-encoding",
    "upgrade",
];

#[derive(Clone)]
pub struct Stored {
    pub(crate) status: StatusCode,
    /// The values share one allocation of their own. Tags come last.
    fields: Box<[(HeaderName, HeaderValue)]>,
    /// How many of `fields` a visitor sees.
    shown: usize,
    pub(crate) length: Option<u64>,
    pub(crate) freshness: Freshness,
    vary: Vary,
}

impl Stored {
    /// `length` is the body's, if it is known yet. A reply with no `Date` gets `now`.
    pub fn new(
        status: StatusCode,
        reply: &HeaderMap,
        length: Option<u64>,
        freshness: Freshness,
        options: &Options,
        now: Time,
    ) -> Self {
        let hop: Vec<_> =
            reply.get_all(CONNECTION).iter().flat_map(|line| members(line.as_bytes())).collect();
        let kept = reply.iter().filter(|(name, _)| {
            !NEVER_STORED.contains(&name.as_str())
                && !hop.iter().any(|hop| hop.eq_ignore_ascii_case(name.as_ref()))
        });
        let dated = (!reply.contains_key(DATE)).then(|| httpdate::fmt_http_date(now.into()));
        let dated = dated.iter().map(|date| (DATE, date.as_bytes()));
        let fields = kept.map(|(name, value)| (name.clone(), value.as_bytes())).chain(dated);
        let vary = Vary::of(reply, options).unwrap_or_default();
        Self::pack(status, fields.collect(), length, freshness, vary)
    }

    /// The same reply, now that its body has ended.
    pub fn with_length(&self, length: u64) -> Self {
        let fields = self.fields().filter(|(name, _)| *name != CONTENT_LENGTH);
        let fields = fields.map(|(name, value)| (name.clone(), value.as_bytes())).collect();
        Self::pack(self.status, fields, Some(length), self.freshness, self.vary.clone())
    }

    fn pack(
        status: StatusCode,
        fields: Vec<(HeaderName, &[u8])>,
        length: Option<u64>,
        freshness: Freshness,
        vary: Vary,
    ) -> Self {
        let digits = length.filter(|_| status != StatusCode::NO_CONTENT).map(|n| n.to_string());
        let mut fields = fields;
        fields.extend(digits.iter().map(|digits| (CONTENT_LENGTH, digits.as_bytes())));
        let is_tag = |name: &HeaderName| name == SURROGATE_KEY || name == CACHE_TAG;
        fields.sort_by_key(|(name, _)| is_tag(name));
        // The origin's values are slices of a whole read buffer, which they would keep alive.
        let values: Vec<&[u8]> = fields.iter().map(|(_, value)| *value).collect();
        let mut block = Bytes::from(values.concat());
        let mut packed = Vec::with_capacity(fields.len());
        for (name, value) in fields {
            let value = HeaderValue::from_maybe_shared(block.split_to(value.len()));
            packed.extend(value.ok().map(|value| (name, value)));
        }
        let shown = packed.partition_point(|(name, _)| !is_tag(name));
        Self { status, fields: packed.into(), shown, length, freshness, vary }
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }

    pub fn length(&self) -> Option<u64> {
        self.length
    }

    pub fn freshness(&self) -> &Freshness {
        &self.freshness
    }

    pub fn vary(&self) -> &Vary {
        &self.vary
    }

    /// Every stored header, tags included.
    pub fn fields(&self) -> impl Iterator<Item = (&HeaderName, &HeaderValue)> {
        self.fields.iter().map(|(name, value)| (name, value))
    }

    pub(crate) fn shown(&self) -> &[(HeaderName, HeaderValue)] {
        &self.fields[..self.shown]
    }

    pub(crate) fn get(&self, name: &HeaderName) -> Option<&HeaderValue> {
        self.fields().find_map(|(field, value)| (field == name).then_some(value))
    }

    pub(crate) fn tags(&self) -> impl Iterator<Item = &[u8]> {
        self.fields[self.shown..].iter().flat_map(|(name, value)| {
            let spaced = name == SURROGATE_KEY;
            let ends = move |&byte: &u8| byte == b',' || (spaced && byte.is_ascii_whitespace());
            value.as_bytes().split(ends).map(<[u8]>::trim_ascii)
        })
    }

    /// Replaces the visitor's validators with this reply's (section 4.3.1). False if it has none.
    pub fn add_validators(&self, request: &mut HeaderMap) -> bool {
        Demand::remove_validators(request);
        let mut any = false;
        for (validator, condition) in [(ETAG, IF_NONE_MATCH), (LAST_MODIFIED, IF_MODIFIED_SINCE)] {
            if let Some(value) = self.get(&validator).filter(|_| self.status.is_success()) {
                request.insert(condition, value.clone());
                any = true;
            }
        }
        any
    }

    /// The stored headers as a 304 updates them (section 3.2), with no cookie.
    pub fn updated(&self, not_modified: &HeaderMap) -> HeaderMap {
        // These describe the stored bytes, which may be a compressed form of the origin's.
        let fixed = |name: &HeaderName| {
            [CONTENT_LENGTH, CONTENT_ENCODING, CONTENT_RANGE, ETAG].contains(name)
                || matches!(name.as_str(), "content-md5" | "content-digest" | "repr-digest")
        };
        let mut headers = HeaderMap::with_capacity(self.fields.len());
        for (name, value) in self.fields() {
            let replaced = not_modified.contains_key(name) && !fixed(name) && name != VARY;
            if !replaced && name != DATE {
                headers.append(name, value.clone());
            }
        }
        for (name, value) in not_modified {
            // Vary only grows, for the same reason.
            let known = name == VARY
                && members(value.as_bytes()).all(|new| {
                    let mut old = headers.get_all(VARY).iter().flat_map(|v| members(v.as_bytes()));
                    old.any(|old| old.eq_ignore_ascii_case(new))
                });
            let unstored =
                name != AGE && name != CONNECTION && NEVER_STORED.contains(&name.as_str());
            if !known && !unstored && !fixed(name) {
                headers.append(name, value.clone());
            }
        }
        headers
    }

    /// A validator that changes whenever a byte does (RFC 9110 section 8.8.1).
    pub fn strong_validator(&self) -> Option<(HeaderName, &HeaderValue)> {
        match self.get(&ETAG) {
            Some(tag) => tag.as_bytes().starts_with(b"\"").then_some((ETAG, tag)),
            None => Some((LAST_MODIFIED, self.strong_date()?)).filter(|_| !self.is_encoded()),
        }
    }

    /// RFC 9110 section 8.8.2.2.
    pub(crate) fn strong_date(&self) -> Option<&HeaderValue> {
        let modified = self.get(&LAST_MODIFIED)?;
        (date(self.get(&DATE)?)? - date(modified)? >= Duration::from_secs(1)).then_some(modified)
    }

    pub fn is_encoded(&self) -> bool {
        self.get(&CONTENT_ENCODING).is_some()
    }

    pub fn has_encoding_of(&self, reply: &HeaderMap) -> bool {
        self.get(&CONTENT_ENCODING) == reply.get(CONTENT_ENCODING)
    }
}

impl fmt::Debug for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stored").finish_non_exhaustive()
    }
}

/// Tags are between the origin and the cache.
pub fn remove_tags(reply: &mut HeaderMap) {
    reply.remove(&SURROGATE_KEY);
    reply.remove(&CACHE_TAG);
}

#[cfg(test)]
mod tests {
    use crate::testing::{headers, stored};

    #[test]
    fn cookies_and_headers_of_the_connection_are_not_stored() {
        let stored = stored("connection: A\na: 1\nb: 2\nset-cookie: c=d\nkeep-alive: 5");
        let names: Vec<_> = stored.fields().map(|(name, _)| name.as_str()).collect();
        assert_eq!(names, ["b", "date", "content-length"]);
    }

    #[test]
    fn a_304_leaves_what_describes_the_stored_bytes() {
        let stored = stored("content-encoding: br\netag: W/\"a\"\nvary: A, b\nx: 1\nx: 2\ny: 1");
        let reply =
            "content-length: 0\ncontent-encoding: x\netag: \"a\"\nvary: a\nx: 3\nset-cookie: c";
        assert_eq!(
            stored.updated(&headers(reply)),
            headers(
                "content-length: 10\ncontent-encoding: br\netag: W/\"a\"\nvary: A, b\nx: 3\ny: 1"
            )
        );
    }
}
