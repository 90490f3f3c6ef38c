//! The disk tier: one encrypted file for each object, in a folder that the host may read and change.
//!
//! An index in memory says what should be there, and is rebuilt from the files' names at start.
//! `layout` defines a file, `names` its name, `spool` writes one and `file` reads one. A worker
//! touches the disk only with calls that fail where they would wait; the rest runs in `threads`.
//! Nothing is synced: a file that a crash tore fails to authenticate, like one that was tampered with.

mod file;
mod layout;
mod names;
mod spool;
mod threads;

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{fs, thread};

use cache::{Key, Options, Vary};
pub(crate) use file::{Opened, SealedBody};
use http::HeaderMap;
pub(crate) use names::DiskKeys;
use names::Name;
use parking_lot::{Mutex, RwLock};
pub(crate) use spool::Spool;
use threads::Threads;
use tokio::sync::Semaphore;

use crate::DiskConfig;
use crate::record::Record;
use crate::tier::{Id, Tier};

/// The memory that the index takes for one file.
const INDEX_ENTRY: u64 = 192;
/// The index may hold this many files, however little memory there is.
const MIN_FILES: u64 = 1 << 16;
const BLOCK: u64 = 4096;
const MAX_SPOOLS: usize = 256;
const READ_THREADS: usize = 8;
/// How long a start waits for the index. The rest of a large folder is read while serving.
const LOAD_WAIT: Duration = Duration::from_millis(300);
const MAX_OUTDATED_WHILE_LOADING: usize = 1 << 16;
const MAX_KNOWN_VARIES: usize = 4096;
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct Disk {
    folder: PathBuf,
    index: Tier<Indexed>,
    limit: u64,
    /// What a file counts as at least. This bounds the number of files, and so the index.
    least_weight: u64,
    readers: Threads,
    /// One thread, so that changes reach the folder in their order.
    writer: Threads,
    spools: Arc<Semaphore>,
    /// Starts the names of this process's unfinished files.
    run: String,
    /// While the folder is being listed, the URLs whose files must not enter the index.
    outdated: Mutex<Option<HashSet<u64>>>,
    /// What the `vary` of a site's ids stands for, so that a hit opens one file only.
    varies: RwLock<HashMap<(u64, u32), Vary>>,
    last_complaint: Mutex<Option<Instant>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Indexed {
    site: u64,
    /// Tells the file that this process wrote from an older one that the host puts back.
    edition: Option<std::num::NonZeroU64>,
}

/// Why a file gave no bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unreadable {
    /// It is missing, cut, changed, or another object's.
    Damaged,
    /// The disk is slow or overloaded, or the process is out of descriptors.
    Unavailable,
}

impl Disk {
    pub(crate) fn open(config: DiskConfig, memory: u64) -> io::Result<Arc<Self>> {
        let disk = Arc::new(Self {
            folder: config.folder,
            index: Tier::new(config.limit),
            limit: config.limit,
            least_weight: config.limit / (memory / 4 / INDEX_ENTRY).max(MIN_FILES),
            readers: Threads::start("cache-read", READ_THREADS)?,
            writer: Threads::start("cache-write", 1)?,
            spools: Arc::new(Semaphore::new(MAX_SPOOLS)),
            run: format!("{}{:016x}-", names::UNFINISHED, u64::from_le_bytes(secret::random())),
            outdated: Mutex::new(Some(HashSet::new())),
            varies: RwLock::default(),
            last_complaint: Mutex::new(None),
        });
        let (loading, (done, loaded)) = (disk.clone(), mpsc::channel::<()>());
        thread::Builder::new().name("cache-load".into()).spawn(move || {
            if let Err(error) = loading.load() {
                loading.complain(&error);
            }
            *loading.outdated.lock() = None;
            drop(done);
        })?;
        let _ = loaded.recv_timeout(LOAD_WAIT);
        Ok(disk)
    }

    fn load(self: &Arc<Self>) -> io::Result<()> {
        notation::file::create_private_folder(&self.folder)?;
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            let Ok(text) = entry.file_name().into_string() else { continue };
            if text.starts_with(names::UNFINISHED) && !text.starts_with(&self.run) {
                let _ = fs::remove_file(entry.path());
            }
            let (Some(name), Ok(metadata)) = (Name::parse(&text), entry.metadata()) else {
                continue;
            };
            let outdated = self.outdated.lock();
            let dead = outdated.as_ref().is_some_and(|urls| {
                urls.contains(&name.id.url) || urls.len() >= MAX_OUTDATED_WHILE_LOADING
            });
            if dead {
                self.delete_later(name);
            } else if !self.index.contains(name.id) {
                self.enter(name, metadata.len(), None).for_each(|gone| self.delete_later(gone));
            }
        }
        Ok(())
    }

    pub(crate) fn largest_object(&self) -> u64 {
        self.limit / 4
    }

    pub(crate) fn used(&self) -> u64 {
        self.index.used()
    }

    pub(crate) fn index_memory(&self) -> u64 {
        self.index.count() * INDEX_ENTRY
    }

    /// The hash of the key's URL, if any file has that URL.
    pub(crate) fn url_if_present(&self, keys: &DiskKeys, key: &Key) -> Option<u64> {
        Some(keys.url(key.url())).filter(|&url| self.index.has_url(url))
    }

    pub(crate) fn contains(&self, id: Id) -> bool {
        self.index.contains(id)
    }

    /// The object for a request, with its head authenticated.
    pub(crate) async fn find(
        self: &Arc<Self>,
        keys: &DiskKeys,
        url: u64,
        key: &Key,
        request: &HeaderMap,
        options: &Options,
    ) -> Option<Opened> {
        let plain = keys.plain(url, key);
        let (sibling, indexed) = self.index.sibling(plain.id)?;
        let known = self.varies.read().get(&(plain.site, sibling.vary)).cloned();
        let vary = match known {
            _ if sibling.vary == 0 => Vary::default(),
            Some(vary) => vary,
            None => {
                let opened = self.read(keys, sibling, indexed, key, options).await?;
                let mut varies = self.varies.write();
                if varies.len() >= MAX_KNOWN_VARIES {
                    varies.clear();
                }
                let vary = opened.record.stored.vary();
                varies.insert((plain.site, sibling.vary), vary.clone());
                vary.clone()
            }
        };
        let id = keys.variant(plain, &vary, &vary.select(request)).id;
        let (indexed, heat) = self.index.get(id)?;
        let opened = self.read(keys, id, indexed, key, options).await?;
        Some(Opened { is_hot: heat > 0, ..opened })
    }

    async fn read(
        self: &Arc<Self>,
        keys: &DiskKeys,
        id: Id,
        indexed: Indexed,
        key: &Key,
        options: &Options,
    ) -> Option<Opened> {
        let name = Name { site: indexed.site, id };
        let opened = Opened::read(self, keys, name, indexed, key, options).await;
        opened.inspect_err(|&why| self.give_up(name, indexed, why)).ok()
    }

    /// Counts a hit in memory as a use of the file, which would otherwise look cold.
    pub(crate) fn touch(&self, id: Id) {
        self.index.get(id);
    }

    pub(crate) fn remove(self: &Arc<Self>, keys: &DiskKeys, record: &Record) {
        let name = keys.name(record);
        self.note_outdated(name.id.url);
        if self.index.remove(name.id).is_some() {
            self.delete_later(name);
        }
    }

    pub(crate) fn remove_url(self: &Arc<Self>, keys: &DiskKeys, url: &[u8]) {
        let url = keys.url(url);
        self.note_outdated(url);
        for (id, indexed) in self.index.remove_url(url) {
            self.delete_later(Name { site: indexed.site, id });
        }
    }

    fn note_outdated(&self, url: u64) {
        if let Some(urls) = self.outdated.lock().as_mut()
            && urls.len() < MAX_OUTDATED_WHILE_LOADING
        {
            urls.insert(url);
        }
    }

    /// Drops a damaged file, unless a new one has taken its place.
    fn give_up(self: &Arc<Self>, name: Name, indexed: Indexed, why: Unreadable) {
        if why == Unreadable::Damaged && self.index.peek(name.id) == Some(indexed) {
            self.complain(&io::Error::other("a file was missing or failed its check"));
            self.index.remove(name.id);
            self.delete_later(name);
        }
    }

    /// Adds a file to the index, and returns those that must leave the folder for it.
    fn enter(
        &self,
        name: Name,
        size: u64,
        edition: Option<std::num::NonZeroU64>,
    ) -> impl Iterator<Item = Name> {
        let indexed = Indexed { site: name.site, edition };
        let gone = self.index.insert(name.id, name.site, self.weight(size), indexed);
        gone.into_iter().map(|(id, indexed)| Name { site: indexed.site, id })
    }

    fn weight(&self, size: u64) -> u64 {
        size.div_ceil(BLOCK).saturating_mul(BLOCK).max(self.least_weight).max(BLOCK)
    }

    fn delete_later(self: &Arc<Self>, name: Name) {
        let disk = self.clone();
        self.writer.send(move || disk.delete(name));
    }

    /// Blocks.
    fn delete(&self, name: Name) {
        if self.index.peek(name.id).is_none_or(|indexed| indexed.site != name.site) {
            let _ = fs::remove_file(self.path(name));
        }
    }

    fn path(&self, name: Name) -> PathBuf {
        self.folder.join(name.to_string())
    }

    fn complain(&self, error: &io::Error) {
        let mut last = self.last_complaint.lock();
        if last.is_none_or(|last| last.elapsed() >= COMPLAINT_INTERVAL) {
            *last = Some(Instant::now());
            drop(last);
            let folder = self.folder.display();
            notation::log(format_args!("the disk cache in {folder} loses hits: {error}"));
        }
    }

    /// Returns once the writer has done all that it was given.
    #[cfg(test)]
    pub(crate) async fn settle(&self) {
        drop(self.spools.acquire_many(MAX_SPOOLS.try_into().unwrap()).await);
        self.writer.run(|| ()).await.unwrap();
    }
}
