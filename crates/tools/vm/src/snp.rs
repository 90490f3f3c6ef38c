//! The launch digest of SEV-SNP under QEMU and KVM (AMD publication 56860, SNP_LAUNCH_UPDATE; the
//! state of a vCPU is in publication 24593, appendix B).

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::digest::{SHA384, digest};
use secret::Digest;

use crate::firmware::{Guid, MOST_MEMORY, PAGE, guid};
use crate::{Firmware, Image, Unfit, number, unfit};

/// All of a VM's shape that the digest depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub model: CpuModel,
    pub cpus: u16,
}

/// QEMU's name for it, and its CPUID signature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuModel(&'static str, u32);

/// A launch, up to its vCPUs.
#[derive(Clone, Debug)]
pub struct Launch {
    digest: Vec<u8>,
    /// Where each vCPU but the first starts.
    entry: u64,
}

pub(crate) const METADATA: Guid = guid(0xdc886566_984a_4798_a75e_5585a7bf67cc);
pub(crate) const RESET_BLOCK: Guid = guid(0x00f771de_1a7e_4fcb_890e_68c77e2fb44e);
pub(crate) const HASHES_ADDRESS: Guid = guid(0x7255371f_3a3b_4b04_927b_1da6efa8d454);
const HASHES: Guid = guid(0x9438d606_4f22_4cc9_b479_a793d411fd21);
const COMMAND_LINE_HASH: Guid = guid(0x97d02dd8_bd20_4c94_aa78_e7714d36ab2a);
const INITRD_HASH: Guid = guid(0x44baf731_3a2f_4bd7_9af1_41e29169781d);
pub(crate) const KERNEL_HASH: Guid = guid(0x4de79437_abd2_427f_b835_d5b172d2045b);

// The kinds of page.
const NORMAL: u8 = 1;
const VMSA: u8 = 2;
const ZERO: u8 = 3;
const SECRETS: u8 = 5;
const CPUID: u8 = 6;

const HASHES_SECTION: usize = 0x10;
const VMSA_ADDRESS: usize = 0xffff_ffff_f000;
const RESET_VECTOR: u64 = 0xffff_fff0;

impl Firmware {
    /// The hashes are the SHA-256 of the command line with its NUL, the initrd and the kernel.
    pub fn launch(&self, hashes: [Digest; 3]) -> Result<Launch, Unfit> {
        let advice = "build OvmfPkg/AmdSev/AmdSevX64.dsc";
        let unsound = || Unfit(format!("it has no sound metadata for SEV-SNP; {advice}"));
        let listed = self.sections::<12>(&METADATA, b"ASEV").ok_or_else(unsound)?;
        let sections: Vec<_> =
            listed.iter().map(|it| [0, 4, 8].map(|at| number::<4>(it, at).unwrap_or(0))).collect();
        let (entry, code) = (self.entry(&RESET_BLOCK).ok_or_else(unsound)?, self.bytes());
        let is_paged = |[address, size, _]: &[usize; 3]| (address | size).is_multiple_of(PAGE);
        let memory = code.len() + sections.iter().map(|[_, size, _]| size).sum::<usize>();
        if memory > MOST_MEMORY
            || !code.len().is_multiple_of(PAGE)
            || !sections.iter().all(is_paged)
        {
            return Err(unsound());
        }

        let (table, place) = (table(hashes), self.entry(&HASHES_ADDRESS).unwrap_or(0));
        let own_page = [place - place % PAGE, PAGE, HASHES_SECTION];
        let mut page = [vec![0; place % PAGE], table].concat();
        if !sections.contains(&own_page) || page.len() > PAGE || !self.holds(&KERNEL_HASH) {
            return unfit(format!("it would leave the kernel unmeasured; {advice}"));
        }
        page.resize(PAGE, 0);

        let mut launch = Launch { digest: vec![0; 48], entry: entry as u64 };
        for (address, contents) in ((1 << 32) - code.len()..).step_by(PAGE).zip(code.chunks(PAGE)) {
            launch.add(NORMAL, address, Some(contents));
        }
        for section @ [address, size, kind] in sections {
            match kind {
                1 | 4 => (address..address + size)
                    .step_by(PAGE)
                    .for_each(|at| launch.add(ZERO, at, None)),
                2 => launch.add(SECRETS, address, None),
                3 => launch.add(CPUID, address, None),
                _ if section == own_page => launch.add(NORMAL, address, Some(&page)),
                _ => return Err(unsound()),
            }
        }
        Ok(launch)
    }
}

pub(crate) fn hashes(image: &Image) -> [Digest; 3] {
    let line = format!("{}\0", Image::COMMAND_LINE);
    [line.as_bytes(), &image.initrd, image.kernel.bytes()].map(Digest::of)
}

/// As QEMU writes it for `kernel-hashes=on`.
fn table(hashes: [Digest; 3]) -> Vec<u8> {
    let mut table = [&HASHES[..], &168_u16.to_le_bytes()].concat();
    for (name, hash) in [COMMAND_LINE_HASH, INITRD_HASH, KERNEL_HASH].iter().zip(hashes) {
        table.extend([&name[..], &50_u16.to_le_bytes(), &hash.0].concat());
    }
    table
}

impl Launch {
    pub fn finish(&self, Shape { model, cpus }: Shape) -> Vec<u8> {
        let mut launch = self.clone();
        for cpu in 0..cpus {
            let entry = if cpu == 0 { RESET_VECTOR } else { self.entry };
            launch.add(VMSA, VMSA_ADDRESS, Some(&state_at_reset(model, entry)));
        }
        launch.digest
    }

    /// Hashes a `PAGE_INFO`.
    fn add(&mut self, kind: u8, address: usize, contents: Option<&[u8]>) {
        let contents = contents.map_or(vec![0; 48], |it| digest(&SHA384, it).as_ref().into());
        let (fields, address) = ([0x70, 0, kind, 0, 0, 0, 0, 0], (address as u64).to_le_bytes());
        let info = [&self.digest[..], &contents, &fields, &address].concat();
        self.digest = digest(&SHA384, &info).as_ref().into();
    }
}

fn state_at_reset(CpuModel(_, signature): CpuModel, entry: u64) -> [u8; PAGE] {
    let segment = |selector: u64, attributes: u64| selector | attributes << 16 | 0xffff << 32;
    let data_segments = [0x00, 0x20, 0x30, 0x40, 0x50].map(|at| (at, segment(0, 0x93)));
    let others = [
        (0x010, segment(0xf000, 0x9b)), // CS
        (0x018, entry & 0xffff_0000),   // and its base
        (0x060, segment(0, 0)),         // GDTR
        (0x070, segment(0, 0x82)),      // LDTR
        (0x080, segment(0, 0)),         // IDTR
        (0x090, segment(0, 0x8b)),      // TR
        (0x0d0, 0x1000),                // EFER, with SVME
        (0x148, 0x40),                  // CR4, with MCE
        (0x158, 0x10),                  // CR0
        (0x160, 0x400),                 // DR7
        (0x168, 0xffff_0ff0),           // DR6
        (0x170, 2),                     // RFLAGS
        (0x178, entry & 0xffff),        // RIP
        (0x268, 0x0007_0406_0007_0406), // G_PAT
        (0x310, signature.into()),      // RDX
        (0x3b0, 1),                     // SEV_FEATURES: SNP alone
        (0x3e8, 1),                     // XCR0
        (0x408, 0x1f80),                // MXCSR
        (0x410, 0x37f),                 // X87_FCW
    ];
    let mut page = [0; PAGE];
    for (at, value) in data_segments.into_iter().chain(others) {
        page[at..at + 8].copy_from_slice(&value.to_le_bytes());
    }
    page
}

impl CpuModel {
    /// Not QEMU's older models: Phoenix does not start on a CPU that shows itself as before Zen 3.
    pub const ALL: [Self; 3] = [
        Self("EPYC-Milan", 0x00a0_0f11),
        Self("EPYC-Genoa", 0x00a1_0f10),
        Self("EPYC-Turin", 0x00b0_0f00),
    ];
}

impl FromStr for CpuModel {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let found = Self::ALL.into_iter().find(|model| model.0.eq_ignore_ascii_case(text));
        found.ok_or("the models are EPYC-Milan, EPYC-Genoa and EPYC-Turin")
    }
}

impl fmt::Display for CpuModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0)
    }
}
