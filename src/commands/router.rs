//! `phoenix router`: sends each visitor to the edge that has the name which they ask for.

use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use edge::router::{Limits, Route, Router, Settings, Timeouts};
use notation::{ConfigError, ConfigFile, Domain, List, Spanned};
use serde::Deserialize;
use site::rules::Network;

use super::server;
use crate::config::Tables;
use crate::failure::Failure;
use crate::members::{ADMIN, HTTP, LISTEN};
use crate::output::log;
use crate::{listen, signals};

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// A phoenix.toml with a `[router]` table
    file: PathBuf,
}

/// `[router]`.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Table {
    listen: Option<List<edge::Address>>,
    http: List<edge::Address>,
    admin: List<edge::Address>,
    #[serde(deserialize_with = "edge::worker_count")]
    workers: Option<NonZeroUsize>,
    proxy_protocol: List<Network>,
    limits: Limits,
    timeouts: Timeouts,
    route: List<RouteTable>,
}

/// `[[router.route]]`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct RouteTable {
    #[serde(default)]
    domains: List<Domain>,
    #[serde(default)]
    default: bool,
    to: Spanned<List<String>>,
    http: Option<Spanned<List<String>>>,
    send_proxy: Option<bool>,
}

/// What changes only with a restart.
#[derive(PartialEq)]
struct Fixed {
    addresses: [(&'static str, Vec<SocketAddr>); 3],
    workers: Option<usize>,
}

const DEFAULT_ADDRESS: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 8443);

pub(crate) async fn run(Arguments { file }: Arguments) -> Result<(), Failure> {
    let (mut stop, mut hangup) = signals::listen()?;
    let (fixed, settings) = read(&file)?;
    let mut listeners = Vec::new();
    for (name, addresses) in &fixed.addresses {
        listeners.extend(listen::bind(name, addresses)?);
    }
    let mut drain = settings.timeouts.drain.0;
    let router = Router::start(listen::by_name(&listeners)?, fixed.workers, settings)?;
    server::announce(&{ listeners })?;

    while stop.unless_asked(hangup.recv()).await.is_some() {
        signals::report_reload(read(&file).map_err(Failure::from).map(|(wanted, settings)| {
            if wanted != fixed {
                log("the addresses to listen on and `workers` change only with a restart; all else is reloaded");
            }
            drain = settings.timeouts.drain.0;
            router.reconfigure(settings);
        }));
    }
    stop.finish(async {
        router.close().await;
        match router.drain(drain).await {
            0 => {}
            count => log(format!("router: timeouts.drain has passed; connections cut: {count}")),
        }
        Ok(())
    })
    .await
}

fn read(path: &Path) -> Result<(Fixed, Settings), ConfigError> {
    let (file, Tables { router, .. }) = Tables::read(path)?;
    let table = router.ok_or_else(|| ConfigError::in_file(path, "it has no [router] table"))?;
    Ok((table.fixed(), table.settings(&file)?))
}

impl Table {
    pub(crate) fn settings(self, file: &ConfigFile) -> Result<Settings, ConfigError> {
        if self.route.is_empty() {
            let cause = "[router] needs a [[router.route]], with `domains` and `to`";
            return Err(ConfigError::in_file(file.path(), cause));
        }
        let [(_, secure), (_, plain), _] = self.fixed().addresses;
        let resolve = |names: &Spanned<List<String>>| {
            let addresses =
                listen::resolve(names.get_ref()).map_err(|e| file.error(names.span(), e))?;
            let is_own = |address: &&SocketAddr| {
                secure.iter().chain(&plain).any(|own| {
                    let is_here = own.ip().is_unspecified() && address.ip().is_loopback();
                    own.port() == address.port() && (own.ip() == address.ip() || is_here)
                })
            };
            match addresses.iter().find(is_own) {
                Some(own) => Err(file.error(names.span(), format!("{own} is the router itself"))),
                None => Ok(addresses),
            }
        };
        let (mut routes, mut named) = (Vec::<Route>::new(), HashSet::new());
        for RouteTable { domains, default, to, http, send_proxy } in self.route.0 {
            let refuse = |cause: &str| Err(file.error(to.span(), cause));
            if domains.is_empty() && !default {
                return refuse("this route needs `domains`, or default = true");
            } else if default && routes.iter().any(|route| route.default) {
                return refuse("only one route can be the default");
            } else if let Some(domain) = domains.iter().find(|domain| named.contains(*domain)) {
                return refuse(&format!("{domain} is in an earlier route too"));
            }
            named.extend(domains.iter().cloned());
            routes.push(Route {
                domains: domains.0,
                default,
                to: resolve(&to)?,
                http: http.as_ref().map(resolve).transpose()?.unwrap_or_default(),
                admin: None,
                send_proxy: send_proxy.unwrap_or(true),
            });
        }
        let Self { proxy_protocol, limits, timeouts, .. } = self;
        Ok(Settings { routes, proxy_protocol, limits, timeouts })
    }

    fn fixed(&self) -> Fixed {
        let plain = |list: &[edge::Address]| list.iter().map(|it| it.0).collect::<Vec<_>>();
        let secure = self.listen.as_deref().map_or(vec![DEFAULT_ADDRESS.into()], plain);
        let addresses = [(LISTEN, secure), (HTTP, plain(&self.http)), (ADMIN, plain(&self.admin))];
        Fixed { addresses, workers: self.workers.map(usize::from) }
    }
}
