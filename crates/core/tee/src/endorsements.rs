//! The collateral of SEV-SNP and TPM evidence: certificates and revocation lists, in any order.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use notation::{Format, decode_text};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::Refusal;
use crate::chain::{Chain, Dates, MOST_CERTIFICATES};
use crate::x509::{Certificate, Crl};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endorsements {
    certificates: Vec<ByteBuf>,
    crls: Vec<ByteBuf>,
}

const FORMAT: Format = Format::new("list of certificates", 1);
const MOST_CRLS: usize = 4;

impl Endorsements {
    /// Adds the certificates and revocation lists in a PEM or DER file.
    pub fn add(&mut self, file: &[u8]) -> Result<(), Refusal> {
        let crls = if Crl::from_der(file).is_ok() { vec![file.to_vec()] } else { pem_crls(file)? };
        let certificates = match secret::Certificate::read_all(file) {
            Err(secret::CertificateError::Missing) if !crls.is_empty() => Vec::new(),
            read => read.map_err(|error| Refusal::Malformed(error.to_string()))?,
        };
        let certificates = certificates.iter().map(|it| it.der().to_vec()).collect();
        for (list, new) in [(&mut self.certificates, certificates), (&mut self.crls, crls)] {
            for der in new.into_iter().map(ByteBuf::from) {
                if !list.contains(&der) {
                    list.push(der);
                }
            }
        }
        Ok(())
    }

    /// As [`Evidence::collateral`](crate::Evidence::collateral) has them.
    pub fn encode(&self) -> Vec<u8> {
        FORMAT.encode(self)
    }

    pub fn decode(collateral: &[u8]) -> Result<Self, Refusal> {
        if collateral.is_empty() {
            return Ok(Self::default());
        }
        let all: Self = FORMAT.decode(collateral).map_err(|e| Refusal::Malformed(e.to_string()))?;
        if all.certificates.len() > MOST_CERTIFICATES || all.crls.len() > MOST_CRLS {
            let cause = format!("over {MOST_CERTIFICATES} certificates or {MOST_CRLS} lists");
            return Err(Refusal::Malformed(cause));
        }
        Ok(all)
    }

    pub(crate) fn certificates(&self) -> Result<Vec<Certificate>, Refusal> {
        self.certificates.iter().map(|der| Certificate::from_der(der)).collect()
    }

    /// Applies every list, and returns the places in `chain` that they have cleared.
    pub(crate) fn check_crls(
        &self,
        chain: &Chain,
        dates: &mut Dates,
    ) -> Result<Vec<usize>, Refusal> {
        self.crls.iter().map(|der| chain.check_crl(der, dates)).collect()
    }
}

fn pem_crls(file: &[u8]) -> Result<Vec<Vec<u8>>, Refusal> {
    let decode = |block: &str| {
        let digits: String = block.split("-----").next()?.split_whitespace().collect();
        STANDARD.decode(digits).ok().filter(|der| Crl::from_der(der).is_ok())
    };
    let text = decode_text(file);
    let crls: Option<_> = text.split("-----BEGIN X509 CRL-----").skip(1).map(decode).collect();
    crls.ok_or_else(|| Refusal::Malformed("a revocation list is damaged".into()))
}
