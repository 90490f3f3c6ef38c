//! One connection, from its acceptance to its route.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use clock::Clock;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{Greeting, Load, Name, Shared, Table, relay};
use crate::accept::Door;
use crate::floods::{Client, Held};
use crate::refusal::Refusal;
use crate::{ProxyHeader, tls};

/// What became of a connection, by its name in the metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Routed,
    NoGreeting,
    NoRoute,
    Unreachable,
    Connections,
    ClientConnections,
    RouteConnections,
}

struct Visit {
    shared: Arc<Shared>,
    table: Arc<Table>,
    socket: TcpStream,
    /// The peer, or the visitor whom a load balancer named.
    client: SocketAddr,
    door: Door,
    /// Counts the connection against its client.
    limited: Option<Client>,
}

const READ_SIZE: usize = 4096;

impl Outcome {
    pub(super) const NAMES: [&str; 7] = [
        "routed",
        "no_greeting",
        "no_route",
        "unreachable",
        "connections",
        "client_connections",
        "route_connections",
    ];
}

impl Shared {
    pub(super) fn admit(self: &Arc<Self>, socket: TcpStream, peer: SocketAddr, door: Door) {
        let table = self.table();
        let most = self.most_connections(&table);
        let Some(seat) = self.open.hold(most) else {
            self.note(Outcome::Connections);
            return if most == table.settings.limits.connections.get() {
                self.complain(format_args!("shedding load: limits.connections is {most}"));
            } else {
                self.complain(format_args!(
                    "shedding load: the limit of {} open files (RLIMIT_NOFILE, `ulimit -n`) \
                     leaves file descriptors for {most} connections",
                    self.files
                ));
            };
        };
        let client = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let visit = Visit { shared: self.clone(), table, socket, client, door, limited: None };
        let greeting = self.greeting.hold(u32::MAX);
        tokio::spawn(async move {
            visit.run(greeting).await;
            drop(seat);
        });
    }

    fn note(&self, outcome: Outcome) {
        self.outcomes[outcome as usize].add(1);
    }
}

impl Visit {
    async fn run(mut self, greeting: Option<Held>) {
        let timeouts = self.table.settings.timeouts;
        // Boxed, so that a connection does not keep this stage's memory while it is relayed.
        let routed = Box::pin(self.route()).await;
        self.shared.note(routed.as_ref().err().map_or(Outcome::Routed, |(outcome, _)| *outcome));
        // A reload's old routes must not stay in memory for as long as a connection lasts.
        drop((greeting, self.table));
        match routed {
            Ok((route, _seat)) => relay::both_ways(&mut self.socket, route, &timeouts).await,
            Err((_, words)) if words.is_empty() => {}
            Err((_, words)) => relay::last_words(&mut self.socket, &words).await,
        }
        drop(self.limited);
    }

    /// Returns the connection to the route, which has been sent all that the visitor has said. The
    /// error has what to tell the visitor.
    async fn route(&mut self) -> Result<(TcpStream, Held), (Outcome, Vec<u8>)> {
        let table = self.table.clone();
        let greeted = timeout(table.settings.timeouts.hello.0, self.greet()).await;
        let greeted = greeted.unwrap_or(Err(Outcome::NoGreeting));
        let (name, said) = greeted.map_err(|outcome| (outcome, Vec::new()))?;
        let local = self.socket.local_addr().or(Err((Outcome::NoGreeting, Vec::new())))?;
        let door = self.door;
        let refuse = |outcome| (outcome, refusal(door, outcome, &name, &said));
        let found = match &name {
            Name::Given(name) => table.find(Some(name)),
            Name::Absent => table.find(Some(&local.ip().to_canonical().to_string())),
            Name::Unreadable => table.find(None),
        };
        let (route, load) = found.ok_or_else(|| refuse(Outcome::NoRoute))?;
        let addresses = if door == Door::Tls { &route.to } else { &route.http };
        if addresses.is_empty() {
            return Err(refuse(Outcome::NoRoute));
        }
        let seat = load.connections.hold(self.most_for_a_route());
        let seat = seat.ok_or_else(|| refuse(Outcome::RouteConnections))?;
        let header = route.send_proxy.then(|| ProxyHeader::line(self.client, local));
        let opening = [header.unwrap_or_default().as_bytes(), &said].concat();
        let opened = self.open(addresses, load, &opening).await;
        Ok((opened.ok_or_else(|| refuse(Outcome::Unreachable))?, seat))
    }

    /// Learns who the visitor is, and whom they ask for.
    async fn greet(&mut self) -> Result<(Name, Vec<u8>), Outcome> {
        let (mut bytes, peer) = (Vec::with_capacity(READ_SIZE), self.client.ip());
        if self.table.settings.proxy_protocol.iter().any(|balancers| balancers.contains(peer)) {
            self.read_proxy_header(&mut bytes).await?;
        }
        let limited =
            self.shared.floods.admit_connection(self.client.ip(), &self.table.client_limits);
        self.limited = limited.or(Err(Outcome::ClientConnections))?;
        let mut greeting = if self.door == Door::Tls { Greeting::tls() } else { Greeting::http() };
        loop {
            if let Some(name) = greeting.feed(&bytes) {
                return Ok((name, greeting.into_bytes()));
            }
            bytes.clear();
            self.read(&mut bytes).await?;
        }
    }

    /// Leaves in `bytes` what came after it.
    async fn read_proxy_header(&mut self, bytes: &mut Vec<u8>) -> Result<(), Outcome> {
        loop {
            match ProxyHeader::parse(bytes) {
                ProxyHeader::Incomplete => self.read(bytes).await?,
                ProxyHeader::Whole { length, client } => {
                    bytes.drain(..length);
                    self.client.set_ip(client.unwrap_or(self.client.ip()));
                    return Ok(());
                }
                ProxyHeader::Invalid => {
                    self.shared.complain(format_args!(
                        "{} is in proxy_protocol, but sent no valid PROXY header",
                        self.client.ip()
                    ));
                    return Err(Outcome::NoGreeting);
                }
            }
        }
    }

    async fn read(&mut self, into: &mut Vec<u8>) -> Result<(), Outcome> {
        match self.socket.read_buf(into).await {
            Ok(1..) => Ok(()),
            _ => Err(Outcome::NoGreeting),
        }
    }

    /// A route that is flooded, or that hangs, leaves room for the others.
    fn most_for_a_route(&self) -> u32 {
        let settings = &self.table.settings;
        match settings.limits.route_connections {
            Some(most) => most.get(),
            None if settings.routes.iter().filter(|it| !it.domains.is_empty()).nth(1).is_none() => {
                u32::MAX
            }
            None => {
                let all = self.shared.most_connections(&self.table);
                all - all / 4
            }
        }
    }

    async fn open(
        &self,
        addresses: &[SocketAddr],
        load: &Load,
        opening: &[u8],
    ) -> Option<TcpStream> {
        let first = load.turn.fetch_add(1, Ordering::Relaxed) % addresses.len();
        for address in addresses[first..].iter().chain(&addresses[..first]) {
            let open = async {
                let mut socket = TcpStream::connect(address).await?;
                socket.set_nodelay(true)?;
                socket.write_all(opening).await.map(|()| socket)
            };
            let opened = timeout(self.table.settings.timeouts.connect.0, open).await;
            match opened.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(socket) => return Some(socket),
                Err(error) => self.shared.complain(format_args!("cannot reach {address}: {error}")),
            }
        }
        None
    }
}

/// What an edge would say in the router's place.
fn refusal(door: Door, outcome: Outcome, name: &Name, said: &[u8]) -> Vec<u8> {
    let page = |refusal: Refusal| refusal.to_http1(Clock::host().now());
    match (door, outcome, name) {
        (Door::Tls, ..) if said.first().is_some_and(u8::is_ascii_uppercase) => {
            page(Refusal::PlainHttp)
        }
        (Door::Tls, _, Name::Unreadable) => Vec::new(),
        (Door::Tls, Outcome::NoRoute, _) => tls::UNRECOGNIZED_NAME.into(),
        (Door::Tls, ..) => tls::INTERNAL_ERROR.into(),
        (Door::Plain, _, Name::Unreadable) => page(Refusal::Malformed),
        (Door::Plain, Outcome::NoRoute, _) => page(Refusal::UnknownHost),
        (Door::Plain, ..) => page(Refusal::Busy),
    }
}
