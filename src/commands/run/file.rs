//! `conclave.toml` as a whole, for the commands that run, push and ship it.

use std::fs::File;
use std::io::Seek;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use image::Seal;
use notation::{ConfigError, ConfigFile, List, Size, Spanned, file};
use owner::OwnerKeys;
use secret::{Digest, PublicKey, Secret};
use serde::Deserialize;
use startup::archive::Listing;
use startup::{Description, Keys, MemberTable, Name, Startup, VolumeTable};

use crate::commands::keyserver::openssl_cnf;
use crate::failure::Failure;
use crate::state::State;

pub(crate) struct ConclaveFile {
    pub(crate) description: Description,
    pub(crate) conclave: Table,
    pub(crate) time: Option<roughtime::Table>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tables {
    #[serde(default)]
    conclave: Table,
    time: Option<roughtime::Table>,
    #[serde(default)]
    member: Vec<MemberTable>,
    #[serde(default)]
    volume: Vec<VolumeTable>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Table {
    name: Option<Name>,
    pub(crate) platform: platform::Settings,
    pub(crate) provisioners: Option<Spanned<List<String>>>,
    pub(crate) id: Option<PublicKey>,
    pub(crate) policy: Option<PathBuf>,
    pub(crate) console: Option<SocketAddr>,
    signers: List<PublicKey>,
    /// In an image, in place of each member's root.
    archive: Option<PathBuf>,
}

/// Beside an archive, in an image that needs no provisioner: its startup configuration, encrypted.
pub(crate) const STARTUP: &str = "startup";

impl ConclaveFile {
    pub(crate) fn read(path: &Path) -> Result<Self, ConfigError> {
        let file = ConfigFile::read(path)?;
        let Tables { mut conclave, time, member, volume } = file.parse()?;
        conclave.platform.resolve(&file);
        conclave.archive = conclave.archive.map(|path| file.resolve(path));
        let description = Description::new(file, conclave.name.take(), member, volume)?;
        Ok(Self { description, conclave, time })
    }

    /// The files that are measured. An image that `owner` signed can be a member's root.
    pub(crate) fn listing(&self, owner: &OwnerKeys, state: &State) -> Result<Listing, Failure> {
        if self.conclave.archive.is_some() {
            return Err(
                self.refuse("it is an image's own; use the file that the image was made from")
            );
        }
        let signers = [&self.conclave.signers[..], &[owner.public_key()]].concat();
        let unpack = |place: &Path, member: &Name| {
            image::oci::read(place, member, &signers)
                .map_err(|error| format!("{}: {error}", place.display()))
        };
        let library = || {
            let found =
                openssl_cnf::library(&std::env::current_exe().map_err(|error| error.to_string())?);
            found.map_err(|place| {
                format!("`keys` needs {}; docs/provider.md says how to install it", place.display())
            })
        };
        Ok(self.description.listing(&unpack, &library, state.path())?)
    }

    /// The measured files, and their hash.
    pub(crate) fn archive(&self, state: &State) -> Result<(File, Digest), Failure> {
        if let Some(path) = &self.conclave.archive {
            let (digest, _) = Seal::read(&self.beside(path, "seal", Size(Seal::LIMIT))?)?;
            return Ok((File::open(path).map_err(|error| unreadable(path, &error))?, digest));
        }
        let mut archive = image::scratch()?;
        let digest =
            self.listing(&OwnerKeys::open(&state.home())?, state)?.pack(&mut archive, None)?;
        Ok(archive.rewind().map(|()| (archive, digest))?)
    }

    /// For a conclave that is its own owner, and whose files have this hash.
    pub(crate) fn own_startup(&self, state: &State, files: Digest) -> Result<Secret, Failure> {
        let owner = OwnerKeys::open(&state.home())?.conclave_root();
        let Some(archive) = &self.conclave.archive else {
            return Ok(self.description.startup(&owner, false)?.encode());
        };
        if !archive.with_added_extension(STARTUP).exists() {
            return Err(self
                .refuse("this image starts only from a provisioner; give --provisioner and --id"));
        }
        let sealed = self.beside(archive, STARTUP, Size(2 * Startup::LIMIT.0))?;
        Keys::derive(&owner, &self.description.name).image.decrypt(&files.0, &sealed).map_err(|_| {
            Failure::new("the image was changed, or this is not the state folder of the owner who made it")
        })
    }

    pub(crate) fn refuse(&self, cause: impl std::fmt::Display) -> Failure {
        ConfigError::in_file(self.description.file.path(), cause).into()
    }

    fn beside(&self, archive: &Path, ending: &str, limit: Size) -> Result<Vec<u8>, Failure> {
        let path = archive.with_added_extension(ending);
        file::read(&path, limit).map_err(|error| unreadable(&path, &error))
    }
}

fn unreadable(path: &Path, error: &std::io::Error) -> Failure {
    Failure::new(format!("cannot read {}: {error}", path.display()))
}
