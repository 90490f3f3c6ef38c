//! The `t:` transformations. Each is linear in its input.

mod decode;

use aws_lc_rs::digest;
use base64::Engine;

pub(crate) use self::decode::{UnicodeMap, hex_pair, percent};
use crate::byteset::ByteSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Transform {
    Base64Decode,
    Base64DecodeExt,
    Base64Encode,
    CmdLine,
    CompressWhitespace,
    CssDecode,
    EscapeSeqDecode,
    HexDecode,
    HexEncode,
    HtmlEntityDecode,
    JsDecode,
    Length,
    Lowercase,
    NormalizePath,
    NormalizePathWin,
    ParityZero7Bit,
    RemoveComments,
    RemoveCommentsChar,
    RemoveNulls,
    RemoveWhitespace,
    ReplaceComments,
    ReplaceNulls,
    Sha1,
    SqlHexDecode,
    Trim,
    TrimLeft,
    TrimRight,
    Uppercase,
    UrlDecode,
    UrlDecodeUni,
    UrlEncode,
    Utf8ToUnicode,
}

pub(crate) const TRANSFORMS: &[(&str, Transform)] = &[
    ("base64Decode", Transform::Base64Decode),
    ("base64DecodeExt", Transform::Base64DecodeExt),
    ("base64Encode", Transform::Base64Encode),
    ("cmdLine", Transform::CmdLine),
    ("compressWhitespace", Transform::CompressWhitespace),
    ("cssDecode", Transform::CssDecode),
    ("escapeSeqDecode", Transform::EscapeSeqDecode),
    ("hexDecode", Transform::HexDecode),
    ("hexEncode", Transform::HexEncode),
    ("htmlEntityDecode", Transform::HtmlEntityDecode),
    ("jsDecode", Transform::JsDecode),
    ("length", Transform::Length),
    ("lowercase", Transform::Lowercase),
    ("normalisePath", Transform::NormalizePath),
    ("normalisePathWin", Transform::NormalizePathWin),
    ("normalizePath", Transform::NormalizePath),
    ("normalizePathWin", Transform::NormalizePathWin),
    ("parityZero7bit", Transform::ParityZero7Bit),
    ("removeComments", Transform::RemoveComments),
    ("removeCommentsChar", Transform::RemoveCommentsChar),
    ("removeNulls", Transform::RemoveNulls),
    ("removeWhitespace", Transform::RemoveWhitespace),
    ("replaceComments", Transform::ReplaceComments),
    ("replaceNulls", Transform::ReplaceNulls),
    ("sha1", Transform::Sha1),
    ("sqlHexDecode", Transform::SqlHexDecode),
    ("trim", Transform::Trim),
    ("trimLeft", Transform::TrimLeft),
    ("trimRight", Transform::TrimRight),
    ("uppercase", Transform::Uppercase),
    ("urlDecode", Transform::UrlDecode),
    ("urlDecodeUni", Transform::UrlDecodeUni),
    ("urlEncode", Transform::UrlEncode),
    ("utf8toUnicode", Transform::Utf8ToUnicode),
];

/// White space, and both bytes of a no-break space in UTF-8.
const BLANK: ByteSet = ByteSet::SPACE.with(ByteSet::of(b"\xc2\xa0"));
const SHELL_QUOTE: ByteSet = ByteSet::of(b"\"'\\^");
const SHELL_SPACE: ByteSet = ByteSet::of(b" ,;\t\r\n");

impl Transform {
    /// False only if a value made of these bytes is sure to stay as it is.
    #[inline]
    pub(crate) fn may_change(self, bytes: &ByteSet) -> bool {
        bytes.meets(&match self {
            Self::CmdLine => const { SHELL_QUOTE.with(SHELL_SPACE).with(ByteSet::UPPER) },
            Self::CompressWhitespace | Self::Trim | Self::TrimLeft | Self::TrimRight => {
                ByteSet::SPACE
            }
            Self::CssDecode | Self::EscapeSeqDecode | Self::JsDecode => {
                const { ByteSet::of(b"\\") }
            }
            Self::HtmlEntityDecode => const { ByteSet::of(b"&") },
            Self::Lowercase => ByteSet::UPPER,
            Self::NormalizePath | Self::NormalizePathWin => const { ByteSet::of(b"./\\") },
            Self::RemoveComments | Self::RemoveCommentsChar => const { ByteSet::of(b"*-#") },
            Self::RemoveNulls | Self::ReplaceNulls => const { ByteSet::of(b"\0") },
            Self::RemoveWhitespace => BLANK,
            Self::ReplaceComments => const { ByteSet::of(b"*") },
            Self::UrlDecode | Self::UrlDecodeUni => const { ByteSet::of(b"%+") },
            Self::Utf8ToUnicode => const { ByteSet::HIGH.with(ByteSet::of(b"\0")) },
            _ => return true,
        })
    }

    /// Appends the result to `out`, which must be empty.
    pub(crate) fn apply(self, input: &[u8], map: &UnicodeMap, out: &mut Vec<u8>) {
        let bytes = input.iter().copied();
        out.reserve(input.len());
        match self {
            Self::Base64Decode => decode::base64_strictly(input, out),
            Self::Base64DecodeExt => decode::base64_forgivingly(input, out),
            Self::Base64Encode => {
                out.extend(base64::prelude::BASE64_STANDARD.encode(input).bytes())
            }
            Self::CmdLine => command_line(input, out),
            Self::CompressWhitespace => {
                out.extend(bytes.map(|byte| if ByteSet::SPACE.has(byte) { b' ' } else { byte }));
                out.dedup_by(|a, b| (*a, *b) == (b' ', b' '));
            }
            Self::CssDecode => decode::escapes(input, b'\\', out, decode::css),
            Self::EscapeSeqDecode => decode::escapes(input, b'\\', out, decode::c),
            Self::HexDecode => out.extend(input.chunks_exact(2).map(decode::loose_hex_pair)),
            Self::HexEncode => out.extend(hex::encode(input).bytes()),
            Self::HtmlEntityDecode => decode::escapes(input, b'&', out, decode::html),
            Self::JsDecode => decode::escapes(input, b'\\', out, decode::javascript),
            Self::Length => out.extend(input.len().to_string().bytes()),
            Self::Lowercase => out.extend(bytes.map(|byte| byte.to_ascii_lowercase())),
            Self::NormalizePath => normalize_path(input, out),
            Self::NormalizePathWin => {
                let forward: Vec<u8> = bytes.map(|b| if b == b'\\' { b'/' } else { b }).collect();
                normalize_path(&forward, out);
            }
            Self::ParityZero7Bit => out.extend(bytes.map(|byte| byte & 0x7f)),
            Self::RemoveComments => remove_comments(input, out),
            Self::RemoveCommentsChar => remove_comment_marks(input, out),
            Self::RemoveNulls => out.extend(bytes.filter(|byte| *byte != 0)),
            Self::RemoveWhitespace => out.extend(bytes.filter(|byte| !BLANK.has(*byte))),
            Self::ReplaceComments => decode::escapes(input, b'/', out, |rest, out| {
                let inside = rest.strip_prefix(b"*")?;
                out.push(b' ');
                Some(memchr::memmem::find(inside, b"*/").map_or(rest.len(), |end| end + 3))
            }),
            Self::ReplaceNulls => out.extend(bytes.map(|byte| if byte == 0 { b' ' } else { byte })),
            Self::Sha1 => {
                out.extend(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input).as_ref())
            }
            Self::SqlHexDecode => decode::escapes(input, b'0', out, decode::sql_hex),
            Self::Trim => out.extend(trim_end(trim_start(input))),
            Self::TrimLeft => out.extend(trim_start(input)),
            Self::TrimRight => out.extend(trim_end(input)),
            Self::Uppercase => out.extend(bytes.map(|byte| byte.to_ascii_uppercase())),
            Self::UrlDecode => percent(input, true, None, out),
            Self::UrlDecodeUni => percent(input, true, Some(map), out),
            Self::UrlEncode => bytes.for_each(|byte| match byte {
                b' ' => out.push(b'+'),
                b'*' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => out.push(byte),
                _ => out.extend([
                    b'%',
                    decode::hex_digit(byte.into(), 1),
                    decode::hex_digit(byte.into(), 0),
                ]),
            }),
            Self::Utf8ToUnicode => decode::utf8_to_percent_u(input, out),
        }
    }
}

pub(crate) fn trim_start(text: &[u8]) -> &[u8] {
    &text[text.iter().take_while(|byte| ByteSet::SPACE.has(**byte)).count()..]
}

pub(crate) fn trim_end(text: &[u8]) -> &[u8] {
    &text[..text.len() - text.iter().rev().take_while(|byte| ByteSet::SPACE.has(**byte)).count()]
}

fn command_line(input: &[u8], out: &mut Vec<u8>) {
    for &byte in input.iter().filter(|byte| !SHELL_QUOTE.has(**byte)) {
        let is_space = SHELL_SPACE.has(byte);
        if is_space || matches!(byte, b'/' | b'(') {
            out.pop_if(|last| *last == b' ');
        }
        out.push(if is_space { b' ' } else { byte.to_ascii_lowercase() });
    }
}

/// Drops `.` and empty segments and resolves `..`, which stays at the start of a relative path.
fn normalize_path(input: &[u8], out: &mut Vec<u8>) {
    let absolute = input.starts_with(b"/");
    if absolute {
        out.push(b'/');
    }
    let mut floor = out.len();
    for segment in input.split(|byte| *byte == b'/') {
        match segment {
            b"" | b"." => {}
            b".." if out.len() > floor => {
                let parent = memchr::memrchr(b'/', &out[..out.len() - 1]);
                out.truncate(parent.map_or(0, |slash| slash + 1));
            }
            b".." if absolute => {}
            b".." => {
                out.extend(b"../");
                floor = out.len();
            }
            name => {
                out.extend(name);
                out.push(b'/');
            }
        }
    }
    if !input.ends_with(b"/") {
        out.pop();
    }
}

fn remove_comments(mut rest: &[u8], out: &mut Vec<u8>) {
    while let Some(&byte) = rest.first() {
        let (inside, closing): (_, &[u8]) = match rest {
            [b'/', b'*', inside @ ..] => (inside, b"*/"),
            [b'<', b'!', b'-', b'-', inside @ ..] => (inside, b"-->"),
            [b'-', b'-', ..] | [b'#', ..] => return,
            _ => {
                out.push(byte);
                rest = &rest[1..];
                continue;
            }
        };
        let Some(end) = memchr::memmem::find(inside, closing) else { return out.push(b' ') };
        rest = &inside[end + closing.len()..];
    }
}

fn remove_comment_marks(mut rest: &[u8], out: &mut Vec<u8>) {
    while let Some(&byte) = rest.first() {
        let marks: [&[u8]; 6] = [b"/*", b"*/", b"<!--", b"-->", b"--", b"#"];
        rest = marks.iter().find_map(|mark| rest.strip_prefix(*mark)).unwrap_or_else(|| {
            out.push(byte);
            &rest[1..]
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::Dice;

    fn apply(transform: Transform, input: &[u8]) -> Vec<u8> {
        let mut out = Vec::new();
        transform.apply(input, &UnicodeMap::default(), &mut out);
        out
    }

    #[test]
    fn each_encoding_is_undone() {
        use Transform::*;
        for (transform, input, expected) in [
            (Base64Decode, "PGI+", "<b>"),
            (Base64Decode, "not base64", ""),
            (Base64DecodeExt, "P.G I+", "<b>"),
            (CmdLine, "C^A\"T , /etc", "cat/etc"),
            (CssDecode, r"\3c b\>", "<b>"),
            (EscapeSeqDecode, r"\x3cb\076\n", "<b>\n"),
            (HtmlEntityDecode, "&lt;&#98&#x3E;&no;", "<b>&no;"),
            (JsDecode, r"\uff1c\x62\76", "<b>"),
            (NormalizePath, "/a/./b//../../../c/", "/c/"),
            (NormalizePathWin, r"..\a\..\b", "../b"),
            (RemoveComments, "a/*b*/c<!--d-->e--f", "ace"),
            (ReplaceComments, "a/*b*/c/*d", "a c "),
            (SqlHexDecode, "a0x3c62", "a<b"),
            (UrlDecodeUni, "%3cb%uff1e+%zz", "<b> %zz"),
            (Utf8ToUnicode, "aé€", "a%u00e9%u20ac"),
        ] {
            assert_eq!(apply(transform, input.as_bytes()), expected.as_bytes(), "{transform:?}");
        }
    }

    #[test]
    fn a_transformation_that_is_skipped_would_have_changed_nothing() {
        let mut dice = Dice::new(1);
        for _ in 0..3000 {
            let input = dice.escaped_text();
            for (_, transform) in TRANSFORMS {
                let changed = apply(*transform, &input) != input;
                assert!(!changed || transform.may_change(&ByteSet::of(&input)), "{transform:?}");
            }
        }
    }
}
