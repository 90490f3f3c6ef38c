//! `phoenix.toml`.

use std::collections::HashSet;
use std::path::Path;

use clock::Time;
use notation::{ConfigError, ConfigFile};
use serde::Deserialize;
use site::Draft;
use site::config::{Reader, SiteTable};
use tee::{PlatformKind, Policy};

use crate::commands::{keyserver, provisioner, router};

#[derive(Debug, Default)]
pub(crate) struct Config {
    pub(crate) edge: edge::Settings,
    pub(crate) time: Option<roughtime::Table>,
    pub(crate) sites: Vec<Draft>,
    /// The commands other than `up` that it has a table for.
    pub(crate) servers: Vec<&'static str>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tables {
    #[serde(default)]
    pub(crate) edge: edge::Settings,
    pub(crate) keyserver: Option<keyserver::Table>,
    pub(crate) provisioner: Option<provisioner::Table>,
    pub(crate) router: Option<router::Table>,
    pub(crate) time: Option<roughtime::Table>,
    #[serde(default, deserialize_with = "site_tables")]
    site: Vec<SiteTable>,
}

impl Tables {
    pub(crate) fn read(path: &Path) -> Result<(ConfigFile, Self), ConfigError> {
        let file = ConfigFile::read(path)?;
        let mut tables: Self = file.parse()?;
        tables.edge.platform.resolve(&file);
        Ok((file, tables))
    }
}

impl Config {
    /// Only the sites, for an owner whose usual policy this is.
    pub(crate) fn read_sites(
        path: &Path,
        policy: &Policy,
        now: Time,
    ) -> Result<Vec<Draft>, ConfigError> {
        let (file, tables) = Tables::read(path)?;
        let only_sim = policy.conclave.iter().all(|rule| rule.platform == PlatformKind::Sim);
        Reader { file: &file, now, only_sim, allow_plain: false }.drafts(tables.site)
    }

    /// Reads it for one machine, with every file that it names.
    pub(crate) fn read(path: &Path, allow_plain: bool, now: Time) -> Result<Self, ConfigError> {
        Self::read_at(path, allow_plain, |_| Ok(now))
    }

    /// The same, at a time that may come from the file's own time servers.
    pub(crate) fn read_at<E: From<ConfigError>>(
        path: &Path,
        allow_plain: bool,
        now: impl FnOnce(Option<&roughtime::Table>) -> Result<Time, E>,
    ) -> Result<Self, E> {
        let (file, Tables { edge, keyserver, provisioner, router, time, site }) =
            Tables::read(path)?;
        let servers = [
            edge.provisioners.as_ref().map(|_| "edge"),
            keyserver.as_ref().map(|_| "keyserver"),
            provisioner.as_ref().map(|_| "provisioner"),
            router.as_ref().map(|_| "router"),
        ];
        keyserver.map(|table| table.check(&file)).transpose()?;
        router.map(|table| table.settings(&file)).transpose()?;
        provisioner.map(|table| table.settings(&file)).transpose()?;
        let now = now(time.as_ref())?;
        let only_sim = edge.platform.for_one_machine() == PlatformKind::Sim;
        let reader = Reader { file: &file, now, only_sim, allow_plain };
        let sites = reader.drafts(site)?;
        // Sites that share rule files share their warnings too.
        let mut shown = HashSet::new();
        let warnings =
            sites.iter().flat_map(|site| &site.warnings).filter(|text| shown.insert(*text));
        warnings.for_each(|text| crate::output::log(format!("warning: {text}")));
        Ok(Self { edge, time, sites, servers: servers.into_iter().flatten().collect() })
    }
}

/// A lone `[site]` is as good as `[[site]]`.
fn site_tables<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Vec<SiteTable>, D::Error> {
    notation::List::deserialize(from).map(|tables| tables.0)
}
