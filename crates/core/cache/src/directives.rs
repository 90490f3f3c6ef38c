//! The syntax of `Cache-Control` (RFC 9111 section 5.2), of lists and of dates.

use std::time::{Duration, SystemTime};

use clock::Time;
use http::{HeaderMap, HeaderName, HeaderValue};

/// Section 1.2.2.
const MAX_SECONDS: u32 = 1 << 31;

/// Of a request or a reply. Of two values the stricter holds, and a malformed one reads as zero,
/// which makes a reply stale (section 4.2.1).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Directives {
    pub(crate) max_age: Option<u32>,
    pub(crate) s_maxage: Option<u32>,
    pub(crate) max_stale: Option<u32>,
    pub(crate) min_fresh: Option<u32>,
    pub(crate) stale_while_revalidate: Option<u32>,
    pub(crate) stale_if_error: Option<u32>,
    pub(crate) no_cache: bool,
    pub(crate) no_store: bool,
    pub(crate) private: bool,
    pub(crate) public: bool,
    pub(crate) must_revalidate: bool,
    pub(crate) proxy_revalidate: bool,
    pub(crate) must_understand: bool,
    pub(crate) immutable: bool,
    pub(crate) only_if_cached: bool,
}

impl Directives {
    pub(crate) fn of(headers: &HeaderMap, name: &HeaderName) -> Self {
        let mut all = Self::default();
        for line in headers.get_all(name).iter().map(HeaderValue::as_bytes) {
            // An open quote must not swallow a `private` behind it.
            if ends_in_quotes(line) {
                line.split(|&byte| byte == b',').for_each(|directive| all.add(directive));
            } else {
                members(line).for_each(|directive| all.add(directive));
            }
        }
        all
    }

    fn add(&mut self, directive: &[u8]) {
        // Origins do write `private; max-age=60`, and mean both.
        for directive in split_unquoted(directive, b';') {
            let mut parts = directive.splitn(2, |&byte| byte == b'=');
            let name = parts.next().unwrap_or_default().trim_ascii();
            let value = parts.next().map(|value| {
                value.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(value)
            });
            let lower = |slot: &mut Option<u32>, absent: u32| {
                let new = value.map_or(absent, |value| seconds(value).unwrap_or(0));
                *slot = Some(slot.map_or(new, |old| old.min(new)));
            };
            let mut buffer = [0; "stale-while-revalidate".len()];
            let Some(lowercase) = buffer.get_mut(..name.len()) else { continue };
            lowercase.copy_from_slice(name);
            lowercase.make_ascii_lowercase();
            match &*lowercase {
                b"max-age" => lower(&mut self.max_age, 0),
                b"s-maxage" => lower(&mut self.s_maxage, 0),
                b"max-stale" => lower(&mut self.max_stale, MAX_SECONDS),
                b"min-fresh" => lower(&mut self.min_fresh, 0),
                b"stale-while-revalidate" => lower(&mut self.stale_while_revalidate, 0),
                b"stale-if-error" => lower(&mut self.stale_if_error, 0),
                // With field names these two still cover the whole reply (5.2.2.4 and 5.2.2.7).
                b"no-cache" => self.no_cache = true,
                b"private" => self.private = true,
                b"no-store" => self.no_store = true,
                b"public" => self.public = true,
                b"must-revalidate" => self.must_revalidate = true,
                b"proxy-revalidate" => self.proxy_revalidate = true,
                b"must-understand" => self.must_understand = true,
                b"immutable" => self.immutable = true,
                b"only-if-cached" => self.only_if_cached = true,
                _ => {}
            }
        }
    }
}

/// The members of a list (RFC 9110 section 5.6.1).
pub(crate) fn members(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    split_unquoted(line, b',')
}

fn split_unquoted(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut quotes = Quotes::default();
    text.split(move |&byte| !quotes.within(byte) && byte == separator)
        .map(<[u8]>::trim_ascii)
        .filter(|member| !member.is_empty())
}

fn ends_in_quotes(text: &[u8]) -> bool {
    let mut quotes = Quotes::default();
    text.iter().fold(false, |_, &byte| quotes.within(byte))
}

#[derive(Default)]
struct Quotes {
    open: bool,
    escaped: bool,
}

impl Quotes {
    /// Whether a quoted string is open after `byte`.
    fn within(&mut self, byte: u8) -> bool {
        self.open ^= byte == b'"' && !self.escaped;
        self.escaped = self.open && byte == b'\\' && !self.escaped;
        self.open
    }
}

/// Digits alone. A number that is too large reads as the largest.
pub(crate) fn number(text: &[u8]) -> Option<u64> {
    (!text.is_empty() && text.iter().all(u8::is_ascii_digit)).then(|| {
        text.iter()
            .fold(0u64, |sum, digit| sum.saturating_mul(10).saturating_add(u64::from(digit - b'0')))
    })
}

pub(crate) fn seconds(text: &[u8]) -> Option<u32> {
    Some(u32::try_from(number(text)?).map_or(MAX_SECONDS, |seconds| seconds.min(MAX_SECONDS)))
}

pub(crate) fn span(seconds: u32) -> Duration {
    Duration::from_secs(seconds.into())
}

pub(crate) fn date(value: &HeaderValue) -> Option<Time> {
    let time = httpdate::parse_http_date(value.to_str().ok()?).ok()?;
    Some(Time::EPOCH + time.duration_since(SystemTime::UNIX_EPOCH).ok()?)
}

/// The value of a header that may stand only once.
pub(crate) fn only<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a HeaderValue> {
    let mut values = headers.get_all(name).iter();
    values.next().filter(|_| values.next().is_none())
}

#[cfg(test)]
mod tests {
    use http::header::CACHE_CONTROL;

    use super::*;
    use crate::testing::headers;

    fn parse(value: &str) -> Directives {
        Directives::of(&headers(&format!("cache-control: {value}")), &CACHE_CONTROL)
    }

    #[test]
    fn lifetimes_read_as_origins_write_them() {
        for (value, max_age) in [
            ("MAX-age=007", 7),
            ("max-age=\"7\"", 7),
            ("x=\"a\\\", max-age=1\", max-age=7", 7),
            ("public; max-age=7", 7),
            ("max-age=9\ncache-control: max-age=7", 7),
            ("max-age=-7", 0),
            ("max-age=999999999999999999999999", MAX_SECONDS),
        ] {
            assert_eq!(parse(value).max_age, Some(max_age), "{value}");
        }
    }

    #[test]
    fn private_is_seen_however_it_is_written() {
        for value in ["PRIVATE", "private=\"a, b\"", "max-age=5;private", "x=\"open, private"] {
            assert!(parse(value).private, "{value}");
        }
    }
}
