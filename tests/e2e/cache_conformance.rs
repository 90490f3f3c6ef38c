//! Mark Nottingham's http-cache-tests, through the real binary with no rules.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use crate::harness::Setup;

/// Its kind, its name, and why it failed, which includes a failed test that it depends on.
type Verdict = (String, String, Option<String>);

#[test]
fn http_cache_tests_passes_145_required_and_70_optimal_cases() {
    let Some(mut node) = fixtures::tool("node") else { return };
    let suite = fixtures::tools_folder().join("node_modules/http-cache-tests");
    if !suite.exists() {
        // The package has no program, so this finds none and reports the skip.
        fixtures::tool("http-cache-tests");
        return;
    }
    let driver = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/cache_conformance.mjs");
    node.args(["--no-warnings", driver]).arg(suite).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut node = node.spawn().unwrap();
    let mut lines = BufReader::new(node.stdout.take().unwrap()).lines().map(Result::unwrap);

    let port = lines.next().expect("the origin's port");
    let site = format!("[[site]]\ndomains = 'localhost'\norigin = 'http://127.0.0.1:{port}'\n");
    let phoenix = Setup::new().up(&site);
    writeln!(
        node.stdin.as_ref().unwrap(),
        "{}",
        serde_json::json!([phoenix.url(""), phoenix.ca()])
    )
    .unwrap();
    let verdicts: Vec<Verdict> = serde_json::from_str(&lines.last().expect("a report")).unwrap();
    assert!(node.wait().unwrap().success());

    let tally = |wanted: &str| {
        let of_kind: Vec<_> = verdicts.iter().filter(|(kind, ..)| kind == wanted).collect();
        let missed = of_kind.iter().filter_map(|(_, name, why)| Some((name, why.as_ref()?)));
        let missed = missed.inspect(|(name, why)| println!("{wanted} {name}: {why}")).count();
        println!("{wanted}: {} of {}", of_kind.len() - missed, of_kind.len());
        (of_kind.len() - missed, of_kind.len())
    };
    let (required, optimal) = (tally("required"), tally("optimal"));
    assert_eq!((required.1, optimal.1), (157, 86), "another version of the suite is installed");
    assert!(required.0 >= 145 && optimal.0 >= 70);
}
