//! What the rules decide for one request.

use std::fmt;

use cache::Ttl;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::{CacheMode, Encoding, HeaderEdits, Page, Rate, Rule, Statuses, Visit, path};
use crate::{Content, Limits};

/// Rules are named by their index in [`Content::rules`]. With no rule, making one allocates nothing.
pub struct Plan<'a> {
    rules: &'a [Rule],
    /// The rules that apply, in order.
    pub matched: Vec<usize>,
    /// Set if the edge answers by itself. Rates, response headers and error pages still apply.
    pub answer: Option<Answer>,
    pub bypass: bool,
    pub ttl: Ttl,
    /// The rule whose `cache_key` holds.
    pub cache_key: Option<usize>,
    /// The rule whose `origin` holds, if not the site's.
    pub origin: Option<usize>,
    /// Best first.
    pub compress: &'a [Encoding],
    pub limits: Limits,
    pub request_headers: Edits,
    pub response_headers: Edits,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Answer {
    Deny(StatusCode),
    Redirect(StatusCode, HeaderValue),
    /// The site has rules about paths, and this one has `.`, `..` or a NUL in it.
    AmbiguousPath,
}

/// Changes to headers, in order, with their variables filled in.
#[derive(Clone, Default)]
pub struct Edits(Vec<(HeaderName, Edit)>);

#[derive(Clone)]
enum Edit {
    Remove,
    Set(HeaderValue),
    Add(HeaderValue),
}

impl<'a> Plan<'a> {
    pub fn new(content: &'a Content, visit: &Visit<'_>) -> Self {
        let mut plan = Self {
            rules: &content.rules,
            matched: Vec::new(),
            answer: None,
            bypass: false,
            ttl: Ttl::Origin,
            cache_key: None,
            origin: None,
            compress: &[],
            limits: content.limits,
            request_headers: Edits::default(),
            response_headers: Edits::default(),
        };
        if plan.rules.is_empty() {
            return plan;
        }
        let path = match path::normalize(visit.path) {
            Ok(path) => path,
            Err(_) if plan.rules.iter().any(|rule| rule.condition.reads_path()) => {
                return Self { answer: Some(Answer::AmbiguousPath), ..plan };
            }
            Err(_) => visit.path.as_bytes().into(),
        };
        for (index, rule) in content.rules.iter().enumerate() {
            let Some(rest) = rule.condition.matches(visit, &path) else { continue };
            plan.apply(index, rule, visit, rest);
            if rule.last || plan.answer.is_some() {
                break;
            }
        }
        plan
    }

    /// Each must allow the request, and each rule counts by itself.
    pub fn rates(&self) -> impl Iterator<Item = (usize, &'a Rate)> {
        self.matched.iter().filter_map(|&index| Some((index, self.rules[index].rate.as_ref()?)))
    }

    /// Belongs in the cache key. A rule may match on a cookie or an address, so without it a reply
    /// fetched under one rule would be served to visitors for whom that rule does not hold.
    pub fn partition(&self) -> Vec<u8> {
        let shaping = self.matched.iter().filter(|&&index| self.rules[index].shapes_cached_reply());
        shaping.flat_map(|&index| u16::try_from(index).unwrap_or(u16::MAX).to_be_bytes()).collect()
    }

    /// For an error from the edge or from the origin.
    pub fn error_page(&self, status: StatusCode) -> Option<Page> {
        error_page(self.rules, &self.matched, status)
    }

    fn apply(&mut self, index: usize, rule: &'a Rule, visit: &Visit<'_>, rest: &[u8]) {
        self.matched.push(index);
        let status = rule.status.and_then(|status| StatusCode::from_u16(status).ok());
        if rule.deny {
            self.answer = Some(Answer::Deny(status.unwrap_or(StatusCode::FORBIDDEN)));
        } else if let Some(to) = &rule.redirect {
            let status = status.unwrap_or(StatusCode::FOUND);
            self.answer = Some(Answer::Redirect(status, to.render(visit, rest)));
        }
        match rule.cache {
            Some(CacheMode::Bypass) => self.bypass = true,
            Some(CacheMode::Origin) => (self.bypass, self.ttl) = (false, Ttl::Origin),
            None => {}
        }
        let forced = rule.ttl.map(|ttl| Ttl::Forced(ttl.0));
        self.ttl = forced.or(rule.default_ttl.map(|ttl| Ttl::Default(ttl.0))).unwrap_or(self.ttl);
        self.cache_key = rule.cache_key.as_ref().map(|_| index).or(self.cache_key);
        self.origin = rule.origin.first().map(|_| index).or(self.origin);
        self.compress = rule.compress.as_ref().map_or(self.compress, |on| on.encodings());
        self.limits.max_body = rule.max_body.unwrap_or(self.limits.max_body);
        rule.timeouts.iter().for_each(|changes| changes.apply(&mut self.limits.timeouts));
        self.request_headers.extend(rule.request_headers.as_ref(), visit, rest);
        self.response_headers.extend(rule.response_headers.as_ref(), visit, rest);
    }
}

/// [`Plan::error_page`], for a caller that has kept only which rules `matched`.
pub fn error_page(rules: &[Rule], matched: &[usize], status: StatusCode) -> Option<Page> {
    let wanted = [Statuses::One(status.as_u16()), Statuses::Class(status.as_u16() / 100)];
    let mut latest_first = matched.iter().rev().map(|&index| &rules[index].error_pages);
    latest_first.find_map(|pages| wanted.iter().find_map(|statuses| pages.get(statuses))).copied()
}

impl Edits {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn apply(&self, headers: &mut HeaderMap) {
        for (name, edit) in &self.0 {
            // CGI and PHP read `x_user` as `x-user`, so a visitor's must not stand in for it.
            let dashed = |byte| if byte == b'_' { b'-' } else { byte };
            let alias = |other: &&HeaderName| {
                *other != name
                    && other.as_str().bytes().map(dashed).eq(name.as_str().bytes().map(dashed))
            };
            while let Some(alias) = headers.keys().find(alias).cloned() {
                headers.remove(alias);
            }
            // A map fails only past 32,768 fields, far more than any head may have.
            match edit {
                Edit::Remove => drop(headers.remove(name)),
                Edit::Set(value) => drop(headers.try_insert(name, value.clone())),
                Edit::Add(value) => drop(headers.try_append(name, value.clone())),
            }
        }
    }

    /// A line for each edit, for the owner to read.
    pub fn describe(&self) -> impl Iterator<Item = String> {
        let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        self.0.iter().map(move |(name, edit)| match edit {
            Edit::Remove => format!("remove {name}"),
            Edit::Set(value) => format!("set {name}: {}", text(value)),
            Edit::Add(value) => format!("add {name}: {}", text(value)),
        })
    }

    fn extend(&mut self, edits: Option<&HeaderEdits>, visit: &Visit<'_>, rest: &[u8]) {
        let Some(HeaderEdits { remove, set, add }) = edits else { return };
        let removed = remove.iter().map(|name| (name, Edit::Remove));
        let set = set.iter().map(|(name, value)| (name, Edit::Set(value.render(visit, rest))));
        let added = add.iter().map(|(name, value)| (name, Edit::Add(value.render(visit, rest))));
        self.0.extend(removed.chain(set).chain(added).map(|(name, edit)| (name.0.clone(), edit)));
    }
}

impl fmt::Debug for Plan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("matched", &self.matched).finish_non_exhaustive()
    }
}

impl fmt::Debug for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Deny(status) => write!(f, "Deny({status})"),
            Self::Redirect(status, _) => write!(f, "Redirect({status}, ..)"),
            Self::AmbiguousPath => f.write_str("AmbiguousPath"),
        }
    }
}

impl fmt::Debug for Edits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Edits(..)")
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::time::Duration;

    use super::*;
    use crate::config::tests::read;
    use crate::signed::DOCUMENT;

    /// The rules go through the signed form, as they do on the way to an edge.
    fn content(rules: &str) -> Content {
        let text = format!("[[site]]\ndomains = ['a.test', '*.a.test']\nrule = [{rules}]");
        let content = read(Path::new(""), &text).unwrap().remove(0).content;
        DOCUMENT.decode(&DOCUMENT.encode(&content)).unwrap()
    }

    fn plan<'a>(content: &'a Content, request: &str, fields: &[(&'static str, &str)]) -> Plan<'a> {
        let (method, url) = request.split_once(' ').unwrap();
        let url: http::Uri = format!("https://{url}").parse().unwrap();
        let field =
            |&(name, value): &(_, &str)| (HeaderName::from_static(name), value.parse().unwrap());
        let visit = Visit {
            host: url.host().unwrap(),
            path: url.path(),
            query: url.query(),
            method: &method.parse().unwrap(),
            headers: &fields.iter().map(field).collect(),
            client: "::ffff:192.0.2.7".parse().unwrap(),
        };
        Plan::new(content, &visit)
    }

    #[test]
    fn each_kind_of_condition_tells_a_match_from_a_miss() {
        let fields = [("cookie", "a=1"), ("cookie", "b=2; logged%5Fin_x=y"), ("x-team", "beta-1")];
        for (hit, miss) in [
            ("host = '*.a.test'", "host = 'a.test'"),
            ("path = ['/x', '/cart/*']", "path = '/car'"),
            ("method = 'get'", "method = ['POST', 'PUT']"),
            ("query = 'q=a b*'", "query = 'q=c'"),
            ("header = 'X-Team: beta*'", "header = 'X-Other'"),
            ("cookie = 'logged_in_*'", "cookie = 'a=2'"),
            ("client = '192.0.2.0/24'", "client = ['192.0.2.8', '::1']"),
            ("not = { client = '10.0.0.0/8' }", "path = '/cart', not = { cookie = 'b' }"),
            ("", "client = []"),
        ] {
            let content =
                content(&format!("{{ match = {{ {hit} }} }}, {{ match = {{ {miss} }} }}"));
            let plan = plan(&content, "HEAD www.a.test//%63art?x&%71=a+bc", &fields);
            assert_eq!(plan.matched, [0], "{hit}");
        }
    }

    #[test]
    fn a_name_that_php_reads_as_a_listed_one_does_not_get_past_a_bypass() {
        let content = content(
            "{ match.cookie = 'comment_author_*', cache = 'bypass' },
             { match.query = 'rest_route', cache = 'bypass' }",
        );
        assert!(plan(&content, "GET a.test/", &[("cookie", "comment.author.1=x")]).bypass);
        assert!(plan(&content, "GET a.test/?rest.route=/", &[]).bypass);
        assert!(!plan(&content, "GET a.test/?rest-route=/", &[]).bypass);
    }

    #[test]
    fn a_header_that_rules_never_see_is_an_error_that_says_what_to_use() {
        for (header, instead) in
            [("Upgrade: websocket", "Sec-WebSocket-Key"), ("X-Real-IP", "`client`")]
        {
            let text =
                format!("[[site]]\ndomains = 'a.test'\nrule = [{{ match.header = '{header}' }}]");
            let error = read(Path::new(""), &text).map(drop).unwrap_err().to_string();
            assert!(error.contains(instead), "{error}");
        }
    }

    #[test]
    fn later_settings_replace_earlier_ones_until_a_rule_is_last() {
        let content = content(
            "{ ttl = '1h', compress = true, response_headers.set.x-a = '1' },
             { cache = 'bypass', response_headers = { remove = 'x-a', add.x-b = '{client}' } },
             { ttl = '1m', compress = 'gzip', last = true },
             { deny = true }",
        );
        let plan = plan(&content, "GET a.test/", &[]);
        assert_eq!((plan.bypass, plan.ttl), (true, Ttl::Forced(Duration::from_secs(60))));
        assert_eq!((plan.compress, plan.answer), (&[Encoding::Gzip][..], None));
        let mut headers = HeaderMap::new();
        headers.insert("x_b", HeaderValue::from_static("forged"));
        plan.response_headers.apply(&mut headers);
        assert_eq!(format!("{headers:?}"), r#"{"x-b": "192.0.2.7"}"#);
    }

    #[test]
    fn no_spelling_of_a_path_gets_past_a_denial() {
        let content = content("{ match.path = '/admin/*', deny = true }");
        for path in
            ["/admin", "//admin/x", "/%61dmin%2fx", "/admin;x/y", "/x/../admin/", "/./admin"]
        {
            assert!(plan(&content, &format!("GET a.test{path}"), &[]).answer.is_some(), "{path}");
        }
        assert_eq!(plan(&content, "GET a.test/administration", &[]).answer, None);
    }

    #[test]
    fn a_redirect_keeps_the_request_as_text_and_stays_on_the_site() {
        let content = content(
            "{ match.path = '/old/*', redirect = '/new/{rest}{query}', status = 301 },
             { redirect = '{path}/' }",
        );
        for (path, status, to) in [
            ("/old/a%0d%0a%3Fb?c=d", StatusCode::MOVED_PERMANENTLY, "/new/a%0D%0A%3Fb?c=d"),
            ("//evil.test", StatusCode::FOUND, "/evil.test/"),
        ] {
            let answer = plan(&content, &format!("GET a.test{path}"), &[]).answer;
            assert_eq!(answer, Some(Answer::Redirect(status, to.parse().unwrap())));
        }
    }

    #[test]
    fn visitors_sent_to_another_origin_get_another_part_of_the_cache() {
        let content = content("{ match.cookie = 'beta', origin = 'https://beta.test' }");
        let beta = plan(&content, "GET a.test/", &[("cookie", "beta=1")]);
        assert_ne!(beta.partition(), plan(&content, "GET a.test/", &[]).partition());
        assert_ne!(content.cache_digest(), self::content("").cache_digest());
    }
}
