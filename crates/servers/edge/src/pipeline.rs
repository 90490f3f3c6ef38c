//! The way of a request, in order.
//!
//! By now `accept.rs` has let the connection in, and `tls/` has found its site by SNI and shaken
//! hands. [`answer`] goes on from there. A hit ends inside it, with no task, timer or future.

use std::future::{Ready, ready};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use clock::Time;
use futures_util::future::{Either, LocalBoxFuture};
use http::header::{CONNECTION, DATE};
use http::{HeaderValue, Method, Request, Response, StatusCode, Version};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use store::{Fetch, Options};

use crate::connection::{Connection, Content, Exchange, Outgoing};
use crate::refusal::{self, Refusal};
use crate::sites::Sites;
use crate::tenant::Tenant;
use crate::upload::Upload;
use crate::worker::Worker;
use crate::{demo, evidence, head, origins};

type Outcome = Result<Response<Content>, Refusal>;
type Answer = Either<Ready<Response<Outgoing>>, LocalBoxFuture<'static, Response<Outgoing>>>;

enum Progress {
    Answered(Response<Content>),
    Waiting(LocalBoxFuture<'static, Outcome>),
}

pub(crate) fn answer(connection: &Rc<Connection>, request: Request<Incoming>) -> Answer {
    let reply = Reply::to(&request, connection);
    match begin(connection, request) {
        Ok(Progress::Answered(response)) => Either::Left(ready(reply.send(Ok(response)))),
        Err(refusal) => Either::Left(ready(reply.send(Err(refusal)))),
        Ok(Progress::Waiting(outcome)) => {
            Either::Right(Box::pin(async { reply.send(outcome.await) }))
        }
    }
}

fn begin(connection: &Connection, mut request: Request<Incoming>) -> Result<Progress, Refusal> {
    let worker = &connection.worker;

    // 1. The head is sound, and says one thing only.
    head::vet(&mut request, worker.settings().limits.head.as_usize())?;

    // 2. Its host belongs to the site that the handshake was for, as that site is now.
    let sites = worker.sites();
    let tenant = find_tenant(&sites, connection, &mut request)?;

    // 3. The site's lease still runs.
    let now = worker.edge.clock.spend().ok().filter(|&now| tenant.is_leased(now));
    let now = now.ok_or(Refusal::Unleased)?;

    // If the operator allows it, a visitor may ask where this connection ends.
    if evidence::is_asked(&request, worker) {
        return Ok(Progress::Waiting(evidence::answer(connection, tenant, &request, now)));
    }

    // 4. The cache may have the answer in memory.
    let options = Options::default();
    if request.body().is_end_stream()
        && let Some(hit) = tenant.cache.hit(&request, &options, now)
    {
        return Ok(Progress::Answered(hit.map(Content::Whole)));
    }

    // 5. If not, the request is made ready for the origin, and the cache decides whether it goes.
    let (parts, body) = request.into_parts();
    let body = Upload::new(body, tenant.site.content.limits.max_body.0, connection)?;
    let mut request = Request::from_parts(parts, body);
    head::add_forwarding(&mut request, connection.client, &tenant.mark)?;
    let origin = ToOrigin { worker: worker.clone(), tenant: tenant.clone() };
    Ok(Progress::Waiting(Box::pin(through_cache(request, options, now, origin))))
}

fn find_tenant<'a>(
    sites: &'a Sites,
    connection: &Connection,
    request: &mut Request<Incoming>,
) -> Result<&'a Arc<Tenant>, Refusal> {
    let visit = connection.visit().ok_or(Refusal::Misdirected)?;
    let authority = head::authority(request);
    let host = head::host(authority);
    if let Some(tenant) = sites.find(host) {
        return if tenant.id == visit.site { Ok(tenant) } else { Err(Refusal::Misdirected) };
    }
    // A visitor who came by address gets the site's first name, so that rules, purges and the
    // origin only ever see names that the owner listed.
    let by_address = host.is_empty() || (!visit.named && host.parse::<IpAddr>().is_ok());
    let tenant = sites.get(&visit.site).filter(|_| by_address).ok_or(Refusal::Misdirected)?;
    let mut names = tenant.site.content.domains.iter();
    let name = names.find(|name| name.wildcard_parent().is_none()).ok_or(Refusal::Misdirected)?;
    let port = authority.rsplit_once(':').and_then(|(_, port)| port.parse().ok());
    head::set_authority(request, &site::Address { host: name.clone(), port }.to_string())?;
    Ok(tenant)
}

async fn through_cache(
    request: Request<Upload>,
    options: Options,
    now: Time,
    origin: ToOrigin,
) -> Outcome {
    let tenant = origin.tenant.clone();
    Ok(tenant.cache.serve(request, &options, now, origin).await?.map(Content::stream))
}

/// 6. The origin, if the cache asks for it. What it sends is stored and streamed at once.
struct ToOrigin {
    worker: Rc<Worker>,
    tenant: Arc<Tenant>,
}

impl Fetch<Upload> for ToOrigin {
    type Body = Content;
    type Error = Refusal;

    async fn fetch(&self, request: Request<Option<Upload>>) -> Outcome {
        let request = request.map(Option::unwrap_or_default);
        let Some(upstream) = self.tenant.origins.upstream() else {
            return Ok(demo::respond(request, self.worker.edge.simulated)
                .await?
                .map(Content::Whole));
        };
        let timeouts = origins::timeouts(&self.tenant.site.content.limits.timeouts);
        let mut response = upstream.send(request, timeouts).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            return Err(outbound::Error::Malformed.into());
        }
        head::drop_hop_by_hop(response.headers_mut());
        Ok(response.map(|body| Content::stream(body.map_err(Into::into))))
    }

    fn allows_stale(refusal: &Refusal) -> bool {
        matches!(refusal, Refusal::Origin(error) if error.status().is_server_error())
    }
}

/// 7. Every response leaves this way: hit, miss or refusal.
struct Reply {
    exchange: Exchange,
    version: Version,
    head_only: bool,
}

impl Reply {
    fn to(request: &Request<Incoming>, connection: &Rc<Connection>) -> Self {
        if !request.body().is_end_stream() {
            connection.linger();
        }
        let head_only = request.method() == Method::HEAD;
        Self { exchange: Exchange::begin(connection), version: request.version(), head_only }
    }

    fn send(self, outcome: Outcome) -> Response<Outgoing> {
        let connection = self.exchange.connection();
        let worker = &connection.worker;
        let last =
            worker.draining().is_some() || outcome.as_ref().is_err_and(Refusal::ends_connection);
        let mut response = outcome.unwrap_or_else(|refusal| refusal.response().map(Content::Whole));
        *response.version_mut() = Version::HTTP_11;
        let headers = response.headers_mut();
        headers.entry(DATE).or_insert_with(|| refusal::date(worker.edge.clock.now()));
        if last && self.version != Version::HTTP_2 {
            headers.insert(CONNECTION, HeaderValue::from_static("close"));
            connection.linger();
        }
        let bodiless = self.head_only
            || matches!(response.status(), StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
        response.map(|content| self.exchange.send(if bodiless { Content::EMPTY } else { content }))
    }
}
