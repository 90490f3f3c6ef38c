//! The config disk: the operator's settings, which are not measured.
//!
//! It holds a version byte, a mark, a length of four bytes, that much CBOR, and then anything.

use std::fmt;
use std::io::{self, Read};

use notation::{Format, Size};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::Network;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConfigDisk {
    /// TOML. In place of a path it has the number of one of `files`.
    pub(crate) settings: String,
    pub(crate) files: Vec<ByteBuf>,
    pub(crate) network: Network,
}

const FORMAT: Format = Format::new("config disk", 1);
const MARK: &[u8; 15] = b"phoenix config\n";
/// A disk has whole blocks.
const BLOCK: usize = 4096;

impl ConfigDisk {
    pub const LIMIT: Size = Size::mib(4);

    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let body = &FORMAT.encode(self)[1..];
        let length = u32::try_from(body.len()).ok().filter(|&it| u64::from(it) <= Self::LIMIT.0);
        let length = length.ok_or_else(too_large)?.to_le_bytes();
        let mut disk = [&[FORMAT.version()][..], MARK, &length, body].concat();
        disk.resize(disk.len().next_multiple_of(BLOCK), 0);
        Ok(disk)
    }

    /// `None` if it is some other disk.
    pub fn decode(mut disk: impl Read) -> io::Result<Option<Self>> {
        let mut head = [0; 20];
        if disk.read_exact(&mut head).is_err() || head[1..16] != *MARK {
            return Ok(None);
        }
        let length = u32::from_le_bytes([head[16], head[17], head[18], head[19]]).into();
        if length > Self::LIMIT.0 {
            return Err(too_large());
        }
        let mut bytes = vec![head[0]];
        disk.take(length).read_to_end(&mut bytes)?;
        FORMAT.decode(&bytes).map(Some).map_err(io::Error::other)
    }
}

fn too_large() -> io::Error {
    io::Error::other(format!("a config disk holds at most {}", ConfigDisk::LIMIT))
}

/// The settings have the join token.
impl fmt::Debug for ConfigDisk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConfigDisk").field("network", &self.network).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_reads_back_and_a_foreign_newer_or_overlong_one_does_not() {
        let network =
            Network { addresses: vec!["192.0.2.5/24".parse().unwrap()], ..Network::default() };
        let config = ConfigDisk { settings: "[edge]".into(), files: vec![vec![7].into()], network };
        let disk = config.encode().unwrap();
        assert_eq!(disk.len(), BLOCK);
        assert_eq!(ConfigDisk::decode(&disk[..]).unwrap(), Some(config));
        let changed = |at: usize, byte| {
            let mut disk = disk.clone();
            disk[at] = byte;
            ConfigDisk::decode(&disk[..]).map_err(|error| error.to_string())
        };
        assert_eq!(changed(3, 0), Ok(None));
        assert!(changed(0, 2).unwrap_err().contains("version"));
        assert!(changed(19, 1).unwrap_err().contains("at most 4MiB"));
    }
}
