use super::*;

#[tokio::test]
async fn origins_take_turns_each_on_its_own_connection() {
    let ((one, first), (other, second)) = (answering(OK).await, answering(OTHER).await);
    let upstream = several(&[one, other]);
    for expected in ["ok", "other", "ok", "other"] {
        assert_eq!(fetch(&upstream, "GET").await.unwrap(), expected);
    }
    assert_eq!((first.get(), second.get()), (1, 1));
}

#[tokio::test]
async fn even_a_post_moves_on_from_an_origin_that_refuses_connections() {
    let (refusing, _socket) = dead();
    let (mut mirror, _) = origin(|mut stream, _| async move {
        let seen = read_until(&mut stream, "paid").await.unwrap();
        stream.write_all(format!("HTTP/1.0 200 OK\r\n\r\n{seen}").as_bytes()).await.unwrap();
    })
    .await;
    (mirror.base_path, mirror.backup) = ("/spare".into(), true);
    let upstream = several(&[Origin { base_path: "/main".into(), ..refusing }, mirror]);
    let response = upstream.send(request("POST", "paid"), Timeouts::default()).await.unwrap();
    assert!(text(response).await.unwrap().starts_with("POST /spare/ "));
}

#[tokio::test]
async fn only_a_safe_request_moves_on_from_an_origin_that_has_seen_it() {
    let (closing, _) =
        origin(|mut stream, _| async move { drop(read_head(&mut stream).await) }).await;
    for (first, to_a_post) in [(closing, None), (answering(DOWN).await.0, Some("down"))] {
        let (spare, spare_connections) = backup().await;
        let upstream = several(&[first, spare]);
        assert_eq!(fetch(&upstream, "POST").await.ok().as_deref(), to_a_post);
        assert_eq!(spare_connections.get(), 0);
        assert_eq!(fetch(&upstream, "GET").await.unwrap(), "other");
    }
}

#[tokio::test]
async fn an_origin_that_keeps_failing_is_left_alone() {
    let (closing, connections) =
        origin(|mut stream, _| async move { drop(read_head(&mut stream).await) }).await;
    let upstream = several(&[closing, backup().await.0]);
    for _ in 0..10 {
        assert_eq!(fetch(&upstream, "GET").await.unwrap(), "other");
    }
    assert_eq!(connections.get(), 3);
}

#[tokio::test]
async fn a_visitors_broken_uploads_eject_no_origin() {
    let (patient, _) = origin(|mut stream, _| async move {
        if read_head(&mut stream).await.is_some_and(|head| head.starts_with("GET")) {
            stream.write_all(OK).await.unwrap();
        }
        read_until(&mut stream, "never").await;
    })
    .await;
    let upstream = several(&[patient, backup().await.0]);
    for _ in 0..5 {
        let (feed, body) = fed_body();
        feed.send(Err("gone".into())).await.unwrap();
        upstream
            .send(Request::post("/").body(body).unwrap(), Timeouts::default())
            .await
            .unwrap_err();
    }
    assert_eq!(fetch(&upstream, "GET").await.unwrap(), "ok");
}

#[tokio::test]
async fn when_all_origins_are_down_the_visitor_gets_their_page() {
    let upstream = several(&[answering(DOWN).await.0, answering(DOWN).await.0]);
    for _ in 0..10 {
        assert_eq!(fetch(&upstream, "GET").await.unwrap(), "down");
    }
}

#[tokio::test]
async fn a_health_check_takes_an_origin_out_and_brings_it_back() {
    let (upstream, is_well) = checked().await;
    for (well, expected) in [(true, "ok"), (false, "other"), (true, "ok")] {
        is_well.store(well, Ordering::SeqCst);
        fetch_until(&upstream, expected).await;
    }
}
