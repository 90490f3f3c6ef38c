//! Requests to a vendor's service, all under one deadline.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::{Duration, Instant};

use bytes::Bytes;
use clock::Clock;
use http::header::RETRY_AFTER;
use http::{Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Empty, Limited};
use outbound::{BoxError, Origin, Scheme, Timeouts, Upstream};
use secret::Certificate;
use tokio::runtime::{Builder, Runtime};

/// With no final slash. Plain HTTP will do, because collateral is signed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Url {
    uri: Uri,
    path: String,
}

/// Blocks, so it must not be used on a runtime's own threads.
pub(super) struct Client {
    runtime: Option<Runtime>,
    settings: outbound::Settings,
    clock: Clock,
    deadline: Instant,
}

#[derive(Debug)]
pub(super) struct Outage {
    pub(super) cause: String,
    /// As the service asked.
    pub(super) retry_after: Duration,
}

const LONGEST_BODY: usize = 256 << 10;
const LONGEST_RETRY_AFTER: u64 = 3600;
const ATTEMPTS: u32 = 3;

impl Client {
    pub(super) fn new(ca: Option<&[u8]>, clock: &Clock, allowed: Duration) -> Result<Self, Outage> {
        let ca = ca.map(Certificate::read_all).transpose().map_err(|e| format!("`ca`: {e}"))?;
        Ok(Self {
            runtime: Some(Builder::new_current_thread().enable_all().build()?),
            settings: outbound::Settings { ca: ca.unwrap_or_default(), ..Default::default() },
            clock: clock.clone(),
            deadline: Instant::now() + allowed,
        })
    }

    /// Tries again after a rate limit or a server's error, if the deadline allows the wait.
    pub(super) fn get(&self, base: &Url, path: &str) -> Result<Response<Bytes>, Outage> {
        let mut attempt = 0;
        loop {
            attempt += 1;
            let response = self.once(base, path)?;
            let status = response.status();
            if status == StatusCode::OK {
                return Ok(response);
            }
            let asked = response.headers().get(RETRY_AFTER).and_then(|it| it.to_str().ok());
            let asked = asked.and_then(|it| it.trim().parse().ok()).unwrap_or(0);
            let retry_after = Duration::from_secs(LONGEST_RETRY_AFTER.min(asked));
            let wait = retry_after.max(attempt * Duration::from_millis(100));
            let passing = status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error();
            if !passing || attempt == ATTEMPTS || self.deadline <= Instant::now() + wait {
                let path = path.split('?').next().unwrap_or(path);
                return Err(Outage {
                    cause: format!("{status} for {}{path}", base.path),
                    retry_after,
                });
            }
            std::thread::sleep(wait);
        }
    }

    fn once(&self, Url { uri, path: base }: &Url, path: &str) -> Result<Response<Bytes>, Outage> {
        let (scheme, port) = if uri.scheme_str() == Some("https") {
            (Scheme::Https, 443)
        } else {
            (Scheme::Http, 80)
        };
        let origin =
            Origin::new(scheme, uri.host().unwrap_or_default(), uri.port_u16().unwrap_or(port));
        let exchange = async {
            let upstream = Upstream::new(&[origin], &self.settings, &self.clock)?;
            let request = Request::get(format!("{base}{path}")).body(Empty::<Bytes>::new())?;
            let (head, body) = upstream.send(request, Timeouts::default()).await?.into_parts();
            let body = Limited::new(body, LONGEST_BODY).collect().await?.to_bytes();
            Ok::<_, BoxError>(Response::from_parts(head, body))
        };
        let runtime = self.runtime.as_ref().expect("only `drop` takes it");
        let timed = async { tokio::time::timeout_at(self.deadline.into(), exchange).await };
        Ok(runtime.block_on(timed).map_err(|_| "it did not answer in time")??)
    }
}

impl Drop for Client {
    /// Does not wait for a resolver that hangs.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl Url {
    /// Vendors' own config files give a service's address with a part of its paths.
    pub(super) fn before(&self, part: &str) -> Self {
        let path = self.path.split_once(part).map_or(&*self.path, |(base, _)| base);
        Self { uri: self.uri.clone(), path: path.into() }
    }
}

impl FromStr for Url {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let uri = text.trim().parse::<Uri>().ok().filter(|uri| {
            let bare = uri.authority().is_some_and(|it| !it.as_str().contains('@'));
            matches!(uri.scheme_str(), Some("http" | "https")) && bare && uri.query().is_none()
        });
        let uri =
            uri.ok_or("a service's URL starts with https:// or http://, and has no user or query")?;
        Ok(Self { path: uri.path().trim_end_matches('/').into(), uri })
    }
}

impl Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.uri.to_string().trim_end_matches('/'))
    }
}

notation::serde_as_text!(Url);

impl<E: Display> From<E> for Outage {
    fn from(error: E) -> Self {
        Self { cause: error.to_string(), retry_after: Duration::ZERO }
    }
}
