//! Why a peer is not trusted.

use clock::Time;

use crate::PlatformKind;

/// Holds nothing secret, so the refused side may be told.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("this build of Phoenix cannot verify {0} evidence")]
    Unsupported(PlatformKind),
    #[error("the evidence is not genuine: {0}")]
    NotGenuine(String),
    #[error("the evidence's collateral expired at {0}")]
    Expired(Time),
    #[error("the evidence is not bound to this connection: it was replayed or relayed")]
    Unbound,
    #[error("the {0} key did not sign for this connection")]
    KeyNotProved(&'static str),
    #[error("the peer's role is {found}, but {wanted} is wanted")]
    Role { found: String, wanted: String },
    #[error("the policy has no [[{0}]] entry")]
    NoEntry(&'static str),
    /// Against the entry that came nearest to accepting.
    #[error("{field} is {found}, but the policy's [[{section}]] wants {wanted}")]
    Policy { section: &'static str, field: &'static str, found: String, wanted: String },
}
