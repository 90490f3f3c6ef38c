//! The operator's listener: `/healthz` and `/metrics`. It runs beside the workers, so it still
//! answers when they are full.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ALLOW, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::{Edge, metrics};

pub(crate) const HEALTHY: &str = "ok\n";
const CONNECTIONS: usize = 16;
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Page {
    Health,
    Metrics,
}

/// What has these pages: an edge or a router.
pub(crate) trait Subject: Send + Sync + 'static {
    /// The error is the text of a 503.
    fn page(&self, page: Page) -> impl Future<Output = Result<String, String>> + Send;
}

/// Serves until the result is dropped.
pub(crate) fn start(
    subject: &Arc<impl Subject>,
    listeners: Vec<std::net::TcpListener>,
) -> io::Result<JoinSet<()>> {
    let mut tasks = JoinSet::new();
    for listener in listeners {
        listener.set_nonblocking(true)?;
        tasks.spawn(accept(subject.clone(), TcpListener::from_std(listener)?));
    }
    Ok(tasks)
}

async fn accept(subject: Arc<impl Subject>, listener: TcpListener) {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= CONNECTIONS {
            connections.join_next().await;
        }
        let Ok((socket, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let subject = subject.clone();
        let service = service_fn(move |request| {
            let subject = subject.clone();
            async move { Ok::<_, Infallible>(respond(&*subject, request).await) }
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .serve_connection(TokioIo::new(socket), service);
        connections.spawn(timeout(CONNECTION_TIMEOUT, connection));
    }
}

async fn respond(subject: &impl Subject, request: Request<Incoming>) -> Response<Full<Bytes>> {
    let mut kind = "text/plain; charset=utf-8";
    let with_status = |page: Result<String, String>| match page {
        Ok(text) => (StatusCode::OK, text),
        Err(trouble) => (StatusCode::SERVICE_UNAVAILABLE, format!("{trouble}\n")),
    };
    let (status, text) = match request.uri().path() {
        _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
            (StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD are served\n".into())
        }
        "/healthz" => with_status(subject.page(Page::Health).await),
        "/metrics" => {
            kind = "text/plain; version=0.0.4; charset=utf-8";
            with_status(subject.page(Page::Metrics).await)
        }
        _ => (StatusCode::NOT_FOUND, "try /healthz or /metrics\n".into()),
    };
    let mut response = Response::new(Full::from(text));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    response
}

impl Subject for Edge {
    async fn page(&self, page: Page) -> Result<String, String> {
        match page {
            Page::Health => trouble(self).map_or(Ok(HEALTHY.into()), |cause| Err(cause.into())),
            Page::Metrics => Ok(metrics::render(self).unwrap_or_default()),
        }
    }
}

/// Why visitors should go to another edge. No one site's trouble is a reason.
fn trouble(edge: &Edge) -> Option<&'static str> {
    let sites = edge.sites.borrow().clone();
    let Ok(now) = edge.clock.spend() else { return Some("there is no recent signed time") };
    if edge.stopping.load(Ordering::Relaxed) {
        Some("stopping")
    } else if edge.draining.load(Ordering::Relaxed) {
        Some("draining")
    } else if edge.desks.lock().is_empty() {
        Some("waiting for sites")
    } else if edge.signing.is_out() {
        Some("the keyserver does not answer")
    } else if sites.all().len() > 0 && !sites.all().any(|tenant| tenant.is_leased(now)) {
        Some("every lease has ended")
    } else {
        None
    }
}
