//! Short ways to write this crate's inputs in tests.

use std::time::Duration;

use clock::Time;
use http::{HeaderMap, HeaderName, Method, StatusCode};
use proptest::test_runner::{Config, RngSeed};

use crate::{Demand, Freshness, Handling, Options, Stored};

/// The first moment of 2030.
pub(crate) const NOW: Time = Time::from_secs(1_893_456_000);

pub(crate) fn later(seconds: u64) -> Time {
    NOW + Duration::from_secs(seconds)
}

pub(crate) fn headers(lines: &str) -> HeaderMap {
    let fields = lines.lines().filter_map(|line| line.split_once(": "));
    fields
        .map(|(name, value)| (name.parse::<HeaderName>().unwrap(), value.parse().unwrap()))
        .collect()
}

pub(crate) fn demand(lines: &str) -> Demand {
    match Handling::of(&Method::GET, &headers(lines), &Options::default()) {
        Handling::Lookup(demand) => demand,
        other => panic!("{other:?}"),
    }
}

/// A 200 with ten bytes.
pub(crate) fn stored(lines: &str) -> Stored {
    let freshness = Freshness::spent(NOW);
    Stored::new(StatusCode::OK, &headers(lines), Some(10), freshness, &Options::default(), NOW)
}

pub(crate) fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
