//! Wildcards and percent-encoding, as rules, cache keys and purges all read them.

use std::borrow::Cow;

/// Matches `text` against a pattern in which `*` stands for any bytes, in linear time. Returns
/// what the last `*` stood for.
pub fn wildcard<'a>(pattern: &[u8], text: &'a [u8]) -> Option<&'a [u8]> {
    let mut pieces = pattern.split(|&byte| byte == b'*');
    let mut rest = text.strip_prefix(pieces.next()?)?;
    let Some(last) = pieces.next_back() else { return rest.is_empty().then_some(rest) };
    for piece in pieces {
        rest = &rest[memchr::memmem::find(rest, piece)? + piece.len()..];
    }
    rest.strip_suffix(last)
}

/// Leaves a `%` that starts no escape as it is.
pub fn percent_decoded(text: &[u8]) -> Cow<'_, [u8]> {
    if !text.contains(&b'%') {
        return text.into();
    }
    let digit = |byte: &u8| u8::try_from(char::from(*byte).to_digit(16)?).ok();
    let mut decoded = Vec::with_capacity(text.len());
    let mut rest = text;
    while let Some((&byte, after)) = rest.split_first() {
        rest = after;
        if let (b'%', [high, low, after @ ..]) = (byte, after)
            && let Some((high, low)) = digit(high).zip(digit(low))
        {
            decoded.push(high << 4 | low);
            rest = after;
        } else {
            decoded.push(byte);
        }
    }
    decoded.into()
}

/// Escapes all that may not stand in a URL's path (RFC 3986, 3.3), except the bytes in `keep`.
pub fn percent_encoded(text: &[u8], keep: &[u8]) -> String {
    let mut encoded = String::with_capacity(text.len());
    for byte in text {
        if byte.is_ascii_alphanumeric()
            || b"/-._~!$&'()*+,;=:@".contains(byte)
            || keep.contains(byte)
        {
            encoded.push(char::from(*byte));
        } else {
            encoded += &format!("%{byte:02X}");
        }
    }
    encoded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text() {
        let rest =
            |pattern: &str, text: &'static str| wildcard(pattern.as_bytes(), text.as_bytes());
        assert_eq!(rest("/a/*/c/*.js", "/a/b/c/d/e.js"), Some(&b"d/e"[..]));
        assert_eq!(rest("*", ""), Some(&b""[..]));
        for (pattern, text) in
            [("/a", "/ab"), ("ab*ba", "aba"), ("*.js", "a.json"), ("a*b*c", "ac")]
        {
            assert_eq!(rest(pattern, text), None, "{pattern}");
        }
    }

    #[test]
    fn every_byte_survives_encoding() {
        let bytes: Vec<u8> = (0..=255).collect();
        assert_eq!(percent_decoded(percent_encoded(&bytes, b"").as_bytes()), bytes);
        assert_eq!(percent_decoded(b"100%, %zz %4"), &b"100%, %zz %4"[..]);
    }
}
