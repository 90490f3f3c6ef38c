//! Which provisioners and conclaves an owner trusts: `policy.toml`, and its copy in each site.

use clock::Time;
use notation::List;
use secret::{Digest, PublicKey};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use crate::rule::Mismatch;
use crate::{Claims, Refusal, Rule};

/// A peer passes if any entry for its kind accepts it.
///
/// An unknown key is an error in a signed site too: it may be a condition that this build would
/// otherwise skip.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    #[serde(
        default,
        deserialize_with = "provisioner_rules",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub provisioner: Vec<Rule>,
    #[serde(default, deserialize_with = "conclave_rules", skip_serializing_if = "Vec::is_empty")]
    pub conclave: Vec<Rule>,
}

impl Policy {
    /// Accepts one provisioner build and one conclave build under one `sim` root.
    pub fn sim(root: PublicKey, provisioner: Digest, conclave: Digest) -> Self {
        Self {
            provisioner: vec![Rule::sim(root, provisioner)],
            conclave: vec![Rule::sim(root, conclave)],
        }
    }

    /// `key` is the identity key that the provisioner proved.
    pub fn check_provisioner(
        &self,
        claims: &Claims,
        key: Option<PublicKey>,
        now: Time,
    ) -> Result<(), Refusal> {
        claims.check_current(now)?;
        check_any("provisioner", &self.provisioner, claims, key)
    }

    pub fn check_conclave(&self, claims: &Claims, now: Time) -> Result<(), Refusal> {
        claims.check_current(now)?;
        check_any("conclave", &self.conclave, claims, None)
    }

    /// For evidence in a file, which has no role and proves no identity key: passes if an entry of
    /// either kind accepts it, leaving `key` aside. It must never release a secret.
    pub fn check_file(&self, claims: &Claims) -> Result<(), Refusal> {
        let keyless = self.provisioner.iter().map(|rule| Rule { key: None, ..rule.clone() });
        let as_provisioner = check_any("provisioner", &keyless.collect::<Vec<_>>(), claims, None);
        match check_any("conclave", &self.conclave, claims, None) {
            Err(_) if as_provisioner.is_ok() => Ok(()),
            Err(Refusal::NoEntry(_)) if !self.provisioner.is_empty() => as_provisioner,
            as_conclave => as_conclave,
        }
    }
}

fn check_any(
    section: &'static str,
    rules: &[Rule],
    claims: &Claims,
    key: Option<PublicKey>,
) -> Result<(), Refusal> {
    let mut nearest: Option<Mismatch> = None;
    for rule in rules {
        let Err(mismatch) = rule.check(claims, key) else { return Ok(()) };
        if nearest.as_ref().is_none_or(|nearest| nearest.passed < mismatch.passed) {
            nearest = Some(mismatch);
        }
    }
    let Mismatch { field, found, wanted, .. } = nearest.ok_or(Refusal::NoEntry(section))?;
    Err(Refusal::Policy { section, field, found, wanted })
}

fn provisioner_rules<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Rule>, D::Error> {
    rules(from, "provisioner", Rule::flaw)
}

fn conclave_rules<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Rule>, D::Error> {
    rules(from, "conclave", |rule| {
        rule.flaw().or(rule.key.map(|_| "has `key`, which pins only provisioners"))
    })
}

fn rules<'de, D: Deserializer<'de>>(
    from: D,
    section: &str,
    flaw: fn(&Rule) -> Option<&'static str>,
) -> Result<Vec<Rule>, D::Error> {
    let rules = List::<Rule>::deserialize(from)?.0;
    match (1..).zip(&rules).find_map(|(number, rule)| Some((number, flaw(rule)?))) {
        Some((number, flaw)) => Err(Error::custom(format!("[[{section}]] entry {number} {flaw}"))),
        None => Ok(rules),
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use notation::{ConfigFile, Format};
    use secret::{Key, Signer};

    use super::*;
    use crate::{Platform, PlatformKind, Release, ReportData, Sim, TcbStatus};

    const NOW: Time = Time::from_secs(1000);

    fn accepted() -> (Policy, Claims) {
        let (root, build) = (Key::generate(), Digest::of(b"build"));
        let policy = Policy::sim(Sim::public_root(&root), build, build);
        let evidence = Sim::new(root, build).evidence(&ReportData([0; 64])).unwrap();
        (policy, evidence.verify(NOW).unwrap())
    }

    fn refused_field(policy: &Policy, claims: &Claims) -> Option<&'static str> {
        match policy.check_conclave(claims, NOW).err()? {
            Refusal::Policy { field, .. } => Some(field),
            other => panic!("{other}"),
        }
    }

    fn parse(text: &str) -> Result<Policy, String> {
        let text = text.replace("KEY", "ed25519:HASH").replace("HASH", &"9f".repeat(32));
        let file = ConfigFile::new(Path::new("policy.toml"), text.as_bytes());
        file.parse().map_err(|error| error.to_string())
    }

    #[test]
    fn a_refusal_names_the_field_what_it_was_and_what_was_wanted() {
        let (policy, claims) = accepted();
        let (wanted, identity) = (claims.identity, Digest::of(b"changed"));
        assert_eq!(
            policy.check_conclave(&Claims { identity, ..claims }, NOW).unwrap_err().to_string(),
            format!("identity is {identity}, but the policy's [[conclave]] wants {wanted}")
        );
    }

    #[test]
    fn sim_debug_and_old_firmware_pass_only_where_named() {
        let (mut policy, mut claims) = accepted();
        assert_eq!(refused_field(&policy, &claims), None);
        claims.debug = true;
        assert_eq!(refused_field(&policy, &claims), Some("debug"));
        policy.conclave[0].debug = true;
        assert_eq!(refused_field(&policy, &claims), None);
        policy.conclave[0].root = None;
        assert_eq!(refused_field(&policy, &claims), Some("root"));
        policy.conclave[0].platform = PlatformKind::Tdx;
        assert_eq!(refused_field(&policy, &claims), Some("platform"));
        (claims.platform, claims.root) = (PlatformKind::Tdx, None);
        claims.tcb = Some(TcbStatus::OutOfDate);
        assert_eq!(refused_field(&policy, &claims), Some("tcb"));
        policy.conclave[0].tcb.0.push(TcbStatus::OutOfDate);
        assert_eq!(refused_field(&policy, &claims), None);
    }

    #[test]
    fn any_entry_may_accept_and_the_nearest_explains_a_refusal() {
        let ((mut policy, claims), (foreign, _)) = (accepted(), accepted());
        assert_eq!(refused_field(&foreign, &claims), Some("root"));
        policy.conclave.insert(0, foreign.conclave[0].clone());
        assert_eq!(refused_field(&policy, &claims), None);
        assert_eq!(refused_field(&policy, &Claims { debug: true, ..claims }), Some("debug"));
    }

    #[test]
    fn a_release_key_accepts_its_builds_from_the_least_version_on() {
        let ((mut policy, claims), signer) = (accepted(), Signer::generate());
        policy.conclave[0].release_key = Some(signer.public_key());
        policy.conclave[0].min_version = Some(3);
        let released = |signer, version| {
            let release = Some(Release::sign(signer, &claims.identity, version));
            refused_field(&policy, &Claims { release, ..claims.clone() })
        };
        assert_eq!(released(&signer, 3), None);
        assert_eq!(released(&signer, 2), Some("version"));
        assert_eq!(released(&Signer::generate(), 3), Some("release_key"));
        assert_eq!(refused_field(&policy, &claims), Some("release_key"));
    }

    #[test]
    fn a_pinned_key_accepts_only_that_provisioner() {
        let (mut policy, claims) = accepted();
        let [ours, theirs] = [(); 2].map(|()| Some(Signer::generate().public_key()));
        policy.provisioner[0].key = ours;
        assert_eq!(policy.check_provisioner(&claims, ours, NOW), Ok(()));
        assert!(policy.check_provisioner(&claims, theirs, NOW).is_err());
        assert!(policy.check_provisioner(&claims, None, NOW).is_err());
    }

    #[test]
    fn an_empty_policy_and_expired_collateral_accept_nothing() {
        let (policy, claims) = accepted();
        let refusal = Policy::default().check_conclave(&claims, NOW);
        assert_eq!(refusal, Err(Refusal::NoEntry("conclave")));
        let claims = Claims { expires: Some(NOW), ..claims };
        assert_eq!(policy.check_conclave(&claims, NOW), Err(Refusal::Expired(NOW)));
        assert_eq!(policy.check_provisioner(&claims, None, NOW), Err(Refusal::Expired(NOW)));
    }

    #[test]
    fn a_policy_reads_the_same_from_toml_and_from_a_site() {
        let written = parse(
            "[[provisioner]]\nplatform = 'snp'\nidentity = 'HASH'\nkey = 'KEY'\n\
             [[conclave]]\nplatform = 'tdx'\nrelease_key = 'KEY'\nmin_version = 3\n\
             tcb = ['UpToDate', 'SWHardeningNeeded']",
        );
        for policy in [written.unwrap(), accepted().0] {
            let format = Format::new("policy", 1);
            assert_eq!(format.decode(&format.encode(&policy)), Ok(policy.clone()));
            assert_eq!(parse(&toml::to_string(&policy).unwrap()), Ok(policy));
        }
    }

    #[test]
    fn an_entry_that_cannot_be_meant_is_an_error() {
        for (entry, cause) in [
            ("platform = 'tdx'", "entry 1 needs either `identity` or `release_key`"),
            ("platform = 'sim'\nidentity = 'HASH'", "needs `root`"),
            ("platform = 'tdx'\nidentity = 'HASH'\nmin_version = 1", "needs `release_key`"),
            ("platform = 'tdx'\nidentity = 'HASH'\nkey = 'KEY'", "pins only provisioners"),
            ("platform = 'tpm'\nidentity = 'HASH'", "needs `root` (sha256"),
            ("platform = 'snp'\nidentity = 'HASH'\nroot = 'sha256:HASH'", "is the vendor's"),
            ("platform = 'snp'\nidentity = 'HASH'\ntcb = 'UpToDate'", "snp takes `min_tcb`"),
            ("platform = 'tdx'\nidentity = 'HASH'\nmin_tcb = { snp = 1 }", "only snp"),
            ("platform = 'sgx'\nsigner = 'HASH'", "`signer` and `product` together"),
            ("platform = 'tdx'\nsigner = 'HASH'\nproduct = 1", "only sgx"),
            ("platform = 'tdx'\nidentiy = 'HASH'", ":3: unknown key `identiy`; did you mean"),
            ("platform = 'tdx'\nidentity = 'ab'", ":3: a hash is 64 hexadecimal digits"),
        ] {
            let error = parse(&format!("[[conclave]]\n{entry}")).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
