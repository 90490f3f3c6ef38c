//! MRTD (Intel's "TDX Virtual Firmware Design Guide", 11; "TDX Module ABI", TDH.MEM.PAGE.ADD and
//! TDH.MR.EXTEND).

use aws_lc_rs::digest::{Context, SHA384};

use crate::firmware::{Guid, MOST_MEMORY, PAGE, TPM_DRIVER, guid};
use crate::{Firmware, Unfit, number, unfit};

struct Section<'a> {
    is_code: bool,
    address: usize,
    /// Of what is added before the launch.
    size: usize,
    /// Only if they are measured.
    contents: Option<&'a [u8]>,
}

pub(crate) const METADATA: Guid = guid(0xe47a6535_984a_4798_865e_4685a7bf8ec2);
/// `TdTcg2Dxe`.
pub(crate) const RTMR_DRIVER: Guid = guid(0xf062221e_c607_44c2_b0b4_c3886331d351);
const MEASURED: usize = 1;
const ADDED_LATER: usize = 2;
const CHUNK: usize = 256;

impl Firmware {
    /// One for hosts that measure each page as they add it, and one for those that first add a
    /// whole section.
    pub fn mrtd(&self) -> Result<[Vec<u8>; 2], Unfit> {
        let advice = "build OvmfPkg/IntelTdx/IntelTdxX64.dsc";
        let listed = self.sections::<32>(&METADATA, b"TDVF");
        let sections: Option<Vec<_>> =
            listed.and_then(|all| all.iter().map(|it| Section::read(it, self.bytes())).collect());
        let fits =
            |all: &Vec<Section<'_>>| all.iter().map(|it| it.size).sum::<usize>() <= MOST_MEMORY;
        let Some(sections) = sections.filter(fits) else {
            return unfit(format!("it has no sound metadata for TDX; {advice}"));
        };
        let mut code = sections.iter().filter(|it| it.is_code).peekable();
        if code.peek().is_none() || code.any(|it| it.contents.is_none()) {
            return unfit(format!("its own code would be unmeasured; {advice}"));
        }
        if !self.holds(&RTMR_DRIVER) {
            return unfit(format!("it would leave the kernel unmeasured; {advice}"));
        }
        // Linux prefers a TPM. An initrd that it recorded there could then fill RTMR2 as it liked.
        if self.holds(&TPM_DRIVER) {
            return unfit(format!(
                "a host that adds a TPM could leave the initrd unmeasured; {advice}"
            ));
        }
        Ok([PAGE, MOST_MEMORY].map(|step| {
            let mut mrtd = Context::new(&SHA384);
            sections.iter().for_each(|section| section.measure(&mut mrtd, step));
            mrtd.finish().as_ref().into()
        }))
    }
}

impl<'a> Section<'a> {
    fn read(entry: &[u8], firmware: &'a [u8]) -> Option<Self> {
        let (offset, stored) = (number::<4>(entry, 0)?, number::<4>(entry, 4)?);
        let (address, size) = (number::<8>(entry, 8)?, number::<8>(entry, 16)?);
        let (kind, attributes) = (number::<4>(entry, 24)?, number::<4>(entry, 28)?);
        let (size, contents) = match attributes {
            0 => (size, None),
            MEASURED if stored == size => (size, Some(firmware.get(offset..offset + size)?)),
            ADDED_LATER => (0, None),
            _ => return None,
        };
        let is_sound = (address | size).is_multiple_of(PAGE) && size <= MOST_MEMORY;
        address.checked_add(size).filter(|_| is_sound)?;
        Some(Self { is_code: kind == 0, address, size, contents })
    }

    /// `step` is how much the host adds before it measures that.
    fn measure(&self, mrtd: &mut Context, step: usize) {
        let record = |operation: &[u8], offset: usize| {
            let mut record = [0; 128];
            record[..operation.len()].copy_from_slice(operation);
            record[16..24].copy_from_slice(&((self.address + offset) as u64).to_le_bytes());
            record
        };
        for start in (0..self.size).step_by(step) {
            let stretch = start..self.size.min(start + step);
            stretch.clone().step_by(PAGE).for_each(|at| mrtd.update(&record(b"MEM.PAGE.ADD", at)));
            let Some(contents) = self.contents else { continue };
            for at in stretch.step_by(CHUNK) {
                mrtd.update(&record(b"MR.EXTEND", at));
                mrtd.update(&contents[at..at + CHUNK]);
            }
        }
    }
}
