//! Predictions, on a made-up kernel and firmware. The end-to-end tests boot real ones.

use std::fs;

use aws_lc_rs::digest::{SHA384, digest};
use boot::Role;
use secret::Digest;
use startup::Tree;
use tee::PlatformKind::{Snp, Tdx, Tpm};

use crate::firmware::{FOOTER, Guid, PAGE, TPM_DRIVER};
use crate::{CpuModel, Firmware, Image, Kernel, Prediction, Shape, snp, tdx};

fn put(bytes: &mut [u8], at: usize, value: &[u8]) {
    bytes[at..at + value.len()].copy_from_slice(value);
}

fn words(values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// Headers to 0x400, one section to 0x600, more data to 0x700, and a signature.
fn kernel(release: &str) -> Vec<u8> {
    let mut bytes = vec![0; 0x800];
    for (at, value) in [
        (0, &b"MZ"[..]),
        (0x3c, b"\x40\0\0\0PE\0\0\x64\x86\x01"),
        (0x54, b"\xa0\0\0\0\x0b\x02"),
        (0x58 + 60, &words(&[0x400])),
        (0x58 + 108, &[6]),
        (0x58 + 144, &words(&[0x700, 0x100])),
        (0xf8 + 16, &words(&[0x200, 0x400])),
        (0x202, b"HdrS"),
        (0x20e, &[0, 1]),
        (0x300, release.as_bytes()),
    ] {
        put(&mut bytes, at, value);
    }
    bytes
}

fn image() -> Image {
    Image::new(Kernel::new(kernel("6.12.1")).unwrap(), &Tree::default(), "/p", Role::Edge).unwrap()
}

const SEV: [u32; 15] = [
    0x80_0000, 0x3000, 1, 0x80_3000, 0x1000, 2, 0x80_4000, 0x1000, 3, 0x80_5000, 0x1000, 4,
    0x80_6000, 0x1000, 0x10,
];
/// Its own two pages, measured, and a page of memory.
const TDVF: [u32; 16] =
    [0, 0x2000, 0xffff_e000, 0, 0x2000, 0, 0, 1, 0, 0, 0x80_0000, 0, 0x1000, 0, 3, 0];

fn firmware(drivers: &[Guid], sev: &[u32], tdvf: &[u32]) -> Firmware {
    let mut bytes = vec![0x90; 2 * PAGE];
    put(&mut bytes, 0, drivers.as_flattened());
    let list = |mark: &[u8], items: &[u32], width: u32| {
        let length = u32::try_from(items.len()).unwrap();
        [mark, &words(&[16 + 4 * length, 1, length / width]), &words(items)].concat()
    };
    put(&mut bytes, PAGE, &list(b"ASEV", sev, 3));
    put(&mut bytes, PAGE + 0x800, &list(b"TDVF", tdvf, 8));
    let entry = |data: &[u8], guid: Guid| {
        [data, &u16::try_from(data.len() + 18).unwrap().to_le_bytes(), &guid].concat()
    };
    let entries = [
        entry(&words(&[0x1000]), snp::METADATA),
        entry(&words(&[0x800]), tdx::METADATA),
        entry(&words(&[0x80_b004]), snp::RESET_BLOCK),
        entry(&words(&[0x80_6c00, 0x400]), snp::HASHES_ADDRESS),
    ];
    let table = entry(&entries.concat(), FOOTER);
    put(&mut bytes, 2 * PAGE - 32 - table.len(), &table);
    Firmware::new(bytes)
}

fn predict(firmware: &Firmware) -> Prediction {
    let shapes = [1, 2].map(|cpus| Shape { model: CpuModel::ALL[0], cpus });
    Prediction::new(&image(), Some(firmware), &shapes, Some(Digest([1; 32])))
}

#[test]
fn the_launch_digest_of_each_shape_is_what_sev_snp_measure_says() {
    let (folder, image) = (tempfile::tempdir().unwrap(), image());
    let firmware = firmware(&[snp::KERNEL_HASH], &SEV, &TDVF);
    for (name, bytes) in
        [("f", firmware.bytes()), ("k", image.kernel.bytes()), ("i", &image.initrd)]
    {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    let launch = firmware.launch(snp::hashes(&image)).unwrap();
    for (model, cpus) in CpuModel::ALL.into_iter().zip([1, 2, 64]) {
        let Some(mut peer) = fixtures::tool("sev-snp-measure") else { return };
        peer.current_dir(folder.path()).args([
            "--mode=snp",
            "--ovmf=f",
            "--kernel=k",
            "--initrd=i",
        ]);
        peer.args([format!("--vcpus={cpus}"), format!("--vcpu-type={model}")]);
        let said = peer.args(["--append", Image::COMMAND_LINE]).output().unwrap();
        let ours = hex::encode(launch.finish(Shape { model, cpus }));
        assert_eq!(String::from_utf8_lossy(&said.stdout).trim(), ours, "{said:?}");
    }
}

#[test]
fn mrtd_covers_each_page_that_is_added_and_the_contents_of_those_that_are_measured() {
    let firmware = firmware(&[tdx::RTMR_DRIVER], &SEV, &TDVF);
    let record = |name: &str, address: usize| {
        [format!("{name:\0<16}").as_bytes(), &address.to_le_bytes(), &[0; 104]].concat()
    };
    let add = |address| record("MEM.PAGE.ADD", address);
    let extend = |page: usize| -> Vec<u8> {
        let chunk =
            |at| [&record("MR.EXTEND", 0xffff_e000 + at), &firmware.bytes()[at..][..256]].concat();
        (page * PAGE..).step_by(256).take(16).flat_map(chunk).collect()
    };
    let [first, second, memory] = [0xffff_e000, 0xffff_f000, 0x80_0000].map(add);
    let by_page = [first.clone(), extend(0), second.clone(), extend(1), memory.clone()];
    let by_section = [first, second, extend(0), extend(1), memory];
    let wanted = [by_page, by_section].map(|it| digest(&SHA384, &it.concat()).as_ref().to_vec());
    assert_eq!(firmware.mrtd().unwrap(), wanted);
}

#[test]
fn firmware_that_would_leave_anything_unmeasured_gets_no_prediction() {
    let (both, mut open_code) = ([snp::KERNEL_HASH, tdx::RTMR_DRIVER], TDVF);
    open_code[7] = 0;
    for (firmware, platform, cause) in [
        (firmware(&both, &SEV, &TDVF), Tpm, "not OVMF with a TPM driver"),
        (firmware(&both, &SEV[..12], &TDVF), Snp, "leave the kernel unmeasured"),
        (firmware(&both[1..], &SEV, &TDVF), Snp, "leave the kernel unmeasured"),
        (firmware(&both[..1], &SEV, &TDVF), Tdx, "leave the kernel unmeasured"),
        (firmware(&both, &SEV, &open_code), Tdx, "own code would be unmeasured"),
        (firmware(&[both[1], TPM_DRIVER], &SEV, &TDVF), Tdx, "leave the initrd unmeasured"),
        (Firmware::new(vec![0; PAGE]), Snp, "no sound metadata"),
    ] {
        let prediction = predict(&firmware);
        let refusal = prediction.refusal(platform).expect(cause).to_string();
        assert!(refusal.contains(cause), "{refusal}");
        assert!(prediction.to_json()[platform.to_string()].is_null());
        assert!(prediction.rules().iter().all(|rule| rule.platform != platform));
    }
}

#[test]
fn snp_needs_no_evidence_and_tdx_takes_rtmr0_only_from_this_firmware() {
    let firmware = firmware(&[snp::KERNEL_HASH, tdx::RTMR_DRIVER], &SEV, &TDVF);
    let (mut prediction, [mrtd, _]) = (predict(&firmware), firmware.mrtd().unwrap());
    let counts = |it: &Prediction| -> Vec<_> {
        it.rules().iter().map(|rule| (rule.platform, rule.identity.len())).collect()
    };
    assert!(prediction.complete_tdx(&[9; 48], &[1; 48]).is_err());
    assert_eq!(counts(&prediction), [(Snp, 2)]);
    [1, 1, 2].into_iter().for_each(|shape| prediction.complete_tdx(&mrtd, &[shape; 48]).unwrap());
    assert_eq!(counts(&prediction), [(Snp, 2), (Tdx, 4)]);
}

#[test]
fn a_kernel_that_would_not_be_measured_or_not_measure_the_initrd_is_refused() {
    let refusal = |bytes| Kernel::new(bytes).unwrap_err().to_string();
    assert!(refusal(kernel("6.8.12-amd64")).contains("Linux 6.8.12-amd64 can leave the initrd"));
    assert!(refusal([b"no", &kernel("6.9")[2..]].concat()).contains("no EFI stub"));
    assert!(refusal(kernel("7.0")[..0x500].into()).contains("no EFI stub"));
    assert!(refusal(b"MZ".into()).contains("not a bzImage"));
}

#[test]
fn a_kernels_hash_leaves_out_only_its_checksum_and_signature() {
    let bytes = kernel("6.10");
    let hashed: Vec<u8> =
        Kernel::new(bytes.clone()).unwrap().hashed_parts().flatten().copied().collect();
    assert_eq!(hashed, [&bytes[..0x98], &bytes[0x9c..0xe8], &bytes[0xf0..0x700]].concat());
}
