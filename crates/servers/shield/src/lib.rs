//! The shield: the member that runs a conclave's unmodified programs, where they cannot go round it.
//!
//! Start at [`run`]. `cell` gives the programs their namespaces and files, `network` answers for
//! their sockets, `relay` adds TLS, and `console` encrypts what they print. Two more kinds of process
//! run this executable: `phoenix internal reaper` must call [`run_reaper`], and
//! `phoenix internal program` must call [`run_program`].

mod cell;
mod console;
mod network;
mod relay;
mod servers;
mod supervise;
mod time;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use cell::Cell;
pub use cell::entry::run_program;
pub use cell::{gain_namespaces, run_reaper};
use channel::{Attester, Credential, Post};
use console::Consoles;
use network::Network;
use relay::Relay;
use secret::{Digest, Signer};
use serde::{Deserialize, Serialize};
use servers::KernelServers;
pub use servers::{Granted, ToFsserver, ToKeyserver};
use startup::Name;

/// From the host, and so not trusted.
#[derive(Debug, Serialize, Deserialize)]
pub struct Settings {
    /// The shield hides it from the programs, and has `stage/` and `console/` in it.
    pub state: OsString,
    /// The host's folder for each plain volume.
    pub plain: BTreeMap<Name, OsString>,
}

/// What init and the kernel servers give the shield.
#[derive(Debug)]
pub struct Surroundings {
    pub settings: Settings,
    /// An archive, and its hash from the manifest.
    pub files: (File, Digest),
    pub keyserver: UnixStream,
    pub fsserver: UnixStream,
    /// For each exposed port.
    pub listeners: BTreeMap<u16, Vec<TcpListener>>,
    pub console: TcpListener,
    pub attester: Arc<dyn Attester>,
    pub clock: clock::Clock,
}

/// From the command that started the conclave: the number of a signal for the programs.
#[derive(Debug, Serialize, Deserialize)]
pub struct Signalled(pub i32);

/// To that command.
#[derive(Debug, Serialize, Deserialize)]
pub enum News {
    /// A program listens on each exposed port.
    Ready,
    /// With the programs' exit status, or with why the shield ended them.
    Ended(Result<u8, String>),
}

/// Runs the programs to their end, and returns their status. `started` is called once all of them run.
pub async fn run(
    surroundings: Surroundings,
    parent: &Post,
    started: impl FnOnce(),
) -> io::Result<u8> {
    let Surroundings { settings, files, keyserver, fsserver, listeners, console, attester, clock } =
        surroundings;
    let servers = KernelServers::new(keyserver, fsserver)?;
    let (plan, signer) = servers.plan().await?;
    let (plan, archive) = (Arc::new(plan), PathBuf::from(&settings.state).join("console"));
    let credential =
        Credential::Attested { attester, key: Some(Signer::from_seed(&plan.keys.link)) };
    let relay = Relay::new(credential, clock.clone(), signer)?;
    let network = Network::open(&plan, listeners, relay).await?;
    let cell =
        Cell::build(&network, plan.clone(), settings, files, &servers, clock.clone()).await?;
    let consoles = Consoles::open(&plan, &cell, console, clock.now())?;

    let supervising = supervise::all(&plan, &cell, &network, &consoles, parent, started);
    let status = tokio::select! {
        status = supervising => status,
        lost = servers.lost() => Err(lost),
        never = cell.offset().follow(clock) => never,
    };
    let closed = cell.close(&servers).await;
    consoles.close(&archive).await;
    status.and_then(|status| closed.map(|()| status))
}

/// Says what was being done. Nothing in `doing` may come from a program's arguments or secrets.
fn context<E: Into<io::Error>>(doing: impl std::fmt::Display) -> impl FnOnce(E) -> io::Error {
    move |error| {
        let error = error.into();
        io::Error::new(error.kind(), format!("cannot {doing}: {error}"))
    }
}
