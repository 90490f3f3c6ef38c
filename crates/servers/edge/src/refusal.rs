//! Why the edge answers a request itself, and the page that says so. No page repeats anything of
//! the request.

use std::fmt::Write;
use std::time::Duration;

use bytes::Bytes;
use clock::Time;
use http::header::{
    ALLOW, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, DATE, LOCATION, RETRY_AFTER,
};
use http::{HeaderName, HeaderValue, Response, StatusCode};

use crate::firewall::Blocked;
use crate::floods::Limit;

pub(crate) const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error(
        "This port speaks HTTPS, and the request came as plain HTTP. Start the address with https://."
    )]
    PlainHttp,
    #[error("The request is not valid HTTP.")]
    Malformed,
    #[error("The request needs exactly one valid Host.")]
    BadHost,
    #[error("The only transfer coding that a request may have is chunked.")]
    Coding,
    #[error("CONNECT and TRACE are not served here.")]
    Method,
    #[error("The only expectation that is met here is 100-continue.")]
    Expectation,
    #[error("The request's address is too long.")]
    LongTarget,
    #[error("The request's header fields are too large, or too many.")]
    LargeHead,
    #[error("The request's body is larger than this site takes.")]
    LargeBody,
    #[error("The request's header fields did not arrive in time.")]
    SlowHead,
    #[error("The request's body did not arrive in time.")]
    SlowBody,
    #[error("This connection is for another site. Open a new one for this host.")]
    Misdirected,
    #[error("This server may not serve the site at present.")]
    Unleased,
    #[error("No site of this name is served here.")]
    UnknownHost,
    #[error("The site does not allow this request.")]
    Denied(StatusCode),
    #[error("{0}")]
    Blocked(Box<Blocked>),
    #[error("This server cannot load the site's firewall rules, so it does not serve the site.")]
    NoFirewall,
    #[error("The request's path has a dot segment or a NUL in it.")]
    AmbiguousPath,
    #[error("Too many requests have come in too short a time. Wait, and try again.")]
    TooFast { wait: Duration },
    #[error("The server is too busy. Wait, and try again.")]
    Busy,
    #[error("The site's origin leads back to this server.")]
    Loop,
    #[error("The request could not be passed on: {0}.")]
    Origin(outbound::Error),
}

impl Refusal {
    /// The status, and the word for it in `Cache-Status`.
    fn class(&self) -> (StatusCode, &'static str) {
        macro_rules! class {
            ($status:ident, $detail:literal) => {
                (StatusCode::$status, concat!("phoenix; detail=", $detail))
            };
        }
        match self {
            Self::PlainHttp
            | Self::Malformed
            | Self::BadHost
            | Self::Coding
            | Self::AmbiguousPath => {
                class!(BAD_REQUEST, "malformed")
            }
            Self::Method => class!(METHOD_NOT_ALLOWED, "method"),
            Self::Expectation => class!(EXPECTATION_FAILED, "expectation"),
            Self::LongTarget => class!(URI_TOO_LONG, "too-large"),
            Self::LargeHead => class!(REQUEST_HEADER_FIELDS_TOO_LARGE, "too-large"),
            Self::LargeBody => class!(PAYLOAD_TOO_LARGE, "too-large"),
            Self::SlowHead | Self::SlowBody => class!(REQUEST_TIMEOUT, "too-slow"),
            Self::Denied(status) => (*status, "phoenix; detail=denied"),
            Self::Misdirected | Self::UnknownHost => class!(MISDIRECTED_REQUEST, "misdirected"),
            Self::Blocked(blocked) => (blocked.status, "phoenix; detail=firewall"),
            Self::NoFirewall => class!(SERVICE_UNAVAILABLE, "firewall"),
            Self::Unleased => class!(SERVICE_UNAVAILABLE, "no-lease"),
            Self::TooFast { .. } => class!(TOO_MANY_REQUESTS, "limited"),
            Self::Busy => class!(SERVICE_UNAVAILABLE, "limited"),
            Self::Loop => class!(LOOP_DETECTED, "loop"),
            Self::Origin(error) => (error.status(), "phoenix; fwd=miss; detail=origin-error"),
        }
    }

    /// Whether an HTTP/1 connection is of no more use after this.
    pub(crate) fn ends_connection(&self) -> bool {
        !matches!(
            self,
            Self::Origin(_)
                | Self::Denied(_)
                | Self::Blocked(_)
                | Self::Loop
                | Self::TooFast { .. }
                | Self::Busy
        )
    }

    pub(crate) fn response(&self) -> Response<Bytes> {
        let (status, cache_status) = self.class();
        let title =
            format!("{} {}", status.as_str(), status.canonical_reason().unwrap_or_default());
        let page = format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width\">\n<title>{title}</title>\n\
             <body style=\"font:1.1rem/1.5 system-ui,sans-serif;max-width:36rem;margin:4rem auto;\
             padding:0 1rem\">\n<h1>{title}</h1>\n<p>{self}</p>\n"
        );
        let length = page.len();
        let mut response = Response::new(Bytes::from(page));
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/html; charset=utf-8"));
        headers.insert(CONTENT_LENGTH, length.into());
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.insert(CACHE_STATUS, HeaderValue::from_static(cache_status));
        let methods = "GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS";
        match self {
            Self::Method => headers.insert(ALLOW, HeaderValue::from_static(methods)),
            Self::TooFast { wait } => {
                let seconds = wait.as_secs() + u64::from(wait.subsec_nanos() > 0);
                headers.insert(RETRY_AFTER, seconds.into())
            }
            Self::Blocked(blocked) => {
                headers.extend(blocked.location.clone().map(|location| (LOCATION, location)));
                headers.insert("phoenix-request-id", blocked.id.clone())
            }
            Self::Busy => headers.insert(RETRY_AFTER, 1.into()),
            _ => None,
        };
        response
    }

    /// The last bytes of a connection on which hyper has no request to answer.
    pub(crate) fn to_http1(&self, now: Time) -> Vec<u8> {
        let (mut head, page) = self.response().into_parts();
        head.headers.insert(DATE, date(now));
        let mut text = format!("HTTP/1.1 {}\r\nconnection: close\r\n", head.status);
        for (name, value) in &head.headers {
            let _ = write!(text, "{name}: {}\r\n", value.to_str().unwrap_or_default());
        }
        [text.as_bytes(), b"\r\n", &page].concat()
    }
}

impl From<Limit> for Refusal {
    fn from(limit: Limit) -> Self {
        match limit {
            Limit::ClientRequests | Limit::SiteRequests | Limit::ClientWaiting => {
                Self::TooFast { wait: Duration::from_secs(1) }
            }
            _ => Self::Busy,
        }
    }
}

impl From<outbound::Error> for Refusal {
    fn from(error: outbound::Error) -> Self {
        match error {
            outbound::Error::VisitorBody(cause) => {
                cause.downcast().map_or(Self::Malformed, |ours| *ours)
            }
            outbound::Error::VisitorSlow => Self::SlowBody,
            error => Self::Origin(error),
        }
    }
}

pub(crate) fn date(now: Time) -> HeaderValue {
    HeaderValue::try_from(httpdate::fmt_http_date(now.into())).expect("a date is printable")
}
