//! Whose word on the time a conclave takes, and how far it goes without it.

use std::ops::RangeInclusive;

use notation::Period;
use secret::PublicKey;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The measured half of the time servers' table. Their addresses are the host's business.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct TimeTrust {
    keys: Vec<PublicKey>,
    quorum: usize,
    outage: Period,
    requests: u64,
    signatures: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TimeTrustError {
    #[error("name from 1 to {MOST_SERVERS} time servers")]
    Count,
    #[error("two time servers have the key {0}; for one server, list its addresses together")]
    Twice(PublicKey),
    #[error("`quorum` must be a majority of the time servers: from {least} to {0}", least = .0 / 2 + 1)]
    Quorum(usize),
    #[error("`outage` must be from {} to {}", OUTAGES.start(), OUTAGES.end())]
    Outage,
    #[error("`requests` and `signatures` must each be at least {LEAST_WORK}")]
    Work,
}

const MOST_SERVERS: usize = 16;
const OUTAGES: RangeInclusive<Period> = Period::seconds(300)..=Period::seconds(7 * 24 * 3600);
const LEAST_WORK: u64 = 1000;

impl TimeTrust {
    /// With no `quorum`, the smallest majority.
    pub fn new(mut keys: Vec<PublicKey>, quorum: Option<usize>) -> Result<Self, TimeTrustError> {
        keys.sort();
        let (quorum, outage) = (quorum.unwrap_or(keys.len() / 2 + 1), Period::seconds(3600));
        Self { keys, quorum, outage, requests: 100_000_000, signatures: 1_000_000 }.checked()
    }

    /// Replaces the defaults for which a value is given.
    pub fn with_limits(
        self,
        outage: Option<Period>,
        requests: Option<u64>,
        signatures: Option<u64>,
    ) -> Result<Self, TimeTrustError> {
        let outage = outage.unwrap_or(self.outage);
        let requests = requests.unwrap_or(self.requests);
        let signatures = signatures.unwrap_or(self.signatures);
        Self { outage, requests, signatures, ..self }.checked()
    }

    fn checked(self) -> Result<Self, TimeTrustError> {
        let count = self.keys.len();
        if !(1..=MOST_SERVERS).contains(&count) {
            return Err(TimeTrustError::Count);
        }
        if let Some(at) = (0..count).find(|&at| self.keys[..at].contains(&self.keys[at])) {
            return Err(TimeTrustError::Twice(self.keys[at]));
        }
        if !(count / 2 + 1..=count).contains(&self.quorum) {
            return Err(TimeTrustError::Quorum(count));
        }
        if !OUTAGES.contains(&self.outage) {
            return Err(TimeTrustError::Outage);
        }
        if self.requests.min(self.signatures) < LEAST_WORK {
            return Err(TimeTrustError::Work);
        }
        Ok(self)
    }

    pub fn keys(&self) -> &[PublicKey] {
        &self.keys
    }

    /// How many servers must agree.
    pub fn quorum(&self) -> usize {
        self.quorum
    }

    /// How long a member works on after a signed reading.
    pub fn outage(&self) -> Period {
        self.outage
    }

    /// How many requests an edge answers on one signed reading.
    pub fn requests(&self) -> u64 {
        self.requests
    }

    /// How many handshakes any other member signs on one signed reading.
    pub fn signatures(&self) -> u64 {
        self.signatures
    }
}

impl Serialize for TimeTrust {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        TimeTrust::serialize(self, to)
    }
}

impl<'de> Deserialize<'de> for TimeTrust {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        TimeTrust::deserialize(from)?.checked().map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{FORMAT, Manifest};

    fn trust(keys: &[u8], quorum: Option<usize>) -> Result<TimeTrust, TimeTrustError> {
        TimeTrust::new(keys.iter().map(|&key| PublicKey([key; 32])).collect(), quorum)
    }

    #[test]
    fn the_keys_the_quorum_and_the_limits_are_measured_and_the_order_is_not() {
        let measured =
            |trust: Result<_, _>| Manifest::edge().with_time(trust.unwrap()).canonical_bytes();
        let usual = trust(&[1, 2, 3], None).unwrap();
        let bytes = measured(Ok(usual.clone()));
        assert_eq!(FORMAT.decode::<Manifest>(&bytes).unwrap().time(), Some(&usual));
        assert_eq!(measured(trust(&[3, 1, 2], Some(2))), bytes);
        for other in [
            trust(&[1, 2, 4], None),
            trust(&[1, 2, 3], Some(3)),
            usual.clone().with_limits(Some(Period::seconds(600)), None, None),
            usual.clone().with_limits(None, Some(5000), None),
            usual.clone().with_limits(None, None, Some(5000)),
        ] {
            assert_ne!(measured(other), bytes);
        }
    }

    #[test]
    fn a_minority_or_a_key_that_counts_twice_is_refused_from_any_source() {
        assert_eq!(trust(&[], None), Err(TimeTrustError::Count));
        assert_eq!(trust(&[1, 2, 1], None), Err(TimeTrustError::Twice(PublicKey([1; 32]))));
        assert_eq!(trust(&[1, 2, 3, 4], Some(2)), Err(TimeTrustError::Quorum(4)));
        assert_eq!(trust(&[1, 2], Some(3)), Err(TimeTrustError::Quorum(2)));
        let forged = TimeTrust { quorum: 0, ..trust(&[1], None).unwrap() };
        assert!(FORMAT.decode::<TimeTrust>(&FORMAT.encode(&forged)).is_err());
    }
}
