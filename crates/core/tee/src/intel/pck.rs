//! Intel's extension in a processor's certificate ("SGX PCK Certificate and CRL Profile").

use x509_cert::der::Decode;
use x509_cert::der::asn1::ObjectIdentifier;

use super::Needs;
use crate::Refusal;
use crate::x509::{Certificate, contents, elements};

#[derive(Debug)]
pub(super) struct Pck {
    pub(super) ppid: [u8; 16],
    /// The security version of each part of the firmware.
    pub(super) components: [u8; 16],
    pub(super) pce_svn: u16,
    pub(super) pce_id: [u8; 2],
    pub(super) fmspc: [u8; 6],
    by_platform_ca: bool,
}

const SGX: &str = "1.2.840.113741.1.13.1";

impl Pck {
    pub(super) fn read(certificate: &Certificate) -> Result<Self, Refusal> {
        let read = || {
            let extension = certificate.extension(SGX)?;
            let (tcb, mut components) = (entry(extension, "2")?, [0; 16]);
            for (number, component) in (1..).zip(&mut components) {
                *component = u8::from_der(entry(tcb, &format!("2.{number}"))?).ok()?;
            }
            Some(Self {
                ppid: contents(entry(extension, "1")?)?.try_into().ok()?,
                components,
                pce_svn: u16::from_der(entry(tcb, "2.17")?).ok()?,
                pce_id: contents(entry(extension, "3")?)?.try_into().ok()?,
                fmspc: contents(entry(extension, "4")?)?.try_into().ok()?,
                // Only that CA writes a platform instance id.
                by_platform_ca: entry(extension, "6").is_some(),
            })
        };
        let name = || certificate.name();
        read().ok_or_else(|| Refusal::NotGenuine(format!("{} is no PCK certificate", name())))
    }

    pub(super) fn needs(&self) -> Needs {
        let ca = if self.by_platform_ca { "platform" } else { "processor" };
        Needs { fmspc: hex::encode_upper(self.fmspc), ca }
    }
}

/// Looks a value up in a sequence of pairs, by the end of its identifier.
fn entry<'a>(pairs: &'a [u8], suffix: &str) -> Option<&'a [u8]> {
    let wanted = ObjectIdentifier::new(&format!("{SGX}.{suffix}")).ok()?;
    elements(pairs)?.into_iter().find_map(|pair| match elements(pair)?[..] {
        [oid, value] if contents(oid)? == wanted.as_bytes() => Some(value),
        _ => None,
    })
}
