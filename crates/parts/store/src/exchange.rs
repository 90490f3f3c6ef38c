//! One request to the origin, and what its reply does to the cache (RFC 9111 section 4.3).

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use cache::{Demand, Failure, Freshness, Purged, Stored, Unstorable};
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::response::Parts;
use http::{HeaderMap, Request, Response, StatusCode};

use crate::Fetch;
use crate::delivery::Content;
use crate::fill::Fill;
use crate::record::{Found, Record};
use crate::visit::Visit;

pub(crate) enum Exchanged<O> {
    /// The reply is being stored as it arrives.
    Filling(Found, Parts),
    /// The origin confirmed the stored reply.
    Validated(Found, Parts),
    /// The origin failed, and the stored reply stands in.
    Failed(Found),
    Passed(Response<O>, Option<Unstorable>),
}

impl<B: 'static, F: Fetch<B>> Visit<B, F> {
    pub(crate) async fn exchange(
        &self,
        mut stale: Option<Found>,
    ) -> Result<Exchanged<F::Body>, F::Error> {
        let site = &self.site;
        let mut request = Request::from_parts(self.request.clone(), None);
        let validating = match &stale {
            Some(stale) => stale.record.stored.add_validators(request.headers_mut()),
            None if self.demand.is_head() => false,
            None => {
                Demand::remove_validators(request.headers_mut());
                false
            }
        };
        let (purge, stamp) = (site.tenant.purges.latest(), site.store.stamps.read(self.id.url));

        let fetched = self.fetch.fetch(request).await;
        let failure = match &fetched {
            Ok(response) => Failure::of(response.status()),
            Err(error) => F::allows_stale(error).then_some(Failure::Unreachable),
        };
        if let Some(stale) =
            stale.take_if(|stale| failure.is_some_and(|f| self.may_stand_in(stale, f)))
        {
            return Ok(Exchanged::Failed(stale));
        }
        let (reply, body) = fetched?.into_parts();

        if let Some(stale) =
            stale.take_if(|_| validating && reply.status == StatusCode::NOT_MODIFIED)
        {
            let old = &stale.record.stored;
            let headers = old.updated(&reply.headers);
            let judged = self.judge(old.status(), &headers);
            let freshness = judged.unwrap_or(Freshness::spent(self.now));
            let record = self.record(old.status(), &headers, old.length(), freshness, purge);
            match (judged, &stale.content) {
                (Ok(_), Content::Whole(body)) => site.keep(record.clone(), body.clone(), stamp),
                (Err(why), _) if why.is_personal() => {}
                _ => site.discard(&stale.record),
            }
            return Ok(Exchanged::Validated(Found { record, ..stale }, reply));
        }

        let judged = self.judge(reply.status, &reply.headers);
        let length = length_of(&reply, &body);
        let why = match judged {
            Ok(_) if self.demand.is_head() => None,
            Ok(_) if length.is_some_and(|length| length > site.store.budget.largest_object()) => {
                Some(Unstorable::TooLarge)
            }
            Ok(freshness) => {
                let record = self.record(reply.status, &reply.headers, length, freshness, purge);
                let reader = Fill::start(site.clone(), record.clone(), stamp, body);
                return Ok(Exchanged::Filling(
                    Found { record, content: Content::Flight(reader) },
                    reply,
                ));
            }
            Err(why) => Some(why),
        };
        // Section 4.3.3. A visitor cannot evict a fresh reply by asking for a private one.
        if let Some(stale) = stale
            && failure.is_none()
            && !why.is_some_and(Unstorable::is_personal)
            && (why.is_none() || !self.is_fresh(&stale.record))
        {
            site.discard(&stale.record);
        }
        Ok(Exchanged::Passed(Response::from_parts(reply, body), why))
    }

    pub(crate) fn may_stand_in(&self, stale: &Found, failure: Failure) -> bool {
        stale.record.stored.freshness().stands_in(&self.demand, failure, self.now)
            && self.site.tenant.purges.judge(&stale.record, &self.options) != Purged::Hard
    }

    fn is_fresh(&self, record: &Record) -> bool {
        let outdated = self.site.tenant.purges.judge(record, &self.options) != Purged::No;
        record.stored.freshness().reuse(&Demand::default(), outdated, self.now)
            == cache::Reuse::Fresh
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

    fn record(
        &self,
        status: StatusCode,
        reply: &HeaderMap,
        length: Option<u64>,
        freshness: Freshness,
        purge: u64,
    ) -> Arc<Record> {
        let stored = Stored::new(status, reply, length, freshness, &self.options, self.now);
        Arc::new(Record {
            space: self.site.space,
            key: self.key.clone(),
            selector: stored.vary().select(&self.request.headers).into(),
            stored,
            purge,
            cleared: AtomicU64::new(0),
        })
    }
}

pub(crate) fn length_of(reply: &Parts, body: &impl http_body::Body) -> Option<u64> {
    body.size_hint().exact().or_else(|| {
        let stated = reply.headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok();
        stated.filter(|_| !reply.headers.contains_key(TRANSFER_ENCODING))
    })
}
