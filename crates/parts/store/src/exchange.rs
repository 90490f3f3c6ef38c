//! One request to the origin, and what its reply does to the cache (RFC 9111 section 4.3).

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use cache::{ContentRange, Demand, Freshness, Purged, Reuse, Stored, Unstorable};
use http::header::{CONTENT_LENGTH, CONTENT_RANGE, TRANSFER_ENCODING};
use http::response::Parts;
use http::{HeaderMap, Method, Response, StatusCode, request};

use crate::Fetch;
use crate::delivery::Content;
use crate::fill::Fill;
use crate::flight::{Flight, Outcome};
use crate::flights::Lead;
use crate::record::{Found, Record};
use crate::stamps::Stamp;
use crate::visit::Visit;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Asking {
    /// With the visitor's method and range.
    AsVisitor,
    ForWhole,
}

pub(crate) enum Exchanged<O> {
    /// The reply is being stored as it arrives.
    Filling(Found, Parts),
    /// The origin confirmed the stored reply.
    Validated(Found, Parts),
    /// The origin failed, and the stored reply stands in.
    Failed(Found),
    /// A range of an object that is worth fetching whole, which followers still wait for.
    Part(Response<O>, Lead),
    Passed(Response<O>, Option<Unstorable>),
}

/// The state of things when the origin was asked, by which later purges and POSTs catch the reply.
#[derive(Clone, Copy)]
struct Asked {
    purge: u64,
    stamp: Stamp,
}

impl<B: 'static, F: Fetch<B>> Visit<B, F> {
    pub(crate) async fn exchange(
        &self,
        asking: Asking,
        mut stale: Option<Found>,
        lead: Option<Lead>,
    ) -> Result<Exchanged<F::Body>, F::Error> {
        // Most requests go on as they came, and are not copied.
        let mut changed = (asking == Asking::ForWhole).then(|| self.request_for_whole());
        let is_head = changed.is_none() && self.request.method == Method::HEAD;
        let copy = || Box::new(self.request.clone());
        let validating = stale.as_ref().is_some_and(|stale| {
            stale.record.stored.add_validators(&mut changed.get_or_insert_with(copy).headers)
        });
        // A 304 would leave nothing to store. Where nothing is stored anyway, it saves a body.
        if stale.is_none() && !is_head && self.demand.is_selective() && !self.is_unshared() {
            Demand::remove_validators(&mut changed.get_or_insert_with(copy).headers);
        }
        let site = &self.site;
        let asked = Asked {
            purge: site.tenant.purges.latest(),
            stamp: site.store.stamps.read(self.id.url),
        };

        let fetched = self.fetch.fetch(changed.as_deref().unwrap_or(&self.request), None).await;
        // RFC 5861 section 4.
        let failed = match &fetched {
            Ok(response) => matches!(response.status().as_u16(), 500 | 502..=504),
            Err(error) => F::allows_stale(error),
        };
        let unshared = if failed { Outcome::Failed } else { Outcome::Unshared };
        if let Some(stale) = stale.take_if(|stale| failed && self.may_stand_in(stale)) {
            end(lead, unshared);
            return Ok(Exchanged::Failed(stale));
        }
        let (mut reply, body) = match fetched {
            Ok(response) => response.into_parts(),
            Err(error) => {
                end(lead, unshared);
                return Err(error);
            }
        };
        if let Some(stale) =
            stale.take_if(|_| validating && reply.status == StatusCode::NOT_MODIFIED)
        {
            let found = Box::pin(self.freshen(stale, &reply.headers, asked, lead)).await;
            return Ok(Exchanged::Validated(found, reply));
        }

        // A part is judged as its whole would be. Players ask for the whole as `bytes=0-`.
        let part = (reply.status == StatusCode::PARTIAL_CONTENT)
            .then(|| ContentRange::of(&reply.headers))
            .flatten();
        let status = if part.is_some() { StatusCode::OK } else { reply.status };
        let length = part.as_ref().map(|part| part.total).or_else(|| length_of(&reply, &body));
        let is_whole = part.is_none_or(|part| part.part == (0..part.total));
        let judged = self.judge(status, &reply.headers).and_then(|freshness| {
            let fits = length.unwrap_or(0) <= site.store.largest_object();
            if fits { Ok(freshness) } else { Err(Unstorable::TooLarge) }
        });
        let shareable = self.note_whether_shared(judged, reply.status);
        if let (Ok(freshness), true, false) = (judged, is_whole, is_head) {
            if status != reply.status {
                reply.headers.remove(CONTENT_RANGE);
            }
            let serial = u64::from_le_bytes(secret::random());
            let stored =
                Stored::new(status, &reply.headers, length, freshness, &self.options, self.now);
            let found = self.fill(self.record(stored, serial, asked), asked, lead, body);
            return Ok(Exchanged::Filling(found, reply));
        }

        // Section 4.3.3. A visitor cannot evict a fresh reply by asking for a private one.
        let why = judged.err();
        if let Some(stale) = stale
            && !failed
            && !why.is_some_and(|why| why.is_personal() || why == Unstorable::Status)
            && !self.is_fresh(&stale.record)
        {
            site.discard(&stale.record);
        }
        let response = Response::from_parts(reply, body);
        match lead {
            Some(lead) if shareable && asking == Asking::AsVisitor => {
                Ok(Exchanged::Part(response, lead))
            }
            lead => {
                end(lead, unshared);
                Ok(Exchanged::Passed(response, why))
            }
        }
    }

    pub(crate) fn request_for_whole(&self) -> Box<request::Parts> {
        let mut request = Box::new(self.request.clone());
        request.method = Method::GET;
        Demand::remove_validators(&mut request.headers);
        Demand::remove_range(&mut request.headers);
        request
    }

    pub(crate) fn may_stand_in(&self, stale: &Found) -> bool {
        stale.record.stored.freshness().stands_in(&self.demand, self.now)
            && self.site.tenant.purges.judge(&stale.record, &self.options) != Purged::Hard
    }

    fn fill(&self, record: Arc<Record>, asked: Asked, lead: Option<Lead>, body: F::Body) -> Found {
        let flight = match &lead {
            Some(lead) => lead.flight.clone(),
            None => Flight::new(self.site.store.budget.charge(0)),
        };
        let reader = flight.reader().expect("a flight is whole before its fill starts");
        flight.announce(Outcome::Filling {
            record: record.clone(),
            stamp: asked.stamp,
            sent: self.now,
        });
        Fill::start(self.site.clone(), record.clone(), asked.stamp, flight, lead, body);
        Found { record, content: Content::Flight(reader) }
    }

    /// Section 4.3.4.
    async fn freshen(
        &self,
        stale: Found,
        not_modified: &HeaderMap,
        asked: Asked,
        lead: Option<Lead>,
    ) -> Found {
        let (site, old) = (&self.site, &stale.record.stored);
        let headers = old.updated(not_modified);
        let judged = self.judge(old.status(), &headers);
        let freshness = judged.unwrap_or(Freshness::spent(self.now));
        let stored =
            Stored::new(old.status(), &headers, old.length(), freshness, &self.options, self.now);
        let record = self.record(stored, stale.record.serial, asked);
        let shareable = self.note_whether_shared(judged, old.status());
        // A hard purge that came while this visitor waited must not be undone by a 304.
        let purged = site.tenant.purges.judge(&stale.record, &self.options) == Purged::Hard;
        match judged {
            Ok(_) if !purged => {
                if record.stored.vary() != old.vary() {
                    site.discard(&stale.record);
                }
                if let Content::Whole(body) = &stale.content {
                    site.renew(record.clone(), body, asked.stamp);
                }
                // A reply that is validated for each request gains nothing from a newer head.
                if let Some((disk, keys)) = site.disk().filter(|_| shareable) {
                    disk.refresh(keys, record.clone()).await;
                }
            }
            Err(why) if why.is_personal() => {}
            _ => site.discard(&stale.record),
        }
        end(lead, if shareable { Outcome::Validated } else { Outcome::Unshared });
        Found { record, ..stale }
    }

    /// Remembers whether later requests for this URL gain from waiting for each other.
    fn note_whether_shared(
        &self,
        judged: Result<Freshness, Unstorable>,
        status: StatusCode,
    ) -> bool {
        let shareable = judged.is_ok_and(|freshness| freshness.is_current(self.now));
        // An error passes, and it is when an origin recovers that it most needs collapsing.
        let telling = !status.is_server_error()
            && status != StatusCode::NOT_MODIFIED
            && !matches!(judged, Err(Unstorable::Status | Unstorable::RequestNoStore));
        if shareable || telling {
            self.site.store.flights.set_unshared(self.flight_id(None), !shareable, self.now);
        }
        shareable
    }

    fn is_fresh(&self, record: &Record) -> bool {
        let outdated = self.site.tenant.purges.judge(record, &self.options) != Purged::No;
        record.stored.freshness().reuse(&Demand::default(), outdated, self.now) == Reuse::Fresh
    }

    fn judge(&self, status: StatusCode, reply: &HeaderMap) -> Result<Freshness, Unstorable> {
        Freshness::judge(
            &self.request.headers,
            &self.demand,
            status,
            reply,
            &self.options,
            self.now,
        )
    }

    fn record(&self, stored: Stored, serial: u64, asked: Asked) -> Arc<Record> {
        Arc::new(Record {
            space: self.site.space,
            key: self.key.clone(),
            selector: stored.vary().select(&self.request.headers).into(),
            stored,
            serial,
            purge: asked.purge,
            cleared: AtomicU64::new(0),
        })
    }
}

fn end(lead: Option<Lead>, outcome: Outcome) {
    if let Some(lead) = lead {
        lead.end(outcome);
    }
}

pub(crate) fn length_of(reply: &Parts, body: &impl http_body::Body) -> Option<u64> {
    let stated = reply
        .headers
        .get(CONTENT_LENGTH)
        .filter(|_| !reply.headers.contains_key(TRANSFER_ENCODING));
    let stated = stated.and_then(|length| length.to_str().ok()?.parse().ok());
    if reply.status == StatusCode::NO_CONTENT {
        Some(0)
    } else {
        stated.or(body.size_hint().exact())
    }
}
