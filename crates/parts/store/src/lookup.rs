//! Looks for a reply in memory, then on disk, and moves what is hot up.

use std::sync::Arc;

use bytes::Bytes;
use cache::{Purged, Reuse};

use crate::Fetch;
use crate::delivery::Content;
use crate::disk::{Opened, SealedBody};
use crate::record::{Found, Record};
use crate::stamps::Stamp;
use crate::visit::Visit;

impl<B: 'static, F: Fetch<B>> Visit<B, F> {
    pub(crate) async fn look_up(&self) -> Option<(Found, Reuse)> {
        let (site, request) = (&self.site, &self.request.headers);
        if let Some(entry) = site.in_memory(self.id, &self.key, request) {
            let reuse = self.assess(&entry.record)?;
            let content = Content::Whole(entry.body.clone());
            return Some((Found { record: entry.record.clone(), content }, reuse));
        }
        let (disk, keys) = site.disk()?;
        let url = disk.url_if_present(keys, &self.key)?;
        let stamp = site.store.stamps.read(self.id.url);
        // Boxed, so that requests which never reach the disk have a small future.
        Box::pin(async move {
            let opened = disk.find(keys, url, &self.key, request, &self.options).await?;
            let record = opened.record.clone();
            let reuse =
                self.assess(&record).filter(|_| record.matches(&site.space, &self.key, request))?;
            Some((Found { content: self.prepare(opened, stamp).await?, record }, reuse))
        })
        .await
    }

    fn assess(&self, record: &Record) -> Option<Reuse> {
        let purged = self.site.tenant.purges.judge(record, &self.options);
        if purged == Purged::Hard {
            self.site.discard(record);
            return None;
        }
        let freshness = record.stored.freshness();
        let reuse = freshness.reuse(&self.demand, purged == Purged::Soft, self.now);
        freshness.admits(&self.demand).then_some(reuse)
    }

    /// Reads all of a hot object, or else the first piece that the visitor needs, so that damage
    /// there is a plain miss.
    async fn prepare(&self, opened: Opened, stamp: Stamp) -> Option<Content> {
        let Opened { record, content, is_hot } = opened;
        let length = record.stored.length()?;
        let promote = is_hot
            && length <= self.site.store.budget.largest_object()
            && self.site.can_buffer(length);
        match content {
            Content::Whole(bytes) if promote => Some(self.promote(record, bytes.to_vec(), stamp)),
            Content::Sealed { body, .. } => {
                let wanted =
                    record.stored.answer(&self.request.headers, &self.demand, self.now).body;
                if promote && wanted == (0..length) {
                    let whole = self.read_whole(&body, length).await?;
                    return Some(self.promote(record, whole, stamp));
                }
                let first = match wanted.is_empty() {
                    true => None,
                    false => Some((wanted.start, body.read(wanted.start).await.ok()?)),
                };
                Some(Content::Sealed { body, first })
            }
            content => Some(content),
        }
    }

    async fn read_whole(&self, body: &SealedBody, length: u64) -> Option<Vec<u8>> {
        let _charge = self.site.store.budget.charge(length);
        let mut whole = Vec::with_capacity(usize::try_from(length).ok()?);
        while (whole.len() as u64) < length {
            whole.extend_from_slice(&body.read(whole.len() as u64).await.ok()?);
            tokio::task::yield_now().await;
        }
        Some(whole)
    }

    fn promote(&self, record: Arc<Record>, body: Vec<u8>, stamp: Stamp) -> Content {
        let site = &self.site;
        let body: Bytes = site.hold(&record, body);
        // While the file was read, a newer reply may have taken the place of this one.
        let listed = site.disk().is_some_and(|(disk, keys)| disk.contains(keys.id(&record)));
        if listed && !site.store.memory.contains(site.id_of(&record)) {
            site.keep(record, body.clone(), stamp);
        }
        Content::Whole(body)
    }
}
