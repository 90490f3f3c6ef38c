//! A line of rules, then a request's target and its headers, one a line. No redirect to a path
//! leaves the site.

use std::path::Path;

use cache::{Key, Options};
use clock::Time;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use notation::ConfigFile;
use site::config::{Reader, SiteTable};
use site::rules::{Answer, Plan, Visit};

#[derive(serde::Deserialize)]
struct Tables {
    site: Vec<SiteTable>,
}

pub fn run(input: &[u8]) {
    let input = String::from_utf8_lossy(input);
    let mut lines = input.lines().take(100);
    let (Some(rules), Some(Ok(uri))) = (lines.next(), lines.next().map(str::parse::<Uri>)) else {
        return;
    };
    // An error page would be read from a file.
    if rules.contains("error_pages") || rules.contains('\\') || !uri.path().starts_with('/') {
        return;
    }
    let text = format!("[[site]]\ndomains = 'a.test'\nrule = [{rules}]");
    let file = ConfigFile::new(Path::new("/dev/null/phoenix.toml"), text.as_bytes());
    let reader = Reader { file: &file, now: Time::EPOCH, only_sim: true, allow_plain: false };
    let Ok(drafts) = file.parse().and_then(|tables: Tables| reader.drafts(tables.site)) else {
        return;
    };
    let field = |line: &str| {
        let (name, value) = line.split_once(": ")?;
        Some((name.parse::<HeaderName>().ok()?, value.parse::<HeaderValue>().ok()?))
    };
    let headers: HeaderMap = lines.filter_map(field).collect();
    let (path, query, client) = (uri.path(), uri.query(), [192, 0, 2, 1].into());
    let visit =
        Visit { host: "a.test", path, query, method: &Method::GET, headers: &headers, client };
    let content = &drafts[0].content;
    let plan = Plan::new(content, &visit);
    plan.request_headers.apply(&mut headers.clone());
    if let Some(Answer::Redirect(_, to)) = &plan.answer {
        assert!(!to.as_bytes().starts_with(b"//") && !to.as_bytes().contains(&b'\\'), "{to:?}");
    }
    let key = plan.cache_key.and_then(|rule| content.rules[rule].cache_key.as_ref());
    let options = Options { key: key.map(|key| key.to_rule().into()), ..Options::default() };
    assert!(
        Key::new(&uri, &headers, &options)
            .url()
            .windows(path.len())
            .any(|url| url == path.as_bytes())
    );
}

pub fn seeds() -> Vec<Vec<u8>> {
    crate::texts(&[
        "{ match.path = '/o/*', redirect = '/{rest}{query}' }\n/o/%2f%5c/evil.test;a/b%00c?a=%0d%0a&b[]=1",
        "{ redirect = '{path}/' }\n//evil.test/%5c/a;b/%2e%2ex?//evil.test/%5c/a;b/%2e%2e",
        "{ match = { cookie = 'a_*=1', not.query = 'b' }, cache_key = { query = 'c*', cookies = 'a*' } }\n\
         /a?+c.d[e]=1;f&%63=2\ncookie: a.b=1; %61[=2",
        "{ match = { header = 'x: *a', client = '192.0.2.0/24' }, request_headers.set.y = '{host}{client}' }\n/\nx: ba",
    ])
}
