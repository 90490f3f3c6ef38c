//! From a folder on the host, and what the state folder knows of it, to an open disk.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use conclave::Member;
use disk::{Anchor, Disk, FolderAnchor, HostFile, Label, Options, Protection};
use notation::{Format, Size, file};
use secret::Digest;
use serde::{Deserialize, Serialize};

use super::anchor::RemoteAnchor;
use super::orders::{Open, Purpose};
use crate::failure::Failure;

/// Which volume belongs in a folder. Without this the host could put another of the same user's
/// volumes in its place.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Resident {
    Volume(Label),
    Image(Digest),
}

/// The part of the state folder that the fsserver may use.
pub(crate) const VOLUMES: &str = "volumes";
const RESIDENT: Format = Format::new("record of a volume's place", 1);

impl Open {
    /// Also gives the protection of what is in the folder, which an ephemeral disk does not show.
    pub(crate) fn disk(&self, member: &Member) -> Result<(Disk, Protection), Failure> {
        let (folder, options) = (Path::new(&self.folder), Options::default());
        let host = match self.purpose {
            Purpose::Create { blocks, protection } => {
                let (host, mut label) =
                    (HostFile::create(folder, self.io)?, Label::new(protection));
                label.id = self.provisioner.as_ref().map_or(label.id, |it| it.volume);
                let anchor = self.anchor(member, &label)?;
                let disk = match Disk::create(Box::new(host), anchor, label, blocks, &options) {
                    Err(disk::Error::Exists) if self.is_pushed() => Err(Failure::new(
                        "it is missing from the state folder; put it back, or have its owner start it \
                         anew with `phoenix conclave push --accept`",
                    )),
                    made => Ok(made?),
                }?;
                return self.remember(Resident::Volume(label)).map(|()| (disk, protection));
            }
            Purpose::Keep { blocks, protection } if !folder.exists() => {
                return self.begin(member, Purpose::Create { blocks, protection });
            }
            Purpose::Draft { blocks } => {
                let scratch = Box::new(HostFile::scratch(folder, self.io)?);
                return Ok((Disk::ephemeral(scratch, blocks, &options)?, Protection::Verity));
            }
            _ => await_release(|| HostFile::open_read_only(folder, self.io))?,
        };
        let (label, expected) = (Label::read(&host)?, self.recall()?);
        if matches!(self.purpose, Purpose::Keep { protection, .. } if protection != label.protection)
        {
            return Err(Failure::new("it was made with another `protection`, which cannot change"));
        }
        let is_accepted = self.purpose == Purpose::Accept;
        let found = match (self.root, expected, label.protection == Protection::Verity) {
            (Some(root), ..) => Resident::Image(root),
            (None, Some(image @ Resident::Image(_)), true) => image,
            (None, _, true) => {
                return Err(Failure::new(
                    "this read-only volume is not known here; give its root with --root",
                ));
            }
            (None, Some(other), false) if other != Resident::Volume(label) && !is_accepted => {
                return Err(Failure::new(
                    "another volume has taken the place of the one that was here; \
                     if you put it there, run `phoenix volume accept`",
                ));
            }
            (None, _, false) => Resident::Volume(label),
        };
        let mut disk = match (found, self.purpose) {
            (Resident::Image(root), _) => Disk::open_image(Box::new(host), root, &options)?,
            (_, Purpose::Read | Purpose::Ephemeral) => {
                Disk::open_read_only(Box::new(host), self.anchor(member, &label)?, &options)?
            }
            _ => {
                drop(host);
                let host = await_release(|| HostFile::open(folder, self.io))?;
                let anchor = self.anchor(member, &label)?;
                let accepts = is_accepted || (self.is_pushed() && anchor.may_accept());
                let open = if accepts { Disk::accept } else { Disk::open };
                open(Box::new(host), anchor, &options)?
            }
        };
        if expected.is_none() || is_accepted {
            self.remember(found)?;
        }
        if self.purpose == Purpose::Ephemeral {
            disk = disk.into_ephemeral(Box::new(HostFile::scratch(&self.volumes(), self.io)?))?;
        }
        Ok((disk, label.protection))
    }

    /// Writes a draft into the folder, and remembers its root.
    pub(super) fn export(&self, draft: &Disk) -> Result<Digest, Failure> {
        let root = draft.export(Box::new(HostFile::create(Path::new(&self.folder), self.io)?))?;
        self.remember(Resident::Image(root)).map(|()| root)
    }

    /// Makes the volume under another name, so that a crash leaves none that is half made.
    fn begin(&self, member: &Member, create: Purpose) -> Result<(Disk, Protection), Failure> {
        let (folder, mut hidden) = (Path::new(&self.folder), OsString::from("."));
        hidden.extend(folder.file_name());
        let early = Self { folder: folder.with_file_name(hidden).into(), ..self.clone() };
        let left = Path::new(&early.folder).exists().then(|| early.disk(member).ok()).flatten();
        let made = match left {
            Some(left) => left,
            None => {
                _ = fs::remove_dir_all(&early.folder);
                Self { purpose: create, ..early.clone() }.disk(member)?
            }
        };
        if let Some(resident) = early.recall()? {
            self.remember(resident)?;
            fs::remove_file(early.place())?;
        }
        fs::rename(&early.folder, folder)?;
        fs::File::open(folder.parent().unwrap_or(folder))?.sync_all()?;
        Ok(made)
    }

    /// Then its deposit says which volume belongs here, and its owner's push what is accepted.
    fn is_pushed(&self) -> bool {
        self.provisioner.as_ref().is_some_and(|at| at.pushed.is_some())
    }

    fn anchor(&self, member: &Member, label: &Label) -> Result<Box<dyn Anchor>, Failure> {
        let state = Path::new(&self.state);
        if self.is_pushed() && FolderAnchor::exists(state, label.id) {
            return Err(Failure::new("it was made with no provisioner; use another --state"));
        }
        if let Some(provisioner) = &self.provisioner {
            return Ok(Box::new(RemoteAnchor::open(member, provisioner)?));
        }
        Ok(Box::new(match self.purpose {
            Purpose::Create { .. } => FolderAnchor::create(state, label.id)?,
            _ => FolderAnchor::open(state, label.id)?,
        }))
    }

    fn remember(&self, resident: Resident) -> Result<(), Failure> {
        if self.is_pushed() {
            return Ok(());
        }
        Ok(file::replace(&self.place(), &RESIDENT.encode(&resident), file::Readers::User)?)
    }

    fn recall(&self) -> Result<Option<Resident>, Failure> {
        if self.is_pushed() {
            return Ok(None);
        }
        match file::read(&self.place(), Size::kib(1)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => Ok(Some(RESIDENT.decode(&read?)?)),
        }
    }

    fn place(&self) -> PathBuf {
        self.volumes().join(format!("{}.place", Digest::of(self.folder.as_bytes())))
    }

    fn volumes(&self) -> PathBuf {
        Path::new(&self.state).join(VOLUMES)
    }
}

/// `umount` returns before the last server has closed the volume, so this waits up to 2 s.
pub(crate) fn await_release<T>(open: impl Fn() -> disk::Result<T>) -> disk::Result<T> {
    for _ in 0..40 {
        match open() {
            Err(disk::Error::InUse) => std::thread::sleep(Duration::from_millis(50)),
            opened => return opened,
        }
    }
    Err(disk::Error::InUse)
}
