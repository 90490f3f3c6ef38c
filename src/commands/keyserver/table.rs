//! `[keyserver]`.

use std::path::{Path, PathBuf};
use std::process::Command;

use keyserver::lone::Settings;
use notation::{ConfigError, ConfigFile, List, Spanned};
use protocol::fleet::{Join, JoinToken};
use protocol::keys::owner::Sealing;
use protocol::keys::{Address, Principal};
use secret::Digest;
use serde::Deserialize;

use crate::config::Tables;
use crate::listen;
use crate::state::State;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Table {
    platform: platform::Settings,
    socket: Option<PathBuf>,
    listen: List<edge::Address>,
    accelerator: Option<accelerator::Settings>,
    seal: Sealing,
    unlock: Unlocking,
    admins: Names,
    provisioners: Option<Spanned<List<String>>>,
    join_token: Option<JoinToken>,
    name: Option<String>,
    labels: List<String>,
    users: Names,
    groups: Names,
}

type Names = Option<Spanned<List<String>>>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Unlocking {
    /// The command is the owner.
    #[default]
    Auto,
    Manual,
}

/// The file, with its names resolved and the defaults filled in.
#[derive(Debug)]
pub(super) struct Wishes {
    pub(super) platform: platform::Settings,
    pub(super) time: Option<roughtime::Table>,
    pub(super) seal: Sealing,
    pub(super) unlock: Unlocking,
    pub(super) settings: Settings,
    /// For edges.
    pub(super) listen: Vec<std::net::SocketAddr>,
    pub(super) accelerator: Option<accelerator::Settings>,
}

impl Wishes {
    pub(super) fn read(path: Option<&Path>, state: &State) -> Result<Self, ConfigError> {
        let Some(path) = path else {
            return Table::default().wishes(&ConfigFile::new(state.path(), b""), None, state);
        };
        let (file, Tables { keyserver, time, .. }) = Tables::read(path)?;
        let table = keyserver.ok_or_else(|| ConfigError::in_file(path, "it has no [keyserver]"))?;
        table.wishes(&file, time, state)
    }
}

/// The name by which a caller reaches this state folder's keyserver if it cannot enter the folder.
pub(super) fn alias(state: &State) -> String {
    let folder = Digest::of(state.path().as_os_str().as_encoded_bytes());
    format!("phoenix-keyserver-{folder:.16}")
}

impl Table {
    pub(crate) fn check(&self, file: &ConfigFile) -> Result<(), ConfigError> {
        self.settings(file, Address::new(Path::new(""))).map(drop)
    }

    fn wishes(
        mut self,
        file: &ConfigFile,
        time: Option<roughtime::Table>,
        state: &State,
    ) -> Result<Wishes, ConfigError> {
        self.platform.resolve(file);
        let named = self.socket.as_ref().map(|path| std::path::absolute(file.resolve(path)));
        let named = named.transpose().map_err(|error| ConfigError::in_file(file.path(), error))?;
        let address = Address::new(&named.unwrap_or_else(|| state.path().join("keyserver.sock")))
            .with_alias(alias(state), rustix::process::geteuid().as_raw());
        let settings = self.settings(file, address)?;
        let listen = self.listen.iter().map(|address| address.0).collect();
        let accelerator = self.accelerator.map(|it| it.resolved(file));
        Ok(Wishes {
            platform: self.platform,
            time,
            seal: self.seal,
            unlock: self.unlock,
            settings,
            listen,
            accelerator,
        })
    }

    fn settings(&self, file: &ConfigFile, address: Address) -> Result<Settings, ConfigError> {
        let resolve = |names: &Names, find: fn(&str) -> Result<Principal, String>| {
            let Some(names) = names else { return Ok(Vec::new()) };
            let found = names.get_ref().iter().map(|name| find(name));
            found.collect::<Result<Vec<_>, _>>().map_err(|cause| file.error(names.span(), cause))
        };
        let own = Principal::User(rustix::process::geteuid().as_raw());
        let admins = [vec![own, Principal::User(0)], resolve(&self.admins, user)?].concat();
        let lessees = match (&self.users, &self.groups) {
            (None, None) => vec![own],
            (users, groups) => [resolve(users, user)?, resolve(groups, group)?].concat(),
        };
        Ok(Settings { address, admins, lessees, leasing: self.leasing(file)? })
    }

    fn leasing(&self, file: &ConfigFile) -> Result<keyserver::Settings, ConfigError> {
        let refuse = |cause: &str| ConfigError::in_file(file.path(), cause);
        let (provisioners, token) = match (&self.provisioners, &self.join_token) {
            (Some(provisioners), Some(token)) => (provisioners, Some(token.clone())),
            (None, None) if self.users.is_some() || self.groups.is_some() => {
                return Err(refuse(
                    "`users` and `groups` are for leased keys, and there is no `provisioners`; a \
                     stored key takes --user and --group",
                ));
            }
            (None, None) => return Ok(keyserver::Settings::default()),
            _ => {
                return Err(refuse(
                    "[keyserver] needs both `provisioners` and `join_token`, or neither",
                ));
            }
        };
        let addresses = listen::resolve(provisioners.get_ref())
            .map_err(|cause| file.error(provisioners.span(), cause))?;
        let name = self.name.clone().unwrap_or_else(crate::host::name);
        let join = Join { name, labels: self.labels.to_vec(), ..Join::default() };
        join.check().map_err(|cause| refuse(&cause))?;
        let sources = vec![keyserver::Source { addresses, token, domains: Vec::new() }];
        Ok(keyserver::Settings { sources, join, ..Default::default() })
    }
}

/// By name or number.
pub(crate) fn user(name: &str) -> Result<Principal, String> {
    look_up("passwd", name).map(Principal::User).ok_or(format!("there is no user {name:?}"))
}

pub(crate) fn group(name: &str) -> Result<Principal, String> {
    look_up("group", name).map(Principal::Group).ok_or(format!("there is no group {name:?}"))
}

/// `getent` also knows the accounts of a directory service.
fn look_up(database: &str, name: &str) -> Option<u32> {
    name.parse().ok().or_else(|| {
        let output = Command::new("getent").args([database, "--", name]).output().ok()?;
        String::from_utf8_lossy(&output.stdout).split(':').nth(2)?.parse().ok()
    })
}
