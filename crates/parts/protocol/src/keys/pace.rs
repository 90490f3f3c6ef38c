//! When a call that suits the ring takes it.
//!
//! The ring wins only while the keyserver is still spinning after its last reply, and making one
//! costs as much as several calls. So a lone call takes the socket, and a run of them the ring.

use std::time::{Duration, Instant};

use channel::Route;

#[derive(Debug, Default)]
pub(super) struct Pace {
    answered: Option<Instant>,
    /// Calls in a row that suited the ring, and came soon after the reply before them.
    run: u32,
}

/// Less than the keyserver spins.
const SOON: Duration = Duration::from_micros(50);
const SHORTEST_RUN: u32 = 8;

impl Pace {
    pub(super) fn route(&mut self, suited: Route, now: Instant) -> Route {
        let is_soon = self.answered.is_some_and(|then| now.duration_since(then) < SOON);
        self.run = if suited == Route::Ring && is_soon { self.run.saturating_add(1) } else { 0 };
        if self.run >= SHORTEST_RUN { Route::Ring } else { Route::Socket }
    }

    pub(super) fn answered(&mut self, now: Instant) {
        self.answered = Some(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_run_of_suited_calls_with_no_pause_takes_the_ring() {
        let (mut pace, now) = (Pace::default(), Instant::now());
        let mut by_ring = |suited, pause| {
            pace.answered(now);
            (0..20).filter(|_| pace.route(suited, now + pause) == Route::Ring).count()
        };
        assert_eq!(by_ring(Route::Ring, Duration::ZERO), 13);
        assert_eq!(by_ring(Route::Ring, SOON), 0);
        assert_eq!(by_ring(Route::Ring, Duration::ZERO), 13);
        assert_eq!(by_ring(Route::Socket, Duration::ZERO), 0);
    }
}
