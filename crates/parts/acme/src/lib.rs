//! Managed certificates: obtains, renews and revokes a site's certificate at the CA that its
//! owner names (RFC 8555).
//!
//! A provisioner keeps a [`Record`] for each site, asks it whether anything [is
//! due](Record::is_due), and then calls [`tend()`]. `record/` makes the decisions, with no I/O.
//! `order.rs` is one order, `account.rs` all else that is said to the CA, and `dns/` publishes TXT
//! records. A [`Group`] of owners' sites has one record, as if it were one site.

mod account;
mod dns;
mod error;
mod group;
mod https;
mod order;
mod outside;
mod proofs;
mod record;
mod tend;

pub use dns::check_update_reply;
pub use group::Group;
pub use outside::Outside;
pub use record::Record;
pub use tend::{Applicant, Keeper, Outcome, revoke_all, tend};
