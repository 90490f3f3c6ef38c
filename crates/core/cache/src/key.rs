//! The name under which a reply is stored (RFC 9111 section 2).

use std::fmt;

use http::header::{CONTENT_LOCATION, COOKIE, HOST, LOCATION};
use http::{HeaderMap, Uri};

use crate::Options;
use crate::options::may_be_listed;

/// A URL, then the form in which it was asked for. Invalidation and purges go by the URL alone.
#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    bytes: Vec<u8>,
    url_length: usize,
}

impl Key {
    pub fn new(uri: &Uri, headers: &HeaderMap, options: &Options) -> Self {
        let authority = authority(uri, headers);
        let target = uri.path_and_query().map_or(0, |target| target.as_str().len());
        let mut bytes =
            Vec::with_capacity(2 * authority.len() + target + options.partition.len() + 24);
        write_url(
            &mut bytes,
            bare_host(authority),
            uri.path(),
            options.keyed_query(uri.query()).as_deref(),
        );
        let url_length = bytes.len();

        bytes.extend_from_slice(&(options.partition.len() as u64).to_be_bytes());
        bytes.extend_from_slice(&options.partition);
        // The origin sees the port and the spelling, and may put them in its reply. No header
        // value holds a line break, so the fields cannot run into each other.
        bytes.extend_from_slice(authority);
        bytes.push(b'\n');
        bytes.extend_from_slice(options.variant.as_bytes());
        if let Some(rule) = &options.key {
            for name in &rule.headers {
                for value in headers.get_all(name) {
                    bytes.extend([&b"\n"[..], name.as_ref(), b":", value.as_bytes()].concat());
                }
            }
            let lines = headers.get_all(COOKIE).into_iter();
            for cookie in lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';')) {
                let name = cookie.split(|&byte| byte == b'=').next().unwrap_or_default();
                if may_be_listed(&rule.cookies, name.trim_ascii()) {
                    bytes.extend([b"\n;", cookie.trim_ascii()].concat());
                }
            }
        }
        Self { bytes, url_length }
    }

    pub fn url(&self) -> &[u8] {
        &self.bytes[..self.url_length]
    }

    pub fn form(&self) -> &[u8] {
        &self.bytes[self.url_length..]
    }

    /// The host, and the path with its query.
    pub(crate) fn host_and_target(&self) -> (&[u8], &[u8]) {
        let mut parts = self.url().splitn(2, |&byte| byte == b'\n');
        (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

fn authority<'a>(uri: &'a Uri, headers: &'a HeaderMap) -> &'a [u8] {
    match uri.authority() {
        Some(authority) => authority.as_str().as_bytes(),
        None => headers.get(HOST).map_or(b"", |host| host.as_bytes()),
    }
}

/// Without its port and final dot.
pub(crate) fn bare_host(authority: &[u8]) -> &[u8] {
    let host = match authority.iter().rposition(|byte| !byte.is_ascii_digit()) {
        Some(colon) if authority[colon] == b':' => &authority[..colon],
        _ => authority,
    };
    host.strip_suffix(b".").unwrap_or(host)
}

fn write_url(bytes: &mut Vec<u8>, host: &[u8], path: &str, query: Option<&str>) {
    bytes.extend(host.iter().map(u8::to_ascii_lowercase));
    bytes.push(b'\n');
    bytes.extend_from_slice(path.as_bytes());
    if let Some(query) = query {
        bytes.push(b'?');
        bytes.extend_from_slice(query.as_bytes());
    }
}

/// The URLs, as [`Key::url`] gives them, that a successful unsafe request outdates (section 4.4).
/// `key` is that request's.
pub fn invalidated_urls(
    key: &Key,
    uri: &Uri,
    reply: &HeaderMap,
    options: &Options,
) -> Vec<Vec<u8>> {
    let (host, _) = key.host_and_target();
    let named = [LOCATION, CONTENT_LOCATION]
        .into_iter()
        .filter_map(|name| resolve(host, uri.path(), reply.get(name)?.to_str().ok()?));
    let mut urls = Vec::new();
    for target in named.chain([uri.clone()]) {
        // The rule for a GET of the target may differ from this request's, so try without it too.
        for query in [target.query(), options.keyed_query(target.query()).as_deref()] {
            let mut url = Vec::new();
            write_url(&mut url, host, target.path(), query);
            if !urls.contains(&url) {
                urls.push(url);
            }
        }
    }
    urls
}

/// Resolves a reference (RFC 3986 section 5.2), unless it leads to another host.
fn resolve(host: &[u8], base: &str, reference: &str) -> Option<Uri> {
    let reference = reference.split('#').next().filter(|reference| !reference.is_empty())?;
    let has_scheme = reference.split(['/', '?']).next()?.contains(':');
    let uri: Uri = match reference.as_bytes() {
        _ if has_scheme => reference.parse(),
        [b'/', b'/', ..] => format!("https:{reference}").parse(),
        [b'/', ..] => reference.parse(),
        [b'?', ..] => format!("{base}{reference}").parse(),
        _ => format!("{}/{reference}", base.rsplit_once('/')?.0).parse(),
    }
    .ok()?;
    if uri.host().is_some_and(|other| !bare_host(other.as_bytes()).eq_ignore_ascii_case(host)) {
        return None;
    }
    let mut segments = Vec::new();
    let mut rest = uri.path().split('/').skip(1).peekable();
    while let Some(segment) = rest.next() {
        if segment == ".." {
            segments.pop();
        }
        match segment {
            "." | ".." if rest.peek().is_some() => {}
            "." | ".." => segments.push(""),
            _ => segments.push(segment),
        }
    }
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    format!("/{}{query}", segments.join("/")).parse().ok()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::KeyRule;
    use crate::testing::headers;

    fn key(uri: &str, lines: &str, options: &Options) -> Key {
        Key::new(&uri.parse().unwrap(), &headers(lines), options)
    }

    #[test]
    fn both_http_versions_give_one_key() {
        let options = Options::default();
        assert_eq!(key("https://a.test/p?q", "", &options), key("/p?q", "host: a.test", &options));
    }

    #[test]
    fn a_port_makes_another_form_of_the_same_url() {
        let [plain, odd] =
            ["host: a.test", "host: A.test.:81"].map(|host| key("/", host, &Options::default()));
        assert_eq!(plain.url(), odd.url());
        assert_ne!(plain.form(), odd.form());
    }

    #[test]
    fn a_partition_makes_another_form_of_the_same_url() {
        let [one, other] = [vec![], vec![0]]
            .map(|partition| key("/", "", &Options { partition, ..Options::default() }));
        assert_eq!(one.url(), other.url());
        assert_ne!(one.form(), other.form());
    }

    #[test]
    fn only_the_named_headers_and_cookies_count() {
        let headers = vec!["x-device".parse().unwrap()];
        let rule = KeyRule { headers, cookies: vec!["lang*".into()], ..KeyRule::default() };
        let options = Options { key: Some(Arc::new(rule)), ..Options::default() };
        let of = |lines| key("/", lines, &options);
        assert_eq!(of("cookie: a=1; lang=de\nx: 1"), of("cookie: b=2\ncookie: lang=de"));
        assert_ne!(of("cookie: lang=de"), of("cookie: lang=en"));
        assert_ne!(of("x-device: "), of(""));
    }

    #[test]
    fn a_cookie_cannot_hide_from_the_key() {
        let rule = KeyRule { cookies: vec!["my_lang".into()], ..KeyRule::default() };
        let options = Options { key: Some(Arc::new(rule)), ..Options::default() };
        for cookie in ["cookie: my.lang=de", "cookie: my%5Flang=de"] {
            assert_ne!(key("/", cookie, &options), key("/", "", &options), "{cookie}");
        }
    }

    #[test]
    fn locations_on_the_same_host_are_invalidated() {
        let options = Options::default();
        for (location, target) in [
            ("/x?y#z", Some("/x?y")),
            ("../c/./d", Some("/c/d")),
            ("e?to=http://b.test", Some("/a/e?to=http://b.test")),
            ("?page=2", Some("/a/b?page=2")),
            ("https://A.test:8443/f", Some("/f")),
            ("//b.test/f", None),
        ] {
            let reply = headers(&format!("location: {location}"));
            let posted = key("/a/b", "host: a.test", &options);
            let urls = invalidated_urls(&posted, &Uri::from_static("/a/b"), &reply, &options);
            let expected = target.into_iter().chain(["/a/b"]);
            let expected: Vec<_> = expected.map(|t| format!("a.test\n{t}").into_bytes()).collect();
            assert_eq!(urls, expected, "{location}");
        }
    }
}
