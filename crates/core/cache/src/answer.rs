//! How a stored reply answers one request: whole, in part or with a 304 (RFC 9111 section 4.3.2).

use std::ops::Range;

use clock::Time;
use http::header::{
    AGE, CONTENT_LENGTH, CONTENT_RANGE, DATE, ETAG, IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE,
    LAST_MODIFIED, RANGE,
};
use http::{HeaderMap, HeaderValue, StatusCode};

use crate::directives::{date, members, only};
use crate::range::Selection;
use crate::{Demand, Stored};

/// For `Age`, `Cache-Status` and what the caller adds, so that the map need not grow.
const SPARE_HEADERS: usize = 3;

#[derive(Debug)]
pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// The bytes of the stored body to send. It ends at `u64::MAX` while the length is unknown.
    pub body: Range<u64>,
}

impl Stored {
    pub fn answer(&self, request: &HeaderMap, demand: &Demand, now: Time) -> Answer {
        let mut answer = Answer {
            status: self.status,
            headers: HeaderMap::with_capacity(self.shown().len() + SPARE_HEADERS),
            body: 0..if demand.head { 0 } else { self.length.unwrap_or(u64::MAX) },
        };
        let not_modified = demand.selective && self.is_known_to(request);
        for (name, value) in self.shown() {
            // RFC 9110 section 15.4.5.
            let describes_body = || {
                matches!(
                    name.as_str(),
                    "content-length" | "content-type" | "content-encoding" | "content-language"
                )
            };
            if !(not_modified && describes_body()) {
                answer.headers.append(name, value.clone());
            }
        }
        answer.headers.insert(AGE, self.freshness.age(now).as_secs().into());
        if not_modified {
            (answer.status, answer.body) = (StatusCode::NOT_MODIFIED, 0..0);
        } else if demand.selective && !demand.head {
            self.narrow(request, &mut answer);
        }
        answer
    }

    /// RFC 9110 sections 13.1.2, 13.1.3 and 13.2.
    fn is_known_to(&self, request: &HeaderMap) -> bool {
        if !self.status.is_success() {
            return false;
        }
        if request.contains_key(IF_NONE_MATCH) {
            let ours = self.get(&ETAG).map(|tag| opaque(tag.as_bytes()));
            let lines = request.get_all(IF_NONE_MATCH).into_iter();
            let mut theirs = lines.flat_map(|line| members(line.as_bytes()));
            return theirs.any(|tag| tag == b"*" || Some(opaque(tag)) == ours);
        }
        only(request, &IF_MODIFIED_SINCE).and_then(date).is_some_and(|since| {
            let modified = self.get(&LAST_MODIFIED).or_else(|| self.get(&DATE)).and_then(date);
            modified.is_some_and(|modified| modified <= since)
        })
    }

    /// RFC 9110 sections 13.1.5 and 14.2.
    fn narrow(&self, request: &HeaderMap, answer: &mut Answer) {
        let (Some(range), Some(length)) = (only(request, &RANGE), self.length) else { return };
        let unchanged = request.get(IF_RANGE).is_none_or(|validator| match validator.as_bytes() {
            [b'"', ..] => self.get(&ETAG) == Some(validator),
            _ => self.strong_date() == Some(validator),
        });
        if self.status != StatusCode::OK || !unchanged {
            return;
        }
        let content_range = match Selection::of(range.as_bytes(), length) {
            Selection::Whole => return,
            Selection::Part(part) => {
                (answer.status, answer.body) = (StatusCode::PARTIAL_CONTENT, part.clone());
                format!("bytes {}-{}/{length}", part.start, part.end - 1)
            }
            Selection::Nothing => {
                // With the object's lifetime on it, a later cache might keep this error.
                answer.headers.clear();
                (answer.status, answer.body) = (StatusCode::RANGE_NOT_SATISFIABLE, 0..0);
                format!("bytes */{length}")
            }
        };
        let content_range = HeaderValue::try_from(content_range).expect("it is plain ASCII");
        answer.headers.insert(CONTENT_RANGE, content_range);
        answer.headers.insert(CONTENT_LENGTH, (answer.body.end - answer.body.start).into());
    }
}

fn opaque(tag: &[u8]) -> &[u8] {
    tag.strip_prefix(b"W/").unwrap_or(tag)
}

#[cfg(test)]
mod tests {
    use crate::testing::{demand, headers, later, stored};

    #[test]
    fn conditions_come_before_ranges() {
        let modified = "Wed, 01 Jan 2020 00:00:00 GMT";
        let stored = stored(&format!("etag: \"a,b\"\nlast-modified: {modified}"));
        for (request, status, body) in [
            ("if-none-match: \"x\", W/\"a,b\"\nrange: bytes=1-2", 304, 0..0),
            ("if-none-match: *", 304, 0..0),
            (&format!("if-modified-since: {modified}"), 304, 0..0),
            (&format!("if-modified-since: {modified}\nif-none-match: \"x\""), 200, 0..10),
            ("if-modified-since: Tue, 31 Dec 2019 00:00:00 GMT", 200, 0..10),
            ("range: bytes=1-2\nif-range: \"a,b\"", 206, 1..3),
            (&format!("range: bytes=1-2\nif-range: {modified}"), 206, 1..3),
            ("range: bytes=1-2\nif-range: W/\"a,b\"", 200, 0..10),
            ("range: bytes=10-", 416, 0..0),
        ] {
            let answer = stored.answer(&headers(request), &demand(request), later(0));
            assert_eq!((answer.status.as_u16(), answer.body), (status, body), "{request}");
        }
    }

    #[test]
    fn an_answer_has_its_age_and_no_tags() {
        let answer = stored("cache-tag: a\nx: 1").answer(&headers(""), &demand(""), later(5));
        let expected = "x: 1\ndate: Tue, 01 Jan 2030 00:00:00 GMT\ncontent-length: 10\nage: 5";
        assert_eq!(answer.headers, headers(expected));
    }
}
