//! The calling side of a link.

use std::collections::BTreeMap;
use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use notation::{FormatError, Size, printable};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, timeout};

use super::buffer::Buffer;
use super::wire::{self, Frame, HEADER, Kind, LinkError, Wire};
use super::{Call, Stream, format};

/// Clones share one link, which closes when the last of them is dropped.
///
/// The link runs as a task on the runtime that made the client. Calls made on that runtime before
/// the task next runs go out in one write.
#[derive(Clone)]
pub struct Client(watch::Receiver<Status>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    /// The peer ran the call and said no.
    #[error("{0}")]
    Remote(String),
    #[error("no reply within {0:?}")]
    Deadline(Duration),
    /// The call was not sent.
    #[error("not connected: {0}")]
    Unreachable(String),
    /// The call may have run.
    #[error("the link was lost before the reply came")]
    Lost,
    #[error("the peer is not keeping up")]
    Backlog,
    #[error("the request has {found} bytes, but the limit is {limit}")]
    TooLarge { found: usize, limit: Size },
    #[error("the request cannot be encoded")]
    Unencodable,
    #[error(transparent)]
    Reply(#[from] FormatError),
}

enum Status {
    Up(Arc<Link>),
    Down(String),
}

/// What callers share with the task that runs one connection.
struct Link {
    limit: Size,
    calls: Mutex<Calls>,
}

#[derive(Default)]
struct Calls {
    unsent: Buffer,
    waiting: BTreeMap<u64, oneshot::Sender<Frame>>,
    last_id: u64,
    task: Option<Waker>,
    ended: bool,
}

/// Forgets a call whose caller has stopped waiting.
struct Waiting<'a>(&'a Link, u64);

/// Fails a link's calls however its task ends, also with its runtime.
struct Running(Arc<Link>);

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_FAILURE_TEXT: usize = 16 << 10;

impl Client {
    /// `limit` bounds each request and each reply.
    pub fn new(stream: impl Stream, limit: Size) -> Self {
        let link = Running::new(limit);
        let (status, client) = watch::channel(Status::Up(link.0.clone()));
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = link.run(stream, &status) => {}
                () = status.closed() => {}
            }
        });
        Self(client)
    }

    /// Connects in the background, and again whenever the link is lost: at once, then with pauses
    /// that double from 10 ms to 1 s. Meanwhile calls wait, each up to its deadline.
    ///
    /// `connect` must bound its own time.
    pub fn reconnecting<S, E, F>(
        limit: Size,
        mut connect: impl FnMut() -> F + Send + 'static,
    ) -> Self
    where
        S: Stream,
        E: fmt::Display,
        F: Future<Output = Result<S, E>> + Send,
    {
        let (status, client) = watch::channel(Status::Down("still connecting".into()));
        tokio::spawn(async move {
            let keep_connected = async {
                let mut pause = Duration::ZERO;
                loop {
                    let connected = connect().await.map_err(|error| error.to_string());
                    let since = Instant::now();
                    match connected {
                        Ok(stream) => {
                            let link = Running::new(limit);
                            status.send_replace(Status::Up(link.0.clone()));
                            link.run(stream, &status).await;
                        }
                        Err(cause) => drop(status.send_replace(Status::Down(cause))),
                    }
                    // A peer that accepts and hangs up must not be dialled in a tight loop.
                    if since.elapsed() > LONGEST_PAUSE {
                        pause = Duration::ZERO;
                    } else {
                        pause = (2 * pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
                        sleep(pause).await;
                    }
                }
            };
            tokio::select! {
                biased;
                () = keep_connected => {}
                () = status.closed() => {}
            }
        });
        Self(client)
    }

    /// Gives up after `deadline`. That, or dropping the future, does not stop the peer's work.
    pub async fn call<C: Call>(&self, call: &C, deadline: Duration) -> Result<C::Reply, CallError> {
        let mut sent = false;
        let reply = match timeout(deadline, self.exchange(call, &mut sent)).await {
            Ok(reply) => reply?,
            Err(_) if sent => return Err(CallError::Deadline(deadline)),
            Err(_) => return Err(CallError::Unreachable(self.cause())),
        };
        if reply.kind == Kind::Failure {
            let text = &reply.payload[..reply.payload.len().min(LONGEST_FAILURE_TEXT)];
            return Err(CallError::Remote(printable(&String::from_utf8_lossy(text))));
        }
        Ok(format::<C>().decode(&reply.payload)?)
    }

    /// Waits until there is no link, and says why. A reconnecting client will get another.
    pub async fn closed(&self) -> String {
        if let Some(link) = self.link() {
            let replaced = |now: &Status| !matches!(now, Status::Up(up) if Arc::ptr_eq(up, &link));
            _ = self.0.clone().wait_for(replaced).await;
        }
        self.cause()
    }

    async fn exchange<C: Call>(&self, call: &C, sent: &mut bool) -> Result<Frame, CallError> {
        loop {
            let Some(link) = self.link() else {
                let is_up = |now: &Status| matches!(now, Status::Up(up) if !up.calls.lock().ended);
                if self.0.clone().wait_for(is_up).await.is_ok() {
                    continue;
                }
                return Err(if *sent {
                    CallError::Lost
                } else {
                    CallError::Unreachable(self.cause())
                });
            };
            let Some((_waiting, reply)) = link.send(call)? else { continue };
            *sent = true;
            match reply.await {
                Ok(reply) => return Ok(reply),
                Err(_) if C::REPEATABLE => {}
                Err(_) => return Err(CallError::Lost),
            }
        }
    }

    fn link(&self) -> Option<Arc<Link>> {
        match &*self.0.borrow() {
            Status::Up(link) if !link.calls.lock().ended => Some(link.clone()),
            _ => None,
        }
    }

    fn cause(&self) -> String {
        match &*self.0.borrow() {
            Status::Down(cause) => cause.clone(),
            Status::Up(_) => "the link ended".into(),
        }
    }
}

impl Link {
    /// Returns `None` if the link has just ended.
    fn send<C: Call>(
        &self,
        call: &C,
    ) -> Result<Option<(Waiting<'_>, oneshot::Receiver<Frame>)>, CallError> {
        let mut calls = self.calls.lock();
        if calls.ended {
            return Ok(None);
        }
        if calls.unsent.len() > wire::backlog(self.limit) {
            return Err(CallError::Backlog);
        }
        calls.last_id += 1;
        let (id, start) = (calls.last_id, calls.unsent.len());
        self.encode(id, call, &mut calls.unsent).inspect_err(|_| calls.unsent.truncate(start))?;
        let (sender, reply) = oneshot::channel();
        calls.waiting.insert(id, sender);
        let task = calls.task.take();
        drop(calls);
        task.into_iter().for_each(Waker::wake);
        Ok(Some((Waiting(self, id), reply)))
    }

    fn encode<C: Call>(&self, id: u64, call: &C, to: &mut Buffer) -> Result<(), CallError> {
        let start = to.len();
        to.extend(&[0; HEADER]);
        to.extend(&[u8::try_from(C::METHOD.len()).map_err(|_| CallError::Unencodable)?]);
        to.extend(C::METHOD.as_bytes());
        to.encode(format::<C>(), call).map_err(|_| CallError::Unencodable)?;
        let (found, limit) = (to.len() - start - HEADER, self.limit);
        let length = wire::within(limit, found).ok_or(CallError::TooLarge { found, limit })?;
        to[start..][..HEADER].copy_from_slice(&wire::header(Kind::Call, id, length));
        Ok(())
    }

    fn poll(&self, wire: &mut Wire<impl Stream>, cx: &mut Context<'_>) -> Result<(), LinkError> {
        while let Poll::Ready(frame) = wire.poll_frame(cx)? {
            if frame.kind == Kind::Call {
                return Err(wire::MALFORMED);
            }
            let caller = self.calls.lock().waiting.remove(&frame.id);
            if let Some(caller) = caller {
                _ = caller.send(frame);
            }
        }
        while wire.poll_send(cx)?.is_ready() {
            let mut calls = self.calls.lock();
            if calls.unsent.is_empty() {
                calls.task = Some(cx.waker().clone());
                break;
            }
            std::mem::swap(&mut calls.unsent, &mut wire.outbox);
        }
        Ok(())
    }
}

impl Running {
    fn new(limit: Size) -> Self {
        Self(Arc::new(Link { limit, calls: Mutex::default() }))
    }

    async fn run(self, stream: impl Stream, status: &watch::Sender<Status>) {
        let mut wire = Wire::new(stream, self.0.limit);
        let end = poll_fn(|cx| self.0.poll(&mut wire, cx).err().map_or(Poll::Pending, Poll::Ready));
        status.send_replace(Status::Down(end.await.to_string()));
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        *self.0.calls.lock() = Calls { ended: true, ..Calls::default() };
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.calls.lock().waiting.remove(&self.1);
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("connected", &self.link().is_some()).finish()
    }
}
