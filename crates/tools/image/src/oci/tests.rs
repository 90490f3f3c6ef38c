//! Layers as tools write them, and images that went through our own writer.

use std::io::Read;
use std::path::Path;

use secret::{Key, Signer};
use startup::archive::{Listing, Root};
use startup::{Kind, Tree};
use tar::EntryType::{self, Link, Regular, Symlink};

use super::{apply, read, write};
use crate::Cargo;

/// Each entry is a path, a kind, and its content or target.
fn layer(entries: &[(&str, EntryType, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for &(path, kind, text) in entries {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        let content = if kind == Regular { text } else { "" };
        header.set_link_name_literal(&text[content.len()..]).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(content.len() as u64);
        header.set_cksum();
        archive.append(&header, content.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn files(tree: &Tree) -> Vec<String> {
    let file = |(path, node): (&Path, &startup::Node)| {
        let (Kind::File(content), mut text) = (&node.kind, format!("{}=", path.display())) else {
            return None;
        };
        content.open().unwrap().read_to_string(&mut text).unwrap();
        Some(text)
    };
    tree.nodes().filter_map(file).collect()
}

#[test]
fn whiteouts_hide_lower_layers_and_no_name_or_link_leads_outside() {
    let mut tree = Tree::default();
    let lower = [
        ("a/old", Regular, "1"),
        ("b/gone", Regular, "2"),
        ("b/kept", Regular, "3"),
        ("out", Symlink, "../../b"),
    ];
    apply(&mut tree, &layer(&lower)[..]).unwrap();
    let upper = [
        ("a/new", Regular, "4"),
        ("a/.wh..wh..opq", Regular, ""),
        ("b/.wh.gone", Regular, ""),
        ("out/through", Regular, "5"),
        ("../../up", Regular, "6"),
        ("hard", Link, "a/new"),
    ];
    apply(&mut tree, &layer(&upper)[..]).unwrap();
    assert_eq!(files(&tree), ["/a/new=4", "/b/kept=3", "/b/through=5", "/hard=4", "/up=6"]);
    assert!(apply(&mut tree, &layer(&[("cut", Regular, "some bytes")])[..515]).is_err());
}

#[test]
fn an_image_gives_its_files_back_only_if_it_is_whole_not_encrypted_and_signed_by_a_known_key() {
    let (signer, name) = (Signer::generate(), "app".parse::<startup::Name>().unwrap());
    let build = |key: Option<&Key>| {
        let (mut root, mut listing, mut cargo) =
            (Root::default(), Listing::default(), Cargo(Tree::default()));
        apply(&mut root.tree, &layer(&[("file", Regular, "content")])[..]).unwrap();
        listing.members.insert(name.clone(), root);
        cargo.add_files(listing, &signer, key).unwrap();
        let folder = tempfile::tempdir().unwrap();
        (write(&cargo.0, &["/init"], folder.path()).unwrap(), folder)
    };
    let ((digest, folder), known) = (build(None), [signer.public_key()]);
    assert_eq!(build(None).0, digest);
    let tagged = format!("{}:latest", folder.path().display());
    assert_eq!(files(&read(tagged.as_ref(), &name, &known).unwrap().tree), ["/file=content"]);

    let refusal = |folder: &Path, signers| read(folder, &name, signers).unwrap_err().to_string();
    assert!(refusal(folder.path(), &[]).contains("it is signed by ed25519:"));
    assert_eq!(refusal(build(Some(&Key::generate())).1.path(), &known), "the files are encrypted");
    std::fs::write(folder.path().join("blobs").join(digest.replace(':', "/")), "{}").unwrap();
    assert!(refusal(folder.path(), &known).ends_with("it was changed"));
}
