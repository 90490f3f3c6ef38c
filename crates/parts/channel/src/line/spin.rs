//! Waiting without a system call, for as long as that pays.

use std::time::{Duration, Instant};

/// A peer that is slow, idle, or waiting for this very core makes every spin vain. So each miss in
/// a row doubles the number of waits that do not spin at all.
#[derive(Debug, Default)]
pub(super) struct Spin {
    misses: u32,
    to_skip: u32,
}

/// About what it takes to wake a peer on an idle core, so that two sides that both fell asleep
/// find back to spinning.
const LONGEST: Duration = Duration::from_micros(60);
const MOST_MISSES: u32 = 8;

impl Spin {
    /// Returns whether `is_ready` came true.
    pub(super) fn until(&mut self, mut is_ready: impl FnMut() -> bool) -> bool {
        if self.to_skip > 0 {
            self.to_skip -= 1;
            return false;
        }
        let started = Instant::now();
        // Counted as well as timed, since the host can stop the clock.
        for _ in 0..1024 {
            for _ in 0..32 {
                if is_ready() {
                    self.misses = 0;
                    return true;
                }
                std::hint::spin_loop();
            }
            if started.elapsed() > LONGEST {
                break;
            }
        }
        self.to_skip = (1 << self.misses) - 1;
        self.misses = MOST_MISSES.min(self.misses + 1);
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spinning_in_vain_becomes_rare_and_one_success_brings_it_back() {
        let mut spin = Spin::default();
        let mut spins = |is_ready| {
            let mut asked = false;
            spin.until(|| {
                asked = true;
                is_ready
            });
            asked
        };
        assert_eq!((0..1000).filter(|_| spins(false)).count(), 11);
        assert!((0..256).any(|_| spins(true)));
        assert!(spins(false) && spins(true));
    }
}
