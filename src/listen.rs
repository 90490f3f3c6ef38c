//! Binds and resolves addresses in the parent, so that a bad one is reported before anything starts.

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;

use socket2::{Domain, Socket, Type};

use crate::failure::Failure;
use crate::members::{ADMIN, HTTP, LISTEN, Listeners};

/// The kernel cuts it to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

/// `name` is the key that gave the addresses.
pub(crate) fn bind(name: &str, addresses: &[SocketAddr]) -> Result<Listeners, Failure> {
    let bind_one = |&address: &SocketAddr| {
        let has_twin =
            addresses.iter().any(|other| other.is_ipv4() && other.port() == address.port());
        match listener(address, has_twin) {
            Ok(listener) => Ok((name.to_owned(), Arc::new(listener))),
            Err(error) => Err(explain(name, address, &error)),
        }
    };
    addresses.iter().map(bind_one).collect()
}

/// New handles to them, for a router in this process.
pub(crate) fn by_name(listeners: &Listeners) -> io::Result<edge::Listeners> {
    let named = |name| conclave::listeners_named(listeners, name);
    Ok(edge::Listeners { listen: named(LISTEN)?, http: named(HTTP)?, admin: named(ADMIN)? })
}

/// Every address of each `HOST:PORT`. What answers there must attest, so the resolver needs no trust.
pub(crate) fn resolve(names: &[String]) -> Result<Vec<SocketAddr>, String> {
    let mut addresses = Vec::new();
    for name in names {
        let found = name.trim().to_socket_addrs();
        addresses
            .extend(found.map_err(|error| format!("{name:?} is not a known HOST:PORT: {error}"))?);
    }
    if addresses.is_empty() { Err("name at least one HOST:PORT".into()) } else { Ok(addresses) }
}

/// `[::]` takes IPv4 too, unless IPv4 has a listener of its own on that port.
fn listener(address: SocketAddr, only_v6: bool) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(only_v6)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

fn explain(name: &str, address: SocketAddr, error: &io::Error) -> Failure {
    let advice = match error.kind() {
        io::ErrorKind::PermissionDenied => "a port below 1024 needs root or CAP_NET_BIND_SERVICE",
        io::ErrorKind::AddrInUse => "stop the program that has it, or choose another port",
        _ => "choose an address of this machine",
    };
    Failure::new(format!("cannot listen on {address} (`{name}`): {error}; {advice}"))
}
