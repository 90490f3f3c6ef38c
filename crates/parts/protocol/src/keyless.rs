//! Keyless mode: an edge's keyserver calls the one on an owner's premises, on an attested channel.
//!
//! Certificates are public, so anyone can put one in a site of their own. Each call therefore names
//! the owner who signed the site, which the attested caller has checked.

use std::fmt;
use std::time::Duration;

use channel::Proof;
use notation::Size;
use secret::PublicKey;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use site::KeyId;

pub const FRAME_LIMIT: Size = Size::mib(1);

/// Signs one message of a server's TLS handshake.
#[derive(Serialize, Deserialize)]
pub struct SignHandshake {
    pub owner: PublicKey,
    pub key: KeyId,
    /// TLS's number for the signature scheme.
    pub scheme: u16,
    pub message: ByteBuf,
}

/// Asks, for each key, why it would not sign.
#[derive(Debug, Serialize, Deserialize)]
pub struct CheckKeys {
    pub owner: PublicKey,
    pub keys: Vec<KeyId>,
}

/// Fresh evidence, for the nonce that a [`Challenge`](crate::fleet::Challenge) gave.
#[derive(Debug, Serialize, Deserialize)]
pub struct Reattest(pub Proof);

impl CheckKeys {
    pub const MOST: usize = 1024;
}

impl Reattest {
    pub const EVERY: Duration = Duration::from_secs(300);
    /// Nothing is signed on evidence that is older than this.
    pub const LASTS: Duration = Duration::from_secs(900);
}

crate::calls! {
    SignHandshake = "sign handshake" -> ByteBuf,
    CheckKeys = "check keys" -> Vec<Option<String>>,
    Reattest = "reattest" -> (),
}

impl fmt::Debug for SignHandshake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SignHandshake").field("key", &self.key).finish_non_exhaustive()
    }
}
