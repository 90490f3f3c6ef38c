//! Compression of origins' responses: which form a visitor gets, and what that does to the head.

mod encoder;

use encoder::{Compressed, Encoder};
use http::header::{
    ACCEPT_ENCODING, ACCEPT_RANGES, CACHE_CONTROL, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE,
    ETAG, IF_NONE_MATCH, RANGE, VARY,
};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use site::rules::Encoding;

use crate::connection::Content;
use crate::floods::Gauge;
use crate::head;

/// Below this, the encoding's own bytes eat the gain.
const SMALLEST: u64 = 256;
/// For each worker. Each holds up to about 3 MiB; beyond them, responses go out as they are.
const ENCODERS: u32 = 64;

/// An encoding, or none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Form(Option<Encoding>);

/// What [`Form::prepare`] noted of a request.
pub(crate) struct Compression {
    form: Form,
    head_only: bool,
    offers_weak_tag: bool,
}

impl Form {
    /// The visitor's highest weight wins, and then the owner's order (RFC 9110, 12.5.3). With
    /// nothing on offer, the edge leaves encodings to the visitor and the origin.
    pub(crate) fn choose(offered: &[Encoding], request: &HeaderMap) -> Option<Self> {
        offered.first()?;
        // Compressing again need not give the same bytes, so a part of them could not be trusted.
        if request.contains_key(RANGE) {
            return Some(Self(None));
        }
        let weight_of = |coding: &str| {
            let mut accepted = head::tokens(request, &ACCEPT_ENCODING).filter_map(weighted);
            accepted.find(|(name, _)| name.eq_ignore_ascii_case(coding)).map(|(_, weight)| weight)
        };
        let (mut best, mut highest) = (None, 0.0);
        for &encoding in offered {
            let weight = weight_of(encoding.as_str()).or_else(|| weight_of("*")).unwrap_or(0.0);
            if weight > highest {
                (best, highest) = (Some(encoding), weight);
            }
        }
        Some(Self(best.filter(|_| weight_of("identity").is_none_or(|weight| weight <= highest))))
    }

    pub(crate) fn as_str(self) -> &'static str {
        self.0.map_or("identity", Encoding::as_str)
    }

    /// The form is all that the cache knows of `Accept-Encoding`, so it is all that the origin gets.
    pub(crate) fn prepare(self, request: &mut http::request::Parts) -> Compression {
        request.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static(self.as_str()));
        let offers_weak_tag =
            head::tokens(&request.headers, &IF_NONE_MATCH).any(|tag| tag.starts_with(b"W/"));
        Compression { form: self, head_only: request.method == Method::HEAD, offers_weak_tag }
    }
}

impl Compression {
    pub(crate) fn apply(self, response: Response<Content>, encoders: &Gauge) -> Response<Content> {
        let (mut head, mut content) = response.into_parts();
        let headers = &mut head.headers;
        if head.status == StatusCode::NOT_MODIFIED {
            // Its fields replace those of a stored reply, which may be one that we compressed.
            if headers.contains_key(VARY) {
                add_vary(headers);
            }
            if self.form.0.is_some() && self.offers_weak_tag {
                weaken_tag(headers);
            }
        } else if is_worth_compressing(headers) {
            add_vary(headers);
            let is_whole = !matches!(head.status.as_u16(), 204..=206);
            if let Some(encoding) = self.form.0.filter(|_| is_whole && !self.head_only)
                && let Some(place) = encoders.hold(ENCODERS)
                && let Ok(encoder) = Encoder::new(encoding)
            {
                content = Content::stream(Compressed::new(content, encoder, place));
                headers.insert(CONTENT_ENCODING, HeaderValue::from_static(encoding.as_str()));
                headers.remove(CONTENT_LENGTH);
                headers.remove(ACCEPT_RANGES);
                remove_digests(headers);
                weaken_tag(headers);
            }
        }
        Response::from_parts(head, content)
    }
}

/// For a response whose body is replaced.
pub(crate) fn remove_digests(headers: &mut HeaderMap) {
    for name in ["content-digest", "content-md5", "digest", "repr-digest"] {
        headers.remove(name);
    }
}

/// One item of `Accept-Encoding`. One that cannot be read is left out.
fn weighted(item: &[u8]) -> Option<(&str, f32)> {
    let item = std::str::from_utf8(item).ok()?;
    let Some((name, parameter)) = item.split_once(';') else { return Some((item, 1.0)) };
    let weight = parameter.trim().strip_prefix(['q', 'Q'])?.strip_prefix('=')?.parse().ok()?;
    (0.0..=1.0).contains(&weight).then_some((name.trim(), weight))
}

fn is_worth_compressing(headers: &HeaderMap) -> bool {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let kind = text(CONTENT_TYPE).and_then(|kind| kind.split(';').next()).unwrap_or_default();
    is_compressible(&kind.trim().to_ascii_lowercase())
        && !headers.contains_key(CONTENT_ENCODING)
        && !head::has_token(headers, &CACHE_CONTROL, "no-transform")
        && text(CONTENT_LENGTH)
            .and_then(|length| length.parse().ok())
            .is_none_or(|length: u64| length >= SMALLEST)
}

fn is_compressible(kind: &str) -> bool {
    match kind {
        // It would hold an encoder for hours, to save little.
        "text/event-stream" => false,
        "application/javascript"
        | "application/json"
        | "application/vnd.ms-fontobject"
        | "application/wasm"
        | "application/x-javascript"
        | "application/x-ndjson"
        | "application/xml"
        | "font/otf"
        | "font/ttf"
        | "image/bmp"
        | "image/vnd.microsoft.icon"
        | "image/x-icon" => true,
        _ => {
            kind.starts_with("text/")
                || (kind.ends_with("+json") || kind.ends_with("+xml"))
                    && !kind.starts_with("application/grpc")
        }
    }
}

fn add_vary(headers: &mut HeaderMap) {
    if !head::has_token(headers, &VARY, "accept-encoding") {
        headers.append(VARY, HeaderValue::from_static("Accept-Encoding"));
    }
}

/// A strong tag promises the origin's very bytes (RFC 9110, 8.8.1).
fn weaken_tag(headers: &mut HeaderMap) {
    if let Some(tag) = headers.get_mut(ETAG).filter(|tag| !tag.as_bytes().starts_with(b"W/"))
        && let Ok(weak) = HeaderValue::from_bytes(&[b"W/", tag.as_bytes()].concat())
    {
        *tag = weak;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_visitors_weights_come_before_the_owners_order() {
        for (accepted, form) in [
            ("gzip, deflate, br, zstd", "br"),
            ("GZIP", "gzip"),
            ("br;q=0.5, gzip ; Q=0.8", "gzip"),
            ("*", "br"),
            ("*, br;q=0", "gzip"),
            ("gzip;q=0", "identity"),
            ("gzip;q=0.1, identity", "identity"),
            ("br;q=NaN, br;q=, gzip;q=2, zstd", "identity"),
            ("", "identity"),
        ] {
            let request =
                HeaderMap::from_iter([(ACCEPT_ENCODING, HeaderValue::from_static(accepted))]);
            let chosen = Form::choose(&[Encoding::Br, Encoding::Gzip], &request);
            assert_eq!(chosen.unwrap().as_str(), form, "{accepted}");
            assert_eq!(Form::choose(&[], &request), None);
        }
    }
}
