//! The operator's `platform` key. It is not measured, so it decides only whether there is
//! evidence, and never what a verifier believes.

use std::fmt;
use std::path::PathBuf;

use notation::{ConfigFile, List};
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tee::PlatformKind;

use crate::collateral::Url;

/// Written as a kind alone, or as a table. docs/platforms.md describes each key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self", default, deny_unknown_fields)]
pub struct Settings {
    pub(crate) kind: Wanted,
    pub(crate) device: Option<String>,
    pub(crate) pcrs: List<u8>,
    pub(crate) cert: List<String>,
    pub(crate) collateral: Option<String>,
    pub(crate) pcs: Option<Url>,
    pub(crate) root_crl: Option<Url>,
    pub(crate) kds: Option<Url>,
    pub(crate) ca: Option<String>,
    pub(crate) release: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Wanted {
    #[default]
    Detect,
    Sgx,
    Tdx,
    Snp,
    Tpm,
    Sim,
}

const PCR_COUNT: u8 = 24;
/// Firmware, option ROMs, boot loader, Secure Boot's state, and where boot loaders and Linux
/// record the kernel, its command line and the initrd.
const DEFAULT_PCRS: [u8; 7] = [0, 2, 4, 7, 8, 9, 11];
pub(crate) const DEFAULT_TPM: &str = "/dev/tpmrm0";

impl Settings {
    /// Makes its paths relative to the file that it came from.
    pub fn resolve(&mut self, file: &ConfigFile) {
        let single = [&mut self.device, &mut self.collateral, &mut self.ca, &mut self.release];
        for path in single.into_iter().flatten().chain(&mut self.cert.0) {
            *path = file.resolve(&*path).to_string_lossy().into_owned();
        }
    }

    /// `None` asks for detection.
    pub(crate) fn named(&self) -> Option<PlatformKind> {
        match self.kind {
            Wanted::Detect => None,
            Wanted::Sgx => Some(PlatformKind::Sgx),
            Wanted::Tdx => Some(PlatformKind::Tdx),
            Wanted::Snp => Some(PlatformKind::Snp),
            Wanted::Tpm => Some(PlatformKind::Tpm),
            Wanted::Sim => Some(PlatformKind::Sim),
        }
    }

    pub(crate) fn tpm_device(&self) -> PathBuf {
        self.device.as_deref().unwrap_or(DEFAULT_TPM).into()
    }

    pub(crate) fn tpm_pcrs(&self) -> &[u8] {
        if self.pcrs.is_empty() { &DEFAULT_PCRS } else { &self.pcrs }
    }

    fn flaw(&self) -> Option<&'static str> {
        if self.kind != Wanted::Tpm && (self.device.is_some() || !self.pcrs.is_empty()) {
            Some("`device` and `pcrs` need kind = \"tpm\"")
        } else if self.pcrs.iter().any(|&pcr| pcr >= PCR_COUNT) {
            Some("a PCR's number is from 0 to 23")
        } else if self.root_crl.is_some() && self.pcs.is_none() {
            Some("`root_crl` needs `pcs`")
        } else {
            None
        }
    }
}

impl Serialize for Settings {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, to)
    }
}

impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(KindOrTable)
    }
}

struct KindOrTable;

impl<'de> Visitor<'de> for KindOrTable {
    type Value = Settings;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a platform's name, or a table")
    }

    fn visit_str<E: Error>(self, kind: &str) -> Result<Settings, E> {
        Wanted::deserialize(kind.into_deserializer())
            .map(|kind| Settings { kind, ..Settings::default() })
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Settings, A::Error> {
        let settings = Settings::deserialize(MapAccessDeserializer::new(table))?;
        settings.flaw().map_or(Ok(settings), |flaw| Err(Error::custom(flaw)))
    }
}
