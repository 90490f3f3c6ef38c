//! A value for each thread, found without a lock.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

/// Threads beyond this many follow one more pointer for each such block.
const BLOCK: usize = 64;

/// No two living threads share a value. A new thread takes over those of one that has ended, so
/// the size is bounded by the most threads that there were at once.
pub(crate) struct PerThread<T>(OnceLock<Box<Block<T>>>);

struct Block<T> {
    values: [OnceLock<T>; BLOCK],
    rest: PerThread<T>,
}

struct Number(usize);

static FREE: Mutex<Vec<usize>> = Mutex::new(Vec::new());

thread_local! {
    static NUMBER: Number = Number::take();
}

impl<T> PerThread<T> {
    pub(crate) fn new() -> Self {
        Self(OnceLock::new())
    }

    pub(crate) fn get_or(&self, make: impl FnOnce() -> T) -> &T {
        let number = NUMBER.with(|number| number.0);
        let block = (0..number / BLOCK).fold(self.block(), |block, _| block.rest.block());
        block.values[number % BLOCK].get_or_init(make)
    }

    fn block(&self) -> &Block<T> {
        self.0.get_or_init(|| {
            Box::new(Block { values: [const { OnceLock::new() }; BLOCK], rest: Self::new() })
        })
    }
}

impl Number {
    fn take() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        Self(FREE.lock().pop().unwrap_or_else(|| NEXT.fetch_add(1, Ordering::Relaxed)))
    }
}

impl Drop for Number {
    fn drop(&mut self) {
        FREE.lock().push(self.0);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    #[test]
    fn living_threads_share_no_value_and_later_ones_take_them_over() {
        const THREADS: usize = 2 * BLOCK + 1;
        let (values, all_alive) = (PerThread::new(), Barrier::new(THREADS));
        let own = || {
            let value = *values.get_or(|| thread::current().id());
            all_alive.wait();
            value
        };
        let mut seen = HashSet::new();
        for _ in 0..4 {
            let round: HashSet<_> = thread::scope(|scope| {
                let threads = [(); THREADS].map(|()| scope.spawn(own));
                threads.into_iter().map(|thread| thread.join().unwrap()).collect()
            });
            assert_eq!(round.len(), THREADS);
            seen.extend(round);
        }
        // Other tests' threads take and free numbers meanwhile.
        assert!(seen.len() < 2 * THREADS, "{}", seen.len());
    }
}
