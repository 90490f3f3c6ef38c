//! What the body of a quote says about the enclave or the trust domain.

use secret::Digest;

use super::quote::Quote;
use crate::claims::hex_value;
use crate::reader::{field, is_zero};
use crate::{Claims, EnclaveSigner, PlatformKind, ReportData, Risk};

// Intel's "TDX Module ABI", the table of ATTRIBUTES. Each bit of the low byte lets the host look in.
const UNDER_DEBUG: u64 = 0xff;
const SERVICE_TD: u64 = 1 << 17;
const SEPT_VE_DISABLE: u64 = 1 << 28;
const MIGRATABLE: u64 = 1 << 29;
const RESERVED: u64 = 0x3fff_ffff_0780_ff00;

pub(super) fn claims(quote: &Quote<'_>) -> Claims {
    let mut claims = match quote.platform {
        PlatformKind::Sgx => enclave(quote.body),
        _ => trust_domain(quote.body),
    };
    claims.details.insert(0, ("version", quote.version.into()));
    claims
}

/// Of an enclave's report; the quoting enclave has one too.
pub(super) fn signer(report: &[u8]) -> EnclaveSigner {
    EnclaveSigner {
        key: Digest(field(report, 128)),
        product: u16::from_le_bytes(field(report, 256)),
        version: u16::from_le_bytes(field(report, 258)),
    }
}

/// The identity in a bare quote of an enclave with this MRENCLAVE and CONFIGID.
pub fn enclave_identity(measurement: &[u8], config_id: &[u8]) -> Digest {
    Digest::of_parts("phoenix sgx identity 1", &[measurement, config_id])
}

fn enclave(body: &[u8]) -> Claims {
    let (measurement, config_id, signer) = (&body[64..96], &body[192..256], signer(body));
    let identity = enclave_identity(measurement, config_id);
    Claims {
        measurement: measurement.to_vec(),
        debug: body[48] & 2 != 0,
        signer: Some(signer),
        details: vec![
            ("mr_enclave", hex_value(measurement)),
            ("mr_signer", hex_value(&signer.key.0)),
            ("isv_prod_id", signer.product.into()),
            ("isv_svn", signer.version.into()),
            ("attributes", hex_value(&body[48..64])),
            ("config_id", hex_value(config_id)),
        ],
        ..Claims::new(PlatformKind::Sgx, identity, ReportData(field(body, 320)))
    }
}

/// The identity of a trust domain. `rtmrs` has all four, in order.
pub fn identity(
    mrtd: &[u8],
    config_id: &[u8],
    rtmrs: &[u8],
    service_td: &[u8],
    partition: u8,
) -> Digest {
    Digest::of_parts("phoenix tdx identity 1", &[mrtd, config_id, rtmrs, service_td, &[partition]])
}

fn trust_domain(body: &[u8]) -> Claims {
    let attributes = u64::from_le_bytes(field(body, 120));
    let (measurement, config_id, registers) = (&body[136..184], &body[184..232], &body[328..520]);
    // Older bodies lack these two, and then mean the same as zero.
    let service_td = body.get(600..648).unwrap_or(&[0; 48]);
    let partition = body.get(648).copied().unwrap_or(0);
    let places = [
        ("tee_tcb_svn", 0..16),
        ("mr_seam", 16..64),
        ("td_attributes", 120..128),
        ("xfam", 128..136),
        ("mr_td", 136..184),
        ("mr_config_id", 184..232),
        ("mr_owner", 232..280),
        ("mr_owner_config", 280..328),
        ("rtmr0", 328..376),
        ("rtmr1", 376..424),
        ("rtmr2", 424..472),
        ("rtmr3", 472..520),
        ("tee_tcb_svn2", 584..600),
        ("mr_servicetd", 600..648),
    ];
    let details =
        places.into_iter().filter_map(|(name, at)| Some((name, hex_value(body.get(at)?))));
    let identity = identity(measurement, config_id, registers, service_td, partition);
    Claims {
        measurement: measurement.to_vec(),
        debug: attributes & UNDER_DEBUG != 0,
        risks: Risk::those_that_apply(&[
            (attributes & MIGRATABLE != 0, Risk::Migration),
            (attributes & SERVICE_TD != 0 || !is_zero(service_td), Risk::ServiceTd),
            (attributes & SEPT_VE_DISABLE == 0, Risk::SeptVe),
            (attributes & RESERVED != 0, Risk::UnknownAttributes),
        ]),
        details: details.collect(),
        ..Claims::new(PlatformKind::Tdx, identity, ReportData(field(body, 520)))
    }
}
