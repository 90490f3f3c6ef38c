//! A site from an owner who signs anything: the signature holds, so the document's reader is reached.

use std::sync::LazyLock;

use bytes::Bytes;
use fixtures::{Ca, KeyType};
use notation::Format;
use secret::{Certificate, Digest, Key, PublicKey, Secret, Signature, Signer};
use site::{Content, OriginUrl, SignedSite, Site, VerifiedSite};
use tee::Policy;

/// A [`SignedSite`] with its fields in the open.
#[derive(serde::Serialize, serde::Deserialize)]
struct Envelope {
    owner: PublicKey,
    document: Bytes,
    signature: Signature,
}

const SENT: Format = Format::new("message", 1);

/// The same in every run, so that a saved corpus stays valid.
static OWNER: LazyLock<Signer> = LazyLock::new(|| {
    Signer::from_seed(&Key::try_from(Secret::new(vec![1; 32])).expect("32 bytes"))
});

pub fn run(input: &[u8]) {
    if let Some(site) = receive(input) {
        assert_eq!(site.owner, OWNER.public_key());
        site.content.cache_digest();
        site.lease_end(clock::Time::from_millis(u64::MAX));
    }
}

fn receive(document: &[u8]) -> Option<VerifiedSite> {
    let envelope = Envelope {
        owner: OWNER.public_key(),
        signature: OWNER.sign("phoenix site", document),
        document: Bytes::copy_from_slice(document),
    };
    let signed: SignedSite = SENT.decode(&SENT.encode(&envelope)).expect("the same fields");
    signed.verify(|_| None).ok()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let leaf = Ca::generate().issue(&["*.a.test"], KeyType::P256);
    let chain = Certificate::read_all(&leaf.cert).expect("a certificate");
    let origin: OriginUrl = "https://origin.test/app".parse().expect("a URL");
    let site = Site {
        log_reader: secret::Recipient([9; 32]),
        owner: OWNER.public_key(),
        name: "a".into(),
        version: 1,
        expires: Some(clock::Time::from_secs(1 << 32)),
        lease: Site::DEFAULT_LEASE,
        policy: Policy::sim(OWNER.public_key(), Digest::of(b"a"), Digest::of(b"b")),
        content: Content {
            domains: vec!["*.a.test".parse().expect("a domain")],
            chains: vec![chain.try_into().expect("a chain")],
            origins: vec![origin.into()],
            ..Content::default()
        },
    };
    let envelope: Envelope =
        SENT.decode(&SENT.encode(&site.sign(&OWNER))).expect("the same fields");
    assert!(receive(&envelope.document).is_some(), "the seed does not pass the signature check");
    vec![envelope.document.into()]
}
