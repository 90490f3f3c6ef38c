//! SEV-SNP reports (AMD publication 56860, "ATTESTATION_REPORT"), signed by a key that AMD has
//! certified (publication 57230).

use std::fmt;

use aws_lc_rs::signature::ECDSA_P384_SHA384_FIXED;
use clock::Time;
use notation::printable;
use secret::Digest;
use serde::{Deserialize, Serialize};
use serde_json::json;
use x509_cert::der::Decode;

use crate::chain::{Chain, Dates};
use crate::claims::hex_value;
use crate::reader::{field, is_zero};
use crate::roots::Vendor;
use crate::x509::{Certificate, contents, verifies};
use crate::{Claims, Endorsements, PlatformKind, Refusal, ReportData, Risk};

/// A report of a known version. Nothing in it is verified yet.
#[derive(Clone, Copy, Debug)]
pub struct Report<'a>(&'a [u8]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    Milan,
    Genoa,
    Turin,
}

/// The security version of each part, by AMD's short names. Only Turin has `fmc`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Firmware {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fmc: Option<u8>,
    pub bl: u8,
    pub tee: u8,
    pub snp: u8,
    pub ucode: u8,
}

const LENGTH: usize = 0x4a0;
const SIGNED: usize = 0x2a0;
const POLICY_MIGRATION: u64 = 1 << 18;
const POLICY_DEBUG: u64 = 1 << 19;

const PRODUCT_NAME: &str = "1.3.6.1.4.1.3704.1.2";
const VERSIONS: &str = "1.3.6.1.4.1.3704.1.3";
const CHIP_ID: &str = "1.3.6.1.4.1.3704.1.4";
const CLOUD_ID: &str = "1.3.6.1.4.1.3704.1.5";

pub(crate) fn verify(report: &[u8], collateral: &[u8], now: Time) -> Result<Claims, Refusal> {
    let (report, endorsements) = (Report::parse(report)?, Endorsements::decode(collateral)?);
    let (given, mut dates) = (endorsements.certificates()?, Dates::at(now));
    let key = report.signer_among(&given)?;
    let chain = Chain::to_vendor(Vendor::Amd, key, &given, &mut dates)?;
    if chain.certificates().len() != 3 {
        return Err(Refusal::NotGenuine("AMD's chain has three certificates".into()));
    }
    // Every chip's key has serial number 0, so AMD's list can revoke only the CA above them.
    let crl_checked = endorsements.check_crls(&chain, &mut dates)?.contains(&1);

    let name = text(key, PRODUCT_NAME).unwrap_or_default();
    let product = Product::named(&name)?;
    let firmware = report.firmware(product);
    let at_launch = Firmware::read(product, report.launch_tcb());
    if certified_firmware(key, product) != Some(firmware) {
        let cause = format!("the certificate is not for the report's firmware ({firmware})");
        return Err(Refusal::NotGenuine(cause));
    }
    let hardware = report.hardware(key, product)?;

    let bytes = report.0;
    let policy = u64::from_le_bytes(field(bytes, 0x08));
    let (measurement, host_data) = (&bytes[0x90..0xc0], &bytes[0xc0..0xe0]);
    let identity = identity(measurement, host_data, report.number(0x30));
    Ok(Claims {
        measurement: measurement.to_vec(),
        debug: policy & POLICY_DEBUG != 0,
        risks: Risk::those_that_apply(&[(policy & POLICY_MIGRATION != 0, Risk::Migration)]),
        // The host can update the firmware under a guest that the old one has already exposed.
        firmware: Some(firmware.oldest(at_launch)),
        crl_checked,
        hardware: Some(hardware),
        expires: dates.expires,
        details: vec![
            ("version", report.number(0).into()),
            ("product", name.into()),
            ("signer", report.key_name().into()),
            ("policy", format!("{policy:#x}").into()),
            ("vmpl", report.vmpl().into()),
            ("guest_svn", report.number(0x04).into()),
            ("platform_info", format!("{:#x}", u64::from_le_bytes(field(bytes, 0x40))).into()),
            ("host_data", hex_value(host_data)),
            ("id_key_digest", hex_value(&bytes[0xe0..0x110])),
            ("reported_tcb", json!(firmware)),
            ("launch_tcb", json!(at_launch)),
            ("chip_id", hex_value(&bytes[0x1a0..0x1e0])),
        ],
        ..Claims::new(PlatformKind::Snp, identity, ReportData(field(bytes, 0x50)))
    })
}

/// The launch digest covers only the most privileged level, so the level names the code too.
pub fn identity(launch_digest: &[u8], host_data: &[u8], vmpl: u32) -> Digest {
    Digest::of_parts("phoenix snp identity 1", &[launch_digest, host_data, &vmpl.to_le_bytes()])
}

impl<'a> Report<'a> {
    /// A buffer may be longer than the report in it.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Refusal> {
        let report = Self(crate::Reader::new("report", bytes).take(LENGTH)?);
        match (report.number(0), report.number(0x34), report.signing_key()) {
            (2..=5, 1, 0 | 1) => Ok(report),
            (2..=5, ..) => {
                Err(Refusal::Malformed("the report is not signed in a known way".into()))
            }
            (version, ..) => {
                Err(Refusal::Malformed(format!("report version {version} is unknown")))
            }
        }
    }

    /// Signed by a cloud's key, and not by the chip's own.
    pub fn is_vlek(self) -> bool {
        self.signing_key() == 1
    }

    /// Those that may have made it. Version 2 does not say.
    pub fn products(self) -> &'static [Product] {
        match (self.number(0), self.0[0x188], self.0[0x189]) {
            (2, ..) => &[Product::Milan, Product::Genoa],
            (_, 0x19, ..0x10) => &[Product::Milan],
            (_, 0x19, _) => &[Product::Genoa],
            _ => &[Product::Turin],
        }
    }

    /// All zero if the host masks it.
    pub fn chip_id(self, product: Product) -> &'a [u8] {
        &self.0[0x1a0..][..if product == Product::Turin { 8 } else { 64 }]
    }

    /// The versions from which the signing key derives.
    pub fn firmware(self, product: Product) -> Firmware {
        Firmware::read(product, field(self.0, 0x180))
    }

    pub fn vmpl(self) -> u32 {
        self.number(0x30)
    }

    /// The newest versions for which this guest may derive a key.
    pub fn launch_tcb(self) -> [u8; 8] {
        field(self.0, 0x1f0)
    }

    /// The certificate among `all` whose key signed this, if there is one. Its chain is unchecked.
    pub fn signer(self, all: &Endorsements) -> Option<Vec<u8>> {
        Some(self.signer_among(&all.certificates().ok()?).ok()?.der().into())
    }

    fn signer_among(self, given: &[Certificate]) -> Result<&Certificate, Refusal> {
        let mark = if self.is_vlek() { CLOUD_ID } else { CHIP_ID };
        let mut keys = given.iter().filter(|it| it.extension(mark).is_some()).peekable();
        if keys.peek().is_none() {
            let cause = format!("no {} certificate is given", self.key_name());
            return Err(Refusal::Incomplete(cause));
        }
        // Two little-endian numbers, each padded to 72 bytes, and then nothing.
        let (signed, rest) = self.0.split_at(SIGNED);
        let (r, s) = (&rest[..48], &rest[72..120]);
        let signature: Vec<u8> = r.iter().rev().chain(s.iter().rev()).copied().collect();
        let padded = is_zero(&rest[48..72]) && is_zero(&rest[120..]);
        keys.find(|it| padded && verifies(&ECDSA_P384_SHA384_FIXED, it.key(), signed, &signature))
            .ok_or_else(|| {
                let key = self.key_name();
                Refusal::NotGenuine(format!("the report's signature is not the {key}'s"))
            })
    }

    fn hardware(self, key: &Certificate, product: Product) -> Result<String, Refusal> {
        if self.is_vlek() {
            return Ok(text(key, CLOUD_ID).unwrap_or_default());
        }
        let (reported, value) = (self.chip_id(product), key.extension(CHIP_ID).unwrap_or_default());
        // AMD has written this both bare and as an octet string.
        let certified = if value.len() == reported.len() { Some(value) } else { contents(value) };
        let certified = certified.filter(|&id| id == reported || is_zero(reported));
        let foreign = || Refusal::NotGenuine("the certificate is another chip's".into());
        certified.map(hex::encode).ok_or_else(foreign)
    }

    fn key_name(self) -> &'static str {
        if self.is_vlek() { "VLEK" } else { "VCEK" }
    }

    fn signing_key(self) -> u32 {
        (self.number(0x48) >> 2) & 7
    }

    fn number(self, at: usize) -> u32 {
        u32::from_le_bytes(field(self.0, at))
    }
}

impl Product {
    /// A certificate may add the stepping, as in `Milan-B0`.
    fn named(name: &str) -> Result<Self, Refusal> {
        match name.split('-').next() {
            Some("Milan") => Ok(Self::Milan),
            Some("Genoa" | "Siena" | "Bergamo") => Ok(Self::Genoa),
            Some("Turin") => Ok(Self::Turin),
            _ => Err(Refusal::Malformed(format!("the product \"{name}\" is unknown"))),
        }
    }
}

impl Firmware {
    fn read(product: Product, bytes: [u8; 8]) -> Self {
        match (product, bytes) {
            (Product::Turin, [fmc, bl, tee, snp, _, _, _, ucode]) => {
                Self { fmc: Some(fmc), bl, tee, snp, ucode }
            }
            (_, [bl, tee, _, _, _, _, snp, ucode]) => Self { fmc: None, bl, tee, snp, ucode },
        }
    }

    fn oldest(self, other: Self) -> Self {
        Self {
            fmc: self.fmc.min(other.fmc),
            bl: self.bl.min(other.bl),
            tee: self.tee.min(other.tee),
            snp: self.snp.min(other.snp),
            ucode: self.ucode.min(other.ucode),
        }
    }

    /// Part by part: a newer microcode does not make up for an older boot loader.
    pub(crate) fn is_at_least(self, least: Self) -> bool {
        let parts = |it: Self| [it.fmc.unwrap_or(0), it.bl, it.tee, it.snp, it.ucode];
        parts(self).into_iter().zip(parts(least)).all(|(found, least)| found >= least)
    }
}

impl fmt::Display for Firmware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { fmc, bl, tee, snp, ucode } = self;
        fmc.map_or(Ok(()), |fmc| write!(f, "fmc {fmc}, "))?;
        write!(f, "bl {bl}, tee {tee}, snp {snp}, ucode {ucode}")
    }
}

fn certified_firmware(key: &Certificate, product: Product) -> Option<Firmware> {
    let part = |number: u8| u8::from_der(key.extension(&format!("{VERSIONS}.{number}"))?).ok();
    let fmc = if product == Product::Turin { Some(part(9)?) } else { None };
    Some(Firmware { fmc, bl: part(1)?, tee: part(2)?, snp: part(3)?, ucode: part(8)? })
}

fn text(key: &Certificate, oid: &str) -> Option<String> {
    Some(printable(str::from_utf8(contents(key.extension(oid)?)?).ok()?))
}
