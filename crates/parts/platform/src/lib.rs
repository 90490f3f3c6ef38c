//! Makes evidence on the platform that this process runs on.
//!
//! [`Settings`] is the operator's `platform` key. It resolves to a [`Choice`], which init
//! [opens](Choice::open). `hardware.rs` shows the way of one request for evidence.
//!
//! The paths of the confidential platforms' interfaces are fixed, and their mocks exist only in
//! this crate's tests: no setting can put a host's file in the place of hardware.

mod choice;
mod collateral;
mod gramine;
mod hardware;
mod kernel;
mod settings;
mod tpm;
mod tsm;

#[cfg(test)]
mod tests;

pub use choice::{Choice, Offer, offers};
pub use settings::Settings;
