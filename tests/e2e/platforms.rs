//! `up` on a software TPM, `evidence verify` and `doctor`.

use std::fs;

use fixtures::Swtpm;
use serde_json::Value;

use crate::harness::{Origin, Setup, assert_contains, site};

const ON_TPM: &str = "platform = { kind = 'tpm', device = 'tpm.sock' }";

fn verify(setup: &Setup, arguments: &[&str]) -> (Option<i32>, Value) {
    let finished = setup.run(&[&["evidence", "verify", "--json"], arguments].concat());
    (finished.code, serde_json::from_str(&finished.stdout).expect(&finished.stderr))
}

#[test]
fn up_serves_on_a_tpm_and_a_policy_from_its_evidence_refuses_another_build() {
    let setup = Setup::new().edge(&format!("{ON_TPM}\nevidence = true"));
    let origin = Origin::saying("measured");
    let Some(_tpm) = Swtpm::start(&setup.path("")) else { return };
    setup.write_config(&(site("localhost", &origin) + "[[site]]\ndomains = 'demo.test'"));
    // Loopback is as good as TLS only under sim.
    assert_contains(&setup.run(&["check", "phoenix.toml"]).failure(2), "allow_plain");
    let arguments = ["phoenix.toml", "--allow-plain-origin"];
    let mut phoenix = setup.up_with(&arguments);
    assert_eq!(phoenix.get("/").ok(), "measured");
    let demo = phoenix.visitor("demo.test").get("/").ok();
    assert!(demo.contains("is serving this page") && !demo.contains("<code>sim</code>"), "{demo}");
    assert_contains(&phoenix.stderr(), "platform tpm proves what was booted");
    assert!(!phoenix.stderr().contains("sim") && !phoenix.stderr().contains("no sealing key"));
    let visited = setup.run(&["verify", &phoenix.url("/"), "--policy", "state/policy.toml"]);
    assert_contains(&visited.stderr, "does not hide memory");
    assert_contains(&visited.success(), "platform  tpm");
    phoenix.stop();

    let file = "state/evidence/conclave";
    let (code, first) = verify(&setup, &[file]);
    assert_eq!((code, first["platform"].as_str()), (Some(1), Some("tpm")));
    assert_contains(first["refusal"].as_str().unwrap(), "passes only with a policy");
    assert_eq!(verify(&setup, &[file, "--write-policy", "pinned.toml"]).0, Some(0));
    assert_eq!(verify(&setup, &[file, "--policy", "pinned.toml"]).0, Some(0));
    setup.run(&["evidence", "verify", file, "--write-policy", "pinned.toml"]).failure(2);

    let upgraded = setup.clone().copy_binary("-newer");
    assert_eq!(upgraded.up_with(&arguments).get("/").ok(), "measured");
    let (code, second) = verify(&setup, &[file, "--policy", "pinned.toml"]);
    assert_eq!((code, &second["root"]), (Some(1), &first["root"]));
    assert_contains(second["refusal"].as_str().unwrap(), first["identity"].as_str().unwrap());
    assert_contains(&setup.run(&["doctor", "phoenix.toml"]).success(), "was made, and verifies");
}

#[test]
fn a_named_platform_that_is_missing_is_an_error_and_never_sim() {
    let setup = Setup::new().edge(ON_TPM);
    setup.write_config("");
    let error = setup.run(&["up", "phoenix.toml", "--state", "state"]).failure(1);
    assert_contains(&error, "tpm.sock: No such file");
    assert_eq!(setup.run(&["doctor", "phoenix.toml"]).code, Some(1));
}

#[test]
fn doctor_says_what_is_missing_and_what_has_never_met_hardware() {
    if platform::offers().iter().any(|offer| offer.present && offer.kind != tee::PlatformKind::Tpm)
    {
        return fixtures::skip("this machine has a TEE");
    }
    let setup = Setup::new();
    let text = setup.run(&["doctor"]).success();
    for part in
        ["there is no /dev/tdx_guest", "would run on sim", "no protection", "only against mocks"]
    {
        assert_contains(&text, part);
    }
    let report: Value = serde_json::from_str(&setup.run(&["doctor", "--json"]).success()).unwrap();
    assert_eq!(report["platform"], "sim");
    assert_eq!(fs::read_dir(setup.path("")).unwrap().count(), 0);
}

#[test]
fn the_binary_takes_no_test_root_for_a_vendors() {
    let (setup, intel, amd) =
        (Setup::new(), testbed::Intel::new(4), testbed::Amd::new("Milan", 2, false));
    setup.write("quote", intel.quote(&[0; 64])).write("json", intel.collateral().to_string());
    setup.write("report", amd.report(&[0; 64])).write("chain", amd.chain());
    for (arguments, cause) in [
        (&["quote", "--collateral", "json"][..], "not Intel's root"),
        (&["report", "--cert", "chain"], "not AMD's root"),
        (&["report"], "no VCEK certificate"),
        (&["chain"], "it is no SGX or TDX quote"),
    ] {
        let (code, report) = verify(&setup, arguments);
        assert_eq!((code, report["accepted"].as_bool()), (Some(1), Some(false)));
        assert_contains(report["refusal"].as_str().unwrap(), cause);
    }
    assert_contains(&setup.run(&["evidence", "verify", "absent"]).failure(2), "absent");
    assert_contains(
        &setup.run(&["evidence", "verify", "quote", "--cert", "chain"]).failure(2),
        "tdx",
    );
}

#[test]
fn real_evidence_gives_the_json_that_scripts_read() {
    let Some(sets) = fixtures::shared("data/evidence") else { return };
    let setup = Setup::new();
    for (set, arguments, measurement, code) in [
        ("tdx-v4-phala", "quote.bin --collateral collateral.json", "mr_td", 0),
        ("tdx-v4-trustee", "quote.bin --collateral collateral.json", "mr_td", 1),
        ("sgx-v3-phala", "quote.bin --collateral collateral.json", "mr_enclave", 0),
        (
            "snp-genoa-microsoft",
            "report.bin --cert ark.pem --cert vek.pem --cert ask.pem",
            "measurement",
            0,
        ),
        ("snp-milan-google", "report.bin --cert ask.pem --cert vek.pem", "measurement", 1),
    ] {
        for file in fs::read_dir(sets.join(set)).unwrap().flatten() {
            setup.write(file.file_name().to_str().unwrap(), fs::read(file.path()).unwrap());
        }
        let expected: Value =
            serde_json::from_slice(&fs::read(setup.path("expected.json")).unwrap()).unwrap();
        let mut arguments: Vec<_> = arguments.split(' ').collect();
        arguments.extend(["--at", expected["verify_at"].as_str().unwrap()]);
        let (status, report) = verify(&setup, &arguments);
        assert_eq!(
            (status, report["platform"].as_str()),
            (Some(code), Some(&set[..3])),
            "{report}"
        );
        assert_eq!(report["measurement"], expected[measurement]);
        assert_eq!(report["tcb_status"], expected["platform_status"]);
        assert_eq!(
            (&report["report_data"], &report["debug"]),
            (&expected["report_data"], &expected["debug"])
        );
        for flag in ["--write-policy", "--policy"] {
            assert_eq!(verify(&setup, &[&arguments[..], &[flag, set]].concat()).0, Some(0));
        }
    }
}
