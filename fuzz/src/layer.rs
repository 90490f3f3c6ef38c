//! A layer of someone else's container image: no entry lands outside the tree.

use std::path::Component;

use startup::Tree;

pub fn run(input: &[u8]) {
    // A header with a wrong checksum is refused before any of our code sees it.
    let mut layer = input.to_vec();
    for header in layer.as_chunks_mut::<512>().0.iter_mut().filter(|it| it[257..262] == *b"ustar") {
        header[148..156].fill(b' ');
        let sum: u32 = header.iter().copied().map(u32::from).sum();
        header[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    let mut tree = Tree::default();
    _ = image::oci::apply(&mut tree, &layer[..]);
    for (path, node) in tree.nodes() {
        assert!(path.components().skip(1).all(|part| matches!(part, Component::Normal(_))));
        assert_eq!(node.mode & 0o6000, 0);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    vec![
        [entry("a/", b'5', ""), entry("up", b'2', "../a"), entry("up/file", b'0', "")].concat(),
        [entry("a/b", b'0', ""), entry("hard", b'1', "a/b"), entry("a/.wh.b", b'0', "")].concat(),
    ]
}

/// An empty entry, which `run` gives its checksum.
fn entry(name: &str, kind: u8, target: &str) -> Vec<u8> {
    let mut header = vec![0; 512];
    let fields = [(0, name), (100, "0004755"), (124, "0"), (157, target), (257, "ustar\x0000")];
    for (at, text) in fields {
        header[at..at + text.len()].copy_from_slice(text.as_bytes());
    }
    header[156] = kind;
    header
}
