//! The name that a visitor asks for, read from the first bytes of a connection however they are cut.

use std::fmt;

use rustls::server::Acceptor;

use crate::head;

/// A ClientHello has at most 64 KiB, and the headers of its records come on top.
const LIMIT: usize = 128 << 10;
const LONGEST_NAME: usize = 253;

/// It keeps every byte that it is given, for the route to get.
pub struct Greeting {
    bytes: Vec<u8>,
    /// How many of them have been looked at.
    read: usize,
    kind: Kind,
}

enum Kind {
    Tls(Box<Acceptor>),
    Http { line_start: usize, has_request_line: bool },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Name {
    /// In lower case, with no final dot and no port.
    Given(String),
    /// The greeting is sound, and has none.
    Absent,
    Unreadable,
}

impl Greeting {
    /// For a ClientHello's `server_name`.
    pub fn tls() -> Self {
        Self { bytes: Vec::new(), read: 0, kind: Kind::Tls(Box::default()) }
    }

    /// For the host of the first HTTP/1 request.
    pub fn http() -> Self {
        let kind = Kind::Http { line_start: 0, has_request_line: false };
        Self { bytes: Vec::new(), read: 0, kind }
    }

    /// Returns `None` while more is needed. Do not call it after that.
    pub fn feed(&mut self, more: &[u8]) -> Option<Name> {
        self.bytes.extend_from_slice(more);
        let bytes = &self.bytes[..self.bytes.len().min(LIMIT)];
        let unread = std::mem::replace(&mut self.read, bytes.len());
        let name = match &mut self.kind {
            Kind::Tls(acceptor) => server_name(acceptor, &bytes[unread..]),
            Kind::Http { line_start, has_request_line } => {
                (unread..bytes.len()).filter(|&at| bytes[at] == b'\n').find_map(|end| {
                    let line = &bytes[std::mem::replace(line_start, end + 1)..end];
                    host(line.strip_suffix(b"\r").unwrap_or(line), has_request_line)
                })
            }
        };
        name.or((bytes.len() == LIMIT).then_some(Name::Unreadable))
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}

fn server_name(acceptor: &mut Acceptor, mut bytes: &[u8]) -> Option<Name> {
    while !bytes.is_empty() {
        if !acceptor.read_tls(&mut bytes).is_ok_and(|count| count > 0) {
            return Some(Name::Unreadable);
        }
        match acceptor.accept() {
            Ok(None) => {}
            Ok(Some(hello)) => {
                return Some(hello.client_hello().server_name().map_or(Name::Absent, Name::of));
            }
            Err(_) => return Some(Name::Unreadable),
        }
    }
    None
}

/// This only picks the route. The edge behind it judges the request, and serves no other's host.
fn host(line: &[u8], has_request_line: &mut bool) -> Option<Name> {
    let line = String::from_utf8_lossy(line);
    if *has_request_line {
        let Some((field, value)) = line.split_once(':') else {
            return Some(if line.is_empty() { Name::Absent } else { Name::Unreadable });
        };
        return field.eq_ignore_ascii_case("host").then(|| Name::of(head::host(value.trim())));
    }
    // Empty lines may come first (RFC 9112, 2.2), and an absolute target overrides `Host` (3.2.2).
    *has_request_line = !line.is_empty();
    match line.split(' ').collect::<Vec<_>>()[..] {
        [""] => None,
        [_, target, _] if target.starts_with(['/', '*']) => None,
        [_, target, _] => {
            let rest = target.split_once("://").map_or(target, |(_, rest)| rest);
            rest.split(['/', '?']).next().map(head::host).map(Name::of)
        }
        _ => Some(Name::Unreadable),
    }
}

impl Name {
    fn of(text: &str) -> Self {
        match text.strip_suffix('.').unwrap_or(text) {
            "" => Self::Absent,
            name if name.len() > LONGEST_NAME => Self::Unreadable,
            name => Self::Given(name.to_ascii_lowercase()),
        }
    }
}

impl fmt::Debug for Greeting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Greeting").finish_non_exhaustive()
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A real client's first flight, in records of at most `fragment` bytes.
    pub(in crate::router) fn client_hello(name: &str, fragment: Option<usize>) -> Vec<u8> {
        let mut config = fixtures::Ca::generate().client_config();
        config.max_fragment_size = fragment;
        let name = name.to_owned().try_into().unwrap();
        let mut client = rustls::ClientConnection::new(Arc::new(config), name).unwrap();
        let mut bytes = Vec::new();
        while client.wants_write() {
            client.write_tls(&mut bytes).unwrap();
        }
        bytes
    }

    fn read(mut greeting: Greeting, bytes: &[u8], piece: usize) -> Option<Name> {
        bytes.chunks(piece).find_map(|piece| greeting.feed(piece))
    }

    fn given(name: &str) -> Option<Name> {
        Some(Name::Given(name.into()))
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn a_hello_is_read_however_records_and_segments_cut_it(
            fragment in 32..600usize,
            piece in 1..3000usize,
        ) {
            let hello = client_hello("WWW.a.test", Some(fragment));
            prop_assert_eq!(read(Greeting::tls(), &hello, piece), given("www.a.test"));
            prop_assert_eq!(read(Greeting::tls(), &hello[..hello.len() - 1], piece), None);
        }
    }

    #[test]
    fn a_hello_to_an_address_has_no_name_and_other_bytes_are_unreadable() {
        assert_eq!(read(Greeting::tls(), &client_hello("192.0.2.1", None), 99), Some(Name::Absent));
        assert_eq!(read(Greeting::tls(), b"GET / HTTP/1.1\r\n", 1), Some(Name::Unreadable));
    }

    #[test]
    fn a_requests_host_is_found_in_each_of_its_forms() {
        let long = format!("GET / HTTP/1.1\r\ncookie: {}\r\nhost: a.test\r\n", "x".repeat(LIMIT));
        for (request, name) in [
            ("GET / HTTP/1.1\r\nAccept: */*\r\nHOST:\tA.test.:80 \r\n", given("a.test")),
            ("\r\nGET /?to=http://b.test/ HTTP/1.1\nhost:a.test\n", given("a.test")),
            ("GET http://a.test:80?x HTTP/1.1\r\nhost: b.test\r\n", given("a.test")),
            ("OPTIONS * HTTP/1.1\r\nx-host: b.test\r\nhost: [::1]:80\r\n", given("::1")),
            ("GET / HTTP/1.0\r\n\r\nhost: a.test\r\n", Some(Name::Absent)),
            ("GET / HTTP/1.1\r\nhost: a.te", None),
            ("hello\r\n", Some(Name::Unreadable)),
            (&long, Some(Name::Unreadable)),
        ] {
            for piece in [1, 7, usize::MAX] {
                assert_eq!(
                    read(Greeting::http(), request.as_bytes(), piece),
                    name,
                    "{request:.80}"
                );
            }
        }
    }
}
