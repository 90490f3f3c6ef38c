//! The envelope of everything that Phoenix stores or sends: a version byte, then CBOR.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// One kind of file, record or message.
///
/// Fields are stored by name, so a new field with a default needs no new version. Any other change
/// does, together with a migration from each released one.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    name: &'static str,
    version: u8,
}

/// Never holds any of the input, which may be secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error(
        "the {name} has format version {found}, but this build of Phoenix reads version {known}"
    )]
    Version { name: &'static str, found: u8, known: u8 },
    #[error("the {name} is damaged, or uses a feature that this build of Phoenix lacks")]
    Malformed { name: &'static str },
}

const MAX_DEPTH: usize = 32;

impl Format {
    /// `name` completes "the ... is damaged".
    pub const fn new(name: &'static str, version: u8) -> Self {
        Self { name, version }
    }

    pub const fn version(self) -> u8 {
        self.version
    }

    pub fn encode<T: Serialize + ?Sized>(self, value: &T) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(256);
        self.encode_into(value, &mut bytes);
        bytes
    }

    /// Appends to `bytes`.
    ///
    /// # Panics
    /// If `T` refuses to serialize, as a `PathBuf` that is not Unicode does; use `OsString`.
    pub fn encode_into<T: Serialize + ?Sized>(self, value: &T, bytes: &mut Vec<u8>) {
        bytes.push(self.version);
        ciborium::into_writer(value, bytes).expect("writing to memory cannot fail");
    }

    pub fn decode<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, FormatError> {
        let mut body = self.body(bytes)?;
        match ciborium::de::from_reader_with_recursion_limit(&mut body, MAX_DEPTH) {
            Ok(value) if body.is_empty() => Ok(value),
            _ => Err(FormatError::Malformed { name: self.name }),
        }
    }

    /// Checks the version byte and returns the rest, for a format whose body is not CBOR.
    pub fn body(self, bytes: &[u8]) -> Result<&[u8], FormatError> {
        let Self { name, version } = self;
        match bytes.split_first() {
            Some((&found, body)) if found == version => Ok(body),
            Some((&found, _)) => Err(FormatError::Version { name, found, known: version }),
            None => Err(FormatError::Malformed { name }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOTE: Format = Format::new("note", 1);

    #[test]
    fn the_first_byte_is_the_version() {
        assert_eq!(NOTE.encode("a"), b"\x01\x61a");
        assert_eq!(NOTE.decode(b"\x01\x61a"), Ok("a".to_owned()));
        assert_eq!(
            NOTE.decode::<String>(b"\x02\x61a").unwrap_err().to_string(),
            "the note has format version 2, but this build of Phoenix reads version 1"
        );
    }

    #[test]
    fn cut_padded_and_bottomless_input_is_refused() {
        let deep = [&[1][..], &[0x81; 100], &[0]].concat();
        for bytes in [&b""[..], b"\x01\x62a", b"\x01\x61ab", &deep] {
            let decoded = NOTE.decode::<ciborium::Value>(bytes);
            assert_eq!(decoded, Err(FormatError::Malformed { name: "note" }));
        }
    }
}
