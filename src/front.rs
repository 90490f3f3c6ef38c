//! The conclave that faces visitors, a keyserver and an edge, as its parent sees it.

use std::net::SocketAddr;
use std::path::PathBuf;

use conclave::{Conclave, Setup};
use manifest::Role;

use crate::failure::Failure;
use crate::host::{GRACE, Host};
use crate::listen;
use crate::members::{self, ADMIN, HTTP, LISTEN, Listeners};
use crate::output::log;
use crate::state::State;

pub(crate) struct Front {
    pub(crate) conclave: Conclave,
    pub(crate) listeners: Listeners,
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

    /// Returns once the edge serves the first sites that a provisioner gives it.
    pub(crate) async fn start(
        host: &Host,
        state: &State,
        listeners: Listeners,
        settings: edge::Settings,
        keyserver: &keyserver::Settings,
    ) -> Result<Self, Failure> {
        let folders = Vec::from_iter(state.cache_folder(&settings));
        let conclave = host.start(setups(&settings, keyserver, &listeners, &folders)).await?;
        conclave.ready().await?;
        Ok(Self { conclave, listeners, settings, folders })
    }

    pub(crate) async fn reload(
        &mut self,
        host: &Host,
        mut settings: edge::Settings,
        keyserver: &keyserver::Settings,
    ) -> Result<(), Failure> {
        if addresses(&settings) != addresses(&self.settings) {
            log("the addresses to listen on change only with a restart; all else is reloaded");
            settings.listen = self.settings.listen.clone();
            settings.http = self.settings.http.clone();
            settings.admin = self.settings.admin.clone();
        }
        for (role, setup) in setups(&settings, keyserver, &self.listeners, &self.folders) {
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
    edge: &edge::Settings,
    keyserver: &keyserver::Settings,
    listeners: &Listeners,
    folders: &[PathBuf],
) -> [(Role, Setup); 2] {
    let networks = edge.origin_networks.as_deref().map(<[_]>::to_vec);
    let keyserver = &keyserver::Settings { networks, ..keyserver.clone() };
    [
        (Role::Keyserver, members::setup(keyserver, Vec::new(), Vec::new())),
        (Role::Edge, members::setup(edge, listeners.clone(), folders.to_vec())),
    ]
}
