//! The two conclaves that `up` runs, from start to stop.

use std::fs::File;
use std::net::Ipv4Addr;

use clock::Clock;
use conclave::Conclave;
use manifest::Role;
use owner::{Contact, OwnerKeys};
use protocol::fleet::Join;

use super::publisher::Publisher;
use super::welcome;
use crate::config::Config;
use crate::failure::Failure;
use crate::front::Front;
use crate::host::{GRACE, Host, failure_of};
use crate::listen;
use crate::members::{self, LISTEN};
use crate::state::State;

pub(super) struct Machine {
    provisioner: Conclave,
    front: Front,
    keyserver: keyserver::Settings,
    publisher: Publisher,
    host: Host,
    _lock: File,
}

impl Machine {
    pub(super) async fn start(config: Config, state: &State) -> Result<Self, Failure> {
        let (lock, wanted, home) = (state.lock()?, &config.edge.platform, state.home());
        let host = Host::new(state, wanted.for_one_machine(), wanted, config.time)?;
        let listeners = Front::bind(&config.edge)?;
        // The owner trusts exactly what its own two conclaves' evidence says.
        let policy = host.policy(&[Role::Provisioner, Role::Edge]).await?;

        // Purge keys carry the provisioner's address, so it stays the same where it can.
        let before = home.contact().ok().flatten().map(|contact| contact.addresses);
        let before = before.and_then(|all| all.into_iter().find(|it| it.ip().is_loopback()));
        let socket = match before.and_then(|before| listen::bind(LISTEN, &[before]).ok()) {
            Some(socket) => socket,
            None => listen::bind(LISTEN, &[(Ipv4Addr::LOCALHOST, 0).into()])?,
        };
        let addresses = vec![socket[0].1.local_addr()?];
        let owners = vec![OwnerKeys::open(&home)?.public_key()];
        let settings =
            provisioner::Settings { owners, conclaves: policy.clone(), ..Default::default() };
        let setup = members::setup(&settings, socket, vec![state.folder("provisioner")?]);
        let provisioner = host.start([(Role::Provisioner, setup)]).await?;
        let contact = Contact { addresses: addresses.clone(), policy };
        let mut publisher = Publisher::new(state, contact, host.timing.clock.clone())?;
        provisioner.ready().await?;

        // The push comes first, so that the edge never serves what an earlier run left.
        let pushed = publisher.push(config.sites).await?;
        let keyserver = keyserver::Settings {
            sources: vec![keyserver::Source { addresses, token: None, domains: Vec::new() }],
            join: Join { name: "localhost".into(), ..Join::default() },
            ..Default::default()
        };
        let front = Front::start(&host, state, listeners, config.edge, &keyserver).await?;
        publisher.await_live(pushed).await?;
        Ok(Self { provisioner, front, keyserver, publisher, host, _lock: lock })
    }

    /// The lines that say where the sites are served.
    pub(super) fn welcome(&self, state: &State) -> String {
        welcome::lines(&self.front.listeners, self.publisher.sites(), state)
    }

    pub(super) fn clock(&self) -> &Clock {
        &self.host.timing.clock
    }

    /// Returns once the edge serves the new sites.
    pub(super) async fn reload(&mut self, config: Config) -> Result<(), Failure> {
        self.host.check_reload(&config.edge.platform, config.time.as_ref())?;
        let pushed = self.publisher.push(config.sites).await?;
        self.front.reload(&self.host, config.edge, &self.keyserver).await?;
        self.publisher.await_live(pushed).await
    }

    pub(super) async fn renew(&mut self) -> Result<(), Failure> {
        self.publisher.renew().await
    }

    pub(super) async fn failed(&self) -> Failure {
        tokio::select! {
            failure = failure_of(&self.provisioner) => failure,
            failure = failure_of(&self.front.conclave) => failure,
        }
    }

    pub(super) async fn stop(self) -> Result<(), Failure> {
        let stopped = self.front.stop().await;
        self.provisioner.stop(GRACE).await?;
        stopped
    }
}
