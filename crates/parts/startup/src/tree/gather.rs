//! Fills a tree from this machine: files, the links that lead to them, and the libraries they need.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::{Content, Kind, Node, SEARCH_PATH, Source, Tree, TreeError, follow, needs};

/// Where the loader looks, after the places that a program names itself.
static LIBRARY_FOLDERS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let mut files: Vec<_> =
        fs::read_dir("/etc/ld.so.conf.d").into_iter().flatten().flatten().collect();
    files.sort_by_key(fs::DirEntry::file_name);
    let files = files.iter().map(fs::DirEntry::path).chain(["/etc/ld.so.conf".into()]);
    let named: String =
        files.filter_map(|file| fs::read_to_string(file).ok()).map(|it| it + "\n").collect();
    let usual = ["/lib64", "/usr/lib64", "/lib", "/usr/lib"];
    named
        .lines()
        .map(str::trim)
        .filter(|line| line.starts_with('/'))
        .chain(usual)
        .map(PathBuf::from)
        .collect()
});

/// Linux reads no more of a script's first line.
const LONGEST_SHEBANG: u64 = 256;
const DEEPEST: usize = 256;

impl Tree {
    /// From now on, these are skipped in a folder, and refused when they are named.
    pub fn leaving_out(mut self, private: &[PathBuf]) -> Self {
        for path in private.iter().flat_map(std::path::absolute) {
            let folder = path.parent().and_then(|folder| fs::canonicalize(folder).ok());
            self.1.extend(folder.zip(path.file_name()).map(|(folder, name)| folder.join(name)));
            self.1.extend(fs::canonicalize(path));
        }
        self
    }

    /// Adds all that is in `folder` at the top, with its modes.
    pub fn add_root(&mut self, folder: &Path) -> Result<(), TreeError> {
        let folder = fs::canonicalize(folder).map_err(unreadable(folder))?;
        self.copy(&folder, "/".as_ref(), Kept::Mode, None, 0)
    }

    /// Adds a file or folder at its own path, with all that the loader needs to run what is in it.
    pub fn add(&mut self, path: &Path) -> Result<(), TreeError> {
        self.add_all(vec![path.to_owned()])
    }

    /// Adds a file or folder at another path. It is the owner's own, so inside it belongs to root and
    /// all can read it: the measurement must not depend on who checked it out.
    pub fn add_as(
        &mut self,
        from: &Path,
        to: &Path,
        with_libraries: bool,
    ) -> Result<(), TreeError> {
        let from = fs::canonicalize(from).map_err(unreadable(from))?;
        let mut wanted = Vec::new();
        self.copy(&from, to, Kept::Neither, with_libraries.then_some(&mut wanted), 0)?;
        self.add_all(wanted)
    }

    fn add_all(&mut self, mut wanted: Vec<PathBuf>) -> Result<(), TreeError> {
        let mut done = std::collections::BTreeSet::new();
        while let Some(path) = wanted.pop() {
            let real = follow(&path, |step| {
                let found = fs::symlink_metadata(step).map_err(unreadable(&path))?;
                if found.is_dir() || found.is_symlink() {
                    node(step, &found, Kept::ModeAndOwner)?
                        .map_or(Ok(()), |node| self.insert(step, node))?;
                }
                found
                    .is_symlink()
                    .then(|| fs::read_link(step).map_err(unreadable(step)))
                    .transpose()
            })?;
            if done.insert(real.clone()) {
                self.copy(&real, &real, Kept::ModeAndOwner, Some(&mut wanted), 0)?;
            }
        }
        Ok(())
    }

    fn copy(
        &mut self,
        from: &Path,
        to: &Path,
        kept: Kept,
        mut wanted: Option<&mut Vec<PathBuf>>,
        depth: usize,
    ) -> Result<(), TreeError> {
        if self.1.iter().any(|private| private == from) {
            return if depth == 0 { Err(TreeError::Private(from.into())) } else { Ok(()) };
        }
        let found = fs::symlink_metadata(from).map_err(unreadable(from))?;
        let Some(node) = node(from, &found, kept)? else {
            return Ok(());
        };
        match (&node.kind, &mut wanted) {
            (Kind::File(content), Some(wanted)) => match needed_by(from, content) {
                Ok(needed) => wanted.extend(needed),
                // A folder may hold plug-ins that could not be loaded outside either.
                Err(TreeError::Lacking(..)) if depth > 0 => {}
                Err(error) => return Err(error),
            },
            (Kind::Link(_), Some(wanted)) if from == to && from.is_file() => {
                let target = fs::canonicalize(from).map_err(unreadable(from))?;
                wanted.extend((!self.1.contains(&target)).then(|| from.into()));
            }
            _ => {}
        }
        self.insert(to, node)?;
        if found.is_dir() {
            if depth == DEEPEST {
                return Err(TreeError::Loop(from.into()));
            }
            for entry in fs::read_dir(from).map_err(unreadable(from))? {
                let name = entry.map_err(unreadable(from))?.file_name();
                let (from, to) = (from.join(&name), to.join(&name));
                self.copy(&from, &to, kept, wanted.as_deref_mut(), depth + 1)?;
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kept {
    ModeAndOwner,
    Mode,
    /// Only whether it is executable, as in Git.
    Neither,
}

/// Devices, sockets and pipes are left out.
fn node(path: &Path, found: &Metadata, kept: Kept) -> Result<Option<Node>, TreeError> {
    let kind = if found.is_dir() {
        Kind::Folder
    } else if found.is_symlink() {
        Kind::Link(
            fs::read_link(path).map_err(unreadable(path))?.into_os_string().into_vec().into(),
        )
    } else if found.is_file() {
        Kind::File(Content::new(Source::Path(path.into()), found.len()).map_err(unreadable(path))?)
    } else {
        return Ok(None);
    };
    let (uid, gid) = if kept == Kept::ModeAndOwner { (found.uid(), found.gid()) } else { (0, 0) };
    let mode = match kept {
        Kept::Neither if found.mode() & 0o100 == 0 => 0o644,
        Kept::Neither => 0o755,
        _ => found.mode(),
    };
    Ok(Some(Node { kind, mode, uid, gid }))
}

/// The interpreter of a script, or the loader and libraries of a program.
fn needed_by(path: &Path, content: &Content) -> Result<Vec<PathBuf>, TreeError> {
    let read = |limit| {
        let mut bytes = Vec::new();
        content.open()?.take(limit).read_to_end(&mut bytes).map(|_| bytes)
    };
    let find = |name: &OsStr, folders: &mut dyn Iterator<Item = PathBuf>| {
        let mut places = folders.map(|folder| folder.join(name));
        let found = places.find(|place| place.is_absolute() && place.is_file());
        found.ok_or_else(|| TreeError::Lacking(path.into(), name.into()))
    };
    let head = read(LONGEST_SHEBANG).map_err(unreadable(path))?;
    if let Some(line) = head.strip_prefix(b"#!").and_then(|rest| rest.split(|&b| b == b'\n').next())
    {
        let mut words = line.split(|b| b" \t".contains(b)).filter(|word| !word.is_empty());
        let first = words.next().filter(|word| word.starts_with(b"/"));
        let behind_env = words.find(|word| !word.starts_with(b"-") && !word.contains(&b'='));
        let names = first
            .into_iter()
            .chain(behind_env.filter(|_| first.is_some_and(|it| it.ends_with(b"/env"))));
        let on_path = |name| find(OsStr::from_bytes(name), &mut std::env::split_paths(SEARCH_PATH));
        return names.map(on_path).collect();
    }
    if !head.starts_with(b"\x7fELF") {
        return Ok(Vec::new());
    }
    let image = read(u64::MAX).map_err(unreadable(path))?;
    let Some((names, search)) = needs(&image) else { return Ok(Vec::new()) };
    let origin = path.parent().unwrap_or(path).to_string_lossy();
    let search =
        String::from_utf8_lossy(search).replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin);
    let folders = || std::env::split_paths(&search).chain(LIBRARY_FOLDERS.iter().cloned());
    names.into_iter().map(|name| find(&OsString::from_vec(name.into()), &mut folders())).collect()
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> TreeError {
    move |error| TreeError::Unreadable(path.into(), error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_library_that_the_loader_mapped_for_this_test_is_gathered() {
        let mut tree = Tree::default();
        tree.add(&std::env::current_exe().unwrap()).unwrap();
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let mapped: Vec<_> =
            maps.lines().filter_map(|line| line.find('/').map(|at| &line[at..])).collect();
        assert!(mapped.iter().any(|path| path.contains("libc")));
        for path in mapped.into_iter().filter(|path| path.contains(".so")) {
            assert!(tree.find(path.as_ref()).is_some(), "{path}");
        }
    }

    #[test]
    fn a_script_brings_its_interpreter_also_behind_env_and_a_missing_one_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let (script, mut tree) = (folder.path().join("script"), Tree::default());
        fs::write(&script, "#! /usr/bin/env -S A=b sh -e\n").unwrap();
        tree.add_as(&script, "/app/script".as_ref(), true).unwrap();
        assert!(tree.is_program("/usr/bin/env".as_ref()));
        assert!(["/usr/bin/sh", "/bin/sh"].iter().any(|sh| tree.is_program(sh.as_ref())));
        fs::write(&script, "#!/bin/sh\r\n").unwrap();
        let error = tree.add(&script).unwrap_err().to_string();
        assert!(error.ends_with("needs /bin/sh\r, which is not installed"), "{error}");
    }
}
