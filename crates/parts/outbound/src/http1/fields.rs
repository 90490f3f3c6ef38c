//! A response's head and trailers, and what the head says of its body and its connection.

use std::mem::MaybeUninit;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, Version};
use httparse::{ParserConfig, Status};
use hyper::ext::ReasonPhrase;

use crate::Error;

const MAX_FIELDS: usize = 256;
/// The edge adds these two, and the map should not have to grow for them: `Cache-Status`, `Date`.
const SPARE_FIELDS: usize = 2;

/// What the fields say of this hop.
#[derive(Default)]
pub(super) struct Hop {
    pub(super) closes: bool,
    pub(super) keeps_alive: bool,
    pub(super) time_to_reuse: Option<Duration>,
    pub(super) has_length: bool,
    pub(super) has_coding: bool,
}

/// What was found and how many bytes it took, unless more are needed.
pub(super) type Parsed<T> = Result<Option<(T, usize)>, Error>;

pub(super) fn head(input: &[u8]) -> Parsed<(Response<()>, Hop)> {
    let mut fields = [MaybeUninit::uninit(); MAX_FIELDS];
    let mut parsed = httparse::Response::new(&mut []);
    let outcome = ParserConfig::default()
        // A proxy may mend these instead of failing (RFC 9112, sections 5.1 and 5.2).
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .parse_response_with_uninit_headers(&mut parsed, input, &mut fields);
    let Status::Complete(size) = outcome.or(Err(Error::Malformed))? else { return Ok(None) };

    let mut response = Response::new(());
    let status = parsed.code.and_then(|code| StatusCode::from_u16(code).ok());
    *response.status_mut() = status.ok_or(Error::Malformed)?;
    if parsed.version == Some(0) {
        *response.version_mut() = Version::HTTP_10;
    }
    if let Some(reason) = parsed.reason
        && Some(reason) != response.status().canonical_reason()
        && let Ok(reason) = ReasonPhrase::try_from(reason.as_bytes())
    {
        response.extensions_mut().insert(reason);
    }
    let mut hop = Hop::default();
    *response.headers_mut() =
        map(&input[..size], parsed.headers, |name, value| hop.note(name, value))?;
    Ok(Some(((response, hop), size)))
}

pub(super) fn trailers(input: &[u8]) -> Parsed<HeaderMap> {
    let mut fields = vec![httparse::EMPTY_HEADER; MAX_FIELDS];
    match httparse::parse_headers(input, &mut fields).or(Err(Error::Malformed))? {
        Status::Complete((size, fields)) => {
            Ok(Some((map(&input[..size], fields, |_, _| ())?, size)))
        }
        Status::Partial => Ok(None),
    }
}

/// The values share one copy of `text`, which they were parsed from.
fn map(
    text: &[u8],
    fields: &[httparse::Header<'_>],
    mut note: impl FnMut(&HeaderName, &[u8]),
) -> Result<HeaderMap, Error> {
    let copy = Bytes::copy_from_slice(text);
    let mut map = HeaderMap::with_capacity(fields.len() + SPARE_FIELDS);
    for field in fields {
        let name = HeaderName::from_bytes(field.name.as_bytes()).or(Err(Error::Malformed))?;
        let start = field.value.first().and_then(|first| text.element_offset(first)).unwrap_or(0);
        let value = HeaderValue::from_maybe_shared(copy.slice(start..start + field.value.len()))
            .or_else(|_| HeaderValue::from_bytes(&unfold(field.value)))
            .or(Err(Error::Malformed))?;
        note(&name, value.as_bytes());
        map.append(name, value);
    }
    Ok(map)
}

#[cold]
fn unfold(value: &[u8]) -> Vec<u8> {
    let lines = value.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    lines.filter(|line| !line.is_empty()).collect::<Vec<_>>().join(&b' ')
}

impl Hop {
    fn note(&mut self, name: &HeaderName, value: &[u8]) {
        if name == CONTENT_LENGTH {
            self.has_length = true;
        } else if name == TRANSFER_ENCODING {
            self.has_coding = true;
        } else if name == CONNECTION {
            for option in items(value) {
                self.closes |= option.eq_ignore_ascii_case(b"close");
                self.keeps_alive |= option.eq_ignore_ascii_case(b"keep-alive");
            }
        } else if name.as_str() == "keep-alive" {
            self.time_to_reuse = self.time_to_reuse.or_else(|| time_to_reuse(value));
        }
    }
}

/// A length that is stated more than once must be the same each time, and one is left (RFC 9110,
/// section 8.6).
pub(super) fn length(headers: &mut HeaderMap) -> Result<u64, Error> {
    let number = |text: &[u8]| {
        let add = |sum: u64, &digit| {
            sum.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?.into())
        };
        text.iter().try_fold(0, add).filter(|&length| !text.is_empty() && length < 1 << 63)
    };
    let (length, is_repeated) = {
        let lists = headers.get_all(CONTENT_LENGTH).into_iter();
        let mut lengths = lists.flat_map(|list| items(list.as_bytes())).map(number).peekable();
        let length = lengths.next().flatten().ok_or(Error::Malformed)?;
        let is_repeated = lengths.peek().is_some();
        if lengths.any(|other| other != Some(length)) {
            return Err(Error::Malformed);
        }
        (length, is_repeated)
    };
    if is_repeated {
        headers.insert(CONTENT_LENGTH, length.into());
    }
    Ok(length)
}

/// The field goes no further than this hop, so a body in any other coding would be passed on, and
/// stored, with nothing to say how to read it. We never offer one (RFC 9112, section 7.4).
pub(super) fn is_chunked(headers: &HeaderMap) -> Result<bool, Error> {
    let mut codings = (headers.get_all(TRANSFER_ENCODING).iter())
        .flat_map(|list| items(list.as_bytes()))
        .filter(|coding| !coding.eq_ignore_ascii_case(b"identity"));
    match (codings.next(), codings.next()) {
        (None, _) => Ok(false),
        (Some(coding), None) if coding.eq_ignore_ascii_case(b"chunked") => Ok(true),
        _ => Err(Error::Malformed),
    }
}

fn items(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    list.split(|&byte| byte == b',').map(<[u8]>::trim_ascii)
}

/// Node and Apache announce how soon they close an idle connection. A POST that is sent at that
/// moment is lost, so we stop a little earlier.
fn time_to_reuse(keep_alive: &[u8]) -> Option<Duration> {
    let mut parameters = str::from_utf8(keep_alive).ok()?.split([',', ';']);
    let seconds: u32 = parameters.find_map(|parameter| {
        let (name, value) = parameter.split_once('=')?;
        value.trim().parse().ok().filter(|_| name.trim().eq_ignore_ascii_case("timeout"))
    })?;
    let announced = Duration::from_secs(seconds.into());
    Some(announced - Duration::from_secs(1).min(announced / 2))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_is_given_up_shortly_before_the_origins_announced_timeout() {
        for (field, millis) in [
            ("timeout=5", Some(4000)),
            ("max=100, Timeout = 1", Some(500)),
            ("timeout=0", Some(0)),
            ("timeout=-1, max=5", None),
        ] {
            let expected = millis.map(Duration::from_millis);
            assert_eq!(time_to_reuse(field.as_bytes()), expected, "{field}");
        }
    }
}
