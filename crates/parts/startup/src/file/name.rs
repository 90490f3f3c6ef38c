//! The name of a conclave, a member, a volume or a secret.

use std::fmt;
use std::ops::Deref;
use std::str::FromStr;

/// Safe as the name of a file, and in a log.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(String);

#[derive(Debug, thiserror::Error)]
#[error(
    "a name has 1 to {LONGEST} letters, digits, `_`, `-` and `.`, and does not start with `.` or `-`"
)]
pub struct NameError;

const LONGEST: usize = 64;

impl FromStr for Name {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let plain = text.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-.".contains(&b));
        let fits = (1..=LONGEST).contains(&text.len()) && !text.starts_with(['.', '-']);
        if plain && fits { Ok(Self(text.to_owned())) } else { Err(NameError) }
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl AsRef<std::path::Path> for Name {
    fn as_ref(&self) -> &std::path::Path {
        self.0.as_ref()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

notation::serde_as_text!(Name);
