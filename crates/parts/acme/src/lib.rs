//! Managed certificates: obtains, renews and revokes a site's certificate at the CA that its
//! owner names (RFC 8555).
//!
//! A provisioner keeps a [`Record`] for each site, asks it whether anything [is
//! due](Record::is_due), and then calls [`tend()`]. `record/` makes the decisions, with no I/O.
//! `order.rs` is one order, `account.rs` all else that is said to the CA, and `dns/` publishes TXT
//! records.

mod account;
mod dns;
mod error;
mod https;
mod order;
mod outside;
mod proofs;
mod record;
mod tend;

pub use dns::check_update_reply;
pub use outside::Outside;
pub use record::Record;
pub use tend::{Keeper, Outcome, tend};
