//! An SGX or TDX quote with its collateral. The first byte says which of the two the rest is, or
//! that it is a body or a table which the test vendor then signs, to get past the signatures.

use std::sync::LazyLock;

use tee::Evidence;
use testbed::{Intel, NOW};

const DATA: [u8; 64] = [3; 64];

#[allow(clippy::disallowed_methods)]
static GENUINE: LazyLock<(Intel, Vec<u8>, Vec<u8>)> = LazyLock::new(|| {
    let intel = Intel::new(5);
    tee::trust_test_root(&intel.root.der);
    (intel.clone(), intel.quote(&DATA), intel.collateral().to_string().into())
});

pub fn run(input: &[u8]) {
    let (mut intel, mut quote, mut collateral) = GENUINE.clone();
    match input {
        [0, rest @ ..] => quote = rest.into(),
        [1, rest @ ..] => collateral = rest.into(),
        [2, rest @ ..] if rest.len() == intel.body.len() => {
            intel.body = rest.into();
            quote = intel.quote(&DATA);
        }
        [3, rest @ ..] => {
            let Ok(table @ serde_json::Value::Object(_)) = serde_json::from_slice(rest) else {
                return;
            };
            intel.tcb_info = table;
            collateral = intel.collateral().to_string().into();
        }
        _ => return,
    }
    let Ok(evidence) = Evidence::from_file(&quote) else { return };
    if let Ok(claims) = (Evidence { collateral, ..evidence }).verify(NOW) {
        assert_eq!(claims.report_data.0, DATA);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (intel, quote, collateral) = GENUINE.clone();
    let parts = [quote, collateral, intel.body, intel.tcb_info.to_string().into()];
    let older = [3, 4].map(|version| (0, Intel::new(version).quote(&DATA)));
    (0..).zip(parts).chain(older).map(|(kind, part)| [vec![kind], part].concat()).collect()
}
