//! The one source of time. All code that judges a date or an age is given a [`Clock`], or a
//! [`Time`] that was read from one.
//!
//! Timeouts, which only free resources, use the runtime's timers instead.
//!
//! Members read a [`Clock::signed`], whose bounds the `roughtime` crate keeps current.

mod signed;
mod time;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use rustls::pki_types::UnixTime;
use rustls::time_provider::TimeProvider;
pub use signed::{Interval, Keeper, Round, Slack};
pub use time::{Time, TimeError};

/// Clones share one source.
#[derive(Clone, Debug)]
pub struct Clock(Source);

#[derive(Clone, Debug)]
enum Source {
    Host,
    Manual(Arc<AtomicU64>),
    Signed(Arc<signed::Signed>),
}

/// The clock has done as much work as it may without newer signed time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no recent signed time")]
pub struct StaleTime;

impl Clock {
    /// The host's clock, which the host can set as it likes.
    pub fn host() -> Self {
        Self(Source::Host)
    }

    /// A clock that stands still until the returned function advances it.
    pub fn manual(start: Time) -> (Self, impl Fn(Duration) + Clone + Send + Sync) {
        let millis = Arc::new(AtomicU64::new(start.as_millis()));
        let clock = Self(Source::Manual(millis.clone()));
        (clock, move |by| {
            millis.fetch_add((Time::EPOCH + by).as_millis(), Ordering::Relaxed);
        })
    }

    /// A clock that signed time bounds. Until the keeper has a first reading, it shows the epoch
    /// and allows no work.
    pub fn signed(slack: Slack) -> (Self, Keeper) {
        let signed = Arc::new(signed::Signed::new(slack));
        (Self(Source::Signed(signed.clone())), Keeper::new(signed))
    }

    pub fn now(&self) -> Time {
        match &self.0 {
            Source::Host => Time::EPOCH + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            Source::Manual(millis) => Time::from_millis(millis.load(Ordering::Relaxed)),
            Source::Signed(signed) => signed.now(),
        }
    }

    /// The time for one unit of leased work: a request, or a signature. A host can freeze a
    /// clock, so a source may allow only so many of these between two signed readings.
    pub fn spend(&self) -> Result<Time, StaleTime> {
        match &self.0 {
            Source::Signed(signed) => signed.spend(),
            _ => Ok(self.now()),
        }
    }
}

impl TimeProvider for Clock {
    fn current_time(&self) -> Option<UnixTime> {
        Some(UnixTime::since_unix_epoch(self.now() - Time::EPOCH))
    }
}
