use std::future::pending;

use super::*;

#[tokio::test]
async fn one_connection_serves_request_after_request() {
    let chunked =
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\n\r\n";
    for (response, body) in [(OK, "ok"), (chunked, "ok"), (b"HTTP/1.1 204 No\r\n\r\n", "")] {
        let (origin, connections) = answering(response).await;
        let upstream = upstream(&origin);
        // More than the runtime lets one task do without yielding.
        for _ in 0..300 {
            assert_eq!(fetch(&upstream, "GET").await.unwrap(), body);
        }
        assert_eq!(connections.get(), 1);
    }
}

/// Its first connection reads a second request and closes without an answer.
async fn closing_on_reuse() -> (Upstream, Count) {
    let (origin, connections) = origin(|mut stream, _| async move {
        read_head(&mut stream).await;
        stream.write_all(OK).await.unwrap();
        read_head(&mut stream).await;
    })
    .await;
    let upstream = upstream(&origin);
    fetch(&upstream, "GET").await.unwrap();
    (upstream, connections)
}

#[tokio::test]
async fn a_safe_request_is_tried_again_when_the_origin_closes_an_idle_connection() {
    let (upstream, connections) = closing_on_reuse().await;
    assert_eq!(fetch(&upstream, "GET").await.unwrap(), "ok");
    assert_eq!(connections.get(), 2);
}

#[tokio::test]
async fn a_post_is_never_sent_twice() {
    let (upstream, connections) = closing_on_reuse().await;
    assert!(matches!(fetch(&upstream, "POST").await, Err(Error::Closed)));
    assert_eq!(connections.get(), 1);
}

#[tokio::test]
async fn a_post_does_not_take_a_connection_that_the_origin_has_closed() {
    let (closed, mut has_closed) = mpsc::unbounded_channel();
    let (origin, _) = origin(move |mut stream, _| {
        let closed = closed.clone();
        async move {
            read_head(&mut stream).await;
            stream.write_all(OK).await.unwrap();
            stream.shutdown().await.unwrap();
            closed.send(()).unwrap();
        }
    })
    .await;
    let upstream = upstream(&origin);
    for _ in 0..3 {
        assert_eq!(fetch(&upstream, "POST").await.unwrap(), "ok");
        has_closed.recv().await;
        tokio::task::yield_now().await;
    }
}

#[tokio::test]
async fn idle_connections_are_closed_when_too_old_too_many_or_of_a_site_that_is_gone() {
    let (origin, mut closes) = reporting_closes().await;
    let brief = upstream_with(&origin, &Settings { keep_idle: SHORT, ..Settings::default() });
    fetch(&brief, "GET").await.unwrap();
    closes().await;

    let small = upstream_with(&origin, &Settings { max_idle: 1, ..Settings::default() });
    tokio::try_join!(fetch(&small, "GET"), fetch(&small, "GET")).unwrap();
    closes().await;
    drop(small);
    closes().await;
}

#[tokio::test]
async fn a_site_has_only_so_many_requests_in_flight() {
    let (origin, connections) = answering(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n").await;
    let upstream = upstream_with(&origin, &Settings { max_active: 1, ..Settings::default() });
    let first = upstream.send(request("GET", ""), Timeouts::default()).await.unwrap();
    let impatient = Timeouts { connect: SHORT, ..Timeouts::default() };
    assert!(matches!(upstream.send(request("GET", ""), impatient).await, Err(Error::Busy)));
    assert_eq!(connections.get(), 1);
    drop(first);
    upstream.send(request("GET", ""), Timeouts::default()).await.unwrap();
}

#[tokio::test]
async fn a_dead_origin_is_502_and_a_slow_one_504() {
    let (refusing, _socket) = dead();
    assert_eq!(fetch(&upstream(&refusing), "GET").await.unwrap_err().status(), 502);

    let (mut silent, _) = origin(|stream, _| async move {
        let _open = stream;
        pending().await
    })
    .await;
    let timeouts = Timeouts { response: SHORT, ..Timeouts::default() };
    let error = upstream(&silent).send(request("GET", ""), timeouts).await.unwrap_err();
    assert!(matches!(error, Error::ResponseTimeout) && error.status() == 504);

    silent.scheme = Scheme::Https;
    let timeouts = Timeouts { connect: SHORT, ..Timeouts::default() };
    let error = upstream(&silent).send(request("GET", ""), timeouts).await.unwrap_err();
    assert!(matches!(error, Error::ConnectTimeout) && error.status() == 504);
}

#[tokio::test]
async fn an_ipv6_origin_is_reached_by_address_and_as_localhost() {
    let Ok(listener) = TcpListener::bind("[::1]:0").await else {
        return eprintln!("skipped: this machine has no IPv6 loopback");
    };
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            read_head(&mut stream).await;
            stream.write_all(OK).await.unwrap();
        }
    });
    for host in ["[::1]", "::1", "localhost"] {
        let upstream = upstream(&Origin::new(Scheme::Http, host, port));
        assert_eq!(fetch(&upstream, "GET").await.unwrap(), "ok");
    }
}

#[tokio::test]
async fn a_connection_is_not_used_beyond_the_origins_keep_alive_timeout() {
    let (origin, connections) =
        answering(b"HTTP/1.1 204 No\r\nKeep-Alive: timeout=0\r\n\r\n").await;
    let upstream = upstream(&origin);
    for _ in 0..2 {
        fetch(&upstream, "PUT").await.unwrap();
    }
    assert_eq!(connections.get(), 2);
}
