//! Secrets kept on the host's disk under a platform's sealing key.
//!
//! That key changes with every build, so a seal is only a shortcut: set an unreadable one aside.

use notation::{Format, FormatError};
use secret::{Key, Secret};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnsealError {
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error("it was sealed by another build or machine, or changed since")]
    Foreign,
}

const FORMAT: Format = Format::new("sealed secret", 1);
const LABEL: &str = "phoenix seal 1";

/// `purpose` keeps the host from passing one sealed file off as another.
pub fn seal(key: &Key, purpose: &str, plaintext: &[u8]) -> Vec<u8> {
    let ciphertext = key.derive(LABEL, &[]).encrypt(purpose.as_bytes(), plaintext);
    [&[FORMAT.version()], &ciphertext[..]].concat()
}

pub fn unseal(key: &Key, purpose: &str, sealed: &[u8]) -> Result<Secret, UnsealError> {
    let ciphertext = FORMAT.body(sealed)?;
    key.derive(LABEL, &[]).decrypt(purpose.as_bytes(), ciphertext).map_err(|_| UnsealError::Foreign)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seal_opens_only_whole_with_its_key_and_purpose() {
        let key = Key::generate();
        let sealed = seal(&key, "store", b"secret");
        assert_eq!(unseal(&key, "store", &sealed).unwrap().expose(), b"secret");
        assert_eq!(unseal(&key, "other", &sealed), Err(UnsealError::Foreign));
        assert_eq!(unseal(&Key::generate(), "store", &sealed), Err(UnsealError::Foreign));
        for at in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[at] ^= 1;
            assert!(unseal(&key, "store", &changed).is_err());
            assert!(unseal(&key, "store", &sealed[..at]).is_err());
        }
    }
}
