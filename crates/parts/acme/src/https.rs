//! Whole requests and replies over HTTPS, checked against the owner's roots and never the host's.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use clock::{Clock, Time};
use http::header::{RETRY_AFTER, USER_AGENT};
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use outbound::{Origin, Reach, Scheme, Settings, Timeouts, Upstream};
use secret::Certificate;
use site::Address;

use crate::Outside;
use crate::error::Error;

/// Clones share their connection.
#[derive(Clone)]
pub(crate) struct Https(Arc<Shared>);

struct Shared {
    settings: Settings,
    clock: Clock,
    latest: Mutex<Option<(Address, Upstream)>>,
    busy_until: Mutex<Option<Time>>,
}

const MAX_REPLY: usize = 1 << 20;
const DEADLINE: Duration = Duration::from_secs(60);
/// The longest of Let's Encrypt's rate limits.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);

/// A reply's `Retry-After`, which is kept among its extensions.
#[derive(Clone, Copy)]
pub(crate) struct RetryAfter(pub(crate) Duration);

impl Https {
    pub(crate) fn new(ca: &[Certificate], outside: &Outside) -> Self {
        let (clock, outside) = (outside.clock.clone(), outside.clone());
        let reach = Reach::new(move |address| outside.allows(address));
        // A POST is never sent twice, so it must not meet a connection that is being closed.
        let keep_idle = Duration::from_secs(1);
        let settings = Settings { ca: ca.to_vec(), keep_idle, reach, ..Settings::default() };
        let (latest, busy_until) = Default::default();
        Self(Arc::new(Shared { settings, clock, latest, busy_until }))
    }

    /// Set once a server has turned a request away and named a time.
    pub(crate) fn busy_until(&self) -> Option<Time> {
        *self.0.busy_until.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) async fn send(
        &self,
        request: http::request::Builder,
        body: impl Into<Bytes>,
    ) -> Result<Response<Bytes>, Error> {
        self.exchange(request.body(body.into()).or(Err("a URL is malformed"))?).await
    }

    pub(crate) async fn exchange(
        &self,
        mut request: Request<Bytes>,
    ) -> Result<Response<Bytes>, Error> {
        let uri = request.uri();
        let authority = uri.authority().filter(|_| uri.scheme_str() == Some("https"));
        let address: Address = authority.ok_or("a URL is not on HTTPS")?.as_str().parse()?;
        let agent = HeaderValue::from_static(concat!("phoenix/", env!("CARGO_PKG_VERSION")));
        request.headers_mut().insert(USER_AGENT, agent);
        let upstream = self.upstream(&address)?;
        let whole = async {
            let sent = upstream.send(request.map(Full::new), Timeouts::default()).await;
            let response = sent.map_err(|error| match error {
                outbound::Error::OutOfReach => Outside::OUT_OF_REACH.to_owned(),
                other => other.to_string().replace("origin", "server"),
            })?;
            let (head, body) = response.into_parts();
            let body = Limited::new(body, MAX_REPLY).collect().await;
            let body = body.or(Err("the reply was cut short, or is larger than 1 MiB"))?;
            Ok::<_, String>(Response::from_parts(head, body.to_bytes()))
        };
        let whole = tokio::time::timeout(DEADLINE, whole).await;
        let whole = whole.unwrap_or_else(|_| Err("the server did not answer in time".into()));
        let mut response = whole.map_err(|cause| format!("{address}: {cause}"))?;
        self.take_retry_after(&mut response);
        Ok(response)
    }

    fn upstream(&self, address: &Address) -> Result<Upstream, Error> {
        let mut latest = self.0.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, upstream)) = latest.as_ref().filter(|(known, _)| known == address) {
            return Ok(upstream.clone());
        }
        let origin = Origin::new(Scheme::Https, address.host.as_str(), address.port.unwrap_or(443));
        let upstream = Upstream::new(&[origin], &self.0.settings, &self.0.clock);
        let upstream = upstream.map_err(|error| error.to_string().replace("origin", "server"))?;
        *latest = Some((address.clone(), upstream.clone()));
        Ok(upstream)
    }

    /// instant-acme would add the header to the host's clock, and panic on a huge one.
    fn take_retry_after(&self, response: &mut Response<Bytes>) {
        let (now, header) = (self.0.clock.now(), response.headers_mut().remove(RETRY_AFTER));
        let Some(wait) = header.and_then(|value| wait_of(value.to_str().ok()?, now)) else {
            return;
        };
        response.extensions_mut().insert(RetryAfter(wait));
        if let StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE = response.status() {
            *self.0.busy_until.lock().unwrap_or_else(PoisonError::into_inner) = Some(now + wait);
        }
    }
}

fn wait_of(retry_after: &str, now: Time) -> Option<Duration> {
    let until_date = || {
        let date = httpdate::parse_http_date(retry_after).ok()?;
        Some(Time::EPOCH + date.duration_since(SystemTime::UNIX_EPOCH).ok()? - now)
    };
    let wait = retry_after.parse().ok().map(Duration::from_secs).or_else(until_date)?;
    Some(wait.min(LONGEST_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_and_never_more_than_a_week() {
        let wait = |text| wait_of(text, Time::from_secs(60)).map(|wait| wait.as_secs());
        assert_eq!(wait("120"), Some(120));
        assert_eq!(wait("Thu, 01 Jan 1970 00:05:00 GMT"), Some(240));
        assert_eq!(wait("18446744073709551615"), Some(7 * 24 * 3600));
        assert_eq!(wait("soon"), None);
    }

    #[tokio::test]
    async fn a_url_on_plain_http_is_not_followed() {
        let https = Https::new(&[], &Outside { clock: Clock::host(), networks: None });
        let error = https.send(Request::get("http://127.0.0.1:0/"), "").await.unwrap_err();
        assert_eq!(error.to_string(), "a URL is not on HTTPS");
    }
}
