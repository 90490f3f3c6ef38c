//! PEM as it is really saved: in any encoding, indented, with text around the blocks, or with no
//! line break between them.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use zeroize::Zeroizing;

use crate::Secret;

#[derive(Debug)]
pub struct Block {
    pub label: String,
    pub content: Content,
}

#[derive(Debug)]
pub enum Content {
    Der(Secret),
    /// It has OpenSSL's `Proc-Type: 4,ENCRYPTED` header.
    Encrypted,
    Damaged,
}

/// The blocks in a file, in order. A DER file has none.
pub fn blocks(file: &[u8]) -> Vec<Block> {
    let text = Zeroizing::new(notation::decode_text(file));
    let block = |section: &str| {
        let (label, rest) = section.split_once("-----").unwrap_or((section, ""));
        let content = match rest.split_once("-----END ") {
            Some((body, _)) if body.contains("4,ENCRYPTED") => Content::Encrypted,
            Some((body, _)) => decode(body).map_or(Content::Damaged, Content::Der),
            None => Content::Damaged,
        };
        Block { label: label.chars().take(40).collect(), content }
    };
    text.split("-----BEGIN ").skip(1).map(block).collect()
}

fn decode(body: &str) -> Option<Secret> {
    let mut digits = Zeroizing::new(String::with_capacity(body.len()));
    digits.extend(body.chars().filter(|&c| !c.is_whitespace() && c != '='));
    STANDARD_NO_PAD.decode(digits.as_bytes()).ok().map(Secret::new)
}

/// One block, in lines of 64 characters (RFC 7468, 2).
pub fn encode(label: &str, der: &[u8]) -> String {
    let line = |chunk| base64::engine::general_purpose::STANDARD.encode(chunk) + "\n";
    let body: String = der.chunks(48).map(line).collect();
    format!("-----BEGIN {label}-----\n{body}-----END {label}-----\n")
}
