//! What the firewall tells the edge and the owner.

use std::fmt::Write;

use serde::Serialize;

const MAX_EXCERPT: usize = 256;

/// The response to send in place of the origin's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    pub status: u16,
    /// For a redirect. It is safe in a header.
    pub location: Option<String>,
    /// Which limit was passed, in words that the visitor may see. `None` if a rule decided.
    pub reason: Option<&'static str>,
}

/// A rule that matched, or a limit that was passed. Its text has no control characters, and is cut
/// after 256 bytes. It holds request data, so it is for the owner alone.
#[derive(Clone, PartialEq, Eq, Serialize)]
#[cfg_attr(test, derive(Debug))]
#[allow(missing_debug_implementations, reason = "request data must not reach the host's log")]
pub struct Match {
    /// `None` for a limit.
    pub rule: Option<u32>,
    pub phase: u8,
    /// False for a `nolog` rule, which is reported only when it blocks.
    #[serde(skip)]
    pub logged: bool,
    pub blocked: bool,
    /// What the rule's first link matched, such as `ARGS:q`.
    pub variables: Vec<String>,
    /// The first of those, as the operator saw it.
    pub value: String,
    pub message: String,
    pub data: String,
    pub severity: Option<&'static str>,
    pub tags: Vec<String>,
    /// The rule's file and line.
    pub place: Option<String>,
}

impl Match {
    pub fn of_limit(phase: u8, reason: &str, blocked: bool) -> Self {
        Self {
            rule: None,
            phase,
            logged: true,
            blocked,
            variables: Vec::new(),
            value: String::new(),
            message: reason.into(),
            data: String::new(),
            severity: None,
            tags: Vec::new(),
            place: None,
        }
    }
}

pub(crate) fn excerpt(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes[..bytes.len().min(MAX_EXCERPT)].utf8_chunks() {
        text.push_str(&notation::printable(chunk.valid()));
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text + if bytes.len() > MAX_EXCERPT { "…" } else { "" }
}

/// A macro may have put the visitor's bytes in it.
pub(crate) fn location(bytes: &[u8]) -> String {
    bytes.iter().take(8192).fold(String::new(), |mut text, &byte| {
        if byte.is_ascii_graphic() {
            text.push(byte.into());
        } else {
            let _ = write!(text, "%{byte:02X}");
        }
        text
    })
}
