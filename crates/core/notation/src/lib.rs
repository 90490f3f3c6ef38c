//! How Phoenix spells things: sizes, durations and domains, the files that users write, the lines
//! of its log, and the version byte in front of everything that it stores or sends.
//!
//! Start at [`ConfigFile`] for what users write and at [`Format`] for what Phoenix writes.

mod config;
mod domain;
pub mod file;
mod format;
mod list;
mod log;
mod mismatch;
mod quantity;
pub mod resolver;
mod text;
mod url;

pub use config::{ConfigError, ConfigFile};
pub use domain::{Domain, DomainError};
pub use format::{Format, FormatError};
pub use list::List;
pub use log::log;
pub use quantity::{Period, QuantityError, Size};
pub use text::{decode_text, nearest, printable};
pub use toml::Spanned;
pub use url::{percent_decoded, percent_encoded, wildcard};

#[doc(hidden)]
pub use serde as __serde;

/// Implements `Serialize` and `Deserialize` through a type's `Display` and `FromStr`.
#[macro_export]
macro_rules! serde_as_text {
    ($type:ty) => {
        impl $crate::__serde::Serialize for $type {
            fn serialize<S: $crate::__serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }

        impl<'de> $crate::__serde::Deserialize<'de> for $type {
            fn deserialize<D: $crate::__serde::Deserializer<'de>>(
                from: D,
            ) -> Result<Self, D::Error> {
                let text = <String as $crate::__serde::Deserialize>::deserialize(from)?;
                text.parse().map_err($crate::__serde::de::Error::custom)
            }
        }
    };
}
