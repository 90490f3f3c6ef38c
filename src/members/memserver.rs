//! The memserver, as the one member of its conclave.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;

use conclave::Member;
use memserver::{Memserver, Settings};

use super::LISTEN;
use crate::failure::Failure;

pub(super) async fn run(member: Member) -> Result<(), Failure> {
    let memserver = Memserver::new(super::settings::<Settings>(&member)?.borrow().clone());
    let socket = member.setup().listeners(LISTEN)?.pop().ok_or(Failure::new("it has no socket"))?;
    // Init carries any listening socket as a TCP one.
    let socket = UnixListener::from(OwnedFd::from(socket));
    socket.set_nonblocking(false)?;
    member.ready();
    tokio::select! {
        ended = tokio::task::spawn_blocking(move || memserver.serve(&socket)) => Err(ended?.into()),
        _ = member.stopping() => Ok(()),
    }
}
