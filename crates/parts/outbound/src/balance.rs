//! Which origin gets the next attempt. No I/O: it is told outcomes and the time.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

/// One bit of [`Tried`] for each.
pub(crate) const MAX_ORIGINS: usize = 64;
const FAILURES_TO_EJECT: u32 = 3;
const EJECTION: Duration = Duration::from_secs(10);

/// All workers share it. While the origins are well, they only read it.
pub(crate) struct Balance(Box<[Standing]>);

#[derive(Default)]
struct Standing {
    backup: bool,
    fails_checks: AtomicBool,
    /// In a row.
    failures: AtomicU32,
    /// In milliseconds of the time that is given. Zero if it is not ejected.
    ejected_until: AtomicU64,
}

/// The origins that one request has been to.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tried(u64);

#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    Answered,
    /// It may be the fault of this one request.
    Failed,
    Unreachable,
}

impl Tried {
    pub(crate) fn add(&mut self, origin: usize) {
        self.0 |= 1 << origin;
    }

    pub(crate) fn count(self) -> u32 {
        self.0.count_ones()
    }

    fn has(self, origin: usize) -> bool {
        self.0 & (1 << origin) != 0
    }
}

impl Balance {
    pub(crate) fn new(backups: impl Iterator<Item = bool>) -> Self {
        Self(backups.map(|backup| Standing { backup, ..Standing::default() }).collect())
    }

    /// An origin that is thought to be well, and a backup only if there is no other.
    pub(crate) fn well(
        &self,
        turn: usize,
        tried: Tried,
        now: impl Fn() -> Duration,
    ) -> Option<usize> {
        let is_well = |standing: &Standing| {
            let until = standing.ejected_until.load(Relaxed);
            !standing.fails_checks.load(Relaxed) && (until == 0 || until <= millis(now()))
        };
        let chosen = self.among(turn, tried, is_well)?;
        // After an ejection, one request finds out whether it is back, and the others stay away.
        let until = &self.0[chosen].ejected_until;
        if until.load(Relaxed) != 0 {
            until.store(millis(now() + EJECTION), Relaxed);
        }
        Some(chosen)
    }

    /// When none is well, trying one is still better than refusing the visitor.
    pub(crate) fn any(&self, turn: usize, tried: Tried) -> Option<usize> {
        self.among(turn, tried, |_| true)
    }

    fn among(&self, turn: usize, tried: Tried, suits: impl Fn(&Standing) -> bool) -> Option<usize> {
        [false, true].into_iter().find_map(|backup| {
            let mut candidates = (0..self.0.len()).filter(|&origin| {
                self.0[origin].backup == backup && !tried.has(origin) && suits(&self.0[origin])
            });
            candidates.nth(turn.checked_rem(candidates.clone().count())?)
        })
    }

    pub(crate) fn record(&self, origin: usize, outcome: Outcome, now: impl Fn() -> Duration) {
        let Standing { failures, ejected_until, .. } = &self.0[origin];
        let in_a_row = match outcome {
            Outcome::Answered if failures.load(Relaxed) == 0 => return,
            Outcome::Answered => 0,
            Outcome::Failed => failures.load(Relaxed).saturating_add(1),
            Outcome::Unreachable => FAILURES_TO_EJECT,
        };
        failures.store(in_a_row, Relaxed);
        let until = if in_a_row < FAILURES_TO_EJECT { 0 } else { millis(now() + EJECTION) };
        ejected_until.store(until, Relaxed);
    }

    pub(crate) fn passes_checks(&self, origin: usize) -> bool {
        !self.0[origin].fails_checks.load(Relaxed)
    }

    pub(crate) fn set_passes_checks(&self, origin: usize, passes: bool) {
        self.0[origin].fails_checks.store(!passes, Relaxed);
    }
}

fn millis(time: Duration) -> u64 {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn turns(balance: &Balance, second: u64) -> [Option<usize>; 4] {
        [0, 1, 2, 3]
            .map(|turn| balance.well(turn, Tried::default(), || Duration::from_secs(second)))
    }

    #[test]
    fn origins_share_evenly_and_a_backup_waits_until_all_are_out() {
        let balance = Balance::new([false, true, false, false].into_iter());
        assert_eq!(turns(&balance, 0), [0, 2, 3, 0].map(Some));
        balance.set_passes_checks(0, false);
        assert_eq!(turns(&balance, 0), [2, 3, 2, 3].map(Some));
        balance.record(2, Outcome::Unreachable, || Duration::ZERO);
        balance.record(3, Outcome::Unreachable, || Duration::ZERO);
        assert_eq!(turns(&balance, 0), [Some(1); 4]);
        balance.set_passes_checks(1, false);
        assert_eq!(turns(&balance, 0), [None; 4]);
        assert_eq!(balance.any(0, Tried::default()), Some(0));
    }

    #[test]
    fn only_failures_in_a_row_eject_an_origin() {
        let balance = Balance::new([false, true].into_iter());
        let (good, bad) = (Outcome::Answered, Outcome::Failed);
        for outcome in [bad, bad, good, bad, bad] {
            balance.record(0, outcome, || Duration::ZERO);
        }
        assert_eq!(turns(&balance, 0), [Some(0); 4]);
        balance.record(0, bad, || Duration::ZERO);
        assert_eq!(turns(&balance, 0), [Some(1); 4]);
    }

    #[test]
    fn one_request_tries_an_ejected_origin_and_its_answer_brings_it_back() {
        let balance = Balance::new([false, true].into_iter());
        balance.record(0, Outcome::Unreachable, || Duration::ZERO);
        assert_eq!(turns(&balance, 9), [Some(1); 4]);
        assert_eq!(turns(&balance, 10), [0, 1, 1, 1].map(Some));
        balance.record(0, Outcome::Answered, || Duration::from_secs(10));
        assert_eq!(turns(&balance, 10), [Some(0); 4]);
    }
}
