//! The `[[member]]` and `[[volume]]` tables of `conclave.toml`, and the checks that need no other file.

mod name;
mod secrets;
mod short;
#[cfg(test)]
mod tests;
mod trees;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::{Component, Path, PathBuf};

pub use name::Name;
use notation::{ConfigError, ConfigFile, List, Size, Spanned};
use serde::Deserialize;
use short::Short;

use crate::{Protection, Restart};

/// Tables that agree with each other.
#[derive(Debug)]
pub struct Description {
    pub file: ConfigFile,
    pub name: Name,
    pub members: Vec<MemberTable>,
    pub volumes: Vec<VolumeTable>,
}

type Paths = Spanned<List<PathBuf>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MemberTable {
    pub name: Spanned<Name>,
    command: Spanned<Vec<String>>,
    root: Option<Spanned<PathBuf>>,
    image: Option<Spanned<PathBuf>>,
    files: Option<Paths>,
    #[serde(default)]
    only_measured: bool,
    user: Option<User>,
    workdir: Option<Spanned<PathBuf>>,
    #[serde(default)]
    restart: Restart,
    #[serde(default)]
    env: BTreeMap<Spanned<String>, String>,
    secrets: Option<Spanned<List<Short<SecretTable>>>>,
    keys: Option<Paths>,
    expose: Option<Spanned<List<ExposeTable>>>,
    connect: Option<Spanned<List<Short<ConnectTable>>>>,
    volumes: Option<Spanned<List<Name>>>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "a user's name or number")]
enum User {
    Name(String),
    Number(u32),
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct SecretTable {
    file: PathBuf,
    name: Option<Name>,
    env: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct ExposeTable {
    port: u16,
    listen: Option<List<SocketAddr>>,
    cert: Option<List<PathBuf>>,
    key: Option<List<PathBuf>>,
    client_ca: Option<List<PathBuf>>,
    attested: Option<PathBuf>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct ConnectTable {
    address: String,
    #[serde(default)]
    tls: bool,
    name: Option<String>,
    ca: Option<List<PathBuf>>,
    cert: Option<List<PathBuf>>,
    key: Option<List<PathBuf>>,
    attested: Option<PathBuf>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VolumeTable {
    pub name: Spanned<Name>,
    path: Spanned<PathBuf>,
    size: Option<Size>,
    #[serde(default)]
    pub protection: Protection,
    pub from: Option<Spanned<PathBuf>>,
}

const MOST_MEMBERS: usize = 64;
const MOST_VOLUMES: usize = 64;
const MOST_PORTS: usize = 250;
/// The shield keeps its own files in these.
const RESERVED: [&str; 5] = ["/proc", "/dev", "/.phoenix", "/run/secrets", "/run/keys"];

impl Description {
    /// With no `name`, the conclave has that of its first member.
    pub fn new(
        file: ConfigFile,
        name: Option<Name>,
        members: Vec<MemberTable>,
        volumes: Vec<VolumeTable>,
    ) -> Result<Self, ConfigError> {
        let whole = |cause: String| Err(ConfigError::in_file(file.path(), cause));
        let Some(first) = members.first() else { return whole("it has no [[member]]".into()) };
        if members.len() > MOST_MEMBERS || volumes.len() > MOST_VOLUMES {
            return whole(format!(
                "the limits are {MOST_MEMBERS} members and {MOST_VOLUMES} volumes"
            ));
        }
        let name = name.unwrap_or_else(|| first.name.get_ref().clone());
        let this = Self { file, name, members, volumes };
        this.check_names("member", this.members.iter().map(|member| &member.name))?;
        this.check_names("volume", this.volumes.iter().map(|volume| &volume.name))?;
        this.volumes.iter().try_for_each(|volume| this.check_volume(volume))?;
        let mut ports = BTreeSet::new();
        this.members.iter().try_for_each(|member| this.check_member(member, &mut ports))?;
        Ok(this)
    }

    /// Each exposed port, with the host's addresses for it.
    pub fn listeners(&self) -> Vec<(u16, Vec<SocketAddr>)> {
        let tables = self.members.iter().flat_map(|member| listed(&member.expose));
        let addresses = |table: &ExposeTable| match &table.listen {
            Some(listen) => listen.to_vec(),
            None => vec![SocketAddr::from(([127, 0, 0, 1], table.port))],
        };
        tables.map(|table| (table.port, addresses(table))).collect()
    }

    fn check_names<'a>(
        &self,
        kind: &str,
        mut names: impl Iterator<Item = &'a Spanned<Name>>,
    ) -> Result<(), ConfigError> {
        let mut seen = BTreeSet::new();
        let Some(name) = names.find(|name| !seen.insert(name.get_ref())) else { return Ok(()) };
        Err(self.file.error(name.span(), format!("another {kind} is named {}", name.get_ref())))
    }

    fn check_volume(&self, volume: &VolumeTable) -> Result<(), ConfigError> {
        let (path, protection) = (volume.path.get_ref(), volume.protection);
        let covers_ours = |ours: &&str| path.starts_with(ours) || Path::new(ours).starts_with(path);
        let is_used =
            |member: &MemberTable| listed(&member.volumes).contains(volume.name.get_ref());
        let cause = if !is_plainly_absolute(path) {
            "`path` starts with / and has no `..`".into()
        } else if let Some(ours) = RESERVED.into_iter().find(covers_ours) {
            format!(
                "the shield needs {ours}, so no volume can be there; choose a folder such as /data"
            )
        } else if protection.is_encrypted() && volume.from.is_some() {
            "an encrypted volume starts empty; `from` is for the other kinds".into()
        } else if protection == Protection::Authenticated && volume.from.is_none() {
            "an authenticated volume needs `from`, the folder that holds its files".into()
        } else if !self.members.iter().any(is_used) {
            format!("no member has \"{}\" in its `volumes`", volume.name.get_ref())
        } else {
            return Ok(());
        };
        Err(self.file.error(volume.path.span(), cause))
    }

    fn check_member(
        &self,
        member: &MemberTable,
        ports: &mut BTreeSet<u16>,
    ) -> Result<(), ConfigError> {
        let refuse = |span, cause: &str| Err(self.file.error(span, cause));
        let command = member.command.get_ref();
        if command.first().is_none_or(String::is_empty) || command.concat().contains('\0') {
            return refuse(member.command.span(), "`command` is a program, then its arguments");
        }
        if let (Some(_), Some(image)) = (&member.root, &member.image) {
            return refuse(image.span(), "a member has a `root` or an `image`, not both");
        }
        if let Some(workdir) = member.workdir.as_ref().filter(|it| !it.get_ref().is_absolute()) {
            return refuse(workdir.span(), "`workdir` is a path inside the conclave, from /");
        }
        let is_bad = |(name, value): &(&Spanned<String>, &String)| {
            !is_variable(name.get_ref()) || value.contains('\0')
        };
        if let Some((name, _)) = member.env.iter().find(is_bad) {
            return refuse(name.span(), "a variable has no NUL, and no `=` in its name");
        }
        if let Some(expose) = &member.expose {
            for ExposeTable { port, listen, .. } in expose.get_ref().iter() {
                if *port == 0 || !ports.insert(*port) || ports.len() > MOST_PORTS {
                    let cause = format!(
                        "port {port} cannot be exposed: the members share one network, each port \
                         from 1 up is exposed once, and {MOST_PORTS} at most"
                    );
                    return refuse(expose.span(), &cause);
                }
                if listen.as_ref().is_some_and(List::is_empty) {
                    return refuse(expose.span(), "`listen` names no address");
                }
            }
        }
        let Some(volumes) = &member.volumes else { return Ok(()) };
        let mut paths = BTreeSet::new();
        for name in volumes.get_ref().iter() {
            let Some(volume) = self.volume(name) else {
                return refuse(volumes.span(), &format!("no [[volume]] is named {name}"));
            };
            if !paths.insert(volume.path.get_ref()) {
                return refuse(volumes.span(), "two of these volumes have the same `path`");
            }
        }
        Ok(())
    }

    fn volume(&self, name: &Name) -> Option<&VolumeTable> {
        self.volumes.iter().find(|volume| volume.name.get_ref() == name)
    }
}

fn listed<T>(list: &Option<Spanned<List<T>>>) -> &[T] {
    list.as_ref().map_or(&[], |list| list.get_ref())
}

fn is_variable(name: &str) -> bool {
    !name.is_empty() && !name.contains(['=', '\0'])
}

fn is_plainly_absolute(path: &Path) -> bool {
    path.is_absolute()
        && !path.components().any(|part| part == Component::ParentDir)
        && !path.as_os_str().as_encoded_bytes().contains(&0)
}

impl From<String> for SecretTable {
    fn from(file: String) -> Self {
        Self { file: file.into(), name: None, env: None }
    }
}

impl From<String> for ConnectTable {
    fn from(address: String) -> Self {
        Self { address, ..Self::default() }
    }
}

/// Arguments and environment are secrets.
impl std::fmt::Debug for MemberTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MemberTable").field("name", &self.name).finish_non_exhaustive()
    }
}
