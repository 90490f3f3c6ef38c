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
const HAS_PRIORITY: u8 = 0x20;

const PROTOCOL_ERROR: u8 = 1;
const FLOW_CONTROL_ERROR: u8 = 3;
const STREAM_CLOSED: u8 = 5;
const FRAME_SIZE_ERROR: u8 = 6;
const REFUSED_STREAM: u8 = 7;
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
    let on_itself = [0, 0, 0, 1, 0];
    let first = |flags, payload: &[u8]| frame(HEADERS, END_HEADERS | flags, 1, payload);
    expect_errors(&[
        ("4.2 long DATA", on_open(frame(DATA, 0, 1, &[0; 16_385])), FRAME_SIZE_ERROR),
        ("4.2 long HEADERS", first(0, &[0x82; 16_385]), FRAME_SIZE_ERROR),
        ("5.3 PRIORITY on itself", frame(PRIORITY, 0, 1, &on_itself), PROTOCOL_ERROR),
        (
            "5.3 HEADERS on itself",
            first(HAS_PRIORITY, &[&on_itself[..], &block(&GET)].concat()),
            PROTOCOL_ERROR,
        ),
        ("6.2 too much padding", first(PADDED, &[9, 0x82]), PROTOCOL_ERROR),
        ("6.8 short GOAWAY", frame(GOAWAY, 0, 0, &[0; 7]), FRAME_SIZE_ERROR),
        (
            "6.9 a stream's increment of 0",
            on_open(frame(WINDOW_UPDATE, 0, 1, &[0; 4])),
            PROTOCOL_ERROR,
        ),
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
    let inside = |frame: Vec<u8>| [begun.clone(), frame].concat();
    let open = frame(HEADERS, END_HEADERS, 1, &block(&GET));
    let more = |stream| frame(CONTINUATION, END_HEADERS, stream, &block(&[("a", "1")]));
    let reset = frame(RST_STREAM, 0, 1, &[0, 0, 0, 8]);
    let one_too_many = (0..129).flat_map(|index| request(2 * index + 1, &GET)).collect();
    expect_errors(&[
        ("4.3 PRIORITY inside a block", inside(frame(PRIORITY, 0, 1, &[0; 5])), PROTOCOL_ERROR),
        ("5.1 HEADERS after the end", [request(1, &GET), request(1, &GET)].concat(), STREAM_CLOSED),
        ("5.1 DATA after a reset", [open.clone(), reset, data.clone()].concat(), STREAM_CLOSED),
        ("5.1.2 too many streams", one_too_many, REFUSED_STREAM),
        ("5.5 an unknown frame inside a block", inside(frame(0xee, 0, 1, b"a")), PROTOCOL_ERROR),
        ("6.10 CONTINUATION on stream 0", inside(more(0)), PROTOCOL_ERROR),
        ("6.10 CONTINUATION on another stream", inside(more(3)), PROTOCOL_ERROR),
        ("6.10 CONTINUATION after the block", [open.clone(), more(1)].concat(), PROTOCOL_ERROR),
        (
            "8.1 trailers that do not end the stream",
            [open, frame(HEADERS, END_HEADERS, 1, &block(&[("a", "1")]))].concat(),
            PROTOCOL_ERROR,
        ),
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
    let after_get = |bytes: &[u8]| raw(&[&block(&GET), bytes].concat());
    let huffman = |code: &[u8]| {
        after_get(&[&[0, 1, b'a', 0x80 | u8::try_from(code.len()).unwrap()], code].concat())
    };
    expect_errors(&[
        (
            "8.1.1 a long body",
            [declared.clone(), frame(DATA, END_STREAM, 1, b"abc")].concat(),
            PROTOCOL_ERROR,
        ),
        ("8.1.1 a length and no body", with(("content-length", "2")), PROTOCOL_ERROR),
        ("8.1.1 a length that is no number", with(("content-length", "-0")), PROTOCOL_ERROR),
        ("8.2.1 a NUL", with(("x-a", "1\0")), PROTOCOL_ERROR),
        ("8.2.1 a space in a name", with(("x a", "1")), PROTOCOL_ERROR),
        ("8.2.1 a colon in a name", with(("x:a", "1")), PROTOCOL_ERROR),
        ("8.2.2 Keep-Alive", with(("keep-alive", "timeout=5")), PROTOCOL_ERROR),
        ("8.2.2 Upgrade", with(("upgrade", "websocket")), PROTOCOL_ERROR),
        ("8.2.2 Proxy-Connection", with(("proxy-connection", "close")), PROTOCOL_ERROR),
        ("8.3 a second method", with((":method", "GET")), PROTOCOL_ERROR),
        ("8.3 a second scheme", with((":scheme", "https")), PROTOCOL_ERROR),
        ("8.3.1 no scheme", request(1, &[GET[0], GET[2], GET[3]]), PROTOCOL_ERROR),
        (
            "8.3.1 an empty path",
            request(1, &[GET[0], GET[1], GET[2], (":path", "")]),
            PROTOCOL_ERROR,
        ),
        (
            "8.3.1 a space in the path",
            request(1, &[GET[0], GET[1], GET[2], (":path", "/a b")]),
            PROTOCOL_ERROR,
        ),
        (
            "8.5 CONNECT with a path",
            request(1, &[(":method", "CONNECT"), GET[1], GET[2], GET[3]]),
            PROTOCOL_ERROR,
        ),
        ("HPACK 4.2 a late change of the table's size", after_get(&[0x20]), COMPRESSION_ERROR),
        ("HPACK 5.2 a text that is cut off", after_get(&[0, 5, b'a']), COMPRESSION_ERROR),
        ("HPACK 5.2 a whole byte of padding", huffman(&[0x1f, 0xff]), COMPRESSION_ERROR),
        ("HPACK 5.2 padding with zeros", huffman(&[0x18]), COMPRESSION_ERROR),
        ("HPACK 5.2 the end-of-string symbol", huffman(&[0xff; 4]), COMPRESSION_ERROR),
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
    let whole =
        |flags, payload: &[u8]| frame(HEADERS, END_HEADERS | END_STREAM | flags, 1, payload);
    let with = |bytes: &[u8]| whole(0, &[&fields, bytes].concat());
    let post = |rest: Vec<u8>| {
        let fields = block(&[(":method", "POST"), GET[1], GET[2], GET[3]]);
        [frame(HEADERS, END_HEADERS, 1, &fields), rest].concat()
    };
    let unknown_code = [request(1, &GET), frame(RST_STREAM, 0, 1, &[0xee; 4]), request(3, &GET)];
    for (case, bytes) in [
        ("4.1 unknown flags", whole(0x52, &fields)),
        ("4.2 the longest DATA", post(frame(DATA, END_STREAM, 1, &[0; 16_384]))),
        (
            "5.1 WINDOW_UPDATE after the end",
            [request(1, &GET), frame(WINDOW_UPDATE, 0, 1, &[0, 0, 0, 1])].concat(),
        ),
        ("5.1.1 a stream that skips numbers", request(101, &GET)),
        ("6.1 padding", post(frame(DATA, END_STREAM | PADDED, 1, &[2, b'a', 0, 0]))),
        ("6.2 a priority", whole(HAS_PRIORITY, &[&[0x80, 0, 0, 0, 255], &fields[..]].concat())),
        ("6.5.2 no header table", before(setting(1, 0))),
        ("6.7 the answer to a PING that was never sent", before(frame(PING, ACK, 0, &[0; 8]))),
        ("7 an unknown error code", unknown_code.concat()),
        ("8.1 trailers", post([frame(DATA, 0, 1, b"a"), request(1, &[("a", "1")])].concat())),
        (
            "8.3.1 Host and no authority",
            request(1, &[GET[0], GET[1], GET[3], ("host", "localhost")]),
        ),
        ("8.3.1 OPTIONS *", request(1, &[(":method", "OPTIONS"), GET[1], GET[2], (":path", "*")])),
        (
            "HPACK 4.2 two changes of the table's size",
            whole(0, &[&[0x20, 0x3f, 0x01], &fields[..]].concat()),
        ),
        ("HPACK 5.2 Huffman's code", with(&[0, 0x81, 0x1f, 0x81, 0x1f])),
        ("HPACK 6.2.1 a field that is added and used", with(&[0x40, 1, b'a', 1, b'1', 0xbe])),
        ("HPACK 6.2.3 a field that is never indexed", with(&[0x10, 1, b'a', 1, b'1'])),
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

#[test]
fn a_smaller_initial_window_can_leave_an_open_stream_in_debt() {
    let origin = Origin::saying("hello");
    let phoenix = Phoenix::proxy(&origin);
    let mut wire = connect(&phoenix);
    wire.send([setting(4, 3), request(1, &GET)].concat());
    assert_eq!(next(&mut wire, &[DATA]).unwrap().payload, b"hel");
    // RFC 9113, 6.9.2: the window is now -1.
    assert_eq!(next(wire.send(setting(4, 2)), &[DATA, SETTINGS]).unwrap().kind, SETTINGS);
    wire.send(frame(WINDOW_UPDATE, 0, 1, &[0, 0, 0, 2]));
    assert_eq!(next(&mut wire, &[DATA]).unwrap().payload, b"l");
}

#[test]
fn a_wrong_preface_or_a_block_with_no_end_closes_the_connection() {
    let origin = Origin::saying("hello");
    let phoenix = Phoenix::proxy(&origin);
    let mut wire = phoenix.client().wire(Http::H2);
    wire.send("GET / HTTP/1.1\r\nhost: localhost\r\n\r\n");
    assert!(next(&mut wire, &[HEADERS]).is_none(), "3.4");

    let mut wire = connect(&phoenix);
    wire.send(frame(HEADERS, END_STREAM, 1, &block(&GET)));
    wire.send(frame(CONTINUATION, 0, 1, &[]).repeat(1000));
    wire.send(frame(CONTINUATION, END_HEADERS, 1, &[]));
    assert!(next(&mut wire, &[HEADERS]).is_none(), "10.5");
    assert_eq!(origin.requests().len(), 0);
}

#[test]
fn a_request_with_no_single_host_or_for_a_tunnel_is_refused_and_the_connection_goes_on() {
    let origin = Origin::saying("hello");
    let phoenix = Phoenix::proxy(&origin);
    let mut wire = connect(&phoenix);
    let cases: [(&str, &[_]); 4] = [
        ("8.3.1 no host", &[GET[0], GET[1], GET[3]]),
        ("8.3.1 two hosts", &[GET[0], GET[1], GET[2], GET[3], ("host", "other.test")]),
        ("8.3.1 a user", &[GET[0], GET[1], (":authority", "user@localhost"), GET[3]]),
        ("8.5 CONNECT", &[(":method", "CONNECT"), (":authority", "localhost:443")]),
    ];
    for (stream, (case, fields)) in (1..).step_by(2).zip(cases) {
        let page = next(wire.send(request(stream, fields)), &[DATA, GOAWAY]).expect(case);
        assert!(String::from_utf8_lossy(&page.payload).contains("<h1>40"), "{case}");
    }
    assert_eq!(origin.requests().len(), 0);
    assert_eq!(next(wire.send(request(9, &GET)), &[DATA]).unwrap().payload, b"hello");
}
