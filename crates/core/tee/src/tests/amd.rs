use testbed::{Amd, Authority, DAY, Key, LIFETIME};

use super::*;
use crate::Refusal;

fn made(change: impl FnOnce(&mut Amd)) -> Evidence {
    let mut amd = Amd::new("Genoa", 3, false);
    trust(&amd.ark);
    change(&mut amd);
    with(&amd, &[amd.chain().as_bytes()])
}

fn with(amd: &Amd, files: &[&[u8]]) -> Evidence {
    Evidence::new(PlatformKind::Snp, amd.report(&DATA), endorsements(files))
}

#[test]
fn each_product_version_and_kind_of_key_gives_its_claims() {
    for (product, version) in [("Milan", 2), ("Milan", 3), ("Genoa", 5), ("Turin", 3), ("Turin", 5)]
    {
        for vlek in [false, true] {
            let amd = Amd::new(product, version, vlek);
            trust(&amd.ark);
            let claims = with(&amd, &[&amd.ask.der, &amd.vek.der]).verify(NOW).unwrap();
            assert_eq!((claims.measurement, claims.report_data.0), (vec![0x5e; 48], DATA));
            let (fmc, chip) = if product == "Turin" { ("fmc 1, ", 8) } else { ("", 64) };
            assert_eq!(
                claims.firmware.unwrap().to_string(),
                format!("{fmc}bl 2, tee 3, snp 4, ucode 200")
            );
            assert_eq!(
                claims.hardware.unwrap(),
                if vlek { "CN=cloud.test".into() } else { "c1".repeat(chip) }
            );
        }
    }
}

#[test]
fn a_report_changed_or_cut_anywhere_is_refused() {
    let genuine = made(|_| {});
    for at in 0..genuine.report.len() {
        let mut changed = genuine.clone();
        changed.report[at] ^= 1 << (at % 8);
        assert!(changed.verify(NOW).is_err(), "byte {at}");
        changed.report.truncate(at);
        assert_refused(&changed, "cut short");
    }
}

#[test]
fn the_certificate_must_be_for_this_chip_and_firmware() {
    for at in [0x180, 0x181, 0x186, 0x187] {
        assert_refused(&made(|it| it.body[at] += 1), "not for the report's firmware");
    }
    assert_refused(&made(|it| it.body[0x1df] = 0), "another chip's");
    assert_refused(&made(|it| it.body[0x48] = 4), "no VLEK certificate");
    let masked = made(|it| it.body[0x1a0..0x1e0].fill(0)).verify(NOW).unwrap();
    assert_eq!(masked.hardware, Some("c1".repeat(64)));
}

#[test]
fn a_foreign_root_and_a_broken_chain_are_refused() {
    let foreign = |it: &mut Amd| {
        it.ark = Authority::root("ARK-Genoa", Key::p256());
        it.ask = it.ark.issue_ca("Test ASK", 2, it.ask.key.clone());
    };
    assert_refused(&made(foreign), "not AMD's root");
    assert_refused(
        &made(|it| it.ask = it.ark.issue_ca("Test ASK", 2, Key::p256())),
        "not signed by",
    );
    assert_refused(&made(|it| it.ask = it.ark.clone()), "that signed \"Test VEK\" is not given");
    assert!(matches!(made(|_| {}).verify(NOW + DAY * 7301), Err(Refusal::Expired(_))));
}

#[test]
fn a_list_counts_when_it_is_given_or_the_policy_requires_it() {
    let amd = Amd::new("Milan", 2, false);
    trust(&amd.ark);
    let listed = |crl: Vec<u8>| with(&amd, &[&crl, amd.chain().as_bytes()]);
    assert_refused(&listed(amd.ark.crl(NOW, &[amd.ask.serial])), "\"Test ASK\" is revoked");
    assert_refused(&listed(amd.ark.crl(NOW - LIFETIME, &[])), "expired");
    assert_refused(
        &listed(Authority::root("Test ARK", Key::p256()).crl(NOW, &[])),
        "not signed by a CA",
    );
    let require =
        |evidence: Evidence| verdict(&evidence.verify(NOW).unwrap(), "PINNED require_crl = true");
    assert_eq!(require(listed(amd.ark.crl(NOW, &[9]))), "");
    assert_eq!(require(listed(amd.ask.crl(NOW, &[]))), "crl_checked is false, wants true");
    assert_eq!(require(made(|_| {})), "crl_checked is false, wants true");
}

#[test]
fn a_policy_judges_debug_migration_level_and_each_part_of_the_firmware() {
    let claims = |at: usize, bit: u8| made(|it| it.body[at] ^= bit).verify(NOW).unwrap();
    assert_eq!(verdict(&claims(0x0a, 8), "PINNED"), "debug is true, wants false");
    assert_eq!(verdict(&claims(0x0a, 4), "PINNED"), "a risk is migration, wants none");
    let plain = claims(0, 0);
    for at in [0x30, 0x90, 0xc0] {
        assert_ne!(claims(at, 1).identity, plain.identity);
    }
    assert_eq!(verdict(&plain, "PINNED min_tcb = { snp = 4, ucode = 200 }"), "");
    assert_eq!(
        verdict(&plain, "PINNED min_tcb = { tee = 4 }"),
        "firmware is bl 2, tee 3, snp 4, ucode 200, wants at least bl 0, tee 4, snp 0, ucode 0"
    );
}

#[test]
fn an_update_under_a_running_guest_does_not_hide_the_firmware_that_launched_it() {
    let least = "PINNED min_tcb = { bl = 2, tee = 3, snp = 4, ucode = 200 }";
    for at in [0x1f0, 0x1f1, 0x1f6, 0x1f7] {
        let updated = made(|it| it.body[at] -= 1).verify(NOW).unwrap();
        assert!(verdict(&updated, least).starts_with("firmware is"), "byte {at:#x}");
        // Only the reported versions are certified, so newer ones at the launch count for nothing.
        let newer = made(|it| it.body[at] += 1).verify(NOW).unwrap();
        assert_eq!(newer.firmware.unwrap().to_string(), "bl 2, tee 3, snp 4, ucode 200");
    }
}
