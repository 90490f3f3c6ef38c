//! What the owner's rules decided for a request, in the terms of the cache and the origin client.

use std::net::IpAddr;

use clock::Time;
use http::Request;
use http_body::Body;
use site::SiteId;
use site::rules::{Edits, Plan, RateKey};
use store::Options;

use crate::compress::Form;
use crate::floods::{Meter, Rate, Subscriber};
use crate::head::Wishes;
use crate::refusal::Refusal;
use crate::tenant::Tenant;
use crate::upload::Upload;

pub(super) struct Course {
    pub(super) cache: Options,
    /// Of the request's header fields.
    pub(super) edits: Edits,
    pub(super) route: Route,
}

/// How to ask the origin.
#[derive(Clone, Copy)]
pub(super) struct Route {
    /// The rule whose origins to use, if not the site's.
    pub(super) rule: Option<usize>,
    pub(super) timeouts: site::Timeouts,
    /// Set if the owner has turned compression on.
    pub(super) form: Option<Form>,
    pub(super) websocket: bool,
}

impl Course {
    pub(super) fn new(
        tenant: &Tenant,
        plan: Plan<'_>,
        request: &Request<Upload>,
        wishes: Wishes,
    ) -> Self {
        let form = Form::choose(plan.compress, request.headers());
        let websocket = wishes.websocket && request.body().is_end_stream();
        Self {
            cache: Options {
                bypass: plan.bypass,
                ttl: plan.ttl,
                key: plan.cache_key.and_then(|rule| tenant.key_rules.get(&rule).cloned()),
                partition: plan.partition(),
                variant: form.map_or("", Form::as_str),
            },
            route: Route { rule: plan.origin, timeouts: plan.limits.timeouts, form, websocket },
            edits: plan.request_headers,
        }
    }
}

pub(super) fn keep_rates(
    plan: &Plan<'_>,
    site: &SiteId,
    client: IpAddr,
    meter: &Meter,
    now: Time,
) -> Result<(), Refusal> {
    for (rule, rate) in plan.rates() {
        let who = (rate.by == RateKey::Client).then(|| Subscriber::of(client));
        let burst = rate.burst.unwrap_or(rate.requests).get();
        let rate = Rate { interval: rate.per.0 / rate.requests.get(), burst };
        meter.admit((site, rule, who), rate, now).map_err(|wait| Refusal::TooFast { wait })?;
    }
    Ok(())
}
