//! What the host gives a member. None of it is measured, so a member treats it as untrusted.

use std::ffi::OsString;
use std::fmt;
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use secret::PublicKey;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default)]
pub struct Setup {
    /// In the member's own format.
    pub settings: Vec<u8>,
    /// Several may share a name. Init keeps them open, so connections queue during a restart.
    pub listeners: Vec<(String, Arc<TcpListener>)>,
    /// All that the member may write; made if missing. A change applies from its next start.
    pub folders: Vec<PathBuf>,
    /// Where to ask the time servers that the manifest names: a key, and a host with its port.
    pub time_servers: Vec<(PublicKey, String)>,
}

/// A [`Setup`] without its sockets, which travel beside it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Packed {
    #[serde(with = "serde_bytes")]
    settings: Vec<u8>,
    listeners: Vec<String>,
    folders: Vec<OsString>,
    time_servers: Vec<(PublicKey, String)>,
}

impl Setup {
    /// New, non-blocking handles to the listeners of this name.
    pub fn listeners(&self, name: &str) -> io::Result<Vec<TcpListener>> {
        let named = self.listeners.iter().filter(|(known, _)| known == name);
        named.map(|(_, socket)| socket.set_nonblocking(true).and(socket.try_clone())).collect()
    }

    pub(crate) fn pack(&self) -> (Packed, Vec<BorrowedFd<'_>>) {
        let (listeners, sockets) =
            self.listeners.iter().map(|(name, socket)| (name.clone(), socket.as_fd())).unzip();
        let folders = self.folders.iter().map(OsString::from).collect();
        let (settings, time_servers) = (self.settings.clone(), self.time_servers.clone());
        (Packed { settings, listeners, folders, time_servers }, sockets)
    }

    /// A member that is stopping must refuse connections, not leave them in a queue.
    pub(crate) fn close_listeners(setup: &mut Arc<Self>) {
        Arc::make_mut(setup).listeners.clear();
    }
}

impl Packed {
    pub(crate) fn unpack(self, sockets: Vec<OwnedFd>) -> io::Result<Arc<Setup>> {
        if sockets.len() != self.listeners.len() {
            return Err(io::Error::other("too many open files to receive the listeners"));
        }
        let sockets = sockets.into_iter().map(|socket| Arc::new(socket.into()));
        Ok(Arc::new(Setup {
            settings: self.settings,
            listeners: self.listeners.into_iter().zip(sockets).collect(),
            folders: self.folders.into_iter().map(PathBuf::from).collect(),
            time_servers: self.time_servers,
        }))
    }
}

impl fmt::Debug for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { listeners, folders, .. } = self;
        let mut setup = f.debug_struct("Setup");
        setup.field("listeners", listeners).field("folders", folders).finish_non_exhaustive()
    }
}
