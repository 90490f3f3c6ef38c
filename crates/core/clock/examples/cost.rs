//! What one look at the time costs, beside the host's own clock.
//!
//! Run it with `cargo run --release -p phoenix-clock --example cost`.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use phoenix_clock::{Clock, Interval, Slack};

const CALLS: u32 = 2_000_000;
const ROUNDS: usize = 9;

fn main() {
    let (clock, mut keeper) =
        Clock::signed(Slack { time: Duration::from_secs(3600), work: 100_000_000 });
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let mut report = |name: &str, threads: usize, call: &(dyn Fn() + Sync)| {
        let mut rounds = [(); ROUNDS].map(|()| {
            let (now, radius) = (Clock::host().now(), Duration::from_secs(3));
            keeper.begin().finish(Interval { earliest: now - radius, latest: now + radius });
            let start = Instant::now();
            thread::scope(|scope| {
                (0..threads).for_each(|_| drop(scope.spawn(|| (0..CALLS).for_each(|_| call()))));
            });
            start.elapsed().as_secs_f64() * 1e9 / f64::from(CALLS)
        });
        rounds.sort_by(f64::total_cmp);
        let (least, median, most) = (rounds[0], rounds[ROUNDS / 2], rounds[ROUNDS - 1]);
        println!("{name:16} threads: {threads}  {median:5.1} ns ({least:.1} to {most:.1})");
    };
    // More threads would use up one reading's work within a round.
    for threads in [1, cores.min(32)] {
        report("SystemTime::now", threads, &|| _ = black_box(SystemTime::now()));
        report("Clock::now", threads, &|| _ = black_box(clock.now()));
        report("Clock::spend", threads, &|| assert!(black_box(clock.spend()).is_ok()));
    }
}
