//! What the caller says about an origin.

use std::sync::Arc;
use std::time::Duration;

use secret::Certificate;

use crate::Identity;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Http,
    Https,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub scheme: Scheme,
    /// The name or IP address that the origin's certificate must have. Brackets are optional.
    pub host: String,
    pub port: u16,
    /// Goes in front of each request's path. A final slash is ignored.
    pub base_path: String,
    /// The host and port to connect to, if not `host` and `port`.
    pub address: Option<(String, u16)>,
    /// Replaces the visitor's `Host`.
    pub host_header: Option<String>,
    /// Used only while every origin that is not a backup is failing.
    pub backup: bool,
    /// Speak HTTP/2, but for upgrades. Without TLS, the origin must expect it from the first byte.
    pub http2: bool,
    pub health: Option<HealthCheck>,
}

/// A GET that is sent again and again, and must get a 2xx or 3xx status.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    /// What a visitor would ask for: `host_header` and `base_path` apply to it.
    pub host: String,
    pub path: String,
    pub interval: Duration,
    pub timeout: Duration,
}

impl Origin {
    pub fn new(scheme: Scheme, host: impl Into<String>, port: u16) -> Self {
        Self {
            scheme,
            host: host.into(),
            port,
            base_path: String::new(),
            address: None,
            host_header: None,
            backup: false,
            http2: false,
            health: None,
        }
    }
}

/// What all of a site's origins have in common.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The CAs that may vouch for an origin, or the origin's own certificate. If there are none,
    /// the roots that are built into the binary.
    pub ca: Vec<Certificate>,
    /// The client certificate, for origins that ask for one.
    pub identity: Option<Arc<dyn Identity>>,
    pub reach: Reach,
    /// Requests in flight from each worker. One more waits for [`Timeouts::connect`].
    pub max_active: usize,
    /// Idle connections that each worker keeps.
    pub max_idle: usize,
    /// How long an idle connection is kept.
    pub keep_idle: Duration,
}

/// Says which addresses may be connected to. It is asked after a name has been resolved.
#[derive(Clone)]
pub struct Reach(pub(crate) Arc<dyn Fn(std::net::IpAddr) -> bool + Send + Sync>);

impl Reach {
    pub fn new(allows: impl Fn(std::net::IpAddr) -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(allows))
    }
}

impl std::fmt::Debug for Reach {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Reach(..)")
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            ca: Vec::new(),
            identity: None,
            reach: Reach::new(|_| true),
            max_active: 2048,
            max_idle: 256,
            keep_idle: Duration::from_secs(30),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeouts {
    /// For resolving the name, connecting and the TLS handshake together.
    pub connect: Duration,
    /// For the response's head, from the last byte of the request that the origin took.
    pub response: Duration,
    /// For the next piece of either body. Time that the caller spends not reading is not counted.
    pub idle: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Self { connect: seconds(10), response: seconds(60), idle: seconds(60) }
    }
}
