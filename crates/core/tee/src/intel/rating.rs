//! Finds a quote's firmware in Intel's tables, by the steps in the API of Intel's Provisioning
//! Certification Service, version 4.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::Value;

use super::body;
use super::collateral::array;
use super::pck::Pck;
use super::quote::Quote;
use crate::reader::field;
use crate::{PlatformKind, Refusal, TcbStatus};

#[derive(Debug)]
pub(super) struct Rating {
    pub(super) status: TcbStatus,
    pub(super) advisories: Vec<String>,
    pub(super) details: Vec<(&'static str, Value)>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct TcbInfo {
    id: String,
    version: u32,
    #[serde(deserialize_with = "array")]
    fmspc: [u8; 6],
    #[serde(deserialize_with = "array")]
    pce_id: [u8; 2],
    tcb_type: u32,
    tcb_evaluation_data_number: u32,
    tdx_module: Option<Module>,
    #[serde(default)]
    tdx_module_identities: Vec<Module>,
    tcb_levels: Vec<Level<PlatformTcb>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct QeIdentity {
    id: String,
    version: u32,
    #[serde(deserialize_with = "array")]
    miscselect: [u8; 4],
    #[serde(deserialize_with = "array")]
    miscselect_mask: [u8; 4],
    #[serde(deserialize_with = "array")]
    attributes: [u8; 16],
    #[serde(deserialize_with = "array")]
    attributes_mask: [u8; 16],
    #[serde(deserialize_with = "array")]
    mrsigner: [u8; 32],
    isvprodid: u16,
    tcb_levels: Vec<Level<Version>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Module {
    #[serde(default)]
    id: String,
    #[serde(deserialize_with = "array")]
    mrsigner: [u8; 48],
    #[serde(deserialize_with = "array")]
    attributes: [u8; 8],
    #[serde(deserialize_with = "array")]
    attributes_mask: [u8; 8],
    #[serde(default)]
    tcb_levels: Vec<Level<Version>>,
}

#[derive(Debug, Deserialize)]
struct Level<T> {
    tcb: T,
    #[serde(rename = "tcbStatus")]
    status: String,
    #[serde(default, rename = "advisoryIDs")]
    advisories: Vec<String>,
}

/// Its fields are in the order by which Intel sorts levels.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
struct PlatformTcb {
    sgxtcbcomponents: [Component; 16],
    pcesvn: u16,
    tdxtcbcomponents: Option<[Component; 16]>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
struct Component {
    svn: u8,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
struct Version {
    isvsvn: u16,
}

/// The ratings of the parts, so far.
#[derive(Default)]
struct Parts {
    statuses: Vec<(&'static str, TcbStatus)>,
    advisories: BTreeSet<String>,
}

pub(super) fn rate(
    quote: &Quote<'_>,
    pck: &Pck,
    info: &TcbInfo,
    qe: &QeIdentity,
) -> Result<Rating, Refusal> {
    let is_tdx = quote.platform == PlatformKind::Tdx;
    let ids = if is_tdx { ("TDX", "TD_QE") } else { ("SGX", "QE") };
    if (&*info.id, &*qe.id) != ids || (info.fmspc, info.pce_id) != (pck.fmspc, pck.pce_id) {
        let (platform, fmspc) = (quote.platform, pck.needs().fmspc);
        let cause = format!("the collateral is not that of {platform} with FMSPC {fmspc}");
        return Err(Refusal::Incomplete(cause));
    }
    if (info.version, info.tcb_type, qe.version) != (3, 0, 2) {
        return Err(Refusal::Malformed("the version of Intel's tables is unknown".into()));
    }

    let mut parts = Parts::default();
    let signer = body::signer(quote.qe_report);
    let miscselect = u32::from_le_bytes(field(quote.qe_report, 16)).to_be_bytes();
    if (signer.key.0, signer.product) != (qe.mrsigner, qe.isvprodid)
        || !matches(&miscselect, &qe.miscselect_mask, &qe.miscselect)
        || !matches(&quote.qe_report[48..64], &qe.attributes_mask, &qe.attributes)
    {
        return Err(Refusal::NotGenuine("the quoting enclave is not Intel's".into()));
    }
    let fits = |level: &Version| level.isvsvn <= signer.version;
    parts.add("qe_status", "the quoting enclave", &qe.tcb_levels, fits)?;

    if is_tdx {
        // The module may have been updated since the launch. Both versions have held the secrets.
        for versions in [quote.body.get(..16), quote.body.get(584..600)].into_iter().flatten() {
            parts.add_platform(info, pck, Some(versions))?;
            parts.add_module(info, quote.body, versions)?;
        }
    } else {
        parts.add_platform(info, pck, None)?;
    }
    Ok(parts.conclude(info))
}

impl Parts {
    fn add_platform(
        &mut self,
        info: &TcbInfo,
        pck: &Pck,
        tdx: Option<&[u8]>,
    ) -> Result<(), Refusal> {
        let reaches = |found: &[u8], least: &[Component]| {
            found.iter().zip(least).all(|(&found, least)| found >= least.svn)
        };
        self.add("platform_status", "the platform's firmware", &info.tcb_levels, |level| {
            let tdx_fits = |found: &[u8]| {
                // A module with a major version has a table of its own for the first two.
                let from = if found[1] > 0 { 2 } else { 0 };
                level
                    .tdxtcbcomponents
                    .as_ref()
                    .is_some_and(|it| reaches(&found[from..], &it[from..]))
            };
            reaches(&pck.components, &level.sgxtcbcomponents)
                && pck.pce_svn >= level.pcesvn
                && tdx.is_none_or(tdx_fits)
        })
    }

    fn add_module(&mut self, info: &TcbInfo, body: &[u8], versions: &[u8]) -> Result<(), Refusal> {
        const PART: &str = "the TDX module";
        let (version, major) = (versions[0], versions[1]);
        let id = format!("TDX_{major:02X}");
        let module = match major {
            0 => info.tdx_module.as_ref(),
            _ => info.tdx_module_identities.iter().find(|it| it.id.eq_ignore_ascii_case(&id)),
        };
        let module = module.ok_or(Refusal::NoTcbLevel(PART))?;
        if body[64..112] != module.mrsigner
            || !matches(&body[112..120], &module.attributes_mask, &module.attributes)
        {
            return Err(Refusal::NotGenuine("the TDX module is not Intel's".into()));
        }
        if major == 0 {
            return Ok(());
        }
        self.add("tdx_module_status", PART, &module.tcb_levels, |it| it.isvsvn <= version.into())
    }

    /// Rates one part by the highest level that it reaches.
    fn add<T: Ord>(
        &mut self,
        field: &'static str,
        part: &'static str,
        levels: &[Level<T>],
        reaches: impl Fn(&T) -> bool,
    ) -> Result<(), Refusal> {
        let level = levels.iter().filter(|it| reaches(&it.tcb)).max_by_key(|it| &it.tcb);
        let level = level.ok_or(Refusal::NoTcbLevel(part))?;
        if level.status == "Revoked" {
            return Err(Refusal::Revoked(format!("this version of {part}")));
        }
        let status = TcbStatus::deserialize(Value::from(&*level.status))
            .map_err(|_| Refusal::Malformed(format!("Intel's rating of {part} is unknown")))?;
        self.statuses.push((field, status));
        self.advisories.extend(level.advisories.iter().cloned());
        Ok(())
    }

    /// The whole has each fault that any part has.
    fn conclude(self, info: &TcbInfo) -> Rating {
        use TcbStatus::*;
        let any = |among: &[TcbStatus]| self.statuses.iter().any(|(_, it)| among.contains(it));
        let both = ConfigurationAndSWHardeningNeeded;
        let status = match (
            any(&[OutOfDate, OutOfDateConfigurationNeeded]),
            any(&[ConfigurationNeeded, OutOfDateConfigurationNeeded, both]),
            any(&[SWHardeningNeeded, both]),
        ) {
            (true, true, _) => OutOfDateConfigurationNeeded,
            (true, false, _) => OutOfDate,
            (false, true, true) => both,
            (false, true, false) => ConfigurationNeeded,
            (false, false, true) => SWHardeningNeeded,
            (false, false, false) => UpToDate,
        };
        let mut details = vec![("tcb_eval_number", info.tcb_evaluation_data_number.into())];
        for (field, status) in self.statuses {
            if details.iter().all(|(shown, _)| *shown != field) {
                details.push((field, status.to_string().into()));
            }
        }
        Rating { status, advisories: self.advisories.into_iter().collect(), details }
    }
}

fn matches(found: &[u8], mask: &[u8], wanted: &[u8]) -> bool {
    found.iter().zip(mask).zip(wanted).all(|((found, mask), wanted)| found & mask == wanted & mask)
}
