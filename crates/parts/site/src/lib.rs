//! A site: everything that steers one owner's plaintext, in one signed, versioned document.
//!
//! The owner reads `[[site]]` tables into [`Draft`]s ([`config`]), makes each a [`Site`] and signs
//! it. Everyone else gets a [`SignedSite`], and can use it only as a [`VerifiedSite`].

pub mod acme;
mod chain;
pub mod config;
mod document;
mod file;
pub mod firewall;
mod health;
mod keyless;
mod limits;
mod origin;
pub mod rules;
#[cfg(any(test, feature = "sample"))]
mod sample;
mod signed;

pub use chain::{Chain, KeyId, SiteKey};
pub use config::Draft;
pub use document::{Content, Site, SiteId};
pub use file::{File, Files};
pub use health::Health;
pub use keyless::FarKeyserver;
pub use limits::{Limits, Timeouts};
pub use origin::{Address, Origin, OriginUrl};
pub use signed::{SignedSite, SiteError, VerifiedSite};
