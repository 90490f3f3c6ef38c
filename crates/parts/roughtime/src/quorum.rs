//! Asks all the servers at once, until enough of them agree.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use clock::{Interval, Time};
use manifest::TimeTrust;
use notation::printable;
use roughenough_protocol::request::MAX_RESPONSE_SIZE;
use secret::PublicKey;

use crate::{Query, tcp};

#[derive(Debug, thiserror::Error)]
#[error("no signed time, for which {quorum} of {servers} time servers must agree: {heard}")]
pub struct NoQuorum {
    quorum: usize,
    servers: usize,
    heard: String,
}

/// Waits are counted and not timed, because the clock that would time them may be frozen.
const SENDS: u32 = 4;
const RESEND: Duration = Duration::from_millis(500);
/// With room for a name to resolve.
const DEADLINE: Duration = Duration::from_secs(5);
pub(crate) const MOST_ADDRESSES: usize = 4;

pub(crate) fn ask(
    trust: &TimeTrust,
    addresses: &[(PublicKey, String)],
) -> Result<Interval, NoQuorum> {
    let (start, (sender, answers)) = (Instant::now(), mpsc::channel());
    let mut heard = Vec::new();
    // Only the measured keys count, whatever the host lists.
    for &key in trust.keys() {
        let query = Query::new(key, secret::random());
        let mut own = addresses.iter().filter(|(listed, _)| *listed == key).peekable();
        if own.peek().is_none() {
            heard.push(format!("{key} has no address"));
        }
        for (_, address) in own.take(MOST_ADDRESSES) {
            let (query, address, sender) = (query.clone(), address.clone(), sender.clone());
            let asking = move || _ = sender.send((key, exchange(&query, &address), address));
            if let Err(error) = thread::Builder::new().name("time query".into()).spawn(asking) {
                heard.push(format!("cannot start a thread: {error}"));
            }
        }
    }
    drop(sender);

    // A server has one vote, at however many addresses it answers.
    let mut votes = BTreeMap::new();
    while let Ok((key, answer, address)) =
        answers.recv_timeout(DEADLINE.saturating_sub(start.elapsed()))
    {
        heard.push(match answer {
            Ok(signed) => {
                votes.insert(key, signed);
                let middle = signed.earliest + (signed.latest - signed.earliest) / 2;
                format!("{} says {middle}", printable(&address))
            }
            Err(cause) => format!("{}: {cause}", printable(&address)),
        });
        // Each was signed at some moment since the start.
        let since = start.elapsed().min(DEADLINE);
        let widen = |signed: &Interval| Interval { latest: signed.latest + since, ..*signed };
        let intervals: Vec<Interval> = votes.values().map(widen).collect();
        if let Some(agreed) = agree(&intervals, trust.quorum()) {
            return Ok(agreed);
        }
    }
    if start.elapsed() >= DEADLINE {
        heard.push(format!("a name did not resolve within {DEADLINE:?}"));
    }
    Err(NoQuorum { quorum: trust.quorum(), servers: trust.keys().len(), heard: heard.join("; ") })
}

/// From the first to the last moment that `quorum` intervals share. While fewer than that many
/// servers lie, an honest one vouches for each end.
pub(crate) fn agree(intervals: &[Interval], quorum: usize) -> Option<Interval> {
    let shared = |moment: &Time| {
        let holding = intervals.iter().filter(|it| (it.earliest..=it.latest).contains(moment));
        holding.count() >= quorum
    };
    Some(Interval {
        earliest: intervals.iter().map(|it| it.earliest).filter(shared).min()?,
        latest: intervals.iter().map(|it| it.latest).filter(shared).max()?,
    })
}

/// Each try goes to the name's next IP address, and a late reply to an earlier one still counts.
fn exchange(query: &Query, address: &str) -> Result<Interval, String> {
    let over_tcp = address.strip_prefix(tcp::SCHEME);
    let resolved = notation::resolver::resolve(over_tcp.unwrap_or(address));
    let resolved = resolved.map_err(|error| error.to_string())?;
    let servers: Vec<SocketAddr> = resolved.into_iter().take(SENDS as usize).collect();
    if over_tcp.is_some() {
        return tcp::exchange(query, &servers);
    }
    let mut sockets: Vec<Option<UdpSocket>> = servers.iter().map(|_| None).collect();
    let (mut cause, mut reply) = (None, [0; MAX_RESPONSE_SIZE]);
    for turn in (0..servers.len()).cycle().take(SENDS as usize) {
        let mut attempt = || {
            let socket = match &mut sockets[turn] {
                Some(socket) => socket,
                none => none.insert(connect(servers[turn])?),
            };
            socket.send(query.packet())?;
            socket.recv(&mut reply)
        };
        cause = match attempt() {
            Ok(length) => match query.check(&reply[..length]) {
                Ok(signed) => return Ok(signed),
                Err(error) => Some(error.to_string()),
            },
            Err(error) if error.kind() == ErrorKind::WouldBlock => cause,
            Err(error) => cause.or(Some(error.to_string())),
        };
    }
    // A server is also silent when it is asked for a key that it does not have.
    Err(cause.unwrap_or_else(|| "no reply; check its address and its key".into()))
}

fn connect(server: SocketAddr) -> io::Result<UdpSocket> {
    let socket = match server {
        SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)),
        SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)),
    }?;
    socket.connect(server)?;
    socket.set_read_timeout(Some(RESEND))?;
    Ok(socket)
}
