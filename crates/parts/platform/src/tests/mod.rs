//! The drivers against mocks of their kernel interfaces and against swtpm, and the collateral
//! client against mocks of the vendors' services on loopback.

mod collateral;
mod drivers;
mod guest;
mod provisioning;
mod vendor;

use std::path::Path;
use std::sync::Arc;

use clock::Clock;
use guest::Guest;
use notation::ConfigFile;
use secret::{Digest, Key};
use tee::{Claims, Platform, PlatformKind, ReportData};
use testbed::NOW;
use vendor::Vendor;

use crate::{Choice, Settings};

const DATA: ReportData = ReportData([0xda; 64]);

/// A mocked machine, with its vendor's service and a folder for its cache.
struct Machine {
    guest: Arc<Guest>,
    vendor: Vendor,
    folder: tempfile::TempDir,
    clock: Clock,
}

impl Machine {
    fn new(guest: Guest) -> Self {
        let (guest, folder) = (Arc::new(guest), tempfile::tempdir().unwrap());
        Self { vendor: Vendor::start(guest.clone()), guest, folder, clock: Clock::manual(NOW).0 }
    }

    /// With both services named.
    fn open(&self) -> Result<Arc<dyn Platform>, String> {
        self.open_with("pcs = 'URL/sgx/certification/v4/'\nkds = 'URL'", b"build")
    }

    fn open_with(&self, table: &str, build: &[u8]) -> Result<Arc<dyn Platform>, String> {
        let settings = settings(&table.replace("URL", &self.vendor.url))?;
        let kind = settings.choose(&*self.guest).unwrap();
        let choice = Choice::new(kind, &settings, Key::generate(), Some(self.folder.path()));
        let opened = choice.open_on(self.guest.clone(), Digest::of(build), self.clock.clone());
        opened.map_err(|error| error.to_string())
    }

    fn claims(&self, platform: &Arc<dyn Platform>) -> Claims {
        platform.evidence(&DATA).unwrap().verify(self.clock.now()).unwrap()
    }
}

fn settings(table: &str) -> Result<Settings, String> {
    let file = ConfigFile::new(Path::new("phoenix.toml"), table.as_bytes());
    file.parse().map_err(|error| error.to_string())
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, impl ToString>, cause: &str) {
    let error = result.map_err(|error| error.to_string()).unwrap_err();
    assert!(error.contains(cause), "{cause:?} is not in {error:?}");
}

#[test]
fn the_platform_is_detected_unless_it_is_named() {
    use PlatformKind::*;
    let detect = Settings::default();
    assert_eq!(detect.choose(&Guest::intel(3)), Some(Sgx));
    assert_eq!(detect.choose(&Guest::intel(4)), Some(Tdx));
    assert_eq!(detect.choose(&Guest::amd("Milan", 2, false)), Some(Snp));
    assert_eq!(settings("kind = 'sim'").unwrap().choose(&Guest::intel(4)), Some(Sim));
    if crate::offers().iter().all(|offer| !offer.present) {
        assert_eq!(detect.for_one_machine(), Sim);
        assert_fails(detect.for_fleet(), "set platform = \"sim\"");
    }
}

#[test]
fn no_setting_moves_a_confidential_platforms_interface() {
    assert_fails(settings("kind = 'snp'\ndevice = '/tmp/mock'"), "need kind = \"tpm\"");
    assert_fails(settings("kind = 'tpm'\npcrs = [24]"), "from 0 to 23");
    assert_fails(settings("pcs = 'pccs:8081'"), "starts with https://");
    assert_fails(settings("kdss = 'https://kds.test'"), "did you mean");
}
