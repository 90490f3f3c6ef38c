//! What genuine evidence says, in the same terms on every platform.

use std::fmt;
use std::str::FromStr;

use clock::Time;
use secret::{Digest, PublicKey};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::amd::Firmware;
use crate::{PlatformKind, Refusal, Release, ReportData};

/// Only [`Evidence::verify`](crate::Evidence::verify) makes one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claims {
    pub platform: PlatformKind,
    /// One hash over all that names the code: this is what a policy pins.
    pub identity: Digest,
    /// MRENCLAVE, MRTD, the launch digest, or a TPM's digest of its PCRs.
    pub measurement: Vec<u8>,
    pub report_data: ReportData,
    /// The host can read the memory.
    pub debug: bool,
    pub risks: Vec<Risk>,
    /// On platforms whose vendor rates the firmware.
    pub tcb: Option<TcbStatus>,
    /// The vendor's advisories that apply to this firmware.
    pub advisories: Vec<String>,
    /// AMD gives no rating, only these numbers: of each part, the oldest that the guest has run on.
    pub firmware: Option<Firmware>,
    /// Whether a current revocation list cleared the chain.
    pub crl_checked: bool,
    /// Names the processor or the TPM.
    pub hardware: Option<String>,
    /// The key that signed, where no vendor stands behind it. Anyone can make one.
    pub root: Option<Root>,
    pub signer: Option<EnclaveSigner>,
    pub release: Option<Release>,
    /// When the first part of the collateral expires.
    pub expires: Option<Time>,
    /// The platform's other fields, to be shown. No policy reads them.
    pub details: Vec<(&'static str, Value)>,
}

/// The key at the top of evidence that has no vendor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Root {
    Sim(PublicKey),
    /// The SHA-256 of an attestation key's `SubjectPublicKeyInfo`, or of its top CA's certificate.
    Tpm(Digest),
}

/// What the author of an SGX enclave signed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EnclaveSigner {
    pub key: Digest,
    pub product: u16,
    pub version: u16,
}

/// A setting of the host's, short of debug mode, that weakens a confidential VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Risk {
    /// A migration agent, which the identity does not cover, can export the memory.
    Migration,
    /// Another trust domain is bound to this one, and can read its state.
    ServiceTd,
    /// The host can raise an exception in the guest on any access to memory.
    SeptVe,
    /// An attribute is set that was reserved when this was written.
    UnknownAttributes,
}

/// The vendor's rating of the firmware, in Intel's words. Revoked firmware is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TcbStatus {
    UpToDate,
    SWHardeningNeeded,
    ConfigurationNeeded,
    ConfigurationAndSWHardeningNeeded,
    OutOfDate,
    OutOfDateConfigurationNeeded,
}

impl Claims {
    pub(crate) fn new(platform: PlatformKind, identity: Digest, report_data: ReportData) -> Self {
        Self {
            platform,
            identity,
            measurement: identity.0.to_vec(),
            report_data,
            debug: false,
            risks: Vec::new(),
            tcb: None,
            advisories: Vec::new(),
            firmware: None,
            crl_checked: false,
            hardware: None,
            root: None,
            signer: None,
            release: None,
            expires: None,
            details: Vec::new(),
        }
    }

    /// The verdict when there is no policy. It accepts any code, so it must never release a secret.
    pub fn check_without_policy(&self) -> Result<(), Refusal> {
        let refuse = |field, found: String| Err(Refusal::NeedsPolicy { field, found });
        match (self.root, self.tcb) {
            (Some(root), _) => refuse("root", root.to_string()),
            _ if self.debug => refuse("debug", true.to_string()),
            (_, Some(tcb)) if tcb.is_out_of_date() => refuse("tcb", tcb.to_string()),
            _ => Ok(()),
        }
    }

    /// What a person must know about this machine, beyond [`PlatformKind::warning`].
    pub fn warnings(&self) -> Vec<String> {
        let debug = self.debug.then_some("debug mode is on: the host can read the memory");
        let tcb = self.tcb.filter(|&tcb| tcb != TcbStatus::UpToDate);
        debug
            .map(String::from)
            .into_iter()
            .chain(tcb.map(|tcb| format!("the vendor rates the firmware {tcb}")))
            .chain(self.risks.iter().map(|risk| format!("the host chose a weaker setting: {risk}")))
            .collect()
    }

    pub(crate) fn check_current(&self, now: Time) -> Result<(), Refusal> {
        match self.expires {
            Some(expired) if expired <= now => Err(Refusal::Expired(expired)),
            _ => Ok(()),
        }
    }
}

impl TcbStatus {
    pub(crate) fn is_out_of_date(self) -> bool {
        matches!(self, Self::OutOfDate | Self::OutOfDateConfigurationNeeded)
    }
}

impl Risk {
    pub(crate) fn those_that_apply(all: &[(bool, Self)]) -> Vec<Self> {
        all.iter().filter(|(applies, _)| *applies).map(|&(_, risk)| risk).collect()
    }
}

impl FromStr for Root {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let root = match text.trim().strip_prefix("sha256:") {
            // OpenSSL prints a fingerprint with colons.
            Some(hash) => hash.replace(':', "").parse().ok().map(Self::Tpm),
            None => text.parse().ok().map(Self::Sim),
        };
        root.ok_or("a root is `ed25519:` or `sha256:`, then 64 hexadecimal digits")
    }
}

impl fmt::Display for Root {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sim(key) => key.fmt(f),
            Self::Tpm(hash) => write!(f, "sha256:{hash}"),
        }
    }
}

notation::serde_as_text!(Root);

impl fmt::Display for Risk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Migration => "migration",
            Self::ServiceTd => "service_td",
            Self::SeptVe => "sept_ve",
            Self::UnknownAttributes => "unknown_attributes",
        })
    }
}

impl fmt::Display for TcbStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

pub(crate) fn hex_value(bytes: &[u8]) -> Value {
    hex::encode(bytes).into()
}
