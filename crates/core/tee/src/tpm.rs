//! TPM 2.0 quotes (TCG "Trusted Platform Module Library", part 2: `TPMS_ATTEST`).
//!
//! No vendor stands behind an attestation key. [`Claims::root`] names it, or the CA above it, and
//! only a policy that names the same root accepts the quote.

use std::collections::BTreeMap;

use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_FIXED, RSA_PKCS1_2048_8192_SHA256, RSA_PSS_2048_8192_SHA256,
};
use clock::Time;
use notation::Format;
use secret::Digest;
use serde::{Deserialize, Serialize};
use serde_json::json;
use x509_cert::der::Decode;
use x509_cert::spki::SubjectPublicKeyInfoRef;

use crate::chain::{Chain, Dates};
use crate::x509::verifies;
use crate::{Claims, Endorsements, PlatformKind, Reader, Refusal, ReportData, Root};

/// What `TPM2_Quote` returned, and the values of which it signed only hashes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Quote {
    /// A `TPMS_ATTEST`.
    #[serde(with = "serde_bytes")]
    pub attest: Vec<u8>,
    /// A `TPMT_SIGNATURE`.
    #[serde(with = "serde_bytes")]
    pub signature: Vec<u8>,
    /// The attestation key's DER `SubjectPublicKeyInfo`.
    #[serde(with = "serde_bytes")]
    pub key: Vec<u8>,
    pub pcrs: Pcrs,
    /// The TPM signs its SHA-256, because many take fewer than 64 bytes.
    pub report_data: ReportData,
}

/// Values in the SHA-256 bank, by number.
pub type Pcrs = BTreeMap<u8, Digest>;

const FORMAT: Format = Format::new("TPM quote", 1);
/// A restricted key signs what starts with this only if the TPM itself wrote it.
const GENERATED: u32 = 0xff54_4347;
const ATTEST_QUOTE: u16 = 0x8018;
const SHA256: u16 = 0x000b;
const RSASSA: u16 = 0x0014;
const RSAPSS: u16 = 0x0016;
const ECDSA: u16 = 0x0018;

/// The identity of a machine whose quotes cover exactly these PCRs.
pub fn identity(pcrs: &Pcrs) -> Digest {
    let (numbers, values): (Vec<u8>, Vec<_>) = pcrs.iter().map(|(&n, value)| (n, value.0)).unzip();
    Digest::of_parts("phoenix tpm identity 1", &[&numbers, values.as_flattened()])
}

pub(crate) fn verify(report: &[u8], collateral: &[u8], now: Time) -> Result<Claims, Refusal> {
    let quote: Quote = FORMAT.decode(report).map_err(|e| Refusal::Malformed(e.to_string()))?;
    quote.check_signature()?;
    let digest = quote.check_contents()?;

    let (endorsements, mut dates) = (Endorsements::decode(collateral)?, Dates::at(now));
    let (given, key) = (endorsements.certificates()?, Digest::of(&quote.key));
    let (root, crl_checked) = match given.iter().find(|it| it.key_info() == quote.key) {
        None if endorsements == Endorsements::default() => (key, false),
        None => return Err(Refusal::NotGenuine("no certificate is for the TPM's key".into())),
        Some(leaf) => {
            let chain = Chain::to_any_root(leaf, &given, &mut dates)?;
            let cleared = endorsements.check_crls(&chain, &mut dates)?;
            let issued = chain.certificates().len() - 1;
            let all_cleared = issued > 0 && (0..issued).all(|place| cleared.contains(&place));
            // A CA is named by its whole certificate. A restricted key will sign a certificate for
            // any user of the TPM, so by its key alone it could pose as the CA of a software key.
            (if issued == 0 { key } else { Digest::of(chain.top().der()) }, all_cleared)
        }
    };
    Ok(Claims {
        measurement: digest.0.to_vec(),
        root: Some(Root::Tpm(root)),
        hardware: Some(key.to_string()),
        crl_checked,
        expires: dates.expires,
        details: vec![("pcrs", json!(quote.pcrs))],
        ..Claims::new(PlatformKind::Tpm, identity(&quote.pcrs), quote.report_data)
    })
}

impl Quote {
    /// As [`Evidence::report`](crate::Evidence::report) has it.
    pub fn encode(&self) -> Vec<u8> {
        FORMAT.encode(self)
    }

    fn check_signature(&self) -> Result<(), Refusal> {
        let key = SubjectPublicKeyInfoRef::from_der(&self.key);
        let key = key.map_err(|_| Refusal::Malformed("the TPM's key is damaged".into()))?;
        let (key, signed) = (key.subject_public_key.raw_bytes(), &self.attest);
        let mut reader = Reader::new("TPM's signature", &self.signature);
        let valid = match (reader.u16_be()?, reader.u16_be()?) {
            (RSASSA, SHA256) => verifies(&RSA_PKCS1_2048_8192_SHA256, key, signed, reader.tpm2b()?),
            (RSAPSS, SHA256) => verifies(&RSA_PSS_2048_8192_SHA256, key, signed, reader.tpm2b()?),
            (ECDSA, SHA256) => {
                let pad = |n: &[u8]| [&vec![0; 32_usize.saturating_sub(n.len())], n].concat();
                let signature = [pad(reader.tpm2b()?), pad(reader.tpm2b()?)].concat();
                verifies(&ECDSA_P256_SHA256_FIXED, key, signed, &signature)
            }
            _ => return Err(Refusal::Malformed("the quote is not signed in a known way".into())),
        };
        if !valid || !reader.rest().is_empty() {
            return Err(Refusal::NotGenuine("the quote's signature is not the TPM key's".into()));
        }
        Ok(())
    }

    /// Returns the digest of the PCRs.
    fn check_contents(&self) -> Result<Digest, Refusal> {
        let refuse = |cause: &str| Err(Refusal::NotGenuine(cause.into()));
        let mut reader = Reader::new("TPM quote", &self.attest);
        if (reader.u32_be()?, reader.u16_be()?) != (GENERATED, ATTEST_QUOTE) {
            return refuse("what the key signed is not a quote that a TPM made");
        }
        let (_signer, extra_data) = (reader.tpm2b()?, reader.tpm2b()?);
        if extra_data != Digest::of(&self.report_data.0).0 {
            return refuse("the TPM signed other report data");
        }
        let _clock_and_firmware = reader.take(17 + 8)?;
        if (reader.u32_be()?, reader.u16_be()?) != (1, SHA256) {
            return refuse("the quote is not of the SHA-256 bank alone");
        }
        let [size] = reader.array()?;
        let bitmap = reader.take(size.into())?;
        let selected = (0..bitmap.len() * 8).filter(|pcr| bitmap[pcr / 8] >> (pcr % 8) & 1 == 1);
        if self.pcrs.is_empty() || !selected.eq(self.pcrs.keys().map(|&pcr| usize::from(pcr))) {
            return refuse("the TPM signed another selection of PCRs");
        }
        let digest = Digest::of(&self.pcrs.values().flat_map(|it| it.0).collect::<Vec<_>>());
        if reader.tpm2b()? != digest.0 || !reader.rest().is_empty() {
            return refuse("the TPM signed other PCR values");
        }
        Ok(digest)
    }
}
