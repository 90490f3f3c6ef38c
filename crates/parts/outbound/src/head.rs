//! Turns the head of a visitor's request into the one that the origin gets.

use std::borrow::Cow;
use std::mem;

use http::header::{CONTENT_LENGTH, COOKIE, HOST, TRAILER, TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::uri::{self, PathAndQuery};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Uri};
use http_body::Body;

use crate::connect::Endpoint;
use crate::upload::Upload;
use crate::{Error, Scheme};

/// The head for one attempt. The visitor's stays as it is, for another.
pub(crate) struct Head<'a> {
    visitor: &'a Parts,
    endpoint: &'a Endpoint,
    target: Cow<'a, PathAndQuery>,
    /// It takes the place of the visitor's `Host`.
    host: Option<HeaderValue>,
    length: Length,
}

/// The one statement of the body's length, whatever the visitor sent.
#[derive(Clone, Copy)]
pub(crate) enum Length {
    /// There is no body.
    Unstated,
    Exact(u64),
    Chunks,
}

/// An upgrade takes over a whole connection, so it needs one of its own.
pub(crate) fn is_multiplexed(visitor: &Parts, endpoint: &Endpoint) -> bool {
    endpoint.http2 && !visitor.headers.contains_key(UPGRADE)
}

impl<'a> Head<'a> {
    pub(crate) fn new(
        visitor: &'a Parts,
        body: &Upload,
        endpoint: &'a Endpoint,
    ) -> Result<Self, Error> {
        let uri = &visitor.uri;
        let is_ready = uri.authority().is_none() && endpoint.base_path.is_empty();
        // An HTTP/2 visitor may send `?a`, which the cache and the rules read as `/?a`.
        let as_it_is = |target: &&PathAndQuery| is_ready && target.as_str().starts_with('/');
        let target = match uri.path_and_query().filter(as_it_is) {
            Some(target) => Cow::Borrowed(target),
            None => Cow::Owned(target(uri, &endpoint.base_path)?),
        };
        // An authority in the target counts for more than Host (RFC 9112, section 3.2.2).
        let authority =
            || HeaderValue::from_str(uri.authority()?.as_str().rsplit('@').next()?).ok();
        let host = endpoint.host_header.clone().or_else(authority);
        Ok(Self { visitor, endpoint, target, host, length: Length::of(visitor, body) })
    }

    pub(crate) fn method(&self) -> &Method {
        &self.visitor.method
    }

    pub(crate) fn target(&self) -> &PathAndQuery {
        &self.target
    }

    pub(crate) fn length(&self) -> Length {
        self.length
    }

    /// The names that `Trailer` lists.
    pub(crate) fn trailers(&self) -> Vec<HeaderName> {
        let lists = self.visitor.headers.get_all(TRAILER).into_iter();
        let names = lists.flat_map(|list| list.as_bytes().split(|&byte| byte == b','));
        names.filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok()).collect()
    }

    /// In the visitor's order.
    pub(crate) fn each_field(&self, mut take: impl FnMut(&HeaderName, &HeaderValue)) {
        let headers = &self.visitor.headers;
        let (mut has_host, mut has_cookie) = (false, false);
        for (name, value) in headers {
            if name == HOST {
                if !mem::replace(&mut has_host, true) {
                    take(name, self.host.as_ref().unwrap_or(value));
                }
            } else if name == COOKIE {
                if !mem::replace(&mut has_cookie, true) {
                    take(name, joined_cookies(headers).as_ref().unwrap_or(value));
                }
            } else if name != CONTENT_LENGTH && name != TRANSFER_ENCODING {
                take(name, value);
            }
        }
        if !has_host {
            take(&HOST, self.host.as_ref().unwrap_or(&self.endpoint.authority));
        }
        match self.length {
            Length::Unstated => {}
            Length::Exact(length) => take(&CONTENT_LENGTH, &length.into()),
            Length::Chunks => take(&TRANSFER_ENCODING, &HeaderValue::from_static("chunked")),
        }
    }

    pub(crate) fn for_http2(&self, body: Upload) -> Result<Request<Upload>, Error> {
        let mut request = Request::new(body);
        let mut uri = uri::Parts::default();
        let mut headers = HeaderMap::with_capacity(self.visitor.headers.keys_len());
        self.each_field(|name, value| {
            if name == HOST {
                uri.authority = value.as_bytes().try_into().ok();
            } else if name != TRANSFER_ENCODING {
                headers.append(name, value.clone());
            }
        });
        uri.scheme = Some(match self.endpoint.scheme {
            Scheme::Http => uri::Scheme::HTTP,
            Scheme::Https => uri::Scheme::HTTPS,
        });
        uri.path_and_query = Some(self.target().clone());
        *request.uri_mut() = Uri::from_parts(uri).or(Err(Error::VisitorPath))?;
        *request.method_mut() = self.method().clone();
        *request.version_mut() = http::Version::HTTP_2;
        *request.headers_mut() = headers;
        Ok(request)
    }
}

impl Length {
    fn of(visitor: &Parts, body: &Upload) -> Self {
        let headers = &visitor.headers;
        // HTTP/1.1 has room for trailers only after chunks.
        if !body.is_end_stream() && headers.contains_key(TRAILER) {
            return Self::Chunks;
        }
        let stated = || {
            let stated = headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok();
            stated.filter(|_| !headers.contains_key(TRANSFER_ENCODING))
        };
        // Some origins answer 411 to these without a length (RFC 9110, section 8.6).
        let expects_body = matches!(visitor.method, Method::POST | Method::PUT | Method::PATCH);
        match body.size_hint().exact().or_else(stated) {
            Some(0) if !expects_body => Self::Unstated,
            Some(length) => Self::Exact(length),
            None => Self::Chunks,
        }
    }
}

/// Whether a 101 response names a protocol that the request offered (RFC 9110, section 7.8).
pub(crate) fn offered(request: &HeaderMap, response: &HeaderMap) -> bool {
    let Some(chosen) = response.get(UPGRADE) else { return false };
    let mut offers =
        request.get_all(UPGRADE).iter().flat_map(|list| list.as_bytes().split(|&b| b == b','));
    offers.any(|offer| offer.trim_ascii().eq_ignore_ascii_case(chosen.as_bytes()))
}

fn target(uri: &Uri, base: &str) -> Result<PathAndQuery, Error> {
    let path = uri.path();
    if path == "*" {
        return Ok(PathAndQuery::from_static("*"));
    }
    if !path.starts_with('/') || (!base.is_empty() && climbs(path)) {
        return Err(Error::VisitorPath);
    }
    let target = match uri.query() {
        Some(query) => [base, path, "?", query].concat(),
        None => [base, path].concat(),
    };
    PathAndQuery::try_from(target).or(Err(Error::VisitorPath))
}

/// Whether some origin would read a `..` segment in `path`. They differ: nginx decodes `%2F`
/// first, IIS takes a backslash for a slash, and Tomcat drops what follows a semicolon.
fn climbs(path: &str) -> bool {
    if !path.contains('%') && !path.contains("..") {
        return false;
    }
    let escapes = [("%2e", "."), ("%2f", "/"), ("%5c", "/"), ("%3b", ";")];
    let path = escapes.iter().fold(path.to_ascii_lowercase(), |p, (from, to)| p.replace(from, to));
    path.split(['/', '\\']).any(|segment| segment.split(';').next() == Some(".."))
}

/// RFC 9113, section 8.2.3.
fn joined_cookies(headers: &HeaderMap) -> Option<HeaderValue> {
    let cookies = headers.get_all(COOKIE);
    cookies.iter().nth(1)?;
    let parts: Vec<_> = cookies.iter().map(HeaderValue::as_bytes).collect();
    HeaderValue::from_bytes(&parts.join(&b"; "[..])).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn a_path_cannot_lead_out_of_the_base_path() {
        for path in ["/../x", "/a/..", "/%2e%2E/x", "/.%2e%2fx", "/..;a/x", "/a%5c..%5cx"] {
            let uri = path.parse().unwrap();
            assert!(matches!(target(&uri, "/app"), Err(Error::VisitorPath)), "{path}");
            assert_eq!(target(&uri, "").unwrap(), path);
        }
        for path in ["/a..b", "/...", "/a%20b/.well-known", "/a?next=/../"] {
            assert_eq!(target(&path.parse().unwrap(), "/app").unwrap(), format!("/app{path}"));
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn an_accepted_target_resolves_inside_the_base_path(path in "(/|\\.|%2e|%2F|a){1,10}") {
            if let Ok(target) = target(&format!("/{path}").parse().unwrap(), "/app") {
                let decoded = target.path().replace("%2e", ".").replace("%2F", "/");
                let mut resolved = Vec::new();
                for segment in decoded.split('/').filter(|s| !matches!(*s, "" | ".")) {
                    if segment == ".." { resolved.pop(); } else { resolved.push(segment); }
                }
                prop_assert_eq!(resolved.first(), Some(&"app"));
            }
        }
    }
}
