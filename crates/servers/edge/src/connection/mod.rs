//! One visitor's connection, from the handshake to the close.

mod activity;
mod outgoing;
mod protocols;
mod tunnel;
mod wire;

use std::cell::{Cell, OnceCell, RefCell};
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use activity::{Activity, Circumstances, Stage};
pub(crate) use activity::{Tick, Verdict};
use hyper::rt::ReadBufCursor;
pub(crate) use outgoing::{Content, Exchange, Outgoing};
use site::SiteId;
use tokio::net::TcpStream;
pub(crate) use tunnel::Tunnel;
use wire::Wire;

use crate::accept::Door;
use crate::floods::{Client, Held, Limit, Rate};
use crate::forwarding::Forwarding;
use crate::metrics::Tally;
use crate::worker::Worker;
use crate::{ProxyHeader, tls};

const CANCELLATION_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct Connection {
    pub(crate) worker: Rc<Worker>,
    pub(crate) wire: RefCell<Wire>,
    pub(crate) door: Door,
    pub(crate) forwarding: Forwarding,
    /// The peer's address, or the one that a load balancer gave.
    client: Cell<IpAddr>,
    /// Set unless the client is exempt from limits.
    limited: OnceCell<Client>,
    visit: OnceCell<Visit>,
    activity: Activity,
    verdict: Cell<Option<Verdict>>,
    waker: OnceCell<Waker>,
    /// Each request body that is still coming holds a clone.
    uploads: OnceCell<Arc<()>>,
    /// Whether the visitor may still be sending when we close.
    linger: Cell<bool>,
    /// What [`Rate`] keeps for the requests that the visitor has cancelled.
    cancellations: Cell<u64>,
    /// What the connection becomes once its 101 response has been written.
    tunnel: Cell<Option<Box<(Tunnel, Exchange)>>>,
}

/// What the ClientHello settled.
#[derive(Debug)]
pub(crate) struct Visit {
    pub(crate) site: SiteId,
    /// Whether it named a server.
    pub(crate) named: bool,
    pub(crate) tally: Arc<Tally>,
    pub(crate) _seat: Held,
}

impl Connection {
    pub(crate) fn new(worker: Rc<Worker>, socket: TcpStream, peer: IpAddr, door: Door) -> Self {
        Self {
            activity: Activity::new(worker.now()),
            worker,
            wire: RefCell::new(Wire::new(socket)),
            door,
            forwarding: Forwarding::default(),
            client: Cell::new(peer),
            limited: OnceCell::new(),
            visit: OnceCell::new(),
            verdict: Cell::new(None),
            waker: OnceCell::new(),
            uploads: OnceCell::new(),
            linger: Cell::new(false),
            cancellations: Cell::new(0),
            tunnel: Cell::new(None),
        }
    }

    pub(crate) async fn run(self: &Rc<Self>) {
        let mut life = pin!(async {
            if self.admit().await.is_err() {
                return;
            }
            // Each stage is boxed, so that a connection holds the memory of only the one it is in.
            let opened = match self.door {
                Door::Tls => Box::pin(tls::handshake(self)).await,
                Door::Plain => Ok(()),
            };
            let whole = match opened {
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
        // It holds a reference to this connection.
        self.tunnel.take();
    }

    /// Finds out who the client is, and whether it may have one more connection.
    async fn admit(&self) -> io::Result<()> {
        let (worker, peer) = (&self.worker, self.client());
        if worker.settings().proxy_protocol.iter().any(|balancers| balancers.contains(peer)) {
            self.client.set(self.read_proxy_header().await?.unwrap_or(peer));
        }
        let client = worker.edge.floods.admit_connection(self.client(), &worker.settings().limits);
        if let Some(client) = client.map_err(|_| io::ErrorKind::ConnectionRefused)? {
            self.limited.get_or_init(|| client);
        }
        Ok(())
    }

    async fn read_proxy_header(&self) -> io::Result<Option<IpAddr>> {
        let mut seen = 0;
        loop {
            let read = |bytes: &[u8]| (bytes.len(), ProxyHeader::parse(bytes));
            match poll_fn(|cx| self.wire.borrow_mut().poll_peek(cx, seen + 1).map_ok(read)).await? {
                (count, ProxyHeader::Incomplete) => seen = count,
                (_, ProxyHeader::Whole { length, client }) => {
                    self.wire.borrow_mut().skip(length);
                    return Ok(client);
                }
                (_, ProxyHeader::Invalid) => {
                    self.worker.edge.balancers.line(format_args!(
                        "{} is in proxy_protocol, but sent no valid PROXY header",
                        self.client()
                    ));
                    return Err(io::ErrorKind::InvalidData.into());
                }
            }
        }
    }

    fn poll_read(&self, cx: &mut Context<'_>, into: ReadBufCursor<'_>) -> Poll<io::Result<usize>> {
        let count = ready!(self.wire.borrow_mut().poll_read(cx, into))?;
        if let Some(visit) = self.visit() {
            visit.tally.received.add(count as u64);
        }
        Poll::Ready(Ok(count))
    }

    fn poll_write(&self, cx: &mut Context<'_>, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let count = ready!(self.wire.borrow_mut().poll_write(cx, slices))?;
        if let Some(visit) = self.visit() {
            visit.tally.sent.add(count as u64);
        }
        Poll::Ready(Ok(count))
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

    pub(crate) fn client(&self) -> IpAddr {
        self.client.get()
    }

    pub(crate) fn limited(&self) -> Option<&Client> {
        self.limited.get()
    }

    /// A request that is cancelled costs the visitor nothing and frees its stream at once, so it
    /// is a way around the limit on streams.
    fn note_cancellation(&self) {
        let burst = self.worker.settings().limits.streams.get().saturating_mul(4);
        let mut paid_at = self.cancellations.get();
        let rate = Rate { interval: CANCELLATION_INTERVAL, burst };
        if rate.admit(&mut paid_at, self.worker.now()).is_err()
            && self.verdict.get() != Some(Verdict::Cut)
        {
            self.worker.edge.floods.refuse(Limit::Resets);
            self.impose(Verdict::Cut);
        }
        self.cancellations.set(paid_at);
    }

    pub(crate) fn begin_visit(&self, visit: Visit) -> &Visit {
        self.visit.get_or_init(|| visit)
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
