//! Process 1 of a VM image. The `boot` crate does the work; this adds the VM's evidence.

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use boot::{Role, layout};
use manifest::Manifest;
use platform::Choice;
use secret::Key;
use tee::ReportData;

use super::run::file::ConclaveFile;
use crate::config::Tables;
use crate::failure::Failure;
use crate::output::print;
use crate::state::{Keeper, State};

/// Starts the line of the console that has the evidence, in Base64.
pub(crate) const EVIDENCE: &str = "phoenix: evidence ";

pub(crate) fn run() -> ! {
    boot::run(|role, file| announce(role, file).map_err(|it| it.to_string()))
}

/// Nobody can log in to ask for it, and a policy needs it before any provisioner accepts the VM.
fn announce(role: Role, path: &Path) -> Result<(), Failure> {
    let state = State::locate(Some(layout::STATE.into()), Keeper::Run)?;
    let (manifest, wanted, time) = if role == Role::Programs {
        let file = ConclaveFile::read(path)?;
        (Manifest::programs(file.archive(&state)?.1), file.conclave.platform, file.time)
    } else {
        match Tables::read(path)? {
            (file, Tables { provisioner: Some(mut table), time, .. }) => {
                table.platform.resolve(&file);
                (Manifest::provisioner(), table.platform, time)
            }
            (_, Tables { edge, time, .. }) => (Manifest::edge(), edge.platform, time),
        }
    };
    let time = time.ok_or_else(|| Failure::usage("the config disk has no [time] table"))?;
    let none =
        |_| Failure::new("this VM has no TDX, SEV-SNP or TPM that the image has a driver for");
    let (kind, collateral) = (wanted.for_fleet().map_err(none)?, state.path().join("collateral"));
    let platform = Choice::new(kind, &wanted, Key::generate(), Some(&collateral));
    let build = conclave::identity(&manifest.with_time(time.trust))?;
    // For no role and no channel, so that it opens nothing.
    let evidence = platform.open(build)?.evidence(&ReportData([0; 64]))?;
    print(format!("{EVIDENCE}{}", STANDARD.encode(evidence.to_file())));
    Ok(())
}
