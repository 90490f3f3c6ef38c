use std::sync::atomic::Ordering;

use fixtures::Swtpm;
use testbed::{Authority, Intel};

use super::guest::Chip;
use super::*;
use crate::tpm::{EMPTY_PASSWORD, Link};

#[test]
fn concurrent_requests_each_get_their_own_report_data() {
    for guest in [Guest::intel(3), Guest::intel(5), Guest::amd("Turin", 5, false)] {
        let platform = Machine::new(guest).open().unwrap();
        std::thread::scope(|scope| {
            for data in (0..8).map(|byte| ReportData([byte; 64])) {
                let platform = &platform;
                let signed =
                    move || platform.evidence(&data).unwrap().verify(NOW).unwrap().report_data;
                scope.spawn(move || assert_eq!(signed(), data));
            }
        });
    }
}

#[test]
fn a_mock_under_a_root_of_its_own_does_not_pass_as_hardware() {
    let root = Authority::root("Intel SGX Root CA", testbed::Key::p256());
    let machine = Machine::new(Guest::on(Chip::Intel(Intel::under(root, 4))));
    assert_fails(machine.open(), "not Intel's root");
}

#[test]
fn a_request_that_was_meddled_with_fails_and_leaves_no_entry() {
    let machine = Machine::new(Guest::intel(4));
    assert_fails(machine.open_with("kind = 'snp'", b""), "come from tdx_guest");
    let platform = machine.open().unwrap();
    machine.guest.meddled.store(true, Ordering::Relaxed);
    assert_fails(platform.evidence(&DATA), "another process changed");
    assert!(machine.guest.entries.lock().is_empty());
}

#[test]
fn the_executable_and_manifest_are_part_of_the_identity_and_cannot_be_relabelled() {
    let machine = Machine::new(Guest::intel(4));
    let [one, two] = [b"one", b"two"].map(|build| machine.open_with("pcs = 'URL'", build).unwrap());
    assert_ne!(machine.claims(&one).identity, machine.claims(&two).identity);
    let evidence = two.evidence(&DATA).unwrap();
    let relabelled = |change: fn(&mut tee::Build)| {
        let mut evidence = evidence.clone();
        evidence.build.as_mut().map(change);
        evidence.verify(NOW)
    };
    assert_fails(relabelled(|it| it.digest = Digest::of(b"one")), "another build or request");
    assert_fails(relabelled(|it| it.report_data.0[0] ^= 1), "another build or request");
}

#[test]
fn snps_sealing_key_follows_role_measurement_debug_mode_and_firmware() {
    let key = |role, at: usize, bit: u8| {
        let machine = Machine::new(Guest::amd("Milan", 3, false));
        machine.guest.with_amd(|it| it.body[at] ^= bit);
        machine.open().unwrap().sealing_key(role).unwrap().unwrap()
    };
    let first = key("keyserver", 0, 0);
    assert_eq!(first, key("keyserver", 0, 0));
    assert_ne!(first, key("edge", 0, 0));
    for (at, bit) in [(0x90, 1), (0x0a, 8), (0x1f7, 1)] {
        assert_ne!(first, key("keyserver", at, bit), "byte {at:#x}");
    }
    // Under a paravisor there is still a report and a key.
    key("keyserver", 0x30, 1);
}

#[test]
fn sgx_seals_to_the_enclave_and_tdx_not_at_all() {
    let key = |version, bit: u8| {
        let machine = Machine::new(Guest::intel(version));
        machine.guest.with_intel(|it| it.body[64] ^= bit);
        machine.open().unwrap().sealing_key("keyserver").unwrap()
    };
    assert_eq!(key(3, 0), key(3, 0));
    assert_ne!(key(3, 0), key(3, 1));
    assert_eq!(key(4, 0), None);
}

#[test]
fn sgx_also_seals_to_the_signer_and_role_whatever_the_enclave() {
    let key = |role, at: usize| {
        let machine = Machine::new(Guest::intel(3));
        machine.guest.with_intel(|it| it.body[at] ^= 1);
        machine.open().unwrap().signers_sealing_key(role).unwrap().unwrap()
    };
    assert_eq!(key("keyserver", 64), key("keyserver", 65));
    assert_ne!(key("keyserver", 64), key("keyserver", 128));
    assert_ne!(key("keyserver", 64), key("edge", 64));
}

#[test]
fn a_tpm_keeps_its_keys_over_a_reboot_and_its_pcrs_decide_identity_and_seal() {
    let machine = Machine::new(Guest::intel(4));
    let observe = |tpm: &Swtpm| {
        let table = format!("kind = 'tpm'\ndevice = {:?}", tpm.socket());
        let platform = machine.open_with(&table, b"").unwrap();
        let claims = machine.claims(&platform);
        assert_eq!(claims.report_data, DATA);
        (claims.root, claims.identity, platform.sealing_key("keyserver").unwrap().unwrap())
    };
    let extend = |tpm: &Swtpm, pcr: u8| {
        let digests = [&[0, 0, 0, 1, 0, 0x0b][..], &[7; 32]].concat();
        let mut link = Link::open(&tpm.socket()).unwrap();
        link.call(("PCR_Extend", 0x182), &[0, 0, 0, pcr], EMPTY_PASSWORD, &digests).unwrap();
    };
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let Some(tpm) = Swtpm::start(folders[0].path()) else { return };
    let first = observe(&tpm);
    extend(&tpm, 10);
    assert_eq!(observe(&tpm), first);
    extend(&tpm, 9);
    let moved = observe(&tpm);
    assert!(moved.0 == first.0 && moved.1 != first.1 && moved.2 != first.2);
    drop(tpm);
    assert_eq!(observe(&Swtpm::start(folders[0].path()).unwrap()), first);
    let other = observe(&Swtpm::start(folders[1].path()).unwrap());
    assert!(other.0 != first.0 && other.1 == first.1 && other.2 != first.2);
}

#[test]
fn an_ordinary_file_is_not_taken_for_a_tpm() {
    let machine = Machine::new(Guest::intel(4));
    let path = machine.folder.path().join("notes");
    std::fs::write(&path, "kept").unwrap();
    assert_fails(
        machine.open_with(&format!("kind = 'tpm'\ndevice = {path:?}"), b""),
        "neither a device",
    );
    assert_eq!(std::fs::read(&path).unwrap(), b"kept");
}

#[test]
fn a_hypervisors_table_changed_or_cut_anywhere_does_not_panic() {
    let guest = Guest::intel(4);
    guest.supply(&[b"first", b"second"]);
    let table = guest.auxblob.lock().clone();
    assert_eq!(crate::tsm::certificates(&table).unwrap(), [&b"first"[..], b"second"]);
    for at in 0..table.len() {
        let mut changed = table.clone();
        changed[at] = 0xff;
        _ = crate::tsm::certificates(&changed);
        assert!(crate::tsm::certificates(&table[..at]).is_err());
    }
}
