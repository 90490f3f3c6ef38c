//! Decides on one member's `bind`, `listen` and `connect`, and makes the calls that it allows.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use notation::log;
use rustix::io::Errno;
use socket2::{Domain, Protocol, Socket, Type};
use startup::Destination;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::call::{Answer, Call, Caller, namespace_of};
use super::{RELAYS, block_in, epoll};
use crate::relay::look_up;

pub(super) struct Gate {
    /// The member's exposed ports, with the host's sockets for those that are passed through.
    pub(super) own: BTreeMap<u16, Vec<TcpListener>>,
    /// Other members' exposed ports.
    pub(super) others: BTreeSet<u16>,
    /// By the address that the program dials.
    pub(super) ways: BTreeMap<SocketAddr, Way>,
    /// Its threads are in the host's network.
    pub(super) outside: Handle,
    pub(super) silent: watch::Sender<BTreeSet<u16>>,
}

pub(super) enum Way {
    Direct(Destination),
    /// Through the relay on this port.
    Relayed(u16),
}

/// A call on a TCP socket.
struct Request {
    call: Call,
    caller: Caller,
    socket: Socket,
    is_inside: bool,
}

impl Gate {
    /// Must run in the programs' namespace.
    pub(super) fn answer(self: Arc<Self>, calls: OwnedFd) -> io::Result<()> {
        let (calls, ours) =
            (Arc::new(calls), namespace_of(&Socket::new(Domain::IPV4, Type::STREAM, None)?)?);
        while let Some(call) = Call::next(&calls)? {
            let found = call.caller().and_then(|caller| {
                let socket = Socket::from(caller.descriptor(call.integer(0))?);
                let is_tcp =
                    socket.r#type()? == Type::STREAM && socket.protocol()? == Some(Protocol::TCP);
                Ok((is_tcp, namespace_of(&socket)? == ours, caller, socket))
            });
            match found {
                Ok((true, is_inside, caller, socket)) => {
                    self.decide(Request { call, caller, socket, is_inside })
                }
                // Landlock does not cover `listen`, so the kernel never gets to look its socket up again.
                Ok((false, _, _, socket)) if call.number() == libc::SYS_listen => {
                    call.answer(socket.listen(call.integer(1)).map(|()| Answer::Done));
                }
                Ok(_) => call.answer(Ok(Answer::LeftToKernel)),
                Err(error) => call.answer(Err(error)),
            }
        }
        Ok(())
    }

    fn decide(self: &Arc<Self>, request: Request) {
        let done = match request.call.number() {
            libc::SYS_bind => self.bind(&request),
            libc::SYS_listen => self.listen(&request),
            _ => {
                // It may wait for a resolver or a peer, and the program's other threads must not.
                let gate = self.clone();
                tokio::task::spawn_blocking(move || {
                    request.call.answer(gate.connect(&request).map(|()| Answer::Done))
                });
                return;
            }
        };
        request.call.answer(done.map(|()| Answer::Done));
    }

    fn bind(&self, request: &Request) -> io::Result<()> {
        let address = request.call.address()?;
        if !request.is_inside || self.others.contains(&address.port()) {
            return Err(Errno::ACCESS.into());
        }
        let lent = self.own.get(&address.port()).map_or(&[][..], Vec::as_slice);
        let of_family =
            |v4| lent.iter().find(|it| it.local_addr().is_ok_and(|own| own.is_ipv4() == v4));
        let takes_v4 = address.is_ipv4() || !request.socket.only_v6()?;
        if address.is_ipv6() && address.ip().is_unspecified() && takes_v4 && lent.len() > 1 {
            let port = address.port();
            log(format_args!(
                "the program takes port {port} on one socket, so `listen` can name only one address; \
                 [::] takes IPv4 too"
            ));
            return Err(Errno::ADDRNOTAVAIL.into());
        }
        match of_family(address.is_ipv4()).or_else(|| of_family(true).filter(|_| takes_v4)) {
            Some(listener) => request.swap(&listener.try_clone()?.into()),
            None => request.socket.bind(&address.into()),
        }
    }

    fn listen(&self, Request { call, socket, is_inside, .. }: &Request) -> io::Result<()> {
        let port = if *is_inside {
            let port = socket.local_addr()?.as_socket().map_or(0, |address| address.port());
            socket.listen(call.integer(1))?;
            self.own.get(&port).filter(|lent| lent.is_empty()).map(|_| port)
        } else {
            let is_this = |lent: &TcpListener| {
                socket2::SockRef::from(lent).cookie().ok() == socket.cookie().ok()
            };
            let (&port, _) =
                self.own.iter().find(|(_, lent)| lent.iter().any(is_this)).ok_or(Errno::ACCESS)?;
            socket.listen(call.integer(1))?;
            Some(port)
        };
        self.silent.send_if_modified(|silent| port.is_some_and(|port| silent.remove(&port)));
        Ok(())
    }

    fn connect(&self, request: &Request) -> io::Result<()> {
        let (asked, socket) = (request.call.address()?, &request.socket);
        let target = asked.ip().to_canonical();
        match self.ways.get(&(target, asked.port()).into()) {
            Some(Way::Direct(destination)) => self.connect_outside(request, destination),
            Some(Way::Relayed(port)) if request.is_inside => {
                socket.connect(&in_family(socket, RELAYS, *port)?.into())
            }
            None if request.is_inside && is_own(target) => socket.connect(&asked.into()),
            _ => Err(Errno::ACCESS.into()),
        }
    }

    fn connect_outside(&self, request: &Request, destination: &Destination) -> io::Result<()> {
        let (destination, old) = (destination.clone(), &request.socket);
        // A second call on the same socket asks how the first one went.
        let family = if request.is_inside { None } else { Some(old.domain()?) };
        let (new, address) = self.outside.block_on(block_in(&self.outside, move || {
            let mut all = look_up(&destination)?.into_iter();
            let found =
                all.find(|&it| family.is_none_or(|family| family == Domain::for_address(it)));
            let address = found.ok_or(Errno::AFNOSUPPORT)?;
            io::Result::Ok((
                Socket::new(Domain::for_address(address), Type::STREAM, None)?,
                address,
            ))
        }))???;
        if !request.is_inside {
            return old.connect(&address.into());
        }
        new.set_tcp_nodelay(old.tcp_nodelay()?)?;
        new.set_keepalive(old.keepalive()?)?;
        new.set_read_timeout(old.read_timeout()?)?;
        new.set_write_timeout(old.write_timeout()?)?;
        new.set_nonblocking(old.nonblocking()?)?;
        // First, because a socket that is not yet connecting would wake its watchers as hung up.
        let connected = new.connect(&address.into());
        request.swap(&new).and(connected)
    }
}

impl Request {
    /// The program goes on with `new`, under the same number and in the same epoll sets.
    fn swap(&self, new: &Socket) -> io::Result<()> {
        new.set_nonblocking(self.socket.nonblocking()?)?;
        epoll::carry_over(&self.caller, self.call.integer(0), &self.socket, new)?;
        self.call.replace_socket(&self.caller, new)
    }
}

/// Whether the address leads to a program of this conclave.
fn is_own(address: IpAddr) -> bool {
    (address.is_loopback() || address.is_unspecified()) && address != RELAYS
}

fn in_family(socket: &Socket, address: Ipv4Addr, port: u16) -> io::Result<SocketAddr> {
    let is_v4 = socket.domain()? == Domain::IPV4;
    Ok(if is_v4 { (address, port).into() } else { (address.to_ipv6_mapped(), port).into() })
}
