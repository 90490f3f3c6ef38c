//! What Phoenix asks of a TEE.

use std::fmt;

use secret::Key;
use serde::{Deserialize, Serialize};

use crate::{Evidence, ReportData};

/// The TEE that this process runs in. Only init holds one. Calls may block.
pub trait Platform: fmt::Debug + Send + Sync {
    fn kind(&self) -> PlatformKind;

    /// Evidence that the measured code chose `report_data`, with the collateral to verify it.
    fn evidence(&self, report_data: &ReportData) -> Result<Evidence, PlatformError>;

    /// A key that only this role of this build gets on this machine, if the platform has one.
    fn sealing_key(&self, role: &str) -> Result<Option<Key>, PlatformError>;

    /// The same for every build of one signer, older ones too, if the platform has such a key.
    fn signers_sealing_key(&self, role: &str) -> Result<Option<Key>, PlatformError>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PlatformKind {
    Sgx,
    Tdx,
    Snp,
    Tpm,
    Sim,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the {platform} platform failed: {cause}")]
pub struct PlatformError {
    pub platform: PlatformKind,
    pub cause: String,
}

impl PlatformKind {
    /// What must be said wherever this platform runs.
    pub fn warning(self) -> Option<&'static str> {
        match self {
            Self::Sim => Some(crate::Sim::WARNING),
            Self::Tpm => Some(
                "platform tpm proves what was booted, but does not hide memory from a hypervisor \
                 or from root",
            ),
            Self::Sgx | Self::Tdx | Self::Snp => None,
        }
    }
}

impl fmt::Display for PlatformKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sgx => "sgx",
            Self::Tdx => "tdx",
            Self::Snp => "snp",
            Self::Tpm => "tpm",
            Self::Sim => "sim",
        })
    }
}
