//! Calls to a keyserver that runs on its own, for any program on its machine.
//!
//! Such a program finds a key through its [`Stub`], and calls with a [`Client`]. Each key's
//! [`Rules`] say who may use it and for what. The calls in [`session`] keep a TLS 1.2 connection's
//! keys in the keyserver too. Those in [`owner`] travel only on the attested channel.

mod client;
mod openssl;
pub mod owner;
mod pace;
mod rules;
pub mod session;
mod stub;
mod wire;

use std::fmt;

pub use client::{Client, ClientError};
pub use openssl::openssl_config;
pub use rules::{Edges, KeyType, Pass, Principal, Purpose, Rules};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
pub use site::KeyId;
pub use stub::{Address, Stub, StubError};
pub use wire::{MESSAGE_LIMIT, Request};

/// The keys that the caller may use. An administrator gets them all.
#[derive(Debug, Serialize, Deserialize)]
pub struct List;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed {
    pub stub: Stub,
    pub rules: Rules,
    /// The domain of the site that it is leased with. A stored key has none.
    pub leased_for: Option<String>,
}

/// Makes a key, and answers once it is on the disk. Rules that name nobody get the caller.
#[derive(Debug, Serialize, Deserialize)]
pub struct Generate {
    pub kind: KeyType,
    pub rules: Rules,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Delete(pub KeyId);

/// Asks for a [`Pass`]. The reply is `None` if the key's rules allow no heirs.
#[derive(Debug, Serialize, Deserialize)]
pub struct Claim(pub KeyId);

#[derive(Serialize, Deserialize)]
pub struct Sign {
    pub key: KeyId,
    /// TLS's number for the signature scheme. As in TLS 1.2, an ECDSA scheme names only the hash.
    /// PSS has a salt as long as the hash.
    pub scheme: u16,
    pub input: Input,
    /// For a caller that the key's rules do not name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pass: Option<Pass>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    Message(ByteBuf),
    /// By the scheme's hash. It could be of anything, so the key needs [`Purpose::Any`].
    Digest(ByteBuf),
}

crate::calls! {
    List = "keys.list" -> Vec<Listed>,
    Generate = "keys.generate" -> Stub,
    Delete = "keys.delete" -> (),
    Claim = "keys.claim" -> Option<Pass>,
    Sign = "keys.sign" -> ByteBuf,
}

/// Why a keyserver did not do what it was asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    /// Also for a key that is not there, unless the caller could have listed it.
    #[error("the keyserver does not let this user do that")]
    Denied,
    #[error("the keyserver holds no such key")]
    UnknownKey,
    #[error("the key's rules do not let it sign such a message")]
    Purpose,
    #[error("the key does not sign with that scheme")]
    Scheme,
    #[error("there is no such session on this connection")]
    UnknownSession,
    /// The session is closed with it.
    #[error("the record is not authentic, or is out of order")]
    BadRecord,
    /// The call itself is wrong.
    #[error("{0}")]
    Invalid(String),
    /// The same call may work later.
    #[error("{0}")]
    Unavailable(String),
}

impl fmt::Debug for Sign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sign").field("key", &self.key).finish_non_exhaustive()
    }
}

impl fmt::Debug for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Input(..)")
    }
}
