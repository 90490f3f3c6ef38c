//! Responses that send the visitor elsewhere.

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, LOCATION};
use http::{HeaderValue, Method, Request, Response, StatusCode};

use crate::head;
use crate::refusal::{CACHE_STATUS, Refusal};

pub(crate) fn to(location: HeaderValue, status: StatusCode) -> Response<Bytes> {
    let mut response = Response::new(Bytes::new());
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(LOCATION, location);
    headers.insert(CONTENT_LENGTH, HeaderValue::from_static("0"));
    headers.insert(CACHE_STATUS, HeaderValue::from_static("phoenix; detail=redirect"));
    response
}

/// The same address on HTTPS, for a vetted request.
pub(crate) fn to_https<B>(request: &Request<B>, port: u16) -> Result<Response<Bytes>, Refusal> {
    let host = head::host(head::authority(request));
    let host = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
    let port = if port == 443 { String::new() } else { format!(":{port}") };
    let path = Some(request.uri().path()).filter(|&path| path != "*").unwrap_or("/");
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    let location = HeaderValue::try_from(format!("https://{host}{port}{path}{query}"));
    // After a 301 a client may change the method to GET (RFC 9110, 15.4.2).
    let status = match *request.method() {
        Method::GET | Method::HEAD => StatusCode::MOVED_PERMANENTLY,
        _ => StatusCode::PERMANENT_REDIRECT,
    };
    Ok(to(location.map_err(|_| Refusal::Malformed)?, status))
}
