//! What the host gives a member. None of it is measured, so a member treats it as untrusted.

use std::ffi::OsString;
use std::fmt;
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use secret::PublicKey;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default)]
pub struct Setup {
    /// In the member's own format.
    pub settings: Vec<u8>,
    /// Several may share a name. Init keeps them open, so connections queue during a restart.
    pub listeners: Vec<(String, Arc<TcpListener>)>,
    /// Unlike listeners, these go to one process alone, and close when it ends.
    pub descriptors: Vec<(String, Handed)>,
    /// All that the member may write; made if missing. A change applies from its next start.
    pub folders: Vec<PathBuf>,
    /// Where to ask the time servers that the manifest names: a key, and a host with its port.
    pub time_servers: Vec<(PublicKey, String)>,
}

/// A descriptor on its way to a member. Whoever passes it on keeps no copy.
#[derive(Clone, Debug)]
pub struct Handed(Arc<Mutex<Option<OwnedFd>>>);

/// The descriptors that travel beside a [`Packed`].
pub(crate) struct Enclosed<'a> {
    listeners: Vec<BorrowedFd<'a>>,
    handed: Vec<OwnedFd>,
}

/// A [`Setup`] without its sockets, which travel beside it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Packed {
    #[serde(with = "serde_bytes")]
    settings: Vec<u8>,
    listeners: Vec<String>,
    descriptors: Vec<String>,
    folders: Vec<OsString>,
    time_servers: Vec<(PublicKey, String)>,
}

/// New, non-blocking handles to the listeners of this name.
pub fn listeners_named(
    all: &[(String, Arc<TcpListener>)],
    name: &str,
) -> io::Result<Vec<TcpListener>> {
    let named = all.iter().filter(|(known, _)| known == name);
    named.map(|(_, socket)| socket.set_nonblocking(true).and(socket.try_clone())).collect()
}

impl Setup {
    /// As [`listeners_named`].
    pub fn listeners(&self, name: &str) -> io::Result<Vec<TcpListener>> {
        listeners_named(&self.listeners, name)
    }

    /// The descriptor of this name, once. A member that was restarted finds none.
    pub fn take(&self, name: &str) -> Option<OwnedFd> {
        self.descriptors.iter().find(|(known, _)| known == name)?.1.0.lock().take()
    }

    pub(crate) fn pack(&self) -> (Packed, Enclosed<'_>) {
        let take = |(name, it): &(String, Handed)| Some((name.clone(), it.0.lock().take()?));
        let (descriptors, handed) = self.descriptors.iter().filter_map(take).unzip();
        let (listeners, sockets) =
            self.listeners.iter().map(|(name, socket)| (name.clone(), socket.as_fd())).unzip();
        let folders = self.folders.iter().map(OsString::from).collect();
        let (settings, time_servers) = (self.settings.clone(), self.time_servers.clone());
        let packed = Packed { settings, listeners, descriptors, folders, time_servers };
        (packed, Enclosed { listeners: sockets, handed })
    }

    /// A member that is stopping must refuse connections, not leave them in a queue.
    pub(crate) fn close_listeners(setup: &mut Arc<Self>) {
        Arc::make_mut(setup).listeners.clear();
    }
}

impl Handed {
    pub fn new(descriptor: impl Into<OwnedFd>) -> Self {
        Self(Arc::new(Mutex::new(Some(descriptor.into()))))
    }
}

impl Enclosed<'_> {
    pub(crate) fn all(&self) -> Vec<BorrowedFd<'_>> {
        self.listeners.iter().copied().chain(self.handed.iter().map(AsFd::as_fd)).collect()
    }
}

impl Packed {
    pub(crate) fn unpack(self, mut sockets: Vec<OwnedFd>) -> io::Result<Arc<Setup>> {
        if sockets.len() != self.listeners.len() + self.descriptors.len() {
            return Err(io::Error::other("too many open files to receive the listeners"));
        }
        let handed = sockets.split_off(self.listeners.len()).into_iter().map(Handed::new);
        let sockets = sockets.into_iter().map(|socket| Arc::new(socket.into()));
        Ok(Arc::new(Setup {
            settings: self.settings,
            listeners: self.listeners.into_iter().zip(sockets).collect(),
            descriptors: self.descriptors.into_iter().zip(handed).collect(),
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
