//! Which platform to use: what the operator named, or what this machine offers.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clock::Clock;
use notation::log;
use secret::{Digest, Key};
use serde::{Deserialize, Serialize};
use tee::{Platform, PlatformError, PlatformKind, Sim};

use crate::Settings;
use crate::collateral::Supply;
use crate::gramine::{self, Gramine};
use crate::hardware::{Driver, Hardware, release_for};
use crate::kernel::{Kernel, Linux, SEV_GUEST};
use crate::settings::DEFAULT_TPM;
use crate::tpm::Tpm;
use crate::tsm::{self, Tsm};

/// All that init needs to open its platform.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Choice {
    kind: PlatformKind,
    settings: Settings,
    #[serde(with = "secret::exposed")]
    sim_root: Key,
    cache: Option<OsString>,
}

/// A platform's interface on this machine.
#[derive(Clone, Debug)]
pub struct Offer {
    pub kind: PlatformKind,
    /// The file whose presence shows the platform.
    pub sign: &'static str,
    pub present: bool,
    /// What else it needs, and lacks.
    pub missing: Option<String>,
}

impl Settings {
    /// With no TEE this is `sim`. A TPM must be named: most laptops have one, and it hides nothing.
    pub fn for_one_machine(&self) -> PlatformKind {
        self.choose(&Linux)
            .filter(|&kind| self.named().is_some() || kind != PlatformKind::Tpm)
            .unwrap_or(PlatformKind::Sim)
    }

    /// This is `sim` only if the config names it.
    pub fn for_fleet(&self) -> Result<PlatformKind, &'static str> {
        self.choose(&Linux).ok_or(
            "this machine has no TEE and no TPM; `phoenix doctor` says what is missing. \
             To run with no protection from the host, set platform = \"sim\"",
        )
    }

    pub(crate) fn choose(&self, kernel: &dyn Kernel) -> Option<PlatformKind> {
        self.named().or_else(|| survey(kernel).into_iter().find(|it| it.present).map(|it| it.kind))
    }
}

impl Choice {
    /// `cache` is a folder for collateral, made if missing. Only `sim` uses `sim_root`.
    pub fn new(
        kind: PlatformKind,
        settings: &Settings,
        sim_root: Key,
        cache: Option<&Path>,
    ) -> Self {
        Self { kind, settings: settings.clone(), sim_root, cache: cache.map(Into::into) }
    }

    pub fn sim(root: Key) -> Self {
        Self { kind: PlatformKind::Sim, settings: Settings::default(), sim_root: root, cache: None }
    }

    pub fn kind(&self) -> PlatformKind {
        self.kind
    }

    /// `build` is the hash of the executable and the manifest. This blocks, and fails unless the
    /// platform gives evidence that verifies.
    pub fn open(&self, build: Digest) -> Result<Arc<dyn Platform>, PlatformError> {
        // The host's clock decides only when to fetch. Each verifier judges by its own.
        self.open_on(Arc::new(Linux), build, Clock::host())
    }

    pub(crate) fn open_on(
        &self,
        kernel: Arc<dyn Kernel>,
        build: Digest,
        clock: Clock,
    ) -> Result<Arc<dyn Platform>, PlatformError> {
        let (kind, settings) = (self.kind, &self.settings);
        let driver: Box<dyn Driver> = match kind {
            PlatformKind::Sim => return Ok(Arc::new(Sim::new(self.sim_root.clone(), build))),
            PlatformKind::Sgx => Box::new(Gramine::new(kernel)),
            PlatformKind::Tdx | PlatformKind::Snp => Box::new(Tsm::new(kind, kernel)),
            PlatformKind::Tpm => Box::new(Tpm::new(settings.tpm_device(), settings.tpm_pcrs())),
        };
        let cache = self.cache.clone().map(PathBuf::from);
        let supply = Supply::new(kind, settings, cache, clock.clone());
        let mut hardware =
            Hardware { kind, driver, supply, build, sealing_root: None, release: None };
        let evidence = hardware.evidence(&tee::ReportData([0; 64]))?;
        // Owners who pin its identity accept it without one.
        match settings.release.as_ref().map(|path| release_for(&evidence, path, clock.now())) {
            Some(Err(cause)) => log(format_args!("the release file is not used: {cause}")),
            found => hardware.release = found.and_then(Result::ok),
        }
        // A seal is only a shortcut, so its lack must not stop the start.
        match hardware.driver.sealing_root() {
            Ok(root) => hardware.sealing_root = root,
            Err(cause) => log(format_args!("{kind} gives no sealing key: {cause}")),
        }
        Ok(Arc::new(hardware))
    }
}

/// In the order of preference. It looks only at whether files exist.
pub fn offers() -> Vec<Offer> {
    survey(&Linux)
}

fn survey(kernel: &dyn Kernel) -> Vec<Offer> {
    let configfs = (tsm::REPORTS, "it needs Linux 6.7 or later, with configfs mounted");
    let all = [
        (PlatformKind::Sgx, gramine::TYPE, Some((gramine::QUOTE, gramine::ADVICE))),
        (PlatformKind::Tdx, "/dev/tdx_guest", Some(configfs)),
        (PlatformKind::Snp, SEV_GUEST, Some(configfs)),
        (PlatformKind::Tpm, DEFAULT_TPM, None),
    ];
    let offer = |(kind, sign, needs): (_, _, Option<(&str, &str)>)| {
        let present = kernel.exists(sign);
        let lacking = needs.filter(|(path, _)| present && !kernel.exists(path));
        let missing = lacking.map(|(path, advice)| format!("there is no {path}; {advice}"));
        Offer { kind, sign, present, missing }
    };
    all.map(offer).into()
}
