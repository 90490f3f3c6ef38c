//! An origin's `health` key.

use std::fmt;
use std::time::Duration;

use notation::Period;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Written as a path alone, or as a table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct Health {
    pub path: String,
    #[serde(default = "five_seconds")]
    pub interval: Period,
    #[serde(default = "five_seconds")]
    pub timeout: Period,
}

/// Owners are not trusted, and must not be able to keep a worker busy with checks.
const SHORTEST: Duration = Duration::from_millis(100);
const MAX_PATH: usize = 2048;

fn five_seconds() -> Period {
    Period::seconds(5)
}

impl Health {
    fn checked<E: Error>(self) -> Result<Self, E> {
        let fits =
            |byte: u8| byte.is_ascii_alphanumeric() || b"/?%-._~!$&'()*+,;=:@".contains(&byte);
        if !self.path.starts_with('/') || self.path.len() > MAX_PATH || !self.path.bytes().all(fits)
        {
            return Err(E::custom(format_args!(
                "a health check's path starts with /, is percent-encoded, and has at most {MAX_PATH} bytes"
            )));
        }
        if self.interval.0.min(self.timeout.0) < SHORTEST {
            return Err(E::custom("a health check's interval and timeout are at least 100ms"));
        }
        Ok(self)
    }
}

impl Serialize for Health {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        Health::serialize(self, to)
    }
}

impl<'de> Deserialize<'de> for Health {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct PathOrTable;

        impl<'de> Visitor<'de> for PathOrTable {
            type Value = Health;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a path, or a table with `path`")
            }

            fn visit_str<E: Error>(self, path: &str) -> Result<Health, E> {
                Health { path: path.into(), interval: five_seconds(), timeout: five_seconds() }
                    .checked()
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Health, A::Error> {
                Health::deserialize(MapAccessDeserializer::new(table))?.checked()
            }
        }

        from.deserialize_any(PathOrTable)
    }
}
