//! A Linux kernel for x86-64: its boot header (Linux's `arch/x86/boot.rst`), and what UEFI hashes
//! of it (Microsoft's "Windows Authenticode Portable Executable Signature Format").

use std::fmt;
use std::ops::Range;

use crate::{Unfit, number, unfit};

#[derive(Clone)]
pub struct Kernel {
    bytes: Vec<u8>,
    release: String,
    hashed: Vec<Range<usize>>,
}

/// From here on its EFI stub measures the command line and the initrd on TDX too.
const OLDEST: [u32; 2] = [6, 9];
const HEADER_END: usize = 0x268;
/// Under the least memory that the image runs in, so that no shape of VM moves the initrd.
const INITRD_TOP: u32 = 0x37ff_ffff;
const LARGEST_INITRD: u32 = 768 << 20;
/// `XLF_CAN_BE_LOADED_ABOVE_4G`, with which QEMU ignores the top.
const ANYWHERE: u8 = 2;

impl Kernel {
    pub fn new(bytes: Vec<u8>) -> Result<Self, Unfit> {
        let Some((release, version)) = release(&bytes) else {
            return unfit("it is not a bzImage of Linux, such as /boot/vmlinuz");
        };
        let Some(hashed) = authenticode(&bytes) else {
            return unfit("it has no EFI stub for x86-64, so firmware would leave it unmeasured");
        };
        if version < OLDEST {
            return unfit(format!(
                "Linux {release} can leave the initrd unmeasured; the image needs 6.9 or later"
            ));
        }
        Ok(Self { bytes, release, hashed })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// As `uname -r` prints it.
    pub fn release(&self) -> &str {
        &self.release
    }

    pub fn hashed_parts(&self) -> impl Iterator<Item = &[u8]> {
        self.hashed.iter().map(|range| &self.bytes[range.clone()])
    }

    /// Some versions of QEMU fill in the header before the firmware measures it, with an address
    /// that depends on the VM's memory. This writes what they would, and fixes that address, so that
    /// the kernel has one hash everywhere. The EFI stub reads none of these fields.
    pub(crate) fn for_initrd(self, size: usize) -> Result<Self, Unfit> {
        let Some(size) = u32::try_from(size).ok().filter(|&size| size <= LARGEST_INITRD) else {
            return unfit("the initrd is larger than the limit of 768MiB");
        };
        let mut bytes = self.bytes;
        let (loader, has_heap, heap_end, command_line) = (0xb0, 0x80, 0xfe00_u16, 0x2_0000);
        bytes[0x210] = loader;
        bytes[0x211] |= has_heap;
        bytes[0x224..0x226].copy_from_slice(&heap_end.to_le_bytes());
        bytes[0x236] &= !ANYWHERE;
        let address = (INITRD_TOP - size) & !0xfff;
        for (at, value) in
            [(0x218, address), (0x21c, size), (0x228, command_line), (0x22c, INITRD_TOP)]
        {
            bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
        }
        Self::new(bytes)
    }
}

fn release(bytes: &[u8]) -> Option<(String, [u32; 2])> {
    bytes.get(..HEADER_END).filter(|header| header[0x202..].starts_with(b"HdrS"))?;
    let text = bytes.get(0x200 + number::<2>(bytes, 0x20e)?..)?;
    let word = text.iter().take(64).take_while(|byte| byte.is_ascii_graphic());
    let release: String = word.map(|&byte| char::from(byte)).collect();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse().ok());
    let version = [numbers.next()??, numbers.next()??];
    Some((release, version))
}

/// All but the checksum, the signatures and the entry that points at them, in the order of the file.
fn authenticode(bytes: &[u8]) -> Option<Vec<Range<usize>>> {
    let pe = number::<4>(bytes.strip_prefix(b"MZ")?, 0x3a)?;
    let optional = pe + 24;
    let is_x86_64 = bytes.get(pe..)?.starts_with(b"PE\0\0\x64\x86");
    if !is_x86_64
        || number::<2>(bytes, optional)? != 0x20b
        || number::<4>(bytes, optional + 108)? < 5
    {
        return None;
    }
    let (checksum, entry) = (optional + 64, optional + 144);
    let headers = number::<4>(bytes, optional + 60)?;
    let table = optional + number::<2>(bytes, pe + 20)?;
    let section = |index| {
        let start = number::<4>(bytes, table + index * 40 + 20)?;
        Some(start..start + number::<4>(bytes, table + index * 40 + 16)?)
    };
    let mut sections = (0..number::<2>(bytes, pe + 6)?).map(section).collect::<Option<Vec<_>>>()?;
    sections.retain(|section| !section.is_empty());
    sections.sort_by_key(|section| section.start);
    let counted = headers + sections.iter().map(ExactSizeIterator::len).sum::<usize>();
    let rest = counted..bytes.len().checked_sub(number::<4>(bytes, entry + 4)?)?;
    let all = [vec![0..checksum, checksum + 4..entry, entry + 8..headers], sections, vec![rest]];
    Some(all.concat()).filter(|all| all.iter().all(|range| bytes.get(range.clone()).is_some()))
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel").field(&self.release).finish()
    }
}
