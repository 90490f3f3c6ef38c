//! The PROXY protocol's header.

use edge::ProxyHeader;

pub fn run(input: &[u8]) {
    let parsed = ProxyHeader::parse(input);
    if let ProxyHeader::Whole { length, .. } = parsed {
        assert_eq!(ProxyHeader::parse(&input[..length]), parsed);
        assert_eq!(ProxyHeader::parse(&input[..length - 1]), ProxyHeader::Incomplete);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    crate::texts(&[
        "PROXY TCP4 192.0.2.7 192.0.2.1 50000 443\r\nGET /",
        "PROXY TCP6 2001:db8::7 ::1 1 443\r\n",
        "PROXY UNKNOWN\r\n",
        "\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\n\0\0\x07\n\0\0\x01\0\x01\0\x50",
        "\r\n\r\n\0\r\nQUIT\n\x20\0\0\0",
    ])
}
