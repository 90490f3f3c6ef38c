//! JSON (RFC 8259) as arguments named as ModSecurity 3 names them: `json.items.array_0.price`.
//!
//! A general parser would not do: rules must see each number as it was written and each of two
//! equal keys, at any depth that the owner allows.

use std::io::Write;

use super::{Fault, Reader};
use crate::variable::Source;

const MALFORMED: Fault = Fault::Malformed("the request body is not valid JSON");
/// Each name repeats the keys above it, so names could take far more room than the body does.
const NAME_BYTES: usize = 1 << 20;
const NAME_BYTES_A_BYTE: usize = 8;

struct Container {
    /// How much of the current name is the container's own.
    name_length: usize,
    is_array: bool,
    members: usize,
}

impl Reader<'_> {
    pub(super) fn json(&mut self, body: &[u8]) -> Result<(), Fault> {
        let mut rest = body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body);
        let mut open: Vec<Container> = Vec::new();
        let mut name = b"json".to_vec();
        let mut name_bytes = NAME_BYTES + NAME_BYTES_A_BYTE * body.len();
        loop {
            let is_array = eat(&mut rest, b'[');
            if is_array || eat(&mut rest, b'{') {
                if open.len() >= self.settings.depth_limit {
                    return Err(Fault::TooDeep);
                }
                open.push(Container { name_length: name.len(), is_array, members: 0 });
            } else {
                name_bytes = name_bytes.checked_sub(name.len()).ok_or(Fault::TooManyArguments)?;
                let mut read = None;
                let value = self.fields.write(|out| read = scalar(&mut rest, out));
                read.ok_or(MALFORMED)?;
                let name = self.fields.store(&name);
                self.argument(Source::BodyArguments, name, value)?;
            }
            while open
                .pop_if(|top| eat(&mut rest, if top.is_array { b']' } else { b'}' }))
                .is_some()
            {}
            let Some(container) = open.last_mut() else {
                let is_whole = rest.trim_ascii().is_empty() && str::from_utf8(body).is_ok();
                return if is_whole { Ok(()) } else { Err(MALFORMED) };
            };
            container.next_member(&mut rest, &mut name).ok_or(MALFORMED)?;
        }
    }
}

impl Container {
    fn next_member(&mut self, rest: &mut &[u8], name: &mut Vec<u8>) -> Option<()> {
        (self.members == 0 || eat(rest, b',')).then_some(())?;
        name.truncate(self.name_length);
        name.push(b'.');
        self.members += 1;
        if self.is_array {
            return write!(name, "array_{}", self.members - 1).ok();
        }
        eat(rest, b'"').then(|| string(rest, name))??;
        eat(rest, b':').then_some(())
    }
}

fn eat(rest: &mut &[u8], byte: u8) -> bool {
    *rest = rest.trim_ascii_start();
    rest.strip_prefix(&[byte]).map(|after| *rest = after).is_some()
}

fn scalar(rest: &mut &[u8], out: &mut Vec<u8>) -> Option<()> {
    if eat(rest, b'"') {
        return string(rest, out);
    }
    let length =
        rest.iter().take_while(|b| b.is_ascii_alphanumeric() || b"+-.".contains(b)).count();
    match rest.split_off(..length)? {
        b"null" => {}
        word if matches!(word, b"true" | b"false") || is_number(word) => out.extend(word),
        _ => return None,
    }
    Some(())
}

fn is_number(word: &[u8]) -> bool {
    fn digits(text: &[u8]) -> Option<&[u8]> {
        let count = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then(|| &text[count..])
    }
    let word = word.strip_prefix(b"-").unwrap_or(word);
    let rest = word.strip_prefix(b"0").or_else(|| digits(word));
    let rest = rest.and_then(|rest| rest.strip_prefix(b".").map_or(Some(rest), digits));
    match rest {
        Some([b'e' | b'E', b'+' | b'-', exponent @ ..] | [b'e' | b'E', exponent @ ..]) => {
            digits(exponent).is_some_and(<[u8]>::is_empty)
        }
        rest => rest.is_some_and(<[u8]>::is_empty),
    }
}

/// Reads what follows the opening quote.
fn string(rest: &mut &[u8], out: &mut Vec<u8>) -> Option<()> {
    loop {
        let plain = rest.iter().position(|byte| matches!(byte, b'"' | b'\\' | 0..0x20))?;
        out.extend(rest.split_off(..plain)?);
        match rest.split_off_first()? {
            b'"' => return Some(()),
            b'\\' => {}
            _ => return None,
        }
        let character = match rest.split_off_first()? {
            byte @ (b'"' | b'\\' | b'/') => char::from(*byte),
            b'b' => '\x08',
            b'f' => '\x0c',
            b'n' => '\n',
            b'r' => '\r',
            b't' => '\t',
            b'u' => {
                let first = unit(rest.split_off(..4)?)?;
                let second = rest.strip_prefix(b"\\u").and_then(unit);
                let character = char::decode_utf16([first, second.unwrap_or(0)]).next()?;
                // Browsers do send half a pair, when a text was cut in the middle of an emoji.
                let character = character.unwrap_or('?');
                if character.len_utf16() == 2 {
                    *rest = &rest[6..];
                }
                character
            }
            _ => return None,
        };
        out.extend(character.encode_utf8(&mut [0; 4]).bytes());
    }
}

fn unit(text: &[u8]) -> Option<u16> {
    let mut bytes = [0; 2];
    hex::decode_to_slice(text.get(..4)?, &mut bytes).ok().map(|()| u16::from_be_bytes(bytes))
}
