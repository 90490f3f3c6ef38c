//! `phoenix doctor --selftest`: takes a platform through all that Phoenix asks of it.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Instant;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use channel::{Credential, PlatformAttester};
use clock::Clock;
use manifest::{Manifest, Role};
use platform::Choice;
use secret::{Digest, Key};
use serde::Serialize;
use serde_json::{Map, Value};
use tee::{Claims, Evidence, Platform, PlatformKind, Policy, ReportData, Rule};

use super::Check;

/// What someone who has no such machine needs to know of this one. It holds no secret.
#[derive(Default, Serialize)]
pub(super) struct Selftest {
    version: &'static str,
    kernel: String,
    pub(super) passed: bool,
    #[serde(skip)]
    pub(super) checks: Vec<Check>,
    #[serde(skip)]
    pub(super) warnings: Vec<String>,
    evidence_ms: Option<u128>,
    claims: Map<String, Value>,
    /// As `phoenix evidence verify` reads it.
    evidence: Option<String>,
}

/// Evidence and seals under this name pass for no member's.
const NAME: &str = "selftest";

impl Selftest {
    pub(super) async fn run(choice: &Choice) -> Self {
        let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
        let mut test = Self { version: env!("CARGO_PKG_VERSION"), kernel, ..Self::default() };
        let has_finished = test.steps(choice).await.is_some();
        test.passed = has_finished && test.checks.iter().all(|check| check.ok);
        test
    }

    /// Ends early only where a later step needs what has failed.
    async fn steps(&mut self, choice: &Choice) -> Option<()> {
        let build = conclave::identity(&Manifest::edge()).map_err(text);
        let opened = build.and_then(|edge| {
            // No conclave has this build, so no policy for one accepts the channel's proofs below.
            let build = Digest::of_parts("phoenix selftest 1", &[&edge.0]);
            Ok((build, choice.open(build).map_err(text)?))
        });
        let (build, platform) = self.note("platform", opened, "opens")?;
        let began = Instant::now();
        let (evidence, claims) =
            self.note("fresh", fresh(&*platform), "evidence verifies, and holds a new nonce")?;
        self.evidence_ms = Some(began.elapsed().as_millis());
        self.evidence = Some(STANDARD.encode(evidence.to_file()));
        let fields = crate::commands::evidence::fields(&claims).into_iter();
        self.claims = fields.map(|(key, value)| (key.into(), value)).collect();
        self.warnings = claims.warnings();

        self.note("changed", changed(&*platform, &evidence), "one changed bit in it is refused");
        let other = choice.open(Digest::of(&build.0)).map_err(text);
        let other = self.note("again", other, "the platform opens for another build")?;
        let policy = Policy { conclave: vec![Rule::pinning(&claims)], ..Policy::default() };
        let judged = judge(&policy, &*platform, &*other);
        self.note("policy", judged, "one that pins this build accepts it, and refuses the other");
        let joined = handshake(&platform, &policy).await;
        self.note("channel", joined, "both ends of an attested channel accept each other");
        if platform.kind() == PlatformKind::Tdx {
            self.warnings.push("tdx has no sealing key, so nothing was sealed".into());
        } else {
            let anew = choice.open(build).map_err(text);
            let sealed = anew.and_then(|anew| seal(&*platform, &*anew, &*other));
            self.note(
                "seal",
                sealed,
                "it opens with a new key from the platform, and for no other",
            );
        }
        Some(())
    }

    fn note<T>(&mut self, name: &str, outcome: Result<T, String>, if_ok: &str) -> Option<T> {
        self.checks.push(Check::new(name, outcome.as_ref().map(drop).map_err(text), if_ok));
        outcome.ok()
    }
}

fn fresh(platform: &dyn Platform) -> Result<(Evidence, Claims), String> {
    let data = ReportData::new(NAME, &Digest(secret::random()));
    let evidence = platform.evidence(&data).map_err(text)?;
    let claims = evidence.verify(Clock::host().now()).map_err(text)?;
    expect(claims.report_data == data, "the evidence does not hold the nonce")?;
    Ok((evidence, claims))
}

/// A quote may have bytes that nothing signs. The first in which two differ is not one of them.
fn changed(platform: &dyn Platform, evidence: &Evidence) -> Result<(), String> {
    let (other, mut changed) = (fresh(platform)?.0, evidence.clone());
    let mut pairs = changed.report.iter_mut().zip(&other.report);
    *pairs.find(|(one, other)| **one != **other).ok_or("two nonces gave one report")?.0 ^= 1;
    expect(changed.verify(Clock::host().now()).is_err(), "evidence with a changed bit verifies")
}

fn judge(policy: &Policy, own: &dyn Platform, other: &dyn Platform) -> Result<(), String> {
    let now = Clock::host().now();
    policy.check_conclave(&fresh(own)?.1, now).map_err(text)?;
    expect(policy.check_conclave(&fresh(other)?.1, now).is_err(), "it accepts another build")
}

async fn handshake(platform: &Arc<dyn Platform>, policy: &Policy) -> Result<(), String> {
    let own = |role| Credential::attested(PlatformAttester::new(platform.clone(), role), None);
    let (edge, keyserver) = (own(Role::Edge), own(Role::Keyserver));
    let ((near, far), clock) = (tokio::io::duplex(1 << 20), Clock::host());
    let (dialled, accepted) = tokio::join!(
        channel::dial_keyserver(near, &edge, policy, &clock),
        channel::accept_edge(far, &keyserver, policy, &clock),
    );
    dialled.and(accepted).map(drop).map_err(text)
}

/// `anew` is the same build, opened a second time as after a restart.
fn seal(own: &dyn Platform, anew: &dyn Platform, other: &dyn Platform) -> Result<(), String> {
    let key = |platform: &dyn Platform, role| -> Result<Key, String> {
        let key = platform.sealing_key(role).map_err(text)?;
        key.ok_or("the platform gave no sealing key; the log says why".into())
    };
    let secret: [u8; 32] = secret::random();
    let sealed = tee::seal(&key(own, NAME)?, NAME, &secret);
    let opened = tee::unseal(&key(anew, NAME)?, NAME, &sealed).map_err(text)?;
    expect(opened.expose() == secret, "the seal opened to other bytes")?;
    expect(tee::unseal(&key(other, NAME)?, NAME, &sealed).is_err(), "another build opens it")?;
    expect(tee::unseal(&key(own, "other")?, NAME, &sealed).is_err(), "another role opens it")
}

fn expect(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

fn text(cause: impl Display) -> String {
    cause.to_string()
}

#[cfg(test)]
mod tests {
    use tee::{PlatformError, Sim};

    use super::*;

    /// Gives its first evidence for every nonce, and one sealing key to every role.
    #[derive(Debug)]
    struct Stuck(Evidence, Key);

    impl Platform for Stuck {
        fn kind(&self) -> PlatformKind {
            PlatformKind::Sim
        }

        fn evidence(&self, _: &ReportData) -> Result<Evidence, PlatformError> {
            Ok(self.0.clone())
        }

        fn sealing_key(&self, _: &str) -> Result<Option<Key>, PlatformError> {
            Ok(Some(self.1.clone()))
        }

        fn signers_sealing_key(&self, _: &str) -> Result<Option<Key>, PlatformError> {
            Ok(None)
        }
    }

    #[test]
    fn a_faulty_platform_fails_the_step_that_is_for_its_fault() {
        let [sound, other] = [b"a", b"b"].map(|it| Sim::new(Key::generate(), Digest::of(it)));
        let (evidence, claims) = fresh(&sound).unwrap();
        // Changing the same bit again mends it.
        let mut broken = evidence.clone();
        broken.report[0] ^= 1;
        assert_eq!(changed(&sound, &broken).unwrap_err(), "evidence with a changed bit verifies");
        let stuck = Stuck(evidence, Key::generate());
        assert_eq!(fresh(&stuck).unwrap_err(), "the evidence does not hold the nonce");
        assert_eq!(seal(&stuck, &stuck, &other).unwrap_err(), "another role opens it");
        assert_eq!(seal(&sound, &sound, &sound).unwrap_err(), "another build opens it");
        assert!(seal(&sound, &other, &other).unwrap_err().contains("another build or machine"));
        let policy = Policy { conclave: vec![Rule::pinning(&claims)], ..Policy::default() };
        assert_eq!(judge(&policy, &sound, &sound).unwrap_err(), "it accepts another build");
    }
}
