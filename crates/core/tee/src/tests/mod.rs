//! The verifiers, on evidence under test roots and, in `real`, on evidence from hardware.

mod amd;
mod intel;
mod real;
mod tpm;

use std::path::Path;

use notation::ConfigFile;
use testbed::NOW;

use crate::{Claims, Endorsements, Evidence, PlatformKind, Policy};

const DATA: [u8; 64] = [0xda; 64];

#[allow(clippy::disallowed_methods)]
fn trust(root: &testbed::Authority) {
    crate::trust_test_root(&root.der);
}

fn endorsements(files: &[&[u8]]) -> Vec<u8> {
    let mut all = Endorsements::default();
    files.iter().for_each(|file| all.add(file).unwrap());
    all.encode()
}

#[track_caller]
fn assert_refused(evidence: &Evidence, cause: &str) {
    let refusal = evidence.verify(NOW).expect_err(cause).to_string();
    assert!(refusal.contains(cause), "{cause:?} is not in {refusal:?}");
}

/// The verdict of an entry with these lines: the refusal, or nothing.
fn verdict(claims: &Claims, lines: &str) -> String {
    let lines = lines.replace("PINNED", &format!("identity = '{}'\n", claims.identity));
    let text = format!("[[conclave]]\nplatform = '{}'\n{lines}", claims.platform);
    let policy: Policy =
        ConfigFile::new(Path::new("policy.toml"), text.as_bytes()).parse().unwrap();
    let refusal = policy.check_conclave(claims, NOW).err().map(|it| it.to_string());
    refusal.unwrap_or_default().replace("but the policy's [[conclave]] ", "")
}
