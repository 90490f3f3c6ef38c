//! A site's purge log, as it is stored and as it travels.

use cache::{Purge, Target};
use serde::{Deserialize, Serialize};

/// The newest purges. Whatever was cached before purge number `floor` counts as purged, so
/// forgetting old purges costs hits and never brings anything back.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Purges {
    /// Random. A log that was lost starts again under a new one, and so does the site's cache.
    pub epoch: u64,
    pub floor: u64,
    /// Numbered from `floor + 1`.
    pub list: Vec<Purge>,
}

const MAX_COUNT: usize = 10_000;
const MAX_BYTES: usize = 1 << 20;

impl Purges {
    /// Why a log that [`forgets`](Self::forgets) is refused.
    pub const FORGOTTEN: &str =
        "the purge log is shorter than one that was seen before; push the site again";

    pub fn latest(&self) -> u64 {
        self.list.last().map_or(self.floor, |purge| purge.number)
    }

    /// Whether it is the same log as `seen`, with purges missing from its end.
    pub fn forgets(&self, seen: &Self) -> bool {
        self.epoch == seen.epoch && self.latest() < seen.latest()
    }

    pub fn add(&mut self, target: Target, soft: bool) {
        let number = self.latest() + 1;
        if target == Target::All && !soft {
            (self.floor, self.list) = (number, Vec::new());
            return;
        }
        self.list.push(Purge { number, target, soft });
    }

    /// Raises the floor until the log is within its limits.
    pub fn trim(&mut self) {
        let mut bytes = 0;
        let fits = |purge: &&Purge| {
            bytes += Self::size_of(&purge.target);
            bytes <= MAX_BYTES
        };
        let kept = self.list.iter().rev().take(MAX_COUNT).take_while(fits).count();
        let forgotten = self.list.drain(..self.list.len() - kept).next_back();
        self.floor = forgotten.map_or(self.floor, |purge| purge.number);
    }

    /// The bytes of text in a target.
    pub fn size_of(target: &Target) -> usize {
        match target {
            Target::Url { host, path } | Target::Prefix { host, path } => {
                host.as_ref().map_or(0, String::len) + path.len()
            }
            Target::Tag(tag) => tag.len(),
            Target::All => 0,
        }
    }

    pub(super) fn size(&self) -> usize {
        self.list.iter().map(|purge| 48 + Self::size_of(&purge.target)).sum()
    }

    /// What someone who has `known` lacks.
    pub(super) fn since(&self, known: &Self) -> Self {
        let new = self.list.iter().filter(|purge| purge.number > known.latest());
        Self { list: new.cloned().collect(), ..*self }
    }

    /// The reverse of [`since`](Self::since).
    pub(super) fn with(&self, news: Self) -> Self {
        let kept = self.list.iter().filter(|purge| purge.number > news.floor);
        let mut list: Vec<Purge> = kept.cloned().chain(news.list).collect();
        list.drain(..list.len().saturating_sub(MAX_COUNT));
        Self { list, ..news }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_log_raises_its_floor_and_a_follower_ends_up_with_the_same() {
        let (mut log, mut follower) = (Purges::default(), Purges::default());
        for (count, target, floor) in [
            (MAX_COUNT, Target::Tag("a".into()), 0),
            (5, Target::Tag("b".into()), 5),
            (1, Target::All, 10_006),
            (3, Target::Tag("c".repeat(MAX_BYTES / 2)), 10_007),
        ] {
            (0..count).for_each(|_| log.add(target.clone(), false));
            log.trim();
            assert_eq!(log.floor, floor);
            follower = follower.with(log.since(&follower));
            assert_eq!(follower, log);
        }
    }
}
