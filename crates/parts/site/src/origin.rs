//! Where a site's content comes from.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use notation::{Domain, List};
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Health;

/// Written as a URL alone, or as a table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct Origin {
    pub url: OriginUrl,
    /// Where to connect, if not to the URL's host. The certificate is still checked for that host.
    #[serde(default, skip_serializing_if = "List::is_empty")]
    pub address: List<Address>,
    /// The `Host` that the origin gets, if not the visitor's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<Address>,
    /// The owner's word that the host may read this origin's traffic.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_plain: bool,
    /// Used only while no other origin answers.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub backup: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub http2: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<Health>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OriginUrl {
    pub tls: bool,
    pub host: Domain,
    pub port: u16,
    /// Goes in front of each request's path. It is empty or starts with `/`, and never ends in one.
    pub path: String,
}

/// A name or an IP address, with or without a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub host: Domain,
    pub port: Option<u16>,
}

impl Origin {
    /// Whether every connection stays on this machine, whatever a resolver says.
    pub fn is_loopback(&self) -> bool {
        let local = |host: &Domain| {
            host.as_str() == "localhost" || host.ip().is_some_and(|ip| ip.is_loopback())
        };
        match &*self.address {
            [] => local(&self.url.host),
            addresses => addresses.iter().all(|address| local(&address.host)),
        }
    }

    /// Plain HTTP needs the owner's word. Loopback is as good only under `sim`: in a real TEE the
    /// host may be the one that answers there.
    pub fn is_permitted(&self, only_sim: bool) -> bool {
        self.url.tls || self.allow_plain || (only_sim && self.is_loopback())
    }
}

impl From<OriginUrl> for Origin {
    fn from(url: OriginUrl) -> Self {
        Self {
            url,
            address: List::default(),
            host: None,
            allow_plain: false,
            backup: false,
            http2: false,
            health: None,
        }
    }
}

impl Serialize for Origin {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        Origin::serialize(self, to)
    }
}

impl<'de> Deserialize<'de> for Origin {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct UrlOrTable;

        impl<'de> Visitor<'de> for UrlOrTable {
            type Value = Origin;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a URL, or a table with `url`")
            }

            fn visit_str<E: Error>(self, url: &str) -> Result<Origin, E> {
                url.parse::<OriginUrl>().map(Origin::from).map_err(E::custom)
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Origin, A::Error> {
                Origin::deserialize(MapAccessDeserializer::new(table))
            }
        }

        from.deserialize_any(UrlOrTable)
    }
}

impl FromStr for OriginUrl {
    /// Does not repeat the URL, which may hold a password.
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (tls, rest) = match text.trim().split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => (true, rest),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => (false, rest),
            _ => return Err("an origin's URL starts with https:// or http://".into()),
        };
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        if rest.contains(['?', '#']) || authority.contains('@') {
            return Err("an origin's URL has no user, password, query or fragment".into());
        }
        let Address { host, port } = authority.parse()?;
        let path = notation::percent_encoded(path.trim_end_matches('/').as_bytes(), b"%");
        Ok(Self { tls, host, port: port.unwrap_or(default_port(tls)), path })
    }
}

impl fmt::Display for OriginUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let port = Some(self.port).filter(|&port| port != default_port(self.tls));
        let scheme = if self.tls { "https" } else { "http" };
        write!(f, "{scheme}://{}{}", Address { host: self.host.clone(), port }, self.path)
    }
}

fn default_port(tls: bool) -> u16 {
    if tls { 443 } else { 80 }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
                let port = port.parse().ok().filter(|&port: &u16| port != 0);
                (host, Some(port.ok_or("a port is a number from 1 to 65535")?))
            }
            _ => (text, None),
        };
        let host = host.parse::<Domain>().map_err(|error| error.to_string())?;
        match host.wildcard_parent() {
            Some(_) => Err("an origin's name cannot be a wildcard".into()),
            None => Ok(Self { host, port }),
        }
    }
}

/// As in a URL or a `Host` header.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.ip() {
            Some(IpAddr::V6(ip)) => write!(f, "[{ip}]")?,
            _ => write!(f, "{}", self.host)?,
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

notation::serde_as_text!(OriginUrl);
notation::serde_as_text!(Address);

#[cfg(test)]
mod tests {
    use super::*;

    fn origin(url: &str) -> Origin {
        url.parse::<OriginUrl>().unwrap().into()
    }

    #[test]
    fn a_final_slash_a_path_and_an_ipv6_address_all_work() {
        for (written, meant) in [
            ("HTTPS://Origin.Example.com.:443/", "https://origin.example.com"),
            ("http://[::1]:8080/my app/", "http://[::1]:8080/my%20app"),
            ("https://[2001:db8::1]", "https://[2001:db8::1]"),
            ("https://bücher.example/a%2Fb", "https://xn--bcher-kva.example/a%2Fb"),
        ] {
            assert_eq!(origin(written).url.to_string(), meant);
            assert_eq!(origin(written), origin(meant));
        }
    }

    #[test]
    fn a_bad_url_is_refused_without_repeating_its_password() {
        for url in ["a.test", "ftp://a.test", "https://", "https://a.test:0", "https://a.test/?q"] {
            assert!(url.parse::<OriginUrl>().is_err(), "{url}");
        }
        assert!(!"https://u:hunter2@a.test".parse::<OriginUrl>().unwrap_err().contains("hunter2"));
    }

    #[test]
    fn plain_http_needs_loopback_under_sim_or_the_owners_word() {
        assert!(origin("http://localhost:1").is_permitted(true));
        assert!(!origin("http://localhost:1").is_permitted(false));
        assert!(!origin("http://192.0.2.1").is_permitted(true));
        assert!(Origin { allow_plain: true, ..origin("http://192.0.2.1") }.is_permitted(false));
        let elsewhere = List(vec!["192.0.2.1".parse().unwrap()]);
        assert!(!Origin { address: elsewhere, ..origin("http://localhost") }.is_permitted(true));
    }
}
