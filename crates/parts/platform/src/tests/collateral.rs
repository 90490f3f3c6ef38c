use std::time::Duration;

use fixtures::eventually;
use testbed::{DAY, LIFETIME};

use super::*;

const DOWN: &str = "503 Service Unavailable";

fn machine() -> (Machine, impl Fn(Duration)) {
    let (clock, advance) = Clock::manual(NOW);
    (Machine { clock, ..Machine::new(Guest::intel(4)) }, advance)
}

#[test]
fn no_service_is_called_unless_the_config_names_it() {
    let (machine, _) = machine();
    assert_fails(machine.open_with("", b""), "takes `pcs` or `collateral`");
    let path = machine.folder.path().join("collateral.json");
    std::fs::write(&path, machine.guest.with_intel(|it| it.collateral()).to_string()).unwrap();
    machine.claims(&machine.open_with(&format!("collateral = {path:?}"), b"").unwrap());
    assert_eq!(machine.vendor.count(), 0);
}

#[test]
fn collateral_is_fetched_once_and_outlasts_a_restart_and_a_damaged_cache() {
    let (machine, _) = machine();
    for _ in 0..2 {
        machine.claims(&machine.open().unwrap());
        assert_eq!(machine.vendor.count(), 4);
    }
    std::fs::write(machine.folder.path().join("tdx"), b"\x01damaged").unwrap();
    machine.claims(&machine.open_with("pcs = 'URL'\nroot_crl = 'URL/root.der'", b"").unwrap());
    assert_eq!(machine.vendor.requests.lock()[7..], ["/root.der"]);
}

#[test]
fn a_day_later_it_is_refreshed_with_no_one_waiting() {
    let (machine, advance) = machine();
    let platform = machine.open().unwrap();
    let first = machine.claims(&platform).expires;
    advance(DAY);
    machine.guest.with_intel(|it| it.issued = NOW + DAY);
    assert_eq!(machine.claims(&platform).expires, first);
    let renewed = Some(NOW + DAY + LIFETIME);
    eventually("new collateral", || (machine.claims(&platform).expires == renewed).then_some(()));
    assert_eq!(machine.vendor.count(), 8);
}

#[test]
fn through_an_outage_the_cache_serves_until_it_expires_and_the_service_is_spared() {
    let (machine, advance) = machine();
    let platform = machine.open().unwrap();
    machine.vendor.fail(&[DOWN; 9]);
    advance(DAY * 28);
    machine.claims(&platform);
    eventually("three attempts", || (machine.vendor.count() == 7).then_some(()));

    advance(DAY);
    assert_fails(platform.evidence(&DATA), "503 Service Unavailable for /tdx/certification/v4/tcb");
    let asked = machine.vendor.count();
    assert_fails(platform.evidence(&DATA), "503");
    assert_eq!(machine.vendor.count(), asked);

    machine.vendor.faults.lock().clear();
    machine.guest.with_intel(|it| it.issued = NOW + DAY * 29);
    advance(Duration::from_secs(2));
    machine.claims(&platform);
}

#[test]
fn a_rate_limit_is_waited_out_if_it_is_short_and_obeyed_if_it_is_long() {
    let (machine, advance) = machine();
    machine.vendor.fail(&["429 Too Many Requests", DOWN]);
    let platform = machine.open().unwrap();
    assert_eq!(machine.vendor.count(), 6);

    advance(LIFETIME);
    machine.guest.with_intel(|it| it.issued = NOW + LIFETIME);
    machine.vendor.fail(&["429 Too Many Requests\r\nRetry-After: 600"]);
    assert_fails(platform.evidence(&DATA), "429");
    advance(Duration::from_secs(599));
    assert_fails(platform.evidence(&DATA), "429");
    assert_eq!(machine.vendor.count(), 7);
    advance(Duration::from_secs(1));
    machine.claims(&platform);
}

#[test]
fn a_service_that_hangs_or_talks_nonsense_gives_an_error_that_says_so() {
    let (machine, _) = machine();
    machine.vendor.fail(&["200 OK"]);
    assert_fails(machine.open(), "no signed tcbInfo");
    machine.vendor.fail(&["404 Not Found"]);
    assert_fails(machine.open(), "404 Not Found");
    machine.guest.with_intel(|it| it.revoked = vec![it.pck.serial]);
    assert_fails(machine.open(), "is revoked");
    machine.vendor.fail(&["hang"]);
    assert_fails(machine.open(), "did not answer in time");
}

#[test]
fn amds_service_gives_each_products_chain_and_list() {
    for (product, version) in [("Milan", 2), ("Genoa", 2), ("Genoa", 3), ("Turin", 5)] {
        let machine = Machine::new(Guest::amd(product, version, false));
        assert!(machine.claims(&machine.open().unwrap()).crl_checked, "{product}");
    }
    let cloud = Machine::new(Guest::amd("Milan", 3, true));
    assert_fails(cloud.open(), "no VLEK certificate");
    cloud.guest.supply(&[&cloud.guest.with_amd(|it| it.vek.der.clone())]);
    assert!(cloud.claims(&cloud.open().unwrap()).crl_checked);
}

#[test]
fn the_hypervisors_certificates_serve_with_no_service_or_while_it_is_down() {
    let machine = Machine::new(Guest::amd("Genoa", 3, false));
    assert_fails(machine.open_with("", b""), "takes `kds` or `cert`");
    let amd = machine.guest.with_amd(|it| it.clone());
    machine.guest.supply(&[&amd.ark.der, b"a cloud's own item", &amd.vek.der, &amd.ask.der]);
    machine.claims(&machine.open_with("", b"").unwrap());
    assert_eq!(machine.vendor.count(), 0);
    machine.vendor.fail(&[DOWN; 3]);
    assert!(!machine.claims(&machine.open().unwrap()).crl_checked);
}
