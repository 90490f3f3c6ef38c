//! Counters for the operator, in Prometheus's text format. They tell nothing of any one request.

use std::fmt::{self, Display, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use protocol::traffic::Traffic;

use crate::Edge;
use crate::floods::{Gauge, Limit};
use crate::tenant::Tenant;

const STATUSES: [&str; 5] = ["1xx", "2xx", "3xx", "4xx", "5xx"];
/// What [`store::outcome`] says, and a word for responses that the edge made itself.
const OUTCOMES: [&str; 6] = ["hit", "stale", "revalidated", "miss", "bypass", NO_CACHE];
pub(crate) const NO_CACHE: &str = "none";
const HANDSHAKES: [&str; 3] = ["full", "resumed", "failed"];
/// Upper bounds, in milliseconds.
const BUCKETS: [u64; 11] = [1, 5, 10, 25, 50, 100, 250, 500, 1000, 5000, 30_000];

#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

/// One counter for each value of a label.
pub(crate) type Labelled<const N: usize> = [Counter; N];

/// What is counted for a site, through all of its versions.
#[derive(Debug, Default)]
pub(crate) struct Usage {
    pub(crate) connections: Gauge,
    pub(crate) waiting: Gauge,
    /// By worker, and only for those that have served the site.
    tallies: Mutex<Vec<(usize, Arc<Tally>)>>,
    /// The part of them that a provisioner knows.
    pub(crate) reported: Mutex<Traffic>,
}

/// One worker's counts for one site, on cache lines of their own.
#[derive(Debug, Default)]
#[repr(align(64))]
pub(crate) struct Tally {
    statuses: Labelled<{ STATUSES.len() }>,
    outcomes: Labelled<{ OUTCOMES.len() }>,
    pub(crate) sent: Counter,
    pub(crate) received: Counter,
    handshakes: Labelled<{ HANDSHAKES.len() }>,
    origin_errors: Counter,
    /// The last is for what exceeds all the bounds.
    origin_times: Labelled<{ BUCKETS.len() + 1 }>,
    origin_micros: Counter,
}

#[derive(Clone, Copy)]
pub(crate) enum Handshake {
    Full,
    Resumed,
    Failed,
}

impl Counter {
    pub(crate) fn add(&self, count: u64) {
        self.0.fetch_add(count, Ordering::Relaxed);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

impl Usage {
    pub(crate) fn tally(&self, worker: usize) -> Arc<Tally> {
        let mut tallies = self.tallies.lock();
        let place = tallies.iter().position(|&(whose, _)| whose == worker).unwrap_or_else(|| {
            tallies.push((worker, Arc::default()));
            tallies.len() - 1
        });
        tallies[place].1.clone()
    }

    pub(crate) fn unreported(&self) -> Traffic {
        let mut all = Traffic::default();
        for (_, tally) in self.tallies.lock().iter() {
            let ([hit, stale, ..], [.., failed]) = (&tally.outcomes, &tally.statuses);
            all.add(Traffic {
                requests: tally.statuses.iter().map(Counter::get).sum(),
                hits: hit.get() + stale.get(),
                errors: failed.get(),
                sent_bytes: tally.sent.get(),
                received_bytes: tally.received.get(),
            });
        }
        all.since(*self.reported.lock())
    }

    fn total(&self, counter: impl Fn(&Tally) -> &Counter) -> u64 {
        self.tallies.lock().iter().map(|(_, tally)| counter(tally).get()).sum()
    }
}

impl Tally {
    pub(crate) fn response(&self, status: StatusCode, outcome: &str) {
        self.statuses[usize::from(status.as_u16() / 100).clamp(1, STATUSES.len()) - 1].add(1);
        if let Some(place) = OUTCOMES.iter().position(|&known| known == outcome) {
            self.outcomes[place].add(1);
        }
    }

    pub(crate) fn handshake(&self, kind: Handshake) {
        self.handshakes[kind as usize].add(1);
    }

    pub(crate) fn origin_request(&self, took: Duration, answered: bool) {
        let micros = u64::try_from(took.as_micros()).unwrap_or(u64::MAX);
        self.origin_times[BUCKETS.partition_point(|&bound| bound * 1000 < micros)].add(1);
        self.origin_micros.add(micros);
        self.origin_errors.add((!answered).into());
    }
}

/// Label values are digits, fixed words and domains, none of which needs escaping.
pub(crate) fn render(edge: &Edge) -> Result<String, fmt::Error> {
    let sites = edge.sites.borrow().clone();
    let mut tenants: Vec<&Tenant> = sites.all().map(Arc::as_ref).collect();
    tenants.sort_unstable_by_key(|tenant| tenant.id);
    let mut page = Page { text: String::new(), name: "", tenants };

    page.family("build_info", "gauge", "The version that is running.")?;
    page.sample(format_args!("{{version=\"{}\"}}", env!("CARGO_PKG_VERSION")), 1)?;
    page.family("workers", "gauge", "Workers that take new connections.")?;
    page.sample("", edge.desks.lock().len())?;
    page.family("sites", "gauge", "Sites that are loaded.")?;
    page.sample("", page.tenants.len())?;
    page.family("connections", "gauge", "Visitors' open connections.")?;
    page.sample("", edge.open.load(Ordering::Relaxed))?;
    page.family("waiting_requests", "gauge", "Requests that wait for an origin or the disk.")?;
    page.sample("", edge.floods.waiting.get())?;
    page.family(
        "signature_failures_total",
        "counter",
        "Handshakes that the keyserver did not sign.",
    )?;
    page.sample("", edge.signing.failures.get())?;
    page.family(
        "cache_bytes",
        "gauge",
        "What counts against the size of each of the cache's tiers.",
    )?;
    let compartments = edge.all_compartments();
    let stores = || compartments.iter().map(|compartment| &compartment.store);
    page.sample("{tier=\"memory\"}", stores().map(store::Store::memory_used).sum::<u64>())?;
    page.sample("{tier=\"disk\"}", stores().map(store::Store::disk_used).sum::<u64>())?;
    page.family("limited_total", "counter", "Connections and requests that a limit ended.")?;
    for (limit, count) in Limit::NAMES.iter().zip(&edge.floods.refused) {
        page.sample(format_args!("{{limit=\"{limit}\"}}"), count.get())?;
    }

    page.family("site_info", "gauge", "Each site's first domain.")?;
    for tenant in page.tenants.clone() {
        for domain in tenant.site.content.domains.iter().take(1) {
            page.sample(format_args!("{{site=\"{}\",domain=\"{domain}\"}}", tenant.id), 1)?;
        }
    }
    page.family("site_lease_end_seconds", "gauge", "When the lease ends, as Unix time.")?;
    page.by_site(|tenant| tenant.lease_end().as_secs())?;
    page.family(
        "site_certificate_end_seconds",
        "gauge",
        "When a certificate next expires, as Unix time.",
    )?;
    page.by_site(|tenant| {
        let ends = tenant.site.content.chains.iter().map(|chain| chain.leaf().not_after());
        ends.min().unwrap_or_default().as_secs()
    })?;
    page.family("site_connections", "gauge", "Open connections.")?;
    page.by_site(|tenant| tenant.usage.connections.get().into())?;
    page.family("handshakes_total", "counter", "TLS handshakes.")?;
    page.by_site_and("kind", HANDSHAKES, |tally| &tally.handshakes)?;
    page.family("requests_total", "counter", "Responses, by status.")?;
    page.by_site_and("status", STATUSES, |tally| &tally.statuses)?;
    page.family("cache_requests_total", "counter", "Responses, by what the cache did.")?;
    page.by_site_and("outcome", OUTCOMES, |tally| &tally.outcomes)?;
    page.family("sent_bytes_total", "counter", "Bytes of HTTP sent to visitors.")?;
    page.by_site(|tenant| tenant.usage.total(|tally| &tally.sent))?;
    page.family("received_bytes_total", "counter", "Bytes of HTTP received from visitors.")?;
    page.by_site(|tenant| tenant.usage.total(|tally| &tally.received))?;
    page.family("origin_errors_total", "counter", "Requests that no origin answered.")?;
    page.by_site(|tenant| tenant.usage.total(|tally| &tally.origin_errors))?;
    page.family(
        "origin_response_seconds",
        "histogram",
        "Time to the head of an origin's response.",
    )?;
    page.origin_times()?;
    Ok(page.text)
}

struct Page<'a> {
    text: String,
    /// Of the family that is being written.
    name: &'static str,
    tenants: Vec<&'a Tenant>,
}

impl Page<'_> {
    fn family(&mut self, name: &'static str, kind: &str, help: &str) -> fmt::Result {
        self.name = name;
        writeln!(self.text, "# HELP phoenix_{name} {help}\n# TYPE phoenix_{name} {kind}")
    }

    fn sample(&mut self, labels: impl Display, value: impl Display) -> fmt::Result {
        writeln!(self.text, "phoenix_{}{labels} {value}", self.name)
    }

    fn by_site(&mut self, value: impl Fn(&Tenant) -> u64) -> fmt::Result {
        let mut tenants = self.tenants.clone().into_iter();
        tenants.try_for_each(|tenant| {
            self.sample(format_args!("{{site=\"{}\"}}", tenant.id), value(tenant))
        })
    }

    /// A site that has had no visitor is left out, which keeps the page of a large edge small.
    fn by_site_and<const N: usize>(
        &mut self,
        label: &str,
        values: [&str; N],
        counters: impl Fn(&Tally) -> &Labelled<N>,
    ) -> fmt::Result {
        for tenant in self.tenants.clone() {
            if tenant.usage.tallies.lock().is_empty() {
                continue;
            }
            for (place, value) in values.iter().enumerate() {
                let count = tenant.usage.total(|tally| &counters(tally)[place]);
                self.sample(format_args!("{{site=\"{}\",{label}=\"{value}\"}}", tenant.id), count)?;
            }
        }
        Ok(())
    }

    fn origin_times(&mut self) -> fmt::Result {
        for Tenant { id, usage, .. } in self.tenants.clone() {
            let counts: [u64; BUCKETS.len() + 1] =
                std::array::from_fn(|place| usage.total(|tally| &tally.origin_times[place]));
            if counts.iter().all(|&count| count == 0) {
                continue;
            }
            let bounds = BUCKETS
                .iter()
                .map(|&millis| Duration::from_millis(millis).as_secs_f64().to_string());
            let mut so_far = 0;
            for (bound, count) in bounds.chain(["+Inf".into()]).zip(counts) {
                so_far += count;
                self.sample(format_args!("_bucket{{site=\"{id}\",le=\"{bound}\"}}"), so_far)?;
            }
            let sum = Duration::from_micros(usage.total(|tally| &tally.origin_micros));
            self.sample(format_args!("_sum{{site=\"{id}\"}}"), sum.as_secs_f64())?;
            self.sample(format_args!("_count{{site=\"{id}\"}}"), so_far)?;
        }
        Ok(())
    }
}
