//! A volume's first block, which never changes. Its keys depend on all of it.

use std::fmt;
use std::str::FromStr;

use notation::Format;
use serde::{Deserialize, Serialize};

use crate::{BLOCK, Error, Host};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub id: VolumeId,
    pub protection: Protection,
    /// The blocks that are set aside for the log.
    pub(crate) log: u32,
}

/// Random. Copies of a volume share it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct VolumeId(pub [u8; 16]);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protection {
    /// Encrypted, authenticated and fresh.
    #[default]
    Vericrypt,
    /// Encrypted with AES-256-XTS. Changes go unnoticed.
    Crypt,
    Plain,
    /// Authenticated, in the clear and read-only: what [`Disk::export`](crate::Disk::export) makes.
    Verity,
}

const LABEL: Format = Format::new("volume", 1);
const LOG: u32 = 512;
const MAX_LOG: u32 = 4096;

impl Label {
    pub fn new(protection: Protection) -> Self {
        Self { id: VolumeId(secret::random()), protection, log: LOG }
    }

    /// The host's word, until the volume has opened.
    pub fn read(host: &dyn Host) -> crate::Result<Self> {
        let mut block = [0; BLOCK];
        host.read(&mut [(0, &mut block)])?;
        // The version byte, the length of the CBOR that follows, and then zeros.
        let (length, body) = (usize::from(LABEL.body(&block)?[0]), &block[2..]);
        let label: Self = LABEL.decode(&[&block[..1], &body[..length]].concat())?;
        if label.log <= MAX_LOG && label.encode() == block {
            Ok(label)
        } else {
            Err(Error::Damaged)
        }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut block = LABEL.encode(self);
        block.insert(1, u8::try_from(block.len() - 1).expect("a label is short"));
        block.resize(BLOCK, 0);
        block
    }
}

impl FromStr for VolumeId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self).or(Err("a volume's id is 32 hexadecimal digits"))
    }
}

impl fmt::Display for VolumeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl fmt::Debug for VolumeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

notation::serde_as_text!(VolumeId);

impl FromStr for Protection {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut writable = [Self::Vericrypt, Self::Crypt, Self::Plain].into_iter();
        let found = writable.find(|protection| protection.to_string() == text);
        found.ok_or_else(|| format!("{text:?} is not a protection; use vericrypt, crypt or plain"))
    }
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Vericrypt => "vericrypt",
            Self::Crypt => "crypt",
            Self::Plain => "plain",
            Self::Verity => "verity",
        })
    }
}
