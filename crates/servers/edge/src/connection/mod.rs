//! One visitor's connection, from the handshake to the close.

mod activity;
mod outgoing;
mod protocols;
mod wire;

use std::cell::{Cell, OnceCell, RefCell};
use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use activity::{Activity, Circumstances, Stage};
pub(crate) use activity::{Tick, Verdict};
pub(crate) use outgoing::{Content, Exchange, Outgoing};
use site::SiteId;
use tokio::net::TcpStream;
use wire::Wire;

use crate::tls;
use crate::worker::Worker;

pub(crate) struct Connection {
    pub(crate) worker: Rc<Worker>,
    pub(crate) wire: RefCell<Wire>,
    pub(crate) client: IpAddr,
    visit: OnceCell<Visit>,
    activity: Activity,
    verdict: Cell<Option<Verdict>>,
    waker: OnceCell<Waker>,
    /// Each request body that is still coming holds a clone.
    uploads: OnceCell<Arc<()>>,
    /// Whether the visitor may still be sending when we close.
    linger: Cell<bool>,
}

/// What the ClientHello settled.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Visit {
    pub(crate) site: SiteId,
    /// Whether it named a server.
    pub(crate) named: bool,
}

impl Connection {
    pub(crate) fn new(worker: Rc<Worker>, socket: TcpStream, client: IpAddr) -> Self {
        Self {
            activity: Activity::new(worker.now()),
            worker,
            wire: RefCell::new(Wire::new(socket)),
            client,
            visit: OnceCell::new(),
            verdict: Cell::new(None),
            waker: OnceCell::new(),
            uploads: OnceCell::new(),
            linger: Cell::new(false),
        }
    }

    pub(crate) async fn run(self: &Rc<Self>) {
        let mut life = pin!(async {
            // Each stage is boxed, so that a connection holds the memory of only the one it is in.
            let whole = match Box::pin(tls::handshake(self)).await {
                Ok(()) if self.wire.borrow().speaks_http2() => {
                    Box::pin(protocols::http2(self)).await
                }
                Ok(()) => Box::pin(protocols::http1(self)).await,
                Err(_) => {
                    self.linger();
                    false
                }
            };
            self.close(whole).await;
        });
        poll_fn(|cx| {
            self.waker.get_or_init(|| cx.waker().clone());
            match self.verdict.get() {
                Some(Verdict::Cut) => Poll::Ready(()),
                _ => life.as_mut().poll(cx),
            }
        })
        .await;
    }

    /// Polls `work`, then sends all that it wrote.
    fn drive<F: Future>(
        &self,
        cx: &mut Context<'_>,
        work: Pin<&mut F>,
    ) -> Poll<io::Result<F::Output>> {
        if let Poll::Ready(output) = work.poll(cx) {
            return Poll::Ready(Ok(output));
        }
        let mut wire = self.wire.borrow_mut();
        let was_blocked = wire.is_blocked();
        if wire.poll_flush(cx)?.is_ready() && was_blocked {
            // `work` may be waiting for the room that this has just made.
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// Without `close_notify`, even an HTTP/1.0 client can tell that a response is not `whole`.
    async fn close(&self, whole: bool) {
        self.enter(Stage::Closing);
        if whole {
            self.wire.borrow_mut().say_goodbye();
        }
        let flushed = poll_fn(|cx| self.wire.borrow_mut().poll_flush(cx)).await;
        // Closing with bytes unread sends a reset, which can destroy the response (RFC 9112, 9.6).
        if flushed.is_ok() && self.linger.get() && !self.wire.borrow().peer_closed() {
            self.enter(Stage::Closing);
            let mut begun = false;
            poll_fn(|cx| self.wire.borrow_mut().poll_linger(cx, &mut begun)).await;
        }
    }

    fn enter(&self, stage: Stage) {
        self.activity.enter(stage, self.worker.now());
    }

    pub(crate) fn linger(&self) {
        self.linger.set(true);
    }

    pub(crate) fn begin_visit(&self, visit: Visit) {
        self.visit.get_or_init(|| visit);
    }

    pub(crate) fn visit(&self) -> Option<&Visit> {
        self.visit.get()
    }

    /// Returns a token to hold until the request's body is complete.
    pub(crate) fn begin_upload(&self) -> Arc<()> {
        self.linger();
        self.uploads.get_or_init(Arc::default).clone()
    }

    fn is_uploading(&self) -> bool {
        self.uploads.get().is_some_and(|token| Arc::strong_count(token) > 1)
    }

    /// Ends or winds down a connection that has waited too long.
    pub(crate) fn check_deadlines(&self) {
        let circumstances = Circumstances {
            now: self.worker.now(),
            draining: self.worker.draining(),
            blocked: self.wire.borrow().is_blocked(),
        };
        if let Some(verdict) = self.activity.judge(&self.worker.settings().timeouts, circumstances)
        {
            self.impose(verdict);
        }
    }

    pub(crate) fn dispensable(&self) -> Option<Duration> {
        self.activity.dispensable(self.worker.now(), self.is_uploading())
    }

    pub(crate) fn impose(&self, verdict: Verdict) {
        if self.verdict.get() != Some(Verdict::Cut) {
            self.verdict.set(Some(verdict));
        }
        if let Some(waker) = self.waker.get() {
            waker.wake_by_ref();
        }
    }
}
