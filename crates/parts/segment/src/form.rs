//! The three places where the shared state of a segment can be (Phoenix, section 5.1).

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Form {
    /// The memserver keeps the lock and the pages.
    VericryptBasic,
    /// The host keeps the lock and the encrypted pages, and the memserver their turn and tags.
    #[default]
    Vericrypt,
    /// The host keeps all but the key. It can put back older pages, and let two hold the lock.
    Crypt,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a form of segment; use vericrypt, vericrypt-basic or crypt")]
pub struct FormError(String);

impl Form {
    pub const ALL: [Self; 3] = [Self::VericryptBasic, Self::Vericrypt, Self::Crypt];

    const fn as_str(self) -> &'static str {
        match self {
            Self::VericryptBasic => "vericrypt-basic",
            Self::Vericrypt => "vericrypt",
            Self::Crypt => "crypt",
        }
    }
}

impl FromStr for Form {
    type Err = FormError;

    fn from_str(text: &str) -> Result<Self, FormError> {
        Self::ALL.into_iter().find(|it| it.as_str() == text).ok_or_else(|| FormError(text.into()))
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

notation::serde_as_text!(Form);
