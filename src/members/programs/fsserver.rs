//! The fsserver beside unmodified programs: it makes or opens each volume that the owner named.

use std::ffi::OsString;
use std::fs;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::Path;

use conclave::Member;
use disk::{Anchor, Disk, FolderAnchor, HostFile, Io, Label, Options, Protection};
use fsserver::{FileSystem, Mounted, Owner, Volume};
use protocol::deposit::DepositId;
use serde::{Deserialize, Serialize};
use shield::ToFsserver;
use tokio::task::spawn_blocking;

use super::{link, only, reply};
use crate::failure::Failure;
use crate::members::SETTINGS;
use crate::members::fsserver::{Provisioner, RemoteAnchor, await_release};
use crate::output::log;

/// From the host. Whether a provisioner anchors a volume is the owner's decision.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Storage {
    pub(crate) state: OsString,
    pub(crate) provisioners: Vec<SocketAddr>,
}

struct Order {
    member: Member,
    storage: Storage,
    volume: startup::Volume,
}

impl Storage {
    /// The part of the state folder that has a folder for each volume.
    pub(crate) const DATA: &str = "data";
}

pub(super) async fn run(member: &Member) -> Result<(), Failure> {
    let storage: Storage = SETTINGS.decode(&member.setup().settings)?;
    conclave::forbid_new_rings()?;
    let (shield, mut served) = (link(member).await?, Vec::new());
    while let Ok((ToFsserver::Serve(volume, (uid, gid)), enclosed)) = shield.receive().await {
        let order = Order { member: member.clone(), storage: storage.clone(), volume };
        let started = spawn_blocking(move || order.serve(Owner { uid, gid }, only(enclosed)?));
        reply(&shield, started.await?.map(|it| served.push(it))).await;
    }
    // Also when the shield is gone.
    let close_all =
        move || served.iter().map(|(volume, _)| volume.close()).fold(Ok(()), Result::and);
    reply(&shield, spawn_blocking(close_all).await?.map_err(Failure::from)).await;
    Ok(())
}

impl Order {
    fn serve(&self, owner: Owner, device: OwnedFd) -> Result<(Volume, Mounted), Failure> {
        let blocks = crate::commands::volume::blocks_in(self.volume.size).map_err(Failure::new)?;
        let disk = self.disk(blocks)?;
        let (has, is_new) = (disk.blocks(), disk.used() == 0);
        let mut files =
            if is_new { FileSystem::format(disk, owner) } else { FileSystem::open(disk) }?;
        if has < blocks {
            files.resize(blocks)?;
        }
        let volume = Volume::start(files, |error| log(format!("fsserver: {error}")))?;
        Ok(volume.serve_fuse(device).map(|mounted| (volume, mounted))?)
    }

    /// A volume is made under another name, so that a crash leaves none that is half made.
    fn disk(&self, blocks: u64) -> Result<Disk, Failure> {
        let data = Path::new(&self.storage.state).join(Storage::DATA);
        let (folder, draft) =
            (data.join(&self.volume.name), data.join(format!(".{}", self.volume.name)));
        if folder.exists() {
            return self.open(&folder);
        }
        let disk = self.open(&draft).or_else(|_| {
            _ = fs::remove_dir_all(&draft);
            let (host, label) = (HostFile::create(&draft, Io::default())?, Label::new(self.protection()));
            let anchor = self.anchor(label, FolderAnchor::create)?;
            Disk::create(Box::new(host), anchor, label, blocks, &Options::default()).map_err(|error| match error {
                disk::Error::Exists => Failure::new(
                    "it is missing from the state folder; put it back, or have its owner start it \
                     anew with `phoenix conclave push --accept`",
                ),
                other => other.into(),
            })
        })?;
        fs::rename(draft, folder)?;
        Ok(fs::File::open(data)?.sync_all().map(|()| disk)?)
    }

    fn open(&self, folder: &Path) -> Result<Disk, Failure> {
        let host = await_release(|| HostFile::open(folder, Io::default()))?;
        let label = Label::read(&host)?;
        if label.protection != self.protection() {
            return Err(Failure::new("it was made with another `protection`, which cannot change"));
        }
        let anchor = self.anchor(label, FolderAnchor::open)?;
        let open = if self.volume.deposit.is_some() && anchor.may_accept() {
            Disk::accept
        } else {
            Disk::open
        };
        Ok(open(Box::new(host), anchor, &Options::default())?)
    }

    fn anchor(
        &self,
        label: Label,
        in_folder: fn(&Path, disk::VolumeId) -> disk::Result<FolderAnchor>,
    ) -> Result<Box<dyn Anchor>, Failure> {
        let Some(deposited) = &self.volume.deposit else {
            return Ok(Box::new(in_folder(self.storage.state.as_ref(), label.id)?));
        };
        let (addresses, deposit) = (self.storage.provisioners.clone(), DepositId(deposited.id));
        let anchor = RemoteAnchor::open(
            &self.member,
            &Provisioner { addresses, deposit, volume: label.id },
        )?;
        if !deposited.opens(anchor.key()) {
            return Err(Failure::new("the startup configuration is not from the volume's owner"));
        }
        Ok(Box::new(anchor))
    }

    fn protection(&self) -> Protection {
        match self.volume.protection {
            startup::Protection::Crypt => Protection::Crypt,
            _ => Protection::Vericrypt,
        }
    }
}
