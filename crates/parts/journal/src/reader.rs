//! The owner's end of all of a site's streams.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use secret::{Key, Recipient};

use crate::{BODY, Block, Body};

#[derive(Debug)]
pub struct Reader {
    private: Key,
    /// The newest first.
    site: Vec<Key>,
    /// Only streams with an authentic block, so that forgeries take no memory.
    streams: HashMap<Recipient, Stream>,
}

#[derive(Debug)]
struct Stream {
    key: Key,
    next: u64,
    missing: Vec<Range<u64>>,
}

/// A block that was read before has neither lines nor faults: writers repeat what may be lost.
#[derive(Default)]
pub struct Opened {
    pub lines: Bytes,
    pub faults: Vec<Fault>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("a block was changed or forged, or is in a newer format")]
    Forged,
    /// Also what trimming an old log looks like.
    #[error("the first {0} blocks of a stream are not there")]
    LateStart(u64),
    #[error("there is a gap: {0} blocks of a stream are missing here")]
    Gap(u64),
    #[error("the next block is out of order: it belongs in an earlier gap")]
    Reordered,
    #[error("the writer had no room for {0} lines here")]
    Dropped(u64),
}

impl Reader {
    pub fn new(private: Key, site: Key) -> Self {
        Self { private, site: vec![site], streams: HashMap::new() }
    }

    /// Also accepts streams that were written under these keys of the site.
    pub fn with_earlier(mut self, keys: Vec<Key>) -> Self {
        self.site.extend(keys);
        self
    }

    /// Joins runs of blocks from several keepers so that a stream which went from one to another
    /// stays in order. The order within each run is kept, so a fault in it still shows.
    pub fn interleave(&self, runs: impl IntoIterator<Item = Vec<Block>>) -> Vec<Block> {
        let mut runs: Vec<_> = runs.into_iter().map(|run| run.into_iter().peekable()).collect();
        let mut next: HashMap<_, _> =
            self.streams.iter().map(|(&name, it)| (name, it.next)).collect();
        let mut joined = Vec::new();
        loop {
            let due = |block: &Block| block.number <= next.get(&block.stream).copied().unwrap_or(0);
            let block = runs.iter_mut().find_map(|run| run.next_if(due));
            let Some(block) = block.or_else(|| runs.iter_mut().find_map(Iterator::next)) else {
                return joined;
            };
            let expected = next.entry(block.stream).or_default();
            *expected = block.number.saturating_add(1).max(*expected);
            joined.push(block);
        }
    }

    pub fn open(&mut self, block: &Block) -> Opened {
        let Some((key, body)) = self.decrypt(block) else {
            return Opened { lines: Bytes::new(), faults: vec![Fault::Forged] };
        };
        let new = || Stream { key, next: 0, missing: Vec::new() };
        let (stream, number) = (self.streams.entry(block.stream).or_insert_with(new), block.number);
        let mut faults = Vec::new();
        if number < stream.next {
            let Some(at) = stream.missing.iter().position(|gap| gap.contains(&number)) else {
                return Opened::default();
            };
            let gap = stream.missing.swap_remove(at);
            let rest = [gap.start..number, number + 1..gap.end];
            stream.missing.extend(rest.into_iter().filter(|gap| !gap.is_empty()));
            faults.push(Fault::Reordered);
        } else {
            match (stream.next, number - stream.next) {
                (_, 0) => {}
                (0, count) => faults.push(Fault::LateStart(count)),
                (_, count) => faults.push(Fault::Gap(count)),
            }
            stream.missing.extend(Some(stream.next..number).filter(|gap| !gap.is_empty()));
            stream.next = number.saturating_add(1);
        }
        faults.extend((body.dropped > 0).then_some(Fault::Dropped(body.dropped)));
        Opened { lines: body.lines, faults }
    }

    fn decrypt(&self, block: &Block) -> Option<(Key, Body)> {
        let open = |key: Key| {
            let plain = key.decrypt(&block.number.to_be_bytes(), &block.ciphertext).ok()?;
            Some((key, BODY.decode(plain.expose()).ok()?))
        };
        match self.streams.get(&block.stream) {
            Some(stream) => open(stream.key.clone()),
            None => self
                .site
                .iter()
                .find_map(|site| open(block.stream.decapsulate(&self.private, site).ok()?)),
        }
    }
}

impl fmt::Debug for Opened {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Opened").field("faults", &self.faults).finish_non_exhaustive()
    }
}
