//! The way of a GET or HEAD that was not a plain hit: look up, else follow whoever is already
//! asking the origin, else ask it.

use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cache::{Demand, Key, Options, Purged, Reuse, Vary};
use clock::Time;
use http::header::{AGE, SET_COOKIE};
use http::request::Parts;
use http::{HeaderName, Response, StatusCode};
use tokio::time::{Instant, timeout_at};

use crate::delivery::Content;
use crate::exchange::{Asking, Exchanged};
use crate::flight::{Outcome, Reader};
use crate::flights::{Joined, Lead};
use crate::record::Found;
use crate::site::{Site, passed};
use crate::status::{Forward, Status};
use crate::tier::Id;
use crate::{Body, Fetch};

/// How long a visitor waits, in all, for the heads of other visitors' replies.
const MAX_WAIT: Duration = Duration::from_secs(10);
/// How often a visitor looks again before asking the origin alone.
const MAX_ROUNDS: usize = 8;
/// A range that starts further than this beyond what has arrived is asked of the origin.
const MAX_RANGE_LEAD: u64 = 4 << 20;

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

/// What came of following a flight.
enum Followed {
    Shared(Found, Status),
    /// The reply is another variant, and shows which headers tell them apart.
    Varies(Vary),
    LookAgain,
    Failed,
    AskAlone,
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
        let flights = &self.site.store.flights;
        let (mut vary, mut deadline, mut round) = (None, None, 0);
        let (stale, forward, lead) = loop {
            round += 1;
            let landings = flights.landings(self.id);
            let (stale, forward) = match self.look_up().await {
                Some((found, Reuse::Fresh)) => return Ok(self.respond(found, Status::Hit)),
                Some((found, Reuse::Stale)) => return Ok(self.respond(found, Status::Stale)),
                Some((found, Reuse::WhileRevalidating)) => {
                    self.revalidate_behind(&found);
                    return Ok(self.respond(found, Status::Stale));
                }
                Some((found, Reuse::Refused)) => (Some(found), Forward::Request),
                Some((found, Reuse::Validate)) => (Some(found), Forward::Stale),
                None => (None, Forward::Miss),
            };
            if self.demand.forbids_origin() {
                // RFC 9111 section 5.2.1.7.
                let mut response = Response::new(Bytes::new().into());
                *response.status_mut() = StatusCode::GATEWAY_TIMEOUT;
                Status::OnlyIfCached.add_to(response.headers_mut());
                return Ok(response);
            }
            if !self.demand.may_collapse() || self.is_unshared() || round > MAX_ROUNDS {
                break (stale, forward, None);
            }
            let id =
                self.flight_id(vary.as_ref().or(stale.as_ref().map(|s| s.record.stored.vary())));
            let reader = match flights.join(id, (round < MAX_ROUNDS).then_some(landings)) {
                Joined::Leading(lead) => break (stale, forward, Some(lead)),
                Joined::Following(reader) => reader,
                Joined::LookAgain => continue,
            };
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + MAX_WAIT);
            let following = Box::pin(timeout_at(deadline, self.follow(id, reader, forward)));
            match (following.await.unwrap_or(Followed::AskAlone), stale) {
                (Followed::Shared(found, status), _) => return Ok(self.respond(found, status)),
                (Followed::Varies(names), _) => vary = Some(names),
                (Followed::LookAgain, _) => {}
                (Followed::Failed, Some(stale)) if self.may_stand_in(&stale) => {
                    return Ok(self.respond(stale, Status::StaleAfterError));
                }
                (Followed::Failed | Followed::AskAlone, stale) => break (stale, forward, None),
            }
        };
        self.forward(stale, forward, lead).await
    }

    async fn follow(&self, id: Id, reader: Reader, forward: Forward) -> Followed {
        let (site, request) = (&self.site, &self.request.headers);
        let came_late = reader.flight.is_announced();
        let (record, stamp, sent) = match reader.flight.outcome().await {
            Outcome::Filling { record, stamp, sent } => (record, stamp, sent),
            Outcome::Validated | Outcome::LeaderVanished => return Followed::LookAgain,
            Outcome::Failed => return Followed::Failed,
            Outcome::Unshared => return Followed::AskAlone,
        };
        if record.space != site.space || record.key != self.key {
            return Followed::AskAlone;
        }
        if !record.matches(&site.space, &self.key, request) {
            return Followed::Varies(record.stored.vary().clone());
        }
        // Whoever was waiting when the head came has as new a reply as the origin could give.
        let freshness = record.stored.freshness();
        let reuse = freshness.reuse(&self.demand, false, if came_late { self.now } else { sent });
        if !freshness.admits(&self.demand) || reuse == Reuse::Refused {
            return Followed::AskAlone;
        }
        if reuse == Reuse::Validate
            || !site.store.stamps.holds(stamp)
            || site.tenant.purges.judge(&record, &self.options) != Purged::No
        {
            site.store.flights.close(id, &reader.flight);
            return Followed::LookAgain;
        }
        let (received, ended) = {
            let window = reader.flight.window();
            (window.received(), window.end == Some(Ok(())))
        };
        let record = if ended { record.with_length(received) } else { record };
        if record.stored.answer(request, &self.demand, self.now).body.start
            > received + MAX_RANGE_LEAD
        {
            return Followed::AskAlone;
        }
        let status = if came_late && ended { Status::Hit } else { Status::Collapsed(forward) };
        Followed::Shared(Found { record, content: Content::Flight(reader) }, status)
    }

    async fn forward(
        self: &Rc<Self>,
        stale: Option<Found>,
        forward: Forward,
        lead: Option<Lead>,
    ) -> Served<B, F> {
        let (found, reply, status) = match self.exchange(Asking::AsVisitor, stale, lead).await? {
            Exchanged::Filling(found, reply) => (found, reply, Status::Stored(forward)),
            Exchanged::Validated(found, reply) => (found, reply, Status::Revalidated(forward)),
            Exchanged::Failed(found) => return Ok(self.respond(found, Status::StaleAfterError)),
            Exchanged::Part(response, lead) => {
                self.ask_behind(None, lead);
                return Ok(passed(response, Status::Passed(forward, None)));
            }
            Exchanged::Passed(response, why) => {
                return Ok(passed(response, Status::Passed(forward, why)));
            }
        };
        let mut response = self.respond(found, status);
        // The cookies are this visitor's, and no stored reply has them.
        for name in [SET_COOKIE, HeaderName::from_static("set-cookie2")] {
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

    fn revalidate_behind(self: &Rc<Self>, stale: &Found) {
        let content = match &stale.content {
            _ if self.demand.forbids_storing() || self.demand.forbids_origin() => return,
            Content::Whole(bytes) => Content::Whole(bytes.clone()),
            Content::Sealed { body, .. } => Content::Sealed { body: body.clone(), first: None },
            Content::Flight(_) => return,
        };
        let id = self.flight_id(Some(stale.record.stored.vary()));
        if let Joined::Leading(lead) = self.site.store.flights.join(id, None) {
            self.ask_behind(Some(Found { record: stale.record.clone(), content }), lead);
        }
    }

    /// Asks for the whole object on behalf of later visitors.
    fn ask_behind(self: &Rc<Self>, stale: Option<Found>, lead: Lead) {
        let Ok(permit) = self.site.tenant.unattended.clone().try_acquire_owned() else {
            return lead.end(Outcome::Unshared);
        };
        let visit = self.clone();
        tokio::task::spawn_local(async move {
            let _ = visit.exchange(Asking::ForWhole, stale, Some(lead)).await;
            drop(permit);
        });
    }

    fn respond(self: &Rc<Self>, found: Found, status: Status) -> Response<Body<F::Body>> {
        let answer = found.record.stored.answer(&self.request.headers, &self.demand, self.now);
        let mut response = Response::new(self.deliver(found, answer.body));
        *response.status_mut() = answer.status;
        *response.headers_mut() = answer.headers;
        status.add_to(response.headers_mut());
        response
    }

    /// Requests with `Authorization` wait only for each other, since their replies tend to differ.
    pub(crate) fn flight_id(&self, vary: Option<&Vary>) -> Id {
        let id = Id { form: self.id.form ^ u32::from(self.demand.is_authorized()), ..self.id };
        vary.map_or(id, |vary| self.site.variant(id, vary, &vary.select(&self.request.headers)))
    }

    pub(crate) fn is_unshared(&self) -> bool {
        self.site.store.flights.is_unshared(self.flight_id(None), self.now)
    }
}
