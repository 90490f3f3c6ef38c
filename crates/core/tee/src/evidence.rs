//! Evidence, and what it says once it is known to be genuine.

use std::fmt;

use clock::Time;
use secret::{Digest, PublicKey, Signature, Signer};
use serde::{Deserialize, Serialize};

use crate::{PlatformKind, Refusal, sim};

/// What a platform signed, and all that is needed to verify it offline.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evidence {
    pub platform: PlatformKind,
    /// In the platform's own format.
    #[serde(with = "serde_bytes")]
    pub report: Vec<u8>,
    #[serde(default, with = "serde_bytes")]
    pub collateral: Vec<u8>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub release: Option<Release>,
}

/// What genuine evidence says. Only [`Evidence::verify`] makes one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claims {
    pub platform: PlatformKind,
    /// One hash over all that names the code: this is what a policy pins.
    pub identity: Digest,
    pub report_data: ReportData,
    /// The host can read the memory.
    pub debug: bool,
    /// On platforms whose vendor rates the firmware.
    pub tcb: Option<TcbStatus>,
    /// The key that signed, where no vendor stands behind it. Anyone can make a `sim` root.
    pub root: Option<PublicKey>,
    pub release: Option<Release>,
    /// When the first part of the collateral expires.
    pub expires: Option<Time>,
}

/// The 64 bytes that measured code has the platform sign.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReportData(#[serde(with = "serde_bytes")] pub [u8; 64]);

/// A release key's word that an identity is a version of its product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    pub key: PublicKey,
    pub version: u64,
    signature: Signature,
}

/// The vendor's rating of the firmware, in Intel's words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TcbStatus {
    UpToDate,
    SWHardeningNeeded,
    ConfigurationNeeded,
    ConfigurationAndSWHardeningNeeded,
    OutOfDate,
    OutOfDateConfigurationNeeded,
}

impl Evidence {
    /// Checks that the platform really said this. It does not judge what was said: see
    /// [`Policy`](crate::Policy).
    pub fn verify(&self, now: Time) -> Result<Claims, Refusal> {
        let claims = match self.platform {
            PlatformKind::Sim => sim::verify(&self.report)?,
            other => return Err(Refusal::Unsupported(other)),
        };
        claims.check_current(now)?;
        if let Some(release) = &self.release {
            release.verify(&claims.identity)?;
        }
        Ok(Claims { release: self.release, ..claims })
    }
}

impl Claims {
    pub(crate) fn check_current(&self, now: Time) -> Result<(), Refusal> {
        match self.expires {
            Some(expired) if expired <= now => Err(Refusal::Expired(expired)),
            _ => Ok(()),
        }
    }
}

impl ReportData {
    /// Init supplies `role` and the member `binding`. They fill separate halves, so that a
    /// verifier can say which of them is wrong.
    pub fn new(role: &str, binding: &Digest) -> Self {
        let mut bytes = [0; 64];
        bytes[..32].copy_from_slice(&Self::stamp(role).0);
        bytes[32..].copy_from_slice(&binding.0);
        Self(bytes)
    }

    pub fn has_role(&self, role: &str) -> bool {
        self.0[..32] == Self::stamp(role).0
    }

    pub fn has_binding(&self, binding: &Digest) -> bool {
        self.0[32..] == binding.0
    }

    fn stamp(role: &str) -> Digest {
        Digest::of_parts("phoenix role 1", &[role.as_bytes()])
    }
}

impl Release {
    const LABEL: &str = "phoenix release 1";

    pub fn sign(signer: &Signer, identity: &Digest, version: u64) -> Self {
        let signature = signer.sign(Self::LABEL, &Self::message(identity, version));
        Self { key: signer.public_key(), version, signature }
    }

    fn verify(&self, identity: &Digest) -> Result<(), Refusal> {
        self.key
            .verify(Self::LABEL, &Self::message(identity, self.version), &self.signature)
            .map_err(|_| Refusal::NotGenuine("the release key did not sign this build".into()))
    }

    fn message(identity: &Digest, version: u64) -> Vec<u8> {
        [&identity.0[..], &version.to_be_bytes()].concat()
    }
}

impl fmt::Display for TcbStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use secret::Key;

    use super::*;
    use crate::{Platform, Sim};

    fn evidence() -> Evidence {
        let sim = Sim::new(Key::generate(), Digest::of(b"build"));
        sim.evidence(&ReportData([7; 64])).unwrap()
    }

    #[test]
    fn a_release_signature_holds_for_one_build_and_version() {
        let verify =
            |release| Evidence { release: Some(release), ..evidence() }.verify(Time::EPOCH);
        let signer = Signer::generate();
        let release = Release::sign(&signer, &Digest::of(b"build"), 3);
        assert_eq!(verify(release).unwrap().release, Some(release));
        assert!(verify(Release { version: 4, ..release }).is_err());
        assert!(verify(Release::sign(&signer, &Digest::of(b"other"), 3)).is_err());
    }

    #[test]
    fn a_sim_report_does_not_pass_as_hardware() {
        let relabelled = Evidence { platform: PlatformKind::Tdx, ..evidence() };
        assert!(relabelled.verify(Time::EPOCH).is_err());
    }
}
