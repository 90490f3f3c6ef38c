//! All that is specific to a trusted execution environment.
//!
//! A [`Platform`] makes [`Evidence`]. [`Evidence::verify`] decides whether it is genuine and
//! returns its [`Claims`]; a [`Policy`] then decides whether those are good enough. The steps are
//! separate because a provisioner verifies a peer once, and then asks each site's own policy.

mod evidence;
mod platform;
mod policy;
mod refusal;
mod seal;
mod sim;

pub use evidence::{Claims, Evidence, Release, ReportData, TcbStatus};
pub use platform::{Platform, PlatformError, PlatformKind};
pub use policy::{Policy, Rule};
pub use refusal::Refusal;
pub use seal::{UnsealError, seal, unseal};
pub use sim::Sim;
