//! Rates, for any number of clients and sites, in a bounded table.
//!
//! For each key it keeps one number: the time at which all that was admitted will have been paid
//! off. This is the generic cell rate algorithm.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::time::Duration;

use clock::Time;
use parking_lot::Mutex;

const SHARDS: usize = 64;
const KEYS_PER_SHARD: usize = 7000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Rate {
    /// What one event costs.
    pub(crate) interval: Duration,
    /// How many may come at once.
    pub(crate) burst: u32,
}

#[derive(Debug)]
pub(crate) struct Meter {
    hasher: RandomState,
    shards: [Mutex<HashMap<u64, u64>>; SHARDS],
}

impl Rate {
    /// Counts an event against `paid_at`, or says how long to wait.
    pub(crate) fn admit(self, paid_at: &mut u64, now: Duration) -> Result<(), Duration> {
        let (now, cost) = (nanos(now), nanos(self.interval));
        let most_debt = cost.saturating_mul(self.burst.into());
        // The cap keeps a clock that was set back from locking anyone out.
        let debt = paid_at.saturating_sub(now).min(most_debt);
        let wait = debt.saturating_add(cost).saturating_sub(most_debt);
        *paid_at = now.saturating_add(debt).saturating_add(if wait == 0 { cost } else { 0 });
        if wait == 0 { Ok(()) } else { Err(Duration::from_nanos(wait)) }
    }
}

impl Meter {
    pub(crate) fn admit(&self, key: impl Hash, rate: Rate, now: Time) -> Result<(), Duration> {
        let (key, now) = (self.hasher.hash_one(key), now - Time::EPOCH);
        let mut shard = self.shards[usize::from(key.to_le_bytes()[0]) % SHARDS].lock();
        if shard.len() >= KEYS_PER_SHARD && !shard.contains_key(&key) {
            // Those who owe the least are forgotten, so a flood of new keys frees no heavy user.
            let mut by_debt: Vec<_> = shard.drain().collect();
            by_debt.select_nth_unstable_by_key(KEYS_PER_SHARD / 2, |&(_, paid_at)| paid_at);
            shard.extend(by_debt.into_iter().skip(KEYS_PER_SHARD / 2));
        }
        rate.admit(shard.entry(key).or_default(), now)
    }
}

impl Default for Meter {
    fn default() -> Self {
        Self { hasher: RandomState::new(), shards: std::array::from_fn(|_| Mutex::default()) }
    }
}

fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const RATE: Rate = Rate { interval: SECOND, burst: 3 };
    const START: Time = Time::from_secs(1_000_000);

    #[test]
    fn a_burst_passes_and_then_one_each_interval() {
        let meter = Meter::default();
        let admitted = |now| (0..10).filter(|_| meter.admit("key", RATE, now).is_ok()).count();
        assert_eq!([0, 1, 3, 100].map(|at| admitted(START + SECOND * at)), [3, 1, 2, 3]);
        assert_eq!(
            meter.admit("key", RATE, START + SECOND * 100 + SECOND / 4),
            Err(SECOND * 3 / 4)
        );
        assert_eq!(meter.admit("other", RATE, START), Ok(()));
    }

    #[test]
    fn a_clock_that_is_set_back_costs_one_interval() {
        let meter = Meter::default();
        meter.admit("key", RATE, START + SECOND * 3600).unwrap();
        assert_eq!(meter.admit("key", RATE, START), Err(SECOND));
        assert_eq!(meter.admit("key", RATE, START + SECOND), Ok(()));
    }

    #[test]
    fn a_flood_of_new_keys_neither_grows_the_table_nor_frees_a_heavy_user() {
        let meter = Meter::default();
        while meter.admit("heavy", RATE, START).is_ok() {}
        (0..SHARDS * KEYS_PER_SHARD * 11 / 10)
            .for_each(|key| meter.admit(key, RATE, START).unwrap());
        assert!(meter.shards.iter().all(|shard| shard.lock().len() <= KEYS_PER_SHARD));
        assert!(meter.admit("heavy", RATE, START).is_err());
    }
}
