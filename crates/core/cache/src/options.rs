//! What the owner's rules set for one request.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;
use notation::{percent_decoded, wildcard};

use crate::php_name;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Neither read nor write the cache.
    pub bypass: bool,
    pub ttl: Ttl,
    pub key: Option<Arc<KeyRule>>,
    /// The encoding that the caller gives the reply, so that each form is stored apart. Any label
    /// but `""` stands in for `Accept-Encoding` in the reply's `Vary`.
    pub variant: &'static str,
    /// Requests with different bytes here share no entry. Purges and unsafe methods reach them all.
    pub partition: Vec<u8>,
}

/// How long a success or a permanent redirect stays fresh. `private` and `no-store` always hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ttl {
    #[default]
    Origin,
    /// For a reply that states no lifetime.
    Default(Duration),
    /// Whatever lifetime the reply states, and whatever age the visitor asks for.
    Forced(Duration),
}

/// Which parts of a request, beside its host and path, tell two objects apart.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeyRule {
    pub query: Query,
    pub headers: Vec<HeaderName>,
    /// Names, in which `*` stands for any text.
    pub cookies: Vec<String>,
}

/// The query arguments that count. In a name, `*` stands for any text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Query {
    #[default]
    All,
    Ignore,
    Keep(Vec<String>),
    Drop(Vec<String>),
}

impl Options {
    /// The part of `query` that belongs in the key.
    pub(crate) fn keyed_query<'a>(&self, query: Option<&'a str>) -> Option<Cow<'a, str>> {
        let query = query?;
        let (names, keep) = match self.key.as_ref().map(|rule| &rule.query) {
            None | Some(Query::All) => return Some(query.into()),
            Some(Query::Ignore) => return None,
            Some(Query::Keep(names)) => (names, true),
            Some(Query::Drop(names)) => (names, false),
        };
        // Origins decode names, and some split at `;` too. An argument that one of them would act
        // on must not slip out of the key, or its reply would be served to everybody.
        let counts = |argument: &&str| {
            argument.split(';').filter(|part| !part.is_empty()).any(|part| {
                let name = part.split('=').next().unwrap_or_default().as_bytes();
                if keep {
                    may_be_listed(names, name)
                } else {
                    !is_listed(names, &percent_decoded(name))
                }
            })
        };
        let kept: Vec<&str> = query.split('&').filter(counts).collect();
        (!kept.is_empty()).then(|| kept.join("&").into())
    }
}

/// Whether some origin would take `name`, as it was sent, for one of these.
pub(crate) fn may_be_listed(patterns: &[String], name: &[u8]) -> bool {
    let decoded = percent_decoded(name);
    [name, &decoded, &php_name(&decoded)].iter().any(|name| is_listed(patterns, name))
}

fn is_listed(patterns: &[String], name: &[u8]) -> bool {
    patterns.iter().any(|pattern| wildcard(pattern.as_bytes(), name).is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keyed(query: Query, text: &str) -> Option<String> {
        let key = Some(Arc::new(KeyRule { query, ..KeyRule::default() }));
        Options { key, ..Options::default() }.keyed_query(Some(text)).map(Cow::into_owned)
    }

    #[test]
    fn arguments_are_kept_and_dropped_by_name() {
        let names = || vec!["utm_*".to_owned(), "v".to_owned()];
        assert_eq!(keyed(Query::Drop(names()), "a=1&utm_x=2&v&vv=3").unwrap(), "a=1&vv=3");
        assert_eq!(keyed(Query::Keep(names()), "a=1&utm_x=2&v&vv=3").unwrap(), "utm_x=2&v");
        assert_eq!(keyed(Query::Drop(names()), "utm_x=2"), None);
        assert_eq!(keyed(Query::Ignore, "a=1"), None);
    }

    #[test]
    fn an_argument_cannot_hide_from_the_key() {
        assert_eq!(keyed(Query::Keep(vec!["v".into()]), "%76=2").unwrap(), "%76=2");
        assert_eq!(keyed(Query::Drop(vec!["utm".into()]), "utm=1;v=2").unwrap(), "utm=1;v=2");
    }

    #[test]
    fn an_argument_counts_under_each_name_that_php_reads_as_it() {
        let kept = || Query::Keep(vec!["post_type".into()]);
        for name in ["post.type", "+post+type", "post[type", "post_type%5Ba%5D", "post_type%00x"] {
            assert_eq!(keyed(kept(), &format!("{name}=1&x")), Some(format!("{name}=1")));
        }
        assert_eq!(keyed(kept(), "post-type=1&post[type]=2"), None);
    }

    #[test]
    fn a_star_stands_for_any_text() {
        let patterns = ["a*b*b".to_owned()];
        assert!(is_listed(&patterns, b"abb") && is_listed(&patterns, b"a-b-b"));
        assert!(!is_listed(&patterns, b"ab") && !is_listed(&patterns, b"abbc"));
    }
}
