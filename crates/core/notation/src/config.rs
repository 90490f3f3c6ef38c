//! TOML files that users write, and errors that point into them.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::{Size, decode_text, file, mismatch, nearest, printable};

/// The text of a config file, kept so that later checks can still name a line.
#[derive(Clone)]
pub struct ConfigFile {
    path: PathBuf,
    text: String,
}

/// Shown as `file:line: cause`. The line itself is left out, because it may hold a secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError {
    pub path: PathBuf,
    pub line: Option<usize>,
    pub cause: String,
}

const MAX_SIZE: Size = Size::mib(64);

impl ConfigFile {
    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        let bytes = file::read(path, MAX_SIZE)
            .map_err(|error| ConfigError::in_file(path, format!("cannot read it: {error}")))?;
        Ok(Self::new(path, &bytes))
    }

    pub fn new(path: &Path, bytes: &[u8]) -> Self {
        Self { path: path.to_owned(), text: decode_text(bytes) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Give `T` `deny_unknown_fields`: an unknown key then gets a suggestion.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, ConfigError> {
        toml::from_str(&self.text).map_err(|error| match error.span() {
            Some(span) => {
                let hint = self.typography_hint(span.start);
                let cause = explain(error.message(), self.key_before(span.start));
                self.error(span, cause + hint)
            }
            None => ConfigError::in_file(&self.path, explain(error.message(), None)),
        })
    }

    /// An error at the span of a [`Spanned`](crate::Spanned) value.
    pub fn error(&self, span: Range<usize>, cause: impl fmt::Display) -> ConfigError {
        let line = self.text.bytes().take(span.start).filter(|&b| b == b'\n').count() + 1;
        ConfigError { line: Some(line), ..ConfigError::in_file(&self.path, cause) }
    }

    /// A path in a file is relative to that file.
    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(path)
    }

    /// The bare key of the value that starts at `at`. An item of a list has none.
    fn key_before(&self, at: usize) -> Option<&str> {
        let before = self.text.get(..at)?.trim_end_matches([' ', '\t']).strip_suffix('=')?;
        let ends_key = |c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '-';
        before.trim_end().rsplit(ends_key).next().filter(|key| !key.is_empty())
    }

    /// Characters that come from a word processor or a web page look right and are not.
    fn typography_hint(&self, at: usize) -> &'static str {
        let start = self.text.get(..at).and_then(|text| text.rfind('\n')).map_or(0, |end| end + 1);
        let line = self.text[start..].lines().next().unwrap_or_default();
        if line.contains(['“', '”', '‘', '’']) {
            "; this line has curly quotes, and TOML needs straight ones"
        } else if line.contains(['\u{a0}', '\u{200b}', '\u{202f}']) {
            "; this line has a no-break or zero-width space, and TOML needs a plain one"
        } else {
            ""
        }
    }
}

/// Turns serde's words into the user's, and adds the nearest key.
fn explain(message: &str, key: Option<&str>) -> String {
    let message = message.trim();
    if let Some(cause) = mismatch::explain(message, key) {
        return cause;
    }
    let kinds = [("unknown field `", "key"), ("unknown variant `", "value")];
    let unknown = kinds.iter().find_map(|(start, kind)| Some((message.strip_prefix(start)?, kind)));
    let Some((rest, kind)) = unknown else {
        return message.replace("missing field", "missing key");
    };
    let mut quoted = rest.split('`').step_by(2).filter(|word| !word.is_empty());
    let word = quoted.next().unwrap_or_default();
    let known: Vec<&str> = quoted.collect();
    match nearest(word, known.iter().copied()) {
        Some(meant) => format!("unknown {kind} `{word}`; did you mean `{meant}`?"),
        None => format!("unknown {kind} `{word}`; the {kind}s here are {}", known.join(", ")),
    }
}

impl fmt::Debug for ConfigFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConfigFile").field("path", &self.path).finish_non_exhaustive()
    }
}

impl ConfigError {
    /// An error about a file as a whole.
    pub fn in_file(path: &Path, cause: impl fmt::Display) -> Self {
        Self { path: path.to_owned(), line: None, cause: cause.to_string() }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.path.to_string_lossy()))?;
        if let Some(line) = self.line {
            write!(f, ":{line}")?;
        }
        write!(f, ": {}", printable(&self.cause))
    }
}

impl std::error::Error for ConfigError {}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::List;

    #[derive(Debug, PartialEq, serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Sample {
        memory: List<Size>,
        workers: Option<u8>,
    }

    fn parse(text: &str) -> Result<Sample, String> {
        ConfigFile::new(Path::new("a.toml"), text.as_bytes()).parse().map_err(|e| e.to_string())
    }

    #[test]
    fn one_value_reads_as_a_list_of_one() {
        assert_eq!(parse("\u{feff}memory = '1k'\r\n"), parse("memory = [1024]"));
        assert_eq!(*parse("memory = 1024").unwrap().memory, [Size::kib(1)]);
    }

    #[test]
    fn errors_name_the_file_the_line_and_the_cause() {
        for (text, start) in [
            ("\nmemroy = 1", "a.toml:2: unknown key `memroy`; did you mean `memory`?"),
            ("x = 1", "a.toml:1: unknown key `x`; the keys here are memory, workers"),
            ("\n\nmemory = 'lots'", "a.toml:3: \"lots\" is not a size"),
            ("workers = 1", "a.toml:1: missing key `memory`"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.starts_with(start), "{error}");
        }
        assert!(parse("memory = “1k”").unwrap_err().contains("curly quotes"));
    }

    #[test]
    fn a_value_of_the_wrong_kind_is_described_in_plain_words_and_not_repeated() {
        let workers = "`workers` must be a whole number from 0 to 255";
        let size = "must be a size such as \"256MiB\"";
        for (text, cause) in [
            ("workers = 'secret, expected x'", format!("{workers}, not text in quotes")),
            ("workers=2.5", format!("{workers}, not a number with a point")),
            ("workers = [2]", format!("{workers}, not a list")),
            ("workers = 256", workers.into()),
            ("memory = [true]", format!("this value {size}, not true or false")),
        ] {
            assert_eq!(parse(text), Err(format!("a.toml:1: {cause}")));
        }
    }
}
