//! Sites' logs, from an edge's workers to the provisioner that keeps them for their owners.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{fmt, mem};

use channel::{Call, Client};
use journal::{Block, Writer};
use parking_lot::Mutex;
use secret::{Key, Recipient};
use serde::{Deserialize, Serialize};
use site::SiteId;
use tokio::sync::Notify;
use tokio::time::sleep;

/// One site's log. Writing never waits: with no room, lines are counted and the owner is told.
#[derive(Clone)]
pub struct Log(Arc<SiteLog>);

struct SiteLog {
    site: SiteId,
    owner: Recipient,
    key: Key,
    outbox: Arc<Outbox>,
    pending: Mutex<Pending>,
    /// Made with the first block, since most sites log nothing.
    writer: Mutex<Option<Writer>>,
}

#[derive(Default)]
struct Pending {
    lines: Vec<u8>,
    dropped: u64,
}

/// Seals and sends what all of an edge's logs hold.
#[derive(Clone)]
pub struct Courier {
    client: Client,
    outbox: Arc<Outbox>,
    /// Sealed and not yet acknowledged. While there are any, nothing more is sealed.
    unsent: Arc<tokio::sync::Mutex<Vec<(SiteId, Block)>>>,
}

#[derive(Default)]
struct Outbox {
    waiting: Mutex<VecDeque<Log>>,
    news: Notify,
    bytes: AtomicUsize,
}

/// Hands blocks on: an edge to its keyserver, and that to the provisioner.
#[derive(Debug, Serialize, Deserialize)]
pub struct Append(pub Vec<(SiteId, Block)>);

impl Append {
    pub const DEADLINE: Duration = Duration::from_secs(5);
}

impl Call for Append {
    const METHOD: &'static str = "append";
    const REPEATABLE: bool = true;
    type Reply = ();
}

const SITE_BYTES: usize = 8 << 20;
/// Past this, in all, a site may hold only [`SMALL_BYTES`], so that busy ones crowd out no other.
const EDGE_BYTES: usize = 32 << 20;
const SMALL_BYTES: usize = 16 << 10;
const GATHER: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

impl Log {
    /// `line` is one JSON object, with no line break.
    pub fn write(&self, line: &[u8]) {
        let outbox = &self.0.outbox;
        let crowded = outbox.bytes.load(Ordering::Relaxed) > EDGE_BYTES;
        let mut pending = self.0.pending.lock();
        let first = pending.lines.is_empty() && pending.dropped == 0;
        if pending.lines.len() + line.len() < if crowded { SMALL_BYTES } else { SITE_BYTES } {
            pending.lines.extend_from_slice(line);
            pending.lines.push(b'\n');
            outbox.bytes.fetch_add(line.len() + 1, Ordering::Relaxed);
        } else {
            pending.dropped += 1;
        }
        drop(pending);
        if first {
            outbox.waiting.lock().push_back(self.clone());
            outbox.news.notify_one();
        }
    }

    pub(crate) fn is_for(&self, owner: &Recipient, key: &Key) -> bool {
        self.0.owner == *owner && self.0.key == *key
    }

    fn seal(&self) -> Option<(SiteId, Block)> {
        let SiteLog { site, owner, key, outbox, pending, writer } = &*self.0;
        let Pending { lines, dropped } = mem::take(&mut *pending.lock());
        outbox.bytes.fetch_sub(lines.len(), Ordering::Relaxed);
        let mut writer = writer.lock();
        if writer.is_none() {
            *writer = Writer::new(owner, key).ok();
        }
        Some((*site, writer.as_mut()?.seal(lines, dropped)))
    }
}

impl Courier {
    pub(crate) fn new(client: Client) -> Self {
        Self { client, outbox: Arc::default(), unsent: Arc::default() }
    }

    pub(crate) fn log(&self, site: SiteId, owner: Recipient, key: Key) -> Log {
        let (outbox, pending, writer) = (self.outbox.clone(), Mutex::default(), Mutex::default());
        Log(Arc::new(SiteLog { site, owner, key, outbox, pending, writer }))
    }

    /// Sends lines shortly after they are written, through any outage.
    pub async fn run(&self) -> Infallible {
        loop {
            self.outbox.news.notified().await;
            sleep(GATHER).await;
            while !self.flush().await {
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// Tries once to deliver all that was written until now, and says whether it did.
    pub async fn flush(&self) -> bool {
        let mut unsent = self.unsent.lock().await;
        let mut left = self.outbox.waiting.lock().len();
        loop {
            if !unsent.is_empty() {
                // The keyserver has a deadline of its own for the next hop.
                if self.client.call(&Append(unsent.clone()), 2 * Append::DEADLINE).await.is_err() {
                    return false;
                }
                unsent.clear();
            }
            if left == 0 {
                return true;
            }
            let mut bytes = 0;
            while left > 0 && bytes < SITE_BYTES {
                let log = self.outbox.waiting.lock().pop_front();
                let block = log.and_then(|log| log.seal());
                bytes += block.as_ref().map_or(0, |(_, block)| block.size());
                unsent.extend(block);
                left -= 1;
            }
        }
    }
}

impl fmt::Debug for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Log").field(&self.0.site).finish()
    }
}

impl fmt::Debug for Courier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Courier").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use channel::{LocalStream, Request};
    use journal::{Fault, Reader};
    use secret::Digest;

    use super::*;
    use crate::FRAME_LIMIT;

    #[tokio::test]
    async fn an_outage_loses_only_what_overflows_and_the_owner_learns_how_much() {
        let (ours, theirs) = LocalStream::pair().unwrap();
        let (received, mut calls) = (Arc::new(Mutex::new(Vec::new())), 0);
        let kept = received.clone();
        tokio::spawn(channel::serve(theirs, FRAME_LIMIT, move |request: Request| {
            calls += 1;
            std::future::ready(request.answer_now(|Append(blocks)| {
                kept.lock().extend(blocks);
                if calls == 1 { Err("the reply was lost".into()) } else { Ok(()) }
            }))
        }));
        let (courier, private, key) =
            (Courier::new(Client::new(ours, FRAME_LIMIT)), Key::generate(), Key::generate());
        let log = courier.log(SiteId(Digest::of(b"")), Recipient::of(&private), key.clone());
        log.write(b"first");
        assert!(!courier.flush().await);
        log.write(b"second");
        log.write(&vec![b'x'; SITE_BYTES]);
        assert!(courier.flush().await);

        let mut reader = Reader::new(private, key);
        let opened: Vec<_> = received.lock().iter().map(|(_, block)| reader.open(block)).collect();
        let lines: Vec<u8> = opened.iter().flat_map(|block| block.lines.clone()).collect();
        assert_eq!(lines, b"first\nsecond\n");
        assert_eq!(
            opened.into_iter().flat_map(|block| block.faults).collect::<Vec<_>>(),
            [Fault::Dropped(1)]
        );
    }
}
