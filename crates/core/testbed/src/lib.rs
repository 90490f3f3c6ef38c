//! Evidence in the vendors' formats under roots that a test makes, so that tests need no hardware
//! and can have what no vendor hands out: a revoked key, a forged table.
//!
//! Start with [`Intel`] or [`Amd`], change its fields, and ask it for evidence. This crate shares
//! no code with the verifiers.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod amd;
mod authority;
mod der;
mod intel;

use std::time::Duration;

pub use amd::Amd;
pub use authority::{Authority, Key};
use clock::Time;
pub use intel::Intel;

/// A time at which all that is made here is valid, unless a test moves it.
pub const NOW: Time = Time::from_secs(1_800_000_000);
pub const DAY: Duration = Duration::from_secs(86_400);
/// Of tables and revocation lists. Certificates last longer than any test looks ahead.
pub const LIFETIME: Duration = Duration::from_secs(30 * 86_400);

fn put(structure: &mut [u8], at: usize, bytes: &[u8]) {
    structure[at..at + bytes.len()].copy_from_slice(bytes);
}
