//! The way of a request: a place in the pool, an origin, a connection, and perhaps another try.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use clock::Clock;
use http::request::Parts;
use http::{Request, Response, StatusCode};
use http_body::Body;
use tokio::time::{Instant, sleep, timeout};

use crate::balance::{Balance, MAX_ORIGINS, Outcome, Tried};
use crate::body::Carrier;
use crate::connect::Endpoint;
use crate::error::Failed;
use crate::head::Head;
use crate::health::{Checks, Probe};
use crate::http1::Connection;
use crate::http2::Link;
use crate::pool::{Place, Pool, Pools};
use crate::upload::{Source, Upload, Watch};
use crate::{BoxError, Error, Origin, ResponseBody, Settings, SetupError, Timeouts, head, tls};

/// How many origins one request may go to.
const MAX_TRIED: u32 = 3;
/// How often it goes to one origin again, because a connection was closing as it was sent.
const MAX_REPEATS: u32 = 2;

/// A site's way to its origins. Clones share their connections. One that was never used holds no
/// connection, buffer or task.
#[derive(Clone)]
pub struct Upstream(Arc<Shared>);

struct Shared {
    endpoints: Box<[Arc<Endpoint>]>,
    balance: Arc<Balance>,
    pools: Pools,
    checks: Option<Arc<Checks>>,
    created: Instant,
}

/// One request, over all its attempts.
struct Errand<'a> {
    head: &'a Parts,
    body: Source,
    place: Place,
    timeouts: Timeouts,
}

struct Answer {
    response: Response<Carrier>,
    watch: Watch,
}

impl Upstream {
    /// Does no I/O and needs no runtime.
    pub fn new(origins: &[Origin], settings: &Settings, clock: &Clock) -> Result<Self, SetupError> {
        if !(1..=MAX_ORIGINS).contains(&origins.len()) {
            return Err(SetupError::Count);
        }
        let trust = tls::Trust::new(&settings.ca, &settings.identity, clock)?;
        let (mut endpoints, mut probes) = (Vec::new(), Vec::new());
        for (index, origin) in origins.iter().enumerate() {
            let endpoint = Arc::new(Endpoint::new(origin, &trust, settings.reach.clone())?);
            // A site's only origin gets every request, well or not.
            if let Some(check) = origin.health.as_ref().filter(|_| origins.len() > 1) {
                probes.push(Probe::new(index, &endpoint, check)?);
            }
            endpoints.push(endpoint);
        }
        Ok(Self(Arc::new(Shared {
            endpoints: endpoints.into(),
            balance: Arc::new(Balance::new(origins.iter().map(|origin| origin.backup))),
            pools: Pools::new(settings, origins.len()),
            checks: Checks::of(probes),
            created: Instant::now(),
        })))
    }

    /// Sends a visitor's request, of any HTTP version, and returns once the response's head is in.
    ///
    /// This sets the target, `Host` and the body's framing, and joins `Cookie` fields. The caller
    /// drops the other hop-by-hop fields, both ways, and adds the forwarding fields. If it leaves
    /// `Connection` and `Upgrade`, the response may be a 101: see [`ResponseBody::into_tunnel`].
    ///
    /// The future and the response's body are `Send`. Dropping either ends the request. They do
    /// the connection's I/O themselves, so the rest of an upload moves only while one is polled.
    pub fn send<B>(
        &self,
        request: Request<B>,
        timeouts: Timeouts,
    ) -> impl Future<Output = Result<Response<ResponseBody>, Error>> + Send + use<'_, B>
    where
        B: Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let (head, body) = request.into_parts();
        let body = Source::new(body);
        async move { self.0.send(&head, body, timeouts).await }
    }

    /// [`send`](Self::send), for a caller that keeps the head.
    pub fn forward<'a, B>(
        &'a self,
        head: &'a Parts,
        body: B,
        timeouts: Timeouts,
    ) -> impl Future<Output = Result<Response<ResponseBody>, Error>> + Send + use<'a, B>
    where
        B: Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        self.0.send(head, Source::new(body), timeouts)
    }
}

impl Shared {
    async fn send(
        &self,
        head: &Parts,
        body: Source,
        timeouts: Timeouts,
    ) -> Result<Response<ResponseBody>, Error> {
        if let Some(checks) = &self.checks {
            checks.keep_running(&self.balance);
        }
        let place = Pool::enter(self.pools.local(), timeouts.connect).await?;
        let errand = Errand { head, body, place, timeouts };
        let (balance, now) = (&self.balance, || self.created.elapsed());
        let (turn, mut tried) = (errand.place.next_turn(), Tried::default());
        let choose = |tried| balance.well(turn, tried, now).or_else(|| balance.any(turn, tried));

        let mut origin = choose(tried).ok_or(Error::Unresolved)?;
        let Answer { response, watch } = loop {
            tried.add(origin);
            let may_go_on = |untouched| tried.count() < MAX_TRIED && errand.may_repeat(untouched);
            match errand.ask(origin, &self.endpoints[origin]).await {
                Ok(answer) if is_gateway_error(answer.response.status()) => {
                    balance.record(origin, Outcome::Failed, now);
                    // The origin's own error page is better than a gamble on one that is out.
                    match may_go_on(false).then(|| balance.well(turn, tried, now)).flatten() {
                        Some(next) => origin = next,
                        None => break answer,
                    }
                }
                Ok(answer) => {
                    balance.record(origin, Outcome::Answered, now);
                    break answer;
                }
                Err(Failed { error, .. }) if error.status().is_client_error() => return Err(error),
                Err(Failed { error, untouched }) => {
                    balance.record(
                        origin,
                        if untouched { Outcome::Unreachable } else { Outcome::Failed },
                        now,
                    );
                    origin = may_go_on(untouched).then(|| choose(tried)).flatten().ok_or(error)?;
                }
            }
        };
        Ok(response.map(|carrier| ResponseBody::new(carrier, errand.place, watch, timeouts.idle)))
    }
}

impl Errand<'_> {
    /// Only a safe request may reach origins twice (RFC 9110, section 9.2.1).
    fn may_repeat(&self, untouched: bool) -> bool {
        (untouched || self.head.method.is_safe()) && self.body.can_start()
    }

    async fn ask(&self, origin: usize, endpoint: &Endpoint) -> Result<Answer, Failed> {
        let mut repeats = 0;
        loop {
            let (mut was_kept, is_first) = (false, repeats == 0);
            match self.attempt(origin, endpoint, is_first, &mut was_kept).await {
                // An origin may close a connection at any time (RFC 9112, section 9.3.1).
                Err(Failed { error: Error::Closed, untouched })
                    if (was_kept || untouched)
                        && repeats < MAX_REPEATS
                        && self.may_repeat(untouched) =>
                {
                    repeats += 1
                }
                outcome => return outcome,
            }
        }
    }

    async fn attempt(
        &self,
        origin: usize,
        endpoint: &Endpoint,
        is_first: bool,
        was_kept: &mut bool,
    ) -> Result<Answer, Failed> {
        let Self { place, timeouts, .. } = self;
        let body = self.body.start().ok_or(Error::Closed)?;
        let mut watch = body.watch();
        let head = Head::new(self.head, &body, endpoint)?;

        if head::is_multiplexed(self.head, endpoint) {
            let request = Box::new(head.for_http2(body)?);
            let response =
                Box::pin(self.multiplex(request, origin, endpoint, &mut watch, was_kept));
            return Ok(Answer { response: response.await?, watch });
        }

        let kept = is_first.then(|| place.take_idle(origin)).flatten();
        *was_kept = kept.is_some();
        let mut connection = match kept {
            Some(connection) => connection,
            None => self.open(|| Connection::open(endpoint)).await?,
        };
        let response = connection.exchange(&head, body, &mut watch, timeouts).await?;
        let carrier = match response.status() {
            StatusCode::SWITCHING_PROTOCOLS
                if head::offered(&self.head.headers, response.headers()) =>
            {
                Carrier::Switched(connection)
            }
            StatusCode::SWITCHING_PROTOCOLS => return Err(Error::Malformed.into()),
            _ => Carrier::Http1 { origin, connection },
        };
        Ok(Answer { response: response.map(|()| carrier), watch })
    }

    async fn multiplex(
        &self,
        request: Box<Request<Upload>>,
        origin: usize,
        endpoint: &Endpoint,
        watch: &mut Watch,
        was_kept: &mut bool,
    ) -> Result<Response<Carrier>, Failed> {
        let Self { place, timeouts, .. } = self;
        let kept = place.share_link(origin);
        *was_kept = kept.is_some();
        let link = match kept {
            Some(link) => link,
            None => self.open(|| place.add_link(origin, Link::open(endpoint))).await?,
        };
        let mut timer = Box::pin(sleep(Duration::MAX));
        let response = link.exchange(*request, watch, timer.as_mut(), *timeouts).await;
        // Nothing else would show that its packets are being dropped.
        if response.as_ref().is_err_and(|failed| failed.error.status().is_server_error()) {
            place.retire(&link);
        }
        Ok(response?.map(|incoming| Carrier::Http2 { incoming, _share: link, timer }))
    }

    async fn open<T, F>(&self, open: impl FnOnce() -> F) -> Result<T, Failed>
    where
        F: Future<Output = Result<T, Error>>,
    {
        // Boxed, because a TLS handshake would make every request's future several times larger.
        let opened = Box::pin(timeout(self.timeouts.connect, open())).await;
        opened
            .unwrap_or(Err(Error::ConnectTimeout))
            .map_err(|error| Failed { error, untouched: true })
    }
}

/// What a web server says when the application behind it is down.
fn is_gateway_error(status: StatusCode) -> bool {
    matches!(status.as_u16(), 502..=504)
}

impl fmt::Debug for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upstream").finish_non_exhaustive()
    }
}
