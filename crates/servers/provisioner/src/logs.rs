//! Keeps the newest blocks of each site's log until its owner reads them. They are encrypted to
//! the owner, and the owner checks their order, so nothing here has to be trusted.

use std::collections::HashMap;
use std::path::Path;

use clock::Time;
use journal::{Block, Writer};
use notation::Format;
use parking_lot::Mutex;
use protocol::feed::Lease;
use protocol::provisioner::{Holder, LogKind, LogPage};
use secret::{Digest, Key};
use site::SiteId;
use tokio::sync::watch;

use crate::registry::Held;
use crate::store::{Batch, Store, StoreError, Table};

/// A store of its own, so that a flood of logs never delays a push.
#[derive(Debug)]
pub(crate) struct Logs {
    store: Store,
    extents: Mutex<HashMap<SiteId, Extent>>,
    /// One stream of releases for each site, with the key that it is under.
    releases: Mutex<HashMap<SiteId, (Key, Writer)>>,
    pub(crate) appended: watch::Sender<()>,
}

/// Blocks `first..next` are kept.
#[derive(Clone, Copy, Debug, Default)]
struct Extent {
    first: u64,
    next: u64,
    bytes: usize,
}

const BLOCK: Format = Format::new("stored log block", 1);
const SITE_BYTES: usize = 64 << 20;
const PAGE_BYTES: usize = 4 << 20;

impl Logs {
    pub(crate) fn open(folder: &Path) -> Result<Self, StoreError> {
        let store = Store::open(&folder.join("logs.redb"))?;
        Ok(Self {
            store,
            extents: Mutex::default(),
            releases: Mutex::default(),
            appended: watch::Sender::default(),
        })
    }

    pub(crate) fn append(&self, blocks: &[(SiteId, Block)]) -> Result<(), StoreError> {
        let mut known = self.extents.lock();
        let (mut changed, mut batch) = (HashMap::new(), Batch::default());
        for &(site, ref block) in blocks {
            let mut extent = match changed.get(&site).or(known.get(&site)) {
                Some(&extent) => extent,
                None => self.measure(site)?,
            };
            let bytes = BLOCK.encode(block);
            extent.bytes += bytes.len();
            batch.put(Table::Logs, &key(site, extent.next), bytes);
            extent.next = extent.next.saturating_add(1);
            self.scan(site, extent.first, |index, old| {
                let full = extent.bytes > SITE_BYTES;
                if full {
                    batch.delete(Table::Logs, &key(site, index));
                    extent.bytes = extent.bytes.saturating_sub(old.len());
                    extent.first = index.saturating_add(1);
                }
                full
            })?;
            changed.insert(site, extent);
        }
        self.store.commit(batch)?;
        known.extend(changed);
        self.appended.send_replace(());
        Ok(())
    }

    /// Tells each site's owner that its keys are going to a keyserver.
    pub(crate) fn note_releases(
        &self,
        released: &[(Holder, Lease<Held>)],
        now: Time,
    ) -> Result<(), StoreError> {
        let (mut writers, mut blocks) = (self.releases.lock(), Vec::new());
        for (Holder { edge, platform, identity, .. }, Lease { site, secrets, .. }) in released {
            let key = secrets.release_log_key();
            let kept =
                writers.remove(&site.id()).filter(|(old, _)| *old == key).map(|(_, writer)| writer);
            let Some(mut writer) = kept.or_else(|| Writer::new(&site.log_reader, &key).ok()) else {
                continue;
            };
            let line = serde_json::json!({
                "time": now.to_string(), "version": site.version, "edge": edge, "platform": platform, "identity": identity,
            });
            blocks.push((
                name(site.id(), LogKind::Releases),
                writer.seal(format!("{line}\n").into(), 0),
            ));
            writers.insert(site.id(), (key, writer));
        }
        self.append(&blocks)
    }

    pub(crate) fn read(&self, site: SiteId, from: u64) -> Result<LogPage, StoreError> {
        let (mut page, mut bytes) = (LogPage { blocks: Vec::new(), trimmed: false, next: from }, 0);
        self.scan(site, from, |index, stored| {
            page.trimmed |= page.next == from && index > from;
            // A block that does not parse shows up at the owner's as a gap.
            page.blocks.extend(BLOCK.decode(stored).ok());
            page.next = index.saturating_add(1);
            bytes += stored.len();
            bytes < PAGE_BYTES
        })?;
        Ok(page)
    }

    fn measure(&self, site: SiteId) -> Result<Extent, StoreError> {
        let mut extent = None::<Extent>;
        self.scan(site, 0, |index, stored| {
            let extent = extent.get_or_insert(Extent { first: index, ..Extent::default() });
            (extent.next, extent.bytes) = (index.saturating_add(1), extent.bytes + stored.len());
            true
        })?;
        Ok(extent.unwrap_or_default())
    }

    fn scan(
        &self,
        site: SiteId,
        from: u64,
        mut visit: impl FnMut(u64, &[u8]) -> bool,
    ) -> Result<(), StoreError> {
        self.store.scan(Table::Logs, &key(site, from), |key, value| {
            let index = key.strip_prefix(site.as_bytes()).and_then(|index| index.try_into().ok());
            index.is_some_and(|index| visit(u64::from_be_bytes(index), value))
        })
    }
}

/// Each kind has its own room, so that requests cannot crowd out releases.
pub(crate) fn name(site: SiteId, kind: LogKind) -> SiteId {
    match kind {
        LogKind::Requests => site,
        LogKind::Releases => SiteId(Digest::of_parts("phoenix releases", &[site.as_bytes()])),
    }
}

fn key(site: SiteId, index: u64) -> Vec<u8> {
    [&site.as_bytes()[..], &index.to_be_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use secret::Recipient;

    use super::*;

    #[test]
    fn a_full_log_drops_its_own_oldest_blocks_also_after_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let [busy, quiet] = [b"a", b"b"].map(|name| SiteId(Digest::of(name)));
        let mut writer = Writer::new(&Recipient::of(&Key::generate()), &Key::generate()).unwrap();
        let (small, large) = (writer.seal(vec![], 0), writer.seal(vec![0; SITE_BYTES / 2], 0));
        let blocks = [(quiet, small.clone()), (busy, small.clone()), (busy, large.clone())];
        Logs::open(folder.path()).unwrap().append(&blocks).unwrap();
        let logs = Logs::open(folder.path()).unwrap();
        logs.append(&[(busy, large)]).unwrap();
        let (busy, quiet) = (logs.read(busy, 0).unwrap(), logs.read(quiet, 0).unwrap());
        assert_eq!((busy.blocks.len(), busy.trimmed, busy.next), (1, true, 3));
        assert_eq!((quiet.blocks, quiet.trimmed), (vec![small], false));
    }
}
