//! The host's `phoenix.toml`, which an enclave has to read from the inside.

use std::path::Path;

use notation::{ConfigError, ConfigFile};
use toml::Value;

use crate::config::Tables;

/// Refuses what an enclave cannot do, or must not do for its host.
pub(crate) fn read(path: &Path) -> Result<(ConfigFile, Tables, roughtime::Table), ConfigError> {
    let (file, mut tables) = Tables::read(path)?;
    let refuse = |cause: &str| ConfigError::in_file(path, cause);
    let mut values: toml::Table = file.parse()?;
    // It names no file, and a key in Base64 may start with a slash.
    values.remove("time");
    if let Some(text) = values.values().find_map(way_out) {
        return Err(refuse(&format!(
            "{text:?} leads out of the file's folder, and an enclave reads nothing else for its host"
        )));
    }
    if tables.edge.tenancy != edge::Tenancy::Shared {
        return Err(refuse("an enclave starts no process, so `tenancy` must be \"shared\""));
    }
    let time = tables.time.take();
    Ok((file, tables, time.ok_or_else(|| refuse("an enclave needs a [time] table"))?))
}

/// Gramine shows the sealing keys as files, which the host must not name as a certificate or as
/// collateral. This looks at every string, so that a new key cannot be forgotten.
fn way_out(value: &Value) -> Option<&str> {
    match value {
        Value::Table(table) => table.values().find_map(way_out),
        Value::Array(values) => values.iter().find_map(way_out),
        Value::String(text) => {
            let leaves = text.starts_with('/') || text.split('/').any(|part| part == "..");
            leaves.then_some(text)
        }
        _ => None,
    }
}
