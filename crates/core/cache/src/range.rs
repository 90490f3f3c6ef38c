//! Byte ranges (RFC 9110 section 14).

use std::ops::Range;

use http::HeaderMap;
use http::header::CONTENT_RANGE;

use crate::directives::{members, number, only};

/// What a `Range` header selects from a body.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Selection {
    /// The header is malformed, or names ranges with gaps between them, and is ignored.
    Whole,
    Part(Range<u64>),
    Nothing,
}

const MAX_RANGES: usize = 64;

impl Selection {
    pub(crate) fn of(header: &[u8], length: u64) -> Self {
        Self::parse(header, length).unwrap_or(Self::Whole)
    }

    fn parse(header: &[u8], length: u64) -> Option<Self> {
        let (unit, list) = header.split_at_checked("bytes=".len())?;
        let count = members(list).count();
        if !unit.eq_ignore_ascii_case(b"bytes=")
            || length == 0
            || !(1..=MAX_RANGES).contains(&count)
        {
            return None;
        }
        let mut joined: Option<Range<u64>> = None;
        for member in members(list) {
            let range = match split(member, b'-')? {
                (b"", suffix) => length.saturating_sub(number(suffix)?)..length,
                (first, b"") => number(first)?..length,
                (first, last) => {
                    let (first, last) = (number(first)?, number(last)?);
                    (first <= last).then_some(first..last.saturating_add(1).min(length))?
                }
            };
            joined = match joined {
                _ if range.is_empty() => continue,
                Some(so_far) if range.start > so_far.end || so_far.start > range.end => {
                    return None;
                }
                Some(so_far) => Some(so_far.start.min(range.start)..so_far.end.max(range.end)),
                None => Some(range),
            };
        }
        Some(joined.map_or(Self::Nothing, Self::Part))
    }
}

/// What a 206 says that it holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContentRange {
    pub part: Range<u64>,
    pub total: u64,
}

impl ContentRange {
    pub fn of(reply: &HeaderMap) -> Option<Self> {
        let (unit, rest) = split(only(reply, &CONTENT_RANGE)?.as_bytes(), b' ')?;
        let (part, total) = split(rest, b'/')?;
        let (first, last) = split(part, b'-')?;
        let (first, last, total) = (number(first)?, number(last)?, number(total)?);
        (unit.eq_ignore_ascii_case(b"bytes") && first <= last && last < total)
            .then(|| Self { part: first..last + 1, total })
    }
}

fn split(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = text.iter().position(|&byte| byte == separator)?;
    Some((&text[..at], &text[at + 1..]))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn each_form_of_range_selects_its_bytes() {
        for (header, expected) in [
            ("bytes=0-0", Selection::Part(0..1)),
            ("Bytes=4-", Selection::Part(4..10)),
            ("bytes=-3", Selection::Part(7..10)),
            ("bytes=-30", Selection::Part(0..10)),
            ("bytes=8-99999999999999999999999", Selection::Part(8..10)),
            ("bytes=0-1, 2-3, 50-", Selection::Part(0..4)),
            ("bytes=10-", Selection::Nothing),
            ("bytes=-0", Selection::Nothing),
            ("bytes=0-1, 5-6", Selection::Whole),
            ("bytes=5-2", Selection::Whole),
            ("bytes=", Selection::Whole),
            ("lines=0-1", Selection::Whole),
        ] {
            assert_eq!(Selection::of(header.as_bytes(), 10), expected, "{header}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn a_part_lies_within_the_body(header in "bytes=([0-9]{0,2}-[0-9]{0,2},?){1,3}", length in 0..99u64) {
            if let Selection::Part(part) = Selection::of(header.as_bytes(), length) {
                prop_assert!(part.start < part.end && part.end <= length);
            }
        }
    }
}
