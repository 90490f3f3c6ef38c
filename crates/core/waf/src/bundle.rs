//! The first stage of loading, on the owner's machine: finds every file that the rules need.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use secret::Digest;
use serde::{Deserialize, Serialize};

use crate::load::syntax::{self, Reference};

const MAX_FILES: usize = 1000;
pub(crate) const MAX_SOURCE: usize = 16 << 20;
pub(crate) const MAX_INCLUDE_DEPTH: usize = 16;

/// A site's rule files by hash, with the way that they refer to each other. Clones share the list.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bundle {
    pub(crate) files: Arc<Vec<Entry>>,
    /// The files to load, in order.
    pub(crate) roots: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Entry {
    /// For messages only.
    name: String,
    pub(crate) digest: Digest,
    /// The files that each path in this one stands for.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) paths: BTreeMap<String, Vec<usize>>,
}

impl Bundle {
    pub fn digests(&self) -> impl Iterator<Item = Digest> {
        self.files.iter().map(|file| file.digest)
    }

    /// The same for bundles that compile to the same rules, whatever their files are called.
    pub fn fingerprint(&self) -> Digest {
        let files: Vec<_> = self.files.iter().map(|file| (file.digest, &file.paths)).collect();
        Digest::of(&notation::Format::new("rule bundle", 1).encode(&(files, &self.roots)))
    }

    pub(crate) fn name(&self, place: Place) -> &str {
        self.files.get(place.file).map_or("the rules", |file| &file.name)
    }

    pub(crate) fn notice(&self, place: Place, text: impl fmt::Display) -> Notice {
        let text = notation::printable(&text.to_string());
        Notice {
            file: notation::printable(self.name(place)),
            line: Some(place.line).filter(|n| *n > 0),
            text,
        }
    }
}

/// A compiled set is shared between owners, so it holds a file's number and never its name.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Place {
    pub(crate) file: usize,
    pub(crate) line: usize,
}

/// An error or a warning about a rule file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    pub file: String,
    pub line: Option<usize>,
    pub text: String,
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}:{line}: {}", self.file, self.text),
            None => write!(f, "{}: {}", self.file, self.text),
        }
    }
}

impl std::error::Error for Notice {}

/// Where rule files come from.
pub trait Files {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>>;
    /// The names in a folder.
    fn list(&self, folder: &Path) -> io::Result<Vec<OsString>>;
}

/// Makes a [`Bundle`] by following globs, `Include`s and data files.
pub struct Gatherer<'a> {
    files: &'a dyn Files,
    bundle: Bundle,
    contents: BTreeMap<Digest, Vec<u8>>,
    size: usize,
    seen: HashMap<(PathBuf, bool), usize>,
}

impl<'a> Gatherer<'a> {
    pub fn new(files: &'a dyn Files) -> Self {
        Self {
            files,
            bundle: Bundle::default(),
            contents: BTreeMap::new(),
            size: 0,
            seen: HashMap::new(),
        }
    }

    /// Adds the rule files that `glob` names, in the order of their names. It must name some.
    pub fn add(&mut self, glob: &Path) -> Result<(), Notice> {
        let error = |text| Notice { file: glob.display().to_string(), line: None, text };
        let paths = self.expand(glob);
        if paths.is_empty() {
            return Err(error("no file matches".into()));
        }
        for path in paths {
            let number = self.file(&path, Some(0), &|text| Notice {
                file: path.display().to_string(),
                line: None,
                text,
            })?;
            self.bundle.roots.push(number);
        }
        Ok(())
    }

    /// Adds rules that come from no file, and that name none.
    pub fn add_text(&mut self, name: &str, text: &str) {
        let number = self.enter(name.into(), text.into());
        self.bundle.roots.push(number);
    }

    /// The bundle, and each file's content once.
    pub fn finish(self) -> (Bundle, BTreeMap<Digest, Vec<u8>>) {
        (self.bundle, self.contents)
    }

    /// `depth` counts the `Include`s above a rule file, and is `None` for a data file.
    fn file(
        &mut self,
        path: &Path,
        depth: Option<usize>,
        blame: &dyn Fn(String) -> Notice,
    ) -> Result<usize, Notice> {
        let key = (path.to_owned(), depth.is_some());
        if let Some(number) = self.seen.get(&key) {
            return Ok(*number);
        }
        if depth > Some(MAX_INCLUDE_DEPTH) {
            return Err(blame(
                "Include goes more than 16 files deep; do two include each other?".into(),
            ));
        }
        let bytes = self
            .files
            .read(path)
            .map_err(|e| blame(format!("cannot read {}: {e}", path.display())))?;
        self.size += bytes.len();
        if self.size > MAX_SOURCE || self.bundle.files.len() >= MAX_FILES {
            return Err(blame("a site may have at most 1000 rule files, of 16MiB in all".into()));
        }
        let text = notation::decode_text(&bytes);
        let file = self.enter(path.display().to_string(), bytes);
        self.seen.insert(key, file);
        let Some(depth) = depth else { return Ok(file) };
        let folder = path.parent().unwrap_or(Path::new(""));
        for directive in syntax::directives(&text) {
            let directive =
                directive.map_err(|(line, e)| self.bundle.notice(Place { file, line }, e))?;
            let here = self.bundle.notice(Place { file, line: directive.line }, "");
            let blame = |text: String| Notice { text: notation::printable(&text), ..here.clone() };
            for (written, kind) in directive.references() {
                if written.contains("://") {
                    return Err(blame(format!("{written} is not fetched; save it as a file")));
                }
                let target = folder.join(written);
                let mut numbers = Vec::new();
                if kind == Reference::Data {
                    numbers.push(self.file(&target, None, &blame)?);
                } else {
                    for path in self.expand(&target) {
                        let absent = || {
                            self.files
                                .read(&path)
                                .is_err_and(|e| e.kind() == io::ErrorKind::NotFound)
                        };
                        if kind == Reference::Include || !absent() {
                            numbers.push(self.file(&path, Some(depth + 1), &blame)?);
                        }
                    }
                }
                if numbers.is_empty() && kind == Reference::Include {
                    return Err(blame(format!("no file matches {}", target.display())));
                }
                Arc::make_mut(&mut self.bundle.files)[file].paths.insert(written.into(), numbers);
            }
        }
        Ok(file)
    }

    fn enter(&mut self, name: String, bytes: Vec<u8>) -> usize {
        let digest = Digest::of(&bytes);
        self.contents.insert(digest, bytes);
        Arc::make_mut(&mut self.bundle.files).push(Entry { name, digest, paths: BTreeMap::new() });
        self.bundle.files.len() - 1
    }

    /// As in a shell, a wildcard passes over names that start with a dot.
    fn expand(&self, glob: &Path) -> Vec<PathBuf> {
        let mut paths = vec![PathBuf::new()];
        for component in glob.components() {
            let part = component.as_os_str();
            let wild = part.to_str().filter(|part| part.contains(['*', '?', '[']));
            let (Component::Normal(_), Some(wild)) = (component, wild) else {
                paths.iter_mut().for_each(|path| path.push(part));
                continue;
            };
            let inside = |folder: &PathBuf| {
                let listed = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
                let mut names = self.files.list(listed).unwrap_or_default();
                // A folder may really be called `[old]`.
                if names.iter().any(|name| name == part) {
                    return vec![folder.join(part)];
                }
                names.retain(|name| {
                    let name = name.as_encoded_bytes();
                    (wild.starts_with('.') || !name.starts_with(b"."))
                        && fits(wild.as_bytes(), name)
                });
                names.sort();
                names.iter().map(|name| folder.join(name)).collect()
            };
            paths = paths.iter().flat_map(inside).take(MAX_FILES + 1).collect();
        }
        paths
    }
}

impl fmt::Debug for Gatherer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bundle.fmt(f)
    }
}

fn fits(mut glob: &[u8], mut name: &[u8]) -> bool {
    let mut last_star: Option<(&[u8], &[u8])> = None;
    loop {
        if let [b'*', after @ ..] = glob {
            (glob, last_star) = (after, Some((after, name)));
            continue;
        }
        let Some((&byte, name_after)) = name.split_first() else { return glob.is_empty() };
        if let Some(glob_after) = step(glob, byte) {
            (glob, name) = (glob_after, name_after);
        } else if let Some((after, [_, later @ ..])) = last_star {
            (glob, name, last_star) = (after, later, Some((after, later)));
        } else {
            return false;
        }
    }
}

/// The rest of `glob`, if its first element takes `byte`.
fn step(glob: &[u8], byte: u8) -> Option<&[u8]> {
    let (&first, after) = glob.split_first()?;
    let Some(end) = memchr::memchr(b']', after).filter(|_| first == b'[') else {
        return (first == b'?' || first == byte).then_some(after);
    };
    let (negated, class) = match &after[..end] {
        [b'!' | b'^', class @ ..] => (true, class),
        class => (false, class),
    };
    let in_range = class.windows(3).any(|w| w[1] == b'-' && (w[0]..=w[2]).contains(&byte));
    ((in_range || class.contains(&byte)) != negated).then_some(&after[end + 1..])
}
