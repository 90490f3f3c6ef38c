//! The operator's `[time]` table.

use std::net::SocketAddr;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use manifest::{TimeTrust, TimeTrustError};
use notation::{Domain, List, Period};
use secret::PublicKey;
use serde::Deserialize;

use crate::quorum::MOST_ADDRESSES;
use crate::tcp;

/// Each server's key, with a host and port at which to ask it. A key may come several times.
pub type Addresses = Vec<(PublicKey, String)>;

/// The table, parted into what is measured and what is not.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Written")]
pub struct Table {
    pub trust: TimeTrust,
    pub addresses: Addresses,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    servers: List<WrittenServer>,
    quorum: Option<usize>,
    outage: Option<Period>,
    requests: Option<u64>,
    signatures: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenServer {
    address: List<Address>,
    key: ServerKey,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Address(String);

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct ServerKey(PublicKey);

impl Table {
    /// One server, with the default limits.
    pub fn single(key: PublicKey, address: SocketAddr) -> Self {
        let trust = TimeTrust::new(vec![key], None).expect("one is a majority of one");
        Self { trust, addresses: vec![(key, address.to_string())] }
    }
}

impl TryFrom<Written> for Table {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let Written { servers, quorum, outage, requests, signatures } = written;
        if servers.iter().any(|server| !(1..=MOST_ADDRESSES).contains(&server.address.len())) {
            return Err(format!("a time server has from 1 to {MOST_ADDRESSES} addresses"));
        }
        let trust = TimeTrust::new(servers.iter().map(|server| server.key.0).collect(), quorum)
            .and_then(|trust| trust.with_limits(outage, requests, signatures))
            .map_err(|error: TimeTrustError| error.to_string())?;
        let addresses = servers.0.into_iter().flat_map(|WrittenServer { address, key }| {
            address.0.into_iter().map(move |address| (key.0, address.0))
        });
        Ok(Self { trust, addresses: addresses.collect() })
    }
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (scheme, bare) = match text.trim().strip_prefix(tcp::SCHEME) {
            Some(bare) => (tcp::SCHEME, bare),
            None => ("", text.trim().trim_start_matches("udp://")),
        };
        let named = || {
            let (host, port) = bare.rsplit_once(':')?;
            let host = Domain::from_str(host).ok()?;
            let is_name = host.wildcard_parent().is_none() && host.ip().is_none();
            Some(format!("{host}:{}", port.parse::<u16>().ok()?)).filter(|_| is_name)
        };
        let address = bare.parse::<SocketAddr>().ok().map(|it| it.to_string()).or_else(named);
        address.map(|address| Self(format!("{scheme}{address}"))).ok_or_else(|| {
            format!("{text:?} is not a host and a port, such as \"time.example.com:2002\"")
        })
    }
}

impl TryFrom<String> for ServerKey {
    type Error = &'static str;

    /// Those who run Roughtime servers publish their keys in Base64.
    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        let bytes = || hex::decode(text).ok().or_else(|| STANDARD.decode(text).ok());
        let key = text.parse().ok().or_else(|| bytes()?.try_into().ok().map(PublicKey));
        key.map(Self).ok_or(
            "a time server's key is \"ed25519:\" and 64 hexadecimal digits, or 32 bytes in Base64",
        )
    }
}

#[cfg(test)]
mod tests {
    use notation::ConfigFile;

    use super::*;

    const KEY: PublicKey = PublicKey([0xfb; 32]);

    fn parse(text: &str) -> Result<Table, String> {
        ConfigFile::new("t.toml".as_ref(), text.as_bytes()).parse().map_err(|e| e.to_string())
    }

    #[test]
    fn every_spelling_of_a_key_and_an_address_reads_the_same() {
        for key in [KEY.to_string(), hex::encode(KEY.0), STANDARD.encode(KEY.0)] {
            let addresses = "['Time.Example.:2002', 'udp://[::1]:3']";
            let table = parse(&format!("servers = {{ address = {addresses}, key = '{key}' }}"));
            let Table { trust, addresses } = table.unwrap();
            assert_eq!((trust.keys(), trust.quorum()), (&[KEY][..], 1));
            assert_eq!(addresses, [(KEY, "time.example:2002".into()), (KEY, "[::1]:3".into())]);
        }
    }

    #[test]
    fn a_table_that_cannot_work_is_refused_with_the_cause() {
        let server = format!("{{ address = 'a.example:1', key = '{KEY}' }}");
        for (text, cause) in [
            ("servers = []".into(), "from 1 to 16"),
            (format!("servers = [{server}, {server}]"), "two time servers have the key"),
            (format!("servers = {server}\nquorum = 0"), "majority"),
            (format!("servers = {server}\noutage = '1s'"), "`outage` must be"),
            (format!("servers = {server}\nrequests = 1"), "at least 1000"),
            (format!("servers = {server}\nqourum = 1"), "quorum"),
            (format!("servers = {}", server.replace(":1", "")), "a host and a port"),
            (format!("servers = {}", server.replace("fb'", "'")), "Base64"),
        ] {
            let error = parse(&text).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
