//! HTTP-01 (RFC 8555, 8.3): the provisioner's challenges, and those of an origin that gets a
//! certificate of its own.

use std::time::Duration;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, HOST};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Empty, Limited};
use site::acme::HttpChallenge;

use super::Progress;
use crate::connection::{Connection, Content};
use crate::head;
use crate::refusal::{CACHE_STATUS, Refusal};
use crate::tenant::Tenant;

const FOLDER: &str = "/.well-known/acme-challenge/";
const MAX_TOKEN: usize = 256;
const MAX_ANSWER: usize = 512;
const ORIGIN_PATIENCE: Duration = Duration::from_secs(10);

/// The answer, if this is one of the site's own open challenges.
pub(super) fn answer<B>(tenant: &Tenant, request: &Request<B>) -> Option<Progress> {
    let asked = |open: &&HttpChallenge| {
        token(request) == Some(open.token.as_str())
            && open.domain.as_str() == head::host(head::authority(request))
    };
    let open = tenant.managed.http.iter().find(asked)?;
    Some(Progress::Answered(respond(open.answer.clone().into()).map(Content::Whole)))
}

/// For a request on plain HTTP, which gets `otherwise` unless it is a challenge that we or the
/// origin can answer. The host reads the response, so the origin hears nothing but the token,
/// and nothing but a key authorization for that token comes back.
pub(super) fn answer_or<B>(
    connection: &Connection,
    tenant: &Tenant,
    request: &Request<B>,
    otherwise: Response<Bytes>,
) -> Result<Progress, Refusal> {
    if let Some(ours) = answer(tenant, request) {
        return Ok(ours);
    }
    let (Some(token), Some(upstream)) = (token(request), tenant.upstream(None)) else {
        return Ok(Progress::Answered(otherwise.map(Content::Whole)));
    };
    let (edge, settings) = (&connection.worker.edge, connection.worker.settings());
    let (client, limits) = (connection.limited(), &settings.limits);
    edge.floods.admit_request(client, &tenant.id, limits, edge.clock.now())?;
    let place = edge.floods.admit_waiting(client, &tenant.usage.waiting, limits)?;

    let mut ask = Request::get(format!("{FOLDER}{token}")).header(HOST, head::authority(request));
    for hop in request.headers().get_all("cdn-loop") {
        ask = ask.header("cdn-loop", hop);
    }
    let mut ask = ask.body(Empty::<Bytes>::new()).or(Err(Refusal::Malformed))?;
    connection.forwarding.add_to(&mut ask, connection.client(), &tenant.mark)?;
    let (token, upstream) = (token.to_owned(), upstream.clone());
    let fetch = async move {
        let response = upstream.send(ask, outbound::Timeouts::default()).await.ok()?;
        let found = response.status() == StatusCode::OK;
        let body = Limited::new(response.into_body(), MAX_ANSWER).collect().await.ok()?.to_bytes();
        (found && is_key_authorization(&body, &token)).then_some(body)
    };
    Ok(Progress::Waiting(Box::pin(async move {
        let _place = place;
        let theirs = tokio::time::timeout(ORIGIN_PATIENCE, fetch).await.ok().flatten();
        Ok(theirs.map_or(otherwise, respond).map(Content::Whole))
    })))
}

fn token<B>(request: &Request<B>) -> Option<&str> {
    let token = request.uri().path().strip_prefix(FOLDER)?;
    let sound = (1..=MAX_TOKEN).contains(&token.len()) && is_base64url(token.as_bytes());
    (sound && request.method() == Method::GET).then_some(token)
}

/// RFC 8555, 8.1.
fn is_key_authorization(body: &[u8], token: &str) -> bool {
    let rest = body.trim_ascii_end().strip_prefix(token.as_bytes());
    rest.and_then(|rest| rest.strip_prefix(b".")).is_some_and(is_base64url)
}

fn is_base64url(text: &[u8]) -> bool {
    text.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte))
}

fn respond(answer: Bytes) -> Response<Bytes> {
    let length = answer.len();
    let mut response = Response::new(answer);
    let headers = response.headers_mut();
    headers.insert(CONTENT_LENGTH, length.into());
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(CACHE_STATUS, HeaderValue::from_static("phoenix; detail=acme"));
    response
}
