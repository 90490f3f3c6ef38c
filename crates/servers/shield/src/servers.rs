//! What the shield asks of the two kernel servers. Each reply is a `Result` with a `String` for a cause.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use channel::{Post, Sender};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use startup::{Name, Plan, Volume};

#[derive(Debug, Serialize, Deserialize)]
pub enum ToKeyserver {
    /// Carries a socket on which the shield's own keys are to sign. The reply is the [`Plan`].
    Plan,
    /// Carries a listener on which this member's keys are to sign for this user. The reply is [`Granted`].
    Serve(Name, u32),
}

/// The name and the public half of each key.
pub type Granted = Vec<(Name, Vec<u8>)>;

#[derive(Debug, Serialize, Deserialize)]
pub enum ToFsserver {
    /// Carries a mounted descriptor of `/dev/fuse`. A new volume belongs to this user and group.
    Serve(Volume, (u32, u32)),
    /// Commits and closes every volume.
    Close,
}

pub(crate) struct KernelServers {
    keyserver: Post,
    fsserver: Post,
}

impl KernelServers {
    pub(crate) fn new(keyserver: UnixStream, fsserver: UnixStream) -> io::Result<Self> {
        Ok(Self {
            keyserver: Post::new(keyserver, Sender::Peer)?,
            fsserver: Post::new(fsserver, Sender::Peer)?,
        })
    }

    /// With the socket on which the shield's own keys sign.
    pub(crate) async fn plan(&self) -> io::Result<(Plan, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        Ok((ask(&self.keyserver, &ToKeyserver::Plan, &[theirs.as_fd()]).await?, ours))
    }

    pub(crate) async fn serve_keys(
        &self,
        member: Name,
        user: u32,
        listener: UnixListener,
    ) -> io::Result<Granted> {
        ask(&self.keyserver, &ToKeyserver::Serve(member, user), &[listener.as_fd()]).await
    }

    pub(crate) async fn serve_volume(
        &self,
        volume: Volume,
        owner: (u32, u32),
        device: OwnedFd,
    ) -> io::Result<()> {
        ask(&self.fsserver, &ToFsserver::Serve(volume, owner), &[device.as_fd()]).await
    }

    pub(crate) async fn close_volumes(&self) -> io::Result<()> {
        ask(&self.fsserver, &ToFsserver::Close, &[]).await
    }

    /// Returns when one of them has ended. Its mounts and sockets cannot pass to a new process.
    pub(crate) async fn lost(&self) -> io::Error {
        let role = tokio::select! {
            _ = self.keyserver.receive::<()>() => "keyserver",
            _ = self.fsserver.receive::<()>() => "fsserver",
        };
        io::Error::other(format!("the {role} ended, so the programs were killed"))
    }
}

async fn ask<T: DeserializeOwned>(
    server: &Post,
    letter: &impl Serialize,
    enclosed: &[BorrowedFd<'_>],
) -> io::Result<T> {
    server.send(letter, enclosed).await?;
    server.receive::<Result<T, String>>().await?.0.map_err(io::Error::other)
}
