//! A processor with SEV-SNP, and the vendor behind it.

use std::sync::LazyLock;

use crate::der::{integer, value};
use crate::{Authority, Key, put};

/// Its firmware is fmc 1 (on Turin), bl 2, tee 3, snp 4 and ucode 200.
#[derive(Clone, Debug)]
pub struct Amd {
    /// The part of a report that is signed.
    pub body: Vec<u8>,
    pub ark: Authority,
    pub ask: Authority,
    /// The VCEK or VLEK.
    pub vek: Authority,
}

impl Amd {
    /// `product` is `Milan`, `Genoa` or `Turin`. All of this process's share one ARK and ASK.
    pub fn new(product: &str, version: u8, vlek: bool) -> Self {
        static CAS: LazyLock<(Authority, Authority)> = LazyLock::new(|| {
            let ark = Authority::root("Test ARK", Key::rsa());
            (ark.issue_ca("Test ASK", 2, Key::rsa()), ark)
        });
        let (ask, ark) = CAS.clone();
        let (tcb, chip, cpu) = match product {
            "Turin" => ([1, 2, 3, 4, 0, 0, 0, 200], vec![0xc1; 8], [0x1a, 0x02]),
            "Genoa" => ([2, 3, 0, 0, 0, 0, 4, 200], vec![0xc1; 64], [0x19, 0x11]),
            _ => ([2, 3, 0, 0, 0, 0, 4, 200], vec![0xc1; 64], [0x19, 0x01]),
        };
        let mut body = vec![0; 0x2a0];
        (body[0], body[0x0a], body[0x34], body[0x48]) = (version, 3, 1, u8::from(vlek) << 2);
        put(&mut body, 0x90, &[0x5e; 48]);
        put(&mut body, 0x180, &tcb);
        put(&mut body, 0x1f0, &tcb);
        put(&mut body, 0x1a0, &chip);
        if version > 2 {
            put(&mut body, 0x188, &cpu);
        }
        let holder = match vlek {
            true => ("1.3.6.1.4.1.3704.1.5", value(0x16, b"CN=cloud.test")),
            false => ("1.3.6.1.4.1.3704.1.4", chip),
        };
        let extensions = [
            ("1.3.6.1.4.1.3704.1.2", value(0x16, product.as_bytes())),
            ("1.3.6.1.4.1.3704.1.3.9", integer(1)),
            ("1.3.6.1.4.1.3704.1.3.1", integer(2)),
            ("1.3.6.1.4.1.3704.1.3.2", integer(3)),
            ("1.3.6.1.4.1.3704.1.3.3", integer(4)),
            ("1.3.6.1.4.1.3704.1.3.8", integer(200)),
            holder,
        ];
        Self { body, vek: ask.issue("Test VEK", 0, Key::p384(), &extensions), ark, ask }
    }

    pub fn report(&self, report_data: &[u8; 64]) -> Vec<u8> {
        let mut report = self.body.clone();
        put(&mut report, 0x50, report_data);
        for number in self.vek.key.sign(&report).chunks(48) {
            report.extend(number.iter().rev().chain(&[0; 24]));
        }
        report.resize(0x4a0, 0);
        report
    }

    pub fn chain(&self) -> String {
        self.vek.pem() + &self.ask.pem() + &self.ark.pem()
    }
}
