//! The secret type, and where randomness comes from.

use std::fmt;

use zeroize::Zeroizing;

/// Bytes that are wiped on drop, hidden from `Debug` and compared in constant time.
///
/// There is no `Serialize`: a field that must travel says `#[serde(with = "secret::exposed")]`.
#[derive(Clone)]
pub struct Secret(Zeroizing<Vec<u8>>);

impl Secret {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self(Zeroizing::new(bytes))
    }

    pub fn expose(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<Secret> for Secret {
    fn as_ref(&self) -> &Secret {
        self
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        aws_lc_rs::constant_time::verify_slices_are_equal(&self.0, &other.0).is_ok()
    }
}

impl Eq for Secret {}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Serializes a [`Secret`], [`Key`](crate::Key) or [`TlsKey`](crate::TlsKey), on purpose.
pub mod exposed {
    use serde::de::Error;
    use serde::{Deserializer, Serializer};

    use super::Secret;

    pub fn serialize<S: Serializer>(secret: &impl AsRef<Secret>, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(secret.as_ref().expose())
    }

    pub fn deserialize<'de, T: TryFrom<Secret>, D: Deserializer<'de>>(
        from: D,
    ) -> Result<T, D::Error> {
        let secret = Secret::new(serde_bytes::deserialize(from)?);
        T::try_from(secret).map_err(|_| D::Error::custom("a malformed secret"))
    }
}

/// Bytes from AWS-LC's generator, the only source of randomness in Phoenix.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    fill_random(&mut bytes);
    bytes
}

pub fn fill_random(bytes: &mut [u8]) {
    aws_lc_rs::rand::fill(bytes).expect("AWS-LC aborts rather than return weak bytes");
}
