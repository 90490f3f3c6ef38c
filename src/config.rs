//! `phoenix.toml`.

use std::path::Path;

use clock::Time;
use notation::{ConfigError, ConfigFile};
use serde::Deserialize;
use site::Draft;
use site::config::{Reader, SiteTable};

#[derive(Debug, Default)]
pub(crate) struct Config {
    pub(crate) edge: edge::Settings,
    pub(crate) sites: Vec<Draft>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tables {
    #[serde(default)]
    edge: edge::Settings,
    #[serde(default, deserialize_with = "site_tables")]
    site: Vec<SiteTable>,
}

impl Config {
    /// Reads it for one machine under `sim`, with every file that it names.
    pub(crate) fn read(path: &Path, allow_plain: bool, now: Time) -> Result<Self, ConfigError> {
        let file = ConfigFile::read(path)?;
        let Tables { edge, site } = file.parse()?;
        let reader = Reader { file: &file, now, only_sim: true, allow_plain };
        Ok(Self { edge, sites: reader.drafts(site)? })
    }
}

/// A lone `[site]` is as good as `[[site]]`.
fn site_tables<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Vec<SiteTable>, D::Error> {
    notation::List::deserialize(from).map(|tables| tables.0)
}
