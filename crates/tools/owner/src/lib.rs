//! What a site's owner does on their own machine.
//!
//! [`Home`] keeps their secrets, [`LocalCa`] certifies sites that bring no certificate, and a
//! [`Session`] signs sites and pushes them to a provisioner that it has attested.

mod backup;
mod delegate;
mod deposit;
mod home;
mod keys;
mod keyserver;
mod ledger;
mod link;
mod local_ca;
mod origin_ca;
mod publish;
mod session;
mod time;
mod verify;

pub use backup::BackupError;
pub use delegate::{PurgeKey, PurgeKeyError};
pub use home::{Contact, Home, HomeError};
pub use keys::OwnerKeys;
pub use keyserver::{KeyserverError, KeyserverLink};
pub use link::{Link, LinkError};
pub use local_ca::{LocalCa, LocalCaError};
pub use origin_ca::{OriginCa, OriginCaError};
pub use publish::{Published, finish_rotation, keep_names};
pub use session::{Session, SessionError};
pub use verify::{Target, Verified, VerifyError, verify};
