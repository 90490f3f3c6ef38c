//! Tests against origins on loopback that say exactly the bytes that a test gives them.

mod certificates;
mod connections;
mod failover;
mod framing;
mod http2;
mod messages;
mod workers;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use clock::Clock;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Notify, mpsc};

use crate::*;

const OK: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
const OTHER: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nother";
const DOWN: &[u8] = b"HTTP/1.1 503 Down\r\nContent-Length: 4\r\n\r\ndown";
const SHORT: Duration = Duration::from_millis(60);
const PATIENCE: Duration = Duration::from_secs(10);

/// Runs `serve` for each connection, with its number from 0. Also returns their count.
async fn origin<F>(serve: impl Fn(TcpStream, usize) -> F + Send + 'static) -> (Origin, Count)
where
    F: Future<Output = ()> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let origin = Origin::new(Scheme::Http, "localhost", listener.local_addr().unwrap().port());
    let count = Count::default();
    let accepted = count.clone();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve(stream, accepted.0.fetch_add(1, Ordering::SeqCst)));
        }
    });
    (origin, count)
}

#[derive(Clone, Default)]
struct Count(Arc<AtomicUsize>);

impl Count {
    fn get(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }
}

/// Answers each request that has no body with `response`.
async fn answering(response: &'static [u8]) -> (Origin, Count) {
    origin(move |mut stream, _| async move {
        while read_head(&mut stream).await.is_some() {
            stream.write_all(response).await.unwrap();
        }
    })
    .await
}

/// Answers each request, and reports each connection that is closed.
async fn reporting_closes() -> (Origin, impl AsyncFnMut()) {
    let (closed, mut has_closed) = mpsc::unbounded_channel();
    let (origin, _) = origin(move |mut stream, _| {
        let closed = closed.clone();
        async move {
            while read_head(&mut stream).await.is_some() {
                stream.write_all(OK).await.unwrap();
            }
            let _ = closed.send(());
        }
    })
    .await;
    (origin, async move || {
        tokio::time::timeout(PATIENCE, has_closed.recv()).await.unwrap();
    })
}

/// A site with a backup, and an origin that passes its checks while the flag is set.
async fn checked() -> (Upstream, Arc<AtomicBool>) {
    let is_well = Arc::new(AtomicBool::new(true));
    let seen = is_well.clone();
    let (mut checked, _) = origin(move |mut stream, _| {
        let is_well = seen.clone();
        async move {
            while let Some(head) = read_head(&mut stream).await {
                let is_check =
                    head.starts_with("GET /well?x ") && head.contains("host: shop.example");
                let fails = is_check && !is_well.load(Ordering::SeqCst);
                let _ = stream.write_all(if fails { DOWN } else { OK }).await;
            }
        }
    })
    .await;
    checked.health = Some(HealthCheck {
        host: "shop.example".into(),
        path: "/well?x".into(),
        interval: Duration::from_millis(5),
        timeout: PATIENCE,
    });
    (several(&[checked, backup().await.0]), is_well)
}

async fn backup() -> (Origin, Count) {
    let (origin, connections) = answering(OTHER).await;
    (Origin { backup: true, ..origin }, connections)
}

/// A port that refuses connections for as long as the socket lives.
fn dead() -> (Origin, TcpSocket) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    (Origin::new(Scheme::Http, "127.0.0.1", socket.local_addr().unwrap().port()), socket)
}

async fn read_head(stream: &mut (impl AsyncRead + Unpin)) -> Option<String> {
    read_until(stream, "\r\n\r\n").await
}

async fn read_until(stream: &mut (impl AsyncRead + Unpin), end: &str) -> Option<String> {
    let mut text = String::new();
    while !text.ends_with(end) {
        text.push(stream.read_u8().await.ok()?.into());
    }
    Some(text)
}

fn upstream(origin: &Origin) -> Upstream {
    upstream_with(origin, &Settings::default())
}

fn upstream_with(origin: &Origin, settings: &Settings) -> Upstream {
    Upstream::new(std::slice::from_ref(origin), settings, &Clock::host()).unwrap()
}

fn several(origins: &[Origin]) -> Upstream {
    Upstream::new(origins, &Settings::default(), &Clock::host()).unwrap()
}

fn request(method: &str, body: &'static str) -> Request<Full<Bytes>> {
    Request::builder().method(method).uri("/").body(Full::from(body)).unwrap()
}

type Piece = Result<Frame<Bytes>, BoxError>;

/// A body of unknown length that the test feeds.
fn fed_body() -> (mpsc::Sender<Piece>, impl http_body::Body<Data = Bytes, Error = BoxError>) {
    let (feed, mut pieces) = mpsc::channel(1);
    (feed, StreamBody::new(futures_util::stream::poll_fn(move |cx| pieces.poll_recv(cx))))
}

fn piece(text: &'static str) -> Piece {
    Ok(Frame::data(Bytes::from(text)))
}

async fn text(response: Response<ResponseBody>) -> Result<String, Error> {
    let body = response.into_body().collect().await?.to_bytes();
    Ok(String::from_utf8(body.to_vec()).unwrap())
}

async fn fetch(upstream: &Upstream, method: &str) -> Result<String, Error> {
    text(upstream.send(request(method, ""), Timeouts::default()).await?).await
}

async fn fetch_until(upstream: &Upstream, expected: &str) {
    let fetching = async { while fetch(upstream, "GET").await.unwrap() != expected {} };
    tokio::time::timeout(PATIENCE, fetching).await.unwrap();
}
