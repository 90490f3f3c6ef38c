//! From a host's name to its addresses, inside a sandbox or outside one.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::OnceLock;

type Resolver = dyn Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync;

static REPLACEMENT: OnceLock<Box<Resolver>> = OnceLock::new();

/// Looks up `HOST:PORT`, and blocks meanwhile. Code that may run in a member calls this and not
/// `to_socket_addrs`, which fails there once the resolver's files have been replaced.
pub fn resolve(address: &str) -> io::Result<Vec<SocketAddr>> {
    REPLACEMENT.get().map_or_else(|| ask_the_system(address), |resolver| resolver(address))
}

/// What [`resolve`] does until [`replace`] is called.
pub fn ask_the_system(address: &str) -> io::Result<Vec<SocketAddr>> {
    address.to_socket_addrs().map(Iterator::collect)
}

/// For the whole process, as its sandbox is. Only the first call counts.
pub fn replace(resolver: impl Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static) {
    REPLACEMENT.get_or_init(|| Box::new(resolver));
}
