//! A tree of files, as it is measured: names, kinds, modes, owners and the hash of each content.

mod elf;
mod gather;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

pub use elf::needs;
use secret::Digest;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// Each path starts with `/`, and lies in a folder of the tree: never behind a link.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(into = "Vec<(ByteBuf, Node)>", try_from = "Vec<(ByteBuf, Node)>")]
pub struct Tree(
    BTreeMap<PathBuf, Node>,
    /// This machine's files that are never gathered. Not measured.
    Vec<PathBuf>,
);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Node {
    pub kind: Kind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Folder,
    Link(ByteBuf),
    File(Content),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Content {
    pub size: u64,
    pub digest: Digest,
    /// Not measured. A tree that was read from an archive has none.
    #[serde(skip)]
    source: Option<Source>,
}

/// Where the bytes of a file are until they are packed.
#[derive(Clone, Debug)]
pub enum Source {
    Path(PathBuf),
    /// From this offset on.
    Spool(Arc<File>, u64),
}

#[derive(Debug, thiserror::Error)]
pub enum TreeError {
    #[error("cannot read {}: {}", .0.display(), .1)]
    Unreadable(PathBuf, io::Error),
    #[error("{} needs {}, which is not installed", .0.display(), .1.display())]
    Lacking(PathBuf, OsString),
    #[error("{} is a key, a secret or Phoenix's own, so it cannot be a measured file", .0.display())]
    Private(PathBuf),
    #[error("the links to {} form a loop", .0.display())]
    Loop(PathBuf),
    #[error("{} is not in a folder", .0.display())]
    Misplaced(PathBuf),
    #[error("a root or volume has at most {MOST_NODES} files")]
    TooMany,
}

/// Where a program is looked for, unless its `env` has a `PATH`.
pub const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const MOST_NODES: usize = 500_000;
/// As in Linux.
const MOST_LINKS: usize = 40;

impl Tree {
    /// Folders come before what is in them.
    pub fn nodes(&self) -> impl Iterator<Item = (&Path, &Node)> {
        self.0.iter().map(|(path, node)| (path.as_path(), node))
    }

    /// What `path` leads to.
    pub fn find(&self, path: &Path) -> Option<&Node> {
        self.0.get(&self.resolve(path).ok()?)
    }

    pub fn is_program(&self, path: &Path) -> bool {
        self.find(path).is_some_and(|it| matches!(it.kind, Kind::File(_)) && it.mode & 0o111 != 0)
    }

    /// Follows links on the way to `path`, inside the tree, and makes the folders that are missing.
    /// A folder that replaces a folder keeps what is in it.
    pub fn insert(&mut self, path: &Path, node: Node) -> Result<(), TreeError> {
        let Some(path) = self.place(path)? else { return Ok(()) };
        for folder in path.ancestors().skip(1).filter(|folder| folder.parent().is_some()) {
            let new = Node { kind: Kind::Folder, mode: 0o755, uid: 0, gid: 0 };
            if !matches!(self.0.entry(folder.to_owned()).or_insert(new).kind, Kind::Folder) {
                return Err(TreeError::Misplaced(path));
            }
        }
        if !matches!(node.kind, Kind::Folder) {
            self.remove_below(&path);
        }
        // No program may gain rights by running another.
        self.0.insert(path, Node { mode: node.mode & 0o1777, ..node });
        if self.0.len() > MOST_NODES { Err(TreeError::TooMany) } else { Ok(()) }
    }

    pub fn remove(&mut self, path: &Path) {
        if let Ok(Some(path)) = self.place(path) {
            self.remove_below(&path);
            self.0.remove(&path);
        }
    }

    /// Leaves the folder itself.
    pub fn empty(&mut self, folder: &Path) {
        if let Ok(folder) = self.resolve(folder) {
            self.remove_below(&folder);
        }
    }

    pub(crate) fn contents(&mut self) -> impl Iterator<Item = &mut Content> {
        self.0.values_mut().filter_map(|node| match &mut node.kind {
            Kind::File(content) => Some(content),
            _ => None,
        })
    }

    fn remove_below(&mut self, folder: &Path) {
        let from = self.0.range(folder.to_owned()..).map(|(path, _)| path);
        let below: Vec<_> = from.take_while(|path| path.starts_with(folder)).cloned().collect();
        for path in below.iter().filter(|path| *path != folder) {
            self.0.remove(path);
        }
    }

    /// Where an entry of this name belongs. The root has no entry.
    fn place(&self, path: &Path) -> Result<Option<PathBuf>, TreeError> {
        let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else { return Ok(None) };
        Ok(Some(self.resolve(folder)?.join(name)))
    }

    /// The path with no link in it that leads to the same place.
    pub fn resolve(&self, path: &Path) -> Result<PathBuf, TreeError> {
        follow(path, |at| match self.0.get(at) {
            Some(Node { kind: Kind::Link(target), .. }) => Ok(Some(path_of(target).to_owned())),
            _ => Ok(None),
        })
    }
}

/// Walks `path` from the root as the kernel does. `link` gives the target of each step that has one.
fn follow(
    path: &Path,
    mut link: impl FnMut(&Path) -> Result<Option<PathBuf>, TreeError>,
) -> Result<PathBuf, TreeError> {
    let (mut done, mut rest, mut links) = (PathBuf::from("/"), path.to_owned(), 0);
    loop {
        let mut parts = rest.components();
        let Some(part) = parts.next() else { return Ok(done) };
        let mut after = parts.as_path().to_owned();
        match part {
            Component::RootDir => done = "/".into(),
            Component::ParentDir => drop(done.pop()),
            Component::Normal(name) => match link(&done.join(name))? {
                Some(_) if links == MOST_LINKS => return Err(TreeError::Loop(path.to_owned())),
                Some(target) => (after, links) = (target.join(after), links + 1),
                None => done.push(name),
            },
            Component::CurDir | Component::Prefix(_) => {}
        }
        rest = after;
    }
}

fn path_of(bytes: &[u8]) -> &Path {
    std::ffi::OsStr::from_bytes(bytes).as_ref()
}

impl Content {
    /// Reads `size` bytes of `source` to hash them.
    pub fn new(source: Source, size: u64) -> io::Result<Self> {
        let unhashed = Self { size, digest: Digest([0; 32]), source: Some(source) };
        let digest = crate::archive::copy(&mut unhashed.open()?, size, &mut io::sink())?;
        Ok(Self { digest, ..unhashed })
    }

    pub fn open(&self) -> io::Result<impl Read + use<>> {
        let (file, offset) = match &self.source {
            Some(Source::Path(path)) => (Arc::new(File::open(path)?), 0),
            Some(Source::Spool(file, offset)) => (file.clone(), *offset),
            None => return Err(io::Error::other("the file is only listed")),
        };
        Ok(At(file, offset).take(self.size))
    }

    pub(crate) fn is_at(&mut self, source: Source) {
        self.source = Some(source);
    }
}

/// Reads without moving the file's own position.
struct At(Arc<File>, u64);

impl Read for At {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|&length| self.1 += length as u64)
    }
}

impl From<Tree> for Vec<(ByteBuf, Node)> {
    fn from(tree: Tree) -> Self {
        let bytes = |path: PathBuf| ByteBuf::from(path.into_os_string().into_vec());
        tree.0.into_iter().map(|(path, node)| (bytes(path), node)).collect()
    }
}

impl TryFrom<Vec<(ByteBuf, Node)>> for Tree {
    type Error = TreeError;

    fn try_from(nodes: Vec<(ByteBuf, Node)>) -> Result<Self, TreeError> {
        let mut tree = Self::default();
        nodes.into_iter().try_for_each(|(path, node)| tree.insert(path_of(&path), node))?;
        Ok(tree)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// Unpacking writes these paths as root, so none may lead out through a link or a `..`.
        #[test]
        fn whatever_is_inserted_each_entry_lies_in_a_real_folder_of_the_tree(
            steps in prop::collection::vec(("(/?(a|b|\\.\\.|\\.)){1,4}", prop::option::of("(/?(a|b|\\.\\.)/){1,3}")), 1..12),
        ) {
            let mut tree = Tree::default();
            for (path, target) in steps {
                let kind = target.map_or(Kind::Folder, |to| Kind::Link(to.into_bytes().into()));
                _ = tree.insert(path.as_ref(), Node { kind, mode: 0o4755, uid: 0, gid: 0 });
            }
            for (path, node) in tree.nodes() {
                prop_assert!(path.components().skip(1).all(|it| matches!(it, Component::Normal(_))));
                let folder = path.parent().unwrap();
                prop_assert!(folder == Path::new("/") || matches!(tree.0[folder].kind, Kind::Folder));
                prop_assert_eq!(node.mode, 0o755);
            }
        }
    }
}
