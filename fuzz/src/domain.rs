//! Domains: what is accepted has one canonical form, which is safe in a header or a log.

use notation::Domain;

pub fn run(input: &[u8]) {
    let Ok(domain) = String::from_utf8_lossy(input).parse::<Domain>() else { return };
    let name = domain.as_str();
    assert!(name.len() <= 253 && name.bytes().all(|b| b.is_ascii_graphic()));
    assert!(domain.covers(name));
    assert_eq!(name.parse().as_ref(), Ok(&domain));
}

pub fn seeds() -> Vec<Vec<u8>> {
    crate::texts(&["example.com", "*.BÜCHER.example.", "xn--bcher-kva.test", "[::1]", "127.0.0.1"])
}
