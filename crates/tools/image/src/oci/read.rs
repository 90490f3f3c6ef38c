//! Reads an image as a member's root.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use notation::{Size, printable};
use secret::{Digest, PublicKey};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use startup::archive::Root;
use startup::{Content, Name, Source};

use super::{ARCHITECTURE, Descriptor, TAG, apply};
use crate::Cargo;

/// An index has the first, and a manifest the other two.
#[derive(Deserialize)]
struct Document {
    #[serde(default)]
    manifests: Vec<Descriptor>,
    config: Option<Descriptor>,
    #[serde(default)]
    layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
struct Image {
    config: Option<Defaults>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Defaults {
    env: Option<Vec<String>>,
    working_dir: Option<String>,
}

const LONGEST_DOCUMENT: Size = Size::mib(4);
const DEEPEST_INDEX: usize = 4;
const MOST_LAYERS: usize = 500;

/// `place` is `DIR` or `DIR:TAG`.
///
/// An image that Phoenix made must be signed by one of `signers`, and not encrypted. It gives the root
/// of its member of this name, or of its only one, with the layers that were added since on top.
pub fn read(place: &Path, member: &Name, signers: &[PublicKey]) -> io::Result<Root> {
    let tagged = place.to_str().and_then(|text| text.rsplit_once(':')).filter(|_| !place.is_dir());
    let (folder, tag) = tagged.map_or((place, None), |(folder, tag)| (folder.as_ref(), Some(tag)));
    let (config, layers) = manifest(folder, tag)?;
    let defaults = parse::<Image>(&blob(folder, &config)?)?.config.unwrap_or_default();
    let mut root = Root::default();
    for (index, layer) in layers.iter().enumerate() {
        apply(&mut root.tree, decompressed(&blob(folder, layer)?)?)?;
        if index == 0
            && let Some(mut listing) = Cargo(root.tree.clone()).open(signers)?
        {
            let only = listing.members.first_key_value().filter(|_| listing.members.len() == 1);
            let name = only.map_or(member, |(name, _)| name).clone();
            root = listing
                .members
                .remove(&name)
                .ok_or_else(|| io::Error::other(format!("it has no member {member}")))?;
        }
    }
    let variables = defaults.env.iter().flatten().filter_map(|line| line.split_once('='));
    root.env.extend(variables.map(|(name, value)| (name.to_owned(), value.to_owned())));
    root.workdir = defaults.working_dir.filter(|path| path.len() > 1).or(root.workdir);
    Ok(root)
}

fn manifest(folder: &Path, mut tag: Option<&str>) -> io::Result<(Descriptor, Vec<Descriptor>)> {
    let mut path = folder.join("index.json");
    if !path.is_file() {
        return Err(io::Error::other(
            "it is not an OCI image's folder; `skopeo copy SOURCE oci:DIR` makes one",
        ));
    }
    for _ in 0..DEEPEST_INDEX {
        let Document { mut manifests, config, layers } = parse(&path)?;
        if let Some(config) = config {
            let fits = layers.len() <= MOST_LAYERS;
            return fits
                .then_some((config, layers))
                .ok_or_else(|| io::Error::other(format!("it has over {MOST_LAYERS} layers")));
        }
        manifests.retain(|entry| {
            entry
                .platform
                .as_ref()
                .is_none_or(|it| it.os == "linux" && it.architecture == ARCHITECTURE)
                && tag.is_none_or(|tag| entry.annotations.get(TAG).is_some_and(|own| own == tag))
        });
        let [only] = &manifests[..] else {
            let cause = format!(
                "{} of its images are for linux/{ARCHITECTURE} with that tag; name one as DIR:TAG",
                manifests.len()
            );
            return Err(io::Error::other(cause));
        };
        (path, tag) = (blob(folder, only)?, None);
    }
    Err(io::Error::other(format!("its indexes are over {DEEPEST_INDEX} deep")))
}

/// Its path, once it is found to have its hash.
fn blob(folder: &Path, descriptor: &Descriptor) -> io::Result<PathBuf> {
    let faulty = |cause: &dyn std::fmt::Display| {
        io::Error::other(format!("blob {}: {cause}", printable(&descriptor.digest)))
    };
    let digest =
        descriptor.digest.strip_prefix("sha256:").and_then(|hex| hex.parse::<Digest>().ok());
    let digest = digest.ok_or_else(|| faulty(&"only SHA-256 is supported"))?;
    let path = folder.join("blobs/sha256").join(digest.to_string());
    let found =
        fs::metadata(&path).and_then(|it| Content::new(Source::Path(path.clone()), it.len()));
    if found.map_err(|error| faulty(&error))?.digest == digest {
        Ok(path)
    } else {
        Err(faulty(&"it was changed"))
    }
}

fn parse<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    let text = notation::decode_text(&notation::file::read(path, LONGEST_DOCUMENT)?);
    serde_json::from_str(&text)
        .map_err(|error| io::Error::other(format!("{}: {error}", path.display())))
}

/// By its first bytes, since Docker and OCI name the same kinds differently.
fn decompressed(path: &Path) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::with_capacity(1 << 18, File::open(path)?);
    Ok(match io::BufRead::fill_buf(&mut file)? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(file)?),
        _ => Box::new(file),
    })
}
