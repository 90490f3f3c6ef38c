//! The store as the edge uses it, against an origin whose replies the tests write.

mod collapsing;
mod host;
mod replies;

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use clock::Time;
use http::{HeaderMap, HeaderName, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Empty};
use secret::{Digest, Key};
use tokio::sync::{Semaphore, mpsc};

use crate::{Body, BoxError, Config, Fetch, Options, SiteCache, Store};

const MINUTE: &str = "cache-control: max-age=60";

fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let test = async { tokio::time::timeout(Duration::from_secs(60), test).await.unwrap() };
    tokio::task::LocalSet::new().block_on(&runtime, test);
}

fn headers(lines: &str) -> HeaderMap {
    let fields = lines.lines().filter_map(|line| line.split_once(": "));
    fields
        .map(|(name, value)| (name.parse::<HeaderName>().unwrap(), value.parse().unwrap()))
        .collect()
}

/// A body that ends when its sender is dropped.
struct Pipe(mpsc::UnboundedReceiver<Result<Bytes, BoxError>>);
type Feed = mpsc::UnboundedSender<Result<Bytes, BoxError>>;

impl http_body::Body for Pipe {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        self.0.poll_recv(cx).map_ok(Frame::data)
    }
}

fn piped(status: u16, lines: &str) -> (Response<Pipe>, Feed) {
    let (feed, pipe) = mpsc::unbounded_channel();
    let mut response = Response::builder().status(status).body(Pipe(pipe)).unwrap();
    *response.headers_mut() = headers(lines);
    (response, feed)
}

/// With no length, unless `lines` gives one.
fn reply(status: u16, lines: &str, body: impl AsRef<[u8]>) -> Option<Response<Pipe>> {
    let (response, feed) = piped(status, lines);
    for piece in body.as_ref().chunks(50_000) {
        feed.send(Ok(Bytes::copy_from_slice(piece))).unwrap();
    }
    Some(response)
}

type Sent = Request<Option<Empty<Bytes>>>;
/// Returns `None` for an origin that cannot be reached.
type Handler = Box<dyn FnMut(&Sent) -> Option<Response<Pipe>>>;

struct Origin {
    handler: RefCell<Handler>,
    requests: RefCell<Vec<HeaderMap>>,
    /// Each request takes a permit before it is answered.
    gate: Semaphore,
}

impl Fetch<Empty<Bytes>> for Rc<Origin> {
    type Body = Pipe;
    type Error = ();

    async fn fetch<'a>(
        &'a self,
        head: &'a http::request::Parts,
        body: Option<Empty<Bytes>>,
    ) -> Result<Response<Pipe>, ()> {
        let request = Sent::from_parts(head.clone(), body);
        self.requests.borrow_mut().push(request.headers().clone());
        self.gate.acquire().await.unwrap().forget();
        self.handler.borrow_mut()(&request).ok_or(())
    }

    fn allows_stale((): &()) -> bool {
        true
    }
}

#[derive(Clone)]
struct Edge {
    store: Store,
    key: Key,
    cache: SiteCache,
    options: Options,
    origin: Rc<Origin>,
    now: Rc<Cell<Time>>,
}

struct Got {
    status: u16,
    headers: HeaderMap,
    body: Bytes,
}

impl Edge {
    fn new() -> Self {
        Self::with(Config { memory: 8 << 20, disk: None }, Key::generate())
    }

    fn with(config: Config, key: Key) -> Self {
        let store = Store::new(config);
        let origin = Origin {
            handler: RefCell::new(Box::new(|_| None)),
            requests: RefCell::default(),
            gate: Semaphore::new(1 << 20),
        };
        Self {
            cache: store.site(Digest::of(b"site"), &key, Digest::of(b"rules")),
            store,
            key,
            options: Options::default(),
            origin: Rc::new(origin),
            now: Rc::new(Cell::new(Time::from_secs(1_893_456_000))),
        }
    }

    fn origin(&self, handler: impl FnMut(&Sent) -> Option<Response<Pipe>> + 'static) {
        *self.origin.handler.borrow_mut() = Box::new(handler);
    }

    fn replies(&self, status: u16, lines: &str, body: impl AsRef<[u8]>) {
        let (lines, body) = (lines.to_owned(), body.as_ref().to_vec());
        self.origin(move |_| reply(status, &lines, &body));
    }

    fn asked(&self) -> usize {
        self.origin.requests.borrow().len()
    }

    fn last_request(&self) -> HeaderMap {
        self.origin.requests.borrow().last().unwrap().clone()
    }

    fn wait(&self, seconds: u64) {
        self.now.set(self.now.get() + Duration::from_secs(seconds));
    }

    async fn open(
        &self,
        method: &str,
        path: &str,
        lines: &str,
    ) -> Result<Response<Body<Pipe>>, ()> {
        let request = Request::builder().method(method).uri(format!("https://a.test{path}"));
        let mut request = request.body(Empty::new()).unwrap();
        *request.headers_mut() = headers(lines);
        match self.cache.hit(&request, &self.options, self.now.get()) {
            Some(response) => Ok(response.map(Body::from)),
            None => {
                self.cache.serve(request, &self.options, self.now.get(), self.origin.clone()).await
            }
        }
    }

    async fn send(&self, method: &str, path: &str, lines: &str) -> Got {
        let (head, body) = self.open(method, path, lines).await.unwrap().into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        Got { status: head.status.as_u16(), headers: head.headers, body }
    }

    async fn get(&self, lines: &str) -> Got {
        self.send("GET", "/", lines).await
    }
}

impl Got {
    fn outcome(&self) -> &'static str {
        crate::outcome(&self.headers)
    }

    fn summary(&self) -> (u16, &'static str, &str) {
        (self.status, self.outcome(), str::from_utf8(&self.body).unwrap())
    }
}

/// Bytes in which no stretch repeats at a small distance.
fn pattern(length: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(length + 8);
    for word in 0..=length as u64 / 8 {
        bytes.extend_from_slice(&word.to_le_bytes());
    }
    bytes.truncate(length);
    bytes
}
