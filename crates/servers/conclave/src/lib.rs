//! A conclave: the members that init starts from one manifest, sandboxes, connects and restarts.
//!
//! Three kinds of process run this executable. The parent holds a [`Conclave`]. It starts
//! `phoenix internal init`, which must call [`run_init`]. That starts `phoenix internal member ROLE`
//! for each member, which must call [`run_member`] and gets a [`Member`].

mod extras;
mod init;
mod member;
mod message;
mod names;
mod parent;
mod process;
mod randomness;
mod sandbox;
mod setup;
mod supervise;

pub use init::run_init;
pub use member::{Member, MemberError, run_member};
pub use parent::{Conclave, ConclaveError, evidence, identity};
pub use randomness::check_randomness;
pub use sandbox::{forbid_new_rings, sandbox_support};
pub use setup::{Handed, Setup, listeners_named};
