//! Mocks of configfs-tsm, `/dev/sev-guest` and Gramine's `/dev/attestation`, after their documents.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use secret::{Digest, Secret};
use testbed::{Amd, Intel};

use crate::kernel::Kernel;

#[derive(Debug)]
pub(super) struct Guest {
    pub(super) chip: Mutex<Chip>,
    pub(super) auxblob: Mutex<Vec<u8>>,
    /// Another process writes to each entry too.
    pub(super) meddled: AtomicBool,
    pub(super) entries: Mutex<HashMap<String, Entry>>,
}

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)]
pub(super) enum Chip {
    Intel(Intel),
    Amd(Amd),
}

#[derive(Debug, Default)]
pub(super) struct Entry {
    data: Vec<u8>,
    level: u8,
    generation: u32,
}

const REPORTS: &str = "/sys/kernel/config/tsm/report";

#[allow(clippy::disallowed_methods)]
impl Guest {
    pub(super) fn intel(version: u16) -> Self {
        let intel = Intel::new(version);
        tee::trust_test_root(&intel.root.der);
        Self::on(Chip::Intel(intel))
    }

    pub(super) fn amd(product: &str, version: u8, vlek: bool) -> Self {
        let amd = Amd::new(product, version, vlek);
        tee::trust_test_root(&amd.ark.der);
        Self::on(Chip::Amd(amd))
    }

    pub(super) fn on(chip: Chip) -> Self {
        let (auxblob, meddled, entries) = Default::default();
        Self { chip: Mutex::new(chip), auxblob, meddled, entries }
    }

    pub(super) fn with_intel<T>(&self, work: impl FnOnce(&mut Intel) -> T) -> T {
        let Chip::Intel(intel) = &mut *self.chip.lock() else { panic!("not Intel's") };
        work(intel)
    }

    pub(super) fn with_amd<T>(&self, work: impl FnOnce(&mut Amd) -> T) -> T {
        let Chip::Amd(amd) = &mut *self.chip.lock() else { panic!("not AMD's") };
        work(amd)
    }

    pub(super) fn supply(&self, items: &[&[u8]]) {
        let (mut table, mut offset) = (Vec::new(), 24 * (items.len() + 1));
        for item in items {
            let place = [offset, item.len()].map(|it| u32::try_from(it).unwrap().to_le_bytes());
            table.extend([&[0x63; 16], place.as_flattened()].concat());
            offset += item.len();
        }
        *self.auxblob.lock() = [table, vec![0; 24], items.concat()].concat();
    }
}

impl Kernel for Guest {
    fn exists(&self, path: &str) -> bool {
        match &*self.chip.lock() {
            Chip::Intel(Intel { version: 3, .. }) => path.starts_with("/dev/attestation/"),
            Chip::Intel(_) => ["/dev/tdx_guest", REPORTS].contains(&path),
            Chip::Amd(_) => ["/dev/sev-guest", REPORTS].contains(&path),
        }
    }

    fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        let ((folder, name), entries) = (path.rsplit_once('/').unwrap(), self.entries.lock());
        let entry = || entries.get(folder).ok_or(ErrorKind::NotFound);
        let data = || entry()?.data[..].try_into().map_err(|_| ErrorKind::InvalidInput);
        Ok(match (name, &*self.chip.lock()) {
            ("attestation_type", Chip::Intel(Intel { version: 3, .. })) => b"dcap".into(),
            ("_sgx_mrenclave", Chip::Intel(it)) => Digest::of(&it.body[48..96]).0[..16].into(),
            ("_sgx_mrsigner", Chip::Intel(it)) => Digest::of(&it.body[128..160]).0[..16].into(),
            ("quote" | "outblob", Chip::Intel(it)) => [it.quote(&data()?), vec![0; 70]].concat(),
            ("outblob", Chip::Amd(it)) if entry()?.level == it.body[0x30] => it.report(&data()?),
            ("auxblob", Chip::Amd(_)) => self.auxblob.lock().clone(),
            ("privlevel_floor", Chip::Amd(it)) => format!("{}\n", it.body[0x30]).into(),
            ("provider", Chip::Intel(_)) => b"tdx_guest\n".into(),
            ("provider", Chip::Amd(_)) => b"sev_guest\n".into(),
            ("generation", _) => format!("{}\n", entry()?.generation).into(),
            _ => return Err(ErrorKind::NotFound.into()),
        })
    }

    fn write(&self, path: &str, bytes: &[u8]) -> io::Result<()> {
        let ((folder, name), mut entries) = (path.rsplit_once('/').unwrap(), self.entries.lock());
        if folder == "/dev/attestation" {
            entries.entry(folder.into()).or_default();
        }
        let entry = entries.get_mut(folder).ok_or(ErrorKind::NotFound)?;
        match name {
            "inblob" | "user_report_data" => entry.data = bytes.into(),
            "privlevel" => entry.level = str::from_utf8(bytes).unwrap().parse().unwrap(),
            _ => return Err(ErrorKind::PermissionDenied.into()),
        }
        entry.generation += 1 + u32::from(self.meddled.load(Ordering::Relaxed));
        drop(entries);
        // Gives another thread the chance to come between this and the read.
        std::thread::yield_now();
        Ok(())
    }

    fn make_folder(&self, path: &str) -> io::Result<()> {
        if !self.exists(path.rsplit_once('/').unwrap().0) {
            return Err(ErrorKind::NotFound.into());
        }
        assert!(self.entries.lock().insert(path.into(), Entry::default()).is_none());
        Ok(())
    }

    fn remove_folder(&self, path: &str) -> io::Result<()> {
        self.entries.lock().remove(path).map(drop).ok_or(ErrorKind::NotFound.into())
    }

    /// Mixes in only the fields that the request selects.
    fn derive_snp_key(&self, request: [u8; 32]) -> io::Result<Secret> {
        self.with_amd(|Amd { body, .. }| {
            let fields = [(0, &body[0x08..0x10]), (3, &body[0x90..0xc0]), (5, &request[24..])];
            let mixed =
                fields.map(|(bit, field)| if request[8] >> bit & 1 == 1 { field } else { &[] });
            let mut response = [[0; 32], Digest::of_parts("chip", &mixed).0].concat();
            if request[16] < body[0x30] || request[24..] > body[0x1f0..0x1f8] {
                response[0] = 0x16;
            }
            Ok(Secret::new(response))
        })
    }
}
