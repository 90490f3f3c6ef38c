//! Why a peer is not trusted.

use clock::Time;

/// Holds nothing secret, so the refused side may be told.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the evidence cannot be read: {0}")]
    Malformed(String),
    #[error("the evidence cannot be verified: {0}")]
    Incomplete(String),
    #[error("the evidence is not genuine: {0}")]
    NotGenuine(String),
    #[error("the evidence's collateral expired at {0}")]
    Expired(Time),
    #[error("the evidence's collateral is not valid before {0}")]
    NotYetValid(Time),
    #[error("the evidence is not genuine: its chain ends in {found}, which is not {vendor}'s root")]
    ForeignRoot { found: String, vendor: &'static str },
    #[error("{0} is revoked")]
    Revoked(String),
    #[error(
        "no TCB level in Intel's collateral matches {0}: it is older than all that Intel rates"
    )]
    NoTcbLevel(&'static str),
    #[error("{field} is {found}, which passes only with a policy that names it")]
    NeedsPolicy { field: &'static str, found: String },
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
