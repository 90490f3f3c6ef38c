//! What every image holds (SCONE, section 3.6).

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use notation::Format;
use secret::{Digest, Key, PublicKey, Signature, Signer};
use serde::{Deserialize, Serialize};
use startup::archive::Listing;
use startup::{Content, Kind, Node, Source, Tree};

use crate::scratch;

/// The files of an image.
#[derive(Debug)]
pub struct Cargo(pub Tree);

/// An owner's word for the hash of an archive. It lies beside the archive, as `NAME.seal`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Seal {
    digest: Digest,
    signer: PublicKey,
    signature: Signature,
}

const SEAL: Format = Format::new("image's seal", 1);
const LABEL: &str = "phoenix image 1";

impl Cargo {
    pub const PROGRAM: &str = "/.phoenix/phoenix";
    pub const CONFIG: &str = "/.phoenix/conclave.toml";
    pub const ARCHIVE: &str = "/.phoenix/files";
    const SEAL: &str = "/.phoenix/files.seal";

    /// This executable with its libraries.
    pub fn new() -> io::Result<Self> {
        let mut tree = Tree::default();
        let added = tree.add_as(&std::env::current_exe()?, Self::PROGRAM.as_ref(), true);
        added.map(|()| Self(tree)).map_err(io::Error::other)
    }

    /// Adds the archive, encrypted if there is a `key`, and its seal. Returns what is measured.
    pub fn add_files(
        &mut self,
        mut listing: Listing,
        signer: &Signer,
        key: Option<&Key>,
    ) -> io::Result<Digest> {
        let mut archive = scratch()?;
        let digest = listing.pack(&mut archive, key)?;
        self.add_file(Self::ARCHIVE, archive)?;
        let seal =
            Seal { digest, signer: signer.public_key(), signature: signer.sign(LABEL, &digest.0) };
        self.add(Self::SEAL, &SEAL.encode(&seal)).map(|()| digest)
    }

    pub fn add(&mut self, path: &str, bytes: &[u8]) -> io::Result<()> {
        let mut file = scratch()?;
        file.write_all(bytes).and_then(|()| self.add_file(path, file))
    }

    fn add_file(&mut self, path: &str, mut file: File) -> io::Result<()> {
        let size = file.stream_position()?;
        let kind = Kind::File(Content::new(Source::Spool(Arc::new(file), 0), size)?);
        self.0
            .insert(path.as_ref(), Node { kind, mode: 0o644, uid: 0, gid: 0 })
            .map_err(io::Error::other)
    }

    /// The files of an image that is only signed, and that by one of `signers`. `None` if it is not
    /// one of Phoenix's.
    pub(crate) fn open(&self, signers: &[PublicKey]) -> io::Result<Option<Listing>> {
        let file = |path: &str| match self.0.find(Path::new(path)) {
            Some(Node { kind: Kind::File(content), .. }) => Some(content),
            _ => None,
        };
        let (Some(archive), Some(seal)) = (file(Self::ARCHIVE), file(Self::SEAL)) else {
            return Ok(None);
        };
        let mut bytes = Vec::new();
        seal.open()?.take(Seal::LIMIT).read_to_end(&mut bytes)?;
        let (digest, signer) = Seal::read(&bytes)?;
        if !signers.contains(&signer) {
            let cause = format!(
                "it is signed by {signer}; if you trust them, name them in `signers` in [conclave]"
            );
            return Err(io::Error::other(cause));
        }
        Listing::unpack(archive.open()?, digest, None, scratch()?).map(Some)
    }
}

impl Seal {
    pub const LIMIT: u64 = 4096;

    /// The archive's hash, and who signed it.
    pub fn read(bytes: &[u8]) -> io::Result<(Digest, PublicKey)> {
        let Self { digest, signer, signature } = SEAL.decode(bytes).map_err(io::Error::other)?;
        let verified = signer.verify(LABEL, &digest.0, &signature);
        verified
            .map(|()| (digest, signer))
            .map_err(|_| io::Error::other("the image's seal was changed"))
    }
}
