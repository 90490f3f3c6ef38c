//! TDX and SEV-SNP, through configfs (Linux's `Documentation/ABI/testing/configfs-tsm-report`).

use std::sync::Arc;

use secret::Key;
use tee::{PlatformKind, Reader, Refusal, ReportData, amd};

use crate::hardware::{Driver, Report, key_from};
use crate::kernel::{Kernel, SEV_GUEST, at};

#[derive(Debug)]
pub(crate) struct Tsm {
    kind: PlatformKind,
    kernel: Arc<dyn Kernel>,
}

/// A folder for one report, removed when it is dropped.
struct Entry<'a> {
    kernel: &'a dyn Kernel,
    folder: String,
    writes: u32,
}

pub(crate) const REPORTS: &str = "/sys/kernel/config/tsm/report";
/// The guest's policy, its measurement and the firmware's versions. Without the policy, the same
/// image would get the same key in debug mode.
const KEY_FIELDS: u64 = 1 << 0 | 1 << 3 | 1 << 5;

impl Tsm {
    pub(crate) fn new(kind: PlatformKind, kernel: Arc<dyn Kernel>) -> Self {
        Self { kind, kernel }
    }
}

impl Driver for Tsm {
    fn report(&self, data: &ReportData) -> Result<Report, String> {
        let (is_snp, mut entry) = (self.kind == PlatformKind::Snp, Entry::make(&*self.kernel)?);
        let provider = entry.text("provider")?;
        if provider != if is_snp { "sev_guest" } else { "tdx_guest" } {
            return Err(format!("this machine's reports come from {provider}"));
        }
        if is_snp {
            // Under a paravisor, the kernel refuses to report for a level above its own.
            entry.write("privlevel", entry.text("privlevel_floor")?.as_bytes())?;
        }
        entry.write("inblob", &data.0)?;
        let bytes = entry.read("outblob")?;
        let table = if is_snp { entry.read("auxblob").unwrap_or_default() } else { Vec::new() };
        if entry.text("generation")? != entry.writes.to_string() {
            return Err("another process changed the request for a report".into());
        }
        Ok(Report { bytes, from_host: certificates(&table).unwrap_or_default() })
    }

    fn sealing_root(&self) -> Result<Option<Key>, String> {
        if self.kind != PlatformKind::Snp {
            return Ok(None);
        }
        let report = self.report(&ReportData([0; 64]))?.bytes;
        let report = amd::Report::parse(&report).map_err(|refusal| refusal.to_string())?;
        let mut request = [0; 32];
        request[8..16].copy_from_slice(&KEY_FIELDS.to_le_bytes());
        request[16..20].copy_from_slice(&report.vmpl().to_le_bytes());
        request[24..].copy_from_slice(&report.launch_tcb());
        let response = at(SEV_GUEST, self.kernel.derive_snp_key(request))?;
        match response.expose().split_at_checked(32) {
            Some(([0, 0, 0, 0, ..], key)) => key_from(key),
            _ => Err("the firmware refused to derive a key".into()),
        }
    }
}

impl<'a> Entry<'a> {
    fn make(kernel: &'a dyn Kernel) -> Result<Self, String> {
        let folder = format!("{REPORTS}/phoenix-{}", hex::encode(secret::random::<8>()));
        at(REPORTS, kernel.make_folder(&folder))?;
        Ok(Self { kernel, folder, writes: 0 })
    }

    fn write(&mut self, name: &str, bytes: &[u8]) -> Result<(), String> {
        self.writes += 1;
        at(
            &format!("{REPORTS}/*/{name}"),
            self.kernel.write(&format!("{}/{name}", self.folder), bytes),
        )
    }

    fn read(&self, name: &str) -> Result<Vec<u8>, String> {
        at(&format!("{REPORTS}/*/{name}"), self.kernel.read(&format!("{}/{name}", self.folder)))
    }

    fn text(&self, name: &str) -> Result<String, String> {
        Ok(notation::printable(String::from_utf8_lossy(&self.read(name)?).trim()))
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        _ = self.kernel.remove_folder(&self.folder);
    }
}

/// The items in the hypervisor's table (AMD publication 56421, "SNP Extended Guest Request").
/// Each says by itself what it is, so their GUIDs matter only where the table ends.
pub(crate) fn certificates(table: &[u8]) -> Result<Vec<Vec<u8>>, Refusal> {
    const MOST: usize = 16;
    let (mut entries, mut items) = (Reader::new("table", table), Vec::new());
    while items.len() < MOST && entries.array()? != [0; 16] {
        let (offset, length) = (entries.u32_le()?, entries.u32_le()?);
        let mut item = Reader::new("table", table);
        item.take(offset as usize)?;
        items.push(item.take(length as usize)?.to_vec());
    }
    Ok(items)
}
