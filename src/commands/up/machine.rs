//! The two conclaves that `up` runs, from start to stop.

use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clock::Clock;
use conclave::{Conclave, Setup};
use manifest::{Manifest, Role};
use owner::{Contact, OwnerKeys};
use platform::Choice;

use super::publisher::Publisher;
use super::{listen, pinning, welcome};
use crate::config::Config;
use crate::failure::Failure;
use crate::members::{self, ADMIN, HTTP, LISTEN, Listeners};
use crate::output::log;
use crate::state::State;
use crate::time::Timing;

pub(super) struct Machine {
    provisioner: Conclave,
    conclave: Conclave,
    publisher: Publisher,
    settings: edge::Settings,
    listeners: Listeners,
    timing: Timing,
    folders: Vec<PathBuf>,
    _lock: File,
}

/// On top of the edge's own time to drain.
const GRACE: Duration = Duration::from_secs(2);

impl Machine {
    pub(super) async fn start(config: Config, state: &State) -> Result<Self, Failure> {
        let (lock, home) = (state.lock()?, state.home());
        let mut listeners = Listeners::new();
        for (name, addresses) in addresses(&config.edge) {
            let addresses: Vec<SocketAddr> = addresses.iter().map(|address| address.0).collect();
            listeners.extend(listen::bind(name, &addresses)?);
        }

        let timing = Timing::start(config.time, &home)?;
        let manifests = [Manifest::provisioner(), Manifest::edge()].map(|it| timing.measure(it));
        let (wanted, cache) = (&config.edge.platform, state.path().join("collateral"));
        let platform =
            Choice::new(wanted.for_one_machine(), wanted, home.sim_root()?, Some(&cache));
        let policy = pinning::policy(&manifests, &platform, state, &timing.clock).await?;
        state.publish_policy(&policy)?;

        // Purge keys carry the provisioner's address, so it stays the same where it can.
        let before = home.contact().ok().flatten().map(|contact| contact.addresses);
        let socket = match before.and_then(|before| listen::bind(LISTEN, before.get(..1)?).ok()) {
            Some(socket) => socket,
            None => listen::bind(LISTEN, &[(Ipv4Addr::LOCALHOST, 0).into()])?,
        };
        let provisioners = vec![socket[0].1.local_addr()?];
        let owners = vec![OwnerKeys::open(&home)?.public_key()];
        let settings = provisioner::Settings { owners, conclaves: policy.clone() };
        let setup = members::setup(&settings, socket, vec![state.folder("provisioner")?]);
        let provisioner =
            Conclave::start(&manifests[0], &platform, [(Role::Provisioner, timing.add_to(setup))])
                .await?;
        let contact = Contact { addresses: provisioners.clone(), policy };
        let mut publisher = Publisher::new(state, contact, timing.clock.clone())?;
        provisioner.ready().await?;

        // The push comes first, so that the edge never serves what an earlier run left.
        let pushed = publisher.push(config.sites).await?;
        let settings = keyserver::Settings { provisioners };
        let folders = Vec::from_iter(state.cache_folder(&config.edge));
        let setups = [
            (Role::Keyserver, members::setup(&settings, Vec::new(), Vec::new())),
            (Role::Edge, edge_setup(&config.edge, &listeners, &folders)),
        ];
        let setups = setups.map(|(role, setup)| (role, timing.add_to(setup)));
        let conclave = Conclave::start(&manifests[1], &platform, setups).await?;
        conclave.ready().await?;
        publisher.await_live(pushed).await?;
        Ok(Self {
            provisioner,
            conclave,
            publisher,
            settings: config.edge,
            listeners,
            timing,
            folders,
            _lock: lock,
        })
    }

    /// The lines that say where the sites are served.
    pub(super) fn welcome(&self, state: &State) -> String {
        welcome::lines(&self.listeners, self.publisher.sites(), state)
    }

    pub(super) fn clock(&self) -> &Clock {
        &self.timing.clock
    }

    /// Returns once the edge serves the new sites.
    pub(super) async fn reload(&mut self, mut config: Config) -> Result<(), Failure> {
        if addresses(&config.edge) != addresses(&self.settings) {
            log("the addresses to listen on change only with a restart; all else is reloaded");
            config.edge.listen = self.settings.listen.clone();
            config.edge.http = self.settings.http.clone();
            config.edge.admin = self.settings.admin.clone();
        }
        if config.edge.platform != self.settings.platform {
            return Err(Failure::new("the platform changes only with a restart"));
        }
        self.timing.reload(config.time.as_ref());
        let pushed = self.publisher.push(config.sites).await?;
        self.conclave
            .reload(
                Role::Edge,
                self.timing.add_to(edge_setup(&config.edge, &self.listeners, &self.folders)),
            )
            .await?;
        self.settings = config.edge;
        self.publisher.await_live(pushed).await
    }

    pub(super) async fn renew(&mut self) -> Result<(), Failure> {
        self.publisher.renew().await
    }

    /// Init restarts members. If an init itself ends, `up` ends too, for its supervisor to see.
    pub(super) async fn failed(&self) -> Failure {
        let ended = tokio::select! {
            ended = self.provisioner.exited() => ended,
            ended = self.conclave.exited() => ended,
        };
        ended.err().map_or(Failure::new("a conclave was stopped"), Failure::from)
    }

    pub(super) async fn stop(self) -> Result<(), Failure> {
        // While any process holds a listener, visitors queue on it instead of being refused.
        drop(self.listeners);
        let stopped = self.conclave.stop(self.settings.timeouts.drain.0 + GRACE).await;
        Ok(self.provisioner.stop(GRACE).await.and(stopped)?)
    }
}

fn addresses(settings: &edge::Settings) -> [(&'static str, &[edge::Address]); 3] {
    [(LISTEN, &settings.listen), (HTTP, &settings.http), (ADMIN, &settings.admin)]
}

fn edge_setup(settings: &edge::Settings, listeners: &Listeners, folders: &[PathBuf]) -> Setup {
    members::setup(settings, listeners.clone(), folders.to_vec())
}
