//! The values of `match`.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use http::{HeaderMap, HeaderName};
use ipnet::IpNet;
use notation::{percent_decoded, serde_as_text, wildcard};

/// A path in which `*` stands for any text. `/cart/*` also matches `/cart`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct PathPattern {
    written: String,
    decoded: Vec<u8>,
}

/// `name` or `name=value`, for a cookie or a query argument. Both may have wildcards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct PairPattern(String);

/// `Name` or `Name: value`. The value may have wildcards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct HeaderPattern {
    name: HeaderName,
    value: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Method(http::Method);

/// An IP address, or a network in CIDR form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Network(IpNet);

impl PathPattern {
    /// Returns what the last `*` stood for.
    pub(super) fn matches<'a>(&self, path: &'a [u8]) -> Option<&'a [u8]> {
        let folder = || wildcard(self.decoded.strip_suffix(b"/*")?, path).map(|_| &path[..0]);
        wildcard(&self.decoded, path).or_else(folder)
    }
}

impl FromStr for PathPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.starts_with(['/', '*']) {
            return Err(format!("the path {text:?} starts with neither / nor *"));
        }
        if text.contains(['?', ';', '\\']) || text.contains("//") {
            let cause = "rules see a path with no ?, ;, \\ or //; `query` matches arguments";
            return Err(format!("the path {text:?} can never match: {cause}"));
        }
        Ok(Self { written: text.to_owned(), decoded: percent_decoded(text.as_bytes()).into() })
    }
}

impl PairPattern {
    pub(super) fn matches(&self, name: &[u8], value: &[u8]) -> bool {
        let (names, values) = self.0.split_once('=').unwrap_or((&self.0, "*"));
        wildcard(names.as_bytes(), name).and_then(|_| wildcard(values.as_bytes(), value)).is_some()
    }
}

impl FromStr for PairPattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim() {
            text if text.is_empty() || text.starts_with('=') => {
                Err("write \"name\" or \"name=value\"")
            }
            text => Ok(Self(text.to_owned())),
        }
    }
}

impl HeaderPattern {
    pub(super) fn matches(&self, headers: &HeaderMap) -> bool {
        let pattern = self.value.as_deref().unwrap_or("*").as_bytes();
        headers.get_all(&self.name).iter().any(|line| wildcard(pattern, line.as_bytes()).is_some())
    }
}

impl FromStr for HeaderPattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, value) = text.split_once(':').map_or((text, None), |(n, v)| (n, Some(v.trim())));
        let name: HeaderName =
            name.trim().parse().map_err(|_| "write \"Name\" or \"Name: value\"")?;
        // The edge drops these before rules see a request, so a denial would silently never apply.
        match name.as_str() {
            "host" | "x-forwarded-host" => Err("match the host with `host`"),
            "upgrade" | "connection" => {
                Err("rules do not see this header; match a WebSocket with \"Sec-WebSocket-Key\"")
            }
            "cf-connecting-ip" | "forwarded" | "true-client-ip" | "x-forwarded-for"
            | "x-real-ip" => {
                Err("rules do not see this header; match the visitor's address with `client`")
            }
            "x-forwarded-proto" => Err("rules do not see this header, and apply only to HTTPS"),
            _ => Ok(Self { name, value: value.map(str::to_owned) }),
        }
    }
}

impl Method {
    /// HEAD is a GET without the body (RFC 9110, 9.3.2), so it must not slip past a rule for GET.
    pub(super) fn matches(&self, method: &http::Method) -> bool {
        method.as_str().eq_ignore_ascii_case(self.0.as_str())
            || (self.0 == http::Method::GET && method == http::Method::HEAD)
    }
}

impl FromStr for Method {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let method = text.trim().to_ascii_uppercase().parse();
        method.map(Self).map_err(|_| format!("{text:?} is not a method; write several as a list"))
    }
}

impl Network {
    /// Whether an operator's list lets owners name this address. No list allows every address, and
    /// an empty one all but this machine and its link.
    pub fn admit(listed: Option<&[Self]>, ip: IpAddr) -> bool {
        match (listed, ip) {
            (None, _) => true,
            // Linux takes an unspecified address for loopback.
            (Some([]), IpAddr::V4(ip)) => {
                !(ip.is_loopback() || ip.is_link_local() || ip.octets()[0] == 0)
            }
            (Some([]), IpAddr::V6(ip)) => {
                !(ip.is_loopback() || ip.is_unicast_link_local() || ip.is_unspecified())
            }
            (Some(networks), _) => networks.iter().any(|network| network.contains(ip)),
        }
    }

    pub fn contains(self, client: IpAddr) -> bool {
        self.0.contains(&client.to_canonical())
    }
}

impl FromStr for Network {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = text.trim().parse().map(|ip: IpAddr| ip.to_canonical().into());
        let network = address.or_else(|_| text.trim().parse());
        network
            .map(Self)
            .map_err(|_| format!("{text:?} is not an address or a network like 192.0.2.0/24"))
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}

impl fmt::Display for PairPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for HeaderPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.name)?;
        self.value.iter().try_for_each(|value| write!(f, ": {value}"))
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

serde_as_text!(PathPattern);
serde_as_text!(PairPattern);
serde_as_text!(HeaderPattern);
serde_as_text!(Method);
serde_as_text!(Network);
