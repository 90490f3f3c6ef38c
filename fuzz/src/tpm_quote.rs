//! A TPM's quote. If the first byte is 0 the rest is the report; else it is a `TPMS_ATTEST`, which
//! is then signed: anyone can make an attestation key.

use std::sync::LazyLock;

use secret::Digest;
use tee::tpm::{Pcrs, Quote, identity};
use tee::{Evidence, PlatformKind, ReportData};
use testbed::{Key, NOW};

const DATA: ReportData = ReportData([3; 64]);
static KEY: LazyLock<Key> = LazyLock::new(Key::p256);

fn pcrs() -> Pcrs {
    [(4, Digest([4; 32]))].into()
}

fn signed(attest: &[u8]) -> Vec<u8> {
    let numbers = KEY.sign(attest);
    let signature = [&[0, 0x18, 0, 0x0b, 0, 32], &numbers[..32], &[0, 32], &numbers[32..]].concat();
    Quote { attest: attest.into(), signature, key: KEY.info(), pcrs: pcrs(), report_data: DATA }
        .encode()
}

pub fn run(input: &[u8]) {
    let report = match input {
        [0, rest @ ..] => rest.into(),
        [_, rest @ ..] => signed(rest),
        [] => return,
    };
    if let Ok(claims) = Evidence::new(PlatformKind::Tpm, report, Vec::new()).verify(NOW) {
        assert_eq!((claims.report_data, claims.identity), (DATA, identity(&pcrs())));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let attest = [
        &[0xff, 0x54, 0x43, 0x47, 0x80, 0x18, 0, 0, 0, 32][..],
        &Digest::of(&DATA.0).0,
        &[0; 25],
        &[0, 0, 0, 1, 0, 0x0b, 3, 0x10, 0, 0, 0, 32],
        &Digest::of(&[4; 32]).0,
    ]
    .concat();
    vec![[vec![0], signed(&attest)].concat(), [vec![1], attest].concat()]
}
