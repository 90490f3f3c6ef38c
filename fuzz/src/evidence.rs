//! Evidence as a peer sends it.

use clock::Time;
use notation::Format;
use secret::{Digest, Key, Secret};
use tee::{Evidence, Platform, ReportData, Sim};

const FORMAT: Format = Format::new("evidence", 1);

fn genuine() -> Evidence {
    let root = Key::try_from(Secret::new(vec![1; 32])).expect("a key has 32 bytes");
    Sim::new(root, Digest([2; 32])).evidence(&ReportData([3; 64])).expect("sim cannot fail")
}

pub fn run(input: &[u8]) {
    let Ok(evidence) = FORMAT.decode::<Evidence>(input) else { return };
    let Ok(claims) = evidence.verify(Time::EPOCH) else { return };
    let known = genuine().verify(Time::EPOCH).expect("the seed is genuine");
    if claims.root == known.root {
        assert_eq!((claims.identity, claims.report_data), (known.identity, known.report_data));
        assert!(!claims.debug);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    vec![FORMAT.encode(&genuine())]
}
