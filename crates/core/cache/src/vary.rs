//! Which request headers select a stored reply (RFC 9111 section 4.1).

use http::header::{
    ACCEPT_ENCODING, ACCEPT_LANGUAGE, AUTHORIZATION, CONTENT_ENCODING, COOKIE, VARY,
};
use http::{HeaderMap, HeaderName};

use crate::Options;
use crate::directives::members;

/// Header names, sorted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Vary(Box<[HeaderName]>);

impl Vary {
    /// `None` if no request can match.
    pub fn of(reply: &HeaderMap, options: &Options) -> Option<Self> {
        let mut names = Vec::new();
        for name in reply.get_all(VARY).iter().flat_map(|line| members(line.as_bytes())) {
            names.push(HeaderName::from_bytes(name).ok().filter(|name| name != "*")?);
        }
        if !options.variant.is_empty() {
            names.retain(|name| name != ACCEPT_ENCODING);
        } else if reply.contains_key(CONTENT_ENCODING) {
            // Origins forget to say so, and the next visitor may not be able to decode it.
            names.push(ACCEPT_ENCODING);
        }
        names.sort_unstable_by(|a, b| a.as_str().cmp(b.as_str()));
        names.dedup();
        Some(Self(names.into()))
    }

    pub fn names(&self) -> &[HeaderName] {
        &self.0
    }

    /// Equal for two requests if they may share a reply.
    pub fn select(&self, request: &HeaderMap) -> Vec<u8> {
        let mut selector = Vec::with_capacity(self.0.len() * 32);
        for name in &self.0 {
            let start = selector.len();
            for line in request.get_all(name) {
                if name == COOKIE || name == AUTHORIZATION {
                    selector.extend_from_slice(b"; ");
                    selector.extend_from_slice(line.as_bytes());
                    continue;
                }
                if selector.len() == start {
                    // An empty header differs from an absent one.
                    selector.push(b':');
                }
                for member in members(line.as_bytes()) {
                    selector.extend_from_slice(member);
                    selector.push(b',');
                }
            }
            if name == ACCEPT_ENCODING || name == ACCEPT_LANGUAGE {
                selector[start..].make_ascii_lowercase();
            }
            selector.push(b'\n');
        }
        selector
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::headers;

    fn same(reply: &str, variant: &'static str, one: &str, other: &str) -> bool {
        let vary = Vary::of(&headers(reply), &Options { variant, ..Options::default() }).unwrap();
        vary.select(&headers(one)) == vary.select(&headers(other))
    }

    #[test]
    fn every_line_of_a_named_header_counts() {
        assert!(!same("vary: a", "", "a: 1\na: 2", "a: 1\na: 3"));
        assert!(!same("vary: a", "", "a: 1\na: 2", "a: 1"));
        assert!(!same("vary: a\nvary: B", "", "a: 1", "b: 1"));
        assert!(!same("vary: a", "", "a: ", ""));
        assert!(same("vary: a", "", "a: 1\na: 2", "a: 1 ,2\nb: 3"));
        assert!(same("vary: cookie", "", "cookie: a=1\ncookie: b=2", "cookie: a=1; b=2"));
    }

    #[test]
    fn an_encoded_reply_varies_unless_a_label_covers_that() {
        assert!(!same("content-encoding: gzip", "", "accept-encoding: gzip", ""));
        assert!(same("vary: accept-encoding", "br", "accept-encoding: br", "accept-encoding: *"));
    }
}
