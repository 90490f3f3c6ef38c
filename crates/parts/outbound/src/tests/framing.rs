//! Where an HTTP/1.1 message ends, which decides whose bytes the next visitor gets.

use std::task::Poll;

use super::*;

const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";

/// The head, the body, and whether the connection may be used again.
type Read = (Response<()>, String, bool);

/// The outcome must be the same whether `text` arrives at once or byte by byte.
fn read(text: &str) -> Result<Read, String> {
    let [at_once, by_bytes] = [text.len(), 1].map(|size| read_in_pieces(text, size));
    let body = |read: &Result<Read, _>| read.as_ref().ok().map(|read| read.1.clone());
    assert_eq!(body(&at_once), body(&by_bytes), "{text}");
    at_once.map_err(|error| error.to_string())
}

fn read_in_pieces(text: &str, size: usize) -> Result<Read, Error> {
    let (mut reader, mut pieces) = (Reader::default(), text.as_bytes().chunks(size));
    let (mut head, mut body) = (None, Vec::new());
    loop {
        if head.is_none()
            && let Poll::Ready(response) = reader.head(false)
        {
            head = Some(response?);
        }
        while head.is_some()
            && let Poll::Ready(frame) = reader.frame()
        {
            let Some(frame) = frame? else {
                let body = String::from_utf8(body).unwrap();
                return Ok((head.unwrap(), body, reader.is_between_responses()));
            };
            body.extend(frame.into_data().unwrap_or_default());
        }
        match pieces.next() {
            Some(piece) => reader.room().extend_from_slice(piece),
            None => reader.close()?,
        }
    }
}

#[test]
fn a_connection_is_kept_only_when_the_end_of_its_response_is_certain() {
    for (text, is_kept) in [
        ("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok", true),
        ("HTTP/1.1 200 OK\nContent-Length: 2\n\nok", true),
        ("HTTP/1.1 200 OK\r\nContent-Length: 2\r\nContent-Length: 2, 02\r\n\r\nok", true),
        ("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200\r\nContent-Length: 2\r\n\r\nok", true),
        ("HTTP/1.0 200 OK\r\nConnection: Keep-Alive\r\nContent-Length: 2\r\n\r\nok", true),
        (&format!("{CHUNKED}1 ;a=\"b\"\r\no\r\n01\r\nk\r\n0\r\nSum: 1\r\n\r\n"), true),
        ("HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nok", false),
        ("HTTP/1.1 200 OK\r\nConnection: a, Close\r\nContent-Length: 2\r\n\r\nok", false),
        ("HTTP/1.1 200 OK\r\n\r\nok", false),
        ("HTTP/1.1 200 OK\r\nTransfer-Encoding: identity\r\nContent-Length: 1\r\n\r\nok", false),
        ("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nokHTTP/1.1 200 OK\r\n\r\n", false),
        (
            "HTTP/1.1 200 OK\r\nContent-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n",
            false,
        ),
    ] {
        let (head, body, kept) = read(text).unwrap();
        assert_eq!((head.status().as_u16(), &*body, kept), (200, "ok", is_kept), "{text}");
        let lengths: Vec<_> = head.headers().get_all("content-length").iter().collect();
        assert!(lengths.is_empty() || lengths == ["2"], "{text}");
    }
}

#[test]
fn a_length_that_could_be_read_in_two_ways_is_refused() {
    let lengths = ["1, 2", "2\r\nContent-Length: 1", "+2", "-2", "0x2", "", "18446744073709551618"];
    let lengths =
        lengths.map(|text| format!("HTTP/1.1 200 OK\r\nContent-Length: {text}\r\n\r\nok"));
    let sizes =
        ["+2\r", "2", " 2\r", "\r", "0x2\r", "2 2\r", "2;\r\r", "1\r", "10000000000000002\r"];
    let sizes = sizes.map(|size| format!("{CHUNKED}{size}\nok\r\n0\r\n\r\n"));
    let others = [
        CHUNKED.replace("1.1", "1.0"),
        CHUNKED.replace("chunked", "gzip, chunked"),
        CHUNKED.replace("chunked", "chunked, chunked"),
    ];
    for text in lengths.iter().chain(&sizes).chain(&others) {
        assert_eq!(read(text).unwrap_err(), Error::Malformed.to_string(), "{text}");
    }
}

#[test]
fn nothing_before_or_between_the_bodys_bytes_is_without_a_limit() {
    let field = |size| format!("A: {}\r\n", "a".repeat(size));
    let extended = format!("1;{}\r\na\r\n", "a".repeat(1024));
    let head = |fields: String| format!("HTTP/1.1 204 No\r\n{fields}\r\n");
    let cases: [(&dyn Fn(usize) -> String, usize); 7] = [
        (&|count| "\r\n".repeat(count) + &head(field(1)), 10_000),
        (&|count| format!("{CHUNKED}{}0\r\n\r\n", extended.repeat(count)), 16),
        (&|size| head(field(size)), 64 * 1024 - 24),
        (&|count| head(field(1).repeat(count)), 256),
        (&|count| "HTTP/1.1 102 On\r\n\r\n".repeat(count) + &head(field(1)), 10_000),
        (&|size| format!("{CHUNKED}0;{}\r\n\r\n", "a".repeat(size)), 4096 - 4),
        (&|size| format!("{CHUNKED}0\r\n{}\r\n", field(size)), 64 * 1024 - 7),
    ];
    for (text, most) in cases {
        assert!(read(&text(most)).is_ok(), "{most}");
        assert_eq!(read(&text(most + 1)).unwrap_err(), Error::Malformed.to_string(), "{most}");
    }
}

#[test]
fn an_old_servers_fields_are_mended_and_its_reason_is_kept() {
    let (head, ..) = read("HTTP/1.1 204 Done\r\nA : one\r\n\t two\r\nB:\r\n\r\n").unwrap();
    assert!(head.headers()["a"] == "one two" && head.headers()["b"].is_empty());
    assert_eq!(head.extensions().get::<hyper::ext::ReasonPhrase>().unwrap().as_bytes(), b"Done");
}

#[tokio::test]
async fn what_an_origin_says_between_requests_answers_no_one() {
    let (go, gone) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
    let signals = (go.clone(), gone.clone());
    let (origin, connections) = origin(move |mut stream, _| {
        let (go, gone) = signals.clone();
        async move {
            stream.set_nodelay(true).unwrap();
            read_head(&mut stream).await;
            stream.write_all(OK).await.unwrap();
            go.notified().await;
            stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nno").await.unwrap();
            gone.notify_one();
            read_head(&mut stream).await;
        }
    })
    .await;
    let upstream = upstream(&origin);
    fetch(&upstream, "GET").await.unwrap();
    go.notify_one();
    gone.notified().await;
    tokio::task::yield_now().await;
    assert_eq!((&*fetch(&upstream, "GET").await.unwrap(), connections.get()), ("ok", 2));
}

#[tokio::test]
async fn a_connection_whose_upload_was_cut_short_by_the_answer_is_not_used_again() {
    let (origin, connections) = answering(OK).await;
    let upstream = upstream(&origin);
    let (_feed, body) = fed_body();
    let post = Request::post("/").header("content-length", 100).body(body).unwrap();
    let response = upstream.send(post, Timeouts::default()).await.unwrap();
    assert_eq!(text(response).await.unwrap(), "ok");
    assert_eq!((&*fetch(&upstream, "GET").await.unwrap(), connections.get()), ("ok", 2));
}

#[tokio::test]
async fn a_body_that_is_not_as_long_as_it_said_is_the_visitors_fault() {
    let (origin, _) = origin(|mut stream, _| async move {
        read_until(&mut stream, "never").await;
    })
    .await;
    for length in [2, 4] {
        let (feed, body) = fed_body();
        feed.send(piece("abc")).await.unwrap();
        drop(feed);
        let post = Request::post("/").header("content-length", length).body(body).unwrap();
        let sent = upstream(&origin).send(post, Timeouts::default()).await;
        assert!(matches!(sent, Err(Error::VisitorBody(_))), "{length}");
    }
}

#[tokio::test]
async fn hypers_server_gets_chunks_of_every_size_and_only_announced_trailers() {
    let (origin, _) = origin(|stream, _| async move {
        let echo = hyper::service::service_fn(async |request: Request<hyper::body::Incoming>| {
            let body = request.into_body().collect().await?;
            let mut response = Response::new(Full::default());
            *response.headers_mut() = body.trailers().cloned().unwrap_or_default();
            *response.body_mut() = Full::new(body.to_bytes());
            Ok::<_, hyper::Error>(response)
        });
        let server = hyper::server::conn::http1::Builder::new();
        drop(server.serve_connection(hyper_util::rt::TokioIo::new(stream), echo).await);
    })
    .await;
    let sizes = [1, 0, 8191, 8192, 3, 3, 8 << 20, 70_000, 1];
    let pieces: Vec<_> = (b'a'..).zip(sizes).map(|(byte, size)| vec![byte; size]).collect();
    let trailers = ["sum", "secret", "authorization"].map(|name| (name.parse().unwrap(), 1.into()));
    let frames = pieces.clone().into_iter().map(|piece| Frame::data(Bytes::from(piece)));
    let frames = frames.chain([Frame::trailers(trailers.into_iter().collect())]).map(Piece::Ok);
    let post = Request::post("/").header("trailer", "Sum, authorization");
    let post = post.body(StreamBody::new(futures_util::stream::iter(frames))).unwrap();
    let response = upstream(&origin).send(post, Timeouts::default()).await.unwrap();
    let has = ["sum", "secret", "authorization"].map(|name| response.headers().contains_key(name));
    assert_eq!(has, [true, false, false]);
    assert!(text(response).await.unwrap().as_bytes() == pieces.concat());
}
