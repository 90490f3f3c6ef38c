//! The way of a request, in order.
//!
//! By now `accept.rs` has let the connection in, and `tls/` has found its site by SNI and shaken
//! hands. [`answer`] goes on from there. A hit ends inside it, with no task, timer or future.

mod challenge;
mod course;
mod fetch;
mod reply;
mod screen;

use std::future::{Ready, ready};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use clock::Time;
use course::Course;
use fetch::ToOrigin;
use futures_util::FutureExt;
use futures_util::future::{Either, LocalBoxFuture};
use http::{Request, Response};
use http_body::Body;
use reply::Reply;
use site::rules::{Answer, Plan, Visit};

use crate::accept::Door;
use crate::connection::{Connection, Content, Outgoing};
use crate::firewall::Inspection;
use crate::incoming::Incoming;
use crate::refusal::Refusal;
use crate::sites::Sites;
use crate::tenant::Tenant;
use crate::upload::Upload;
use crate::{evidence, head, redirect};

type Outcome = Result<Response<Content>, Refusal>;

enum Progress {
    Answered(Response<Content>),
    Waiting(LocalBoxFuture<'static, Outcome>),
}

pub(crate) fn answer(
    connection: &Rc<Connection>,
    request: Request<hyper::body::Incoming>,
) -> Either<Ready<Response<Outgoing>>, LocalBoxFuture<'static, Response<Outgoing>>> {
    let request = Incoming::wrap(request);
    let mut reply = Reply::to(&request, connection);
    let progress = match connection.door {
        Door::Tls => admit(connection, request, &mut reply),
        Door::Plain => send_to_https(connection, request),
    };
    // 10. The response gets the owner's headers and error pages, and is counted and logged.
    match progress {
        Ok(Progress::Answered(response)) => Either::Left(ready(reply.send(Ok(response)))),
        Err(refusal) => Either::Left(ready(reply.send(Err(refusal)))),
        Ok(Progress::Waiting(outcome)) => {
            Either::Right(Box::pin(async { reply.send(outcome.await) }))
        }
    }
}

fn admit(
    connection: &Rc<Connection>,
    mut request: Request<Incoming>,
    reply: &mut Reply,
) -> Result<Progress, Refusal> {
    let worker = &connection.worker;
    let (sites, settings, floods) = (worker.sites(), worker.settings(), &worker.edge.floods);

    // 1. The head is sound, and says one thing only.
    let wishes = head::vet(&mut request, settings.limits.head.as_usize());
    reply.begin_log(&sites, &request);
    let wishes = wishes?;

    // 2. Its host belongs to the site that the handshake was for, as that site is now.
    let tenant = find_tenant(&sites, connection, &mut request)?;

    // 3. The site's lease still runs.
    let now = worker.edge.clock.spend().ok().filter(|&now| tenant.is_leased(now));
    let now = now.ok_or(Refusal::Unleased)?;

    // If the operator allows it, a visitor may ask where this connection ends.
    if evidence::is_asked(&request, worker) {
        return Ok(Progress::Waiting(evidence::answer(connection, tenant, &request, now)));
    }

    // A CA comes here if something in front of the edge redirects port 80.
    if let Some(proof) = challenge::answer(tenant, &request) {
        return Ok(proof);
    }

    // 4. The operator's limits and the owner's rates allow it, and no rule answers it.
    let visit = Visit {
        host: head::host(head::authority(&request)),
        path: request.uri().path(),
        query: request.uri().query(),
        method: request.method(),
        headers: request.headers(),
        client: connection.client(),
    };
    let mut plan = Plan::new(&tenant.site.content, &visit);
    reply.follow(tenant, &mut plan);
    floods.admit_request(connection.limited(), &tenant.id, &settings.limits, now)?;
    course::keep_rates(&plan, &tenant.id, visit.client, &floods.meter, now)?;
    match plan.answer.take() {
        Some(Answer::Deny(status)) => return Err(Refusal::Denied(status)),
        Some(Answer::AmbiguousPath) => return Err(Refusal::AmbiguousPath),
        Some(Answer::Redirect(status, location)) => {
            return Ok(Progress::Answered(redirect::to(location, status).map(Content::Whole)));
        }
        None => {}
    }

    // 5. Its body, which has not been read yet, is held to its size and time.
    let (parts, body) = request.into_parts();
    let body = Upload::new(body, plan.limits.max_body.0, connection)?;
    let request = Request::from_parts(parts, body);
    let course = Course::new(tenant, plan, &request, wishes);

    // 6. The site's firewall lets it through, whether it will be a hit or a miss. The firewall sees
    // the origin's response too, in `fetch.rs`, before the cache does.
    screen::screen(connection, tenant, request, course, now)
}

fn obtain(
    connection: &Connection,
    tenant: &Arc<Tenant>,
    mut request: Request<Upload>,
    course: Course,
    now: Time,
    inspection: Option<Box<Inspection>>,
) -> Result<Progress, Refusal> {
    let Course { cache: options, edits, route } = course;
    let prepare = |request: &mut Request<Upload>| {
        connection.forwarding.add_to(request, connection.client(), &tenant.mark)?;
        edits.apply(request.headers_mut());
        Ok::<_, Refusal>(())
    };

    // 7. The cache may have the answer in memory. It must not go by a field that a rule changes.
    if !edits.is_empty() {
        prepare(&mut request)?;
    }
    if request.body().is_end_stream()
        && !route.websocket
        && let Some(hit) = tenant.cache.hit(&request, &options, now)
    {
        return Ok(Progress::Answered(hit.map(Content::Whole)));
    }
    if edits.is_empty() {
        prepare(&mut request)?;
    }

    // 8. If not, it has to wait, and only so many may.
    let worker = &connection.worker;
    let limits = &worker.settings().limits;
    let place =
        worker.edge.floods.admit_waiting(connection.limited(), &tenant.usage.waiting, limits)?;

    // 9. The cache looks further, asks the origin if it must, and stores and streams at once.
    let origin = ToOrigin::new(connection, tenant.clone(), route, inspection)?;
    if route.websocket {
        let opening = origin.open_websocket(request);
        return Ok(Progress::Waiting(Box::pin(opening.inspect(|_| drop(place)))));
    }
    let serving = tenant.cache.serve(request, &options, now, origin).map(|response| {
        drop(place);
        Ok(response?.map(|body| body.into_passed().unwrap_or_else(Content::stream)))
    });
    Ok(Progress::Waiting(Box::pin(serving)))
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

/// The host can read plain HTTP, so nothing of a site is served on it, and no rule applies.
fn send_to_https(
    connection: &Connection,
    mut request: Request<Incoming>,
) -> Result<Progress, Refusal> {
    let worker = &connection.worker;
    let (sites, settings) = (worker.sites(), worker.settings());
    head::vet(&mut request, settings.limits.head.as_usize())?;
    let tenant = sites.find(head::host(head::authority(&request)));
    let tenant = tenant
        .filter(|tenant| tenant.is_leased(worker.edge.clock.now()))
        .ok_or(Refusal::UnknownHost)?;
    let port = settings.public_port.map_or(worker.edge.https_port, u16::from);
    challenge::answer_or(connection, tenant, &request, redirect::to_https(&request, port)?)
}
