//! Looking up names after `/etc/hosts` or `/etc/resolv.conf` has been replaced.
//!
//! A Landlock rule follows a file and not its name, and a sandbox can only shrink. So a member
//! cannot read the file that a DHCP client or an editor has renamed into place. It then asks init,
//! which starts a process with a new sandbox for that one lookup. Init could read the file, but it
//! must not parse what a DNS server sends: it can get evidence for any role.

use std::io;
use std::net::SocketAddr;
use std::sync::mpsc;
use std::time::Duration;

use channel::{Call, Client, Post};
use manifest::{Role, Sandbox};
use notation::resolver;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::message::ToMember;
use crate::process::spawn;
use crate::sandbox;

/// A member's call to init, with `HOST:PORT`.
#[derive(Serialize, Deserialize)]
pub(crate) struct LookUp(pub(crate) String);

impl Call for LookUp {
    const METHOD: &str = "look_up";
    type Reply = Vec<SocketAddr>;
}

type Found = Result<Vec<SocketAddr>, String>;

const DEADLINE: Duration = Duration::from_secs(30);
const MOST_PROCESSES: usize = 16;

/// In a member: makes [`resolver::resolve`] turn to init whenever it has to.
pub(crate) fn fall_back_on(init: Client, runtime: Handle) {
    resolver::replace(move |address| {
        if sandbox::can_read_resolver_files() {
            return resolver::ask_the_system(address);
        }
        let (init, call) = (init.clone(), LookUp(address.to_owned()));
        let (sender, found) = mpsc::channel();
        runtime.spawn(async move { sender.send(init.call(&call, DEADLINE).await).is_ok() });
        found.recv().map_err(io::Error::other)?.map_err(io::Error::other)
    });
}

/// In init, for a member that has this `role` and `profile`.
pub(crate) async fn delegate(role: Role, profile: Sandbox, LookUp(address): LookUp) -> Found {
    static PROCESSES: Semaphore = Semaphore::const_new(MOST_PROCESSES);
    if profile != Sandbox::Networked {
        return Err(format!("the {role} may not use the network"));
    }
    let _turn = timeout(DEADLINE, PROCESSES.acquire()).await.map_err(|_| "too many lookups")?;
    let (child, post) = spawn(&["member", role.as_str()]).map_err(|error| error.to_string())?;
    let _child = Doomed(child);
    let ask = async {
        post.send(&ToMember::LookUp(address), &[]).await?;
        post.receive::<Found>().await
    };
    let answer = timeout(DEADLINE, ask).await.map_err(|_| "the lookup took too long")?;
    answer.map_err(|error| error.to_string())?.0
}

/// In the process that [`delegate`] started.
pub(crate) async fn answer(post: &Post, role: Role, address: &str) -> io::Result<()> {
    sandbox::enter(role, Sandbox::Networked, &[])?;
    let found: Found = resolver::ask_the_system(address).map_err(|error| error.to_string());
    post.send(&found, &[]).await
}

/// Kills a process however the wait for it ends. The runtime reaps it.
struct Doomed(tokio::process::Child);

impl Drop for Doomed {
    fn drop(&mut self) {
        _ = self.0.start_kill();
    }
}
