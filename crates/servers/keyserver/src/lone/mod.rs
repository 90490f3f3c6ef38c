//! A keyserver on its own, for programs that are not Phoenix's.
//!
//! [`Keys`] holds the keys and decides who may do what with them. They come from a [`Store`], from
//! [`lease`], or straight from [`Keys::hold`]. A [`Connection`] answers one local caller over any
//! transport, [`serve_callers`] gives one to each who connects, and [`serve_owner`] answers the
//! owner.

mod accept;
mod connection;
mod csr;
mod edges;
mod key_pair;
mod keys;
mod leases;
mod offload;
mod owner;
mod session;
mod store;
#[cfg(test)]
mod tests;

pub use accept::{serve_callers, serve_one};
pub use connection::{Caller, Connection};
pub use edges::serve_edges;
pub use keys::Keys;
pub use leases::lease;
pub use owner::serve_owner;
use protocol::keys::{Address, Principal};
use serde::{Deserialize, Serialize};
pub use store::{Seals, Store, StoreError};

/// From the host, so none of it bears on a stored key's rules.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// What stubs say.
    pub address: Address,
    /// Who may list, make and delete stored keys.
    pub admins: Vec<Principal>,
    /// Who may use leased keys.
    pub lessees: Vec<Principal>,
    pub leasing: crate::Settings,
}

/// More stack than the frames that a key passes through on its way from a link or a file.
const DEEP_STACK: usize = 512 << 10;

/// Runs `work`, through which keys pass, so that they leave no trace outside the vault.
pub fn discreetly<T>(work: impl FnOnce() -> T) -> T {
    let done = vault::within(work);
    vault::wipe_stack::<DEEP_STACK>();
    done
}
