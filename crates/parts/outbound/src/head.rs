//! Turns the head of a visitor's request into the one that the origin gets.

use http::header::{CONTENT_LENGTH, COOKIE, HOST, TRANSFER_ENCODING};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Method, Request, Uri, Version};
use http_body::Body;

use crate::Error;
use crate::connect::Endpoint;
use crate::upload::Upload;

pub(crate) fn prepare(request: &mut Request<Upload>, endpoint: &Endpoint) -> Result<(), Error> {
    // An authority in the target counts for more than Host (RFC 9112, section 3.2.2).
    let authority = request
        .uri()
        .authority()
        .and_then(|authority| HeaderValue::from_str(authority.as_str().rsplit('@').next()?).ok());
    if let Some(host) = endpoint.host_header.clone().or(authority) {
        request.headers_mut().insert(HOST, host);
    } else if !request.headers().contains_key(HOST) {
        request.headers_mut().insert(HOST, endpoint.authority.clone());
    }
    if request.uri().authority().is_some() || !endpoint.base_path.is_empty() {
        *request.uri_mut() = target(request.uri(), &endpoint.base_path)?;
    }
    *request.version_mut() = Version::HTTP_11;
    join_cookies(request.headers_mut());
    frame(request);
    Ok(())
}

/// A copy of a request that can be sent twice with no harm (RFC 9110, section 9.2.1).
pub(crate) fn copy_if_safe(request: &Request<Upload>) -> Option<Request<Upload>> {
    if !request.method().is_safe() || !request.body().is_end_stream() {
        return None;
    }
    let mut copy = Request::new(Upload::default());
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.headers_mut() = request.headers().clone();
    Some(copy)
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
    let headers = request.headers_mut();
    let was_chunked = headers.remove(TRANSFER_ENCODING).is_some();
    let stated = headers.remove(CONTENT_LENGTH).filter(|_| !was_chunked);
    match known.or_else(|| stated?.to_str().ok()?.parse().ok()) {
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
