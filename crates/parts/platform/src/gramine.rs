//! SGX, through Gramine's `/dev/attestation`.

use std::sync::Arc;

use parking_lot::Mutex;
use secret::{Key, Secret};
use tee::ReportData;

use crate::hardware::{Driver, Report, key_from};
use crate::kernel::{Kernel, at};

/// Locked, because the whole enclave has one file for report data.
#[derive(Debug)]
pub(crate) struct Gramine(Mutex<Arc<dyn Kernel>>);

pub(crate) const TYPE: &str = "/dev/attestation/attestation_type";
pub(crate) const QUOTE: &str = "/dev/attestation/quote";
pub(crate) const ADVICE: &str = "Gramine's manifest needs sgx.remote_attestation = \"dcap\"";
const REPORT_DATA: &str = "/dev/attestation/user_report_data";
const KEY: &str = "/dev/attestation/keys/_sgx_mrenclave";
/// Every enclave of that signer can derive it, so it is used only where an owner asks for that.
const SIGNERS_KEY: &str = "/dev/attestation/keys/_sgx_mrsigner";

impl Gramine {
    pub(crate) fn new(kernel: Arc<dyn Kernel>) -> Self {
        Self(Mutex::new(kernel))
    }
}

impl Driver for Gramine {
    fn report(&self, data: &ReportData) -> Result<Report, String> {
        let kernel = self.0.lock();
        if at(TYPE, kernel.read(TYPE))?.trim_ascii() != b"dcap" {
            return Err(ADVICE.into());
        }
        at(REPORT_DATA, kernel.write(REPORT_DATA, &data.0))?;
        Ok(Report { bytes: at(QUOTE, kernel.read(QUOTE))?, ..Report::default() })
    }

    fn sealing_root(&self) -> Result<Option<Key>, String> {
        key_from(Secret::new(at(KEY, self.0.lock().read(KEY))?).expose())
    }

    fn signers_sealing_root(&self) -> Result<Option<Key>, String> {
        key_from(Secret::new(at(SIGNERS_KEY, self.0.lock().read(SIGNERS_KEY))?).expose())
    }
}
