//! HTTP/1.1 and HTTP/2 on a connection, by way of hyper.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use futures_util::FutureExt;
use hyper::rt::{Executor, Read, ReadBufCursor, Write};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;

use super::{Connection, Stage, Verdict};
use crate::pipeline;
use crate::refusal::Refusal;

/// The most that hyper holds of a body on its way in or out, for each request.
const BUFFER: usize = 128 * 1024;
/// How much of its uploads an HTTP/2 visitor may send ahead of the origin.
const STREAM_WINDOW: u32 = 512 * 1024;
const CONNECTION_WINDOW: u32 = 1024 * 1024;

/// Returns whether every response that was begun is whole.
pub(super) async fn http1(connection: &Rc<Connection>) -> bool {
    connection.enter(Stage::Http1);
    let head_limit = connection.worker.settings().limits.head.as_usize();
    let service =
        service_fn(|request| pipeline::answer(connection, request).map(Ok::<_, Infallible>));
    let mut http = http1::Builder::new()
        .auto_date_header(false)
        .header_read_timeout(None)
        .max_header_size(head_limit)
        .max_buf_size(BUFFER.max(head_limit + 1))
        .writev(true)
        .serve_connection(Io(connection.clone()), service);

    let ended = poll_fn(|cx| {
        // Bytes that have just come may make a verdict moot, so they go first.
        let verdict = connection.verdict.take();
        let polled = connection.drive(cx, Pin::new(&mut http));
        match verdict {
            Some(Verdict::HeadOverdue)
                if polled.is_pending() && connection.activity.awaits_head() =>
            {
                return Poll::Ready(None);
            }
            Some(Verdict::Finish) if polled.is_pending() && !connection.activity.awaits_head() => {
                connection.enter(Stage::Finishing);
                connection.linger();
                Pin::new(&mut http).graceful_shutdown();
                cx.waker().wake_by_ref();
            }
            _ => {}
        }
        polled.map(Some)
    })
    .await;

    let refusal = match ended {
        None => Refusal::SlowHead,
        Some(Ok(Ok(()))) => {
            let Some((tunnel, _exchange)) = connection.tunnel.take().map(|both| *both) else {
                return true;
            };
            return Box::pin(tunnel.run(connection, http.into_parts().read_buf)).await;
        }
        Some(Ok(Err(error))) if error.is_parse() => {
            connection.linger();
            // hyper has written a bare status line. Our own page takes its place.
            let is_bare = |response: &[u8]| {
                let is_ours = response.windows(12).any(|name| name == b"cache-status");
                response.starts_with(b"HTTP/1.") && !is_ours
            };
            if !connection.wire.borrow_mut().retract(is_bare) {
                return true;
            }
            if error.is_parse_too_large() { Refusal::LargeHead } else { Refusal::Malformed }
        }
        Some(_) => return false,
    };
    connection.linger();
    connection.wire.borrow_mut().queue(&refusal.to_http1(connection.worker.edge.clock.now()));
    true
}

pub(super) async fn http2(connection: &Rc<Connection>) -> bool {
    connection.enter(Stage::Http2);
    connection.linger();
    let limits = connection.worker.settings().limits.clone();
    let service =
        service_fn(|request| pipeline::answer(connection, request).map(Ok::<_, Infallible>));
    let mut http = pin!(
        http2::Builder::new(Eagerly)
            .auto_date_header(false)
            .max_concurrent_streams(limits.streams.get())
            // A browser that leaves a page cancels all of its requests at once.
            .max_pending_accept_reset_streams(limits.streams.get() as usize)
            // With some slack, most heads that are too large get our page and not a bare status.
            .max_header_list_size(u32::try_from(2 * limits.head.0).unwrap_or(u32::MAX))
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_send_buf_size(BUFFER)
            .serve_connection(Io(connection.clone()), service)
    );
    let ended = poll_fn(|cx| {
        if connection.verdict.take() == Some(Verdict::Finish) {
            connection.enter(Stage::Finishing);
            http.as_mut().graceful_shutdown();
        }
        connection.drive(cx, http.as_mut())
    });
    ended.await.is_ok()
}

/// Gives an HTTP/2 stream a task only if it has to wait. A hit is answered on the spot.
#[derive(Clone, Copy)]
struct Eagerly;

impl<F: Future<Output = ()> + 'static> Executor<F> for Eagerly {
    fn execute(&self, stream: F) {
        let mut stream = Box::pin(stream);
        if stream.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            tokio::task::spawn_local(stream);
        }
    }
}

/// The wire as hyper sees it. [`Connection::drive`] flushes it, and `close` shuts it down.
struct Io(Rc<Connection>);

impl Read for Io {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let connection = &self.0;
        if ready!(connection.poll_read(cx, into))? > 0 {
            let now = connection.worker.now();
            connection.activity.received(now, connection.is_uploading());
        }
        Poll::Ready(Ok(()))
    }
}

impl Write for Io {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.0.poll_write(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
