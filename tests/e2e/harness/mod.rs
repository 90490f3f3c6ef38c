//! [`Phoenix`] runs the binary, [`Origin`] stands behind it and [`Client`] in front. Every call
//! blocks, gives up after [`fixtures::PATIENCE`] and panics unless its name starts with `try_`.

mod client;
mod etcd;
mod fleet;
mod host;
mod keyserver;
mod library;
mod load;
mod network;
mod origin;
mod pebble;
mod phoenix;
mod process;
mod relay;
mod search;
mod setup;
mod volume;
mod wire;

pub use client::{Client, Connection, Http, Request};
pub use fleet::{Fleet, admin};
pub use host::LyingHost;
pub use keyserver::Keyserver;
pub use library::{Library, checkout};
pub use load::Load;
pub use network::{Capture, Network};
pub use origin::{Exchange, Gate, Origin, closed_port};
pub use pebble::Pebble;
pub use phoenix::Phoenix;
pub use process::{Finished, Process, run};
pub use relay::Relay;
pub use search::{Haystack, files_under};
pub use setup::{Setup, site};
pub use volume::{Mounted, Unmount, Volume};
pub use wire::{Message, Wire, patient};

/// Bytes in which no stretch repeats, so that a lost or swapped piece shows.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    secret::fill_random(&mut bytes);
    bytes
}

/// A word that exists nowhere else, for searching later.
pub fn canary() -> String {
    format!("c{}", hex::encode(noise(12)))
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
