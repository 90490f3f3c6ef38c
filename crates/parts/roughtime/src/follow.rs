//! Keeps a clock supplied with signed time, on a thread of its own.

use std::time::Duration;
use std::{fmt, io, thread};

use clock::{Clock, Keeper, Slack};
use manifest::TimeTrust;

use crate::{Addresses, NoQuorum, quorum};

/// Whom to believe, where they are, and who should hear of trouble.
pub struct Follower {
    pub trust: TimeTrust,
    /// Calls of [`Clock::spend`] on one reading.
    pub work: u64,
    /// Called for each round, so that addresses can change.
    pub addresses: Box<dyn Fn() -> Addresses + Send>,
    /// Gets a line when something goes wrong, and when it is right again.
    pub log: Box<dyn Fn(&str) + Send>,
}

struct Following {
    follower: Follower,
    keeper: Keeper,
    /// Rounds that have failed in a row.
    failures: u32,
    host_was_right: bool,
}

const REFRESH: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// One line for about every five minutes of an outage.
const FAILURES_A_LINE: u32 = 50;

/// Blocks until a quorum has answered, or has failed to `tries` times. The thread that then
/// refreshes the clock ends with the clock's last clone.
pub fn follow(follower: Follower, tries: u32) -> io::Result<Clock> {
    // The generator's first use gathers entropy, which on a slow CPU would take up a whole round.
    secret::random::<1>();
    let slack = Slack { time: follower.trust.outage().0, work: follower.work };
    let (clock, keeper) = Clock::signed(slack);
    let mut following = Following { follower, keeper, failures: 0, host_was_right: true };
    while let Err(error) = following.read() {
        if following.failures + 1 >= tries {
            return Err(io::Error::other(error));
        }
        following.pause(&error);
    }
    thread::Builder::new().name("time".into()).spawn(move || following.run())?;
    Ok(clock)
}

impl Following {
    fn run(mut self) {
        self.keeper.rest(REFRESH);
        while self.keeper.is_read() {
            match self.read() {
                Ok(()) => self.keeper.rest(REFRESH),
                Err(error) => self.pause(&error),
            }
        }
    }

    fn read(&mut self) -> Result<(), NoQuorum> {
        let Follower { trust, addresses, log, .. } = &self.follower;
        let round = self.keeper.begin();
        let signed = quorum::ask(trust, &addresses())?;
        let host_is_right = round.finish(signed);
        if std::mem::take(&mut self.failures) > 0 {
            log("the time servers answer again");
        }
        if std::mem::replace(&mut self.host_was_right, host_is_right) && !host_is_right {
            let (host, signed) = (Clock::host().now(), signed.earliest);
            log(&format!("the host's clock says {host}; going by signed time, which is {signed}"));
        }
        Ok(())
    }

    fn pause(&mut self, error: &NoQuorum) {
        if self.failures.is_multiple_of(FAILURES_A_LINE) {
            (self.follower.log)(&error.to_string());
        }
        let pause = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(self.failures));
        thread::sleep(pause.min(LONGEST_PAUSE));
        self.failures = self.failures.saturating_add(1);
    }
}

impl fmt::Debug for Follower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Follower").field("trust", &self.trust).finish_non_exhaustive()
    }
}
