//! OVMF's table, its metadata for TDX and SEV-SNP, and its compressed volumes. The input is the end
//! of one page.

use secret::Digest;
use vm::{CpuModel, Firmware, Shape};

fn page(input: &[u8]) -> Firmware {
    Firmware::new([&vec![0; 4096_usize.saturating_sub(input.len())], input].concat())
}

pub fn run(input: &[u8]) {
    let firmware = page(input);
    assert!(firmware.mrtd().iter().flatten().all(|mrtd| mrtd.len() == 48));
    if let Ok(launch) = firmware.launch([Digest([1; 32]); 3]) {
        let [one, two] = [1, 2].map(|cpus| launch.finish(Shape { model: CpuModel::ALL[0], cpus }));
        assert_ne!(one, two);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let guid = |written: u128| {
        let mut bytes = written.to_be_bytes();
        [0..4, 4..6, 6..8].into_iter().for_each(|group| bytes[group].reverse());
        bytes.to_vec()
    };
    let words = |all: &[u32]| all.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>();
    let entry = |value, name| [words(&[value]), vec![22, 0], guid(name)].concat();
    let seed = [
        // An empty LZMA section, and the two drivers that measure.
        guid(0xee4e5898_3914_4259_9d6e_dc7bd79403cf),
        [&[24, 0, 1, 0, 0x5d, 0, 0x10][..], &[0; 15]].concat(),
        guid(0xf062221e_c607_44c2_b0b4_c3886331d351),
        guid(0x4de79437_abd2_427f_b835_d5b172d2045b),
        b"TDVF".into(),
        words(&[48, 1, 1, 0, 0x1000, 0xffff_f000, 0, 0x1000, 0, 0, 1]),
        b"ASEV".into(),
        words(&[40, 1, 2, 0x1000, 0x1000, 1, 0x2000, 0x1000, 0x10]),
        entry(226, 0xe47a6535_984a_4798_865e_4685a7bf8ec2),
        entry(178, 0xdc886566_984a_4798_a75e_5585a7bf67cc),
        entry(0xb004, 0x00f771de_1a7e_4fcb_890e_68c77e2fb44e),
        entry(0x2c00, 0x7255371f_3a3b_4b04_927b_1da6efa8d454),
        vec![106, 0],
        guid(0x96b582de_1fb2_45f7_baea_a366c55a082d),
        vec![0; 32],
    ]
    .concat();
    assert!(page(&seed).mrtd().is_ok() && page(&seed).launch([Digest([1; 32]); 3]).is_ok());
    vec![seed]
}
