//! One entry of a policy.

use std::fmt::Display;

use notation::List;
use secret::{Digest, PublicKey};
use serde::{Deserialize, Serialize};

use crate::amd::Firmware;
use crate::{Claims, PlatformKind, Risk, Root, TcbStatus};

/// Every condition in it must hold. docs/policy.md describes each.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub platform: PlatformKind,
    /// The key that signs evidence, on a platform with no vendor behind it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root: Option<Root>,
    #[serde(default, skip_serializing_if = "List::is_empty")]
    pub identity: List<Digest>,
    /// Accepts, in place of `identity`, each build that this key signed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub release_key: Option<PublicKey>,
    /// Accepts, in place of `identity`, each enclave of `product` that has this MRSIGNER.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signer: Option<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub product: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_version: Option<u64>,
    /// If empty, only `UpToDate`.
    #[serde(default, skip_serializing_if = "List::is_empty")]
    pub tcb: List<TcbStatus>,
    /// If absent, all that come with an accepted state.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub advisories: Option<List<String>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub require_crl: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub debug: bool,
    #[serde(default, skip_serializing_if = "List::is_empty")]
    pub allow: List<Risk>,
    /// If absent, any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hardware: Option<List<String>>,
    /// A provisioner's identity key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<PublicKey>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_tcb: Option<Firmware>,
}

/// The first condition of an entry that does not hold.
pub(crate) struct Mismatch {
    /// How many held before it.
    pub(crate) passed: usize,
    pub(crate) field: &'static str,
    pub(crate) found: String,
    pub(crate) wanted: String,
}

/// Counts the conditions that hold.
#[derive(Default)]
struct Tally(usize);

impl Rule {
    pub fn sim(root: PublicKey, identity: Digest) -> Self {
        Self { root: Some(Root::Sim(root)), ..Self::new(PlatformKind::Sim, identity) }
    }

    /// Accepts this code, on any machine that is no worse than the one in `claims`. That makes
    /// every concession which [`Claims::warnings`] lists.
    pub fn pinning(claims: &Claims) -> Self {
        let tolerated = claims.tcb.filter(|&tcb| tcb != TcbStatus::UpToDate);
        Self {
            root: claims.root,
            tcb: List(tolerated.map_or(Vec::new(), |tcb| vec![TcbStatus::UpToDate, tcb])),
            advisories: tolerated.map(|_| List(claims.advisories.clone())),
            min_tcb: claims.firmware,
            debug: claims.debug,
            allow: List(claims.risks.clone()),
            ..Self::new(claims.platform, claims.identity)
        }
    }

    /// Accepts this code, and concedes nothing.
    pub fn new(platform: PlatformKind, identity: Digest) -> Self {
        Self {
            platform,
            root: None,
            identity: List(vec![identity]),
            release_key: None,
            signer: None,
            product: None,
            min_version: None,
            tcb: List::default(),
            advisories: None,
            require_crl: false,
            debug: false,
            allow: List::default(),
            hardware: None,
            key: None,
            min_tcb: None,
        }
    }

    pub(crate) fn check(&self, claims: &Claims, key: Option<PublicKey>) -> Result<(), Mismatch> {
        let mut tally = Tally::default();
        tally.one_of("platform", Some(claims.platform), &[self.platform])?;
        if claims.root.is_some() || self.root.is_some() {
            tally.one_of("root", claims.root, self.root.as_slice())?;
        }
        self.check_code(claims, &mut tally)?;
        if !self.debug {
            tally.one_of("debug", Some(claims.debug), &[false])?;
        }
        for &risk in &claims.risks {
            tally.one_of("a risk", Some(risk), &self.allow)?;
        }
        self.check_machine(claims, &mut tally)?;
        self.key.map_or(Ok(()), |wanted| tally.one_of("key", key, &[wanted]))
    }

    fn check_code(&self, claims: &Claims, tally: &mut Tally) -> Result<(), Mismatch> {
        let version = if let Some(wanted) = self.release_key {
            tally.one_of("release_key", claims.release.map(|it| it.key), &[wanted])?;
            claims.release.map(|it| it.version)
        } else if let Some(wanted) = self.signer {
            tally.one_of("signer", claims.signer.map(|it| it.key), &[wanted])?;
            tally.one_of("product", claims.signer.map(|it| it.product), self.product.as_slice())?;
            claims.signer.map(|it| it.version.into())
        } else {
            tally.one_of("identity", Some(claims.identity), &self.identity)?;
            None
        };
        let Some(least) = self.min_version else { return Ok(()) };
        tally.require("version", version, |&it| it >= least, || format!("at least {least}"))
    }

    fn check_machine(&self, claims: &Claims, tally: &mut Tally) -> Result<(), Mismatch> {
        if !self.tcb.is_empty() {
            tally.one_of("tcb", claims.tcb, &self.tcb)?;
        } else if claims.tcb.is_some() {
            tally.one_of("tcb", claims.tcb, &[TcbStatus::UpToDate])?;
        }
        if let Some(accepted) = &self.advisories {
            claims
                .advisories
                .iter()
                .try_for_each(|it| tally.named("an advisory", Some(it), accepted))?;
        }
        if let Some(least) = self.min_tcb {
            let wanted = || format!("at least {least}");
            tally.require("firmware", claims.firmware, |it| it.is_at_least(least), wanted)?;
        }
        if self.require_crl {
            tally.one_of("crl_checked", Some(claims.crl_checked), &[true])?;
        }
        let Some(allowed) = &self.hardware else { return Ok(()) };
        tally.named("hardware", claims.hardware.as_ref(), allowed)
    }

    /// Why this entry cannot be what its writer meant.
    pub(crate) fn flaw(&self) -> Option<&'static str> {
        use PlatformKind::{Sgx, Sim, Snp, Tdx, Tpm};
        let (platform, by_identity) = (self.platform, !self.identity.is_empty());
        let ways = [by_identity, self.release_key.is_some(), self.signer.is_some()];
        let is_intel = matches!(platform, Sgx | Tdx);
        let flaws = [
            (
                ways.iter().filter(|&&given| given).count() != 1,
                "needs either `identity` or `release_key` (or, on sgx, `signer`), and only one",
            ),
            (
                self.min_version.is_some() && by_identity,
                "has `min_version`, which needs `release_key` or `signer`",
            ),
            (self.signer.is_some() && platform != Sgx, "has `signer`, which only sgx reports"),
            (
                self.signer.is_some() != self.product.is_some(),
                "needs `signer` and `product` together",
            ),
            (
                platform == Sim && !matches!(self.root, Some(Root::Sim(_))),
                "is for sim and needs `root` (ed25519:...), because anyone can make sim evidence",
            ),
            (
                platform == Tpm && !matches!(self.root, Some(Root::Tpm(_))),
                "is for tpm and needs `root` (sha256:...), because anyone can emulate a TPM",
            ),
            (
                !matches!(platform, Sim | Tpm) && self.root.is_some(),
                "has `root`, but its platform's root is the vendor's",
            ),
            (
                !is_intel && (!self.tcb.is_empty() || self.advisories.is_some()),
                "has `tcb` or `advisories`, which only sgx and tdx report; snp takes `min_tcb`",
            ),
            (self.min_tcb.is_some() && platform != Snp, "has `min_tcb`, which only snp reports"),
            (
                platform == Sim && (self.require_crl || self.hardware.is_some()),
                "has `require_crl` or `hardware`, which sim does not report",
            ),
        ];
        flaws.into_iter().find_map(|(applies, flaw)| applies.then_some(flaw))
    }
}

impl Tally {
    fn one_of<T: PartialEq + Display>(
        &mut self,
        field: &'static str,
        found: Option<T>,
        wanted: &[T],
    ) -> Result<(), Mismatch> {
        self.require(field, found, |found| wanted.contains(found), || alternatives(wanted))
    }

    /// Names and hexadecimal digits are pasted in either case.
    fn named(
        &mut self,
        field: &'static str,
        found: Option<&String>,
        wanted: &[String],
    ) -> Result<(), Mismatch> {
        let listed =
            |found: &&String| wanted.iter().any(|it| it.trim().eq_ignore_ascii_case(found));
        self.require(field, found, listed, || notation::printable(&alternatives(wanted)))
    }

    fn require<T: Display>(
        &mut self,
        field: &'static str,
        found: Option<T>,
        holds: impl FnOnce(&T) -> bool,
        wanted: impl FnOnce() -> String,
    ) -> Result<(), Mismatch> {
        if found.as_ref().is_some_and(holds) {
            self.0 += 1;
            return Ok(());
        }
        let found = found.map_or("missing".into(), |found| found.to_string());
        Err(Mismatch { passed: self.0, field, found, wanted: wanted() })
    }
}

fn alternatives<T: Display>(wanted: &[T]) -> String {
    const MOST_SHOWN: usize = 4;
    let mut shown: Vec<String> = wanted.iter().take(MOST_SHOWN).map(T::to_string).collect();
    match wanted.len() {
        0 => shown.push("none".into()),
        1..=MOST_SHOWN => {}
        all => shown.push(format!("{} more", all - MOST_SHOWN)),
    }
    shown.join(" or ")
}
