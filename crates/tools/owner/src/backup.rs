//! All of `owner/` that cannot be made again, as one file.

use std::collections::BTreeMap;

use notation::Format;
use secret::Secret;
use serde::{Deserialize, Serialize};

use crate::{Home, HomeError};

/// Each file is kept byte for byte, so a backup needs no migration of its own.
#[derive(Serialize, Deserialize)]
struct Backup(BTreeMap<String, Content>);

#[derive(Serialize, Deserialize)]
struct Content(#[serde(with = "secret::exposed")] Secret);

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error(transparent)]
    Home(#[from] HomeError),
    #[error("it is not a whole backup, as `phoenix owner backup` writes one")]
    NotOne,
    #[error("the state folder already has another owner's key; restore into an empty one")]
    Occupied,
}

const FORMAT: Format = Format::new("backup", 1);
/// The key comes last, so that a restore which was cut short can be run again.
const FILES: [&str; 10] = [
    "ca.key",
    "keyservers.key",
    "deposits",
    "provisioner",
    "time.key",
    "timeservers",
    "versions",
    "sim.key",
    "owner.next",
    "owner.key",
];

impl Home {
    /// It holds the owner's secret in the clear.
    pub fn backup(&self) -> Result<Secret, HomeError> {
        let mut files = BTreeMap::new();
        for name in FILES {
            files.extend(self.bytes(name)?.map(|bytes| (name.to_owned(), Content(bytes))));
        }
        Ok(Secret::new(FORMAT.encode(&Backup(files))))
    }

    /// It replaces nothing: what the folder has is at least as new as a backup.
    pub fn restore(&self, backup: &[u8]) -> Result<(), BackupError> {
        let Backup(files) = FORMAT.decode(backup).or(Err(BackupError::NotOne))?;
        let key = files.get("owner.key").ok_or(BackupError::NotOne)?;
        if self.bytes("owner.key")?.is_some_and(|own| own != key.0) {
            return Err(BackupError::Occupied);
        }
        for name in FILES {
            if let (Some(Content(bytes)), None) = (files.get(name), self.bytes(name)?) {
                self.set_bytes(name, bytes)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::OwnerKeys;

    #[test]
    fn a_backup_restores_the_owner_and_never_replaces_another() {
        let folders = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let [first, empty, other] = folders.each_ref().map(|folder| Home::in_state(folder.path()));
        let key = |home| OwnerKeys::open(home).unwrap().public_key();
        let (owner, stranger, backup) = (key(&first), key(&other), first.backup().unwrap());
        assert!(matches!(empty.restore(&backup.expose()[..20]), Err(BackupError::NotOne)));
        empty.restore(backup.expose()).unwrap();
        assert_eq!(key(&empty), owner);
        assert!(matches!(other.restore(backup.expose()), Err(BackupError::Occupied)));
        assert_eq!(key(&other), stranger);
    }
}
