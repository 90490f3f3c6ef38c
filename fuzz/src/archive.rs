//! An archive of measured files, with whatever listing the host cares to measure.

use secret::Digest;
use startup::archive::{Listing, Root};
use startup::{Kind, Node};

/// The version, the flag, the first piece's length and the listing's.
const HEAD: usize = 18;

pub fn run(input: &[u8]) {
    let digest = Digest::of(input.get(HEAD..).unwrap_or_default());
    let spool = image::scratch().expect("memory does not fail");
    if let Ok(mut listing) = Listing::unpack(input, digest, None, spool) {
        listing.pack(&mut Vec::new(), None).expect("what was read can be written");
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (mut root, mut listing, mut bytes) = (Root::default(), Listing::default(), Vec::new());
    for (path, kind) in [("/a/b", Kind::Folder), ("/c", Kind::Link(b"a/b".to_vec().into()))] {
        let node = Node { kind, mode: 0o755, uid: 0, gid: 0 };
        root.tree.insert(path.as_ref(), node).expect("the path is free");
    }
    listing.members.insert("app".parse().expect("it is a name"), root);
    let digest = listing.pack(&mut bytes, None).expect("memory does not fail");
    assert_eq!(digest, Digest::of(&bytes[HEAD..]));
    vec![bytes]
}
