//! A conclave of puppets, and ways to watch its processes.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use channel::{CallError, Client};
use manifest::{Manifest, Role};
use phoenix_conclave::{Conclave, Setup};
use rustix::process::{Pid, Signal, kill_process};
use secret::Key;
use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::puppet::{Do, LIMIT};

pub(crate) const LONG: Duration = Duration::from_secs(30);

pub(crate) struct Stage {
    pub(crate) conclave: Conclave,
    pub(crate) addresses: BTreeMap<Role, SocketAddr>,
    /// Holds a folder for each role.
    pub(crate) host: TempDir,
}

impl Stage {
    pub(crate) async fn edge() -> Self {
        Self::ready(&Manifest::edge(), "").await
    }

    pub(crate) async fn ready(manifest: &Manifest, edge_settings: &str) -> Self {
        let stage = Self::start(manifest, edge_settings).await;
        stage.conclave.ready().await.unwrap();
        stage
    }

    pub(crate) async fn start(manifest: &Manifest, edge_settings: &str) -> Self {
        let (host, mut addresses) = (TempDir::new().unwrap(), BTreeMap::new());
        let setups = manifest.members().iter().map(|member| {
            let (mut setup, address) =
                setup(if member.role == Role::Edge { edge_settings } else { "" });
            setup.folders.push(host.path().join(member.role.as_str()));
            addresses.insert(member.role, address);
            (member.role, setup)
        });
        let conclave = Conclave::start(manifest, &platform::Choice::sim(Key::generate()), setups)
            .await
            .unwrap();
        Self { conclave, addresses, host }
    }

    pub(crate) async fn client(&self, role: Role) -> Client {
        Client::new(TcpStream::connect(self.addresses[&role]).await.unwrap(), LIMIT)
    }

    pub(crate) async fn ask(&self, role: Role, task: Do) -> Result<String, String> {
        match self.client(role).await.call(&task, LONG).await {
            Err(CallError::Remote(cause)) => Err(cause),
            other => Ok(other.unwrap()),
        }
    }

    pub(crate) async fn pid(&self, role: Role) -> i32 {
        self.ask(role, Do::Pid).await.unwrap().parse().unwrap()
    }

    /// Init, the keyserver and the edge.
    pub(crate) async fn pids(&self) -> [i32; 3] {
        let init = self.ask(Role::Edge, Do::InitPid).await.unwrap().parse().unwrap();
        [init, self.pid(Role::Keyserver).await, self.pid(Role::Edge).await]
    }

    pub(crate) fn path(&self, name: &str) -> String {
        self.host.path().join(name).to_str().unwrap().to_owned()
    }
}

pub(crate) fn setup(settings: &str) -> (Setup, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let listeners = vec![("test".into(), listener.into())];
    (Setup { settings: settings.into(), listeners, ..Setup::default() }, address)
}

pub(crate) fn signal(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

/// Returns once every thread has stopped.
pub(crate) async fn freeze(pid: i32) {
    signal(pid, Signal::STOP);
    for thread in std::fs::read_dir(format!("/proc/{pid}/task")).unwrap() {
        let status = format!("task/{}/status", thread.unwrap().file_name().display());
        until(async || about(pid, &status).contains("State:\tT")).await;
    }
}

pub(crate) fn about(pid: i32, file: &str) -> String {
    std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default()
}

/// An orphan stays a zombie where nothing reaps it.
pub(crate) fn is_gone(pid: i32) -> bool {
    let status = about(pid, "status");
    status.is_empty() || (status.contains("State:\tZ") && status.contains("Threads:\t1\n"))
}

/// The test's own deadline bounds this.
pub(crate) async fn until(mut holds: impl AsyncFnMut() -> bool) {
    while !holds().await {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
