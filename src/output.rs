//! Lines for people. A closed pipe or terminal must not stop a server, so nothing here fails.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

pub(crate) use notation::log;
use serde::Serialize;

use crate::failure::Failure;

/// One write to standard output, so that a reader never sees half of it.
pub(crate) fn print(text: impl Display) {
    let _ = io::stdout().write_all(format!("{text}\n").as_bytes());
}

pub(crate) fn print_json(report: &impl Serialize) -> Result<(), Failure> {
    print(serde_json::to_string(report)?);
    Ok(())
}

/// A word that a POSIX shell reads back as it is.
pub(crate) fn shell_word(word: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "/._-:=@%+,".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

pub(crate) fn shell_path(path: &Path) -> String {
    shell_word(&path.to_string_lossy())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_any_word_back_unchanged() {
        for word in ["/a/b.pem", "my state/it's $(id) `id` *", "[::1]:8443", ""] {
            let script = format!("printf %s. {}", shell_word(word));
            let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(output.stdout, format!("{word}.").as_bytes());
        }
    }
}
