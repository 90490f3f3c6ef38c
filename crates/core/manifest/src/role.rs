//! The kinds of member.

use std::fmt;
use std::str::FromStr;

/// Evidence and sealing keys depend on each role's name, so none may ever change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    Keyserver,
    Edge,
    Provisioner,
    Fsserver,
    /// Carries the calls of `phoenix volume` to the fsserver.
    Fsclient,
    Memserver,
    Shield,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a role")]
pub struct RoleError(String);

impl Role {
    pub const ALL: [Self; 7] = [
        Self::Keyserver,
        Self::Edge,
        Self::Provisioner,
        Self::Fsserver,
        Self::Fsclient,
        Self::Memserver,
        Self::Shield,
    ];

    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Keyserver => "keyserver",
            Self::Edge => "edge",
            Self::Provisioner => "provisioner",
            Self::Fsserver => "fsserver",
            Self::Fsclient => "fsclient",
            Self::Memserver => "memserver",
            Self::Shield => "shield",
        }
    }
}

impl FromStr for Role {
    type Err = RoleError;

    fn from_str(text: &str) -> Result<Self, RoleError> {
        let role = Self::ALL.into_iter().find(|role| role.as_str() == text);
        role.ok_or_else(|| RoleError(text.to_owned()))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

notation::serde_as_text!(Role);
