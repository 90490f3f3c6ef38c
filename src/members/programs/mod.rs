//! The members of a conclave of unmodified programs: the two kernel servers, and the shield.
//!
//! Mounts and sockets die with their server, so a member that init has restarted only waits to be
//! stopped. The command ends, for its own supervisor to start it again.

mod fsserver;
mod keyserver;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use channel::{Post, Sender};
use conclave::Member;
pub(crate) use fsserver::Storage;
pub(crate) use keyserver::Source;
use manifest::Role;
use serde::Serialize;
use shield::{News, Surroundings};

use crate::failure::Failure;

/// The names of the shield's descriptors, and of its listener that is no exposed port.
pub(crate) const FILES: &str = "files";
pub(crate) const PARENT: &str = "parent";
pub(crate) const CONSOLE: &str = "console";

/// `namespaces` is what came of [`shield::gain_namespaces`].
pub(super) async fn run(member: Member, namespaces: io::Result<()>) -> Result<(), Failure> {
    let work = async {
        match member.role() {
            Role::Keyserver => keyserver::run(&member).await?,
            Role::Fsserver => fsserver::run(&member).await?,
            _ => shield(&member, namespaces).await?,
        }
        std::future::pending().await
    };
    tokio::select! {
        failed = work => failed,
        _ = member.stopping() => Ok(()),
    }
}

async fn shield(member: &Member, namespaces: io::Result<()>) -> Result<(), Failure> {
    let setup = member.setup();
    let (Some(archive), Some(parent)) = (setup.take(FILES), setup.take(PARENT)) else {
        return Ok(());
    };
    namespaces?;
    let digest = member.manifest().files().ok_or(Failure::new("the manifest names no files"))?;
    let ports = setup.listeners.iter().filter_map(|(name, _)| Some((name, name.parse().ok()?)));
    let listeners = ports.map(|(name, port)| Ok((port, setup.listeners(name)?)));
    let settings = super::SETTINGS.decode(&setup.settings)?;
    let surroundings = Surroundings {
        settings,
        files: (archive.into(), digest),
        listeners: listeners.collect::<io::Result<BTreeMap<_, _>>>()?,
        console: setup
            .listeners(CONSOLE)?
            .pop()
            .ok_or(Failure::new("the console has no address"))?,
        clock: super::time::clock(member)?,
        keyserver: member.connect(Role::Keyserver).await?.into_socket()?,
        fsserver: member.connect(Role::Fsserver).await?.into_socket()?,
        attester: Arc::new(member.clone()),
    };
    let (parent, has_started) = (Post::new(parent.into(), Sender::Parent)?, Cell::new(false));
    let started = || {
        has_started.set(true);
        member.ready();
    };
    match shield::run(surroundings, &parent, started).await {
        Err(error) if !has_started.get() => Err(error.into()),
        ended => {
            Ok(parent.send(&News::Ended(ended.map_err(|error| error.to_string())), &[]).await?)
        }
    }
}

/// A kernel server's link to the shield, the one member that the manifest lets call it.
async fn link(member: &Member) -> Result<Post, Failure> {
    member.ready();
    Ok(Post::new(member.accept().await.1.into_socket()?, Sender::Peer)?)
}

async fn reply(shield: &Post, outcome: Result<impl Serialize, Failure>) {
    _ = shield.send(&outcome.map_err(|failure| failure.to_string()), &[]).await;
}

fn only(mut enclosed: Vec<OwnedFd>) -> Result<OwnedFd, Failure> {
    enclosed.pop().ok_or(Failure::new("too many open files"))
}
