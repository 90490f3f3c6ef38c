use serde_json::json;
use testbed::{Authority, DAY, Intel, Key, LIFETIME};

use super::*;
use crate::{Refusal, Risk, TcbStatus};

fn made(version: u16, change: impl FnOnce(&mut Intel)) -> Evidence {
    let mut intel = Intel::new(version);
    trust(&intel.root);
    change(&mut intel);
    let platform = if version == 3 { PlatformKind::Sgx } else { PlatformKind::Tdx };
    Evidence::new(platform, intel.quote(&DATA), intel.collateral().to_string().into())
}

fn claims(version: u16, change: impl FnOnce(&mut Intel)) -> Claims {
    made(version, change).verify(NOW).unwrap()
}

#[test]
fn each_version_gives_its_claims_until_the_collateral_expires() {
    for (version, measurement) in [(3, vec![0xe1; 32]), (4, vec![0x7d; 48]), (5, vec![0x7d; 48])] {
        let (evidence, issued) = (made(version, |_| {}), NOW - DAY);
        let claims = evidence.verify(NOW).unwrap();
        assert_eq!((&claims.measurement, claims.report_data.0), (&measurement, DATA));
        assert_eq!(
            (claims.tcb, claims.expires),
            (Some(TcbStatus::UpToDate), Some(issued + LIFETIME))
        );
        assert_eq!(verdict(&claims, "PINNED"), "");
        assert_eq!(evidence.verify(issued + LIFETIME), Err(Refusal::Expired(issued + LIFETIME)));
        assert_eq!(evidence.verify(issued - DAY), Err(Refusal::NotYetValid(issued)));
    }
}

#[test]
fn each_table_and_list_expires_by_itself() {
    let mut intel = Intel::new(4);
    let (quote, fresh) = (intel.quote(&DATA), intel.collateral());
    trust(&intel.root);
    intel.issued = NOW - LIFETIME;
    for part in ["root_ca_crl", "pck_crl", "tcb_info", "qe_identity"] {
        let (mut mixed, old) = (fresh.clone(), intel.collateral());
        for key in [part.to_owned(), format!("{part}_signature")] {
            mixed[&key] = old[&key].clone();
        }
        let evidence = Evidence::new(PlatformKind::Tdx, quote.clone(), mixed.to_string().into());
        assert_eq!(evidence.verify(NOW), Err(Refusal::Expired(NOW)), "{part}");
    }
}

#[test]
fn a_changed_bit_anywhere_before_the_certificates_is_refused() {
    for version in 3..=5 {
        let genuine = made(version, |_| {});
        let end = genuine.report.windows(5).position(|it| it == b"-----").unwrap();
        // Without the sizes and types, where a change may only shift what is ignored.
        for at in 0..end - 6 {
            let mut changed = genuine.clone();
            changed.report[at] ^= 1 << (at % 8);
            assert!(changed.verify(NOW).is_err(), "version {version}, byte {at}");
        }
    }
}

#[test]
fn a_revoked_key_is_refused_at_each_level() {
    assert_refused(&made(3, |it| it.revoked = vec![it.pck.serial]), "\"Test PCK\" is revoked");
    assert_refused(&made(3, |it| it.revoked = vec![it.ca.serial]), "Processor CA\" is revoked");
    assert_refused(
        &made(3, |it| it.revoked = vec![it.table_signer.serial]),
        "Signing\" is revoked",
    );
    assert!(made(3, |it| it.revoked = vec![99]).verify(NOW).is_ok());
}

#[test]
fn one_cas_list_does_not_stand_in_for_the_others() {
    for (from, to) in [("root_ca_crl", "pck_crl"), ("pck_crl", "root_ca_crl")] {
        let mut evidence = made(3, |_| {});
        let mut collateral: serde_json::Value =
            serde_json::from_slice(&evidence.collateral).unwrap();
        collateral[to] = collateral[from].clone();
        evidence.collateral = collateral.to_string().into();
        assert_refused(&evidence, "another CA's");
    }
}

#[test]
fn a_foreign_root_and_a_swapped_chain_are_refused() {
    let foreign = || Authority::root("Intel SGX Root CA", Key::p256());
    assert_refused(&made(4, |it| *it = Intel::under(foreign(), 4)), "not Intel's root");
    assert_refused(&made(4, |it| it.ca = Intel::new(4).ca), "is not signed by its issuer");
    assert_refused(&made(4, |it| it.pck.key = Key::p256()), "is not the PCK's");
    assert_refused(&made(4, |it| it.table_signer.key = Key::p256()), "signature is not Intel's");
    let own_tables = |it: &mut Intel| {
        let other = Intel::under(foreign(), 4);
        it.table_chain = Some(other.table_signer.pem() + &other.root.pem());
        it.table_signer = other.table_signer;
    };
    assert_refused(&made(4, own_tables), "not Intel's root");
}

#[test]
fn a_processors_key_may_neither_rate_firmware_nor_issue_certificates() {
    let rates = |it: &mut Intel| {
        it.table_chain = Some(it.pck.pem() + &it.ca.pem() + &it.root.pem());
        it.table_signer = it.pck.clone();
    };
    assert_refused(&made(3, rates), "signer may not sign it");
    let issues = |it: &mut Intel| {
        it.ca.der = it.root.issue("Test PCK Processor CA", 2, it.ca.key.clone(), &[]).der
    };
    assert_refused(&made(3, issues), "may not issue it");
}

#[test]
fn only_intels_quoting_enclave_and_module_count() {
    for at in [16, 48, 128, 256] {
        assert_refused(&made(3, |it| it.qe_report[at] ^= 2), "the quoting enclave is not Intel's");
    }
    for at in [64, 112] {
        assert_refused(&made(4, |it| it.body[at] = 1), "the TDX module is not Intel's");
    }
    assert_refused(&made(4, |it| it.tcb_info["id"] = json!("SGX")), "collateral is not that of");
    assert_refused(&made(3, |it| it.tcb_info["fmspc"] = json!("00".repeat(6))), "FMSPC 00A067");
    assert_refused(&Evidence { platform: PlatformKind::Tdx, ..made(3, |_| {}) }, "labelled tdx");
}

#[test]
fn the_weakest_part_decides_the_rating() {
    let parts: [fn(&mut Intel, u8); 5] = [
        |it, version| it.qe_report[258] = version,
        |it, version| it.body[0] = version,
        |it, version| it.body[2] = version,
        |it, version| it.body[584] = version,
        |it, version| it.body[586] = version,
    ];
    for set in parts {
        let old = claims(5, |it| set(it, 4));
        assert_eq!(
            (old.tcb, &old.advisories[..]),
            (Some(TcbStatus::OutOfDate), &["TEST-SA-00003".into()][..])
        );
        assert_refused(&made(5, |it| set(it, 2)), "is revoked");
        assert_refused(&made(5, |it| set(it, 1)), "no TCB level");
    }
    for newer in ["/tcbLevels/0/tcb/pcesvn", "/tcbLevels/0/tcb/sgxtcbcomponents/15/svn"] {
        let raised = claims(3, |it| *it.tcb_info.pointer_mut(newer).unwrap() = json!(6));
        assert_eq!(raised.tcb, Some(TcbStatus::OutOfDate));
    }
}

#[test]
fn the_identity_covers_every_register_but_not_the_quotes_version() {
    let identity = claims(4, |_| {}).identity;
    assert_eq!(claims(5, |_| {}).identity, identity);
    for at in [136, 184, 328, 376, 424, 519, 600] {
        assert_ne!(claims(5, |it| it.body[at] ^= 1).identity, identity, "byte {at}");
    }
}

#[test]
fn debug_mode_and_weaker_settings_pass_only_where_named() {
    for debug in [claims(3, |it| it.body[48] |= 2), claims(4, |it| it.body[120] |= 1)] {
        assert_eq!(verdict(&debug, "PINNED"), "debug is true, wants false");
        assert_eq!(verdict(&debug, "PINNED debug = true"), "");
        assert!(debug.check_without_policy().is_err());
    }
    use Risk::*;
    for (at, bit, risk) in [
        (123, 0x20, Migration),
        (600, 1, ServiceTd),
        (123, 0x10, SeptVe),
        (124, 1, UnknownAttributes),
    ] {
        let risky = claims(5, |it| it.body[at] ^= bit);
        assert_eq!(verdict(&risky, "PINNED"), format!("a risk is {risk}, wants none"));
        assert_eq!(verdict(&risky, &format!("PINNED allow = '{risk}'")), "");
    }
}

#[test]
fn a_policy_judges_signer_product_version_advisories_and_hardware() {
    let old = claims(3, |it| it.qe_report[258] = 3);
    let signer = format!("tcb = 'OutOfDate'\nsigner = '{}'\n", "51".repeat(32));
    let judge = |lines: &str| verdict(&old, &format!("{signer}{lines}"));
    assert_eq!(judge("product = 7\nmin_version = 3\nadvisories = 'test-sa-00003'"), "");
    assert_eq!(judge("product = 8"), "product is 7, wants 8");
    assert_eq!(judge("product = 7\nmin_version = 4"), "version is 3, wants at least 4");
    assert_eq!(judge("product = 7\nadvisories = []"), "an advisory is TEST-SA-00003, wants none");
    assert_eq!(judge(&format!("product = 7\nhardware = '{}'", "1D".repeat(16))), "");
    assert!(judge("product = 7\nhardware = []").starts_with("hardware is 1d1d"));
    assert!(
        verdict(&old, &(signer.replace("51", "52") + "product = 7")).starts_with("signer is 51")
    );
    assert_eq!(verdict(&old, "PINNED"), "tcb is OutOfDate, wants UpToDate");
}

#[test]
fn a_file_may_be_binary_hexadecimal_or_base64_and_have_a_tail() {
    use base64::Engine;
    let whole = made(4, |_| {});
    let bare = Evidence { collateral: Vec::new(), ..whole.clone() };
    let base64 = base64::engine::general_purpose::STANDARD.encode(&bare.report);
    let hex = format!("\u{feff}0x{}\r\n", hex::encode(&bare.report));
    for file in [&bare.report, base64.as_bytes(), hex.as_bytes()] {
        assert_eq!(Evidence::from_file(file).as_ref(), Ok(&bare));
    }
    assert_eq!(Evidence::from_file(&whole.to_file()).as_ref(), Ok(&whole));
    let padded = Evidence { report: [&bare.report[..], &[7; 99]].concat(), ..whole };
    assert!(padded.verify(NOW).is_ok());
}
