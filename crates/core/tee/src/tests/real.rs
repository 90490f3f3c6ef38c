//! Evidence that real hardware made, from ../shared, against the fields that are recorded with it.

use std::fs;

use clock::Time;
use serde_json::{Value, json};
use testbed::DAY;

use super::*;
use crate::{Refusal, Rule};

struct Set {
    name: String,
    evidence: Evidence,
    expected: Value,
    at: Time,
}

fn sets() -> Vec<Set> {
    let Some(folder) = fixtures::shared("data/evidence") else { return Vec::new() };
    let read = |folder: std::path::PathBuf| {
        let file = |name: &str| fs::read(folder.join(name)).ok();
        let expected: Value = serde_json::from_slice(&file("expected.json")?).unwrap();
        let mut evidence = Evidence::from_file(&file("quote.bin").or(file("report.bin"))?).unwrap();
        evidence.collateral = match (file("ask.pem"), file("vek.pem"), file("ark.pem")) {
            (Some(ask), Some(vek), Some(ark)) => endorsements(&[&ask, &vek, &ark]),
            _ => file("collateral.json").unwrap_or_default(),
        };
        let at = Time::from_secs(expected["verify_at_unix"].as_u64().unwrap_or(0));
        Some(Set { name: folder.file_name()?.to_str()?.into(), evidence, expected, at })
    };
    let sets: Vec<_> =
        fs::read_dir(folder).unwrap().filter_map(|it| read(it.unwrap().path())).collect();
    assert!(sets.len() >= 23);
    sets
}

fn genuine() -> impl Iterator<Item = Set> {
    sets().into_iter().filter(|set| set.refusal().is_none())
}

impl Set {
    fn refusal(&self) -> Option<&'static str> {
        if self.name.contains("nopck") {
            Some("no PCK certificate chain")
        } else if self.name.contains("nocrl") {
            Some("lacks a revocation list")
        } else {
            (self.expected["platform_status"] == "NO MATCHING LEVEL").then_some("no TCB level")
        }
    }

    fn time(&self, key: &str) -> Time {
        self.expected[key].as_str().unwrap().replace("+00:00", "Z").parse().unwrap()
    }
}

#[test]
fn each_set_gives_its_fields_or_is_refused_for_its_reason() {
    for set in sets() {
        let (Set { name, expected, .. }, verified) = (&set, set.evidence.verify(set.at));
        if let Some(cause) = set.refusal() {
            let refusal = verified.expect_err(name).to_string();
            assert!(refusal.contains(cause), "{name}: {refusal}");
            continue;
        }
        let claims = verified.unwrap_or_else(|refusal| panic!("{name}: {refusal}"));
        assert!(name.starts_with(&claims.platform.to_string()));
        let recorded = claims.details.iter().filter(|(key, _)| expected.get(key).is_some());
        assert!(
            recorded.inspect(|(key, it)| assert_eq!(*it, expected[key], "{name}: {key}")).count()
                >= 8
        );
        let measurement =
            ["mr_enclave", "mr_td", "measurement"].iter().find_map(|it| expected.get(it));
        assert_eq!(measurement, Some(&json!(hex::encode(&claims.measurement))), "{name}");
        assert_eq!(expected["report_data"], hex::encode(claims.report_data.0), "{name}");
        assert_eq!(expected["debug"], claims.debug, "{name}");
        assert_eq!(expected["platform_status"], json!(claims.tcb), "{name}");
        assert_eq!(claims.expires, Some(set.time("valid_until")), "{name}");
        for advisory in expected["advisories"].as_array().into_iter().flatten() {
            assert!(claims.advisories.iter().any(|it| it == advisory), "{name}: {advisory}");
        }
        let passes = !claims.debug && expected["platform_status"] != "OutOfDate";
        assert_eq!(claims.check_without_policy().is_ok(), passes, "{name}");

        let pinned = Policy { conclave: vec![Rule::pinning(&claims)], ..Policy::default() };
        let written: Policy = toml::from_str(&toml::to_string(&pinned).unwrap()).unwrap();
        assert_eq!(written.check_conclave(&claims, set.at), Ok(()), "{name}");
    }
}

#[test]
fn no_set_passes_outside_its_dates() {
    for set in genuine() {
        let (early, late) = (set.time("valid_from") - DAY, set.time("valid_until"));
        assert_eq!(set.evidence.verify(late), Err(Refusal::Expired(late)), "{}", set.name);
        assert!(matches!(set.evidence.verify(early), Err(Refusal::NotYetValid(_))), "{}", set.name);
    }
}

#[test]
fn no_set_passes_with_a_changed_bit() {
    for (number, Set { name, evidence, at, .. }) in genuine().enumerate() {
        let signed = if evidence.platform == PlatformKind::Sgx { 432 } else { 632 };
        // The tests under a test root change every byte.
        for place in (number % 13..signed).step_by(13) {
            let mut changed = evidence.clone();
            changed.report[place] ^= 1 << (place % 8);
            assert!(changed.verify(at).is_err(), "{name}: byte {place}");
        }
    }
}

#[test]
fn no_report_passes_with_another_chips_chain() {
    let reports: Vec<_> =
        genuine().filter(|set| set.evidence.platform == PlatformKind::Snp).collect();
    for (one, other) in reports.iter().flat_map(|one| reports.iter().map(move |other| (one, other)))
    {
        let collateral = other.evidence.collateral.clone();
        let swapped = Evidence { collateral, ..one.evidence.clone() }.verify(other.at);
        assert_eq!(swapped.is_ok(), one.name == other.name, "{} with {}", one.name, other.name);
    }
}
