//! The conclave that faces visitors, a keyserver and an edge, as its parent sees it.

use std::net::SocketAddr;
use std::path::PathBuf;

use conclave::{Conclave, Setup};
use manifest::Role;
use secret::PublicKey;

use crate::failure::Failure;
use crate::host::{GRACE, Host};
use crate::listen;
use crate::members::{self, ADMIN, HTTP, LISTEN, Listeners};
use crate::output::log;
use crate::state::State;

pub(crate) struct Front {
    pub(crate) conclave: Conclave,
    pub(crate) listeners: Listeners,
    /// Those who have a keyserver of their own in it. A change applies with the next reload.
    pub(crate) owners: Vec<PublicKey>,
    settings: edge::Settings,
    folders: Vec<PathBuf>,
}

impl Front {
    /// Call it first, so that a busy port is reported before anything starts.
    pub(crate) fn bind(settings: &edge::Settings) -> Result<Listeners, Failure> {
        let mut listeners = Listeners::new();
        for (name, addresses) in addresses(settings) {
            let addresses: Vec<SocketAddr> = addresses.iter().map(|address| address.0).collect();
            listeners.extend(listen::bind(name, &addresses)?);
        }
        Ok(listeners)
    }

    /// For one owner's machine. Returns once the edge serves the first sites that a provisioner
    /// gives it.
    pub(crate) async fn start(
        host: &Host,
        state: &State,
        listeners: Listeners,
        settings: edge::Settings,
        keyserver: &keyserver::Settings,
    ) -> Result<Self, Failure> {
        let (folder, tenancy) = (state.cache_folder(&settings), edge::Tenancy::Shared);
        let settings = edge::Settings { tenancy, ..settings };
        let front = Self::launch(host, folder, listeners, settings, Vec::new(), keyserver).await?;
        front.conclave.ready().await?;
        Ok(front)
    }

    /// Does not wait for it to be ready.
    pub(crate) async fn launch(
        host: &Host,
        cache_folder: Option<PathBuf>,
        listeners: Listeners,
        settings: edge::Settings,
        owners: Vec<PublicKey>,
        keyserver: &keyserver::Settings,
    ) -> Result<Self, Failure> {
        let folders = Vec::from_iter(cache_folder);
        let conclave =
            host.start(setups(host, &settings, &owners, keyserver, &listeners, &folders)).await?;
        Ok(Self { conclave, listeners, owners, settings, folders })
    }

    pub(crate) fn keep_addresses(settings: &mut edge::Settings, running: &edge::Settings) {
        if addresses(settings) != addresses(running) {
            log("the addresses to listen on change only with a restart; all else is reloaded");
            settings.listen = running.listen.clone();
            settings.http = running.http.clone();
            settings.admin = running.admin.clone();
        }
    }

    pub(crate) async fn reload(
        &mut self,
        host: &Host,
        mut settings: edge::Settings,
        keyserver: &keyserver::Settings,
    ) -> Result<(), Failure> {
        Self::keep_addresses(&mut settings, &self.settings);
        settings.tenancy = self.settings.tenancy;
        for (role, setup) in
            setups(host, &settings, &self.owners, keyserver, &self.listeners, &self.folders)
        {
            self.conclave.reload(role, host.timing.add_to(setup)).await?;
        }
        self.settings = settings;
        Ok(())
    }

    pub(crate) async fn stop(self) -> Result<(), Failure> {
        // While any process holds a listener, visitors queue on it instead of being refused.
        drop(self.listeners);
        Ok(self.conclave.stop(self.settings.timeouts.drain.0 + GRACE).await?)
    }
}

fn addresses(settings: &edge::Settings) -> [(&'static str, &[edge::Address]); 3] {
    [(LISTEN, &settings.listen), (HTTP, &settings.http), (ADMIN, &settings.admin)]
}

fn setups(
    host: &Host,
    edge: &edge::Settings,
    owners: &[PublicKey],
    keyserver: &keyserver::Settings,
    listeners: &Listeners,
    folders: &[PathBuf],
) -> [(Role, Setup); 2] {
    let networks = edge.origin_networks.as_deref().map(<[_]>::to_vec);
    let keyserver = &keyserver::Settings { networks, ..keyserver.clone() };
    let given = (edge, owners, host.is_simulated());
    [
        (Role::Keyserver, members::setup(keyserver, Vec::new(), Vec::new())),
        (Role::Edge, members::setup(&given, listeners.clone(), folders.to_vec())),
    ]
}
