//! A moment, and its arithmetic.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// Milliseconds since the Unix epoch. Arithmetic saturates. Shown and read as RFC 3339.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Time(u64);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a time; write it as 2030-01-31T12:00:00Z")]
pub struct TimeError(String);

/// The end of the year 9999, which is the last that RFC 3339 can show.
const LAST_SHOWN: Time = Time::from_secs(253_402_300_799);

impl Time {
    pub const EPOCH: Self = Self(0);

    pub const fn from_millis(millis: u64) -> Self {
        Self(millis)
    }

    pub const fn from_secs(seconds: u64) -> Self {
        Self(seconds.saturating_mul(1000))
    }

    pub const fn as_millis(self) -> u64 {
        self.0
    }

    pub const fn as_secs(self) -> u64 {
        self.0 / 1000
    }
}

fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(millis(duration)))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(millis(duration)))
    }
}

impl Sub for Time {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

impl From<Time> for SystemTime {
    fn from(time: Time) -> Self {
        Self::UNIX_EPOCH + (time.min(LAST_SHOWN) - Time::EPOCH)
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_seconds((*self).into()).fmt(f)
    }
}

impl FromStr for Time {
    type Err = TimeError;

    /// Takes any offset. With none it means UTC, and a date alone means its first moment.
    fn from_str(text: &str) -> Result<Self, TimeError> {
        parse(&text.trim().to_ascii_uppercase()).ok_or_else(|| TimeError(text.to_owned()))
    }
}

fn parse(text: &str) -> Option<Time> {
    let utc = |text: &str| {
        let since_epoch = humantime::parse_rfc3339_weak(text).ok()?;
        Some(Time::EPOCH + since_epoch.duration_since(SystemTime::UNIX_EPOCH).ok()?)
    };
    if text.len() == "2030-01-31".len() {
        return utc(&format!("{text}T00:00:00"));
    }
    let Some(sign) = text.rfind(['+', '-']).filter(|&at| at > "2030-01-31".len()) else {
        return utc(text);
    };
    let (hours, minutes) = text[sign + 1..].split_once(':')?;
    let (hours, minutes) = (hours.parse::<u8>().ok()?, minutes.parse::<u8>().ok()?);
    let offset = Duration::from_secs(u64::from(hours) * 3600 + u64::from(minutes) * 60);
    let local = utc(&text[..sign]).filter(|_| hours < 24 && minutes < 60)?;
    Some(if text[sign..].starts_with('+') { local - offset } else { local + offset })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_moment_reads_the_same() {
        for text in [
            "2030-01-31",
            "2030-01-31T00:00:00Z",
            "2030-01-31t02:30:00+02:30",
            "2030-01-30 19:00:00.000-05:00",
        ] {
            assert_eq!(text.parse::<Time>().unwrap().to_string(), "2030-01-31T00:00:00Z");
        }
        assert!("31/01/2030".parse::<Time>().is_err());
    }

    #[test]
    fn the_largest_time_can_still_be_shown() {
        assert_eq!((Time::EPOCH + Duration::MAX).to_string(), "9999-12-31T23:59:59Z");
    }
}
