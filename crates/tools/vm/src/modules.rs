//! Picks the drivers that the image needs from a kernel's modules.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use boot::layout;
use startup::Tree;

/// Each after those that it needs. A kernel may have any of them built in.
#[rustfmt::skip]
const USUAL: &[&str] = &[
    "virtio_ring", "virtio", "virtio_pci_legacy_dev", "virtio_pci_modern_dev", "virtio_pci",
    "virtio_blk", "failover", "net_failover", "dimlib", "virtio_net",
    "crc16", "crc32c_generic", "mbcache", "jbd2", "ext4", "fuse",
    // The power button.
    "button", "evdev",
    // The SEV driver asks for its cipher by name, and nothing in the image would load that.
    "gf128mul", "ghash_generic", "ctr", "crypto_null", "gcm",
    "configfs", "tsm", "tsm_report", "tsm_mr", "sev_guest", "tdx_guest",
    "tpm", "tpm_tis_core", "tpm_tis", "tpm_crb",
];
const DEEPEST: usize = 16;

/// `folder` is such as `/lib/modules/RELEASE`. Each of `more` must be in it.
pub fn add_modules(files: &mut Tree, folder: &Path, more: &[String]) -> io::Result<()> {
    let refuse = |cause: String| io::Error::other(format!("{} {cause}", folder.display()));
    let mut found = BTreeMap::new();
    search(folder, 0, &mut found).map_err(|error| refuse(format!("cannot be read: {error}")))?;
    let more: Vec<String> = more.iter().map(|name| name.replace('-', "_")).collect();
    if let Some(missing) = more.iter().find(|name| !found.contains_key(*name)) {
        return Err(refuse(format!("has no module {missing}")));
    }
    if found.is_empty() {
        return Err(refuse("has no modules".into()));
    }
    let names = USUAL.iter().copied().chain(more.iter().map(String::as_str));
    for (place, (name, (path, ending))) in names.filter_map(|it| found.remove_entry(it)).enumerate()
    {
        let inside = format!("{}/{place:03}-{name}.ko{ending}", layout::MODULES);
        files.add_as(&path, inside.as_ref(), false).map_err(io::Error::other)?;
    }
    Ok(())
}

/// Each module by its name, with what its file's name has after `.ko`.
fn search(
    folder: &Path,
    depth: usize,
    found: &mut BTreeMap<String, (PathBuf, String)>,
) -> io::Result<()> {
    let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    // So that the same one wins everywhere, and `updates` over `kernel`.
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        if entry.file_type()?.is_dir() && depth < DEEPEST {
            search(&entry.path(), depth + 1, found)?;
        } else if let Some((name, ending @ ("" | ".gz" | ".xz" | ".zst"))) =
            entry.file_name().to_string_lossy().rsplit_once(".ko")
        {
            found.insert(name.replace('-', "_"), (entry.path(), ending.into()));
        }
    }
    Ok(())
}
