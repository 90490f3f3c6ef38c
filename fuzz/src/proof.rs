//! What an edge answers at its well-known path.

use clock::Time;
use protocol::visitor::Proof;
use secret::{Digest, Key, PublicKey};
use tee::{Platform, ReportData, Sim};

pub fn run(input: &[u8]) {
    let Ok(proof) = Proof::decode(input) else { return };
    let _ = proof.evidence.verify(Time::EPOCH);
    assert_eq!(Proof::decode(&proof.encode()), Ok(proof));
}

pub fn seeds() -> Vec<Vec<u8>> {
    let root = Key::try_from(secret::Secret::new(vec![1; 32])).expect("a key has 32 bytes");
    let evidence = Sim::new(root, Digest([2; 32])).evidence(&ReportData([3; 64]));
    let evidence = evidence.expect("sim cannot fail");
    vec![Proof { owner: PublicKey([4; 32]), site: Digest([5; 32]), evidence }.encode()]
}
