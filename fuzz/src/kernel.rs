//! A Linux kernel's two headers.

use vm::Kernel;

pub fn run(input: &[u8]) {
    if let Ok(kernel) = Kernel::new(input.into()) {
        assert!(kernel.hashed_parts().map(<[u8]>::len).sum::<usize>() < input.len());
        assert!(kernel.release().starts_with(|c: char| c.is_ascii_digit()));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut bytes = vec![0; 0x280];
    for (at, value) in [
        (0, &b"MZ"[..]),
        (0x3c, b"\x40\0\0\0PE\0\0\x64\x86\x01"),
        (0x54, b"\xa0\0\0\0\x0b\x02"),
        (0x94, &[0, 2]),
        (0xc4, &[6]),
        (0x108, &[0x70, 0, 0, 0, 0, 2]),
        (0x202, b"HdrS"),
        (0x20e, &[0x70]),
        (0x270, b"6.12.1"),
    ] {
        bytes[at..at + value.len()].copy_from_slice(value);
    }
    assert!(Kernel::new(bytes.clone()).is_ok());
    vec![bytes]
}
