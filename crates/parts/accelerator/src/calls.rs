//! What a keyserver asks of the driver. Nothing here needs the link to be private.

use std::time::Duration;

use channel::Call;
use notation::Size;
use secret::Digest;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub(crate) const FRAME_LIMIT: Size = Size::kib(16);
/// Long enough for the driver to restart and log in again.
pub(crate) const DEADLINE: Duration = Duration::from_secs(10);

/// Asks for the public half of the device's identity: an uncompressed point on P-256.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Identify;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Sign {
    pub(crate) key: std::sync::Arc<Wrapped>,
    pub(crate) method: Method,
    pub(crate) digest: ByteBuf,
}

/// Takes a key out of the device, by its [`name`](Wrapped::name).
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Forget(pub(crate) Digest);

/// A private key that only one device can read.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Wrapped {
    pub(crate) device: Digest,
    pub(crate) is_rsa: bool,
    /// The sender's half of the key agreement.
    pub(crate) throwaway: ByteBuf,
    /// PKCS#8, by RFC 5649.
    pub(crate) padded: ByteBuf,
    /// The same, filled up with zeros, by RFC 3394. Devices differ in which they take.
    pub(crate) filled: ByteBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Method {
    Ecdsa,
    Pkcs1(Hash),
    /// With a salt as long as the hash.
    Pss(Hash),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Hash {
    Sha256,
    Sha384,
    Sha512,
}

impl Wrapped {
    pub(crate) fn name(&self) -> Digest {
        Digest::of(&self.throwaway)
    }
}

impl Call for Identify {
    const METHOD: &'static str = "identify";
    const REPEATABLE: bool = true;
    type Reply = ByteBuf;
}

impl Call for Sign {
    const METHOD: &'static str = "sign";
    const REPEATABLE: bool = true;
    /// As PKCS#11 gives it.
    type Reply = ByteBuf;
}

impl Call for Forget {
    const METHOD: &'static str = "forget";
    type Reply = ();
}
