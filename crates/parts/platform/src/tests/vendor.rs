//! A mock of a PCCS and of AMD's KDS.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;

use parking_lot::Mutex;
use testbed::{Amd, Intel, NOW};

use super::guest::{Chip, Guest};

pub(super) struct Vendor {
    pub(super) url: String,
    pub(super) requests: Arc<Mutex<Vec<String>>>,
    /// Statuses, perhaps with header lines, for the next requests. `hang` never answers.
    pub(super) faults: Arc<Mutex<VecDeque<&'static str>>>,
}

impl Vendor {
    pub(super) fn start(guest: Arc<Guest>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let vendor = Self { url, requests: Arc::default(), faults: Arc::default() };
        let (requests, faults) = (vendor.requests.clone(), vendor.faults.clone());
        std::thread::spawn(move || {
            let mut hanging = Vec::new();
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let path = head[0].split(' ').nth(1).unwrap();
                let fault = faults.lock().pop_front();
                requests.lock().push(path.into());
                let found = match &*guest.chip.lock() {
                    Chip::Intel(intel) => pccs(intel, path),
                    Chip::Amd(amd) => kds(amd, path).map(|body| ("server: kds".into(), body)),
                };
                let (status, body) = match (fault, found) {
                    (Some("hang"), _) => {
                        hanging.push(stream);
                        continue;
                    }
                    (Some(status), _) => (status.into(), b"<html>".into()),
                    (None, Some((header, body))) => (format!("200 OK\r\n{header}"), body),
                    (None, None) => ("404 Not Found".to_owned(), Vec::new()),
                };
                let head = format!("HTTP/1.1 {status}\r\ncontent-length: {}\r\n\r\n", body.len());
                _ = stream.write_all(&[head.as_bytes(), &body].concat());
            }
        });
        vendor
    }

    pub(super) fn fail(&self, faults: &[&'static str]) {
        self.faults.lock().extend(faults);
    }

    pub(super) fn count(&self) -> usize {
        self.requests.lock().len()
    }
}

fn pccs(intel: &Intel, path: &str) -> Option<(String, Vec<u8>)> {
    let collateral = intel.collateral();
    let text = |key: &str| collateral[key].as_str().unwrap().to_owned();
    let chain = |header: &str, key: &str| {
        let escape =
            |c: char| if c.is_alphanumeric() { c.into() } else { format!("%{:02X}", c as u8) };
        format!(
            "{header}: {}",
            text(&format!("{key}_issuer_chain")).chars().map(escape).collect::<String>()
        )
    };
    let table = |header: &str, name: &str, key: &str| {
        let signature = text(&format!("{key}_signature"));
        (
            chain(header, key),
            format!(r#"{{"{name}":{},"signature":"{signature}"}}"#, text(key)).into(),
        )
    };
    let own = if intel.version == 3 { "/sgx" } else { "/tdx" };
    Some(match path.split_once("/certification/v4/").unwrap_or(("", path)) {
        (tee, "tcb?fmspc=00A067110000") if tee == own => {
            table("TCB-Info-Issuer-Chain", "tcbInfo", "tcb_info")
        }
        (tee, "qe/identity") if tee == own => {
            table("SGX-Enclave-Identity-Issuer-Chain", "enclaveIdentity", "qe_identity")
        }
        ("/sgx", "pckcrl?ca=processor&encoding=der") => {
            (chain("SGX-PCK-CRL-Issuer-Chain", "pck_crl"), hex::decode(text("pck_crl")).unwrap())
        }
        ("/sgx", "rootcacrl") => ("server: pccs".into(), text("root_ca_crl").into()),
        ("", "/root.der") => ("server: pcs".into(), hex::decode(text("root_ca_crl")).unwrap()),
        _ => return None,
    })
}

fn kds(amd: &Amd, path: &str) -> Option<Vec<u8>> {
    let names = |product: &[u8]| amd.vek.der.windows(5).any(|it| it == product);
    let product = ["Milan", "Genoa", "Turin"].into_iter().find(|it| names(it.as_bytes()))?;
    let key = if amd.body[0x48] == 0 { "vcek" } else { "vlek" };
    let (chip, fmc) = if product == "Turin" { (8, "fmcSPL=1&") } else { (64, "") };
    let vcek = format!("{}?{fmc}blSPL=2&teeSPL=3&snpSPL=4&ucodeSPL=200", "c1".repeat(chip));
    match path.strip_prefix(&format!("/{key}/v1/{product}/"))? {
        "cert_chain" => Some((amd.ask.pem() + &amd.ark.pem()).into()),
        "crl" => Some(amd.ark.crl(NOW, &[])),
        rest => (key == "vcek" && rest == vcek).then(|| amd.vek.der.clone()),
    }
}
