//! The PROXY protocol's header, versions 1 and 2, with which a load balancer names the visitor.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

const TEXT_START: &[u8] = b"PROXY ";
const BINARY_START: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
/// With its line end. The protocol sets this.
const LONGEST_TEXT: usize = 107;
const BINARY_FIXED: usize = 16;
/// Of addresses and extensions. Cloud balancers add a few dozen bytes.
const LONGEST_BINARY_REST: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyHeader {
    /// There is no address if the balancer speaks for itself, as in a health check.
    Whole {
        length: usize,
        client: Option<IpAddr>,
    },
    Incomplete,
    Invalid,
}

impl ProxyHeader {
    /// Reads the header at the start of a connection's bytes.
    pub fn parse(bytes: &[u8]) -> Self {
        let parsed = if bytes.starts_with(TEXT_START) {
            text(bytes)
        } else if bytes.starts_with(BINARY_START) {
            binary(bytes)
        } else {
            (TEXT_START.starts_with(bytes) || BINARY_START.starts_with(bytes))
                .then_some(Self::Incomplete)
        };
        parsed.unwrap_or(Self::Invalid)
    }

    /// A header of version 1. Its two addresses must be of one family.
    pub(crate) fn line(client: SocketAddr, server: SocketAddr) -> String {
        let long = |ip| match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let addresses = match (client.ip().to_canonical(), server.ip().to_canonical()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => format!("TCP4 {from} {to}"),
            (from, to) => format!("TCP6 {} {}", long(from), long(to)),
        };
        format!("PROXY {addresses} {} {}\r\n", client.port(), server.port())
    }
}

fn text(bytes: &[u8]) -> Option<ProxyHeader> {
    let Some(end) = bytes.iter().take(LONGEST_TEXT).position(|&byte| byte == b'\n') else {
        return (bytes.len() < LONGEST_TEXT).then_some(ProxyHeader::Incomplete);
    };
    let line = std::str::from_utf8(&bytes[..end]).ok()?.strip_suffix('\r')?;
    let client = match line.split(' ').collect::<Vec<_>>()[1..] {
        ["UNKNOWN", ..] => None,
        [family @ ("TCP4" | "TCP6"), from, to, from_port, to_port] => {
            let address = |text: &str| {
                text.parse().ok().filter(|ip: &IpAddr| ip.is_ipv4() == (family == "TCP4"))
            };
            address(to).and(from_port.parse::<u16>().ok()).and(to_port.parse::<u16>().ok())?;
            Some(address(from)?.to_canonical())
        }
        _ => return None,
    };
    Some(ProxyHeader::Whole { length: end + 1, client })
}

fn binary(bytes: &[u8]) -> Option<ProxyHeader> {
    const LOCAL: u8 = 0x20;
    const PROXY: u8 = 0x21;
    let Some(&[command, family, high, low]) = bytes.get(BINARY_START.len()..BINARY_FIXED) else {
        return Some(ProxyHeader::Incomplete);
    };
    let rest = usize::from(u16::from_be_bytes([high, low]));
    if rest > LONGEST_BINARY_REST || !matches!(command, LOCAL | PROXY) {
        return None;
    }
    let length = BINARY_FIXED + rest;
    let Some(rest) = bytes.get(BINARY_FIXED..length) else { return Some(ProxyHeader::Incomplete) };
    // Two addresses and two ports come first. The high half of `family` says which kind.
    let client = match (command, family >> 4) {
        (LOCAL, _) | (_, 0 | 3) => None,
        (_, 1) => Some(Ipv4Addr::from(*rest.get(..12)?.first_chunk::<4>()?).into()),
        (_, 2) => Some(Ipv6Addr::from(*rest.get(..36)?.first_chunk::<16>()?).to_canonical()),
        _ => return None,
    };
    Some(ProxyHeader::Whole { length, client })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn version_2(command: u8, family: u8, rest: &[u8]) -> Vec<u8> {
        [BINARY_START, &[command, family], &u16::try_from(rest.len()).unwrap().to_be_bytes(), rest]
            .concat()
    }

    #[test]
    fn a_header_is_incomplete_until_its_last_byte_and_ignores_what_follows() {
        let ipv6 = [&"2001:db8::7".parse::<Ipv6Addr>().unwrap().octets()[..], &[0; 20]].concat();
        for (header, client) in [
            (b"PROXY TCP4 192.0.2.7 192.0.2.1 50000 443\r\n".to_vec(), Some("192.0.2.7")),
            (b"PROXY TCP6 ::ffff:192.0.2.7 ::1 1 443\r\n".to_vec(), Some("192.0.2.7")),
            (b"PROXY UNKNOWN\r\n".to_vec(), None),
            (
                version_2(0x21, 0x11, &[192, 0, 2, 7, 192, 0, 2, 1, 0, 1, 1, 187, 4, 0, 1, 0]),
                Some("192.0.2.7"),
            ),
            (version_2(0x21, 0x21, &ipv6), Some("2001:db8::7")),
            (version_2(0x20, 0x11, &[9; 12]), None),
        ] {
            assert!(
                (0..header.len())
                    .all(|cut| ProxyHeader::parse(&header[..cut]) == ProxyHeader::Incomplete)
            );
            let whole = ProxyHeader::Whole {
                length: header.len(),
                client: client.map(|ip| ip.parse().unwrap()),
            };
            assert_eq!(ProxyHeader::parse(&[&header[..], b"\x16\r\n"].concat()), whole);
        }
    }

    #[test]
    fn anything_else_is_invalid() {
        for bytes in [
            b"\x16".to_vec(),
            b"POST / HTTP/1.1".to_vec(),
            b"PROXY TCP4 ::1 ::1 1 2\r\n".to_vec(),
            b"PROXY TCP4 192.0.2.7 192.0.2.1 1 65536\r\n".to_vec(),
            b"PROXY TCP4 192.0.2.7 192.0.2.1 1 2\n".to_vec(),
            [TEXT_START, &[b' '; 200]].concat(),
            version_2(0x11, 0x11, &[0; 12]),
            version_2(0x21, 0x11, &[0; 11]),
            version_2(0x21, 0x41, &[0; 12]),
            version_2(0x21, 0x11, &[0; 5000]),
        ] {
            assert_eq!(ProxyHeader::parse(&bytes), ProxyHeader::Invalid, "{bytes:?}");
        }
    }
}
