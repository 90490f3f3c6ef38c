//! OVMF: the table at its end (QEMU's `docs/specs/sev-guest-firmware.rst`), and the code in it.

use std::fmt;
use std::io::Read;

use lzma_rust2::LzmaReader;
use memchr::memmem;

use crate::{Unfit, number, unfit};

pub struct Firmware {
    bytes: Vec<u8>,
    /// Its compressed volumes, which have nearly all of its drivers.
    unpacked: Vec<u8>,
}

pub(crate) type Guid = [u8; 16];

pub(crate) const PAGE: usize = 4096;
/// Of the memory that its sections ask for before the launch. OVMF's have under 5 MiB.
pub(crate) const MOST_MEMORY: usize = 64 << 20;
const MOST_SECTIONS: usize = 64;
const MOST_VOLUMES: usize = 8;
const MOST_UNPACKED: u32 = 64 << 20;

pub(crate) const FOOTER: Guid = guid(0x96b582de_1fb2_45f7_baea_a366c55a082d);
const LZMA_SECTION: Guid = guid(0xee4e5898_3914_4259_9d6e_dc7bd79403cf);
/// `Tcg2Dxe`.
pub(crate) const TPM_DRIVER: Guid = guid(0xfdff263d_5f68_4591_87ba_b768f445a9af);
/// An entry ends with its length and its GUID.
const ENTRY_END: usize = 18;

/// UEFI stores the first three groups with their least byte first.
pub(crate) const fn guid(written: u128) -> Guid {
    let [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p] = written.to_be_bytes();
    [d, c, b, a, f, e, h, g, i, j, k, l, m, n, o, p]
}

impl Firmware {
    pub fn new(bytes: Vec<u8>) -> Self {
        let mut unpacked = Vec::new();
        for at in memmem::find_iter(&bytes, &LZMA_SECTION).take(MOST_VOLUMES) {
            // The code that unpacks a section has the GUID too, with nothing to unpack behind it.
            let Some(stream) = bytes[at + 16..].strip_prefix(&[24, 0, 1, 0]) else { continue };
            if let Ok(volume) = LzmaReader::new_mem_limit(stream, MOST_UNPACKED >> 10, None) {
                let room = u64::from(MOST_UNPACKED).saturating_sub(unpacked.len() as u64);
                _ = volume.take(room).read_to_end(&mut unpacked);
            }
        }
        Self { bytes, unpacked }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn check_for_tpm(&self) -> Result<(), Unfit> {
        if self.holds(&TPM_DRIVER) {
            return Ok(());
        }
        unfit("it is not OVMF with a TPM driver, so it would leave the kernel unmeasured")
    }

    /// A sign that it was built with some driver. It catches a wrong file, not a dishonest one.
    pub(crate) fn holds(&self, guid: &Guid) -> bool {
        [&self.bytes, &self.unpacked].iter().any(|code| memmem::find(code, guid).is_some())
    }

    /// The first number in an entry of the table.
    pub(crate) fn entry(&self, wanted: &Guid) -> Option<usize> {
        let before_reset_vector = &self.bytes[..self.bytes.len().checked_sub(32)?];
        let (_, mut table, _) = last_entry(before_reset_vector).filter(|it| *it.2 == FOOTER)?;
        loop {
            let (before, data, guid) = last_entry(table)?;
            if guid == wanted {
                return number::<4>(data, 0);
            }
            table = before;
        }
    }

    /// The list that an entry points at, which is laid out alike for both vendors.
    pub(crate) fn sections<const N: usize>(
        &self,
        entry: &Guid,
        mark: &[u8; 4],
    ) -> Option<&[[u8; N]]> {
        let list =
            self.bytes[self.bytes.len().checked_sub(self.entry(entry)?)?..].strip_prefix(mark)?;
        let (version, count) = (number::<4>(list, 4)?, number::<4>(list, 8)?);
        list[12..].as_chunks().0.get(..count).filter(|_| version == 1 && count <= MOST_SECTIONS)
    }
}

/// What comes before the entry, its data, and its GUID.
fn last_entry(bytes: &[u8]) -> Option<(&[u8], &[u8], &Guid)> {
    let (rest, guid) = bytes.split_last_chunk()?;
    let (rest, length) = rest.split_last_chunk()?;
    let length = usize::from(u16::from_le_bytes(*length)).checked_sub(ENTRY_END)?;
    let (before, data) = rest.split_at(rest.len().checked_sub(length)?);
    Some((before, data, guid))
}

impl fmt::Debug for Firmware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Firmware").field("size", &self.bytes.len()).finish()
    }
}
