//! The way of a GET or HEAD that was not a plain hit: look up, else ask the origin.

use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use cache::{Demand, Key, Options, Purged, Reuse};
use clock::Time;
use http::header::{AGE, SET_COOKIE};
use http::request::Parts;
use http::{Response, StatusCode};

use crate::delivery::Content;
use crate::exchange::Exchanged;
use crate::record::Found;
use crate::site::{Site, passed};
use crate::status::{Forward, Status};
use crate::tier::Id;
use crate::{Body, Fetch};

/// One visitor's request. Tasks that outlive the call share it.
pub(crate) struct Visit<B, F> {
    pub(crate) site: Arc<Site>,
    pub(crate) request: Parts,
    pub(crate) demand: Demand,
    pub(crate) options: Options,
    pub(crate) key: Key,
    pub(crate) id: Id,
    pub(crate) now: Time,
    pub(crate) fetch: F,
    body: PhantomData<fn(B)>,
}

type Served<B, F> = Result<Response<Body<<F as Fetch<B>>::Body>>, <F as Fetch<B>>::Error>;

impl<B: 'static, F: Fetch<B>> Visit<B, F> {
    pub(crate) fn new(
        site: Arc<Site>,
        request: Parts,
        demand: Demand,
        options: &Options,
        now: Time,
        fetch: F,
    ) -> Rc<Self> {
        let key = Key::new(&request.uri, &request.headers, options);
        let (id, options) = (site.id(&key), options.clone());
        Rc::new(Self { site, request, demand, options, key, id, now, fetch, body: PhantomData })
    }

    pub(crate) async fn serve(self: Rc<Self>) -> Served<B, F> {
        let (stale, forward) = match self.look_up() {
            Some((found, Reuse::Fresh)) => return Ok(self.respond(found, Status::Hit)),
            Some((found, Reuse::Stale)) => return Ok(self.respond(found, Status::Stale)),
            Some((found, Reuse::Refused)) => (Some(found), Forward::Request),
            Some((found, _)) => (Some(found), Forward::Stale),
            None => (None, Forward::Miss),
        };
        if self.demand.forbids_origin() {
            // RFC 9111 section 5.2.1.7.
            let mut response = Response::new(Bytes::new().into());
            *response.status_mut() = StatusCode::GATEWAY_TIMEOUT;
            Status::OnlyIfCached.add_to(response.headers_mut());
            return Ok(response);
        }
        self.forward(stale, forward).await
    }

    fn look_up(&self) -> Option<(Found, Reuse)> {
        let entry = self.site.in_memory(self.id, &self.key, &self.request.headers)?;
        let found =
            Found { record: entry.record.clone(), content: Content::Whole(entry.body.clone()) };
        let purged = self.site.tenant.purges.judge(&found.record, &self.options);
        let freshness = found.record.stored.freshness();
        let reuse = freshness.reuse(&self.demand, purged == Purged::Soft, self.now);
        (purged != Purged::Hard && freshness.admits(&self.demand)).then_some((found, reuse))
    }

    async fn forward(self: &Rc<Self>, stale: Option<Found>, forward: Forward) -> Served<B, F> {
        let (found, reply, status) = match self.exchange(stale).await? {
            Exchanged::Filling(found, reply) => (found, reply, Status::Stored(forward)),
            Exchanged::Validated(found, reply) => (found, reply, Status::Revalidated(forward)),
            Exchanged::Failed(found) => return Ok(self.respond(found, Status::StaleAfterError)),
            Exchanged::Passed(response, why) => {
                return Ok(passed(response, Status::Passed(forward, why)));
            }
        };
        let mut response = self.respond(found, status);
        // The cookies are this visitor's, and no stored reply has them.
        for name in [SET_COOKIE, const { http::HeaderName::from_static("set-cookie2") }] {
            for cookie in reply.headers.get_all(&name) {
                response.headers_mut().append(&name, cookie.clone());
            }
        }
        // RFC 9111 section 5.1: Age says that the origin was not asked.
        if !reply.headers.contains_key(AGE) {
            response.headers_mut().remove(AGE);
        }
        *response.extensions_mut() = reply.extensions;
        Ok(response)
    }

    fn respond(self: &Rc<Self>, found: Found, status: Status) -> Response<Body<F::Body>> {
        let answer = found.record.stored.answer(&self.request.headers, &self.demand, self.now);
        let mut response = Response::new(self.deliver(found, answer.body));
        *response.status_mut() = answer.status;
        *response.headers_mut() = answer.headers;
        status.add_to(response.headers_mut());
        response
    }
}
