//! Keeps the collateral that travels with this machine's evidence.
//!
//! Collateral is good if the evidence verifies with it. That one test covers expiry, a firmware
//! update, a damaged cache and a service that lies.

mod service;
mod vendors;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clock::{Clock, Time};
use notation::file::{self, Readers};
use notation::{Format, Size, log};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
pub(crate) use service::Url;
use service::{Client, Outage};
use tee::{Endorsements, Evidence, PlatformKind};

use crate::Settings;

#[derive(Debug)]
pub(crate) struct Supply {
    kind: PlatformKind,
    settings: Settings,
    cache: Option<PathBuf>,
    clock: Clock,
    held: Mutex<Option<Held>>,
    /// Locked during a fetch, so that there is one at a time.
    turn: Mutex<BackOff>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Held {
    #[serde(with = "serde_bytes")]
    collateral: Vec<u8>,
    refresh: Time,
}

#[derive(Debug, Default)]
struct BackOff {
    failures: u32,
    /// When to try again, and why not before.
    pause: Option<(Time, String)>,
}

const FORMAT: Format = Format::new("cached collateral", 1);
const LONGEST: Size = Size::kib(96);
/// Intel's collateral lasts 30 days, so this leaves 29 for an outage.
const REFRESH: Duration = Duration::from_secs(24 * 3600);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// Less than a member waits for init.
const DEADLINE: Duration = Duration::from_secs(10);

impl Supply {
    pub(crate) fn new(
        kind: PlatformKind,
        settings: &Settings,
        folder: Option<PathBuf>,
        clock: Clock,
    ) -> Arc<Self> {
        let cache = folder.map(|folder| folder.join(kind.to_string()));
        let stored = cache.as_ref().and_then(|path| file::read(path, Size::mib(1)).ok());
        let held = Mutex::new(stored.and_then(|bytes| FORMAT.decode(&bytes).ok()));
        Arc::new(Self {
            kind,
            settings: settings.clone(),
            cache,
            clock,
            held,
            turn: Mutex::default(),
        })
    }

    /// Adds collateral with which `bare` verifies. It waits for a service only if it has none.
    pub(crate) fn complete(
        self: &Arc<Self>,
        bare: Evidence,
        from_host: &[Vec<u8>],
    ) -> Result<Evidence, String> {
        let Some(service) = self.service() else {
            return self.at_hand(&bare, from_host).map_err(|cause| cause + self.advice());
        };
        if let Some((evidence, refresh)) = self.cached(&bare) {
            if refresh <= self.clock.now() {
                self.refresh_in_background(service, bare, from_host);
            }
            return Ok(evidence);
        }
        let mut turn = self.turn.lock();
        // Whoever had the turn may have fetched it.
        if let Some((evidence, _)) = self.cached(&bare) {
            return Ok(evidence);
        }
        let fetched = self.fetch(&mut turn, service, &bare, from_host);
        fetched.or_else(|outage| self.at_hand(&bare, from_host).map_err(|_| outage))
    }

    fn refresh_in_background(
        self: &Arc<Self>,
        service: &Url,
        bare: Evidence,
        from_host: &[Vec<u8>],
    ) {
        if self.turn.try_lock().is_none_or(|turn| turn.reason(self.clock.now()).is_some()) {
            return;
        }
        let (supply, service, from_host) = (self.clone(), service.clone(), from_host.to_vec());
        _ = std::thread::Builder::new().name("collateral".into()).spawn(move || {
            let mut turn = supply.turn.lock();
            let due =
                supply.held.lock().as_ref().is_some_and(|it| it.refresh <= supply.clock.now());
            if due && turn.reason(supply.clock.now()).is_none() {
                let fetched = supply.fetch(&mut turn, &service, &bare, &from_host);
                _ = fetched.map_err(|cause| log(format_args!("{cause}; the old still serves")));
            }
        });
    }

    fn fetch(
        &self,
        turn: &mut BackOff,
        service: &Url,
        bare: &Evidence,
        from_host: &[Vec<u8>],
    ) -> Result<Evidence, String> {
        if let Some(reason) = turn.reason(self.clock.now()) {
            return Err(reason.into());
        }
        let fetched = self.download(service, bare, from_host).and_then(|collateral| {
            Ok(self
                .check(bare, collateral)
                .map_err(|cause| format!("with what it sent, {cause}"))?)
        });
        let now = self.clock.now();
        let (evidence, expires) = fetched.map_err(|Outage { cause, retry_after }| {
            let pause = LONGEST_PAUSE.min(Duration::from_secs(1 << turn.failures.min(16)));
            let cause = format!("cannot get collateral from {service}: {cause}");
            turn.pause = Some((now + pause.max(retry_after), cause.clone()));
            turn.failures += 1;
            cause
        })?;
        *turn = BackOff::default();
        let half_life = expires.map_or(REFRESH, |expires| (expires - now) / 2);
        let refresh = now + half_life.clamp(LONGEST_PAUSE, REFRESH);
        self.keep(Held { collateral: evidence.collateral.clone(), refresh });
        Ok(evidence)
    }

    fn download(
        &self,
        service: &Url,
        bare: &Evidence,
        from_host: &[Vec<u8>],
    ) -> Result<Vec<u8>, Outage> {
        let ca = self.settings.ca.as_deref().map(read).transpose()?;
        let client = Client::new(ca.as_deref(), &self.clock, DEADLINE)?;
        match self.kind {
            PlatformKind::Snp => {
                vendors::amd(&client, service, bare, &self.endorsements(from_host)?)
            }
            _ => vendors::intel(&client, service, self.settings.root_crl.as_ref(), &bare.report),
        }
    }

    fn cached(&self, bare: &Evidence) -> Option<(Evidence, Time)> {
        let Held { collateral, refresh } = self.held.lock().clone()?;
        Some((self.check(bare, collateral).ok()?.0, refresh))
    }

    fn keep(&self, held: Held) {
        if let Some(path) = &self.cache {
            let written = path.parent().map_or(Ok(()), file::create_private_folder);
            let written =
                written.and_then(|()| file::replace(path, &FORMAT.encode(&held), Readers::Anyone));
            _ = written.map_err(|error| log(format_args!("{}: {error}", path.display())));
        }
        *self.held.lock() = Some(held);
    }

    /// From the hypervisor and the operator's files, which are read again each time.
    fn at_hand(&self, bare: &Evidence, from_host: &[Vec<u8>]) -> Result<Evidence, String> {
        let collateral = match self.kind {
            PlatformKind::Snp | PlatformKind::Tpm => self.endorsements(from_host)?.encode(),
            _ => self.settings.collateral.as_deref().map(read).transpose()?.unwrap_or_default(),
        };
        Ok(self.check(bare, collateral)?.0)
    }

    fn endorsements(&self, from_host: &[Vec<u8>]) -> Result<Endorsements, String> {
        let mut all = Endorsements::default();
        // A hypervisor's table may hold things of its own.
        from_host.iter().for_each(|item| _ = all.add(item));
        for path in self.settings.cert.iter() {
            all.add(&read(path)?).map_err(|refusal| format!("{path}: {refusal}"))?;
        }
        Ok(all)
    }

    /// Also returns when it expires.
    fn check(
        &self,
        bare: &Evidence,
        collateral: Vec<u8>,
    ) -> Result<(Evidence, Option<Time>), String> {
        if collateral.len() > LONGEST.as_usize() {
            return Err(format!("the collateral is over {LONGEST}"));
        }
        let evidence = Evidence { collateral, ..bare.clone() };
        let claims = evidence.verify(self.clock.now()).map_err(|refusal| refusal.to_string())?;
        Ok((evidence, claims.expires))
    }

    fn service(&self) -> Option<&Url> {
        match self.kind {
            PlatformKind::Sgx | PlatformKind::Tdx => self.settings.pcs.as_ref(),
            PlatformKind::Snp => self.settings.kds.as_ref(),
            PlatformKind::Tpm | PlatformKind::Sim => None,
        }
    }

    fn advice(&self) -> &'static str {
        match self.kind {
            PlatformKind::Sgx | PlatformKind::Tdx => {
                "; the platform's table takes `pcs` or `collateral`"
            }
            PlatformKind::Snp => "; the platform's table takes `kds` or `cert`",
            PlatformKind::Tpm | PlatformKind::Sim => "",
        }
    }
}

impl BackOff {
    fn reason(&self, now: Time) -> Option<&str> {
        self.pause.as_ref().filter(|(until, _)| now < *until).map(|(_, reason)| &**reason)
    }
}

fn read(path: &str) -> Result<Vec<u8>, String> {
    file::read(Path::new(path), Size::mib(1)).map_err(|error| format!("{path}: {error}"))
}
