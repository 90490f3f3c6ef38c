//! A DNS server's reply to an update: without the key, none passes as a success.

pub fn run(input: &[u8]) {
    assert!(!acme::check_update_reply(input));
}

pub fn seeds() -> Vec<Vec<u8>> {
    let head = b"\x12\x34\xa8\x00\x00\x01\x00\x00\x00\x00\x00\x01\x01a\x04test\x00\x00\x06\x00\x01";
    let tsig = b"\x03key\xc0\x0c\x00\xfa\x00\xff\x00\x00\x00\x00\x00\x3d\x0bhmac-sha256\x00\
        \x00\x00\x00\x00\x00\x00\x01\x2c\x00\x20";
    vec![[&head[..], tsig, &[7; 32], b"\x12\x34\x00\x00\x00\x00"].concat()]
}
