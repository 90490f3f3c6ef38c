//! A request's head, made unambiguous before the cache or the origin sees it, and the fields that
//! a proxy takes out.

use std::net::Ipv6Addr;

use http::header::{CONNECTION, CONTENT_LENGTH, EXPECT, HOST, TE, TRANSFER_ENCODING, UPGRADE};
use http::uri::{Authority, PathAndQuery};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version};

use crate::refusal::Refusal;

pub(crate) const CDN_LOOP: HeaderName = HeaderName::from_static("cdn-loop");

/// A DNS name, a colon and a port.
const LONGEST_AUTHORITY: usize = 254 + 6;

/// What a request asked of this hop.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Wishes {
    pub(crate) websocket: bool,
}

/// Checks a request, and leaves it with one canonical [`authority`] and with no field that is
/// meant for this hop or that only a proxy may set. An ordinary request is not changed.
pub(crate) fn vet<B>(request: &mut Request<B>, head_limit: usize) -> Result<Wishes, Refusal> {
    if matches!(*request.method(), Method::CONNECT | Method::TRACE) {
        return Err(Refusal::Method);
    }
    let target = request.uri().path_and_query().map_or("/", PathAndQuery::as_str);
    if target.len() > head_limit / 2 {
        return Err(Refusal::LongTarget);
    }
    let path = request.uri().path();
    if !path.starts_with('/') && (path != "*" || request.method() != Method::OPTIONS) {
        return Err(Refusal::Malformed);
    }

    let (mut size, mut hosts, mut host, mut unusual) = (target.len(), 0, None, false);
    for (name, value) in request.headers() {
        size += name.as_str().len() + value.len() + ": \r\n".len();
        if name == HOST {
            (hosts, host) = (hosts + 1, Some(value));
        } else if name == CONNECTION {
            // Nearly every browser sends this, and it names no other field.
            unusual |= !value.as_bytes().eq_ignore_ascii_case(b"keep-alive");
        } else {
            unusual |= name == EXPECT || is_hop_by_hop(name) || is_proxy_claim(name);
        }
    }
    if size > head_limit {
        return Err(Refusal::LargeHead);
    }

    // RFC 9112, 3.2 and RFC 9113, 8.3.1.
    let http2 = request.version() == Version::HTTP_2;
    let host = host.map(|host| host.to_str().map_err(|_| Refusal::BadHost)).transpose()?;
    let given = match (request.uri().authority().map(Authority::as_str), host) {
        _ if hosts > 1 => return Err(Refusal::BadHost),
        (Some(target), Some(host)) if http2 && !target.eq_ignore_ascii_case(host) => {
            return Err(Refusal::BadHost);
        }
        (_, None) if request.version() == Version::HTTP_11 => return Err(Refusal::BadHost),
        (None, None) if http2 => return Err(Refusal::BadHost),
        (target, host) => target.or(host),
    };
    if let Some(given) = given {
        let twice = host.is_some() && request.uri().authority().is_some();
        if twice || !is_canonical(given) {
            let canonical = canonical(given).ok_or(Refusal::BadHost)?;
            set_authority(request, &canonical)?;
        }
    }
    if !unusual {
        return Ok(Wishes::default());
    }
    // No other upgrade is passed on: HTTP/2 in a tunnel would get around every rule.
    let websocket = (request.version(), request.method()) == (Version::HTTP_11, &Method::GET)
        && has_token(request.headers(), &CONNECTION, "upgrade")
        && has_token(request.headers(), &UPGRADE, "websocket");
    clean(request.headers_mut())?;
    Ok(Wishes { websocket })
}

/// The hop-by-hop fields of a WebSocket's request, and of its response (RFC 6455, 4).
pub(crate) fn add_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// The host and any port of a vetted request. Only HTTP/1.0 may leave it empty.
pub(crate) fn authority<B>(request: &Request<B>) -> &str {
    match request.uri().authority() {
        Some(authority) => authority.as_str(),
        None => request.headers().get(HOST).and_then(|host| host.to_str().ok()).unwrap_or_default(),
    }
}

/// A vetted authority without its port or brackets, as a [`notation::Domain`] is written.
pub(crate) fn host(authority: &str) -> &str {
    match authority.strip_prefix('[') {
        Some(address) => address.split(']').next(),
        None => authority.split(':').next(),
    }
    .unwrap_or_default()
}

pub(crate) fn set_authority<B>(request: &mut Request<B>, authority: &str) -> Result<(), Refusal> {
    let host = HeaderValue::from_str(authority).map_err(|_| Refusal::BadHost)?;
    request.headers_mut().insert(HOST, host);
    let uri = request.uri();
    if uri.authority().is_some() {
        let target =
            uri.query().map_or(uri.path().into(), |query| format!("{}?{query}", uri.path()));
        *request.uri_mut() = Uri::try_from(target).map_err(|_| Refusal::Malformed)?;
    }
    Ok(())
}

fn is_canonical(authority: &str) -> bool {
    let (name, port) = authority.split_once(':').unwrap_or((authority, "443"));
    let in_name = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'.');
    authority.len() <= LONGEST_AUTHORITY
        && name.bytes().all(in_name)
        && !name.is_empty()
        && !name.starts_with('.')
        && !name.ends_with('.')
        && is_port(port)
}

fn is_port(text: &str) -> bool {
    text.len() <= 5 && !text.starts_with('+') && text.parse::<u16>().is_ok()
}

fn canonical(authority: &str) -> Option<String> {
    let authority = authority.strip_suffix(':').unwrap_or(authority).to_ascii_lowercase();
    if let Some(bracketed) = authority.strip_prefix('[') {
        let (address, port) = bracketed.split_once(']')?;
        let address: Ipv6Addr = address.parse().ok()?;
        let sound = port.is_empty() || port.strip_prefix(':').is_some_and(is_port);
        return sound.then(|| format!("[{address}]{port}"));
    }
    let (name, port) = authority.split_at(authority.find(':').unwrap_or(authority.len()));
    Some([name.strip_suffix('.').unwrap_or(name), port].concat()).filter(|text| is_canonical(text))
}

fn clean(headers: &mut HeaderMap) -> Result<(), Refusal> {
    let is =
        |value: &HeaderValue, word: &str| value.as_bytes().eq_ignore_ascii_case(word.as_bytes());
    let mut codings = headers.get_all(TRANSFER_ENCODING).iter();
    if let Some(coding) = codings.next() {
        // We frame the body anew, so any other coding would be lost on the way.
        if !is(coding, "chunked") || codings.next().is_some() {
            return Err(Refusal::Coding);
        }
        headers.remove(CONTENT_LENGTH);
    }
    // hyper sends the 100 when the origin is ready for the body.
    if !headers.get_all(EXPECT).iter().all(|expectation| is(expectation, "100-continue")) {
        return Err(Refusal::Expectation);
    }
    let takes_trailers = has_token(headers, &TE, "trailers");
    drop_hop_by_hop(headers);
    remove_where(headers, |name| name == EXPECT || is_proxy_claim(name));
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    Ok(())
}

/// An origin may merge trailers into the head, so they get no more trust than it.
pub(crate) fn clean_trailers(trailers: &mut HeaderMap) {
    let frames = |name: &HeaderName| name == HOST || name == CONTENT_LENGTH;
    remove_where(trailers, |name| frames(name) || is_hop_by_hop(name) || is_proxy_claim(name));
}

/// RFC 9110, 7.6.1. `Connection` cannot take away what routes or frames a message.
pub(crate) fn drop_hop_by_hop(headers: &mut HeaderMap) {
    let named: Vec<_> = tokens(headers, &CONNECTION)
        .filter(|token| !token.eq_ignore_ascii_case(b"keep-alive"))
        .filter_map(|token| HeaderName::from_bytes(token).ok())
        .filter(|name| name != HOST && name != CONTENT_LENGTH && name != CDN_LOOP)
        .collect();
    for name in named {
        headers.remove(name);
    }
    while let Some(name) = headers.keys().find(|name| is_hop_by_hop(name)).cloned() {
        headers.remove(name);
    }
}

fn remove_where(headers: &mut HeaderMap, unwanted: impl Fn(&HeaderName) -> bool) {
    let names: Vec<_> = headers.keys().filter(|name| unwanted(name)).cloned().collect();
    for name in names {
        headers.remove(name);
    }
}

pub(crate) fn tokens<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let values = headers.get_all(name).into_iter();
    values.flat_map(|value| value.as_bytes().split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

pub(crate) fn has_token(headers: &HeaderMap, name: &HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|found| found.eq_ignore_ascii_case(token.as_bytes()))
}

fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
            | "http2-settings"
            | "keep-alive"
            | "proxy-authenticate"
            | "proxy-authentication-info"
            | "proxy-authorization"
            | "proxy-connection"
            | "te"
            | "transfer-encoding"
            | "upgrade"
    )
}

/// Fields that origins believe because only a proxy should set them. CGI reads `_` as `-`, so
/// those spellings count too, and it turns `Proxy` into the variable `HTTP_PROXY`.
fn is_proxy_claim(name: &HeaderName) -> bool {
    let is_claim = |name: &str| {
        name.starts_with("x-forwarded")
            || matches!(
                name,
                "cf-connecting-ip"
                    | "client-ip"
                    | "fastly-client-ip"
                    | "forwarded"
                    | "forwarded-for"
                    | "front-end-https"
                    | "proxy"
                    | "true-client-ip"
                    | "x-client-ip"
                    | "x-cluster-client-ip"
                    | "x-host"
                    | "x-original-forwarded-for"
                    | "x-original-host"
                    | "x-original-url"
                    | "x-real-ip"
                    | "x-rewrite-url"
                    | "x-url-scheme"
            )
    };
    let name = name.as_str();
    is_claim(name) || (name.contains('_') && is_claim(&name.replace('_', "-")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn vetted(target: &str, fields: &[(&str, &str)]) -> Result<Request<()>, Refusal> {
        let builder = fields
            .iter()
            .fold(Request::get(target), |so_far, field| so_far.header(field.0, field.1));
        let mut request = builder.body(()).unwrap();
        vet(&mut request, 8192).map(|_| request)
    }

    #[test]
    fn every_spelling_of_a_host_is_the_same_host() {
        for (given, expected, name) in [
            ("Example.COM.", "example.com", "example.com"),
            ("example.com.:8443", "example.com:8443", "example.com"),
            ("example.com:", "example.com", "example.com"),
            ("[0:0::1]:443", "[::1]:443", "::1"),
        ] {
            let request = vetted("/", &[("host", given)]).unwrap();
            assert_eq!((authority(&request), host(authority(&request))), (expected, name));
        }
    }

    #[test]
    fn a_host_that_could_be_read_in_two_ways_is_refused() {
        for given in [
            "", "a@b", "a/b", "a b", "a:1:2", "a:+1", "a:65536", "a,b", "*.a", ".a", "a..", "[a]",
            "a:1\"",
        ] {
            assert!(matches!(vetted("/", &[("host", given)]), Err(Refusal::BadHost)), "{given}");
        }
        assert!(matches!(vetted("/", &[]), Err(Refusal::BadHost)));
        assert!(matches!(vetted("/", &[("host", "a"), ("host", "a")]), Err(Refusal::BadHost)));
    }

    #[test]
    fn an_absolute_target_overrides_host() {
        let request = vetted("https://a.test?q", &[("host", "b.test")]).unwrap();
        assert_eq!((request.uri().to_string(), authority(&request)), ("/?q".into(), "a.test"));
    }

    #[test]
    fn connection_cannot_remove_the_host_or_the_length() {
        let fields = [
            ("host", "a"),
            ("content-length", "1"),
            ("x", "1"),
            ("connection", "Host, content-length,X"),
        ];
        let request = vetted("/", &fields).unwrap();
        let mut names: Vec<_> = request.headers().keys().map(HeaderName::as_str).collect();
        names.sort_unstable();
        assert_eq!(names, ["content-length", "host"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn a_vetted_host_stays_as_it_is_when_vetted_again(given in r"[\[]?[aF1.:@/\-]{0,6}[\]]?(:[0-9+]{0,3})?") {
            if let Ok(once) = vetted("/", &[("host", &given)]) {
                let twice = vetted("/", &[("host", authority(&once))]).unwrap();
                prop_assert_eq!(authority(&twice), authority(&once));
                prop_assert!(authority(&once).parse::<Authority>().is_ok());
            }
        }
    }
}
