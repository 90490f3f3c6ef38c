//! The state folder, which holds all that a command keeps.

use std::env;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use clock::{Clock, Time};
use notation::file;
use owner::{Contact, Home, LocalCa, Session};

use crate::failure::Failure;
use crate::output::log;

#[derive(Clone, Debug)]
pub(crate) struct State(PathBuf);

/// Whose folder it is, when none is named.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Keeper {
    Up,
    Provisioner,
    Edge,
    Keyserver,
    Run,
    Volume,
    Memserver,
    /// The folder that `owner init` made, or else that of `up`.
    Owner,
    NewOwner,
}

impl State {
    pub(crate) fn locate(named: Option<PathBuf>, keeper: Keeper) -> Result<Self, Failure> {
        // The XDG specification says to ignore a relative path.
        let xdg = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|xdg| xdg.is_absolute());
        let base = xdg
            .or_else(|| Some(env::home_dir()?.join(".local/state")))
            .map(|it| it.join("phoenix"));
        let default = |base: PathBuf| match keeper {
            Keeper::Owner if !base.join("owner").is_dir() => base.join("up"),
            Keeper::Owner | Keeper::NewOwner => base.join("owner"),
            Keeper::Up => base.join("up"),
            Keeper::Provisioner => base.join("provisioner"),
            Keeper::Edge => base.join("edge"),
            Keeper::Run => base.join("run"),
            Keeper::Keyserver => base.join("keyserver"),
            Keeper::Volume => base.join("volume"),
            Keeper::Memserver => base.join("memserver"),
        };
        let folder = named.or(base.map(default));
        let folder = folder.and_then(|folder| std::path::absolute(folder).ok());
        folder.map(Self).ok_or_else(|| Failure::usage("name a state folder with --state DIR"))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    pub(crate) fn home(&self) -> Home {
        Home::in_state(&self.0)
    }

    /// Where the owner's provisioner is.
    pub(crate) fn contact(&self) -> Result<Contact, Failure> {
        self.home().contact()?.ok_or_else(|| {
            let folder = self.0.display();
            Failure::new(format!(
                "{folder} has no owner; run `phoenix owner init` or `phoenix up`, or name a folder with --state"
            ))
        })
    }

    /// The time that the owner goes by.
    pub(crate) fn clock(&self) -> Result<Clock, Failure> {
        crate::time::owners_clock(&self.home()).map_err(|failure| {
            Failure::new(format!("{failure}; if this folder is `phoenix up`'s, start that first"))
        })
    }

    /// The owner's channel to their provisioner.
    pub(crate) async fn session(&self) -> Result<Session, Failure> {
        Ok(Session::open(&self.home(), &self.contact()?, &self.clock()?).await?)
    }

    /// Makes it on first use, and leaves its certificate where clients can be pointed at it.
    pub(crate) fn local_ca(&self, now: Time) -> Result<LocalCa, Failure> {
        let ca = LocalCa::open(&self.home(), now)?;
        self.publish(&self.ca_file(), &ca.certificate().to_pem()).map(|()| ca)
    }

    pub(crate) fn ca_file(&self) -> PathBuf {
        self.0.join("ca.pem")
    }

    /// Leaves the policy that accepts this run where `phoenix verify` can be pointed at it.
    pub(crate) fn publish_policy(&self, policy: &tee::Policy) -> Result<(), Failure> {
        self.publish(&self.0.join("policy.toml"), &toml::to_string(policy)?)
    }

    fn publish(&self, path: &Path, text: &str) -> Result<(), Failure> {
        if std::fs::read(path).is_ok_and(|written| written == text.as_bytes()) {
            return Ok(());
        }
        let written = file::replace(path, text.as_bytes(), file::Readers::Anyone);
        written.map_err(|error| self.unusable(error))
    }

    /// Makes a folder inside this one, if it is not there.
    pub(crate) fn folder(&self, name: &str) -> Result<PathBuf, Failure> {
        let folder = self.0.join(name);
        file::create_private_folder(&folder).map_err(|error| self.unusable(error))?;
        Ok(folder)
    }

    /// The disk tier's folder, if one is wanted and can be had. Its lack costs only hits.
    pub(crate) fn cache_folder(&self, settings: &edge::Settings) -> Option<PathBuf> {
        let folder = Some(self.0.join("cache")).filter(|_| settings.cache.disk.0 > 0)?;
        let made = file::create_private_folder(&folder).inspect_err(|error| {
            log(format!("the disk cache is off: cannot make {}: {error}", folder.display()));
        });
        made.ok().map(|()| folder)
    }

    /// Makes the folder, and keeps other servers out of it while the returned file is open.
    pub(crate) fn lock(&self) -> Result<File, Failure> {
        self.try_lock()?.ok_or_else(|| self.unusable("another phoenix is using it"))
    }

    pub(crate) fn try_lock(&self) -> Result<Option<File>, Failure> {
        let folder = file::create_private_folder(&self.0).and_then(|()| File::open(&self.0));
        let folder = folder.map_err(|error| self.unusable(error))?;
        match folder.try_lock() {
            Ok(()) => Ok(Some(folder)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(self.unusable(error)),
        }
    }

    pub(crate) fn unusable(&self, cause: impl std::fmt::Display) -> Failure {
        let folder = self.0.display();
        Failure::new(format!(
            "cannot use the state folder {folder}: {cause}; --state names another"
        ))
    }
}
