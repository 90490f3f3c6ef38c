//! All of a conclave's measured files in one stream: a [`Listing`], then each content once.
//!
//! The listing's hash is what is measured, and it holds the hash of each content. So the stream may
//! come from anywhere, and be kept in the clear or encrypted.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::sync::Arc;

use aws_lc_rs::digest::{Context, SHA256};
use notation::{Format, Size};
use secret::{Digest, Key};
use serde::{Deserialize, Serialize};

use crate::{Content, Name, Source, Tree};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listing {
    pub members: BTreeMap<Name, Root>,
    pub volumes: BTreeMap<Name, Tree>,
}

/// One member's files, with the defaults that its image gave.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Root {
    pub tree: Tree,
    pub program: OsString,
    pub env: BTreeMap<String, String>,
    pub workdir: Option<String>,
}

/// The stream in pieces, each behind its length, and bound to its place if it is encrypted.
struct Pieces<'a, T> {
    stream: T,
    key: Option<&'a Key>,
    digest: Digest,
    number: u64,
    piece: io::Cursor<Vec<u8>>,
}

const ARCHIVE: Format = Format::new("archive of files", 1);
const LISTING: Format = Format::new("listing of files", 1);
const LONGEST_LISTING: Size = Size::mib(256);
/// They are held in memory.
const MOST_CONTENT: Size = Size::mib(16 * 1024);
const PIECE: usize = 256 * 1024;
/// Room for a nonce and a tag.
const OVERHEAD: usize = 64;

impl Listing {
    /// Where a member that has `keys` finds libphoenix.
    pub const LIBRARY: &str = "/.phoenix/libphoenix.so";

    /// Writes the archive, and returns the hash that is measured.
    pub fn pack(&mut self, to: &mut impl Write, key: Option<&Key>) -> io::Result<Digest> {
        let listing = LISTING.encode(self);
        let (digest, contents) = (Digest::of(&listing), self.contents()?);
        to.write_all(&[ARCHIVE.version(), key.is_some().into()])?;
        let mut pieces = Pieces::new(to, key, digest);
        pieces.write_all(&(listing.len() as u64).to_be_bytes())?;
        pieces.write_all(&listing)?;
        for content in contents.values() {
            if copy(&mut content.open()?, content.size, &mut pieces)? != content.digest {
                return Err(io::Error::other("a file changed while it was being measured"));
            }
        }
        pieces.flush().map(|()| digest)
    }

    /// Reads an archive into `spool`, and checks all of it against the measured `digest`.
    pub fn unpack(
        mut from: impl Read,
        digest: Digest,
        key: Option<&Key>,
        mut spool: File,
    ) -> io::Result<Self> {
        let mut head = [0; 2];
        from.read_exact(&mut head).map_err(explain)?;
        let key = match ARCHIVE.body(&head).map_err(io::Error::other)? {
            [0] => None,
            _ => Some(key.ok_or_else(|| io::Error::other("the files are encrypted"))?),
        };
        let (mut pieces, mut length) = (Pieces::new(from, key, digest), [0; 8]);
        pieces.read_exact(&mut length).map_err(explain)?;
        let (length, mut listing) = (u64::from_be_bytes(length), Vec::new());
        if length > LONGEST_LISTING.0
            || copy(&mut pieces, length, &mut listing).map_err(explain)? != digest
        {
            return Err(changed());
        }
        let mut listing: Self = LISTING.decode(&listing).map_err(io::Error::other)?;
        let mut offsets = BTreeMap::new();
        for (place, content) in listing.contents()? {
            offsets.insert(place, spool.stream_position()?);
            if copy(&mut pieces, content.size, &mut spool).map_err(explain)? != content.digest {
                return Err(changed());
            }
        }
        let spool = Arc::new(spool);
        for content in listing.trees().flat_map(Tree::contents) {
            content.is_at(Source::Spool(spool.clone(), offsets[&(content.digest, content.size)]));
        }
        Ok(listing)
    }

    fn trees(&mut self) -> impl Iterator<Item = &mut Tree> {
        self.members.values_mut().map(|root| &mut root.tree).chain(self.volumes.values_mut())
    }

    /// Each once, in the archive's order.
    fn contents(&mut self) -> io::Result<BTreeMap<(Digest, u64), Content>> {
        let all = self.trees().flat_map(Tree::contents);
        let all: BTreeMap<_, _> = all.map(|it| ((it.digest, it.size), it.clone())).collect();
        if all.keys().fold(0, |sum: u64, (_, size)| sum.saturating_add(*size)) > MOST_CONTENT.0 {
            let cause = format!("the measured files are over the limit of {MOST_CONTENT}");
            return Err(io::Error::other(cause));
        }
        Ok(all)
    }
}

/// Copies exactly `size` bytes, and returns their hash.
pub(crate) fn copy(from: &mut impl Read, mut size: u64, to: &mut impl Write) -> io::Result<Digest> {
    let at_most = |size: u64| usize::try_from(size).map_or(PIECE, |size| size.min(PIECE));
    let (mut hash, mut buffer) = (Context::new(&SHA256), vec![0; at_most(size)]);
    while size > 0 {
        let part = &mut buffer[..at_most(size)];
        from.read_exact(part)?;
        hash.update(part);
        to.write_all(part)?;
        size -= part.len() as u64;
    }
    Ok(hash.into())
}

fn changed() -> io::Error {
    io::Error::other("the files are not the ones that were measured")
}

fn explain(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::UnexpectedEof { changed() } else { error }
}

impl<'a, T> Pieces<'a, T> {
    fn new(stream: T, key: Option<&'a Key>, digest: Digest) -> Self {
        Self { stream, key, digest, number: 0, piece: io::Cursor::default() }
    }

    fn next_place(&mut self) -> Vec<u8> {
        self.number += 1;
        [&self.digest.0[..], &self.number.to_be_bytes()].concat()
    }
}

impl<T: Write> Write for Pieces<'_, T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.piece.get_ref().len() == PIECE {
            self.flush()?;
        }
        let length = bytes.len().min(PIECE - self.piece.get_ref().len());
        self.piece.get_mut().extend_from_slice(&bytes[..length]);
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        let (mut piece, place) = (std::mem::take(&mut self.piece).into_inner(), self.next_place());
        if let Some(key) = self.key {
            piece = key.encrypt(&place, &piece);
        }
        self.stream.write_all(&(piece.len() as u64).to_be_bytes())?;
        self.stream.write_all(&piece)
    }
}

impl<T: Read> Read for Pieces<'_, T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.piece.position() == self.piece.get_ref().len() as u64 {
            let mut length = [0; 8];
            self.stream.read_exact(&mut length)?;
            let length = usize::try_from(u64::from_be_bytes(length)).ok();
            let mut piece =
                vec![0; length.filter(|&it| it <= PIECE + OVERHEAD).ok_or_else(changed)?];
            self.stream.read_exact(&mut piece)?;
            if let Some(key) = self.key {
                let cause =
                    "the files were changed, or encrypted by another owner or for another conclave";
                let opened = key.decrypt(&self.next_place(), &piece);
                piece = opened.map_err(|_| io::Error::other(cause))?.expose().to_vec();
            }
            self.piece = io::Cursor::new(piece);
        }
        self.piece.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::path::Path;

    use super::*;
    use crate::Kind;

    fn packed(folder: &Path, key: Option<&Key>) -> (Vec<u8>, Digest) {
        let (mut listing, mut bytes) = (Listing::default(), Vec::new());
        listing.volumes.entry("v".parse().unwrap()).or_default().add_root(folder).unwrap();
        let digest = listing.pack(&mut bytes, key).unwrap();
        (bytes, digest)
    }

    fn unpacked(bytes: &[u8], digest: Digest, key: Option<&Key>) -> io::Result<Listing> {
        Listing::unpack(bytes, digest, key, tempfile::tempfile().unwrap())
    }

    #[test]
    fn files_of_every_size_come_back_and_only_a_key_hides_them() {
        let (folder, key) = (tempfile::tempdir().unwrap(), Key::generate());
        let sizes = [0, 1, PIECE - 1, PIECE, 2 * PIECE + 1];
        for size in sizes {
            fs::write(
                folder.path().join(format!("telling name {size}")),
                Vec::from_iter((0..251u8).cycle().skip(size % 7).take(size)),
            )
            .unwrap();
        }
        for key in [None, Some(&key)] {
            let (bytes, digest) = packed(folder.path(), key);
            assert_eq!(bytes[..4096].windows(12).any(|it| it == b"telling name"), key.is_none());
            let (_, tree) = unpacked(&bytes, digest, key).unwrap().volumes.pop_first().unwrap();
            for size in sizes {
                let node = tree.find(format!("/telling name {size}").as_ref()).unwrap();
                let (Kind::File(content), mut read) = (&node.kind, Vec::new()) else { panic!() };
                content.open().unwrap().read_to_end(&mut read).unwrap();
                assert!(
                    read == fs::read(folder.path().join(format!("telling name {size}"))).unwrap()
                );
            }
        }
    }

    #[test]
    fn no_changed_bit_or_cut_gets_through() {
        let (folder, key) = (tempfile::tempdir().unwrap(), Key::generate());
        fs::write(folder.path().join("file"), "content").unwrap();
        for key in [None, Some(&key)] {
            let (bytes, digest) = packed(folder.path(), key);
            for at in 0..bytes.len() {
                let mut changed = bytes.clone();
                changed[at] ^= 1;
                assert!(unpacked(&changed, digest, key).is_err(), "{at}");
                assert!(unpacked(&bytes[..at], digest, key).is_err(), "{at}");
            }
        }
    }

    #[test]
    fn each_change_that_a_program_could_see_changes_the_measurement() {
        let folder = tempfile::tempdir().unwrap();
        let (at, mut seen) = (|name| folder.path().join(name), std::collections::BTreeSet::new());
        let changes: [&dyn Fn() -> io::Result<()>; 6] = [
            &|| fs::write(at("a"), "1"),
            &|| fs::write(at("a"), "2"),
            &|| fs::set_permissions(at("a"), fs::Permissions::from_mode(0o711)),
            &|| fs::rename(at("a"), at("b")),
            &|| symlink("b", at("a")),
            &|| fs::remove_file(at("a")).and_then(|()| symlink("c", at("a"))),
        ];
        for change in changes {
            change().unwrap();
            assert!(seen.insert(packed(folder.path(), None).1));
            assert!(seen.contains(&packed(folder.path(), Some(&Key::generate())).1));
        }
    }
}
