//! The `Cache-Status` header (RFC 9211).

use cache::Unstorable;
use http::{HeaderMap, HeaderName, HeaderValue};

static CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");

#[derive(Clone, Copy)]
pub(crate) enum Status {
    Hit,
    /// Served stale, by the leave of the origin or the request.
    Stale,
    StaleAfterError,
    Bypass,
    Method,
    OnlyIfCached,
    Stored(Forward),
    /// It shared the reply to another visitor's request.
    Collapsed(Forward),
    Revalidated(Forward),
    Passed(Forward, Option<Unstorable>),
}

/// Why a request went to the origin.
#[derive(Clone, Copy)]
pub(crate) enum Forward {
    Miss,
    Stale,
    Request,
}

impl Status {
    /// Appends, since caches nearer the origin come first.
    pub(crate) fn add_to(self, headers: &mut HeaderMap) {
        macro_rules! fixed {
            ($($text:literal),*) => { const { HeaderValue::from_static(concat!("phoenix; ", $($text),*)) } };
        }
        macro_rules! forwarded {
            ($forward:expr, $rest:literal) => {
                match $forward {
                    Forward::Miss => fixed!("fwd=miss", $rest),
                    Forward::Stale => fixed!("fwd=stale", $rest),
                    Forward::Request => fixed!("fwd=request", $rest),
                }
            };
        }
        let value = match self {
            Self::Hit => fixed!("hit"),
            Self::Stale => fixed!("hit; detail=stale"),
            Self::StaleAfterError => fixed!("fwd=stale; detail=stale-if-error"),
            Self::Bypass => fixed!("fwd=bypass"),
            Self::Method => fixed!("fwd=method"),
            Self::OnlyIfCached => fixed!("detail=only-if-cached"),
            Self::Stored(forward) => forwarded!(forward, "; stored"),
            Self::Collapsed(forward) => forwarded!(forward, "; collapsed"),
            Self::Revalidated(forward) => forwarded!(forward, "; fwd-status=304"),
            Self::Passed(forward, None) => forwarded!(forward, ""),
            // The two reasons that whole applications give need no allocation.
            Self::Passed(forward, Some(Unstorable::NoStore)) => {
                forwarded!(forward, "; detail=no-store")
            }
            Self::Passed(forward, Some(Unstorable::Private)) => {
                forwarded!(forward, "; detail=private")
            }
            Self::Passed(forward, Some(reason)) => {
                let start = forwarded!(forward, "; detail=");
                let text = [start.as_bytes(), reason.as_str().as_bytes()].concat();
                HeaderValue::try_from(text).expect("a reason is a token")
            }
        };
        headers.append(&CACHE_STATUS, value);
    }
}

/// What the cache did for a response, for logs and metrics: `hit`, `stale`, `revalidated`, `miss`
/// or `bypass`.
pub fn outcome(headers: &HeaderMap) -> &'static str {
    let last = headers.get_all(&CACHE_STATUS).iter().next_back();
    match last.and_then(|value| value.as_bytes().strip_prefix(b"phoenix; ")) {
        Some(b"hit") => "hit",
        Some(b"hit; detail=stale" | b"fwd=stale; detail=stale-if-error") => "stale",
        Some(b"fwd=bypass" | b"fwd=method") | None => "bypass",
        Some(rest) if rest.ends_with(b"=304") => "revalidated",
        Some(_) => "miss",
    }
}
