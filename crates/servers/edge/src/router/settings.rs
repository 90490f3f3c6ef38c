//! What a router is told. All of it can change while it runs.

use std::net::SocketAddr;
use std::num::NonZeroU32;

use notation::{Domain, List, Period};
use serde::Deserialize;
use site::rules::Network;

use crate::settings::timeout;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub routes: Vec<Route>,
    /// Load balancers. A connection from one of them must start with a PROXY header.
    pub proxy_protocol: List<Network>,
    pub limits: Limits,
    pub timeouts: Timeouts,
}

/// Where the visitors of some domains go.
#[derive(Clone, Debug, Default)]
pub struct Route {
    /// Each covers what it would as a grant.
    pub domains: Vec<Domain>,
    /// Whether it also takes those whom no route names.
    pub default: bool,
    /// Taken in turn. If one cannot be reached, the next is tried.
    pub to: Vec<SocketAddr>,
    /// The same for plain HTTP.
    pub http: Vec<SocketAddr>,
    /// The `admin` listener of a conclave whose metrics the router shows as its own. The default
    /// route's also answers for the router's health.
    pub admin: Option<SocketAddr>,
    /// Whether each connection starts with a PROXY header that names the visitor.
    pub send_proxy: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// In all. The limit on open files may lower it.
    pub connections: NonZeroU32,
    pub client_connections: NonZeroU32,
    /// If not given, three quarters of all while another route names domains.
    pub route_connections: Option<NonZeroU32>,
    /// Clients to which `client_connections` does not apply.
    pub exempt: List<Network>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    /// For the name, from the connection's start.
    #[serde(deserialize_with = "timeout")]
    pub hello: Period,
    /// For each of a route's addresses.
    #[serde(deserialize_with = "timeout")]
    pub connect: Period,
    /// For the visitor to take more of what is ready for it.
    #[serde(deserialize_with = "timeout")]
    pub send: Period,
    /// With no byte in either direction.
    #[serde(deserialize_with = "timeout")]
    pub idle: Period,
    /// For open connections when the router stops.
    pub drain: Period,
}

impl Default for Limits {
    fn default() -> Self {
        Self::from(&crate::Limits::default())
    }
}

impl From<&crate::Limits> for Limits {
    fn from(edge: &crate::Limits) -> Self {
        Self {
            connections: edge.connections,
            client_connections: edge.client_connections,
            route_connections: None,
            exempt: edge.exempt.clone(),
        }
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        Self::from(&crate::Timeouts::default())
    }
}

impl From<&crate::Timeouts> for Timeouts {
    /// An edge closes idle connections itself, by times that each site can set.
    fn from(edge: &crate::Timeouts) -> Self {
        Self {
            hello: edge.handshake,
            connect: Period::seconds(5),
            send: edge.send,
            idle: Period::seconds(24 * 3600),
            drain: edge.drain,
        }
    }
}
