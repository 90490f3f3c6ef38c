use super::*;

/// Answers with what it read, up to `end`.
async fn mirror(end: &'static str) -> Origin {
    let serve = move |mut stream: TcpStream, _| async move {
        if let Some(seen) = read_until(&mut stream, end).await {
            stream.write_all(format!("HTTP/1.0 200 OK\r\n\r\n{seen}").as_bytes()).await.unwrap();
        }
    };
    origin(serve).await.0
}

async fn seen_by<B>(origin: &Origin, request: Request<B>) -> String
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    text(upstream(origin).send(request, Timeouts::default()).await.unwrap()).await.unwrap()
}

#[tokio::test]
async fn an_http2_request_becomes_an_http1_request_with_one_cookie_field() {
    let mut origin = mirror("\r\n\r\n").await;
    origin.base_path = "/app/".into();
    let visit = || {
        let head = Request::get("https://shop.example:8443/a?b").version(http::Version::HTTP_2);
        head.header("cookie", "a=1").header("cookie", "b=2").body(Full::default()).unwrap()
    };
    assert_eq!(
        seen_by(&origin, visit()).await,
        "GET /app/a?b HTTP/1.1\r\ncookie: a=1; b=2\r\nhost: shop.example:8443\r\n\r\n"
    );
    origin.host_header = Some("inner.example".into());
    assert!(seen_by(&origin, visit()).await.contains("\r\nhost: inner.example\r\n"));
}

#[tokio::test]
async fn the_origin_gets_the_path_that_the_cache_goes_by() {
    let origin = mirror("\r\n\r\n").await;
    for (given, sent) in [("?a", "/?a"), ("/?a", "/?a"), ("/a?", "/a?"), ("*", "*")] {
        let target = given.parse::<http::uri::PathAndQuery>().unwrap();
        let seen = seen_by(&origin, Request::options(target).body(Full::default()).unwrap()).await;
        assert!(seen.starts_with(&format!("OPTIONS {sent} HTTP/1.1\r\n")), "{seen}");
    }
}

#[tokio::test]
async fn the_origin_never_sees_two_lengths() {
    let both =
        || Request::get("/").header("content-length", 1).header("transfer-encoding", "chunked");
    let seen = seen_by(&mirror("abc").await, both().body(Full::from("abc")).unwrap()).await;
    assert!(seen.contains("content-length: 3\r\n") && !seen.contains("transfer-encoding"));

    let (feed, body) = fed_body();
    feed.send(piece("abc")).await.unwrap();
    drop(feed);
    let seen = seen_by(&mirror("\r\n0\r\n\r\n").await, both().body(body).unwrap()).await;
    assert!(seen.ends_with("chunked\r\n\r\n3\r\nabc\r\n0\r\n\r\n") && !seen.contains("length"));

    let seen = seen_by(&mirror("\r\n\r\n").await, request("POST", "")).await;
    assert!(seen.contains("content-length: 0\r\n"));
}

#[tokio::test]
async fn a_chunked_response_loses_its_content_length() {
    let both = b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n";
    let upstream = upstream(&answering(both).await.0);
    let response = upstream.send(request("GET", ""), Timeouts::default()).await.unwrap();
    assert!(!response.headers().contains_key("content-length"));
    assert_eq!(text(response).await.unwrap(), "ok");
}

#[tokio::test]
async fn a_response_that_is_cut_short_or_is_not_http_is_an_error() {
    for (response, expected) in [
        (&b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nok"[..], Error::Closed),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n", Error::Closed),
        (b"SSH-2.0-OpenSSH\r\n", Error::Malformed),
        (b"HTTP/1.1 101 Unasked\r\nUpgrade: x\r\n\r\n", Error::Malformed),
    ] {
        let (origin, _) = origin(move |mut stream, _| async move {
            read_head(&mut stream).await;
            stream.write_all(response).await.unwrap();
        })
        .await;
        let error = fetch(&upstream(&origin), "GET").await.unwrap_err();
        assert_eq!(error.to_string(), expected.to_string());
    }
}

#[tokio::test]
async fn a_body_that_stalls_times_out() {
    let (origin, _) = answering(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nok").await;
    let timeouts = Timeouts { idle: SHORT, ..Timeouts::default() };
    let response = upstream(&origin).send(request("GET", ""), timeouts).await.unwrap();
    let mut body = response.into_body();
    assert!(matches!((&mut body).collect().await, Err(Error::ResponseTimeout)));
    assert!(!http_body::Body::is_end_stream(&body) && body.collect().await.is_err());
}

#[tokio::test]
async fn a_slow_upload_is_not_the_origins_timeout() {
    let upstream = upstream(&mirror("end\r\n0\r\n\r\n").await);
    let (feed, body) = fed_body();
    let timeouts = Timeouts { response: 5 * SHORT, ..Timeouts::default() };
    tokio::spawn(async move {
        tokio::time::sleep(2 * timeouts.response).await;
        feed.send(piece("end")).await.unwrap();
    });
    upstream.send(Request::post("/").body(body).unwrap(), timeouts).await.unwrap();
}

#[tokio::test]
async fn an_upload_that_stops_or_fails_is_the_visitors_fault() {
    let upstream = upstream(&mirror("never").await);
    let (_feed, body) = fed_body();
    let timeouts = Timeouts { idle: SHORT, ..Timeouts::default() };
    let error = upstream.send(Request::post("/").body(body).unwrap(), timeouts).await.unwrap_err();
    assert_eq!(error.status(), 408);

    let (feed, body) = fed_body();
    feed.send(Err("too large".into())).await.unwrap();
    let sent = upstream.send(Request::post("/").body(body).unwrap(), Timeouts::default()).await;
    assert!(matches!(sent, Err(Error::VisitorBody(cause)) if cause.to_string() == "too large"));
}

#[tokio::test]
async fn both_bodies_stream_at_once_and_an_unread_response_holds_the_upload_back() {
    const PIECE: usize = 64 * 1024;
    const TOTAL: usize = 64 * 1024 * 1024;
    let (origin, _) = origin(|mut stream, _| async move {
        read_head(&mut stream).await;
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {TOTAL}\r\n\r\n");
        stream.write_all(head.as_bytes()).await.unwrap();
        let (from, mut to) = stream.split();
        let mut from = tokio::io::BufReader::with_capacity(PIECE, from);
        tokio::io::copy_buf(&mut from, &mut to).await.unwrap();
    })
    .await;
    let (feed, body) = fed_body();
    let feeder = tokio::spawn(async move {
        let data = Bytes::from(vec![7; PIECE]);
        for _ in 0..TOTAL / PIECE {
            feed.send(Ok(Frame::data(data.clone()))).await.unwrap();
        }
    });
    let request = Request::put("/").header("content-length", TOTAL).body(body).unwrap();
    let mut body = upstream(&origin).send(request, Timeouts::default()).await.unwrap().into_body();
    for _ in 0..2 * TOTAL / PIECE {
        tokio::task::yield_now().await;
    }
    assert!(!feeder.is_finished());
    let mut received = 0;
    while let Some(frame) = body.frame().await {
        received += frame.unwrap().into_data().unwrap().len();
    }
    assert_eq!(received, TOTAL);
}

#[tokio::test]
async fn trailers_cross_http1_both_ways() {
    let (origin, _) = origin(|mut stream, _| async move {
        read_until(&mut stream, "0\r\nsum: 7\r\n\r\n").await.unwrap();
        let response = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nsum: 8\r\n\r\n";
        stream.write_all(response.as_bytes()).await.unwrap();
    })
    .await;
    let trailers = http::HeaderMap::from_iter([("sum".parse().unwrap(), 7.into())]);
    let body = Full::<Bytes>::from("abc").with_trailers(async { Some(Ok(trailers)) });
    let request = Request::post("/").header("trailer", "sum").body(body).unwrap();
    let response = upstream(&origin).send(request, Timeouts::default()).await.unwrap();
    assert_eq!(response.into_body().collect().await.unwrap().trailers().unwrap()["sum"], "8");
}

#[tokio::test]
async fn an_upgrade_gives_the_connection_with_the_bytes_that_came_early() {
    let (origin, _) = origin(|mut stream, _| async move {
        read_head(&mut stream).await;
        let response = "HTTP/1.1 101 Go\r\nConnection: upgrade\r\nUpgrade: WebSocket\r\n\r\nearly ";
        stream.write_all(response.as_bytes()).await.unwrap();
        let (mut from, mut to) = stream.split();
        drop(tokio::io::copy(&mut from, &mut to).await);
    })
    .await;
    let upstream = upstream(&Origin { http2: true, ..origin });
    let offer = |protocol| {
        let head = Request::get("/").header("connection", "upgrade").header("upgrade", protocol);
        upstream.send(head.body(Full::default()).unwrap(), Timeouts::default())
    };
    let mut tunnel = offer("websocket").await.unwrap().into_body().into_tunnel().unwrap();
    tunnel.write_all(b"late").await.unwrap();
    assert_eq!(read_until(&mut tunnel, "late").await.unwrap(), "early late");
    assert!(matches!(offer("irc").await, Err(Error::Malformed)));
}
