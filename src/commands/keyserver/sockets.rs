//! A keyserver's Unix sockets, which the command binds and init keeps open.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use protocol::keys::Address;

use super::{OWNER_SOCKET, table};
use crate::failure::Failure;
use crate::members::{CALLERS, Listeners, OWNER};
use crate::output::log;
use crate::state::State;

pub(super) struct Sockets {
    pub(super) listeners: Listeners,
    pub(super) owner: PathBuf,
    files: Vec<PathBuf>,
}

impl Sockets {
    /// Anyone may connect as a caller: the keyserver decides by their credentials.
    pub(super) fn public(address: &Address, state: &State) -> Result<Self, Failure> {
        let mut sockets = Self::for_owner(state.path().join(OWNER_SOCKET))?;
        sockets.add(CALLERS, &address.path(), 0o666)?;
        let alias = table::alias(state);
        match patiently(|| UnixListener::bind_addr(&SocketAddr::from_abstract_name(&alias)?)) {
            Ok(socket) => sockets.keep(CALLERS, socket),
            Err(error) => {
                log(format!("only users who can reach {address} can call; @{alias}: {error}"));
            }
        }
        Ok(sockets)
    }

    /// Where other commands do not look.
    pub(super) fn private(state: &State) -> Result<Self, Failure> {
        Self::for_owner(state.path().join("brief.sock"))
    }

    /// From now on, once init has let go too, a caller is refused and not left in a queue.
    pub(super) fn close(&mut self) {
        self.listeners.clear();
        self.files.drain(..).for_each(|path| drop(fs::remove_file(path)));
    }

    fn for_owner(owner: PathBuf) -> Result<Self, Failure> {
        let mut sockets = Self { listeners: Vec::new(), owner: owner.clone(), files: Vec::new() };
        sockets.add(OWNER, &owner, 0o600).map(|()| sockets)
    }

    pub(super) fn add(&mut self, name: &str, path: &Path, mode: u32) -> Result<(), Failure> {
        let added = patiently(|| channel::unix::listen(path)).and_then(|socket| {
            self.files.push(path.into());
            self.keep(name, socket);
            fs::set_permissions(path, Permissions::from_mode(mode))
        });
        added.map_err(|error| Failure::new(format!("cannot listen on {}: {error}", path.display())))
    }

    fn keep(&mut self, name: &str, socket: UnixListener) {
        self.listeners.push((name.to_owned(), Arc::new(OwnedFd::from(socket).into())));
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        self.close();
    }
}

/// The members of a keyserver that was just killed may hold its sockets for a moment more.
fn patiently(bind: impl Fn() -> io::Result<UnixListener>) -> io::Result<UnixListener> {
    for _ in 0..100 {
        match bind() {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            bound => return bound,
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    bind()
}
