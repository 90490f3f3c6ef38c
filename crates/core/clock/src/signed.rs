//! The host's clock, held within what time servers have signed.
//!
//! Between two readings the host's monotonic clock moves the time on. The host can stop that clock
//! or race it, so a reading also sets a floor, a ceiling, and how much work may be done.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::{Clock, StaleTime, Time};

/// How far a clock goes on one signed reading.
#[derive(Clone, Copy, Debug)]
pub struct Slack {
    pub time: Duration,
    /// Calls of [`Clock::spend`].
    pub work: u64,
}

/// The true time lies in here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interval {
    pub earliest: Time,
    pub latest: Time,
}

/// The one handle that can set a signed clock.
#[derive(Debug)]
pub struct Keeper {
    signed: Arc<Signed>,
    /// How far the host's clock was ahead at the last reading, in wrapping milliseconds.
    skew: u64,
}

/// One attempt to get signed time. It must begin before its nonces are drawn.
#[derive(Debug)]
pub struct Round<'a> {
    keeper: &'a mut Keeper,
    taken: u64,
}

/// Times are in milliseconds. Each is sound by itself, so a reader may mix old and new ones.
#[derive(Debug)]
pub(crate) struct Signed {
    id: u64,
    slack: Slack,
    started: Instant,
    /// What the time was at `started`.
    origin: AtomicU64,
    floor: AtomicU64,
    ceiling: AtomicU64,
    work: Work,
}

/// Totals since the start. They change often, so they keep off the cache lines that `now` reads.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Work {
    taken: AtomicU64,
    /// From here on the keeper should ask again.
    due: AtomicU64,
    limit: AtomicU64,
    keeper: OnceLock<Thread>,
}

thread_local! {
    /// A clock's id, and the work that this thread has taken from it and not yet done.
    static PURSE: Cell<(u64, u64)> = const { Cell::new((0, 0)) };
}

/// A thread takes this part of the slack at a time, so that spending seldom writes shared memory.
const BATCHES: u64 = 65_536;
const LARGEST_BATCH: u64 = 1024;
/// The keeper asks when this part of the work is done, which leaves the rest for the answer.
const EARLY: u64 = 10;
/// A smaller difference from the host's clock is not worth a step backwards.
const STEP: u64 = 100;
/// A larger change in that difference means that the machine slept, or that its clock was set.
const JUMP: u64 = 2000;

impl Signed {
    pub(crate) fn new(slack: Slack) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(1);
        let [origin, floor, ceiling] = Default::default();
        let (id, started) = (IDS.fetch_add(1, Relaxed), Instant::now());
        Self { id, slack, started, origin, floor, ceiling, work: Work::default() }
    }

    pub(crate) fn now(&self) -> Time {
        Time::from_millis(self.running().min(self.ceiling.load(Relaxed)))
    }

    pub(crate) fn spend(&self) -> Result<Time, StaleTime> {
        let left = match PURSE.get() {
            (id, left @ 1..) if id == self.id => left,
            _ => self.take_batch()?,
        };
        let now = self.running();
        if now >= self.ceiling.load(Relaxed) {
            PURSE.set((self.id, left));
            return Err(StaleTime);
        }
        PURSE.set((self.id, left - 1));
        Ok(Time::from_millis(now))
    }

    fn running(&self) -> u64 {
        self.origin.load(Relaxed).wrapping_add(self.elapsed()).max(self.floor.load(Relaxed))
    }

    fn elapsed(&self) -> u64 {
        let elapsed = self.started.elapsed();
        elapsed.as_secs().wrapping_mul(1000).wrapping_add(elapsed.subsec_millis().into())
    }

    #[cold]
    fn take_batch(&self) -> Result<u64, StaleTime> {
        let (work, batch) = (&self.work, (self.slack.work / BATCHES).clamp(1, LARGEST_BATCH));
        // Whoever sees a new limit also sees the time that came with it.
        let limit = work.limit.load(Acquire);
        let take = |taken: u64| taken.checked_add(batch).filter(|&taken| taken <= limit);
        let before = work.taken.try_update(Relaxed, Relaxed, take).map_err(|_| StaleTime)?;
        if before + batch >= work.due.load(Relaxed)
            && let Some(keeper) = work.keeper.get()
        {
            keeper.unpark();
        }
        Ok(batch)
    }
}

impl Keeper {
    pub(crate) fn new(signed: Arc<Signed>) -> Self {
        Self { signed, skew: 0 }
    }

    pub fn begin(&mut self) -> Round<'_> {
        Round { taken: self.signed.work.taken.load(Relaxed), keeper: self }
    }

    /// Sleeps for `longest`, or until a reading is needed sooner or no clock is left. Always call
    /// it on the same thread.
    pub fn rest(&self, longest: Duration) {
        let (work, start) = (&self.signed.work, Instant::now());
        work.keeper.get_or_init(thread::current);
        while work.taken.load(Relaxed) < work.due.load(Relaxed)
            && distance(self.present_skew(), self.skew) < JUMP
            && start.elapsed() < longest
            && self.is_read()
        {
            thread::park_timeout(longest.min(Duration::from_secs(1)));
        }
    }

    /// Whether any [`Clock`] still reads this time.
    pub fn is_read(&self) -> bool {
        Arc::strong_count(&self.signed) > 1
    }

    fn present_skew(&self) -> u64 {
        Clock::host().now().as_millis().wrapping_sub(self.signed.running())
    }
}

impl Round<'_> {
    /// Returns whether the host's clock lies within `signed`.
    ///
    /// The work is counted from the round's beginning, so a host gains none by holding a reply back.
    pub fn finish(self, signed: Interval) -> bool {
        let clock = &*self.keeper.signed;
        let (earliest, latest) = (signed.earliest.as_millis(), signed.latest.as_millis());
        let fits = |time: &u64| (earliest..=latest).contains(time);
        let (host, ours) = (Clock::host().now().as_millis(), clock.running());
        // Signed time is good to some seconds only. Within it, the host's clock is the best guess.
        let best = match (Some(host).filter(fits), Some(ours).filter(fits)) {
            (Some(host), Some(ours)) if host.abs_diff(ours) < STEP => ours,
            (Some(time), _) | (None, Some(time)) => time,
            (None, None) => earliest.midpoint(latest),
        };
        clock.ceiling.store((signed.latest + clock.slack.time).as_millis(), Relaxed);
        clock.floor.store(earliest, Relaxed);
        if best != ours || clock.origin.load(Relaxed).wrapping_add(clock.elapsed()) < earliest {
            clock.origin.store(best.wrapping_sub(clock.elapsed()), Relaxed);
        }
        clock.work.due.store(self.taken.saturating_add(clock.slack.work / EARLY), Relaxed);
        clock.work.limit.store(self.taken.saturating_add(clock.slack.work), Release);
        self.keeper.skew = self.keeper.present_skew();
        fits(&host)
    }
}

fn distance(one: u64, other: u64) -> u64 {
    one.wrapping_sub(other).cast_signed().unsigned_abs()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

    fn around(time: Time) -> Interval {
        let radius = Duration::from_secs(60);
        Interval { earliest: time - radius, latest: time + radius }
    }

    fn set(work: u64, time: Time) -> (Clock, Keeper) {
        let (clock, mut keeper) = Clock::signed(Slack { time: HOUR, work });
        keeper.begin().finish(around(time));
        (clock, keeper)
    }

    fn spend_all(clock: &Clock) -> usize {
        (0..10_000_000).take_while(|_| clock.spend().is_ok()).count()
    }

    #[test]
    fn no_work_is_done_before_the_first_reading() {
        let (clock, _keeper) = Clock::signed(Slack { time: HOUR, work: 1000 });
        assert_eq!(clock.spend(), Err(StaleTime));
    }

    #[test]
    fn the_hosts_clock_counts_only_within_signed_time() {
        let host = Clock::host().now();
        let (clock, mut keeper) = set(1000, host + Duration::from_secs(50));
        assert!(clock.now() - Clock::host().now() < Duration::from_secs(1));
        for truth in [host + YEAR, host - YEAR] {
            assert!(!keeper.begin().finish(around(truth)));
            assert!((truth..around(truth).latest).contains(&clock.now()));
        }
    }

    #[test]
    fn a_monotonic_clock_that_races_or_runs_back_stays_within_the_reading() {
        let truth = Time::from_secs(2_000_000_000);
        let (clock, keeper) = set(1000, truth);
        keeper.signed.origin.store((truth - YEAR).as_millis(), Relaxed);
        assert_eq!(clock.spend(), Ok(around(truth).earliest));
        // A lease that was granted a year ahead would last for that year.
        keeper.signed.origin.store((truth + YEAR).as_millis(), Relaxed);
        assert_eq!((clock.now(), clock.spend()), (around(truth).latest + HOUR, Err(StaleTime)));
    }

    #[test]
    fn all_threads_together_do_no_more_than_one_readings_work() {
        let (clock, mut keeper) = set(4 * BATCHES, Clock::host().now());
        let done: usize = thread::scope(|scope| {
            let threads = [(); 4].map(|()| scope.spawn(|| spend_all(&clock)));
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        assert_eq!(done as u64, 4 * BATCHES);
        keeper.begin().finish(around(clock.now()));
        assert!(clock.spend().is_ok());
    }

    #[test]
    fn a_reply_that_was_held_back_buys_no_work() {
        let (clock, mut keeper) = set(1000, Clock::host().now());
        let round = keeper.begin();
        assert_eq!(spend_all(&clock), 1000);
        round.finish(around(clock.now()));
        assert_eq!(clock.spend(), Err(StaleTime));
    }

    #[test]
    fn the_keeper_asks_while_nine_tenths_of_the_work_are_left() {
        let (clock, keeper) = set(1000, Clock::host().now());
        let (woke, awake) = std::sync::mpsc::channel();
        thread::spawn(move || {
            keeper.rest(HOUR);
            woke.send(keeper.signed.work.taken.load(Relaxed))
        });
        (0..100).for_each(|_| assert!(clock.spend().is_ok()));
        assert_eq!(awake.recv_timeout(Duration::from_secs(60)), Ok(100));
    }
}
