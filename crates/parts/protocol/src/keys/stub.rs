//! What a server is given in place of a key file.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use notation::{Format, FormatError};
use secret::KeyKind;
use secret::pem::{self, Content};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::KeyId;

/// A public key, and where its private half is used. It holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stub {
    /// A DER `SubjectPublicKeyInfo`.
    #[serde(with = "serde_bytes")]
    pub public_key: Vec<u8>,
    pub address: Address,
}

/// Where a keyserver listens.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    path: ByteBuf,
    /// A name in Linux's abstract namespace, for a caller that cannot enter the socket's folder.
    /// Anyone could take such a name, so it counts only if this user listens there.
    pub(super) alias: Option<(String, u32)>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StubError {
    #[error("it holds no {} block", Stub::LABEL)]
    Missing,
    #[error(transparent)]
    Format(#[from] FormatError),
}

const FORMAT: Format = Format::new("key stub", 1);
const DAMAGED: FormatError = FormatError::Malformed { name: "key stub" };

impl Stub {
    pub const LABEL: &str = "PHOENIX KEY";

    /// The first stub in a PEM file, which may hold other blocks too.
    pub fn parse(file: &[u8]) -> Result<Self, StubError> {
        let block = pem::blocks(file).into_iter().find(|block| block.label == Self::LABEL);
        match block.ok_or(StubError::Missing)?.content {
            Content::Der(bytes) => Self::from_bytes(bytes.expose()),
            Content::Encrypted | Content::Damaged => Err(DAMAGED.into()),
        }
    }

    /// From the content of the PEM block.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, StubError> {
        let stub: Self = FORMAT.decode(bytes)?;
        KeyKind::of(&stub.public_key).ok_or(DAMAGED)?;
        Ok(stub)
    }

    pub fn to_pem(&self) -> String {
        pem::encode(Self::LABEL, &FORMAT.encode(self))
    }

    pub fn id(&self) -> KeyId {
        KeyId::of(&self.public_key)
    }
}

impl Address {
    pub fn new(path: &Path) -> Self {
        Self { path: path.as_os_str().as_bytes().to_vec().into(), alias: None }
    }

    pub fn with_alias(self, name: String, user: u32) -> Self {
        Self { alias: Some((name, user)), ..self }
    }

    /// The same keyserver, with its socket seen at another path.
    pub fn moved_to(&self, path: &Path) -> Self {
        Self { alias: self.alias.clone(), ..Self::new(path) }
    }

    pub fn path(&self) -> PathBuf {
        OsString::from_vec(self.path.to_vec()).into()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&notation::printable(&self.path().to_string_lossy()))
    }
}
