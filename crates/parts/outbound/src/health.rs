//! Active health checks.

use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use http::header::{HOST, USER_AGENT};
use http::request::Parts;
use http::uri::PathAndQuery;
use http::{Request, StatusCode};
use tokio::time::{sleep, timeout};

use crate::balance::Balance;
use crate::connect::{Endpoint, host_value};
use crate::error::Failed;
use crate::head::Head;
use crate::http1::Connection;
use crate::http2::Link;
use crate::upload::Source;
use crate::{Error, HealthCheck, SetupError, Timeouts};

/// So that one lost packet changes nothing.
const RESULTS_TO_CHANGE: u32 = 2;

/// A site's probes. They run on the worker that asks first, and when that one ends, on the next.
pub(crate) struct Checks {
    probes: Vec<Probe>,
    are_running: AtomicBool,
}

struct Running(Arc<Checks>);

pub(crate) struct Probe {
    origin: usize,
    endpoint: Arc<Endpoint>,
    head: Parts,
    interval: Duration,
    timeout: Duration,
}

impl Checks {
    pub(crate) fn of(probes: Vec<Probe>) -> Option<Arc<Self>> {
        (!probes.is_empty()).then(|| Arc::new(Self { probes, are_running: false.into() }))
    }

    pub(crate) fn keep_running(self: &Arc<Self>, balance: &Arc<Balance>) {
        // Every request comes here, and a load leaves the cache line shared between cores.
        if !self.are_running.load(Relaxed) && !self.are_running.swap(true, Acquire) {
            tokio::spawn(Running(self.clone()).run(Arc::downgrade(balance)));
        }
    }
}

impl Running {
    async fn run(self, balance: Weak<Balance>) {
        join_all(self.0.probes.iter().map(|probe| probe.run(&balance))).await;
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.are_running.store(false, Release);
    }
}

impl Probe {
    pub(crate) fn new(
        origin: usize,
        endpoint: &Arc<Endpoint>,
        check: &HealthCheck,
    ) -> Result<Self, SetupError> {
        let path = check.path.parse::<PathAndQuery>().ok().filter(|_| check.path.starts_with('/'));
        let request = Request::get(path.ok_or(SetupError::HealthCheck)?)
            .header(HOST, host_value(&check.host).or(Err(SetupError::HealthCheck))?)
            .header(USER_AGENT, "phoenix-health-check");
        let (head, ()) = request.body(()).or(Err(SetupError::HealthCheck))?.into_parts();
        let HealthCheck { interval, timeout, .. } = *check;
        Ok(Self { origin, endpoint: endpoint.clone(), head, interval, timeout })
    }

    /// Ends when the site is gone.
    async fn run(&self, balance: &Weak<Balance>) {
        let mut against = 0;
        while let Some(passes) = balance.upgrade().map(|it| it.passes_checks(self.origin)) {
            let answer = timeout(self.timeout, self.ask()).await;
            let passed =
                matches!(answer, Ok(Ok(status)) if status.is_success() || status.is_redirection());
            against = if passed == passes { 0 } else { against + 1 };
            if against == RESULTS_TO_CHANGE
                && let Some(balance) = balance.upgrade()
            {
                against = 0;
                balance.set_passes_checks(self.origin, passed);
            }
            sleep(self.interval).await;
        }
    }

    /// On a new connection, since an origin that accepts none is not well.
    async fn ask(&self) -> Result<StatusCode, Failed> {
        let body = Source::default().start().ok_or(Error::Closed)?;
        let mut watch = body.watch();
        let head = Head::new(&self.head, &body, &self.endpoint)?;
        let timeouts = Timeouts { response: self.timeout, ..Timeouts::default() };
        if self.endpoint.http2 {
            let (link, timer) = (Link::open(&self.endpoint).await?, pin!(sleep(self.timeout)));
            Ok(link.exchange(head.for_http2(body)?, &mut watch, timer, timeouts).await?.status())
        } else {
            let mut connection = Connection::open(&self.endpoint).await?;
            Ok(connection.exchange(&head, body, &mut watch, &timeouts).await?.status())
        }
    }
}
