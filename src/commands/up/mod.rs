//! `phoenix up`: owner, provisioner and one conclave on this machine.
//!
//! This process is the owner, and the parent of both inits. It has no path of its own: sites and
//! keys reach the edge through the same attested channels as in a fleet.

mod machine;
mod publisher;
mod welcome;

use std::path::PathBuf;
use std::time::Duration;

use clock::Clock;
use machine::Machine;
use notation::{ConfigError, Domain, List};
use site::{Draft, Origin, OriginUrl};

use crate::config::Config;
use crate::failure::Failure;
use crate::output::{log, print};
use crate::state::State;
use crate::{signals, time};

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// A phoenix.toml; SIGHUP reads it again
    file: Option<PathBuf>,
    /// Serve this origin and not the demo page; repeat it to balance between several
    #[arg(long, value_name = "URL")]
    origin: Vec<String>,
    /// A name for the site; may be repeated [default: localhost]
    #[arg(long, value_name = "NAME")]
    domain: Vec<Domain>,
    /// Where to serve HTTPS; may be repeated [default: 127.0.0.1:8443]
    #[arg(long, value_name = "ADDR")]
    listen: Vec<edge::Address>,
    /// Accept that the host can read and change the traffic to origins on plain HTTP
    #[arg(long)]
    allow_plain_origin: bool,
}

const DEFAULT_DOMAINS: [&str; 3] = ["localhost", "127.0.0.1", "::1"];
const RENEWAL_CHECK: Duration = Duration::from_secs(600);

pub(crate) async fn run(arguments: Arguments, state: State) -> Result<(), Failure> {
    let (mut stop, mut reload) = signals::listen()?;
    let (config, mut had_sites) = arguments.config(None, false)?;
    let started = stop.unless_asked(Machine::start(config, &state)).await;
    let Some(mut machine) = started.transpose()? else { return Ok(()) };
    print(machine.welcome(&state));

    let serve = async {
        loop {
            tokio::select! {
                _ = reload.recv() => {
                    let reloaded = async {
                        let (config, has_sites) = arguments.config(Some(machine.clock()), had_sites)?;
                        had_sites = has_sites;
                        machine.reload(config).await
                    };
                    signals::report_reload(reloaded.await);
                }
                () = tokio::time::sleep(RENEWAL_CHECK) => machine.renew().await.unwrap_or_else(log),
                failure = machine.failed() => return failure,
            }
        }
    };
    match stop.unless_asked(serve).await {
        Some(failure) => Err(failure),
        None => stop.finish(machine.stop()).await,
    }
}

impl Arguments {
    /// Also says whether the sites came from the file. Once they have, a file with none is more
    /// likely half saved than a wish for the demo.
    fn config(&self, clock: Option<&Clock>, needs_sites: bool) -> Result<(Config, bool), Failure> {
        let mut config = Config::default();
        if let Some(path) = &self.file {
            if path.starts_with("http:") || path.starts_with("https:") {
                return Err(Failure::usage("FILE is a config file; put --origin before a URL"));
            }
            config = Config::read_at(path, self.allow_plain_origin, |servers| match clock {
                Some(clock) => Ok(clock.now()),
                None => time::clock(servers.cloned()).map(|clock| clock.now()),
            })?;
            let flags = !self.origin.is_empty() || !self.domain.is_empty();
            let cause = match config.sites.len() {
                0 if needs_sites => Some("it has no [[site]] any more"),
                1.. if flags => Some("it has a [[site]], so --origin and --domain cannot be used"),
                _ => None,
            };
            cause.map_or(Ok(()), |cause| Err(ConfigError::in_file(path, cause)))?;
        }
        if !self.listen.is_empty() {
            config.edge.listen = List(self.listen.clone());
        }
        let from_file = !config.sites.is_empty();
        if !from_file {
            let only_sim = config.edge.platform.for_one_machine() == tee::PlatformKind::Sim;
            config.sites.push(self.site(only_sim)?);
        }
        Ok((config, from_file))
    }

    fn site(&self, only_sim: bool) -> Result<Draft, Failure> {
        // Parsed here, because clap would repeat a bad URL with any password in it.
        let origin = |url: &String| {
            let url: OriginUrl =
                url.parse().map_err(|e| Failure::usage(format!("--origin: {e}")))?;
            let origin = Origin { allow_plain: self.allow_plain_origin, ..url.into() };
            if origin.is_permitted(only_sim) {
                return Ok(origin);
            }
            Err(Failure::usage(format!(
                "the host could read and change all traffic to {}; use https://, or accept that \
                 with --allow-plain-origin",
                origin.url
            )))
        };
        let origins = self.origin.iter().map(origin).collect::<Result<_, _>>()?;
        let domains = match &self.domain[..] {
            [] => DEFAULT_DOMAINS.iter().map(|name| name.parse()).collect::<Result<_, _>>()?,
            named => named.to_vec(),
        };
        Ok(Draft::new(domains, origins))
    }
}
