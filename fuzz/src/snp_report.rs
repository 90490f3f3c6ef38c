//! An SEV-SNP report. The first byte says whether the rest is the report, a body that the test
//! vendor then signs, or a file of certificates or revocations.

use std::sync::LazyLock;

use tee::{Endorsements, Evidence, PlatformKind};
use testbed::{Amd, NOW};

const DATA: [u8; 64] = [3; 64];

#[allow(clippy::disallowed_methods)]
static GENUINE: LazyLock<(Amd, Vec<u8>)> = LazyLock::new(|| {
    let amd = Amd::new("Turin", 5, false);
    tee::trust_test_root(&amd.ark.der);
    (amd.clone(), amd.report(&DATA))
});

pub fn run(input: &[u8]) {
    let ((mut amd, mut report), mut endorsements) = (GENUINE.clone(), Endorsements::default());
    match input {
        [0, rest @ ..] => report = rest.into(),
        [1, rest @ ..] if rest.len() == amd.body.len() => {
            amd.body = rest.into();
            report = amd.report(&DATA);
        }
        [2, rest @ ..] if endorsements.add(rest).is_ok() => {}
        _ => return,
    }
    endorsements.add(amd.chain().as_bytes()).expect("the chain is sound");
    if let Ok(claims) = Evidence::new(PlatformKind::Snp, report, endorsements.encode()).verify(NOW)
    {
        assert_eq!(claims.report_data.0, DATA);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (amd, report) = GENUINE.clone();
    let (crl, pem) = (amd.ark.crl(NOW, &[9]), amd.ask.pem().into());
    let parts = [(0, report), (1, amd.body), (2, amd.vek.der), (2, crl), (2, pem)];
    parts.map(|(kind, part)| [vec![kind], part].concat()).into()
}
