//! Which provisioners and conclaves an owner trusts: `policy.toml`, and its copy in each site.

use std::fmt::Display;

use clock::Time;
use notation::List;
use secret::{Digest, PublicKey};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use crate::{Claims, PlatformKind, Refusal, TcbStatus};

/// A peer passes if any entry for its kind accepts it.
///
/// An unknown key is an error in a signed site too: it may be a condition that this build would
/// otherwise skip.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    #[serde(default, deserialize_with = "provisioner_rules")]
    pub provisioner: Vec<Rule>,
    #[serde(default, deserialize_with = "conclave_rules")]
    pub conclave: Vec<Rule>,
}

/// One entry. Every condition in it must hold.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub platform: PlatformKind,
    /// The key that signs evidence, on a platform with no vendor behind it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root: Option<PublicKey>,
    #[serde(default, skip_serializing_if = "List::is_empty")]
    pub identity: List<Digest>,
    /// Accepts, in place of `identity`, each build that this key signed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub release_key: Option<PublicKey>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_version: Option<u64>,
    /// If empty, only `UpToDate`.
    #[serde(default, skip_serializing_if = "List::is_empty")]
    pub tcb: List<TcbStatus>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub debug: bool,
    /// A provisioner's identity key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<PublicKey>,
}

/// The first condition of an entry that does not hold.
struct Mismatch {
    /// How many held before it.
    passed: usize,
    field: &'static str,
    found: String,
    wanted: String,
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

impl Rule {
    pub fn sim(root: PublicKey, identity: Digest) -> Self {
        Self {
            platform: PlatformKind::Sim,
            root: Some(root),
            identity: List(vec![identity]),
            release_key: None,
            min_version: None,
            tcb: List::default(),
            debug: false,
            key: None,
        }
    }

    fn check(&self, claims: &Claims, key: Option<PublicKey>) -> Result<(), Mismatch> {
        one_of(0, "platform", Some(claims.platform), &[self.platform])?;
        if claims.root.is_some() || self.root.is_some() {
            one_of(1, "root", claims.root, self.root.as_slice())?;
        }
        match self.release_key {
            None => one_of(2, "identity", Some(claims.identity), &self.identity)?,
            Some(wanted) => one_of(2, "release_key", claims.release.map(|it| it.key), &[wanted])?,
        }
        let version = claims.release.map_or(0, |release| release.version);
        if let Some(least) = self.min_version.filter(|&least| version < least) {
            let (found, wanted) = (version.to_string(), format!("at least {least}"));
            return Err(Mismatch { passed: 3, field: "version", found, wanted });
        }
        if !self.tcb.is_empty() {
            one_of(4, "tcb", claims.tcb, &self.tcb)?;
        } else if claims.tcb.is_some() {
            one_of(4, "tcb", claims.tcb, &[TcbStatus::UpToDate])?;
        }
        if !self.debug {
            one_of(5, "debug", Some(claims.debug), &[false])?;
        }
        self.key.map_or(Ok(()), |wanted| one_of(6, "key", key, &[wanted]))
    }

    /// Why this entry cannot be what its writer meant.
    fn flaw(&self) -> Option<&'static str> {
        let has_vendor = !matches!(self.platform, PlatformKind::Sim | PlatformKind::Tpm);
        if self.identity.is_empty() == self.release_key.is_none() {
            Some("needs either `identity` or `release_key`, and not both")
        } else if self.min_version.is_some() && self.release_key.is_none() {
            Some("has `min_version`, which needs `release_key`")
        } else if self.platform == PlatformKind::Sim && self.root.is_none() {
            Some("is for sim and needs `root`, because anyone can make sim evidence")
        } else if has_vendor && self.root.is_some() {
            Some("has `root`, but its platform's root is the vendor's")
        } else if !has_vendor && !self.tcb.is_empty() {
            Some("has `tcb`, which its platform does not report")
        } else {
            None
        }
    }
}

fn one_of<T: PartialEq + Display>(
    passed: usize,
    field: &'static str,
    found: Option<T>,
    wanted: &[T],
) -> Result<(), Mismatch> {
    const MOST_SHOWN: usize = 4;
    if found.as_ref().is_some_and(|found| wanted.contains(found)) {
        return Ok(());
    }
    let mut shown: Vec<String> = wanted.iter().take(MOST_SHOWN).map(T::to_string).collect();
    match wanted.len() {
        0 => shown.push("none".into()),
        1..=MOST_SHOWN => {}
        all => shown.push(format!("{} more", all - MOST_SHOWN)),
    }
    let found = found.map_or("missing".into(), |found| found.to_string());
    Err(Mismatch { passed, field, found, wanted: shown.join(" or ") })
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
    use crate::{Platform, Release, ReportData, Sim};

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
            ("platform = 'tdx'\nidentiy = 'HASH'", ":3: unknown key `identiy`; did you mean"),
            ("platform = 'tdx'\nidentity = 'ab'", ":3: a hash is 64 hexadecimal digits"),
        ] {
            let error = parse(&format!("[[conclave]]\n{entry}")).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
