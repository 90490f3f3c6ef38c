//! What OVMF and Linux's EFI stub record of a direct boot (TCG "PC Client Platform Firmware
//! Profile", 3.3.4; UEFI 2.10, 38.4.1 for the RTMR that stands for each PCR).

use aws_lc_rs::digest::{Algorithm, Context, SHA256, SHA384, digest};

use crate::Image;

/// One for the kernel, and one for its command line and initrd.
#[derive(Clone, Debug)]
pub(crate) struct Registers {
    pub(crate) kernel: Vec<u8>,
    /// OVMF adds a word to the command line: older builds at its end, newer ones at its start.
    pub(crate) rest: [Vec<u8>; 2],
}

/// They follow the kernel, which is loaded before the firmware is ready to boot.
const READY: [&[u8]; 2] = [b"Calling EFI Application from Boot Option", &[0; 4]];
/// A TPM has these in PCR 5.
const LEFT: [&[u8]; 2] =
    [b"Exit Boot Services Invocation", b"Exit Boot Services Returned with Success"];

impl Registers {
    /// PCRs 4 and 9.
    pub(crate) fn of_tpm(image: &Image) -> Self {
        Self::new(&SHA256, image, &READY)
    }

    /// RTMRs 1 and 2.
    pub(crate) fn of_tdx(image: &Image) -> Self {
        Self::new(&SHA384, image, &[READY, LEFT].concat())
    }

    fn new(algorithm: &'static Algorithm, image: &Image, after_kernel: &[&[u8]]) -> Self {
        let hash = |bytes: &[u8]| digest(algorithm, bytes).as_ref().to_vec();
        let extend = |register: Vec<u8>, event: Vec<u8>| hash(&[register, event].concat());
        let first = |event| extend(vec![0; algorithm.output_len()], event);
        let mut kernel = Context::new(algorithm);
        image.kernel.hashed_parts().for_each(|part| kernel.update(part));
        let (kernel, initrd) = (first(kernel.finish().as_ref().into()), hash(&image.initrd));
        let line = Image::COMMAND_LINE;
        let rest =
            [format!("{line} initrd=initrd\0"), format!("initrd=initrd {line}\0")].map(|line| {
                let wide: Vec<u8> = line.encode_utf16().flat_map(u16::to_le_bytes).collect();
                extend(first(hash(&wide)), initrd.clone())
            });
        Self { kernel: after_kernel.iter().map(|event| hash(event)).fold(kernel, extend), rest }
    }
}
