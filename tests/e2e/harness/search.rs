//! What a host can look through: the memory of the test's own processes, and their files.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::Process;

pub struct Haystack(Vec<u8>);

const PAGE: usize = 4096;

impl Haystack {
    /// Every page that the process could have written, even if it has since closed it to itself.
    /// Members are not dumpable, so this needs root.
    pub fn memory_of(process: Process) -> Self {
        let memory = File::open(format!("/proc/{}/mem", process.pid)).unwrap();
        let mut bytes = Vec::new();
        for (start, end, shared) in used_mappings(&process.read("smaps")) {
            let (mut page, entries) = ([0; PAGE], page_entries(process, start, end));
            for (address, entry) in (start..end).step_by(PAGE).zip(entries.chunks(8)) {
                // A private page that is neither in memory nor swapped out was never written.
                if !shared && entry[7] & 0xc0 == 0 && bytes.ends_with(&[0; PAGE]) {
                    continue;
                }
                let readable = memory.read_exact_at(&mut page, address).is_ok();
                // One empty page is kept of each run, for a needle that ends in zeros.
                if readable && (page != [0; PAGE] || !bytes.ends_with(&page)) {
                    bytes.extend_from_slice(&page);
                }
            }
        }
        assert!(bytes.len() > 16 * PAGE, "the memory of {process:?} could not be read");
        Self(bytes)
    }

    /// The names and contents of these files.
    pub fn files(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let named = |path: PathBuf| {
            [fs::read(&path).unwrap_or_default(), path.into_os_string().into_encoded_bytes()]
        };
        Self(paths.into_iter().flat_map(named).collect::<Vec<_>>().concat())
    }

    pub fn holds(&self, needle: impl AsRef<[u8]>) -> bool {
        memchr::memmem::find(&self.0, needle.as_ref()).is_some()
    }
}

/// Eight bytes a page, from `/proc/PID/pagemap`. If that cannot be read, every page counts as used.
fn page_entries(process: Process, start: u64, end: u64) -> Vec<u8> {
    let mut entries = vec![0xff; usize::try_from(end - start).unwrap() / PAGE * 8];
    if let Ok(map) = File::open(format!("/proc/{}/pagemap", process.pid)) {
        let _ = map.read_exact_at(&mut entries, start / PAGE as u64 * 8);
    }
    entries
}

/// Leaves out code and constants, and address space that was only reserved. Says which are shared.
fn used_mappings(smaps: &str) -> Vec<(u64, u64, bool)> {
    let mut used = Vec::new();
    let mut current = None;
    for line in smaps.lines() {
        let words: Vec<&str> = line.split_whitespace().collect();
        if let Some((start, end)) = words[0].split_once('-') {
            let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
            current = Some((start, end, words[1].ends_with('s')));
            if words[1].ends_with('s') {
                used.extend(current.take());
            }
        } else if matches!(words[0], "Anonymous:" | "Swap:") && words[1] != "0" {
            used.extend(current.take());
        }
    }
    used
}

/// All regular files, at any depth, in order.
pub fn files_under(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        match entry.file_type().unwrap() {
            kind if kind.is_dir() => files.extend(files_under(&entry.path())),
            kind if kind.is_file() => files.push(entry.path()),
            _ => {}
        }
    }
    files.sort();
    files
}
