//! An origin's HTTP/1.1 responses. The first byte says whether they answer HEAD, and the size of the
//! pieces in which they arrive.

use std::task::Poll;

use http::{HeaderMap, StatusCode};
use outbound::Reader;

#[derive(Debug, PartialEq)]
struct Reply {
    status: StatusCode,
    headers: HeaderMap,
    body: Vec<u8>,
    trailers: Option<HeaderMap>,
}

pub fn run(input: &[u8]) {
    let Some((&first, bytes)) = input.split_first() else { return };
    let (is_head, size) = (first >= 128, usize::from(first % 128) + 1);
    let at_once = read(bytes, bytes.len().max(1), is_head);
    assert!(at_once.as_ref().is_none_or(|reply| reply.body.len() < bytes.len()));
    assert_eq!(read(bytes, size, is_head), at_once);
}

fn read(bytes: &[u8], size: usize, is_head: bool) -> Option<Reply> {
    let (mut reader, mut pieces) = (Reader::default(), bytes.chunks(size));
    let mut feed = |reader: &mut Reader| match pieces.next() {
        Some(piece) => {
            reader.room().extend_from_slice(piece);
            Some(())
        }
        None => reader.close().ok(),
    };
    let (head, ()) = loop {
        match reader.head(is_head) {
            Poll::Ready(response) => break response.ok()?.into_parts(),
            Poll::Pending => feed(&mut reader)?,
        }
    };
    let (mut body, mut trailers) = (Vec::new(), None);
    loop {
        let Poll::Ready(frame) = reader.frame() else {
            feed(&mut reader)?;
            continue;
        };
        match frame.ok()?.map(|frame| frame.into_data()) {
            Some(Ok(data)) => body.extend_from_slice(&data),
            Some(Err(frame)) => trailers = frame.into_trailers().ok(),
            None => break,
        }
    }
    // What a visitor is told of the length is true.
    if !body.is_empty() {
        let stated = head.headers.get_all("content-length");
        let number = |value: &http::HeaderValue| value.to_str().ok()?.parse().ok();
        assert!(stated.iter().all(|value| number(value) == Some(body.len())));
    }
    Some(Reply { status: head.status, headers: head.headers, body, trailers })
}

pub fn seeds() -> Vec<Vec<u8>> {
    crate::texts(&[
        "\0HTTP/1.1 200 OK\r\nContent-Length: 2\r\nKeep-Alive: timeout=5\r\n\r\nok",
        "\x03HTTP/1.1 200 Fine\r\nContent-Length: 2, 2\r\nA : b\r\n c\r\nE:\r\n\r\nok",
        "\0HTTP/1.1 103 Early Hints\r\nLink: <a>\r\n\r\nHTTP/1.0 404 Not Found\nConnection: close\n\nno",
        "\x02HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\nok\r\nA \r\n0123456789\r\n0\r\nSum: 1\r\n\r\n",
        "\0HTTP/1.1 200 OK\r\nContent-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
        "\x07HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n",
    ])
}
