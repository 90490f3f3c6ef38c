//! Evidence, and the check that it is genuine.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use clock::Time;
use notation::{Format, decode_text};
use secret::{Digest, PublicKey, Signature, Signer};
use serde::{Deserialize, Serialize};

use crate::{Claims, PlatformKind, Refusal, amd, intel, sim, tpm};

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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub build: Option<Build>,
}

/// What init has hardware sign in place of a member's report data.
///
/// Hardware measures a whole VM or machine, and cannot tell which manifest runs in it. Init, which
/// is part of what it measured, adds that, and the identity then covers both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Build {
    /// Of the executable and the manifest: their identity under `sim`.
    pub digest: Digest,
    pub report_data: ReportData,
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

const FILE: Format = Format::new("evidence file", 1);
const RELEASE_FILE: Format = Format::new("release file", 1);

impl Evidence {
    pub fn new(platform: PlatformKind, report: Vec<u8>, collateral: Vec<u8>) -> Self {
        Self { platform, report, collateral, release: None, build: None }
    }

    /// Checks that the platform really said this. It does not judge what was said: see
    /// [`Policy`](crate::Policy).
    pub fn verify(&self, now: Time) -> Result<Claims, Refusal> {
        let mut claims = match self.platform {
            PlatformKind::Sim => sim::verify(&self.report)?,
            PlatformKind::Tpm => tpm::verify(&self.report, &self.collateral, now)?,
            PlatformKind::Snp => amd::verify(&self.report, &self.collateral, now)?,
            PlatformKind::Sgx | PlatformKind::Tdx => {
                intel::verify(&self.report, &self.collateral, now)?
            }
        };
        if claims.platform != self.platform {
            let (found, label) = (claims.platform, self.platform);
            return Err(Refusal::NotGenuine(format!("it is from {found}, but labelled {label}")));
        }
        claims.check_current(now)?;
        if let Some(build) = &self.build {
            build.apply(&mut claims)?;
        }
        if let Some(release) = &self.release {
            release.verify(&claims.identity)?;
        }
        Ok(Claims { release: self.release, ..claims })
    }

    pub fn to_file(&self) -> Vec<u8> {
        FILE.encode(self)
    }

    /// Reads what [`to_file`](Self::to_file) wrote, or a bare quote or report from another tool.
    /// Each may be binary, hexadecimal or base64.
    pub fn from_file(file: &[u8]) -> Result<Self, Refusal> {
        let text: String = decode_text(file).split_whitespace().collect();
        let decoded = hex::decode(text.trim_start_matches("0x")).ok();
        let report =
            decoded.or_else(|| STANDARD.decode(&text).ok()).unwrap_or_else(|| file.to_vec());
        let platform = match report[..] {
            [1, ..] => return FILE.decode(&report).map_err(|e| Refusal::Malformed(e.to_string())),
            // Both vendors start with a version: AMD's has four bytes, Intel's two.
            [_, 0, 0, 0, ..] => amd::Report::parse(&report).map(|_| PlatformKind::Snp)?,
            [_, 0, ..] => intel::platform_of(&report)?,
            _ => {
                let cause = "it is no SGX or TDX quote, SEV-SNP report, or file of Phoenix's";
                return Err(Refusal::Malformed(cause.into()));
            }
        };
        Ok(Self::new(platform, report, Vec::new()))
    }
}

impl Build {
    pub fn to_sign(&self) -> ReportData {
        let digest = Digest::of_parts("phoenix build 1", &[&self.digest.0, &self.report_data.0]);
        ReportData::new("init", &digest)
    }

    /// The identity of the build `digest` on a machine whose bare evidence has `machine`.
    pub fn identity(machine: &Digest, digest: &Digest) -> Digest {
        Digest::of_parts("phoenix conclave identity 1", &[&machine.0, &digest.0])
    }

    fn apply(&self, claims: &mut Claims) -> Result<(), Refusal> {
        if claims.report_data != self.to_sign() {
            return Err(Refusal::NotGenuine("it was made for another build or request".into()));
        }
        let layers = [("machine_identity", claims.identity), ("build", self.digest)];
        claims.details.extend(layers.map(|(name, digest)| (name, digest.to_string().into())));
        claims.identity = Self::identity(&claims.identity, &self.digest);
        claims.report_data = self.report_data;
        Ok(())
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

    /// An image has an identity, and so a signature, for each shape of VM.
    pub fn to_file(all: &[Self]) -> Vec<u8> {
        RELEASE_FILE.encode(all)
    }

    /// The signature in such a file that is for `identity`.
    pub fn find(file: &[u8], identity: &Digest) -> Result<Option<Self>, Refusal> {
        let all = RELEASE_FILE.decode::<Vec<Self>>(file);
        let all = all.map_err(|error| Refusal::Malformed(error.to_string()))?;
        Ok(all.into_iter().find(|release| release.verify(identity).is_ok()))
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
