//! A key's stub: one that is read can be written back.

use std::path::Path;

use fixtures::{Ca, KeyType};
use protocol::keys::{Address, Stub};
use secret::Certificate;

pub fn run(input: &[u8]) {
    for stub in [Stub::parse(input), Stub::from_bytes(input)].into_iter().flatten() {
        stub.address.to_string();
        assert_eq!(Stub::parse(stub.to_pem().as_bytes()), Ok(stub));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let leaf = Ca::generate().issue(&["a.test"], KeyType::P256);
    let certificates = Certificate::read_all(&leaf.cert).expect("it was just made");
    let address = Address::new(Path::new("/run/keyserver.sock")).with_alias("alias".into(), 33);
    let stub = Stub { public_key: certificates[0].public_key().to_vec(), address };
    let bare = notation::Format::new("key stub", 1).encode(&stub);
    vec![(leaf.cert_pem + &stub.to_pem()).into_bytes(), bare]
}
