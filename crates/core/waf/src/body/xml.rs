//! XML as the text of its elements (`XML:/*`) and its attributes' values (`XML://@*`).
//!
//! Nothing is fetched and nothing is expanded. A document that declares anything of its own is
//! refused, since the origin would read text in it that the rules never saw.

use memchr::memmem;

use super::{Fault, Reader};
use crate::fields::Span;
use crate::variable::Source;

const MALFORMED: Fault = Fault::Malformed("the request body is not well-formed XML");
const DECLARES: Fault =
    Fault::Malformed("the XML body declares entities or other markup of its own");
const ENCODING: Fault = Fault::Malformed("the XML body is not in UTF-8, UTF-16, ASCII or Latin-1");

impl Reader<'_> {
    pub(super) fn xml(&mut self, body: &[u8]) -> Result<(), Fault> {
        let document = decode(body)?;
        let mut text = String::new();
        let read = self.elements(&document, &mut text);
        if read.is_ok() || !text.is_empty() {
            self.fields.set(Source::XmlText, text.as_bytes());
        }
        read
    }

    fn elements(&mut self, mut rest: &str, text: &mut String) -> Result<(), Fault> {
        let mut open: Vec<&str> = Vec::new();
        let mut has_root = false;
        while let Some((characters, markup)) = rest.split_once('<') {
            if !open.is_empty() {
                unescape(characters, text).ok_or(MALFORMED)?;
            } else if !characters.trim_ascii().is_empty() {
                return Err(MALFORMED);
            }
            let until = |inside, end| str::split_once(inside, end).ok_or(MALFORMED);
            rest = if let Some(comment) = markup.strip_prefix("!--") {
                until(comment, "--")?.1.strip_prefix('>').ok_or(MALFORMED)?
            } else if let Some(instruction) = markup.strip_prefix('?') {
                until(instruction, "?>")?.1
            } else if let Some(section) =
                markup.strip_prefix("![CDATA[").filter(|_| !open.is_empty())
            {
                let (characters, after) = until(section, "]]>")?;
                text.push_str(characters);
                after
            } else if let Some(doctype) = markup.strip_prefix("!DOCTYPE").filter(|_| !has_root) {
                after_doctype(doctype)?
            } else if let Some(closing) = markup.strip_prefix('/') {
                let (name, after) = until(closing, ">")?;
                (open.pop() == Some(name.trim_ascii_end())).then_some(after).ok_or(MALFORMED)?
            } else if has_root && open.is_empty() {
                return Err(MALFORMED);
            } else if open.len() >= self.settings.depth_limit {
                return Err(Fault::TooDeep);
            } else {
                has_root = true;
                self.start_tag(markup, &mut open).ok_or(MALFORMED)?
            };
        }
        if has_root && open.is_empty() && rest.trim_ascii().is_empty() {
            Ok(())
        } else {
            Err(MALFORMED)
        }
    }

    fn start_tag<'a>(&mut self, tag: &'a str, open: &mut Vec<&'a str>) -> Option<&'a str> {
        let (element, mut rest) = name(tag)?;
        let mut value = String::new();
        loop {
            rest = rest.trim_ascii_start();
            if let Some(after) = rest.strip_prefix("/>") {
                return Some(after);
            }
            if let Some(after) = rest.strip_prefix('>') {
                open.push(element);
                return Some(after);
            }
            let (attribute, after) = name(rest)?;
            let after = after.trim_ascii_start().strip_prefix('=')?.trim_ascii_start();
            let quote = after.chars().next().filter(|c| matches!(c, '"' | '\''))?;
            let written;
            (written, rest) =
                after[1..].split_once(quote).filter(|(written, _)| !written.contains('<'))?;
            value.clear();
            unescape(&written.replace(['\t', '\n'], " "), &mut value)?;
            if attribute != "xmlns" && !attribute.starts_with("xmlns:") {
                let value = self.fields.store(value.as_bytes());
                self.fields.add(Source::XmlAttributes, Span::default(), value);
            }
        }
    }
}

/// The document in UTF-8, with each line ended by a line feed (XML 1.0, section 2.11).
fn decode(body: &[u8]) -> Result<String, Fault> {
    let utf16 = |body: &[u8], unit: fn([u8; 2]) -> u16| {
        char::decode_utf16(body.as_chunks().0.iter().copied().map(unit))
            .collect::<Result<String, _>>()
            .ok()
    };
    let body = body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body);
    let declaration = body.starts_with(b"<?xml").then(|| memmem::find(body, b"?>")).flatten();
    let declaration =
        String::from_utf8_lossy(&body[..declaration.unwrap_or(0)]).to_ascii_lowercase();
    let encoding =
        declaration.split_once("encoding").and_then(|(_, rest)| rest.split(['"', '\'']).nth(1));
    let text = match (body, encoding) {
        ([0xff, 0xfe, body @ ..], _) => utf16(body, u16::from_le_bytes),
        ([0xfe, 0xff, body @ ..], _) => utf16(body, u16::from_be_bytes),
        (_, None | Some("utf-8" | "utf8" | "us-ascii")) => String::from_utf8(body.into()).ok(),
        (_, Some("iso-8859-1" | "iso-8859-15" | "latin1" | "windows-1252")) => {
            Some(body.iter().copied().map(char::from).collect())
        }
        _ => None,
    };
    let text = text.ok_or(ENCODING)?;
    if !text.chars().all(is_allowed) {
        return Err(MALFORMED);
    }
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}

fn after_doctype(text: &str) -> Result<&str, Fault> {
    let mut quote = None;
    for (at, character) in text.char_indices() {
        match (quote, character) {
            (None, '>') => return Ok(&text[at + 1..]),
            (None, '[') => return Err(DECLARES),
            (None, '"' | '\'') => quote = Some(character),
            _ => quote = quote.filter(|quote| *quote != character),
        }
    }
    Err(MALFORMED)
}

fn name(text: &str) -> Option<(&str, &str)> {
    let end =
        text.find(|c: char| c.is_ascii() && !c.is_ascii_alphanumeric() && !"_:-.".contains(c))?;
    (end > 0 && !text.starts_with(|c: char| c.is_ascii_digit() || "-.".contains(c)))
        .then(|| text.split_at(end))
}

fn unescape(mut rest: &str, out: &mut String) -> Option<()> {
    while let Some((plain, reference)) = rest.split_once('&') {
        out.push_str(plain);
        let name;
        (name, rest) = reference.split_once(';')?;
        out.push(match name {
            "lt" => '<',
            "gt" => '>',
            "amp" => '&',
            "quot" => '"',
            "apos" => '\'',
            _ => {
                let number = name.strip_prefix('#')?;
                let code = number
                    .strip_prefix('x')
                    .map_or_else(|| number.parse(), |hex| u32::from_str_radix(hex, 16));
                char::from_u32(code.ok()?).filter(|character| is_allowed(*character))?
            }
        });
    }
    out.push_str(rest);
    Some(())
}

/// XML 1.0, section 2.2.
fn is_allowed(character: char) -> bool {
    matches!(character, '\t' | '\n' | '\r' | ' '..='\u{fffd}' | '\u{10000}'..)
}
