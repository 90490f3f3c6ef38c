//! Who may use a key, and for what.

use std::fmt;
use std::str::FromStr;

use secret::{Digest, PublicKey};
use serde::{Deserialize, Serialize};

/// A build refuses rules with a field that it does not know, since it could not obey them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    pub callers: Vec<Principal>,
    pub purposes: Vec<Purpose>,
    /// Whether a caller may hand a [`Pass`] to its children.
    pub heirs: bool,
    /// The identity of the PKCS#11 device that signs with it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device: Option<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub edges: Option<Edges>,
}

/// As the kernel reports them for the other end of a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Principal {
    User(u32),
    Group(u32),
}

/// The attested edges that may have the key sign, from afar.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Edges {
    pub owners: Vec<PublicKey>,
    pub policy: tee::Policy,
}

/// Lets a process sign as the caller that claimed it, for as long as the key's rules name that
/// caller. A server claims one when it loads a key as root, and its workers inherit it with its
/// memory, just as they would have inherited the key.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Pass {
    pub of: Principal,
    #[serde(with = "serde_bytes")]
    pub tag: [u8; 32],
}

/// Gives an enum its spellings, for users and for storage alike.
macro_rules! spelled {
    ($(#[$about:meta])* $name:ident { $($(#[$note:meta])* $case:ident = $word:literal,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($(#[$note])* $case,)* }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$case => $word,)* })
            }
        }

        impl FromStr for $name {
            type Err = String;

            fn from_str(word: &str) -> Result<Self, String> {
                match word {
                    $($word => Ok(Self::$case),)*
                    _ => Err(format!("expected one of {}", [$($word),*].join(", "))),
                }
            }
        }

        notation::serde_as_text!($name);
    };
}

spelled! {
    /// What a key signs.
    Purpose {
        /// A server's messages in TLS 1.2 and 1.3.
        TlsServer = "tls-server",
        /// A client's message in TLS 1.3. In 1.2 a client signs a transcript, which is anything.
        TlsClient = "tls-client",
        /// A TLS 1.2 server's message, and only for a session that the keyserver holds.
        Sessions = "sessions",
        Any = "any",
    }
}

spelled! {
    /// The keys that a keyserver can make.
    KeyType {
        P256 = "p256",
        P384 = "p384",
        Ed25519 = "ed25519",
        Rsa2048 = "rsa2048",
        Rsa3072 = "rsa3072",
        Rsa4096 = "rsa4096",
    }
}

impl Default for Rules {
    fn default() -> Self {
        let purposes = vec![Purpose::TlsServer];
        Self { callers: Vec::new(), purposes, heirs: true, device: None, edges: None }
    }
}

impl fmt::Debug for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pass").field("of", &self.of).finish_non_exhaustive()
    }
}
