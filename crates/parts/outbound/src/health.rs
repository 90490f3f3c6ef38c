//! Active health checks.

use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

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

pub(crate) struct Probe {
    origin: usize,
    endpoint: Arc<Endpoint>,
    head: Parts,
    interval: Duration,
    timeout: Duration,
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
    pub(crate) async fn run(self, balance: Weak<Balance>) {
        let (mut passes, mut against) = (true, 0);
        while balance.strong_count() > 0 {
            let answer = timeout(self.timeout, self.ask()).await;
            let passed =
                matches!(answer, Ok(Ok(status)) if status.is_success() || status.is_redirection());
            against = if passed == passes { 0 } else { against + 1 };
            if against == RESULTS_TO_CHANGE
                && let Some(balance) = balance.upgrade()
            {
                (passes, against) = (passed, 0);
                balance.set_passes_checks(self.origin, passes);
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
