//! Finds the two disks by what they hold, so that their order and their bus do not matter.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, mount};

use crate::machine::{INERT, await_device};
use crate::{ConfigDisk, context, layout};

/// `s_volume_name`, in ext4's superblock.
const LABEL_AT: u64 = 1024 + 0x78;
const LABEL: &[u8; 16] = b"phoenix-data\0\0\0\0";

pub(crate) fn read_config() -> io::Result<ConfigDisk> {
    await_device("there is no config disk; `phoenix image config` writes one", || {
        let read = |(_, disk)| ConfigDisk::decode(disk).transpose();
        all()?.find_map(read).transpose().map_err(context("read the config disk"))
    })
}

/// The host writes this disk too. So nothing on it can be run, be a device, or lead out of it.
pub(crate) fn mount_data() -> io::Result<()> {
    let missing = "there is no data disk; `mkfs.ext4 -L phoenix-data` makes one";
    let has_label = |(_, disk): &(PathBuf, File)| {
        let mut label = [0; 16];
        disk.read_exact_at(&mut label, LABEL_AT).is_ok() && label == *LABEL
    };
    let (device, _) = await_device(missing, || Ok(all()?.find(has_label)))?;
    let flags = INERT | MountFlags::NOSYMFOLLOW | MountFlags::NOATIME;
    mount(device, layout::STATE, "ext4", flags, c"errors=remount-ro")
        .map_err(context("mount the data disk"))
}

fn all() -> io::Result<impl Iterator<Item = (PathBuf, File)>> {
    let paths =
        fs::read_dir("/sys/block")?.flatten().map(|it| Path::new("/dev").join(it.file_name()));
    Ok(paths.filter_map(|path| File::open(&path).ok().map(|disk| (path, disk))))
}
