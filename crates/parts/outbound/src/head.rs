//! Turns the head of a visitor's request into the one that the origin gets.

use http::header::{CONTENT_LENGTH, COOKIE, HOST, TRAILER, TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::uri::{self, PathAndQuery};
use http::{HeaderMap, HeaderValue, Method, Request, Uri, Version};
use http_body::Body;

use crate::connect::Endpoint;
use crate::upload::Upload;
use crate::{Error, Scheme};

/// An upgrade takes over a whole connection, so it needs one of its own.
pub(crate) fn version(head: &Parts, endpoint: &Endpoint) -> Version {
    let multiplexed = endpoint.http2 && !head.headers.contains_key(UPGRADE);
    if multiplexed { Version::HTTP_2 } else { Version::HTTP_11 }
}

/// The request for one attempt. `head` stays as it is, for another.
pub(crate) fn request(
    head: &Parts,
    body: Upload,
    endpoint: &Endpoint,
) -> Result<Request<Upload>, Error> {
    let mut request = Request::new(body);
    *request.method_mut() = head.method.clone();
    *request.version_mut() = version(head, endpoint);
    *request.headers_mut() = head.headers.clone();
    let is_ready = head.uri.authority().is_none() && endpoint.base_path.is_empty();
    *request.uri_mut() =
        if is_ready { head.uri.clone() } else { target(&head.uri, &endpoint.base_path)? };

    // An authority in the target counts for more than Host (RFC 9112, section 3.2.2).
    let authority =
        || HeaderValue::from_str(head.uri.authority()?.as_str().rsplit('@').next()?).ok();
    if let Some(host) = endpoint.host_header.clone().or_else(authority) {
        request.headers_mut().insert(HOST, host);
    } else if !head.headers.contains_key(HOST) {
        request.headers_mut().insert(HOST, endpoint.authority.clone());
    }
    join_cookies(request.headers_mut());
    frame(&mut request);

    if request.version() == Version::HTTP_2 {
        let mut uri = request.uri().clone().into_parts();
        let host = request.headers_mut().remove(HOST);
        uri.authority = host.and_then(|host| host.as_bytes().try_into().ok());
        uri.scheme = Some(match endpoint.scheme {
            Scheme::Http => uri::Scheme::HTTP,
            Scheme::Https => uri::Scheme::HTTPS,
        });
        *request.uri_mut() = Uri::from_parts(uri).or(Err(Error::VisitorPath))?;
        request.headers_mut().remove(TRANSFER_ENCODING);
    }
    Ok(request)
}

/// Whether a 101 response names a protocol that the request offered (RFC 9110, section 7.8).
pub(crate) fn offered(request: &HeaderMap, response: &HeaderMap) -> bool {
    let Some(chosen) = response.get(UPGRADE) else { return false };
    let mut offers =
        request.get_all(UPGRADE).iter().flat_map(|list| list.as_bytes().split(|&b| b == b','));
    offers.any(|offer| offer.trim_ascii().eq_ignore_ascii_case(chosen.as_bytes()))
}

fn target(uri: &Uri, base: &str) -> Result<Uri, Error> {
    let path = uri.path();
    if path == "*" {
        return Ok(PathAndQuery::from_static("*").into());
    }
    if !path.starts_with('/') || (!base.is_empty() && climbs(path)) {
        return Err(Error::VisitorPath);
    }
    let target = match uri.query() {
        Some(query) => [base, path, "?", query].concat(),
        None => [base, path].concat(),
    };
    PathAndQuery::try_from(target).map(Uri::from).or(Err(Error::VisitorPath))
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
fn join_cookies(headers: &mut HeaderMap) {
    let cookies = headers.get_all(COOKIE);
    if cookies.iter().nth(1).is_some() {
        let parts: Vec<_> = cookies.iter().map(HeaderValue::as_bytes).collect();
        if let Ok(joined) = HeaderValue::from_bytes(&parts.join(&b"; "[..])) {
            headers.insert(COOKIE, joined);
        }
    }
}

/// Leaves exactly one statement of the body's length, whatever the visitor sent.
fn frame(request: &mut Request<Upload>) {
    let known = request.body().size_hint().exact();
    // Some origins answer 411 to these without a length (RFC 9110, section 8.6).
    let expects_body = matches!(*request.method(), Method::POST | Method::PUT | Method::PATCH);
    // HTTP/1.1 has room for trailers only after chunks.
    let needs_chunks = request.headers().contains_key(TRAILER) && !request.body().is_end_stream();
    let headers = request.headers_mut();
    let was_chunked = headers.remove(TRANSFER_ENCODING).is_some();
    let stated = headers.remove(CONTENT_LENGTH).filter(|_| !was_chunked);
    match known.or_else(|| stated?.to_str().ok()?.parse().ok()).filter(|_| !needs_chunks) {
        Some(0) if !expects_body => None,
        Some(length) => headers.insert(CONTENT_LENGTH, length.into()),
        None => headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked")),
    };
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
            assert_eq!(target(&path.parse().unwrap(), "/app").unwrap(), *format!("/app{path}"));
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
