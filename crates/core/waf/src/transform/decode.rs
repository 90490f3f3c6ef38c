//! The escapes of URLs, HTML, JavaScript, CSS, C and SQL, read as ModSecurity reads them.

use crate::byteset::ByteSet;

/// The byte that stands for a code point in `%uXXXX`, from `SecUnicodeMapFile`.
#[derive(Debug, Default)]
pub(crate) struct UnicodeMap(Vec<(u32, u8)>);

impl UnicodeMap {
    /// `None` if the file lacks the code page.
    pub(crate) fn parse(text: &str, code_page: &str) -> Option<Self> {
        let mut words = text.split_whitespace().skip_while(|word| *word != code_page).peekable();
        words.peek()?;
        let pairs = words.skip_while(|word| !word.contains(':')).map_while(|word| {
            let (code, byte) = word.split_once(':')?;
            u32::from_str_radix(code, 16).ok().zip(u8::from_str_radix(byte, 16).ok())
        });
        let mut pairs: Vec<_> = pairs.collect();
        pairs.sort_unstable();
        Some(Self(pairs))
    }

    fn byte(&self, code: u32) -> u8 {
        let found = self.0.binary_search_by_key(&code, |(code, _)| *code);
        found.map_or_else(|_| narrow(code), |at| self.0[at].1)
    }
}

/// Copies `input`, but offers what follows each `mark` to `decode`, which either writes the
/// meaning and says how many bytes it took, or leaves the mark as it is.
pub(super) fn escapes(
    mut input: &[u8],
    mark: u8,
    out: &mut Vec<u8>,
    decode: impl Fn(&[u8], &mut Vec<u8>) -> Option<usize>,
) {
    while let Some(at) = memchr::memchr(mark, input) {
        out.extend_from_slice(&input[..at]);
        input = &input[at + 1..];
        match decode(input, out) {
            Some(taken) => input = &input[taken..],
            None => out.push(mark),
        }
    }
    out.extend_from_slice(input);
}

/// Broken escapes stay as they are. `%uXXXX` is read only with a `map`.
pub(crate) fn percent(mut rest: &[u8], plus: bool, map: Option<&UnicodeMap>, out: &mut Vec<u8>) {
    while let Some(at) = memchr::memchr2(b'%', if plus { b'+' } else { b'%' }, rest) {
        out.extend_from_slice(&rest[..at]);
        rest = &rest[at..];
        let wide =
            || map.zip(digits_exactly(&rest[2..], 16, 4)).map(|(map, code)| (map.byte(code), 6));
        let (byte, taken) = match rest {
            [b'+', ..] => Some((b' ', 1)),
            [_, b'u' | b'U', ..] => wide(),
            _ => hex_pair(&rest[1..]).map(|byte| (byte, 3)),
        }
        .unwrap_or((b'%', 1));
        out.push(byte);
        rest = &rest[taken..];
    }
    out.extend_from_slice(rest);
}

pub(super) fn html(rest: &[u8], out: &mut Vec<u8>) -> Option<usize> {
    let number = |skipped: usize, radix| {
        let (code, count) = digits(&rest[skipped..], radix, usize::MAX)?;
        Some((low(code), skipped + count))
    };
    let (byte, taken) = match rest {
        [b'#', b'x' | b'X', ..] => number(2, 16)?,
        [b'#', ..] => number(1, 10)?,
        _ => {
            let name = &rest[..rest.iter().take_while(|byte| byte.is_ascii_alphanumeric()).count()];
            let known = [("quot", b'"'), ("amp", b'&'), ("lt", b'<'), ("gt", b'>'), ("nbsp", 0xa0)];
            let (_, byte) = known.iter().find(|(n, _)| name.eq_ignore_ascii_case(n.as_bytes()))?;
            (*byte, name.len())
        }
    };
    out.push(byte);
    Some(taken + usize::from(rest.get(taken) == Some(&b';')))
}

pub(super) fn javascript(rest: &[u8], out: &mut Vec<u8>) -> Option<usize> {
    let (&letter, after) = rest.split_first()?;
    let (byte, taken) = match letter {
        b'u' => digits_exactly(after, 16, 4).map(|code| (narrow(code), 5)),
        b'x' => hex_pair(after).map(|byte| (byte, 3)),
        _ => digits(rest, 8, if letter > b'3' { 2 } else { 3 }).map(|(code, n)| (low(code), n)),
    }
    .unwrap_or((control(letter).unwrap_or(letter), 1));
    out.push(byte);
    Some(taken)
}

pub(super) fn c(rest: &[u8], out: &mut Vec<u8>) -> Option<usize> {
    let (&letter, after) = rest.split_first()?;
    let (byte, taken) = match letter {
        b'x' | b'X' => hex_pair(after).map(|byte| (byte, 3)),
        _ => digits(rest, 8, 3).map(|(code, count)| (low(code), count)),
    }
    .unwrap_or((control(letter).unwrap_or(letter), 1));
    out.push(byte);
    Some(taken)
}

pub(super) fn css(rest: &[u8], out: &mut Vec<u8>) -> Option<usize> {
    if let Some((code, count)) = digits(rest, 16, 6) {
        out.push(narrow(code));
        return Some(count + usize::from(rest.get(count).is_some_and(|b| ByteSet::SPACE.has(*b))));
    }
    out.extend(rest.first().filter(|byte| **byte != b'\n'));
    Some(rest.len().min(1))
}

pub(super) fn sql_hex(rest: &[u8], out: &mut Vec<u8>) -> Option<usize> {
    let [b'x' | b'X', pairs @ ..] = rest else { return None };
    let before = out.len();
    out.extend(pairs.chunks(2).map_while(hex_pair));
    (out.len() > before).then(|| 1 + 2 * (out.len() - before))
}

/// Anything but whole Base64, perhaps in lines, gives nothing.
pub(super) fn base64_strictly(input: &[u8], out: &mut Vec<u8>) {
    let input = &input[..memchr::memchr(0, input).unwrap_or(input.len())];
    let mut padding = 0;
    let (mut bits, mut count) = (0, 0);
    let mut lines = input.split(|byte| *byte == b'\n').peekable();
    while let Some(line) = lines.next() {
        let mut line = line.strip_suffix(b"\r").filter(|_| lines.peek().is_some()).unwrap_or(line);
        while let [front @ .., b' '] = line {
            line = front;
        }
        for &byte in line {
            padding += usize::from(byte == b'=');
            let value = if byte == b'=' { Some(0) } else { sextet(byte).filter(|_| padding == 0) };
            let Some(value) = value.filter(|_| padding <= 2) else { return out.clear() };
            (bits, count) = (bits << 6 | value, count + 1);
            if count % 4 == 0 {
                out.extend(&u32::to_be_bytes(bits)[1..4 - padding]);
            }
        }
    }
}

pub(super) fn base64_forgivingly(input: &[u8], out: &mut Vec<u8>) {
    let (mut bits, mut count) = (0, 0);
    for value in input.iter().copied().filter_map(sextet) {
        (bits, count) = (bits << 6 | value, count + 6);
        if count >= 8 {
            count -= 8;
            out.push(low(bits >> count));
        }
    }
}

fn sextet(byte: u8) -> Option<u32> {
    Some(u32::from(match byte {
        b'A'..=b'Z' => byte - b'A',
        b'a'..=b'z' => byte - b'a' + 26,
        b'0'..=b'9' => byte - b'0' + 52,
        b'+' => 62,
        b'/' => 63,
        _ => return None,
    }))
}

/// Overlong forms are decoded too: finding them is what rules use this for.
pub(super) fn utf8_to_percent_u(mut rest: &[u8], out: &mut Vec<u8>) {
    while let Some((&lead, after)) = rest.split_first() {
        rest = after;
        let (following, least) = match lead {
            0 => continue,
            0xc0..=0xdf => (1, 0x80),
            0xe0..=0xef => (2, 0x800),
            0xf0..=0xf7 => (3, 0x1_0000),
            _ => {
                out.push(lead);
                continue;
            }
        };
        if lead >= 0xf5 {
            out.push(lead);
        }
        let tail = after.get(..following).filter(|tail| tail.iter().all(|b| b & 0xc0 == 0x80));
        let Some(tail) = tail else { continue };
        let high = u32::from(lead & 0x3f >> following);
        let code = tail.iter().fold(high, |code, byte| code << 6 | u32::from(byte & 0x3f));
        out.extend(b"%u");
        let places = (code | 0xffff).ilog2() / 4;
        out.extend((0..=places).rev().map(|place| hex_digit(code, place)));
        if (0xd800..=0xdfff).contains(&code) {
            out.push(lead);
        }
        if code < least {
            out.push(lead);
        }
        rest = &after[following..];
    }
}

pub(super) fn hex_digit(value: u32, place: u32) -> u8 {
    b"0123456789abcdef"[(value >> (4 * place) & 15) as usize]
}

pub(crate) fn hex_pair(text: &[u8]) -> Option<u8> {
    digits_exactly(text, 16, 2).map(low)
}

/// Gives some byte for any pair.
pub(super) fn loose_hex_pair(pair: &[u8]) -> u8 {
    pair.iter().fold(0, |value: u8, &byte| {
        let digit =
            if byte >= b'A' { (byte & 0xdf).wrapping_sub(55) } else { byte.wrapping_sub(b'0') };
        (value << 4).wrapping_add(digit)
    })
}

fn digits_exactly(text: &[u8], radix: u32, count: usize) -> Option<u32> {
    digits(text, radix, count).filter(|(_, found)| *found == count).map(|(value, _)| value)
}

/// The low 32 bits of the number at the start of `text`, and how many digits it has.
fn digits(text: &[u8], radix: u32, most: usize) -> Option<(u32, usize)> {
    let digits = text.iter().take(most).map_while(|byte| char::from(*byte).to_digit(radix));
    let add = |(value, count): (u32, usize), digit| {
        (value.wrapping_mul(radix).wrapping_add(digit), count + 1)
    };
    Some(digits.fold((0, 0), add)).filter(|(_, count)| *count > 0)
}

fn control(letter: u8) -> Option<u8> {
    b"abtnvfr".iter().zip(7..).find(|(known, _)| **known == letter).map(|(_, byte)| byte)
}

/// A full-width form becomes its ASCII twin; anything else keeps its low byte.
fn narrow(code: u32) -> u8 {
    if (0xff01..=0xff5e).contains(&code) { low(code) + 0x20 } else { low(code) }
}

fn low(code: u32) -> u8 {
    code.to_le_bytes()[0]
}
