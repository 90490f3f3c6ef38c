//! The operator's `[edge]` table. None of it is measured, so none of it may steer plaintext.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::str::FromStr;
use std::time::Duration;

use notation::{List, Period, Size, Spanned};
use protocol::fleet::JoinToken;
use protocol::tenancy::Scope;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use site::rules::Network;

const MAX_WORKERS: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub listen: List<Address>,
    /// Plain HTTP, which is redirected.
    pub http: List<Address>,
    /// `/metrics` and `/healthz`.
    pub admin: List<Address>,
    /// The port in redirects to HTTPS, if not that of the first address in `listen`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub public_port: Option<NonZeroU16>,
    /// Load balancers. A connection from one of them must start with a PROXY header.
    pub proxy_protocol: List<Network>,
    /// One a core, if not given.
    #[serde(deserialize_with = "worker_count", skip_serializing_if = "Option::is_none")]
    pub workers: Option<NonZeroUsize>,
    /// Whether visitors may ask for evidence, which names the hardware.
    pub evidence: bool,
    pub tenancy: Tenancy,
    /// For init. The edge itself is not told.
    #[serde(skip_serializing)]
    pub platform: platform::Settings,
    /// Where origins may be. An empty list, a fleet's default, allows all but this machine and its link.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin_networks: Option<List<Network>>,
    /// From here to `other_fleets`, the keys are the keyserver's, and never reach the edge.
    #[serde(skip_serializing)]
    pub name: Option<String>,
    #[serde(skip_serializing)]
    pub labels: List<String>,
    #[serde(skip_serializing)]
    pub provisioners: Option<Spanned<List<String>>>,
    #[serde(skip_serializing)]
    pub join_token: Option<JoinToken>,
    #[serde(skip_serializing)]
    pub other_fleets: Vec<OtherFleet>,
    pub cache: CacheSizes,
    pub limits: Limits,
    pub timeouts: Timeouts,
}

/// What each owner has to themselves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tenancy {
    #[default]
    Shared,
    /// A keyserver and a cache store.
    Keyserver,
    /// A whole conclave, behind a router.
    Conclave,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CacheSizes {
    pub memory: Size,
    /// Zero for no disk tier.
    pub disk: Size,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Visitors' connections in all. The limit on open files may lower it.
    pub connections: NonZeroU32,
    pub client_connections: NonZeroU32,
    /// If not given, three quarters of all connections while there is another site.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub site_connections: Option<NonZeroU32>,
    /// Each second, as are the next three.
    pub client_handshakes: NonZeroU32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub site_handshakes: Option<NonZeroU32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_requests: Option<NonZeroU32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub site_requests: Option<NonZeroU32>,
    /// Requests at a time that the memory cache could not answer and that have no response yet.
    pub waiting: NonZeroU32,
    pub client_waiting: NonZeroU32,
    pub site_waiting: NonZeroU32,
    /// Clients to which no limit that starts with `client_` applies.
    pub exempt: List<Network>,
    /// Requests at a time on one HTTP/2 connection.
    pub streams: NonZeroU32,
    /// A request's line and header fields together.
    #[serde(deserialize_with = "head_size")]
    pub head: Size,
    /// Visitors' requests for evidence, in a second.
    pub evidence: NonZeroU32,
    /// Those that get processes of their own.
    pub owners: NonZeroU32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    #[serde(deserialize_with = "timeout")]
    pub handshake: Period,
    /// For a request's whole head, from its first byte.
    #[serde(deserialize_with = "timeout")]
    pub head: Period,
    /// How far a request's body may fall behind the least rate.
    #[serde(deserialize_with = "timeout")]
    pub body: Period,
    /// For the visitor to take more of a response.
    #[serde(deserialize_with = "timeout")]
    pub send: Period,
    /// Between requests.
    #[serde(deserialize_with = "timeout")]
    pub idle: Period,
    /// For requests in progress when the edge stops.
    pub drain: Period,
}

/// Where to listen: an IP address or `localhost`, and a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address(pub SocketAddr);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is not an address to listen on; write an IP address and a port, such as \
     \"127.0.0.1:8443\", \"0.0.0.0:443\" or \"[::]:443\""
)]
pub struct AddressError(String);

/// Provisioners with a store of their own, such as one that an owner runs.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OtherFleet {
    pub provisioners: Spanned<List<String>>,
    pub join_token: JoinToken,
    /// The names that it may serve, each with all below it. With none, any name.
    #[serde(default)]
    pub domains: List<notation::Domain>,
}

impl Settings {
    pub(crate) fn allows_origin(&self, ip: IpAddr) -> bool {
        Network::admit(self.origin_networks.as_deref(), ip)
    }

    pub(crate) fn worker_count(&self) -> usize {
        self.workers.or_else(|| std::thread::available_parallelism().ok()).map_or(1, usize::from)
    }
}

impl Tenancy {
    /// Of the keyserver that stands for the edge in its fleet.
    pub fn own_scope(self) -> Scope {
        if self == Self::Shared { Scope::All } else { Scope::Nobody }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            listen: List(vec![Address((Ipv4Addr::LOCALHOST, 8443).into())]),
            http: List::default(),
            admin: List::default(),
            public_port: None,
            proxy_protocol: List::default(),
            workers: None,
            evidence: false,
            tenancy: Tenancy::Shared,
            platform: platform::Settings::default(),
            origin_networks: None,
            name: None,
            labels: List::default(),
            provisioners: None,
            join_token: None,
            other_fleets: Vec::new(),
            cache: CacheSizes::default(),
            limits: Limits::default(),
            timeouts: Timeouts::default(),
        }
    }
}

impl Default for CacheSizes {
    fn default() -> Self {
        Self { memory: Size::mib(256), disk: Size(0) }
    }
}

impl Default for Limits {
    fn default() -> Self {
        let count = |count| NonZeroU32::new(count).expect("a default is not zero");
        let network = |text: &str| text.parse().expect("a default is valid");
        Self {
            connections: count(50_000),
            client_connections: count(1024),
            site_connections: None,
            client_handshakes: count(200),
            site_handshakes: None,
            client_requests: None,
            site_requests: None,
            waiting: count(16_384),
            client_waiting: count(2048),
            site_waiting: count(8192),
            exempt: List(["127.0.0.0/8", "::1"].map(network).into()),
            streams: count(128),
            head: Size::kib(64),
            evidence: count(10),
            owners: count(256),
        }
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            handshake: Period::seconds(10),
            head: Period::seconds(20),
            body: Period::seconds(60),
            send: Period::seconds(60),
            idle: Period::seconds(75),
            drain: Period::seconds(30),
        }
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let address = match text.trim().strip_prefix("localhost:") {
            Some(port) => port.parse().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into()).ok(),
            None => text.trim().parse().ok(),
        };
        address.map(Self).ok_or_else(|| AddressError(text.to_owned()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

notation::serde_as_text!(Address);

pub fn worker_count<'de, D: Deserializer<'de>>(from: D) -> Result<Option<NonZeroUsize>, D::Error> {
    let count = usize::try_from(i64::deserialize(from)?).ok().filter(|&count| count <= MAX_WORKERS);
    let refusal =
        || format!("workers must be from 1 to {MAX_WORKERS}; leave it out for one a core");
    count.and_then(NonZeroUsize::new).map(Some).ok_or_else(|| D::Error::custom(refusal()))
}

fn head_size<'de, D: Deserializer<'de>>(from: D) -> Result<Size, D::Error> {
    let size = Size::deserialize(from)?;
    if !(Size::kib(8)..=Size::mib(1)).contains(&size) {
        return Err(D::Error::custom("the limit on a request's head must be from 8KiB to 1MiB"));
    }
    Ok(size)
}

pub(crate) fn timeout<'de, D: Deserializer<'de>>(from: D) -> Result<Period, D::Error> {
    let period = Period::deserialize(from)?;
    if period.0 < Duration::from_millis(500) {
        return Err(D::Error::custom("a timeout must be at least 500ms"));
    }
    Ok(period)
}

#[cfg(test)]
mod tests {
    use notation::{ConfigFile, Format};

    use super::*;

    fn parse(text: &str) -> Result<Settings, String> {
        ConfigFile::new("edge.toml".as_ref(), text.as_bytes()).parse().map_err(|e| e.to_string())
    }

    #[test]
    fn origins_are_where_the_operator_allows() {
        let allows = |text, ip: &str| parse(text).unwrap().allows_origin(ip.parse().unwrap());
        for ip in ["127.0.0.2", "0.0.0.0", "169.254.0.1", "::1", "::", "fe80::1"] {
            assert!(allows("", ip) && !allows("origin_networks = []", ip), "{ip}");
        }
        assert!(allows("origin_networks = []", "192.0.2.1"));
        assert!(!allows("origin_networks = '10.0.0.0/8'", "192.0.2.1"));
    }

    #[test]
    fn settings_survive_the_trip_from_the_parent() {
        let format = Format::new("settings", 1);
        for text in ["", "listen = ['localhost:1', '[::]:443']\nworkers = 3\ncache.memory = '1GiB'"]
        {
            let settings = parse(text).unwrap();
            assert_eq!(format.decode::<Settings>(&format.encode(&settings)).unwrap(), settings);
        }
    }

    #[test]
    fn a_value_that_cannot_work_is_refused_with_its_line() {
        for (text, cause) in [
            ("listen = ':443'", "\"0.0.0.0:443\""),
            ("workers = 0", "from 1 to 1024"),
            ("tenancy = 'conclaves'", "did you mean `conclave`?"),
            ("workers = -1", "from 1 to 1024"),
            ("limits.head = '1KiB'", "from 8KiB to 1MiB"),
            ("timeouts.idle = '0s'", "at least 500ms"),
            ("timeouts.idel = '1s'", "idle"),
        ] {
            let error = parse(&format!("\n{text}")).unwrap_err();
            assert!(error.starts_with("edge.toml:2:") && error.contains(cause), "{error}");
        }
    }
}
