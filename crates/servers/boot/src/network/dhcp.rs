//! A DHCP client (RFC 2131, with the options of RFC 2132). It renews by asking from the start.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use ipnet::Ipv4Net;
use socket2::{Domain, Socket, Type};

use super::Interface;

/// A server's message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    kind: u8,
    server: Ipv4Addr,
    pub address: Ipv4Net,
    pub router: Option<Ipv4Addr>,
    pub dns: Vec<Ipv4Addr>,
    pub mtu: Option<u16>,
    seconds: u32,
}

const COOKIE: [u8; 4] = [99, 130, 83, 99];
const COOKIE_AT: usize = 236;

const DISCOVER: u8 = 1;
const OFFER: u8 = 2;
const REQUEST: u8 = 3;
const ACK: u8 = 5;

const PAD: u8 = 0;
const MASK: u8 = 1;
const ROUTER: u8 = 3;
const DNS: u8 = 6;
const MTU: u8 = 26;
const WANTED_ADDRESS: u8 = 50;
const LEASE_TIME: u8 = 51;
const KIND: u8 = 53;
const SERVER: u8 = 54;
const WANTED_OPTIONS: u8 = 55;
const END: u8 = 255;

const TRIES: u32 = 20;
const WAIT: Duration = Duration::from_secs(3);
pub(super) const SHORTEST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(24 * 3600);
/// As many as the resolver uses.
const MOST_DNS: usize = 3;

pub(super) fn lease(interface: &Interface, held: Option<Ipv4Addr>) -> io::Result<Reply> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    socket.bind_device(Some(interface.name.as_bytes()))?;
    socket.set_broadcast(true)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, 68)).into())?;
    let (socket, id) = (UdpSocket::from(socket), secret::random());
    let ask = |kind, answer, addresses: &[(u8, Ipv4Addr)]| {
        // A link that is not up yet refuses it, which is the same as losing it.
        _ = socket.send_to(&message(kind, id, interface.mac, addresses), (Ipv4Addr::BROADCAST, 67));
        let (start, mut packet) = (Instant::now(), [0; 1500]);
        loop {
            socket.set_read_timeout(Some(WAIT.checked_sub(start.elapsed())?)).ok()?;
            let length = socket.recv(&mut packet).ok()?;
            if let Some(reply) = Reply::parse(&packet[..length], id).filter(|it| it.kind == answer)
            {
                return Some(reply);
            }
        }
    };
    let attempt = |_| {
        let offer = ask(DISCOVER, OFFER, held.map(|it| (WANTED_ADDRESS, it)).as_slice())?;
        ask(REQUEST, ACK, &[(WANTED_ADDRESS, offer.address.addr()), (SERVER, offer.server)])
    };
    let silence = "no DHCP server answers; `phoenix image config --address` sets an address";
    (0..TRIES).find_map(attempt).ok_or_else(|| io::Error::other(silence))
}

fn message(kind: u8, id: [u8; 4], mac: [u8; 6], addresses: &[(u8, Ipv4Addr)]) -> Vec<u8> {
    // With no address yet, only a broadcast reaches this socket (RFC 2131, 4.1).
    let (from_ethernet, by_broadcast) = ([1, 1, 6, 0], [0, 0, 0x80, 0]);
    let mut packet = [&from_ethernet[..], &id, &by_broadcast, &[0; 16], &mac].concat();
    packet.resize(COOKIE_AT, 0);
    packet.extend(COOKIE);
    packet.extend([KIND, 1, kind, WANTED_OPTIONS, 4, MASK, ROUTER, DNS, MTU]);
    for (code, address) in addresses {
        packet.extend([*code, 4].into_iter().chain(address.octets()));
    }
    packet.push(END);
    // The least that relays pass on (RFC 1542, 2.1).
    packet.resize(300, PAD);
    packet
}

impl Reply {
    /// `None` unless it is well formed, answers the request `id`, and gives an address.
    pub fn parse(packet: &[u8], id: [u8; 4]) -> Option<Self> {
        let (head, rest) = packet.split_at_checked(COOKIE_AT)?;
        let (mut rest, mut options) = (rest.strip_prefix(&COOKIE)?, Vec::new());
        loop {
            rest = match rest {
                [] | [END, ..] => break,
                [PAD, rest @ ..] => rest,
                [code, length, rest @ ..] => {
                    let (value, rest) = rest.split_at_checked((*length).into())?;
                    options.push((*code, value));
                    rest
                }
                [_] => return None,
            };
        }
        let option = |code| options.iter().find(|it| it.0 == code).map_or(&[][..], |it| it.1);
        let addresses = |code| option(code).as_chunks::<4>().0.iter().map(|&it| Ipv4Addr::from(it));
        let address = Ipv4Addr::from(*head[16..].first_chunk::<4>()?);
        if head[0] != 2 || head[4..8] != id || address.is_unspecified() {
            return None;
        }
        let mask = addresses(MASK).next().unwrap_or(Ipv4Addr::BROADCAST);
        Some(Self {
            kind: *option(KIND).first()?,
            server: addresses(SERVER).next()?,
            address: Ipv4Net::with_netmask(address, mask).ok()?,
            router: addresses(ROUTER).next(),
            dns: addresses(DNS).take(MOST_DNS).collect(),
            mtu: option(MTU).try_into().ok().map(u16::from_be_bytes),
            seconds: option(LEASE_TIME).try_into().map_or(u32::MAX, u32::from_be_bytes),
        })
    }

    pub(super) fn renew_after(&self) -> Duration {
        Duration::from_secs((self.seconds / 2).into()).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_counts_only_if_it_is_whole_and_answers_this_request() {
        let mut packet = [&[2, 1, 6, 0, 7, 7, 7, 7][..], &[0; 8], &[192, 0, 2, 5]].concat();
        packet.resize(COOKIE_AT, 0);
        packet.extend(COOKIE);
        packet.extend([KIND, 1, ACK, PAD, SERVER, 4, 192, 0, 2, 1, MASK, 4, 255, 255, 254, 0]);
        packet.extend([ROUTER, 4, 192, 0, 2, 2, DNS, 8, 192, 0, 2, 3, 192, 0, 2, 4]);
        packet.extend([MTU, 2, 5, 180, LEASE_TIME, 4, 0, 0, 0, 100]);
        let (reply, host) =
            (Reply::parse(&packet, [7; 4]).unwrap(), |n| Ipv4Addr::new(192, 0, 2, n));
        assert_eq!((reply.address.to_string(), reply.mtu), ("192.0.2.5/23".into(), Some(1460)));
        assert_eq!((reply.router, &reply.dns[..]), (Some(host(2)), &[host(3), host(4)][..]));
        assert_eq!(reply.renew_after(), Duration::from_secs(50));
        assert_eq!(Reply::parse(&packet, [8; 4]), None);
        assert_eq!(Reply::parse(&packet[..packet.len() - 1], [7; 4]), None);
    }
}
