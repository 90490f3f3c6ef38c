//! What a conclave of unmodified programs starts from.
//!
//! A [`Description`] is `conclave.toml`. It has two halves. The host turns the public one into an
//! [`archive`] of [`Tree`]s, which is measured. The owner turns the secret one into a [`Startup`],
//! which reaches the conclave only after attestation. The [`console`] carries its output back.

pub mod archive;
pub mod console;
mod file;
mod plan;
mod tree;

pub use file::{Description, MemberTable, Name, VolumeTable};
pub use plan::{
    Deposited, Destination, Exposure, Guard, Keys, Login, OwnedKey, Plan, Program, Protection,
    Restart, SecretFile, Startup, Volume, Wrapping,
};
pub use tree::{Content, Kind, Node, SEARCH_PATH, Source, Tree, TreeError, needs};
