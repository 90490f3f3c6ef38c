//! SGX and TDX quotes (Intel's "ECDSA Quote Library API" and "TDX DCAP Quoting Library API").
//!
//! Intel's root certifies a processor's key, the PCK. That signs the quoting enclave's report,
//! which names the attestation key, which signs the quote. Intel's signed tables then rate the
//! firmware and the quoting enclave.

mod body;
mod collateral;
mod pck;
mod quote;
mod rating;

use aws_lc_rs::signature::ECDSA_P256_SHA256_FIXED;
pub use body::{enclave_identity, identity};
use clock::Time;
pub use collateral::Collateral;
use pck::Pck;
use quote::Quote;
use secret::Digest;

use crate::chain::{Chain, Dates};
use crate::claims::hex_value;
use crate::roots::Vendor;
use crate::x509::{Certificate, verifies};
use crate::{Claims, PlatformKind, Refusal};

/// Which collateral a quote needs, in the words of Intel's service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Needs {
    /// The processor's family, in hexadecimal.
    pub fmspc: String,
    /// `platform` or `processor`.
    pub ca: &'static str,
}

impl Needs {
    pub fn of(quote: &[u8]) -> Result<Self, Refusal> {
        let certificates = pck_certificates(&Quote::parse(quote)?, None)?;
        Ok(Pck::read(&certificates[0])?.needs())
    }
}

pub(crate) fn platform_of(quote: &[u8]) -> Result<PlatformKind, Refusal> {
    Ok(Quote::parse(quote)?.platform)
}

pub(crate) fn verify(quote: &[u8], collateral: &[u8], now: Time) -> Result<Claims, Refusal> {
    let (quote, mut dates) = (Quote::parse(quote)?, Dates::at(now));
    let collateral =
        (!collateral.is_empty()).then(|| Collateral::decode(collateral)).transpose()?;
    let given = pck_certificates(&quote, collateral.as_ref())?;
    let collateral =
        collateral.ok_or_else(|| Refusal::Incomplete("Intel's collateral is not given".into()))?;

    check_signatures(&quote, &given[0])?;
    let chain = Chain::to_vendor(Vendor::Intel, &given[0], &given, &mut dates)?;
    collateral.check_pck_chain(&chain, &mut dates)?;
    let pck = Pck::read(&given[0])?;
    let (tcb_info, qe_identity) = collateral.tables(&mut dates)?;
    let rating = rating::rate(&quote, &pck, &tcb_info, &qe_identity)?;

    let mut claims = body::claims(&quote);
    let needs = pck.needs();
    claims.details.extend([
        ("fmspc", needs.fmspc.into()),
        ("pck_ca", needs.ca.into()),
        ("cpu_svn", hex_value(&pck.components)),
        ("pce_svn", pck.pce_svn.into()),
    ]);
    claims.details.extend(rating.details);
    Ok(Claims {
        tcb: Some(rating.status),
        advisories: rating.advisories,
        crl_checked: true,
        hardware: Some(hex::encode(pck.ppid)),
        expires: dates.expires,
        ..claims
    })
}

/// Never empty, and the PCK's comes first.
fn pck_certificates(
    quote: &Quote<'_>,
    collateral: Option<&Collateral>,
) -> Result<Vec<Certificate>, Refusal> {
    let beside = collateral.and_then(|it| it.pck_certificate_chain.as_deref()).map(str::as_bytes);
    let pem = quote.pck_chain.or(beside).ok_or_else(|| {
        Refusal::Incomplete("the quote has no PCK certificate chain, nor has its collateral".into())
    })?;
    Certificate::read_all("PCK certificate chain", pem)
}

fn check_signatures(quote: &Quote<'_>, pck: &Certificate) -> Result<(), Refusal> {
    let refuse = |cause: &str| Err(Refusal::NotGenuine(cause.into()));
    let point = [&[4], quote.attestation_key].concat();
    if !verifies(&ECDSA_P256_SHA256_FIXED, &point, quote.signed, quote.signature) {
        return refuse("the quote's signature is not its attestation key's");
    }
    let vouched = Digest::of(&[quote.attestation_key, quote.authentication].concat());
    if quote.qe_report[320..] != [vouched.0, [0; 32]].concat() {
        return refuse("the quoting enclave does not vouch for the attestation key");
    }
    if !verifies(&ECDSA_P256_SHA256_FIXED, pck.key(), quote.qe_report, quote.qe_signature) {
        return refuse("the signature on the quoting enclave's report is not the PCK's");
    }
    Ok(())
}
