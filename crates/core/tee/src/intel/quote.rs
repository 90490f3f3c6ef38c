//! The layout of a quote, in versions 3, 4 and 5.

use crate::{PlatformKind, Reader, Refusal};

/// Each part has the length that its kind demands. Nothing is verified yet.
#[derive(Debug)]
pub(super) struct Quote<'a> {
    pub(super) version: u16,
    pub(super) platform: PlatformKind,
    pub(super) body: &'a [u8],
    /// The header and the body.
    pub(super) signed: &'a [u8],
    pub(super) signature: &'a [u8],
    pub(super) attestation_key: &'a [u8],
    pub(super) qe_report: &'a [u8],
    pub(super) qe_signature: &'a [u8],
    pub(super) authentication: &'a [u8],
    pub(super) pck_chain: Option<&'a [u8]>,
}

const ECDSA_P256: u16 = 2;
const INTEL: u128 = 0x939a_7233_f79c_4ca9_940a_0db3_957f_0607;
const ENCLAVE_REPORT: usize = 384;
/// Of TDX 1.0, 1.5, and 1.5 with its extensions.
const TD_REPORTS: [usize; 3] = [584, 648, 885];
const PCK_CHAIN: u16 = 5;
const QE_REPORT: u16 = 6;

impl<'a> Quote<'a> {
    /// Bytes after the end are ignored: drivers hand over their whole buffer.
    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self, Refusal> {
        let unknown = |what: String| Err(Refusal::Malformed(format!("{what} is unknown")));
        let mut reader = Reader::new("quote", bytes);
        let (version, key_type, tee) = (reader.u16_le()?, reader.u16_le()?, reader.u32_le()?);
        let (_versions, vendor, _user_data) = (reader.take(4)?, reader.array()?, reader.take(20)?);
        let platform = match (version, tee) {
            (3..=5, 0) => PlatformKind::Sgx,
            (4..=5, 0x81) => PlatformKind::Tdx,
            _ => return unknown(format!("quote version {version} for TEE type {tee:#x}")),
        };
        if key_type != ECDSA_P256 || u128::from_be_bytes(vendor) != INTEL {
            return unknown(
                "the quote's kind of key, or the vendor of its quoting enclave,".into(),
            );
        }
        let described = match version {
            5 => Some((reader.u16_le()?, reader.u32_le()? as usize)),
            _ => None,
        };
        let length = match (platform, described) {
            (PlatformKind::Sgx, None | Some((1, ENCLAVE_REPORT))) => ENCLAVE_REPORT,
            (PlatformKind::Tdx, None) => TD_REPORTS[0],
            (PlatformKind::Tdx, Some((kind @ 2..=4, length)))
                if length == TD_REPORTS[usize::from(kind) - 2] =>
            {
                length
            }
            _ => return unknown("the quote's type of body".into()),
        };
        let body = reader.take(length)?;
        let signed = &bytes[..bytes.len() - reader.rest().len()];

        let mut reader = Reader::new("quote", sized(&mut reader)?);
        let (signature, attestation_key) = (reader.take(64)?, reader.take(64)?);
        if version > 3 {
            if reader.u16_le()? != QE_REPORT {
                return unknown("the quote's type of certification".into());
            }
            reader = Reader::new("quote", sized(&mut reader)?);
        }
        let (qe_report, qe_signature) = (reader.take(ENCLAVE_REPORT)?, reader.take(64)?);
        let length = reader.u16_le()?;
        let authentication = reader.take(length.into())?;
        let (kind, certification) = (reader.u16_le()?, sized(&mut reader)?);
        Ok(Self {
            version,
            platform,
            body,
            signed,
            signature,
            attestation_key,
            qe_report,
            qe_signature,
            authentication,
            pck_chain: (kind == PCK_CHAIN).then_some(certification),
        })
    }
}

fn sized<'a>(reader: &mut Reader<'a>) -> Result<&'a [u8], Refusal> {
    let length = reader.u32_le()?;
    reader.take(length as usize)
}
