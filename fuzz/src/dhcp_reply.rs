//! A DHCP server's reply. The input is its options.

use boot::DhcpReply;

pub fn run(options: &[u8]) {
    assert_eq!(DhcpReply::parse(options, *b"none"), None);
    let head =
        [&[2, 1, 6, 0][..], b"ours", &[0; 8], &[192, 0, 2, 5], &[0; 216], &[99, 130, 83, 99]];
    if let Some(reply) = DhcpReply::parse(&[&head.concat(), options].concat(), *b"ours") {
        assert!(reply.address.addr().octets() == [192, 0, 2, 5] && reply.dns.len() <= 3);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let needed = [53, 1, 5, 54, 4, 192, 0, 2, 1];
    let more = [1, 4, 255, 255, 255, 0, 0, 6, 4, 192, 0, 2, 3, 26, 2, 5, 0, 51, 4, 0, 0, 1, 0, 255];
    vec![needed.into(), [&needed[..], &more].concat()]
}
