//! The origin of a site that has none.

use bytes::Bytes;
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};
use http_body_util::BodyExt;

use crate::refusal::Refusal;
use crate::upload::Upload;

const PAGE: &str = include_str!("demo.html");
const SIM_WARNING: &str = "<aside><b>This edge runs under <code>sim</code>, which gives no protection \
    from the host.</b> Attestation is simulated, and root on this machine can read the keys and the \
    traffic. Use it for development and tests.</aside>";

pub(crate) async fn respond(
    head: &Parts,
    mut body: Upload,
    simulated: bool,
) -> Result<Response<Bytes>, Refusal> {
    while body.frame().await.transpose()?.is_some() {}

    let (status, page) = match (head.method.clone(), head.uri.path()) {
        (Method::GET | Method::HEAD, "/" | "/index.html") => (
            StatusCode::OK,
            PAGE.replace("<!-- platform -->", if simulated { SIM_WARNING } else { "" }),
        ),
        (Method::GET | Method::HEAD, _) => {
            (StatusCode::NOT_FOUND, note("has only <a href=\"/\">one page</a>"))
        }
        _ => (StatusCode::METHOD_NOT_ALLOWED, note("answers only GET and HEAD")),
    };
    let length = page.len();
    let mut response = Response::new(Bytes::from(page));
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/html; charset=utf-8"));
    headers.insert(CONTENT_LENGTH, length.into());
    match status {
        StatusCode::OK => {
            headers.insert(CACHE_CONTROL, HeaderValue::from_static("max-age=0, s-maxage=300"))
        }
        StatusCode::METHOD_NOT_ALLOWED => {
            headers.insert(ALLOW, HeaderValue::from_static("GET, HEAD"))
        }
        _ => None,
    };
    Ok(response)
}

fn note(what: &str) -> String {
    format!("<!doctype html>\n<title>Phoenix</title>\n<p>The demo site {what}.</p>\n")
}
