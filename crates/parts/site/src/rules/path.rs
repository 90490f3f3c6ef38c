//! The path that rules see: the one that an origin will act on, however it was spelled.

use std::borrow::Cow;

use notation::percent_decoded;

/// Origins disagree on what this path names, so no rule could be sure to guard it.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Ambiguous;

/// Decodes escapes, reads `\` as `/`, merges slashes and drops `;parameters`. Browsers resolve `.`
/// and `..` before they send, so a path that still has them is refused.
pub(super) fn normalize(raw: &str) -> Result<Cow<'_, [u8]>, Ambiguous> {
    let raw = raw.as_bytes();
    let odd = |pair: &[u8]| matches!(pair, [b'/', b'/' | b'.']);
    if memchr::memchr3(b'%', b'\\', b';', raw).is_none() && !raw.windows(2).any(odd) {
        return Ok(raw.into());
    }
    let decoded = percent_decoded(raw);
    let mut path = Vec::with_capacity(decoded.len());
    for segment in decoded.split(|byte| b"/\\".contains(byte)) {
        let name = segment.split(|&byte| byte == b';').next().unwrap_or_default();
        if matches!(name, b"." | b"..") || segment.contains(&0) {
            return Err(Ambiguous);
        }
        if path.last() != Some(&b'/') {
            path.push(b'/');
        }
        path.extend_from_slice(name);
    }
    Ok(path.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_path_reads_the_same() {
        for raw in ["/admin/x/", "//admin///x/", "/%61dmin%2Fx/", "/admin;a=1/x/", "/admin\\x/"] {
            assert_eq!(normalize(raw).unwrap(), &b"/admin/x/"[..], "{raw}");
        }
        assert_eq!(normalize("/.well-known/a..b").unwrap(), &b"/.well-known/a..b"[..]);
    }

    #[test]
    fn dot_segments_and_nul_are_ambiguous() {
        for raw in ["/a/../b", "/a/%2e%2E/b", "/a/..%2fb", "/a/..;/b", "/./a", "/a%00.css"] {
            assert_eq!(normalize(raw), Err(Ambiguous), "{raw}");
        }
    }
}
