//! `phoenix provisioner`: one replica, as a conclave of its own.

use std::net::SocketAddr;
use std::path::PathBuf;

use manifest::Role;
use notation::{ConfigError, ConfigFile, List, Spanned};
use provisioner::{EtcdSettings, Settings};
use secret::{Certificate, PublicKey, TlsKey};
use serde::Deserialize;
use site::config::read_each;
use site::{OriginUrl, SiteKey};

use super::server::{self, Arguments};
use crate::config::Tables;
use crate::failure::Failure;
use crate::host::{GRACE, Host, failure_of};
use crate::members::{self, ADMIN, LISTEN};
use crate::state::State;
use crate::{listen, signals};

/// `[provisioner]`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Table {
    #[serde(default)]
    pub(crate) platform: platform::Settings,
    listen: Option<List<edge::Address>>,
    #[serde(default)]
    admin: List<edge::Address>,
    pub(crate) operator_key: Option<PublicKey>,
    peers: Option<Spanned<List<String>>>,
    store: Option<Store>,
    #[serde(default)]
    acme_networks: List<site::rules::Network>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Store {
    etcd: Spanned<List<OriginUrl>>,
    prefix: Option<String>,
    ca: Option<Spanned<List<PathBuf>>>,
    cert: Option<Spanned<List<PathBuf>>>,
    key: Option<Spanned<List<PathBuf>>>,
}

const DEFAULT_ADDRESS: ([u8; 4], u16) = ([127, 0, 0, 1], 7443);

pub(crate) async fn run(arguments: Arguments, state: State) -> Result<(), Failure> {
    let (mut stop, mut hangup) = signals::listen()?;
    let (file, Tables { provisioner, time, .. }) = Tables::read(&arguments.file)?;
    let mut table =
        provisioner.ok_or_else(|| ConfigError::in_file(file.path(), "it has no [provisioner]"))?;
    table.platform.resolve(&file);
    let settings = table.settings(&file)?;
    if settings.operator.is_none() && !arguments.print_policy {
        let cause = "[provisioner] needs `operator_key`, the id that the operator's `phoenix owner init` \
                     prints; --print-policy gives the policy for that";
        return Err(ConfigError::in_file(file.path(), cause).into());
    }
    // The policy of a new build is asked for while the old one runs.
    let _lock = (!arguments.print_policy).then(|| state.lock()).transpose()?;
    let host = Host::in_fleet(&state, &table.platform, time)?;
    let policy = host.policy(&[Role::Provisioner]).await?;
    if arguments.print_policy {
        return server::print_policy(&policy);
    }
    let listeners = table.bind()?;
    let setup = members::setup(&settings, listeners.clone(), vec![state.folder("provisioner")?]);
    let conclave = host.start([(Role::Provisioner, setup)]).await?;

    let serve = async {
        conclave.ready().await?;
        server::announce(&{ listeners })?;
        loop {
            tokio::select! {
                _ = hangup.recv() => {
                    signals::report_reload(Err(Failure::new("[provisioner] changes only with a restart, which costs no request")));
                }
                failure = failure_of(&conclave) => return Err(failure),
            }
        }
    };
    match stop.unless_asked(serve).await {
        Some(failed) => failed,
        None => stop.finish(async { Ok(conclave.stop(GRACE).await?) }).await,
    }
}

impl Table {
    pub(crate) fn bind(&self) -> Result<members::Listeners, Failure> {
        let plain = |addresses: &[edge::Address]| -> Vec<SocketAddr> {
            addresses.iter().map(|it| it.0).collect()
        };
        let main = self.listen.as_deref().map_or(vec![DEFAULT_ADDRESS.into()], plain);
        Ok([listen::bind(LISTEN, &main)?, listen::bind(ADMIN, &plain(&self.admin))?].concat())
    }

    /// Reads the files that it names, and resolves its peers.
    pub(crate) fn settings(&self, file: &ConfigFile) -> Result<Settings, ConfigError> {
        let resolve =
            |peers: &Spanned<List<String>>| match self.store {
                Some(_) => listen::resolve(peers.get_ref())
                    .map_err(|cause| file.error(peers.span(), cause)),
                None => Err(file
                    .error(peers.span(), "replicas share a store: set store = { etcd = [...] }")),
            };
        Ok(Settings {
            operator: self.operator_key,
            peers: self.peers.as_ref().map(resolve).transpose()?.unwrap_or_default(),
            etcd: self.store.as_ref().map(|store| store.settings(file)).transpose()?,
            acme_networks: Some(self.acme_networks.clone()),
            ..Settings::default()
        })
    }
}

impl Store {
    fn settings(&self, file: &ConfigFile) -> Result<EtcdSettings, ConfigError> {
        let endpoints = self.etcd.get_ref().to_vec();
        if endpoints.is_empty()
            || (self.ca.is_none() && endpoints.iter().any(|endpoint| endpoint.tls))
        {
            return Err(file.error(
                self.etcd.span(),
                "`etcd` takes one URL or more, and with https:// a `ca`",
            ));
        }
        let certificates = |paths: &Option<_>| {
            paths
                .as_ref()
                .map_or(Ok(Vec::new()), |paths| read_each(file, paths, Certificate::read_all))
        };
        let keys = self
            .key
            .as_ref()
            .or(self.cert.as_ref())
            .map(|paths| read_each(file, paths, TlsKey::read_all));
        Ok(EtcdSettings {
            endpoints,
            prefix: self.prefix.clone().unwrap_or("phoenix".into()),
            ca: certificates(&self.ca)?,
            chain: certificates(&self.cert)?,
            key: keys.transpose()?.and_then(|keys| keys.into_iter().next()).map(SiteKey),
        })
    }
}
