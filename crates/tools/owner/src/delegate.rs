//! A key that can only purge, in a form that fits a CI system's secret store.

use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use notation::{Format, FormatError};
use secret::{Key, Secret, Signer};
use serde::{Deserialize, Serialize};

use crate::Contact;

/// It carries the provisioner's address and policy, so its holder needs no state folder.
#[derive(Debug, Serialize, Deserialize)]
pub struct PurgeKey {
    #[serde(with = "secret::exposed")]
    seed: Key,
    pub contact: Contact,
}

#[derive(Debug, thiserror::Error)]
pub enum PurgeKeyError {
    #[error("it is not a whole purge key, as `phoenix owner delegate` prints one")]
    NotOne,
    #[error(transparent)]
    Format(#[from] FormatError),
}

const FORMAT: Format = Format::new("purge key", 1);
/// Lets secret scanners recognise one.
const PREFIX: &str = "phoenix-purge-";

impl PurgeKey {
    pub fn generate(contact: Contact) -> Self {
        Self { seed: Key::generate(), contact }
    }

    pub fn signer(&self) -> Signer {
        Signer::from_seed(&self.seed)
    }

    /// One line, which holds the secret.
    pub fn expose(&self) -> String {
        PREFIX.to_owned() + &URL_SAFE_NO_PAD.encode(Secret::new(FORMAT.encode(self)).expose())
    }
}

impl FromStr for PurgeKey {
    type Err = PurgeKeyError;

    /// White space does not count, since mail and terminals fold long lines.
    fn from_str(text: &str) -> Result<Self, PurgeKeyError> {
        let text: String = text.split_whitespace().collect();
        let bytes =
            text.strip_prefix(PREFIX).and_then(|digits| URL_SAFE_NO_PAD.decode(digits).ok());
        Ok(FORMAT.decode(Secret::new(bytes.ok_or(PurgeKeyError::NotOne)?).expose())?)
    }
}
