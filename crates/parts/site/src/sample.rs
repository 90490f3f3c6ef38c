//! A whole, sound site for tests, in this crate and in others.

use secret::{Certificate, Key, Recipient, Secret, Signer, TlsKey};
use tee::Policy;

use crate::{Content, Site, SiteKey};

impl Site {
    /// Version 1 of a site for `domain`, with a new self-signed certificate, and its key.
    pub fn sample(owner: &Signer, domain: &str, policy: Policy) -> (Self, SiteKey) {
        let made = rcgen::generate_simple_self_signed([domain.to_owned()]).expect("a plain name");
        let leaf = Certificate::from_der(made.cert.der()).expect("rcgen's output parses");
        let content = Content {
            domains: leaf.names().to_vec(),
            chains: vec![vec![leaf].try_into().expect("rcgen's default key is supported")],
            ..Content::default()
        };
        let (owner, name, lease) = (owner.public_key(), domain.to_owned(), Self::DEFAULT_LEASE);
        let (expires, log_reader) = (None, Recipient::of(&Key::generate()));
        let site = Self { owner, name, version: 1, expires, lease, policy, log_reader, content };
        (site, SiteKey(TlsKey::from(Secret::new(made.signing_key.serialize_der()))))
    }
}
