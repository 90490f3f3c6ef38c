//! The fsserver beside unmodified programs: it makes or opens each volume that the owner named.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::Path;

use conclave::Member;
use disk::{Io, Label, Protection};
use fsserver::{FileSystem, Mounted, Owner, Volume};
use protocol::deposit::DepositId;
use serde::{Deserialize, Serialize};
use shield::ToFsserver;
use tokio::task::spawn_blocking;

use super::{link, only, reply};
use crate::failure::Failure;
use crate::members::SETTINGS;
use crate::members::fsserver::Provisioner;
use crate::members::fsserver::orders::{Open, Purpose};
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
        let (disk, _) = self.opening(blocks).disk(&self.member)?;
        let (has, is_new) = (disk.blocks(), disk.used() == 0);
        let mut files =
            if is_new { FileSystem::format(disk, owner) } else { FileSystem::open(disk) }?;
        if has < blocks {
            files.resize(blocks)?;
        }
        let volume = Volume::start(files, |error| log(format!("fsserver: {error}")))?;
        Ok(volume.serve_fuse(device).map(|mounted| (volume, mounted))?)
    }

    fn opening(&self, blocks: u64) -> Open {
        let Storage { state, provisioners } = self.storage.clone();
        let protection = match self.volume.protection {
            startup::Protection::Crypt => Protection::Crypt,
            _ => Protection::Vericrypt,
        };
        let provisioner = self.volume.deposit.clone().map(|pushed| Provisioner {
            addresses: provisioners,
            deposit: DepositId(pushed.id),
            volume: Label::new(protection).id,
            pushed: Some(pushed),
        });
        Open {
            folder: Path::new(&state).join(Storage::DATA).join(&self.volume.name).into(),
            state,
            purpose: Purpose::Keep { blocks, protection },
            io: Io::default(),
            root: None,
            provisioner,
        }
    }
}
