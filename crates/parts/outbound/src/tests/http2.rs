use futures_util::future::try_join_all;
use h2::server::SendResponse;
use h2::{Reason, RecvStream};
use http::HeaderMap;

use super::*;

/// An origin that expects HTTP/2 with no TLS. `serve` also gets the connection's number.
async fn h2_origin<F>(
    serve: impl Fn(Request<RecvStream>, SendResponse<Bytes>, usize) -> F + Clone + Send + 'static,
) -> (Upstream, Count)
where
    F: Future<Output = ()> + Send + 'static,
{
    let (origin, connections) = origin(move |stream, number| {
        let serve = serve.clone();
        async move {
            stream.set_nodelay(true).unwrap();
            let mut connection = h2::server::handshake(stream).await.unwrap();
            while let Some(Ok((request, respond))) = connection.accept().await {
                tokio::spawn(serve(request, respond, number));
            }
        }
    })
    .await;
    (upstream(&Origin { http2: true, base_path: "/app".into(), ..origin }), connections)
}

async fn read_body(body: &mut RecvStream) -> Vec<u8> {
    let mut all = Vec::new();
    while let Some(Ok(data)) = body.data().await {
        body.flow_control().release_capacity(data.len()).unwrap();
        all.extend(data);
    }
    all
}

/// Answers with the request's target, body and trailers.
async fn echo(mut request: Request<RecvStream>, mut respond: SendResponse<Bytes>) {
    let body = read_body(request.body_mut()).await;
    let Ok(trailers) = request.body_mut().trailers().await else { return };
    let mut sending = respond.send_response(Response::new(()), false).unwrap();
    sending.send_data(format!("{} ", request.uri()).into(), false).unwrap();
    sending.send_data(body.into(), trailers.is_none()).unwrap();
    if let Some(trailers) = trailers {
        sending.send_trailers(trailers).unwrap();
    }
}

#[tokio::test]
async fn a_burst_shares_as_few_connections_as_will_hold_it() {
    for (burst, expected) in [(100, 1), (101, 2)] {
        let all_here = Arc::new(tokio::sync::Barrier::new(burst));
        let (upstream, connections) = h2_origin(move |request, respond, _| {
            let all_here = all_here.clone();
            async move {
                all_here.wait().await;
                echo(request, respond).await;
            }
        })
        .await;
        try_join_all((0..burst).map(|_| fetch(&upstream, "GET"))).await.unwrap();
        assert_eq!(connections.get(), expected);
    }
}

#[tokio::test]
async fn host_body_and_trailers_cross_both_ways() {
    let (upstream, _) = h2_origin(|request, respond, _| echo(request, respond)).await;
    let (feed, body) = fed_body();
    let trailers = HeaderMap::from_iter([("sum".parse().unwrap(), 7.into())]);
    let sent = trailers.clone();
    tokio::spawn(async move {
        feed.send(piece("abc")).await.unwrap();
        feed.send(Ok(Frame::trailers(sent))).await.unwrap();
    });
    let request = Request::post("/a?b").header("host", "shop.example").body(body).unwrap();
    let response = upstream.send(request, Timeouts::default()).await.unwrap();
    let received = response.into_body().collect().await.unwrap();
    assert_eq!(received.trailers(), Some(&trailers));
    assert_eq!(received.to_bytes(), "http://shop.example/app/a?b abc");
}

/// Its first connection reads each request whole, and then resets it.
async fn resetting(reason: Reason) -> (Upstream, Count) {
    h2_origin(move |mut request, mut respond, connection| async move {
        if connection > 0 {
            return echo(request, respond).await;
        }
        read_body(request.body_mut()).await;
        respond.send_reset(reason);
    })
    .await
}

#[tokio::test]
async fn a_post_is_sent_again_only_if_the_origin_refused_it_and_all_of_it_is_still_here() {
    let post = async |reason, body: Vec<u8>| {
        let request = Request::post("/").body(Full::<Bytes>::from(body)).unwrap();
        text(resetting(reason).await.0.send(request, Timeouts::default()).await?).await
    };
    assert!(post(Reason::REFUSED_STREAM, b"paid".into()).await.unwrap().ends_with("/app/ paid"));
    assert!(matches!(post(Reason::INTERNAL_ERROR, b"paid".into()).await, Err(Error::Closed)));
    assert!(matches!(post(Reason::REFUSED_STREAM, vec![0; 65 * 1024]).await, Err(Error::Closed)));
}

#[tokio::test]
async fn a_post_that_the_origin_took_before_it_said_goodbye_is_not_sent_again() {
    let (origin, connections) = origin(|stream, _| async move {
        let mut connection = h2::server::handshake(stream).await.unwrap();
        let _taken = connection.accept().await;
        connection.abrupt_shutdown(Reason::NO_ERROR);
        while connection.accept().await.is_some() {}
    })
    .await;
    let upstream = upstream(&Origin { http2: true, ..origin });
    assert!(matches!(fetch(&upstream, "POST").await, Err(Error::Closed)));
    assert_eq!(connections.get(), 1);
}

#[tokio::test]
async fn a_connection_that_timed_out_gets_no_more_requests() {
    let (upstream, _) = h2_origin(|request, respond, connection| async move {
        if connection == 0 {
            std::future::pending::<()>().await;
        }
        echo(request, respond).await;
    })
    .await;
    let impatient = Timeouts { response: SHORT, ..Timeouts::default() };
    assert_eq!(upstream.send(request("GET", ""), impatient).await.unwrap_err().status(), 504);
    fetch(&upstream, "GET").await.unwrap();
}

#[tokio::test]
async fn an_upload_that_stops_or_fails_is_the_visitors_fault_here_too() {
    let (upstream, _) = h2_origin(|request, respond, _| echo(request, respond)).await;
    let (_feed, body) = fed_body();
    let timeouts = Timeouts { idle: SHORT, ..Timeouts::default() };
    let error = upstream.send(Request::post("/").body(body).unwrap(), timeouts).await.unwrap_err();
    assert_eq!(error.status(), 408);

    let (feed, body) = fed_body();
    feed.send(Err("too large".into())).await.unwrap();
    let sent = upstream.send(Request::post("/").body(body).unwrap(), Timeouts::default()).await;
    assert!(matches!(sent, Err(Error::VisitorBody(_))));
}
