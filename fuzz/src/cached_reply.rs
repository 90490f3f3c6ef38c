//! The headers that the cache reads: a request's, an empty line, then its reply's. No answer has a
//! cookie, or names bytes outside the body.

use cache::{ContentRange, Freshness, Handling, Key, Options, PurgeLog, Purged, Stored};
use clock::Time;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri};

const LENGTH: u64 = 100;

pub fn run(input: &[u8]) {
    let mut lines = input.split(|&byte| byte == b'\n').take(200);
    let [request, reply] = [(); 2].map(|()| {
        let fields = lines.by_ref().take_while(|line| !line.is_empty()).filter_map(|line| {
            let (name, value) = line.split_at(line.iter().position(|&byte| byte == b':')?);
            let value = HeaderValue::from_bytes(value[1..].trim_ascii()).ok()?;
            Some((HeaderName::from_bytes(name).ok()?, value))
        });
        fields.collect::<HeaderMap>()
    });
    let (options, now) = (Options::default(), Time::from_secs(1_893_456_000));
    let uri = Uri::from_static("/a/b?c=%41");
    let key = Key::new(&uri, &request, &options);
    assert!(
        cache::invalidated_urls(&key, &uri, &reply, &options).iter().any(|url| url == key.url())
    );
    if let Some(range) = ContentRange::of(&reply) {
        assert!(range.part.start < range.part.end && range.part.end <= range.total);
    }

    let Handling::Lookup(demand) = Handling::of(&Method::GET, &request, &options) else { return };
    let judged = Freshness::judge(&request, &demand, StatusCode::OK, &reply, &options, now);
    assert!(judged.is_err() || !reply.contains_key("set-cookie"));
    let freshness = judged.unwrap_or(Freshness::spent(now));
    freshness.reuse(&demand, false, now);
    let stored = Stored::new(StatusCode::OK, &reply, Some(LENGTH), freshness, &options, now);
    let answer = stored.answer(&request, &demand, now);
    assert!(answer.body.start <= answer.body.end && answer.body.end <= LENGTH);
    assert!(!answer.headers.contains_key("set-cookie"));
    assert!(!stored.updated(&reply).contains_key("set-cookie"));
    let selector = stored.vary().select(&request);
    assert_eq!(selector.iter().filter(|&&byte| byte == b'\n').count(), stored.vary().names().len());
    assert_eq!(PurgeLog::default().judge(0, &key, &stored, &options), Purged::No);
}

pub fn seeds() -> Vec<Vec<u8>> {
    crate::texts(&[
        "host: a.test:443\nrange: bytes=1-9, 5-, -3\nif-range: \"a\"\n\netag: \"a\"\ncache-control: max-age=60, x=\"a\\\"b\"\nage: 3",
        "if-none-match: W/\"a\", *\naccept: a, b\ncache-control: max-stale\n\nvary: Accept, cookie\ncdn-cache-control: s-maxage=1;public\ncache-tag: a,b",
        "if-modified-since: Sunday, 06-Nov-94 08:49:37 GMT\n\nlast-modified: Sun Nov  6 08:49:37 1994\nexpires: Wed, 01 Jan 2031 00:00:00 GMT",
        "host: a.test\n\nlocation: ../x/./y?z#f\ncontent-location: //a.test/b\ncontent-range: bytes 0-4/5\nset-cookie: a=b\nconnection: date",
    ])
}
