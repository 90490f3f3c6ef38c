//! The first bytes that a router gets: a ClientHello, or the head of a request.

use edge::router::{Greeting, Name};

pub fn run(input: &[u8]) {
    let read = |mut greeting: Greeting, piece: usize| {
        let name = input.chunks(piece).find_map(|piece| greeting.feed(piece));
        assert!(input.starts_with(&greeting.into_bytes()));
        name
    };
    assert_eq!(read(Greeting::http(), usize::MAX), read(Greeting::http(), 3));
    // What follows a hello in the same read can spoil it, but can never change its name.
    if let Some(whole @ Name::Given(_)) = read(Greeting::tls(), usize::MAX) {
        assert_eq!(read(Greeting::tls(), 3), Some(whole));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    // One cipher suite, `server_name` and `signature_algorithms`.
    let hello = [
        &b"\x16\x03\x01\x00\x46\x01\x00\x00\x42\x03\x03"[..],
        &[7; 32],
        b"\x00\x00\x02\xc0\x2b\x01\x00\x00\x17",
        b"\x00\x00\x00\x0b\x00\x09\x00\x00\x06a.test",
        b"\x00\x0d\x00\x04\x00\x02\x04\x03",
    ]
    .concat();
    assert_eq!(Greeting::tls().feed(&hello), Some(Name::Given("a.test".into())));
    let mut seeds = crate::texts(&[
        "GET /a HTTP/1.1\r\nAccept: */*\r\nHost: A.test.:80\r\n\r\n",
        "\r\nGET http://[::1]:80/?a HTTP/1.0\n\n",
    ]);
    seeds.push(hello);
    seeds
}
