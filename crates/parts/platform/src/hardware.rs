//! What all platforms but `sim` have in common: a driver's report, collateral for it, and the
//! build that asked.

use std::fmt::Debug;
use std::sync::Arc;

use clock::Time;
use notation::{Size, file};
use secret::{Digest, Key, Secret};
use tee::{Build, Evidence, Platform, PlatformError, PlatformKind, Release, ReportData};

use crate::collateral::Supply;

/// Calls block. An error is a sentence for the operator.
pub(crate) trait Driver: Debug + Send + Sync {
    fn report(&self, data: &ReportData) -> Result<Report, String>;

    /// A key that only this measured machine gets, if the platform has one.
    fn sealing_root(&self) -> Result<Option<Key>, String>;

    /// A key that all code of this signer gets here, if the platform has one.
    fn signers_sealing_root(&self) -> Result<Option<Key>, String> {
        Ok(None)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Report {
    pub(crate) bytes: Vec<u8>,
    /// Certificates and revocation lists that the hypervisor supplied.
    pub(crate) from_host: Vec<Vec<u8>>,
}

#[derive(Debug)]
pub(crate) struct Hardware {
    pub(crate) kind: PlatformKind,
    pub(crate) driver: Box<dyn Driver>,
    pub(crate) supply: Arc<Supply>,
    pub(crate) build: Digest,
    pub(crate) sealing_root: Option<Key>,
    pub(crate) release: Option<Release>,
}

/// The signature in the file at `path` that is for the code which made `evidence`.
pub(crate) fn release_for(evidence: &Evidence, path: &str, now: Time) -> Result<Release, String> {
    let bytes = file::read(path.as_ref(), Size::mib(1)).map_err(|error| error.to_string())?;
    let identity = evidence.verify(now).map_err(|refusal| refusal.to_string())?.identity;
    let found = Release::find(&bytes, &identity).map_err(|refusal| refusal.to_string())?;
    found.ok_or_else(|| format!("it has no signature for the identity {identity}"))
}

impl Platform for Hardware {
    fn kind(&self) -> PlatformKind {
        self.kind
    }

    fn evidence(&self, report_data: &ReportData) -> Result<Evidence, PlatformError> {
        let failed = |cause| PlatformError { platform: self.kind, cause };
        let build = Build { digest: self.build, report_data: *report_data };
        let Report { bytes, from_host } = self.driver.report(&build.to_sign()).map_err(failed)?;
        let bare = Evidence { build: Some(build), ..Evidence::new(self.kind, bytes, Vec::new()) };
        let evidence = self.supply.complete(bare, &from_host).map_err(failed)?;
        Ok(Evidence { release: self.release, ..evidence })
    }

    fn sealing_key(&self, role: &str) -> Result<Option<Key>, PlatformError> {
        let context = [&self.build.0, role.as_bytes()];
        Ok(self.sealing_root.as_ref().map(|root| root.derive("phoenix sealing 1", &context)))
    }

    fn signers_sealing_key(&self, role: &str) -> Result<Option<Key>, PlatformError> {
        let root = self.driver.signers_sealing_root();
        let root = root.map_err(|cause| PlatformError { platform: self.kind, cause })?;
        Ok(root.map(|root| root.derive("phoenix sealing by signer 1", &[role.as_bytes()])))
    }
}

/// From a platform's secret of 128 bits or more.
pub(crate) fn key_from(secret: &[u8]) -> Result<Option<Key>, String> {
    if secret.len() < 16 || secret.iter().all(|&byte| byte == 0) {
        return Err("the platform's key is empty or too short".into());
    }
    let hash = Secret::new(Digest::of_parts("phoenix sealing root 1", &[secret]).0.into());
    Ok(Key::try_from(hash).ok())
}
