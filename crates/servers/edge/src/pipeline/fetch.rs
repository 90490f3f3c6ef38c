//! The step between the cache and the origin.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::Either;
use http::request::Parts;
use http::{HeaderValue, Request, Response, StatusCode};
use http_body::Body;
use http_body_util::BodyExt;
use store::Fetch;

use super::Outcome;
use super::course::Route;
use crate::connection::{Connection, Content, Tunnel};
use crate::firewall::Inspection;
use crate::metrics::Tally;
use crate::refusal::{CACHE_STATUS, Refusal};
use crate::tenant::Tenant;
use crate::upload::Upload;
use crate::worker::Worker;
use crate::{demo, head, origins};

/// The cache may keep it after the visitor has gone, so it does not hold the connection.
pub(super) struct ToOrigin {
    worker: Rc<Worker>,
    tenant: Arc<Tenant>,
    tally: Arc<Tally>,
    route: Route,
    inspection: Cell<Option<Box<Inspection>>>,
    /// Whether the firewall must see each response.
    screened: bool,
}

impl ToOrigin {
    pub(super) fn new(
        connection: &Connection,
        tenant: Arc<Tenant>,
        route: Route,
        inspection: Option<Box<Inspection>>,
    ) -> Result<Self, Refusal> {
        let tally = connection.visit().ok_or(Refusal::Misdirected)?.tally.clone();
        let screened = inspection.as_ref().is_some_and(|inspection| inspection.wants_response());
        let (worker, inspection) =
            (connection.worker.clone(), Cell::new(inspection.filter(|_| screened)));
        Ok(Self { worker, tenant, tally, route, inspection, screened })
    }

    pub(super) async fn open_websocket(self, request: Request<Upload>) -> Outcome {
        let (mut request, body) = request.into_parts();
        head::add_websocket(&mut request.headers);
        let mut response = self.send(&request, body).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            head::add_websocket(response.headers_mut());
        }
        response
            .headers_mut()
            .append(CACHE_STATUS, HeaderValue::from_static("phoenix; fwd=bypass"));
        Ok(response)
    }

    /// What only some sites need is boxed, since a future is copied whole however little of it runs.
    fn send<'a>(&'a self, request: &'a Parts, body: Upload) -> impl Future<Output = Outcome> {
        match self.screened {
            false => Either::Left(self.ask(request, body)),
            true => Either::Right(Box::pin(self.ask_and_screen(request, body))),
        }
    }

    async fn ask_and_screen(&self, request: &Parts, body: Upload) -> Outcome {
        // The cache may ask more than once, but only for a request with no body.
        let inspection = self.inspection.take().ok_or(Refusal::Busy)?;
        self.inspection.set(body.is_end_stream().then(|| inspection.spare()));
        inspection.screen_response(self.ask(request, body).await?).await
    }

    async fn ask(&self, request: &Parts, body: Upload) -> Outcome {
        let Some(upstream) = self.tenant.upstream(self.route.rule) else {
            let page = Box::pin(demo::respond(request, body, self.worker.edge.simulated));
            return Ok(page.await?.map(Content::Whole));
        };
        let asked = Instant::now();
        let sent = upstream.forward(request, body, origins::timeouts(&self.route.timeouts)).await;
        let failed = sent.as_ref().is_err_and(|error| error.status().is_server_error());
        self.tally.origin_request(asked.elapsed(), !failed);

        let (mut head, body) = sent?.into_parts();
        head::drop_hop_by_hop(&mut head.headers);
        let content = if head.status == StatusCode::SWITCHING_PROTOCOLS {
            let origin = body.into_tunnel().filter(|_| self.route.websocket);
            let origin = Box::new(origin.ok_or(outbound::Error::Malformed)?);
            Content::Tunnel(Box::new(Tunnel { origin, idle: self.route.timeouts.idle.0 }))
        } else {
            body.into_whole()
                .map_or_else(|body| Content::stream(body.map_err(Into::into)), Content::Whole)
        };
        Ok(Response::from_parts(head, content))
    }
}

impl Fetch<Upload> for ToOrigin {
    type Body = Content;
    type Error = Refusal;

    /// Compression comes before the cache, so that each form is made once.
    fn fetch<'a>(
        &'a self,
        request: &'a Parts,
        body: Option<Upload>,
    ) -> impl Future<Output = Outcome> {
        let body = body.unwrap_or_default();
        let Some(form) = self.route.form else { return Either::Left(self.send(request, body)) };
        let mut request = request.clone();
        let compression = form.prepare(&mut request);
        Either::Right(Box::pin(async move {
            Ok(compression.apply(self.send(&request, body).await?, &self.worker.encoders))
        }))
    }

    fn allows_stale(refusal: &Refusal) -> bool {
        matches!(refusal, Refusal::Origin(error) if error.status().is_server_error())
    }
}
