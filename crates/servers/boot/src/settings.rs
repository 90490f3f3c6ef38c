//! What the operator may set.
//!
//! Outside a VM the command that reads these settings is the host's own. Here it runs as root inside
//! the TEE, so they must not choose what runs, name a path, or turn the platform off.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, fs, io};

use notation::{ConfigError, ConfigFile, file, printable};
use toml::{Table, Value};

use crate::{ConfigDisk, Network, layout};

/// What an image runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Edge,
    Provisioner,
    Programs,
}

const FOLDER: &str = "/run/config";
const MOST_FILES: usize = 64;
/// All the rest of a `conclave.toml` is measured, or comes from its owner.
const CONCLAVE_KEYS: [&str; 4] = ["console", "id", "platform", "provisioners"];
const PLATFORM_KEYS: [&str; 8] =
    ["ca", "cert", "collateral", "kds", "kind", "pcs", "release", "root_crl"];
const KINDS: [&str; 4] = ["detect", "snp", "tdx", "tpm"];
const PATH_KEYS: [&str; 5] = ["ca", "cert", "collateral", "key", "release"];

impl Role {
    pub fn of(file: &ConfigFile) -> Result<Self, ConfigError> {
        let tables: Table = file.parse()?;
        match ["edge", "provisioner", "member"].map(|name| tables.contains_key(name)) {
            [true, false, false] => Ok(Self::Edge),
            [false, true, false] => Ok(Self::Provisioner),
            [false, false, true] => Ok(Self::Programs),
            _ => {
                let cause = "a VM runs one of [edge], [provisioner] and [[member]]";
                Err(ConfigError::in_file(file.path(), cause))
            }
        }
    }

    /// The command of `phoenix` that serves it.
    pub(crate) fn command(self) -> &'static str {
        if self == Self::Programs { "run" } else { self.table() }
    }

    fn table(self) -> &'static str {
        match self {
            Self::Edge => "edge",
            Self::Provisioner => "provisioner",
            Self::Programs => "conclave",
        }
    }
}

impl ConfigDisk {
    /// Takes the operator's part of `file`, with the files that it names.
    pub fn gather(file: &ConfigFile, network: Network) -> Result<Self, ConfigError> {
        let (role, mut tables) = (Role::of(file)?, file.parse::<Table>()?);
        let refuse = |cause: String| ConfigError::in_file(file.path(), cause);
        tables.retain(|name, _| name == role.table() || name == "time");
        if let Some(Value::Table(conclave)) = tables.get_mut("conclave") {
            conclave.retain(|key, _| CONCLAVE_KEYS.contains(&key));
        }
        let mut files = Vec::new();
        for path in paths(own_table(&mut tables, role).map_err(refuse)?).map_err(refuse)? {
            let bytes = file::read(&file.resolve(&*path), Self::LIMIT);
            let bytes = bytes.map_err(|error| refuse(format!("cannot read {path}: {error}")))?;
            *path = files.len().to_string();
            files.push(bytes.into());
        }
        let disk = Self { settings: tables.to_string(), files, network };
        disk.compose(role, Table::new()).map(|_| disk).map_err(refuse)
    }

    /// The file that the command reads: these settings, if they are allowed, and the `fixed` ones.
    pub fn compose(&self, role: Role, mut fixed: Table) -> Result<Table, String> {
        let file = ConfigFile::new("settings".as_ref(), self.settings.as_bytes());
        let mut tables: Table = file.parse().map_err(|error| error.to_string())?;
        only(&tables, &[role.table(), "time"])?;
        if !tables.contains_key("time") {
            return Err("a VM needs a [time] table with time servers".into());
        }
        let own = own_table(&mut tables, role)?;
        check_platform(own.get("platform"))?;
        let is_enclosed =
            |path: &&mut String| (0..self.files.len()).any(|n| **path == n.to_string());
        if self.files.len() > MOST_FILES || !paths(own)?.iter().all(is_enclosed) {
            return Err(format!("it may name only files that it holds, and {MOST_FILES} at most"));
        }
        match role {
            // Loopback, the usual default, cannot be reached from outside a VM.
            Role::Edge => _ = own.entry("listen").or_insert("0.0.0.0:443".into()),
            Role::Provisioner => _ = own.entry("listen").or_insert("0.0.0.0:7443".into()),
            Role::Programs => {
                only(own, &CONCLAVE_KEYS)?;
                if !own.contains_key("provisioners") || !own.contains_key("id") {
                    return Err("in a VM, [conclave] needs `provisioners`, and the `id` that \
                                `phoenix conclave push` printed"
                        .into());
                }
            }
        }
        if let Some(Value::Table(more)) = fixed.remove(role.table()) {
            own.extend(more);
        }
        tables.extend(fixed);
        Ok(tables)
    }

    /// Writes the command's file, in memory, and returns its path.
    pub(crate) fn install(&self, role: Role) -> io::Result<PathBuf> {
        let fixed = match role {
            Role::Programs => {
                fs::read_to_string(layout::FIXED)?.parse().map_err(io::Error::other)?
            }
            _ => Table::new(),
        };
        let (tables, folder) = (self.compose(role, fixed), Path::new(FOLDER));
        let (text, path) = (tables.map_err(io::Error::other)?.to_string(), folder.join("settings"));
        file::create_private_folder(folder)?;
        for (number, bytes) in self.files.iter().enumerate() {
            fs::write(folder.join(number.to_string()), bytes)?;
        }
        fs::write(&path, text).map(|()| path)
    }
}

/// Serde would also read a list as a table, field by field, and so past every check here.
fn own_table(tables: &mut Table, role: Role) -> Result<&mut Table, String> {
    let table = tables.get_mut(role.table()).and_then(Value::as_table_mut);
    table.ok_or_else(|| format!("it has no [{}] table", role.table()))
}

fn check_platform(platform: Option<&Value>) -> Result<(), String> {
    let kind = match platform {
        Some(Value::Table(table)) => only(table, &PLATFORM_KEYS).map(|()| table.get("kind"))?,
        kind => kind,
    };
    if kind.is_none_or(|kind| kind.as_str().is_some_and(|kind| KINDS.contains(&kind))) {
        return Ok(());
    }
    Err(format!("in a VM, `platform` is one of {}", KINDS.join(", ")))
}

/// Every value that names a file.
fn paths(own: &mut Table) -> Result<Vec<&mut String>, String> {
    let mut found = Vec::new();
    for (name, value) in own.iter_mut() {
        let table = match (name.as_str(), value) {
            ("platform" | "store", Value::Table(table)) => table,
            ("store", _) => return Err("`store` is a table".into()),
            _ => continue,
        };
        for (key, value) in table.iter_mut().filter(|(key, _)| PATH_KEYS.contains(&key.as_str())) {
            let values = match value {
                Value::Array(values) => &mut values[..],
                one => std::slice::from_mut(one),
            };
            for value in values {
                let Value::String(path) = value else { return Err(format!("`{key}` is a path")) };
                found.push(path);
            }
        }
    }
    Ok(found)
}

fn only(table: &Table, allowed: &[&str]) -> Result<(), String> {
    let Some(key) = table.keys().find(|key| !allowed.contains(&key.as_str())) else {
        return Ok(());
    };
    Err(format!("`{:.64}` cannot be set in this VM", printable(key)))
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.table())
    }
}

impl FromStr for Role {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut all = [Self::Edge, Self::Provisioner, Self::Programs].into_iter();
        all.find(|role| role.table() == text).ok_or("the image has no role")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PUSHED: &str = "[conclave]\nprovisioners = 'a:1'\nid = 'b'\n";

    fn compose(role: Role, text: &str, fixed: &str) -> Result<Table, String> {
        let (settings, files) = (format!("{text}\n[time]"), vec![vec![1].into()]);
        ConfigDisk { settings, files, network: Network::default() }
            .compose(role, fixed.parse().unwrap())
    }

    #[test]
    fn a_config_disk_cannot_choose_what_runs_name_a_path_or_leave_the_platform() {
        let conclave = |line: &str| (Role::Programs, format!("{PUSHED}{line}"));
        let edge = |line: &str| (Role::Edge, format!("[edge]\n{line}"));
        let provisioner = |line: &str| (Role::Provisioner, format!("[provisioner]\n{line}"));
        for ((role, text), cause) in [
            (edge("[provisioner]"), "`provisioner` cannot be set"),
            (edge("platform = 'sim'"), "`platform` is one of"),
            (edge("platform.kind = 'sim'"), "`platform` is one of"),
            (edge("platform.kind = { sim = {} }"), "`platform` is one of"),
            (edge("platform = { kind = 'tpm', device = '/dev/vda' }"), "`device` cannot be set"),
            (edge("platform = { kind = 'tpm', pcrs = 0 }"), "`pcrs` cannot be set"),
            (edge("platform.cert = ['0', '/etc/hosts']"), "only files that it holds"),
            (edge("platform.release = '1'"), "only files that it holds"),
            (edge("platform.ca = [['0']]"), "`ca` is a path"),
            ((Role::Edge, "edge = []".into()), "no [edge] table"),
            (provisioner("store.key = '../0'"), "only files that it holds"),
            (provisioner("store = ['u', 'p', '/etc/hosts']"), "`store` is a table"),
            (conclave("archive = '/state/files'"), "`archive` cannot be set"),
            (conclave("[[volume]]\nfrom = '/sys'"), "`volume` cannot be set"),
            (conclave("[[member]]"), "`member` cannot be set"),
            ((Role::Programs, "[conclave]\nid = 'b'".into()), "needs `provisioners`"),
        ] {
            let error = compose(role, &text, "").expect_err(&text);
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn the_images_own_tables_and_a_reachable_address_are_added() {
        let fixed = "conclave.archive = 'files'\n[[member]]\nname = 'a'";
        let whole = format!("{PUSHED}archive = 'files'\n[[member]]\nname = 'a'\n[time]");
        assert_eq!(compose(Role::Programs, PUSHED, fixed), Ok(whole.parse().unwrap()));
        for (line, listen) in [("", "0.0.0.0:443"), ("listen = '[::]:1'", "[::]:1")] {
            let tables = compose(Role::Edge, &format!("[edge]\n{line}"), "").unwrap();
            assert_eq!(tables["edge"]["listen"].as_str(), Some(listen));
        }
    }

    #[test]
    fn gathering_encloses_named_files_and_leaves_the_owners_part_out() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("vcek"), "certificate").unwrap();
        let text = format!(
            "{PUSHED}policy = 'p'\nplatform.cert = 'vcek'\n[time]\n[[member]]\nenv.A = 'secret'"
        );
        let file = ConfigFile::new(&folder.path().join("conclave.toml"), text.as_bytes());
        let disk = ConfigDisk::gather(&file, Network::default()).unwrap();
        let kept: Table = format!("{PUSHED}platform.cert = '0'\n[time]").parse().unwrap();
        assert_eq!(disk.settings.parse::<Table>().unwrap(), kept);
        assert_eq!(disk.files, [b"certificate"]);
    }
}
