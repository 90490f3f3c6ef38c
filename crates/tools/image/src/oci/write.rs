//! Writes an image of one layer. The same files give the same bytes.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use secret::Digest;
use serde_json::{Value, json};
use startup::{Content, Kind, Source, Tree};
use tar::{EntryType, Header};

use super::{ARCHITECTURE, Descriptor, TAG};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

/// Its tag is `latest`. Returns the hash of its manifest, by which a registry knows it.
pub fn write(tree: &Tree, entry_point: &[&str], folder: &Path) -> io::Result<String> {
    let blobs = folder.join("blobs/sha256");
    fs::create_dir_all(&blobs)?;
    let describe = |media_type: &str, digest: Digest, size| Descriptor {
        media_type: media_type.into(),
        digest: format!("sha256:{digest}"),
        size,
        annotations: Default::default(),
        platform: None,
    };
    let document = |media_type, value: Value| {
        let (bytes, digest) = (value.to_string(), Digest::of(value.to_string().as_bytes()));
        fs::write(blobs.join(digest.to_string()), &bytes)
            .map(|()| describe(media_type, digest, bytes.len() as u64))
    };

    // Not compressed: most of it is ciphertext, and tools compress a layer when they push it.
    let draft = blobs.join("layer.new");
    write_layer(tree, File::create(&draft)?)?;
    let Content { digest, size, .. } =
        Content::new(Source::Path(draft.clone()), fs::metadata(&draft)?.len())?;
    fs::rename(draft, blobs.join(digest.to_string()))?;
    let layer = describe("application/vnd.oci.image.layer.v1.tar", digest, size);

    let config = document(
        "application/vnd.oci.image.config.v1+json",
        json!({
            "architecture": ARCHITECTURE,
            "os": "linux",
            "config": { "Entrypoint": entry_point },
            "rootfs": { "type": "layers", "diff_ids": [layer.digest] },
            "history": [{ "created_by": "phoenix image oci" }],
        }),
    )?;
    let manifest =
        json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer] });
    let mut manifest = document(MANIFEST, manifest)?;
    manifest.annotations.insert(TAG.into(), "latest".into());
    fs::write(folder.join("oci-layout"), json!({ "imageLayoutVersion": "1.0.0" }).to_string())?;
    fs::write(
        folder.join("index.json"),
        json!({ "schemaVersion": 2, "manifests": [manifest] }).to_string(),
    )?;
    Ok(manifest.digest)
}

fn write_layer(tree: &Tree, file: File) -> io::Result<()> {
    let mut archive = tar::Builder::new(BufWriter::with_capacity(1 << 18, file));
    for (path, node) in tree.nodes() {
        let (path, mut header) = (path.strip_prefix("/").unwrap_or(path), Header::new_gnu());
        header.set_mode(node.mode);
        header.set_uid(node.uid.into());
        header.set_gid(node.gid.into());
        header.set_mtime(0);
        header.set_size(0);
        match &node.kind {
            Kind::Folder => {
                header.set_entry_type(EntryType::Directory);
                archive.append_data(&mut header, path, io::empty())?;
            }
            Kind::Link(target) => {
                header.set_entry_type(EntryType::Symlink);
                archive.append_link(&mut header, path, std::ffi::OsStr::from_bytes(target))?;
            }
            Kind::File(content) => {
                header.set_size(content.size);
                archive.append_data(&mut header, path, content.open()?)?;
            }
        }
    }
    archive.into_inner()?.into_inner()?.sync_all()
}
