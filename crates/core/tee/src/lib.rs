//! What evidence from a trusted execution environment says, and whether that is good enough.
//!
//! A [`Platform`] makes [`Evidence`]. [`Evidence::verify`] decides whether it is genuine and
//! returns its [`Claims`]; a [`Policy`] then decides whether those are good enough. The steps are
//! separate because a provisioner verifies a peer once, and then asks each site's own policy.
//!
//! The verifiers, in [`intel`], [`amd`] and [`tpm`], do no I/O and are given the time. The drivers
//! that ask hardware for evidence are in the `platform` crate.

pub mod amd;
mod chain;
mod claims;
mod endorsements;
mod evidence;
pub mod intel;
mod platform;
mod policy;
mod reader;
mod refusal;
mod roots;
mod rule;
mod seal;
mod sim;
pub mod tpm;
mod x509;

#[cfg(test)]
mod tests;

pub use claims::{Claims, EnclaveSigner, Risk, Root, TcbStatus};
pub use endorsements::Endorsements;
pub use evidence::{Build, Evidence, Release, ReportData};
pub use platform::{Platform, PlatformError, PlatformKind};
pub use policy::Policy;
pub use reader::Reader;
pub use refusal::Refusal;
pub use roots::trust_test_root;
pub use rule::Rule;
pub use seal::{UnsealError, seal, unseal};
pub use sim::Sim;
