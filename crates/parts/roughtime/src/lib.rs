//! Signed time, by Roughtime (RFC 10049).
//!
//! [`follow()`] returns a clock that a quorum of time servers keeps in bounds, and [`Server`] is such
//! a server. [`Table`] is the operator's `[time]`. [`Query`] is one exchange, with no I/O.

mod follow;
mod query;
mod quorum;
mod server;
mod table;
mod tcp;

#[cfg(test)]
mod tests;

pub use follow::{Follower, follow};
pub use query::{Query, ReplyError};
pub use quorum::NoQuorum;
pub use server::Server;
pub use table::{Addresses, Table};
