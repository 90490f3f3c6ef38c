//! A processor with SGX or TDX, and the vendor behind it.

use std::sync::LazyLock;

use aws_lc_rs::digest::{SHA256, digest};
use clock::Time;
use serde_json::{Value, json};

use crate::der::{integer, octets, oid, sequence};
use crate::{Authority, DAY, Key, LIFETIME, NOW, put};

/// As it is made, it is up to date and its evidence is genuine.
#[derive(Clone, Debug)]
pub struct Intel {
    /// 3 for SGX; 4 or 5 for TDX.
    pub version: u16,
    /// The report of the enclave or trust domain.
    pub body: Vec<u8>,
    pub qe_report: Vec<u8>,
    pub root: Authority,
    pub ca: Authority,
    pub pck: Authority,
    pub table_signer: Authority,
    /// The chain that goes with the tables, if not the signer's and the root.
    pub table_chain: Option<String>,
    /// Without their dates.
    pub tcb_info: Value,
    pub qe_identity: Value,
    /// Serial numbers; each certificate here has its own.
    pub revoked: Vec<u8>,
    pub issued: Time,
}

const SGX: &str = "1.2.840.113741.1.13.1";

impl Intel {
    /// Under the one root that all of this process's share.
    pub fn new(version: u16) -> Self {
        static ROOT: LazyLock<Authority> =
            LazyLock::new(|| Authority::root("Test SGX Root CA", Key::p256()));
        Self::under(ROOT.clone(), version)
    }

    pub fn under(root: Authority, version: u16) -> Self {
        let mut body = vec![0; [384, 584, 648][usize::from(version) - 3]];
        if version == 3 {
            put(&mut body, 64, &[0xe1; 32]);
            put(&mut body, 128, &[0x51; 32]);
            put(&mut body, 256, &[7, 0, 3, 0]);
        } else {
            put(&mut body, 0, &[5, 1, 5]);
            put(&mut body, 120, &(1_u64 << 28).to_le_bytes());
            put(&mut body, 136, &[0x7d; 48]);
        }
        if version == 5 {
            put(&mut body, 584, &[5, 1, 5]);
        }
        let mut qe_report = vec![0; 384];
        put(&mut qe_report, 128, &[0x9e; 32]);
        put(&mut qe_report, 256, &[1, 0, 5, 0]);

        let ca = root.issue_ca("Test PCK Processor CA", 2, Key::p256());
        Self {
            version,
            body,
            qe_report,
            pck: ca.issue("Test PCK", 3, Key::p256(), &[(SGX, pck_extension())]),
            table_signer: root.issue("Test TCB Signing", 4, Key::p256(), &[]),
            table_chain: None,
            root,
            ca,
            tcb_info: tcb_info(if version == 3 { "SGX" } else { "TDX" }),
            qe_identity: json!({
                "id": if version == 3 { "QE" } else { "TD_QE" }, "version": 2,
                "miscselect": "00000000", "miscselectMask": "FFFFFFFF",
                "attributes": "00".repeat(16), "attributesMask": "FF".repeat(16),
                "mrsigner": "9E".repeat(32), "isvprodid": 1, "tcbLevels": version_levels(),
            }),
            revoked: Vec::new(),
            issued: NOW - DAY,
        }
    }

    pub fn quote(&self, report_data: &[u8; 64]) -> Vec<u8> {
        let sized =
            |bytes: &[u8]| [&u32::try_from(bytes.len()).unwrap().to_le_bytes(), bytes].concat();
        let (mut signed, mut body) = (vec![0; 48], self.body.clone());
        put(&mut signed, 0, &self.version.to_le_bytes());
        put(&mut signed, 2, &[2, 0, if self.version == 3 { 0 } else { 0x81 }]);
        put(&mut signed, 12, &hex::decode("939a7233f79c4ca9940a0db3957f0607").unwrap());
        put(&mut body, if self.version == 3 { 320 } else { 520 }, report_data);
        signed.extend(if self.version == 5 { [vec![3, 0], sized(&body)].concat() } else { body });

        let (key, authentication) = (Key::p256(), [0xa7; 32]);
        let point = key.info().split_off(27);
        let mut qe_report = self.qe_report.clone();
        put(&mut qe_report, 320, digest(&SHA256, &[&point[..], &authentication].concat()).as_ref());
        let chain = self.pck.pem() + &self.ca.pem() + &self.root.pem() + "\0";
        let qe_signature = self.pck.key.sign(&qe_report);
        let mut certification = [
            &qe_report[..],
            &qe_signature,
            &[32, 0],
            &authentication,
            &[5, 0],
            &sized(chain.as_bytes()),
        ]
        .concat();
        if self.version > 3 {
            certification = [vec![6, 0], sized(&certification)].concat();
        }
        let proof = sized(&[key.sign(&signed), point, certification].concat());
        [signed, proof].concat()
    }

    /// In dcap-qvl's layout.
    pub fn collateral(&self) -> Value {
        let dated = |table: &Value| {
            let mut table = table.clone();
            table["issueDate"] = self.issued.to_string().into();
            table["nextUpdate"] = (self.issued + LIFETIME).to_string().into();
            table.to_string()
        };
        let sign = |text: &str| hex::encode(self.table_signer.key.sign(text.as_bytes()));
        let (tcb_info, qe_identity) = (dated(&self.tcb_info), dated(&self.qe_identity));
        let chain = self.table_chain.clone().unwrap_or(self.table_signer.pem() + &self.root.pem());
        json!({
            "pck_crl_issuer_chain": self.ca.pem() + &self.root.pem(),
            "root_ca_crl": hex::encode(self.root.crl(self.issued, &self.revoked)),
            "pck_crl": hex::encode(self.ca.crl(self.issued, &self.revoked)),
            "tcb_info_issuer_chain": chain, "tcb_info": tcb_info, "tcb_info_signature": sign(&tcb_info),
            "qe_identity_issuer_chain": chain, "qe_identity": qe_identity,
            "qe_identity_signature": sign(&qe_identity),
        })
    }
}

/// Every component is at version 5.
fn pck_extension() -> Vec<u8> {
    let entry = |suffix: &str, value| sequence(&[oid(&format!("{SGX}.{suffix}")), value]);
    let versions: Vec<_> =
        (1..=17).map(|number| entry(&format!("2.{number}"), integer(5))).collect();
    sequence(&[
        entry("1", octets(&[0x1d; 16])),
        entry("2", sequence(&versions)),
        entry("3", octets(&[0, 0])),
        entry("4", octets(&[0, 0xa0, 0x67, 0x11, 0, 0])),
    ])
}

/// Version 5 is up to date, 3 is out of date and 2 is revoked, in each table.
fn levels(tcb: impl Fn(u8) -> Value) -> Value {
    json!([
        { "tcb": tcb(5), "tcbStatus": "UpToDate" },
        { "tcb": tcb(3), "tcbStatus": "OutOfDate", "advisoryIDs": ["TEST-SA-00003"] },
        { "tcb": tcb(2), "tcbStatus": "Revoked" },
    ])
}

fn version_levels() -> Value {
    levels(|version| json!({ "isvsvn": version }))
}

fn tcb_info(id: &str) -> Value {
    let module = json!({
        "id": "TDX_01", "mrsigner": "00".repeat(48), "attributes": "00".repeat(8),
        "attributesMask": "FF".repeat(8), "tcbLevels": version_levels(),
    });
    let platform = levels(|version| {
        let tdx: Vec<_> =
            (0..16).map(|at| json!({ "svn": if at == 2 { version } else { 0 } })).collect();
        let sgx = vec![json!({ "svn": version }); 16];
        json!({ "sgxtcbcomponents": sgx, "pcesvn": version, "tdxtcbcomponents": tdx })
    });
    json!({
        "id": id, "version": 3, "fmspc": "00A067110000", "pceId": "0000", "tcbType": 0,
        "tcbEvaluationDataNumber": 17, "tdxModule": module, "tdxModuleIdentities": [module],
        "tcbLevels": platform,
    })
}
