//! One side of a TLS 1.2 connection with ECDHE and AES-GCM, whose secrets never leave the
//! keyserver: [`Start`], [`Derive`], [`Finished`] for each side, then [`Seal`] and [`Open`].
//!
//! A session belongs to the connection that started it, and ends with it.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{KeyId, Pass};

/// The most plaintext in a record (RFC 5246, 6.2.1).
pub const RECORD_LIMIT: usize = 1 << 14;
/// The explicit nonce and the tag.
pub const RECORD_OVERHEAD: usize = 8 + 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SessionId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    Client,
    Server,
}

/// Makes an ephemeral key pair.
#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    /// Any key that the caller may use: only such callers get sessions.
    pub key: KeyId,
    /// The caller's own.
    pub side: Side,
    /// TLS's number for X25519 (29), P-256 (23) or P-384 (24).
    pub group: u16,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pass: Option<Pass>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Started {
    pub session: SessionId,
    /// The public point, as TLS writes it.
    pub share: ByteBuf,
}

/// Agrees on the master secret and derives the keys. It uses up the ephemeral key, so it works
/// once. If it fails, the session is closed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Derive {
    pub session: SessionId,
    /// TLS's number for an ECDHE suite with AES-GCM: 0xc02b, 0xc02c, 0xc02f or 0xc030.
    pub suite: u16,
    pub peer_share: ByteBuf,
    #[serde(with = "serde_bytes")]
    pub client_random: [u8; 32],
    #[serde(with = "serde_bytes")]
    pub server_random: [u8; 32],
    /// For the extended master secret (RFC 7627).
    pub session_hash: Option<ByteBuf>,
}

/// The 12 bytes of the Finished message that `side` sends.
#[derive(Debug, Serialize, Deserialize)]
pub struct Finished {
    pub session: SessionId,
    pub side: Side,
    pub transcript_hash: ByteBuf,
}

/// Encrypts the next record, and returns its fragment: explicit nonce, ciphertext and tag. The
/// keyserver counts the records, and makes the nonce from the count.
#[derive(Serialize, Deserialize)]
pub struct Seal {
    pub session: SessionId,
    pub content_type: u8,
    pub plaintext: ByteBuf,
}

/// Decrypts the fragment of the peer's next record.
#[derive(Debug, Serialize, Deserialize)]
pub struct Open {
    pub session: SessionId,
    pub content_type: u8,
    pub fragment: ByteBuf,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Close(pub SessionId);

crate::calls! {
    Start = "session.start" -> Started,
    Derive = "session.derive" -> (),
    Finished = "session.finished" -> ByteBuf,
    Seal = "session.seal" -> ByteBuf | Ring,
    Open = "session.open" -> ByteBuf | Ring,
    Close = "session.close" -> (),
}

impl fmt::Debug for Seal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Seal").field("session", &self.session).finish_non_exhaustive()
    }
}
