//! `phoenix doctor --selftest`, and `phoenix manual`.

use std::fs;

use fixtures::Swtpm;
use serde_json::Value;

use crate::harness::{Setup, assert_contains};

const STEPS: [&str; 7] = ["platform", "fresh", "changed", "again", "policy", "channel", "seal"];

/// The report, and the names of the steps that passed.
fn report(setup: &Setup, file: &str) -> (Value, Vec<String>) {
    let report: Value = serde_json::from_slice(&fs::read(setup.path(file)).unwrap()).unwrap();
    let passed = report["checks"].as_array().unwrap().iter().filter(|check| check["ok"] == true);
    let names = passed.map(|check| check["name"].as_str().unwrap().to_owned());
    let steps = names.filter(|name| STEPS.contains(&name.as_str())).collect();
    (report, steps)
}

#[test]
fn on_a_tpm_every_step_passes_and_the_reports_evidence_verifies_elsewhere() {
    let setup = Setup::new().edge("platform = { kind = 'tpm', device = 'tpm.sock' }");
    let arguments = ["doctor", "phoenix.toml", "--selftest", "--report", "report.json"];
    let error = setup.write_config("").run(&arguments).failure(1);
    assert_contains(&error, "tpm fails the self-test");
    let (failed, steps) = report(&setup, "report.json");
    assert_eq!((&failed["selftest"]["passed"], steps), (&Value::Bool(false), vec![]));
    assert_contains(&failed["checks"].to_string(), "tpm.sock: No such file");
    assert_contains(&setup.run(&["evidence", "verify", "report.json"]).failure(1), "ended before");

    let Some(_tpm) = Swtpm::start(&setup.path("")) else { return };
    assert_contains(&setup.run(&arguments).success(), "does not hide memory");
    let (report, steps) = report(&setup, "report.json");
    assert!(steps == STEPS && report["selftest"]["passed"] == true, "{report}");
    setup.write("evidence", report["selftest"]["evidence"].as_str().unwrap());
    let shown = setup.run(&["evidence", "verify", "evidence", "--write-policy", "p"]).success();
    let identity = report["selftest"]["claims"]["identity"].as_str().unwrap();
    assert_contains(&shown, identity);

    // As an editor saves it, and with a claim that the evidence does not make.
    let edited = format!("\u{feff}{report:#}").replace('\n', "\r\n").replace(identity, "0");
    setup.write("edited.json", edited);
    for file in ["report.json", "edited.json"] {
        assert_eq!(setup.run(&["evidence", "verify", file, "--policy", "p"]).success(), shown);
    }
    for (text, cause) in [("{}", "no report of a self-test"), ("{\n\"a\": 1,}", "line 2")] {
        setup.write("other.json", text);
        assert_contains(&setup.run(&["evidence", "verify", "other.json"]).failure(1), cause);
    }
}

#[test]
fn under_sim_it_passes_and_says_that_this_is_no_protection() {
    let setup = Setup::new().edge("platform = 'sim'");
    let printed = setup.write_config("").run(&["doctor", "phoenix.toml", "--selftest", "--json"]);
    let (report, steps) = report(&setup, "phoenix-selftest.json");
    assert_eq!(serde_json::from_str::<Value>(&printed.success()).unwrap(), report);
    assert!(steps == STEPS && report["platform"] == "sim", "{report}");
    assert_contains(&report["notes"].to_string(), "no protection");
    setup.run(&["doctor", "--report", "alone.json"]).failure(2);
}

#[test]
fn it_takes_a_provisioners_platform_and_does_not_pass_for_want_of_a_tee() {
    let setup = Setup::new();
    setup.write("p.toml", "provisioner.platform = { kind = 'tpm', device = 'tpm.sock' }");
    assert_contains(&setup.run(&["doctor", "p.toml", "--selftest"]).failure(1), "tpm fails");
    // With a TEE, this machine cannot show the rest.
    if platform::Settings::default().for_one_machine() == tee::PlatformKind::Sim {
        assert_contains(&setup.run(&["doctor", "--selftest"]).failure(1), "no TEE was found");
        let (report, steps) = report(&setup, "phoenix-selftest.json");
        assert!(steps == STEPS && report["selftest"]["passed"] == false, "{report}");
    }
}

#[test]
fn each_command_but_the_internal_ones_has_a_man_page() {
    let setup = Setup::new();
    setup.run(&["manual", "--out", "man1"]).success();
    let page = |name| fs::read_to_string(setup.path("man1").join(name));
    assert_contains(&page("phoenix-doctor.1").unwrap(), r"\-\-selftest");
    assert_contains(&page("phoenix-site-purge.1").unwrap(), r"\-\-prefix");
    assert!(page("phoenix.1").is_ok() && page("phoenix-internal.1").is_err());
}
