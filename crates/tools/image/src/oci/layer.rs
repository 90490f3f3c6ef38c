//! Applies a layer to a tree (OCI image specification, "Image Layer Filesystem Changeset").

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use notation::Size;
use startup::{Content, Kind, Node, Source, Tree};
use tar::EntryType;

use crate::scratch;

/// Unpacked, and in memory.
const LARGEST: Size = Size::mib(16 * 1024);

/// Nothing is written to a disk, so no name or link in `layer` can lead outside the tree.
pub fn apply(tree: &mut Tree, layer: impl Read) -> io::Result<()> {
    let (spool, mut end, mut added) = (Arc::new(scratch()?), 0, Vec::new());
    for entry in tar::Archive::new(layer.take(LARGEST.0)).entries()? {
        let mut entry = entry?;
        let (path, header) = (Path::new("/").join(entry.path()?), entry.header());
        let (mode, kind) = (header.mode()?, header.entry_type());
        let [uid, gid] = [header.uid(), header.gid()]
            .map(|id| id.ok().and_then(|id| id.try_into().ok()).unwrap_or(0));
        // A whiteout hides only what lower layers have, wherever it stands in this one.
        match (
            path.parent(),
            path.file_name().and_then(|name| name.as_bytes().strip_prefix(b".wh.")),
        ) {
            (Some(folder), Some(b".wh..opq")) => tree.empty(folder),
            (Some(folder), Some(name)) => tree.remove(&folder.join(OsStr::from_bytes(name))),
            _ => {
                let target = entry.link_name_bytes().unwrap_or_default().into_owned();
                let kind = match kind {
                    EntryType::Directory => Kind::Folder,
                    EntryType::Symlink | EntryType::Link => Kind::Link(target.into()),
                    EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                        let size = io::copy(&mut (&mut entry).take(LARGEST.0 - end), &mut &*spool)?;
                        if size != entry.size() {
                            return Err(io::Error::other(format!(
                                "a layer is cut short, or is over {LARGEST}"
                            )));
                        }
                        end += size;
                        Kind::File(Content::new(Source::Spool(spool.clone(), end - size), size)?)
                    }
                    _ => continue,
                };
                added.push((
                    path,
                    Node { kind, mode, uid, gid },
                    entry.header().entry_type().is_hard_link(),
                ));
            }
        }
    }
    for (path, mut node, is_hard_link) in added {
        if let (Kind::Link(target), true) = (&node.kind, is_hard_link) {
            let found = tree.find(OsStr::from_bytes(target).as_ref()).cloned();
            node = found.ok_or_else(|| {
                io::Error::other(format!("{path:?} links to a file that the image lacks"))
            })?;
        }
        tree.insert(&path, node).map_err(io::Error::other)?;
    }
    Ok(())
}
