//! HTTP/2 frame by frame, by the sections of RFC 9113 and RFC 7541.

use crate::harness::{Http, Origin, Phoenix, Wire};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const PRIORITY: u8 = 2;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PUSH_PROMISE: u8 = 5;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const CONTINUATION: u8 = 9;

const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
const PADDED: u8 = 8;

const PROTOCOL_ERROR: u8 = 1;
const FLOW_CONTROL_ERROR: u8 = 3;
const STREAM_CLOSED: u8 = 5;
const FRAME_SIZE_ERROR: u8 = 6;
const COMPRESSION_ERROR: u8 = 9;

const GET: [(&str, &str); 4] =
    [(":method", "GET"), (":scheme", "https"), (":authority", "localhost"), (":path", "/")];

#[derive(Debug)]
struct Frame {
    kind: u8,
    flags: u8,
    payload: Vec<u8>,
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = u32::try_from(payload.len()).unwrap().to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// Short literals with no indexing (RFC 7541, 6.2.2).
fn block(fields: &[(&str, &str)]) -> Vec<u8> {
    let text = |text: &str| [&[u8::try_from(text.len()).unwrap()], text.as_bytes()].concat();
    fields.iter().flat_map(|(name, value)| [vec![0], text(name), text(value)].concat()).collect()
}

fn request(stream: u32, fields: &[(&str, &str)]) -> Vec<u8> {
    frame(HEADERS, END_HEADERS | END_STREAM, stream, &block(fields))
}

fn setting(id: u16, value: u32) -> Vec<u8> {
    frame(SETTINGS, 0, 0, &[&id.to_be_bytes()[..], &value.to_be_bytes()].concat())
}

fn connect(phoenix: &Phoenix) -> Wire {
    let mut wire = phoenix.client().wire(Http::H2);
    wire.send([&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(SETTINGS, 0, 0, &[])].concat());
    assert_eq!(next(&mut wire, &[SETTINGS]).unwrap().flags, 0);
    assert_eq!(next(&mut wire, &[SETTINGS]).unwrap().flags, ACK);
    wire.send(frame(SETTINGS, ACK, 0, &[]));
    wire
}

/// The next frame of one of these kinds, or `None` if the edge closes first.
fn next(wire: &mut Wire, kinds: &[u8]) -> Option<Frame> {
    loop {
        let head = match wire.try_bytes(9) {
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => panic!("no answer"),
            head => head.ok()?,
        };
        let length = head[..3].iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte));
        let payload = wire.try_bytes(length).ok()?;
        if kinds.contains(&head[3]) {
            return Some(Frame { kind: head[3], flags: head[4], payload });
        }
    }
}

/// Sends each case on a connection of its own, and expects GOAWAY or RST_STREAM with its code.
/// PROTOCOL_ERROR may stand in for a more exact one (RFC 9113, 5.4).
fn expect_errors(cases: &[(&str, Vec<u8>, u8)]) {
    // An origin that never answers keeps each stream open.
    let origin = Origin::start(|_| {});
    let phoenix = Phoenix::proxy(&origin);
    let mut wrong = Vec::new();
    for (case, bytes, expected) in cases {
        let answer = next(connect(&phoenix).send(bytes), &[GOAWAY, RST_STREAM]);
        let code = answer.map(|frame| frame.payload[if frame.kind == GOAWAY { 7 } else { 3 }]);
        if code != Some(*expected) && code != Some(PROTOCOL_ERROR) {
            wrong.push(format!("{case}: {code:?}"));
        }
    }
    assert_eq!(wrong, [""; 0]);
}

#[test]
fn a_frame_of_the_wrong_size_or_on_the_wrong_stream_is_an_error() {
    let open = frame(HEADERS, END_HEADERS, 1, &block(&GET));
    let on_open = |frame: Vec<u8>| [open.clone(), frame].concat();
    let most = 0x7fff_ffff_u32.to_be_bytes();
    expect_errors(&[
        ("6.1 DATA on stream 0", frame(DATA, 0, 0, b"a"), PROTOCOL_ERROR),
        ("6.1 too much padding", on_open(frame(DATA, PADDED, 1, &[9, 0])), PROTOCOL_ERROR),
        ("6.2 HEADERS on stream 0", request(0, &GET), PROTOCOL_ERROR),
        ("6.3 PRIORITY on stream 0", frame(PRIORITY, 0, 0, &[0, 0, 0, 1, 0]), PROTOCOL_ERROR),
        ("6.3 short PRIORITY", frame(PRIORITY, 0, 1, &[0; 4]), FRAME_SIZE_ERROR),
        ("6.4 RST_STREAM on stream 0", frame(RST_STREAM, 0, 0, &[0; 4]), PROTOCOL_ERROR),
        ("6.4 short RST_STREAM", on_open(frame(RST_STREAM, 0, 1, &[0; 3])), FRAME_SIZE_ERROR),
        ("6.5 an ACK with a payload", frame(SETTINGS, ACK, 0, &[0; 6]), FRAME_SIZE_ERROR),
        ("6.5 SETTINGS on a stream", frame(SETTINGS, 0, 1, &[]), PROTOCOL_ERROR),
        ("6.5 short SETTINGS", frame(SETTINGS, 0, 0, &[0; 3]), FRAME_SIZE_ERROR),
        ("6.5.2 ENABLE_PUSH of 2", setting(2, 2), PROTOCOL_ERROR),
        ("6.5.2 a window of 2^31", setting(4, 1 << 31), FLOW_CONTROL_ERROR),
        ("6.5.2 a small MAX_FRAME_SIZE", setting(5, 16_383), PROTOCOL_ERROR),
        ("6.5.2 a large MAX_FRAME_SIZE", setting(5, 1 << 24), PROTOCOL_ERROR),
        ("6.7 PING on a stream", frame(PING, 0, 1, &[0; 8]), PROTOCOL_ERROR),
        ("6.7 short PING", frame(PING, 0, 0, &[0; 6]), FRAME_SIZE_ERROR),
        ("6.9 an increment of 0", frame(WINDOW_UPDATE, 0, 0, &[0; 4]), PROTOCOL_ERROR),
        ("6.9 short WINDOW_UPDATE", frame(WINDOW_UPDATE, 0, 0, &[1; 3]), FRAME_SIZE_ERROR),
        ("6.9.1 a connection's window", frame(WINDOW_UPDATE, 0, 0, &most), FLOW_CONTROL_ERROR),
        ("6.9.1 a stream's window", on_open(frame(WINDOW_UPDATE, 0, 1, &most)), FLOW_CONTROL_ERROR),
    ]);
}

#[test]
fn a_frame_out_of_turn_is_an_error() {
    let begun = frame(HEADERS, END_STREAM, 1, &block(&GET));
    let promise = [&[0, 0, 0, 2][..], &block(&GET)].concat();
    let data = frame(DATA, 0, 1, b"a");
    expect_errors(&[
        ("5.1 DATA while idle", data.clone(), PROTOCOL_ERROR),
        ("5.1 RST_STREAM while idle", frame(RST_STREAM, 0, 1, &[0; 4]), PROTOCOL_ERROR),
        ("5.1 WINDOW_UPDATE while idle", frame(WINDOW_UPDATE, 0, 1, &[0, 0, 0, 1]), PROTOCOL_ERROR),
        ("5.1 DATA after the end", [request(1, &GET), data.clone()].concat(), STREAM_CLOSED),
        ("5.1.1 an even stream", request(2, &GET), PROTOCOL_ERROR),
        ("5.1.1 a lower stream", [request(5, &GET), request(3, &GET)].concat(), PROTOCOL_ERROR),
        ("6.10 a stray CONTINUATION", frame(CONTINUATION, END_HEADERS, 1, &[]), PROTOCOL_ERROR),
        ("6.10 DATA inside a block", [begun.clone(), data].concat(), PROTOCOL_ERROR),
        ("6.10 another stream inside a block", [begun, request(3, &GET)].concat(), PROTOCOL_ERROR),
        ("8.4 a client's push", frame(PUSH_PROMISE, END_HEADERS, 1, &promise), PROTOCOL_ERROR),
    ]);
}

#[test]
fn a_malformed_field_section_is_an_error() {
    let with = |field| request(1, &[&GET[..], &[field]].concat());
    let raw = |bytes: &[u8]| frame(HEADERS, END_HEADERS | END_STREAM, 1, bytes);
    let declared =
        frame(HEADERS, END_HEADERS, 1, &block(&[&GET[..], &[("content-length", "2")]].concat()));
    expect_errors(&[
        (
            "8.1.1 a short body",
            [declared, frame(DATA, END_STREAM, 1, b"a")].concat(),
            PROTOCOL_ERROR,
        ),
        ("8.2.1 a capital letter", with(("X-A", "1")), PROTOCOL_ERROR),
        ("8.2.1 a line break", with(("x-a", "1\r\nx-b: 2")), PROTOCOL_ERROR),
        ("8.2.2 Connection", with(("connection", "close")), PROTOCOL_ERROR),
        ("8.2.2 Transfer-Encoding", with(("transfer-encoding", "chunked")), PROTOCOL_ERROR),
        ("8.2.2 TE", with(("te", "gzip")), PROTOCOL_ERROR),
        ("8.3 an unknown pseudo-header", with((":other", "1")), PROTOCOL_ERROR),
        ("8.3 a response's pseudo-header", with((":status", "200")), PROTOCOL_ERROR),
        ("8.3 a second path", with((":path", "/b")), PROTOCOL_ERROR),
        (
            "8.3 a late pseudo-header",
            request(1, &[&[("a", "1")], &GET[..]].concat()),
            PROTOCOL_ERROR,
        ),
        ("8.3.1 no method", request(1, &GET[1..]), PROTOCOL_ERROR),
        ("8.3.1 no path", request(1, &GET[..3]), PROTOCOL_ERROR),
        ("HPACK 2.3.3 an index past the table", raw(&[0xfe]), COMPRESSION_ERROR),
        ("HPACK 6.1 index 0", raw(&[0x80]), COMPRESSION_ERROR),
        ("HPACK 6.3 too large a table", raw(&[0x3f, 0xff, 0xff, 0x7f]), COMPRESSION_ERROR),
    ]);
}

#[test]
fn unusual_but_valid_frames_are_served() {
    let origin = Origin::saying("hello");
    let phoenix = Phoenix::proxy(&origin);
    let fields = block(&GET);
    let before = |frame: Vec<u8>| [frame, request(1, &GET)].concat();
    let split = [
        frame(HEADERS, END_STREAM, 1, &fields[..5]),
        frame(CONTINUATION, END_HEADERS, 1, &fields[5..]),
    ];
    let padded = [&[3], &fields[..], &[0; 3]].concat();
    for (case, bytes) in [
        ("4.1 an unknown kind of frame", before(frame(0xee, 0xff, 0, b"a"))),
        ("4.1 the reserved bit", request(1 << 31 | 1, &GET)),
        ("6.2 padding", frame(HEADERS, END_HEADERS | END_STREAM | PADDED, 1, &padded)),
        ("6.3 PRIORITY while idle", before(frame(PRIORITY, 0, 9, &[0, 0, 0, 0, 7]))),
        ("6.5.2 an unknown setting", before(setting(0xeeee, 1))),
        ("6.10 a block in two frames", split.concat()),
        ("8.2.2 TE: trailers", request(1, &[&GET[..], &[("te", "trailers")]].concat())),
    ] {
        let answer = next(connect(&phoenix).send(bytes), &[DATA, RST_STREAM, GOAWAY]).expect(case);
        assert_eq!((answer.kind, &*answer.payload), (DATA, &b"hello"[..]), "{case}");
    }
}

#[test]
fn pings_are_echoed_and_the_visitors_window_is_obeyed() {
    let origin = Origin::saying("hello");
    let phoenix = Phoenix::proxy(&origin);
    let mut wire = connect(&phoenix);
    wire.send([setting(4, 2), request(1, &GET)].concat());
    assert_eq!(next(&mut wire, &[DATA]).unwrap().payload, b"he");
    let echo = next(wire.send(frame(PING, 0, 0, b"12345678")), &[DATA, PING]).unwrap();
    assert_eq!((echo.kind, echo.flags, &*echo.payload), (PING, ACK, &b"12345678"[..]));
    wire.send(frame(WINDOW_UPDATE, 0, 1, &[0, 0, 0, 3]));
    assert_eq!(next(&mut wire, &[DATA]).unwrap().payload, b"llo");
}
