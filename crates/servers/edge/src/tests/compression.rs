use std::io::Read;
use std::time::Duration;

use super::Rig;
use super::client::Reply;
use super::origin::pattern;

fn rig() -> Rig {
    let rig = Rig::start();
    rig.set_rules("[[rule]]\ncompress = true");
    rig
}

fn decoder<'a>(encoding: &str, bytes: &'a [u8]) -> Box<dyn Read + 'a> {
    match encoding {
        "gzip" => Box::new(flate2::read::GzDecoder::new(bytes)),
        "br" => Box::new(brotli::Decompressor::new(bytes, 4096)),
        "zstd" => Box::new(zstd::Decoder::new(bytes).unwrap()),
        _ => Box::new(bytes),
    }
}

fn decoded(reply: &Reply) -> Vec<u8> {
    let mut bytes = Vec::new();
    decoder(reply.field("content-encoding"), &reply.body).read_to_end(&mut bytes).unwrap();
    bytes
}

fn accepting(encoding: &str) -> String {
    format!("Accept-Encoding: {encoding}\r\n")
}

#[test]
fn each_form_is_made_once_and_decodes_to_the_origins_bytes() {
    let rig = rig();
    let mut client = rig.connect("a.test");
    for is_hit in [false, true] {
        for (encoding, tag) in
            [("gzip", "W/\"1\""), ("br", "W/\"1\""), ("zstd", "W/\"1\""), ("", "\"1\"")]
        {
            let accepted = accepting(&format!("{encoding}, unknown-{is_hit}"));
            let reply = client.ask("GET /text/200000", &accepted).reply();
            let fields = ["content-encoding", "etag", "vary"].map(|name| reply.field(name));
            assert_eq!((reply.is_hit(), fields), (is_hit, [encoding, tag, "Accept-Encoding"]));
            assert!(
                decoded(&reply) == pattern(200_000)
                    && (encoding.is_empty() || reply.body.len() < 20_000)
            );
        }
    }
    assert_eq!(rig.origin.requests(), 4);
}

#[test]
fn nothing_is_compressed_without_a_rule() {
    let reply = Rig::start().connect("a.test").ask("GET /text/9000", &accepting("gzip")).reply();
    assert_eq!((reply.body.len(), reply.field("vary")), (9000, ""));
}

#[test]
fn what_must_not_or_need_not_be_compressed_is_left_alone() {
    let rig = rig();
    let mut client = rig.connect("a.test");
    for (path, length) in [
        ("/text/255", 255),
        ("/text/9000?content-type=image/png", 9000),
        ("/text/9000?cache-control=no-transform", 9000),
        ("/text/9000?content-encoding=gzip", 9000),
    ] {
        assert!(
            client.ask(&format!("GET {path}"), &accepting("gzip")).reply().body == pattern(length),
            "{path}"
        );
    }
    client.get("/text/9000");
    let part =
        client.ask("GET /text/9000", "Accept-Encoding: gzip\r\nRange: bytes=1-2\r\n").reply();
    assert_eq!((part.status, part.body), (206, vec![1, 2]));
}

#[test]
fn a_compressed_form_survives_revalidation() {
    let rig = rig();
    let mut client = rig.connect("a.test");
    let mut ask =
        |fields: &str| client.ask("GET /text/9000?vary=x", &(accepting("br") + fields)).reply();
    let first = ask("");
    (rig.advance)(Duration::from_secs(601));
    let second = ask("");
    assert!(second.field("cache-status").contains("304") && second.body == first.body);
    assert_eq!((second.field("etag"), second.field("content-encoding")), ("W/\"1\"", "br"));
    assert!(second.headers.get_all("vary").iter().any(|name| name == "Accept-Encoding"));
    assert_eq!(ask("If-None-Match: W/\"1\"\r\n").status, 304);
}

#[test]
fn what_the_origin_has_sent_reaches_the_visitor_before_it_ends() {
    let rig = rig();
    for encoding in ["gzip", "br", "zstd"] {
        let mut client = rig.connect("a.test");
        let head = client.ask("GET /pieces/html", &accepting(encoding)).head();
        assert_eq!(head.field("content-encoding"), encoding);
        let (mut so_far, mut first) = (Vec::new(), [0; 5]);
        while decoder(encoding, &so_far).read_exact(&mut first).is_err() {
            so_far.extend(client.chunk());
        }
        assert_eq!(&first, b"first");
    }
}
