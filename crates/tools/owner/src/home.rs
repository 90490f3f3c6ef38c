//! `owner/` in a state folder: what an owner keeps on their own machine, unsealed.

use std::fs::{self, File};
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use notation::file::{self, Readers};
use notation::{Format, FormatError, Size};
use secret::{Key, Secret};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tee::Policy;

#[derive(Clone, Debug)]
pub struct Home(PathBuf);

#[derive(Debug, thiserror::Error)]
pub enum HomeError {
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{}: {cause}; restore it from a backup, or use a build that reads it", path.display())]
    Format { path: PathBuf, cause: FormatError },
}

/// Where the owner's provisioner is, and what it must prove.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contact {
    pub addresses: Vec<SocketAddr>,
    pub policy: Policy,
}

#[derive(Serialize, Deserialize)]
struct KeyFile {
    #[serde(with = "secret::exposed")]
    key: Key,
}

/// A file's name and its format.
pub(crate) type Entry = (&'static str, Format);

const OWNER_KEY: Entry = ("owner.key", Format::new("owner's key", 1));
const SIM_ROOT: Entry = ("sim.key", Format::new("sim root", 1));
const CONTACT: Entry = ("provisioner", Format::new("provisioner's address", 1));
const HEIR: Entry = ("owner.next", OWNER_KEY.1);
const MAX_FILE: Size = Size::mib(64);

impl Home {
    pub fn in_state(state: &Path) -> Self {
        Self(state.join("owner"))
    }

    /// The secret from which the owner's identity and every record key derive. Made on first use.
    pub(crate) fn owner_secret(&self) -> Result<Key, HomeError> {
        self.key(OWNER_KEY)
    }

    /// The key that signs `sim` evidence. Made on first use.
    pub fn sim_root(&self) -> Result<Key, HomeError> {
        self.key(SIM_ROOT)
    }

    pub fn contact(&self) -> Result<Option<Contact>, HomeError> {
        self.read(CONTACT)
    }

    pub fn set_contact(&self, contact: &Contact) -> Result<(), HomeError> {
        self.write(CONTACT, contact)
    }

    pub(crate) fn key(&self, entry: Entry) -> Result<Key, HomeError> {
        self.key_or(entry, Key::generate)
    }

    pub(crate) fn key_or(
        &self,
        entry: Entry,
        make: impl FnOnce() -> Key,
    ) -> Result<Key, HomeError> {
        if let Some(KeyFile { key }) = self.read(entry)? {
            return Ok(key);
        }
        let made = KeyFile { key: make() };
        self.write(entry, &made)?;
        Ok(made.key)
    }

    /// The secret that is to replace the owner's. Made on first use.
    pub(crate) fn heir_secret(&self) -> Result<Key, HomeError> {
        self.key(HEIR)
    }

    pub(crate) fn has_heir(&self) -> Result<bool, HomeError> {
        Ok(self.bytes(HEIR.0)?.is_some())
    }

    pub(crate) fn crown_heir(&self) -> Result<(), HomeError> {
        let path = self.0.join(HEIR.0);
        let renamed = fs::rename(&path, self.0.join(OWNER_KEY.0));
        renamed
            .and_then(|()| File::open(&self.0)?.sync_all())
            .map_err(|cause| HomeError::Io { path, cause })
    }

    pub(crate) fn make(&self) -> Result<(), HomeError> {
        let made = file::create_private_folder(&self.0);
        made.map_err(|cause| HomeError::Io { path: self.0.clone(), cause })
    }

    /// Waits for the owner's other commands, and keeps them waiting while the file is open.
    pub(crate) fn lock(&self) -> Result<File, HomeError> {
        let locked = File::open(&self.0).and_then(|folder| folder.lock().map(|()| folder));
        locked.map_err(|cause| HomeError::Io { path: self.0.clone(), cause })
    }

    /// A file that is there but unreadable is an error, and never a reason to make a new one.
    pub(crate) fn read<T: DeserializeOwned>(
        &self,
        (name, format): Entry,
    ) -> Result<Option<T>, HomeError> {
        let decoded = self.bytes(name)?.map(|bytes| format.decode(bytes.expose())).transpose();
        decoded.map_err(|cause| HomeError::Format { path: self.0.join(name), cause })
    }

    pub(crate) fn write<T: Serialize>(
        &self,
        (name, format): Entry,
        value: &T,
    ) -> Result<(), HomeError> {
        self.set_bytes(name, &Secret::new(format.encode(value)))
    }

    pub(crate) fn bytes(&self, name: &str) -> Result<Option<Secret>, HomeError> {
        let path = self.0.join(name);
        match file::read(&path, MAX_FILE) {
            Ok(bytes) => Ok(Some(Secret::new(bytes))),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(HomeError::Io { path, cause }),
        }
    }

    pub(crate) fn set_bytes(&self, name: &str, bytes: &Secret) -> Result<(), HomeError> {
        let path = self.0.join(name);
        file::create_private_folder(&self.0)
            .and_then(|()| file::replace(&path, bytes.expose(), Readers::User))
            .map_err(|cause| HomeError::Io { path, cause })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_made_once_and_a_damaged_one_is_never_replaced() {
        let state = tempfile::tempdir().unwrap();
        let home = Home::in_state(state.path());
        assert_eq!(home.owner_secret().unwrap(), home.owner_secret().unwrap());
        assert_ne!(home.owner_secret().unwrap(), home.sim_root().unwrap());
        let path = state.path().join("owner/owner.key");
        std::fs::write(&path, b"\x01cut").unwrap();
        assert!(home.owner_secret().unwrap_err().to_string().contains("owner's key is damaged"));
        assert_eq!(std::fs::read(&path).unwrap(), b"\x01cut");
    }
}
