//! An origin whose behaviour is chosen by the path.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use store::BoxError;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

pub(super) struct Origin {
    pub(super) address: SocketAddr,
    state: Arc<State>,
}

struct State {
    requests: AtomicUsize,
    /// Bytes of `/endless` that have been handed to the socket.
    poured: AtomicUsize,
    gate: Semaphore,
}

type Body = BoxBody<Bytes, BoxError>;

/// Bytes in which a shift or a swap shows.
pub(super) fn pattern(length: usize) -> Bytes {
    (0..=250).cycle().take(length).collect()
}

impl Origin {
    pub(super) fn start(runtime: &Handle) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let state =
            Arc::new(State { requests: 0.into(), poured: 0.into(), gate: Semaphore::new(0) });
        let origin = Self { address: listener.local_addr().unwrap(), state: state.clone() };
        runtime.spawn(async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).unwrap();
                let state = state.clone();
                let service = service_fn(move |request| respond(state.clone(), request));
                let http = hyper::server::conn::http1::Builder::new();
                tokio::spawn(http.serve_connection(TokioIo::new(socket), service).with_upgrades());
            }
        });
        origin
    }

    pub(super) fn requests(&self) -> usize {
        self.state.requests.load(Ordering::Relaxed)
    }

    pub(super) fn await_requests(&self, count: usize) {
        fixtures::eventually("the origin's requests", || (self.requests() >= count).then_some(()));
    }

    pub(super) fn poured(&self) -> usize {
        self.state.poured.load(Ordering::Relaxed)
    }

    /// Lets every `/held` go on.
    pub(super) fn release(&self) {
        self.state.gate.close();
    }
}

fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(Into::into).boxed()
}

async fn respond(
    state: Arc<State>,
    mut request: Request<Incoming>,
) -> Result<Response<Body>, BoxError> {
    state.requests.fetch_add(1, Ordering::Relaxed);
    let upgrade = hyper::upgrade::on(&mut request);
    let (head, body) = request.into_parts();
    let cacheable = Response::builder().header("cache-control", "max-age=600");
    let private = Response::builder().header("cache-control", "no-store");
    let response = match head.uri.path().split('/').skip(1).collect::<Vec<_>>()[..] {
        ["bytes", length] => cacheable.body(whole(pattern(length.parse()?))),
        ["cookie"] => {
            cacheable.header("set-cookie", format!("n={:?}", state.requests)).body(whole(""))
        }
        ["varies", name] => {
            let values: Vec<_> = head.headers.get_all(name).iter().collect();
            cacheable.header("vary", name).body(whole(format!("{values:?}")))
        }
        ["hop"] => {
            let fields = [("connection", "x-hop"), ("x-hop", "1"), ("keep-alive", "timeout=5")];
            fields
                .iter()
                .fold(private, |so_far, field| so_far.header(field.0, field.1))
                .body(whole(""))
        }
        ["held"] => {
            let _ = state.gate.acquire().await;
            private.body(whole("released"))
        }
        ["status", status] => private
            .status(status)
            .header("www-authenticate", "Basic")
            .header("etag", "\"1\"")
            .body(whole("the origin's page")),
        // The query gives the fields, as `name=value&...`.
        ["text", length] => {
            let fields = head
                .uri
                .query()
                .unwrap_or_default()
                .split('&')
                .filter_map(|field| field.split_once('='));
            let mut response = cacheable
                .header("content-type", "text/html; charset=utf-8")
                .header("etag", "\"1\"")
                .body(whole(pattern(length.parse()?)))?;
            for (name, value) in fields {
                response.headers_mut().insert(name.parse::<http::HeaderName>()?, value.parse()?);
            }
            if head.headers.contains_key("if-none-match") {
                (*response.status_mut(), *response.body_mut()) =
                    (http::StatusCode::NOT_MODIFIED, whole(""));
            }
            Ok(response)
        }
        // One piece, and another once it is released.
        ["pieces", subtype] => {
            let last = async move {
                let _ = state.gate.acquire().await;
                Ok(Frame::data("last".into()))
            };
            let pieces = stream::iter([Ok(Frame::data("first".into()))]).chain(stream::once(last));
            private
                .header("content-type", format!("text/{subtype}"))
                .body(BodyExt::boxed(StreamBody::new(pieces)))
        }
        // Says hello, then echoes.
        ["socket"] if head.headers.contains_key("upgrade") => {
            tokio::spawn(async move {
                let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await.unwrap()));
                tokio::io::copy(
                    &mut tokio::io::AsyncReadExt::chain(&b"hello"[..], &mut from),
                    &mut to,
                )
                .await
            });
            private
                .status(101)
                .header("connection", "upgrade")
                .header("upgrade", &head.headers["upgrade"])
                .body(whole(""))
        }
        ["mirror"] if head.headers.contains_key("trailer") => private
            .header("trailer", &head.headers["trailer"])
            .body(body.map_err(Into::into).boxed()),
        ["mirror"] => private.body(body.map_err(Into::into).boxed()),
        ["endless"] => {
            let piece = pattern(64 * 1024);
            let pieces = stream::repeat_with(move || {
                state.poured.fetch_add(piece.len(), Ordering::Relaxed);
                Ok(Frame::data(piece.clone()))
            });
            private.body(BodyExt::boxed(StreamBody::new(pieces)))
        }
        ["broken"] => {
            let failure = async move { Err(state.gate.acquire().await.unwrap_err().into()) };
            let pieces =
                stream::iter([Ok(Frame::data("half".into()))]).chain(stream::once(failure));
            cacheable.body(BodyExt::boxed(StreamBody::new(pieces)))
        }
        // Anything else gets the request as text.
        _ => {
            let mut text = format!("{} {}\n", head.method, head.uri);
            for (name, value) in &head.headers {
                text += &format!("{name}: {}\n", value.to_str()?);
            }
            let body = body.collect().await?.to_bytes();
            private.body(whole(format!("{text}\n{}", String::from_utf8_lossy(&body))))
        }
    };
    Ok(response?)
}
