//! Intel's signed tables and revocation lists, and the checks that they are Intel's and current.

use aws_lc_rs::signature::ECDSA_P256_SHA256_FIXED;
use clock::Time;
use notation::{decode_text, printable};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::rating::{QeIdentity, TcbInfo};
use crate::Refusal;
use crate::chain::{Chain, Dates};
use crate::roots::Vendor;
use crate::x509::{Certificate, verifies};

/// As JSON it has the layout of dcap-qvl's `QuoteCollateralV3`. Chains are PEM, lists are DER.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collateral {
    #[serde(default)]
    pub pck_crl_issuer_chain: String,
    #[serde(default, serialize_with = "in_hex", deserialize_with = "bytes")]
    pub root_ca_crl: Vec<u8>,
    #[serde(default, serialize_with = "in_hex", deserialize_with = "bytes")]
    pub pck_crl: Vec<u8>,
    pub tcb_info_issuer_chain: String,
    pub tcb_info: String,
    #[serde(serialize_with = "in_hex", deserialize_with = "bytes")]
    pub tcb_info_signature: Vec<u8>,
    pub qe_identity_issuer_chain: String,
    pub qe_identity: String,
    #[serde(serialize_with = "in_hex", deserialize_with = "bytes")]
    pub qe_identity_signature: Vec<u8>,
    /// For a quote that does not carry its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pck_certificate_chain: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Dated {
    issue_date: String,
    next_update: String,
}

impl Collateral {
    /// As [`Evidence::collateral`](crate::Evidence::collateral) has it.
    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("strings always serialize")
    }

    pub fn decode(json: &[u8]) -> Result<Self, Refusal> {
        parse("collateral", &decode_text(json))
    }

    pub(super) fn check_pck_chain(&self, chain: &Chain, dates: &mut Dates) -> Result<(), Refusal> {
        let [_, issuer, _] = chain.certificates() else {
            return Err(Refusal::NotGenuine("a PCK's chain has three certificates".into()));
        };
        if self.pck_crl.is_empty() || self.root_ca_crl.is_empty() {
            let cause = "the collateral lacks a revocation list (pck_crl or root_ca_crl)";
            return Err(Refusal::Incomplete(cause.into()));
        }
        if chain.check_crl(&self.pck_crl, dates)? != 0
            || chain.check_crl(&self.root_ca_crl, dates)? != 1
        {
            return Err(Refusal::NotGenuine("a revocation list is another CA's".into()));
        }
        let named = signer_chain("pck_crl_issuer_chain", &self.pck_crl_issuer_chain, dates)?;
        if named.certificates()[0].key() != issuer.key() {
            return Err(Refusal::NotGenuine("pck_crl_issuer_chain is not the PCK's CA".into()));
        }
        Ok(())
    }

    pub(super) fn tables(&self, dates: &mut Dates) -> Result<(TcbInfo, QeIdentity), Refusal> {
        let tcb = (&*self.tcb_info, &*self.tcb_info_signature, &*self.tcb_info_issuer_chain);
        let qe =
            (&*self.qe_identity, &*self.qe_identity_signature, &*self.qe_identity_issuer_chain);
        Ok((self.table("TCB info", tcb, dates)?, self.table("QE identity", qe, dates)?))
    }

    fn table<T: DeserializeOwned>(
        &self,
        name: &str,
        (json, signature, issuers): (&str, &[u8], &str),
        dates: &mut Dates,
    ) -> Result<T, Refusal> {
        let chain = signer_chain(&format!("chain of the {name}"), issuers, dates)?;
        // Else the key of one broken processor, which Intel's root also certifies, could rate all.
        let signer = match chain.certificates() {
            [signer, _root] if !signer.may_issue(0) => signer,
            _ => return Err(Refusal::NotGenuine(format!("the {name}'s signer may not sign it"))),
        };
        chain.check_crl(&self.root_ca_crl, dates)?;
        if !verifies(&ECDSA_P256_SHA256_FIXED, signer.key(), json.as_bytes(), signature) {
            return Err(Refusal::NotGenuine(format!("the {name}'s signature is not Intel's")));
        }
        let Dated { issue_date, next_update } = parse(name, json)?;
        let time = |text: String| {
            text.parse::<Time>().map_err(|_| Refusal::Malformed(format!("a date in the {name}")))
        };
        dates.require((time(issue_date)?, time(next_update)?))?;
        parse(name, json)
    }
}

fn signer_chain(name: &str, pem: &str, dates: &mut Dates) -> Result<Chain, Refusal> {
    let given = Certificate::read_all(name, pem.as_bytes())?;
    Chain::to_vendor(Vendor::Intel, &given[0], &given, dates)
}

fn parse<T: DeserializeOwned>(name: &str, json: &str) -> Result<T, Refusal> {
    serde_json::from_str(json).map_err(|error| {
        let error = error.to_string();
        let error = printable(&error[..error.floor_char_boundary(200)]);
        Refusal::Malformed(format!("the {name}: {error}"))
    })
}

/// dcap-qvl has written bytes both in hexadecimal and as a list of numbers.
fn bytes<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u8>, D::Error> {
    match serde_json::Value::deserialize(from)? {
        serde_json::Value::String(text) => hex::decode(text.trim()).map_err(Error::custom),
        other => Vec::deserialize(other).map_err(Error::custom),
    }
}

pub(super) fn array<'de, D: Deserializer<'de>, const N: usize>(
    from: D,
) -> Result<[u8; N], D::Error> {
    bytes(from)?.try_into().map_err(|_| Error::custom(format!("a field needs {N} bytes")))
}

fn in_hex<S: Serializer>(bytes: &[u8], to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&hex::encode(bytes))
}
