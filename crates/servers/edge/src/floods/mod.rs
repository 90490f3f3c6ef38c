//! What one client or one site may take of the edge: connections, handshakes and requests.

mod meter;

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use clock::Time;
pub(crate) use meter::{Meter, Rate};
use parking_lot::Mutex;
use site::SiteId;

use crate::metrics::{Counter, Labelled};
use crate::settings::Limits;

const SHARDS: usize = 64;
/// A rate that the operator sets allows this many seconds' worth at once.
const BURST_SECONDS: u32 = 5;

/// The limits that can turn a visitor away, by their names in the settings and the metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Limit {
    Connections,
    ClientConnections,
    SiteConnections,
    ClientHandshakes,
    SiteHandshakes,
    ClientRequests,
    SiteRequests,
    Waiting,
    ClientWaiting,
    SiteWaiting,
    Resets,
}

/// An IPv4 address, or the /64 of an IPv6 one, since that is what one subscriber gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Subscriber(IpAddr);

/// How many of something there are now.
#[derive(Clone, Debug, Default)]
pub(crate) struct Gauge(Arc<AtomicU32>);

/// One of those that a [`Gauge`] counts, until it is dropped.
#[derive(Debug)]
pub(crate) struct Held(Gauge);

#[derive(Debug)]
pub(crate) struct Floods {
    pub(crate) meter: Meter,
    pub(crate) refused: Labelled<{ Limit::NAMES.len() }>,
    /// Requests that wait for an origin, or for another request's fetch.
    pub(crate) waiting: Gauge,
    hasher: RandomState,
    /// Only those with a connection open, so the limit on connections bounds it.
    clients: [Mutex<HashMap<Subscriber, ClientLoad>>; SHARDS],
}

#[derive(Debug, Default)]
struct ClientLoad {
    connections: u32,
    waiting: Gauge,
}

/// One connection of a client that is not exempt.
#[derive(Debug)]
pub(crate) struct Client {
    floods: Arc<Floods>,
    subscriber: Subscriber,
    waiting: Gauge,
}

impl Floods {
    pub(crate) fn new() -> Self {
        Self {
            meter: Meter::default(),
            refused: std::array::from_fn(|_| Counter::default()),
            waiting: Gauge::default(),
            hasher: RandomState::new(),
            clients: std::array::from_fn(|_| Mutex::default()),
        }
    }

    pub(crate) fn refuse(&self, limit: Limit) -> Limit {
        self.refused[limit as usize].add(1);
        limit
    }

    /// An exempt address gets `None`.
    pub(crate) fn admit_connection(
        self: &Arc<Self>,
        address: IpAddr,
        limits: &Limits,
    ) -> Result<Option<Client>, Limit> {
        if limits.exempt.iter().any(|network| network.contains(address)) {
            return Ok(None);
        }
        let subscriber = Subscriber::of(address);
        let mut shard = self.shard(subscriber).lock();
        let load = shard.entry(subscriber).or_default();
        if load.connections >= limits.client_connections.get() {
            return Err(self.refuse(Limit::ClientConnections));
        }
        load.connections += 1;
        Ok(Some(Client { floods: self.clone(), subscriber, waiting: load.waiting.clone() }))
    }

    /// The client's limit comes first, so that one who is over it uses up nothing of the site's.
    pub(crate) fn admit_handshake(
        &self,
        client: Option<&Client>,
        site: &SiteId,
        limits: &Limits,
        now: Time,
    ) -> Result<(), Limit> {
        if let Some(client) = client {
            self.pace(
                Limit::ClientHandshakes,
                client.subscriber,
                Some(limits.client_handshakes),
                now,
            )?;
        }
        self.pace(Limit::SiteHandshakes, site, limits.site_handshakes, now)
    }

    pub(crate) fn admit_request(
        &self,
        client: Option<&Client>,
        site: &SiteId,
        limits: &Limits,
        now: Time,
    ) -> Result<(), Limit> {
        if let Some(client) = client {
            self.pace(Limit::ClientRequests, client.subscriber, limits.client_requests, now)?;
        }
        self.pace(Limit::SiteRequests, site, limits.site_requests, now)
    }

    /// For a request that the memory cache cannot answer. Hold the result until it has a response.
    pub(crate) fn admit_waiting(
        &self,
        client: Option<&Client>,
        site: &Gauge,
        limits: &Limits,
    ) -> Result<[Option<Held>; 3], Limit> {
        let hold = |gauge: &Gauge, most: NonZeroU32, limit| {
            gauge.hold(most.get()).ok_or_else(|| self.refuse(limit))
        };
        let client =
            client.map(|client| hold(&client.waiting, limits.client_waiting, Limit::ClientWaiting));
        Ok([
            client.transpose()?,
            Some(hold(site, limits.site_waiting, Limit::SiteWaiting)?),
            Some(hold(&self.waiting, limits.waiting, Limit::Waiting)?),
        ])
    }

    fn pace(
        &self,
        limit: Limit,
        who: impl std::hash::Hash,
        per_second: Option<NonZeroU32>,
        now: Time,
    ) -> Result<(), Limit> {
        let Some(count) = per_second.map(NonZeroU32::get) else { return Ok(()) };
        let rate = Rate {
            interval: Duration::from_secs(1) / count,
            burst: count.saturating_mul(BURST_SECONDS),
        };
        self.meter.admit((limit, who), rate, now).map_err(|_| self.refuse(limit))
    }

    fn shard(&self, subscriber: Subscriber) -> &Mutex<HashMap<Subscriber, ClientLoad>> {
        &self.clients[usize::from(self.hasher.hash_one(subscriber).to_le_bytes()[0]) % SHARDS]
    }
}

impl Limit {
    pub(crate) const NAMES: [&str; 11] = [
        "connections",
        "client_connections",
        "site_connections",
        "client_handshakes",
        "site_handshakes",
        "client_requests",
        "site_requests",
        "waiting",
        "client_waiting",
        "site_waiting",
        "resets",
    ];
}

impl Subscriber {
    pub(crate) fn of(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(_) => Self(address),
            IpAddr::V6(address) => Self(Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into()),
        }
    }
}

impl Gauge {
    pub(crate) fn hold(&self, most: u32) -> Option<Held> {
        let before = self.0.fetch_add(1, Ordering::Relaxed);
        Some(Held(self.clone())).filter(|_| before < most)
    }

    pub(crate) fn get(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let mut shard = self.floods.shard(self.subscriber).lock();
        let Some(load) = shard.get_mut(&self.subscriber) else { return };
        load.connections -= 1;
        if load.connections == 0 {
            shard.remove(&self.subscriber);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_ipv6_subnet_is_one_client_and_leaves_nothing_behind() {
        let floods = Arc::new(Floods::new());
        let limits = Limits { client_connections: NonZeroU32::MIN, ..Limits::default() };
        let admit = |address: &str| floods.admit_connection(address.parse().unwrap(), &limits);
        let first = admit("2001:db8::1").unwrap();
        assert_eq!(admit("2001:db8::ffff:2").unwrap_err(), Limit::ClientConnections);
        assert!(admit("2001:db8:0:1::1").unwrap().is_some() && admit("::1").unwrap().is_none());
        drop(first);
        assert!(floods.clients.iter().all(|shard| shard.lock().is_empty()));
    }
}
