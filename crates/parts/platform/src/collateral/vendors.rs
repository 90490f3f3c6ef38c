//! What to ask of Intel's PCS or a PCCS (API version 4), and of AMD's KDS (publication 57230).

use std::collections::HashMap;

use bytes::Bytes;
use http::Response;
use serde_json::value::RawValue;
use tee::amd::{Firmware, Product, Report};
use tee::intel::{Collateral, Needs};
use tee::{Endorsements, Evidence, PlatformKind};

use super::service::{Client, Outage, Url};

pub(super) fn intel(
    client: &Client,
    service: &Url,
    root_crl: Option<&Url>,
    quote: &[u8],
) -> Result<Vec<u8>, Outage> {
    let Needs { fmspc, ca } = Needs::of(quote)?;
    let tee: PlatformKind = Evidence::from_file(quote)?.platform;
    let service = service.before("/sgx/certification").before("/tdx/certification");
    let get = |path: String| client.get(&service, &path);
    let tcb = get(format!("/{tee}/certification/v4/tcb?fmspc={fmspc}"))?;
    let qe = get(format!("/{tee}/certification/v4/qe/identity"))?;
    let pck_crl = get(format!("/sgx/certification/v4/pckcrl?ca={ca}&encoding=der"))?;
    let root_crl = match root_crl {
        Some(url) => client.get(url, "")?,
        None => get("/sgx/certification/v4/rootcacrl".into()).map_err(|outage| Outage {
            cause: outage.cause + "; only a PCCS has that, so Intel's own PCS needs `root_crl`",
            ..outage
        })?,
    };
    let (tcb_info, tcb_info_signature) = signed(&tcb, "tcbInfo")?;
    let (qe_identity, qe_identity_signature) = signed(&qe, "enclaveIdentity")?;
    let collateral = Collateral {
        pck_crl_issuer_chain: chain(&pck_crl, "sgx-pck-crl-issuer-chain")?,
        root_ca_crl: der(root_crl.body()),
        pck_crl: der(pck_crl.body()),
        tcb_info_issuer_chain: chain(&tcb, "sgx-tcb-info-issuer-chain")
            .or_else(|_| chain(&tcb, "tcb-info-issuer-chain"))?,
        tcb_info,
        tcb_info_signature,
        qe_identity_issuer_chain: chain(&qe, "sgx-enclave-identity-issuer-chain")?,
        qe_identity,
        qe_identity_signature,
        pck_certificate_chain: None,
    };
    Ok(collateral.encode())
}

/// `at_hand` matters for a VLEK, whose certificate only the cloud can supply.
pub(super) fn amd(
    client: &Client,
    service: &Url,
    bare: &Evidence,
    at_hand: &Endorsements,
) -> Result<Vec<u8>, Outage> {
    let (report, service) = (Report::parse(&bare.report)?, service.before("/vcek/v1"));
    let for_product = |product: Product| -> Result<Endorsements, Outage> {
        let base = format!("/{}/v1/{product:?}", if report.is_vlek() { "vlek" } else { "vcek" });
        let mut all = Endorsements::default();
        if let Some(signer) = report.signer(at_hand) {
            all.add(&signer)?;
        } else if !report.is_vlek() {
            let Firmware { fmc, bl, tee, snp, ucode } = report.firmware(product);
            let fmc = fmc.map_or(String::new(), |fmc| format!("fmcSPL={fmc}&"));
            let chip = hex::encode(report.chip_id(product));
            let query = format!("{fmc}blSPL={bl}&teeSPL={tee}&snpSPL={snp}&ucodeSPL={ucode}");
            all.add(client.get(&service, &format!("{base}/{chip}?{query}"))?.body())?;
        }
        for part in ["cert_chain", "crl"] {
            all.add(client.get(&service, &format!("{base}/{part}"))?.body())?;
        }
        Ok(all)
    };
    let mut outcome = Err(Outage::from("the report names no product"));
    for &product in report.products() {
        outcome = for_product(product);
        match &outcome {
            Ok(all) if report.signer(all).is_some() => break,
            Err(outage) if !outage.retry_after.is_zero() => break,
            _ => {}
        }
    }
    Ok(outcome?.encode())
}

/// The table exactly as it was sent, which is what Intel signed, and the signature.
fn signed(response: &Response<Bytes>, name: &str) -> Result<(String, Vec<u8>), Outage> {
    let read = || {
        let fields: HashMap<String, &RawValue> = serde_json::from_slice(response.body()).ok()?;
        let signature = hex::decode(fields.get("signature")?.get().trim_matches('"')).ok()?;
        Some((fields.get(name)?.get().to_owned(), signature))
    };
    Ok(read().ok_or(format!("its reply has no signed {name}"))?)
}

/// PEM, percent-encoded.
fn chain(response: &Response<Bytes>, header: &str) -> Result<String, Outage> {
    let read = || {
        let mut pieces = response.headers().get(header)?.to_str().ok()?.split('%');
        let mut pem = pieces.next()?.to_owned();
        for piece in pieces {
            let (digits, rest) = piece.split_at_checked(2)?;
            pem.push(u8::from_str_radix(digits, 16).ok()?.into());
            pem.push_str(rest);
        }
        Some(pem)
    };
    Ok(read().ok_or(format!("its reply has no {header} header"))?)
}

/// A PCCS sends some lists in hexadecimal.
fn der(body: &[u8]) -> Vec<u8> {
    hex::decode(body.trim_ascii()).unwrap_or_else(|_| body.into())
}
