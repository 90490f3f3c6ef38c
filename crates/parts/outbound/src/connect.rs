//! From an origin's name to an open stream.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, Shared};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use http::uri::{Authority, PathAndQuery};
use http::{HeaderValue, Version};
use notation::resolver;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};

use crate::socket::Socket;
use crate::tls::{Connector, Trust};
use crate::{Error, Origin, Reach, Scheme, SetupError};

/// The head start that each address has over the next (RFC 8305, section 5).
const STAGGER: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 16;
/// The system's resolver does not tell a record's lifetime.
const KEEP_ADDRESSES: Duration = Duration::from_secs(10);
const KEEP_NO_ADDRESS: Duration = Duration::from_secs(1);

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub(crate) type Stream = Box<dyn Duplex>;

/// An [`Origin`] that has been checked.
pub(crate) struct Endpoint {
    /// Empty, or with a first slash and no final one.
    pub(crate) base_path: String,
    pub(crate) host_header: Option<HeaderValue>,
    /// The `Host` of a request that has none.
    pub(crate) authority: HeaderValue,
    pub(crate) scheme: Scheme,
    pub(crate) http2: bool,
    address: Address,
    reach: Reach,
    tls_for_http1: Option<Connector>,
    tls_for_http2: Option<Connector>,
}

enum Address {
    Fixed(Vec<SocketAddr>),
    Name { host: String, port: u16, lookup: Mutex<Option<Lookup>> },
}

/// A lookup holds a thread and cannot be cancelled, so an origin has at most one at a time.
type Lookup = Shared<BoxFuture<'static, (Arc<[SocketAddr]>, Instant)>>;

impl Endpoint {
    pub(crate) fn new(
        origin: &Origin,
        trust: &Arc<Trust>,
        reach: Reach,
    ) -> Result<Self, SetupError> {
        let host = unbracket(&origin.host);
        let name = ServerName::try_from(host.to_owned()).or(Err(SetupError::Host))?;
        let mut authority = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
        if !matches!((origin.scheme, origin.port), (Scheme::Http, 80) | (Scheme::Https, 443)) {
            authority = format!("{authority}:{}", origin.port);
        }
        let base_path = match origin.base_path.trim_matches('/') {
            "" => String::new(),
            path => format!("/{path}"),
        };
        if !PathAndQuery::try_from(format!("{base_path}/"))
            .is_ok_and(|p| p.path().len() > base_path.len())
        {
            return Err(SetupError::BasePath);
        }
        let is_tls = origin.scheme == Scheme::Https;
        Ok(Self {
            base_path,
            reach,
            scheme: origin.scheme,
            http2: origin.http2,
            host_header: origin.host_header.as_deref().map(host_value).transpose()?,
            authority: host_value(&authority)?,
            address: match &origin.address {
                Some((host, port)) => Address::new(unbracket(host), *port),
                None => Address::new(host, origin.port),
            },
            tls_for_http1: is_tls.then(|| trust.connector(&name, b"http/1.1")),
            tls_for_http2: (is_tls && origin.http2).then(|| trust.connector(&name, b"h2")),
        })
    }

    pub(crate) async fn connect(&self, version: Version) -> Result<Stream, Error> {
        let mut addresses = match &self.address {
            Address::Fixed(addresses) => addresses.clone(),
            Address::Name { host, port, lookup } => resolve(host, *port, lookup).await.to_vec(),
        };
        let found = addresses.len();
        addresses.retain(|address| self.reach.0(address.ip().to_canonical()));
        if addresses.is_empty() && found > 0 {
            return Err(Error::OutOfReach);
        }
        let tcp = race(&addresses).await?;
        tcp.set_nodelay(true).map_err(|error| Error::Unreachable(error.kind()))?;
        let tcp = Socket(tcp);
        let is_http2 = version == Version::HTTP_2;
        let connector = if is_http2 { &self.tls_for_http2 } else { &self.tls_for_http1 };
        let Some(connector) = connector else { return Ok(Box::new(tcp)) };
        let stream = connector.connect(tcp).await?;
        if is_http2 && stream.get_ref().1.alpn_protocol().is_none() {
            return Err(Error::NoHttp2);
        }
        Ok(Box::new(stream))
    }
}

impl Address {
    fn new(host: &str, port: u16) -> Self {
        let plain = host.trim_end_matches('.').to_ascii_lowercase();
        if let Ok(ip) = host.parse::<IpAddr>() {
            Self::Fixed(vec![(ip, port).into()])
        } else if plain == "localhost" || plain.ends_with(".localhost") {
            // Plain HTTP is allowed to loopback, so the host's resolver must have no say in where
            // that is (RFC 6761, section 6.3).
            Self::Fixed(vec![
                (Ipv4Addr::LOCALHOST, port).into(),
                (Ipv6Addr::LOCALHOST, port).into(),
            ])
        } else {
            Self::Name { host: host.to_owned(), port, lookup: Mutex::default() }
        }
    }
}

fn unbracket(host: &str) -> &str {
    host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host)
}

pub(crate) fn host_value(text: &str) -> Result<HeaderValue, SetupError> {
    let valid = !text.contains('@') && text.parse::<Authority>().is_ok();
    HeaderValue::from_str(text).ok().filter(|_| valid).ok_or(SetupError::HostHeader)
}

async fn resolve(host: &str, port: u16, lookup: &Mutex<Option<Lookup>>) -> Arc<[SocketAddr]> {
    let current = {
        let mut lookup = lookup.lock();
        let old = lookup.take_if(|lookup| {
            lookup.clone().now_or_never().is_some_and(|(_, expiry)| expiry <= Instant::now())
        });
        let before = old.and_then(FutureExt::now_or_never).map(|(addresses, _)| addresses);
        lookup.get_or_insert_with(|| look_up(host.to_owned(), port, before)).clone()
    };
    current.await.0
}

/// While the resolver fails, the addresses from before stay in use.
fn look_up(host: String, port: u16, before: Option<Arc<[SocketAddr]>>) -> Lookup {
    let task =
        tokio::task::spawn_blocking(move || match resolver::resolve(&format!("{host}:{port}")) {
            Ok(found) => (alternate(found.into_iter()), Instant::now() + KEEP_ADDRESSES),
            Err(_) => (before.unwrap_or_default(), Instant::now() + KEEP_NO_ADDRESS),
        });
    task.map(|found| found.unwrap_or_else(|_| (Arc::default(), Instant::now()))).boxed().shared()
}

/// Takes turns between IPv6 and IPv4, so that a family with no route costs one delay and not one
/// for each of its addresses (RFC 8305, section 4).
fn alternate(found: impl Iterator<Item = SocketAddr>) -> Arc<[SocketAddr]> {
    let mut seen = [0, 0];
    let rank = |address: SocketAddr| {
        let count = &mut seen[usize::from(address.is_ipv4())];
        *count += 1;
        (*count, address)
    };
    let mut ranked: Vec<_> = found.map(rank).collect();
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().map(|(_, address)| address).take(MAX_ADDRESSES).collect()
}

async fn race(addresses: &[SocketAddr]) -> Result<TcpStream, Error> {
    let mut waiting = addresses.iter();
    let mut attempts = FuturesUnordered::new();
    let mut failure: Option<io::ErrorKind> = None;
    loop {
        attempts.extend(waiting.next().map(|&address| TcpStream::connect(address)));
        tokio::select! {
            attempt = attempts.next() => match attempt {
                Some(Ok(stream)) => return Ok(stream),
                Some(Err(error)) => failure = failure.or(Some(error.kind())),
                None => return Err(failure.map_or(Error::Unresolved, Error::Unreachable)),
            },
            () = sleep(STAGGER), if waiting.len() > 0 => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;

    #[tokio::test]
    async fn each_address_is_tried_until_one_accepts() {
        let refusing = TcpSocket::new_v4().unwrap();
        refusing.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let addresses = [refusing.local_addr().unwrap(), listener.local_addr().unwrap()];
        assert_eq!(race(&addresses).await.unwrap().peer_addr().unwrap(), addresses[1]);
        assert!(matches!(race(&[]).await, Err(Error::Unresolved)));
    }

    #[test]
    fn address_families_take_turns() {
        let [a, b, c] = ["[::1]:1", "[::1]:2", "127.0.0.1:3"].map(|text| text.parse().unwrap());
        assert_eq!(*alternate([a, b, c].into_iter()), [a, c, b]);
    }

    #[test]
    fn localhost_is_never_looked_up() {
        for name in ["localhost", "LocalHost.", "app.localhost"] {
            let Address::Fixed(addresses) = Address::new(name, 80) else { panic!("{name}") };
            assert!(addresses.iter().all(|address| address.ip().is_loopback()));
        }
        assert!(matches!(Address::new("localhost.example", 80), Address::Name { .. }));
    }

    #[tokio::test]
    async fn a_lookup_is_kept_and_an_old_one_is_made_again() {
        let stale = (Arc::from(["127.0.0.2:80".parse().unwrap()]), Instant::now());
        let lookup = Mutex::new(Some(async { stale }.boxed().shared()));
        // The system's resolver answers for this name without asking anyone.
        let first = resolve("127.0.0.1", 80, &lookup).await;
        assert_eq!(*first, ["127.0.0.1:80".parse().unwrap()]);
        assert!(Arc::ptr_eq(&first, &resolve("127.0.0.1", 80, &lookup).await));
    }
}
