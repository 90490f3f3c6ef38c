//! Files that sites name by hash, so that each is sent and stored once however many name it.

use std::collections::BTreeMap;
use std::fmt;

use bytes::Bytes;
use notation::Size;
use secret::Digest;
use serde::{Deserialize, Serialize};

/// Bytes and their hash, which is always computed and never read. Clones share the bytes.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Bytes", into = "Bytes")]
pub struct File {
    digest: Digest,
    bytes: Bytes,
}

pub type Files = BTreeMap<Digest, File>;

impl File {
    /// For all the files of one site together.
    pub const MAX_TOTAL: Size = Size::mib(32);

    pub fn digest(&self) -> Digest {
        self.digest
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }
}

impl From<Bytes> for File {
    fn from(bytes: Bytes) -> Self {
        Self { digest: Digest::of(&bytes), bytes }
    }
}

impl From<File> for Bytes {
    fn from(file: File) -> Self {
        file.bytes
    }
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("File").field(&self.digest).finish()
    }
}
